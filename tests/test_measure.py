"""Apart from the other tests of the benchmarks, since each process that it starts imports this file."""

from functools import partial

import pytest

from benchmarks import measure


def take_turns(log, name, turns, pause):
    for _ in range(turns):
        with log.open("a") as file:
            file.write(name)
        pause()
    return name


@pytest.mark.parametrize(("alternate", "order"), [(True, "ababb"), (False, "aabbb")])
def test_the_sides_take_turns(alternate, order, tmp_path):
    works = [partial(take_turns, tmp_path / "log", name, turns) for name, turns in [("a", 2), ("b", 3)]]
    assert [result for result, _ in measure.in_turns(works, alternate=alternate)] == ["a", "b"]
    assert (tmp_path / "log").read_text() == order
