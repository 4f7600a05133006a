"""Every route of a product gives the value and the gradients of `F.linear`, whichever this processor would take."""

import pytest
import torch
from torch import nn

from tests import plain, tiny
from tutelage import GRPO
from tutelage.model import cpu, products

ROWS = [products.SOME_ROWS - 1, products.SOME_ROWS, products.FEW_ROWS, products.FEW_ROWS + 1]


@pytest.fixture(params=[False, True], ids=["panels", "convolutions"])
def route(request, monkeypatch):
    monkeypatch.setattr(products, "CONVOLVE", request.param)
    monkeypatch.setattr(products, "LARGE", 1)
    # With one thread, PyTorch keeps these convolutions from oneDNN.
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def with_gradients(output, inputs, layer):
    leaves = [leaf for leaf in (inputs, *layer.parameters()) if leaf.requires_grad]
    weights = torch.rand(output.shape[::-1], generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad(output, leaves, weights.permute(*reversed(range(output.ndim))) / output.numel())


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("patched", [cpu.decoding, cpu.quick_products])
@pytest.mark.parametrize("shape", [(), (1, 0), (1,), (1, 2), (3, 5), (1, 1, 3), (3, 100), *((n,) for n in ROWS)])
@pytest.mark.parametrize(("width", "outputs", "bias"), [(7, 4, True), (7, 96, False), (99, 34, True), (99, 53, False)])
def test_a_product_is_the_plain_one(patched, shape, width, outputs, bias):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(width, outputs, bias), torch.randn(*shape, 2 * width)[..., ::2].requires_grad_()
    with patched(layer):
        fast = layer(inputs)
    assert fast.is_contiguous() and "forward" not in vars(layer)
    sides = with_gradients(fast, inputs, layer), with_gradients(layer(inputs), inputs, layer)
    for ours, theirs in zip(*sides, strict=True):
        assert ours.shape == theirs.shape and (ours - theirs).norm() <= 1e-6 * theirs.norm()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("architecture", ["llama", "phi", "lfm2"])
@pytest.mark.parametrize("options", [{}, {"reuse_tokens": 0}, {"lora_rank": 4}, {"activation_checkpointing": True}])
def test_a_step_has_the_plain_loss_and_gradient(architecture, options, monkeypatch):
    monkeypatch.setattr(products, "SOME_ROWS", 4)
    monkeypatch.setattr(products, "FEW_ROWS", 13)
    trainer = tiny.trainer(GRPO(), architecture, **options)
    batch, model = trainer.sample(), trainer.policy.model
    for rollout in batch.rollouts:
        ids = rollout.completion_ids
        expected = plain.at(plain.distribution(model, rollout.prompt_ids, ids), ids)
        assert rollout.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    plain.assert_matches(trainer, batch, lambda: plain.grpo(GRPO(), model, batch.groups, trainer.options))


@pytest.mark.usefixtures("route")
def test_a_frozen_layer_keeps_no_input():
    layer, inputs, saved = nn.Linear(8, 16).requires_grad_(False), torch.ones(3, 8, requires_grad=True), []
    with cpu.quick_products(layer), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(inputs)
    assert [tensor.shape for tensor in saved] == [layer.weight.shape]
