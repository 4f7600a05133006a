import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from tests import tiny
from tutelage.model import cpu


@pytest.mark.parametrize("shape", [(), (1, 0), (1,), (1, 2), (3, 5), (1, 1, 3), (cpu.FEW_ROWS,), (cpu.FEW_ROWS + 1,)])
@pytest.mark.parametrize("outputs", [4, 48, 96, 34, 53])
@pytest.mark.parametrize("bias", [False, True])
def test_a_product_with_few_rows_is_the_plain_one(shape, outputs, bias):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(7, outputs, bias), torch.randn(*shape, 7, requires_grad=True)
    with cpu.decoding(layer):
        fast = layer(inputs)
    assert fast.is_contiguous() and "forward" not in vars(layer)
    sides = [
        (out, *torch.autograd.grad(out.square().sum(), [inputs, *layer.parameters()])) for out in (fast, layer(inputs))
    ]
    torch.testing.assert_close(*sides)


def second_adapter(model):
    model.add_adapter("second", LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    return model.base_model


@pytest.mark.parametrize(
    ("config", "change"),
    [
        ({}, None),
        ({"use_rslora": True, "lora_dropout": 0.5}, None),
        ({"use_dora": True}, None),
        ({"lora_bias": True}, None),
        ({}, lambda model: model.merge_adapter()),
        ({}, lambda model: model.base_model.disable_adapter_layers()),
        ({}, lambda model: second_adapter(model).set_adapter("second")),
        ({}, lambda model: second_adapter(model).set_adapter(["default", "second"])),
    ],
)
def test_decoding_through_an_adapter_gives_what_peft_gives(config, change):
    adapter = LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **config)
    model, ids = get_peft_model(tiny.model(attention_bias=True), adapter).eval(), torch.tensor([[20, 30, 40]])
    if change:
        change(model)
    with torch.no_grad():
        with cpu.decoding(model):
            fast = model(ids).logits
        torch.testing.assert_close(fast, model(ids).logits)
