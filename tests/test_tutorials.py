import runpy
from pathlib import Path

import pytest

from tests.servers.mock import MockServer
from tutelage import demo

FOLDER = Path(__file__).parents[1] / "tutorials"
tools = runpy.run_path(str(FOLDER / "notebooks.py"))
SCRIPTS = tools["runner"]["SCRIPTS"]
every_tutorial = pytest.mark.parametrize("script", SCRIPTS.values(), ids=lambda script: script.stem)


def execute(script, miniature):
    exec(compile(miniature(script.read_text()), script.name, "exec"), {"__name__": "__main__"})
    assert any(Path("runs").rglob("summary.json"))


@every_tutorial
def test_it_runs_at_a_tiny_size(script, miniature):
    execute(script, miniature)


def test_the_third_runs_with_a_served_teacher(miniature, monkeypatch):
    with MockServer(demo.TEACHER) as server:
        monkeypatch.setenv("TEACHER", server.url)
        execute(SCRIPTS["3"], miniature)
    assert len(server.bodies()) > 2


@every_tutorial
def test_its_notebook_is_generated_from_it(script):
    assert script.with_suffix(".ipynb").read_text() == tools["notebook"](script), "Run `make docs`."


@every_tutorial
def test_it_pins_the_versions_that_are_tested(script):
    tested = (FOLDER.parent / "constraints.txt").read_text().split()
    assert set(tools["runner"]["pins"](script)["dependencies"]) <= set(tested)
