import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
os.environ.setdefault("DS_ACCELERATOR", "cpu")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests import tiny

    return tiny.save(tiny.model(), tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="session")
def teacher_folder(tmp_path_factory):
    from tests import tiny

    return tiny.save(tiny.model("qwen3", seed=1, vocab_size=144), tmp_path_factory.mktemp("teacher"))
