"""Settings from flags and a TOML file, both derived from the dataclasses that declare the options."""

import tomllib
from collections.abc import Mapping
from dataclasses import field, fields, make_dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from tutelage.errors import UsageError, require
from tutelage.options import Options

Values = dict[str, Any]


def parse(
    argv: list[str], prog: str, about: str, flat: Mapping[str, type[Options]], nested: Mapping[str, type[Options]]
) -> dict[str, Values]:
    """For each set of options, the values that the flags name, and no defaults.

    The flags of a `nested` set carry its name, as in --grpo.delta.
    """
    sections: list[Any] = []
    for name, options in {**flat, **nested}.items():
        unchecked = _unchecked(options)
        kind = unchecked if name in nested else Annotated[unchecked, tyro.conf.arg(name="")]
        sections.append((name, kind, field(default_factory=unchecked)))
    parsed: Any = tyro.cli(make_dataclass("Flags", sections), args=argv, prog=prog, description=about)
    given = {word.partition("=")[0].removeprefix("--").replace("-", "_") for word in argv if word.startswith("--")}
    result = {}
    for name in (*flat, *nested):
        prefix, values = f"{name}." if name in nested else "", vars(getattr(parsed, name))
        result[name] = {key: value for key, value in values.items() if given & {prefix + key, f"{prefix}no_{key}"}}
    return result


def read_config(path: str) -> Values:
    """The file's settings, with underscores in their names."""
    try:
        values = tomllib.loads(Path(path).read_bytes().decode(_encoding(path)))
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    require("config" not in values, "A config file cannot name another one.")
    return underscored(values)


def underscored(values: Mapping[str, Any]) -> Values:
    result = {name.replace("-", "_"): value for name, value in values.items()}
    require(len(result) == len(values), "The config file sets an option twice, with hyphens and with underscores.")
    return result


def take(values: Values, options: type[Options]) -> Values:
    """Remove from `values` those that belong to `options`, and return them."""
    return {option.name: values.pop(option.name) for option in fields(options) if option.name in values}


def _encoding(path: str) -> str:
    return "utf-16" if Path(path).read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"


def _unchecked(options: type[Options]) -> type:
    """The same fields without their checks, which can judge only once file and flags are merged."""
    return make_dataclass(
        options.__name__,
        [],
        bases=(options,),
        namespace={"__post_init__": lambda self: None, "__doc__": " "},
        kw_only=True,
    )
