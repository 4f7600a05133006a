"""Checks the fast paths against the model's own eager forward on one unpadded sequence, which is the truth."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tutelage.errors import UsageError
from tutelage.model.cache import TreeDecoder
from tutelage.model.head import Squash
from tutelage.model.network import Network
from tutelage.model.rows import RowDecoder
from tutelage.model.tree import Trace, Tree


def probe(network: Network) -> None:
    """Fill in `network.abilities`."""
    abilities, name = network.abilities, type(network.model).__name__
    size = min(network.vocabulary.size, 1000)
    ids = [(size // 2 + 7 * index) % size for index in range(16)]
    traces = [Trace(ids[:4] + ids[4:7], ids[10:13]), Trace(ids[:4] + ids[7:9], ids[13:16])]
    abilities.finish = _measure_finish(network)
    with torch.no_grad():
        truth = torch.cat([_eager_logits(network, trace) for trace in traces])

    def fault(compute: Callable[[], Tensor]) -> str | None:
        try:
            return None if _agree(network, network.head().logits(compute()), truth) else "its logits differ"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Whatever a model raises on a path that it was not written for, it cannot take it.
            return str(error) if isinstance(error, NotImplementedError) else f"{type(error).__name__}: {error}"

    limit = _position_limit(network.config)
    reason = _known_fault(network.config) or fault(partial(_on_tree, network, traces))
    reason = reason or fault(partial(_decoded_on_tree, network, traces))
    abilities.tree_limit = 0 if reason else limit
    if reason:
        abilities.note = f"{name} runs on plain rows, which is exact but slower. On the token tree, {reason[:200]}."
        if wrong := fault(partial(_on_rows, network, traces)):
            raise UsageError(f"Tutelage cannot reproduce the forward pass of {name}: {wrong}. Use another model.")
    elif limit < math.inf:
        abilities.note = f"{name} rescales positions beyond {limit} tokens, so longer sequences run on plain rows."
    abilities.cache_limit = 0 if reason and fault(partial(_decoded_on_rows, network, traces)) else limit


def _agree(network: Network, logits: Tensor, truth: Tensor) -> bool:
    """Rounding is allowed for generously. Leaks between branches, which it could hide, have a test of their own."""
    quantised = getattr(network.model, "is_quantized", False)
    tolerance = 1e-3 if network.dtype == torch.float32 and not quantised else 0.1
    kept = truth > -1e4
    kept[:, list(network.vocabulary.gaps)] = False
    # An offset that all logits share, such as GPT-2's -100, would make any error look small.
    logits, truth = (side - side.where(kept, torch.nan).nanmean(-1, keepdim=True) for side in (logits, truth))
    return bool((logits - truth)[kept].norm() <= tolerance * truth[kept].norm() + 1e-4)


def _eager_logits(network: Network, trace: Trace) -> Tensor:
    with network.attention("eager"), network.autocast():
        logits: Tensor = network.model(
            input_ids=torch.tensor([trace.inputs], device=network.device), use_cache=False
        ).logits
    return logits[0, len(trace.prompt) - 1 :, : network.vocabulary.size].float()


def _on_tree(network: Network, traces: list[Trace]) -> Tensor:
    """Also requires that neither branch has any gradient with respect to the other, which is exact in any precision."""
    embedded: list[Tensor] = []

    def keep(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with torch.enable_grad(), network.model.get_input_embeddings().register_forward_hook(keep):
        hidden: Tensor = network(traces, lambda _, hidden: hidden)
        paths = Tree.of([trace.inputs for trace in traces]).paths
        later = int(paths[1][-1] > paths[0][-1])
        (gradient,) = torch.autograd.grad(hidden.chunk(2)[later][:, ::2].float().sum(), embedded[0])
    if gradient[0, sorted(set(paths[1 - later]) - set(paths[later]))].any():
        raise NotImplementedError("its layers carry state from one branch to the next")
    return hidden.detach()


@torch.no_grad()
def _on_rows(network: Network, traces: list[Trace]) -> Tensor:
    return torch.cat([network([trace], lambda _, hidden: hidden) for trace in traces])


@torch.no_grad()
def _decoded_on_tree(network: Network, traces: list[Trace]) -> Tensor:
    decoder = TreeDecoder(network, [trace.prompt for trace in traces], samples=1, steps=2, budget=100)
    hidden = _replay(network, decoder, traces, samples=1)
    network.abilities.cache_bytes = decoder.bytes_per_token
    return hidden


@torch.no_grad()
def _decoded_on_rows(network: Network, traces: list[Trace]) -> Tensor:
    return torch.cat([_replay(network, RowDecoder(network, 2, cached=True), [trace], samples=2) for trace in traces])


def _replay(network: Network, decoder: TreeDecoder | RowDecoder, traces: list[Trace], samples: int) -> Tensor:
    ids = torch.tensor([trace.completion[:-1] for trace in traces for _ in range(samples)], device=network.device)
    with network.autocast():
        steps = [decoder.admit([trace.prompt for trace in traces], [samples] * len(traces))]
        steps += [decoder.step(column) for column in ids.T]
    return torch.stack(steps, 1)[samples - 1 :: samples].flatten(0, 1)


def _known_fault(config: Any) -> str | None:
    """A fault that shows only in sequences too long to probe."""
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales attention by a token's index instead of its position"
    return None


def _position_limit(config: Any) -> float:
    """The length beyond which the rotary frequencies depend on the longest sequence in a forward."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if parameters.get("rope_type") == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
        elif parameters.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(limits)


@torch.no_grad()
def _measure_finish(network: Network) -> Callable[[Tensor], Tensor]:
    """Feed the model chosen values in place of its head's output, and see how it scales and caps them."""
    ramp = torch.empty(0)

    def chosen(output: Tensor) -> Tensor:
        nonlocal ramp
        ramp = torch.linspace(-200, 200, output.shape[-1], device=output.device)
        return torch.stack([torch.full_like(ramp, 2.0**-30), torch.full_like(ramp, 2.0**60), ramp])

    tiny, huge, finished = _finish_by_model(network, chosen)[:, : network.vocabulary.size]
    squash = Squash(float(tiny[0]) * 2.0**30, float(huge[0]) if huge[0] < 2.0**30 else None)
    if squash.cap != 0 and torch.allclose(squash(ramp[: len(finished)]), finished, rtol=1e-5, atol=1e-5):
        return squash
    return lambda raw: _finish_by_model(network, lambda _: raw)


def _finish_by_model(network: Network, raw: Callable[[Tensor], Tensor]) -> Tensor:
    """The model's logits had its head put out `raw(real output)`, at the cost of a forward on one token."""
    head = network.model.get_output_embeddings()
    with head.register_forward_hook(lambda _module, _inputs, output: raw(output)[None].clone()), network.autocast():
        ids = torch.zeros((1, 1), dtype=torch.long, device=network.device)
        logits: Tensor = network.model(input_ids=ids, use_cache=False).logits
    return logits[0].float()
