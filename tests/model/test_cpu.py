import pytest
import torch
from torch import nn

from tutelage.model import cpu


@pytest.mark.parametrize("shape", [(1, 0), (1,), (1, 2), (3, 5), (cpu.FEW_ROWS,), (cpu.FEW_ROWS + 1,)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_product_with_few_rows_is_the_plain_one(shape, bias):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(7, 4, bias), torch.randn(*shape, 7, requires_grad=True)
    with cpu.decoding(layer, torch.device("cpu")):
        fast = layer(inputs)
    assert fast.is_contiguous() and "forward" not in vars(layer)
    sides = [
        (out, *torch.autograd.grad(out.square().sum(), [inputs, *layer.parameters()])) for out in (fast, layer(inputs))
    ]
    torch.testing.assert_close(*sides)
