"""Putting the runs, the scripts and the styles into one file."""

import base64
import hashlib
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

from tutelage.errors import UsageError
from tutelage.report.logs import Record, encode
from tutelage.runs.files import replacing

_SCRIPTS = ("dom", "data", "verdict", "curves", "answers", "tokens", "rollouts", "settings", "live", "main")
_STYLES = ("uplot/uPlot.min", "theme", "overview", "reading")


def render(folders: Sequence[Path], runs: Sequence[Record], live: Record | None = None) -> bytes:
    """Text from the runs enters only as JSON, and the page's policy lets no script run but these, nor any request."""
    library = f"/*\n{_asset('uplot/LICENSE')}*/\n{_asset('uplot/uPlot.iife.min.js')}"
    script = '"use strict";\n(() => {\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS) + "})();\n"
    sources = [f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in (library, script)]
    head, tail = (
        Template(part).substitute(
            sources=" ".join(sources + (["'self'", "file:"] if live else [])),
            style="\n".join(_asset(f"{name}.css") for name in _STYLES),
            library=library,
            script=script,
        )
        for part in _asset("page.html").split("$data")
    )
    named = [run | {"name": name} for name, run in zip(names(folders), runs, strict=True)]
    return head.encode() + encode({"runs": named, "live": live}) + tail.encode()


def names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    parts = [Path(os.path.abspath(folder)).parts for folder in folders]  # noqa: PTH100 - a link keeps its own name.
    longest = max(map(len, parts))
    depth = next((n for n in range(1, longest) if len({path[-n:] for path in parts}) == len(parts)), longest)
    return [Path(*path[-depth:]).as_posix() for path in parts]


def write(path: Path, content: bytes) -> None:
    try:
        with replacing(path) as partial:
            partial.write_bytes(content)
    except UsageError as error:
        cause = getattr(error.__cause__, "strerror", error.__cause__)
        raise UsageError(f"Cannot write {path}: {cause}. Choose another place with --out.") from None


def _asset(name: str) -> str:
    return files("tutelage.report").joinpath("assets", *name.split("/")).read_text(encoding="utf-8")
