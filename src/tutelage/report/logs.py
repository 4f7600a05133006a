"""Reading logs that another process may be writing, and that hold whatever a user's code put there."""

import io
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tutelage.errors import UsageError

Record = dict[str, Any]

_START = re.compile(rb'\{"step": (\d{1,15}), "group": (\d{1,15}),')
# Cannot match within a string, where a quote always follows a backslash.
_TOKEN_VALUES = re.compile(rb'": \[(?:(?<=logprobs": \[)|(?<=push": \[))[-+.0-9e, nul]*\]')


class Log:
    """The lines of a JSONL file that have a step. A half-written last line is not there yet; others are damaged."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.damaged = 0

    def __iter__(self) -> Iterator[Record]:
        return filter(None, map(self._parse, self._file))

    def groups(self) -> dict[tuple[int, int], list[int]]:
        """Where the lines of each step and group start. Those that begin as Tutelage writes them are not parsed."""
        offsets, offset = defaultdict(list), 0
        for line in self._file:
            if (start := _START.match(line)) and line.endswith(b"\n"):
                offsets[int(start[1]), int(start[2])].append(offset)
            elif record := self._parse(line):
                offsets[record["step"], int(number(record.get("group")) or 0)].append(offset)
            offset += len(line)
        return offsets

    def at(self, offsets: Iterable[int], *, token_values: bool) -> Iterator[Record]:
        """Without `token_values`, the lists of log-probabilities and pushes may be empty: they are slow to parse."""
        for offset in offsets:
            self._file.seek(offset)
            line = self._file.readline()
            if record := self._parse(line if token_values else _TOKEN_VALUES.sub(b'": []', line)):
                yield record

    def _parse(self, line: bytes) -> Record | None:
        record = parse(line)
        if record is not None and (step := number(record.get("step"))) is not None:
            record["step"] = int(step)
            return record
        self.damaged += line.endswith(b"\n") and not line.isspace()
        return None


@contextmanager
def opened(path: Path, notes: list[str]) -> Iterator[Log]:
    """A missing log is an empty one. Damage is reported in `notes`."""
    try:
        with path.open("rb", buffering=1 << 16) if path.exists() else io.BytesIO() as file:
            log = Log(file)
            yield log
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if log.damaged:
        notes.append(f"Left out {log.damaged:,} line(s) of {path.name} that are not JSON objects with a step.")


def parse(data: bytes) -> Record | None:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def number(value: object) -> float | None:
    """A finite number, or else None."""
    return value + 0 if isinstance(value, int | float) and abs(value) <= sys.float_info.max else None


def short(value: object) -> float | None:
    """A number to six digits, which is more than the page shows."""
    known = number(value)
    return float(f"{known:.6g}") if isinstance(known, float) else known


def text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def prompt_text(prompt: object) -> str:
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return "\n".join(f"{text(message.get('role'))}: {text(message.get('content'))}" for message in prompt)
    return text(prompt)


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def keyed(value: object) -> Record:
    return value if isinstance(value, dict) else {}


def encode(value: object) -> bytes:
    """JSON that cannot end the script element that holds it. A lone surrogate becomes JSON's own escape for it."""
    source = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return source.replace("<", "\\u003c").encode(errors="backslashreplace")


def spread(steps: Iterable[int]) -> list[int]:
    """The last, the first, then the others by repeated halving, so that any head of the list covers the whole run."""
    ordered = sorted(steps)
    inner = sorted(range(1, len(ordered) - 1), key=lambda index: f"{index:032b}"[::-1])
    return list(dict.fromkeys([*ordered[-1:], *ordered[:1], *(ordered[index] for index in inner)]))
