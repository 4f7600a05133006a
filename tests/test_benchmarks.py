"""The benchmark gives both trainers the same work. Nothing is timed here."""

from dataclasses import replace

import pytest
from transformers import LlamaModel

from benchmarks import ours, peer, workloads
from tutelage import demo


@pytest.mark.parametrize("name", ["grpo-long-answer", "sdpo-long-prompt", "opd-nothing-shared"])
def test_both_sides_sample_the_same_number_of_tokens(name, miniature, monkeypatch):
    monkeypatch.setattr(workloads, "SMALL", (demo.MODEL, demo.TEACHER))
    monkeypatch.setattr(LlamaModel, "forward", LlamaModel.forward)  # TRL's side puts a clock around it.
    workload = replace(workloads.WORKLOADS[name], new_tokens=3)
    for side in (ours, peer):
        (step,) = side.steps(workload, 1)
        assert step["tokens"] == 48
        assert workload.method == "grpo" or step["teacher"] > 0
