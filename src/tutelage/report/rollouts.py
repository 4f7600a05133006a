"""The rollouts that fit on a page: whole groups, spread evenly over the steps."""

from collections import defaultdict
from collections.abc import Iterable

from tutelage.report.logs import Log, Record, encode, keyed, listed, number, prompt_text, short, spread, text

Key = tuple[int, int]


def read(log: Log, text_bytes: int, token_bytes: int, steps: tuple[int, int] | None) -> Record:
    """Groups are taken until their text fills `text_bytes`, and keep their tokens until those fill `token_bytes`."""
    index = log.groups()
    logged = sum(map(len, index.values()))
    groups: dict[Key, Record] = {}
    for key in _in_turn(key for key in index if steps is None or steps[0] <= key[0] <= steps[1]):
        if text_bytes <= 0:
            break
        # A resumed run may have rewritten the log since it was indexed.
        records = [record for record in log.at(index[key], token_values=token_bytes > 0) if record["step"] == key[0]]
        logged -= len(index[key]) - len(records)
        if records:
            prompt = prompt_text(records[0].get("prompt"))
            group = groups[key] = {"step": key[0], "group": key[1], "prompt": prompt, "rows": list(map(_row, records))}
            text_bytes -= len(encode(group))
            if token_bytes > 0:
                group["details"] = list(map(_detail, records))
                token_bytes -= len(encode(group["details"]))
    return {"groups": [groups[key] for key in sorted(groups)], "logged": logged, "steps": steps}


def _in_turn(keys: Iterable[Key]) -> list[Key]:
    """The first group of every step, then the second, and so on."""
    by_step = defaultdict(list)
    for key in sorted(keys):
        by_step[key[0]].append(key)
    turns = [(turn, key) for step in spread(by_step) for turn, key in enumerate(by_step[step])]
    return [key for _, key in sorted(turns, key=lambda pair: pair[0])]


def _row(record: Record) -> list[object]:
    """A list, since names would take more room than short answers do. `unpack` in data.js names the fields."""
    mask, tokens, parts = listed(record.get("mask")), listed(record.get("tokens")), keyed(record.get("rewards"))
    return [
        "".join(map(text, tokens)) if mask and tokens else text(record.get("completion")),  # With every turn.
        text(record.get("feedback")),
        short(record.get("reward")),
        short(record.get("advantage")),
        sum(map(bool, mask)) if mask else len(listed(record.get("completion_ids"))),
        int(bool(record.get("truncated"))),
        int(bool(record.get("hint_prompt_ids") or record.get("hint_prompt"))),
        number(record.get("update", 0)),
        [[name, short(value)] for name, value in parts.items()] if len(parts) > 1 else 0,
    ]


def _detail(record: Record) -> Record:
    return {
        "tokens": list(map(text, listed(record.get("tokens")))),
        "logprobs": _rounded(record.get("logprobs")),
        "mask": [int(bool(own)) for own in listed(record.get("mask"))],
        "hint": text(record.get("hint_prompt")),
        "marks": [
            [signal, name, _rounded(values)]
            for signal, marks in keyed(record.get("signals")).items()
            for name, values in keyed(marks).items()
        ],
    }


def _rounded(values: object) -> list[float | None]:
    return [None if value is None else round(value, 4) for value in map(number, listed(values))]
