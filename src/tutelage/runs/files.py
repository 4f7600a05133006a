"""Writes that a crash or a full disk cannot leave half done."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from tutelage.errors import UsageError

PARTIAL = ".partial"


class WriteError(UsageError):
    """The disk is full, or not ours to write to."""


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON in ASCII, so that no text can hold a line break or fail to encode."""
    return json.dumps(value, indent=indent, allow_nan=False, default=repr)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise WriteError(
            f"Cannot write {path}: {cause}. Free some space or mend the permissions, then run the same command "
            "again: it goes on from the last checkpoint, which is intact."
        ) from error


@contextmanager
def replacing(path: Path, *, is_folder: bool = False) -> Iterator[Path]:
    """Yields a place to write a file or folder, which becomes `path` once it is whole and on the disk."""
    partial, old = path.with_name(path.name + PARTIAL), path.with_name(f"{path.name}.old{PARTIAL}")
    with writing(path):
        try:
            for leftover in (partial, old):
                remove(leftover)
            if is_folder:
                partial.mkdir(parents=True)
            yield partial
            for written in [*partial.rglob("*"), partial]:
                sync(written)
            if path.is_dir():
                path.rename(old)
            partial.replace(path)
            sync(path.parent)
        finally:
            for leftover in (partial, old):
                remove(leftover)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(to_json(value, indent=2) + "\n")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
