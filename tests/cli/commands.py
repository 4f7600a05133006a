"""Calls of the command line in this process."""

import json
import shlex

import pytest

from tutelage.cli.main import main

SMALL = "--prompts-per-step 2 --group-size 4 --max-new-tokens 8"


def run(capsys, line):
    """What the command prints on standard output."""
    capsys.readouterr()
    main(shlex.split(line))
    return capsys.readouterr().out


def refusal(capsys, line):
    """The message of a command that must end with status 2."""
    with pytest.raises(SystemExit) as stopped:
        run(capsys, line)
    assert stopped.value.code == 2
    return capsys.readouterr().err


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
