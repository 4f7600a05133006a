"""Run folders that releases wrote. They are never written again."""

import shutil
from pathlib import Path

from transformers import AutoModelForCausalLM

import tutelage
from tests import tiny
from tests.api.runs import log, train
from tutelage.cli.main import main


def student():
    return tiny.model(hidden_size=8, intermediate_size=8, head_dim=2, num_hidden_layers=1, tie_word_embeddings=True)


def test_format_1_opens_whole(tmp_path):
    run = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run")
    steps, rollouts = log(run), log(run, "rollouts")
    main(["view", str(run), "--no-open"])
    assert (run / "report.html").exists()
    exported = tutelage.export(run, tmp_path / "exported", model=student())
    saved, rebuilt = (AutoModelForCausalLM.from_pretrained(path).lm_head.weight for path in (run / "model", exported))
    assert saved.equal(rebuilt)
    train(student(), run, tokenizer=tiny.tokenizer(), steps=3, keep_checkpoints=1)
    assert (log(run)[:-1], log(run, "rollouts")[:-6]) == (steps, rollouts)
