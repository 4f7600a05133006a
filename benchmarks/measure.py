"""What all benchmarks share."""

import multiprocessing
import os
import resource
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor

os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRL_EXPERIMENTAL_SILENCE="1", TRANSFORMERS_VERBOSITY="error")
os.environ.setdefault("DS_ACCELERATOR", "cpu")


def isolated(work: Callable, *arguments):
    """The result of `work` in a fresh process, and that process's peak memory in GB: on the GPU, if it used one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, work, *arguments).result()


def peak_gigabytes() -> float:
    import torch

    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*names: str) -> None:
    print()
    row(names)
    row("---" for _ in names)


def _with_peak(work: Callable, *arguments):
    sys.stdout = sys.stderr  # Standard output is for the tables.
    return work(*arguments), peak_gigabytes()
