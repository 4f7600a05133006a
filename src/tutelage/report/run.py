"""All that the page shows of one run, as JSON values."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tutelage.errors import require
from tutelage.report import rollouts
from tutelage.report.evaluations import Evaluations
from tutelage.report.logs import Log, Record, keyed, listed, number, opened, parse, short, text
from tutelage.runs.folder import FORMAT


@dataclass(frozen=True)
class Room:
    """Bytes of the page for each kind of content. A browser opens that much in a second or two."""

    text: int = 32_000_000
    tokens: int = 16_000_000
    answers: int = 12_000_000

    def shared(self, runs: int) -> "Room":
        return Room(self.text // runs, self.tokens // runs, self.answers // runs)


def read(folder: Path, room: Room, steps: tuple[int, int] | None = None) -> Record:
    """`steps` narrows the rollouts, so that all the room goes to them."""
    description = _description(folder)
    settings, notes = keyed(description.get("settings")), list[str]()
    # First, since it is written last: the logs of a run that it calls finished are then whole.
    summary = _document(folder / "summary.json")
    if summary is None and (folder / "summary.json").exists():
        notes.append("Left out summary.json, which cannot be read as a JSON object.")
    with opened(folder / "metrics.jsonl", notes) as log:
        metrics = _metrics(log)
    with opened(folder / "evaluations.jsonl", notes) as log:
        evaluations = Evaluations(log)
    with opened(folder / "rollouts.jsonl", notes) as log:
        sampled = rollouts.read(log, room.text, room.tokens, steps)
    done, planned = max(metrics["steps"], default=0), number(settings.get("steps"))
    # A run that is being extended may still have the summary of its earlier end.
    finished = summary is not None and done >= (planned or 0) and max(evaluations.steps, default=done) >= done
    so_far = None if finished else evaluations.verdict()
    unrewarded = keyed(settings.get("task")).get("rewards") == []
    return {
        "model": text(settings.get("model")),
        "signals": list(keyed(settings.get("signals"))),
        "data": text(description.get("data")),
        "done": done,
        "planned": planned,
        "finished": finished,
        "metric": text(keyed(summary).get("metric")) or ("divergence" if unrewarded else "reward"),
        "verdict": _verdict(so_far or summary),
        "verdictStep": evaluations.steps[-1] if so_far else None,
        "metrics": metrics,
        "heldout": evaluations.curves(),
        "answers": evaluations.answers(room.answers),
        "rollouts": sampled,
        "settings": [[name.removeprefix("settings."), value] for name, value in _flat(description)],
        "notes": notes,
    }


def _description(folder: Path) -> Record:
    require(folder.exists(), f"There is no folder {folder}. Name a run folder: the --out of `tutelage train`.")
    require(folder.is_dir(), f"{folder} is a file. Name the run's folder instead.")
    description = _document(folder / "run.json") or {}
    if "format" not in description:
        inside = sorted(str(path.parent) for path in folder.glob("*/run.json"))
        advice = f"Did you mean {' '.join(inside[:5])}?" if inside else "Name the --out of `tutelage train`."
        require(False, f"{folder} is not a run folder: its run.json is missing, unreadable or damaged. {advice}")
    require(
        description["format"] == FORMAT,
        f"{folder} has format {description['format']!r}, and this version reads format {FORMAT}. Upgrade Tutelage.",
    )
    return description


def _document(path: Path) -> Record | None:
    try:
        return parse(path.read_bytes())
    except OSError:
        return None


def _metrics(log: Log) -> Record:
    by_step = {record["step"]: record for record in log}
    steps = sorted(by_step)
    names = dict.fromkeys(name for record in by_step.values() for name in record if name != "step")
    columns = {name: [short(by_step[step].get(name)) for step in steps] for name in names}
    return {"steps": steps, "columns": [[name, values] for name, values in columns.items() if set(values) != {None}]}


def _verdict(summary: Record | None) -> Record | None:
    if summary is None:
        return None
    return {"sampled": _comparison(summary), "greedy": _comparison(keyed(summary.get("greedy")))}


def _comparison(values: Record) -> Record | None:
    figures = {name: number(values.get(name)) for name in ("before", "after", "change")}
    interval = values.get("interval")
    ends = list(map(number, interval if isinstance(interval, tuple) else listed(interval)))
    if None in (*figures.values(), *ends) or len(ends) != 2:
        return None
    return figures | {"interval": ends, "prompts": number(values.get("prompts"))}


def _flat(values: Record, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, "None" if value is None else text(value)
