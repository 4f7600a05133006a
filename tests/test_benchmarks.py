"""What the benchmarks show besides time."""

from dataclasses import replace

import pytest
from transformers import LlamaModel

from benchmarks import growth, measure, ours, peer, workloads
from tutelage import demo


@pytest.mark.parametrize("name", ["grpo-long-answer", "sdpo-long-prompt", "opd-nothing-shared"])
def test_both_sides_sample_the_same_number_of_tokens(name, miniature, monkeypatch):
    monkeypatch.setattr(workloads, "SMALL", (demo.MODEL, demo.TEACHER))
    monkeypatch.setattr(LlamaModel, "forward", LlamaModel.forward)  # TRL's side puts a clock around it.
    workload = replace(workloads.WORKLOADS[name], new_tokens=3, peer=workloads.Peer())
    for side in (ours, peer):
        (step,) = side.steps(workload, 1)
        assert step["tokens"] == 48
        assert workload.method == "grpo" or step["teacher"] > 0


def test_distilling_many_tokens_takes_the_memory_of_a_chunk():
    """Their logits would take 6 GB, and so does a heap in which something stays behind each chunk."""
    before, peak = measure.isolated(growth.distil, 10_000)
    assert peak - before < 1.5
