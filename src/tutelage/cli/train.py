"""`tutelage train`."""

import os
from dataclasses import dataclass
from typing import Any

import tutelage
from tutelage.cli.flags import Values, parse, read_config, take, underscored
from tutelage.errors import UsageError, require
from tutelage.options import Options
from tutelage.signals.options import GRPOOptions, OPDOptions, SDPOOptions
from tutelage.tasks.options import TaskOptions
from tutelage.training.options import RunOptions

SIGNALS: dict[str, type[Options]] = {"grpo": GRPOOptions, "opd": OPDOptions, "sdpo": SDPOOptions}


@dataclass(kw_only=True)
class JobOptions(Options):
    model: str | None = None
    """The student: a Hub name or a folder."""
    data: str | None = None
    """The rows: a file, a dataset folder or a Hub name."""
    reward: str | None = None
    """A built-in name or file.py:function."""
    method: str = "grpo"
    """What to learn from: grpo, opd, sdpo, or several joined by +."""
    teacher: str | None = None
    """OPD's teacher: a Hub name, a folder, or the URL of a vLLM or SGLang server."""
    out: str | None = None
    """The run folder; by default a new one under runs/."""
    config: str | None = None
    """A TOML file of the same settings; flags win."""


@dataclass(frozen=True)
class Job:
    model: str
    out: str | None
    task: "tutelage.Task"
    signals: list["tutelage.Signal"]
    options: Values
    own: Values
    """The flags of the command that are not train's."""


def main(argv: list[str]) -> None:
    job = read_job(argv, "tutelage train", "Train a model on your task.")
    conclude(tutelage.train(job.model, job.task, job.signals, out=job.out, **job.options))


def conclude(result: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(result)


def read_job(argv: list[str], prog: str, about: str, own: type[Options] | None = None) -> Job:
    """Everything that can be refused without torch is refused before torch is imported."""
    flat: dict[str, type[Options]] = {
        "job": JobOptions,
        **({"own": own} if own else {}),
        "task": TaskOptions,
        "run": RunOptions,
    }
    flags = parse(argv, prog, about, flat, SIGNALS)
    config = read_config(flags["job"]["config"]) if flags["job"].get("config") else {}
    rewards = take_rewards(config)
    job = JobOptions(**take(config, JobOptions) | flags["job"])
    task_options = take(config, TaskOptions) | flags["task"]
    signals = _signal_arguments(job, {name: config.pop(name, {}) for name in SIGNALS}, flags)
    options = config | flags["run"]
    RunOptions.from_dict(options)
    if job.model is None or job.data is None:
        raise UsageError("Name the model and the rows to train on, with --model and --data.")
    task = tutelage.Task(job.data, job.reward or rewards, **task_options)
    built = [getattr(tutelage, name.upper())(**arguments) for name, arguments in signals]
    return Job(job.model, job.out, task, built, options, flags.get("own", {}))


def take_rewards(config: Values) -> Any:
    """Remove from `config` a list or table of rewards, which no flag can express, and return it."""
    return config.pop("reward") if isinstance(config.get("reward"), list | dict) else None


def _signal_arguments(job: JobOptions, tables: dict[str, Any], flags: dict[str, Values]) -> list[tuple[str, Values]]:
    methods = job.method.lower().split("+")
    known = set(methods) <= SIGNALS.keys() and len(set(methods)) == len(methods)
    require(known, f"There is no method {job.method!r}. Use {', '.join(SIGNALS)}, or several joined by +.")
    for name in SIGNALS.keys() - set(methods):
        require(
            not (tables[name] or flags[name]),
            f"The {name} options have no effect with --method {job.method}. Use --method {job.method}+{name}.",
        )
    require(
        not job.teacher or "opd" in methods,
        f"--teacher has no effect with --method {job.method}. Use --method opd, or {job.method}+opd.",
    )
    signals = []
    for name in methods:
        for table in tables[name] if isinstance(tables[name], list) else [tables[name]]:
            require(isinstance(table, dict), f"In the config file, {name} must be a table: [{name}].")
            arguments = underscored(table) | flags[name]
            own = _teacher_arguments(job, arguments, flags["job"], tables[name]) if name == "opd" else {}
            SIGNALS[name].from_dict(arguments)
            signals.append((name, arguments | own))
    return signals


def _teacher_arguments(job: JobOptions, arguments: Values, flags: Values, tables: Any) -> Values:
    """Take from `arguments` those of OPD's that are not flags of its own."""
    own: Values = {name: arguments.pop(name) for name in ("teacher", "tokenizer", "where") if name in arguments}
    if "teacher" in flags or "teacher" not in own:
        several = isinstance(tables, list) and len(tables) > 1 and "teacher" in own
        require(not several, "--teacher cannot replace the several teachers of the config file. Edit the file.")
        own["teacher"] = job.teacher
    require(own["teacher"], "OPD needs a teacher. Name one with --teacher.")
    return own
