"""Finding a model, and loading it onto a device in a precision."""

import importlib.util
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
)
from transformers.utils.peft_utils import find_adapter_config_file

from tutelage.errors import UsageError, require
from tutelage.model.options import Precision

Source = str | os.PathLike[str] | nn.Module
"""A Hub name, a folder or a loaded model."""


def name_of(source: Source) -> str:
    if isinstance(source, nn.Module):
        return str(getattr(source, "name_or_path", ""))
    return str(Path(source).resolve()) if Path(source).is_dir() else os.fspath(source)


def choose_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"{name!r} is not a device. Use auto, cpu, mps, cuda or cuda:N.") from None
    present = accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count()
    require(device.type == "cpu" or present, f"This machine has no device {name}. Use device=auto.")
    return device


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if fast else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[precision]


def load_configs(source: Source) -> tuple[Any, GenerationConfig]:
    """The configuration of the language model, and the one for generation."""
    if isinstance(source, nn.Module):
        model: Any = source
        require(hasattr(model, "generation_config"), f"{type(model).__name__} is not a causal language model.")
        return model.config.get_text_config(), model.generation_config
    require(
        isinstance(source, str | os.PathLike), f"A model is a Hub name, a folder or a loaded model, not {source!r}."
    )
    name = name_of(source)
    with _explained("the model", name):
        base = _base_of(name) or name
        config = AutoConfig.from_pretrained(base)
    causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    require(causal, f"{name} is a {config.model_type} model, not a causal language model.")
    try:
        return config.get_text_config(), GenerationConfig.from_pretrained(base)
    except OSError:
        return config.get_text_config(), GenerationConfig.from_model_config(config)


def load_tokenizer(model: Source, tokenizer: Any) -> Any:
    if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    name = name_of(tokenizer or model)
    require(name, "The model was not loaded from a folder or the Hub, so its tokenizer is unknown. Pass tokenizer=.")
    with _explained("the tokenizer of", name):
        if Path(name).is_dir() and not any(Path(name).glob("tokenizer*")):
            name = _base_of(name) or name
        loaded = AutoTokenizer.from_pretrained(name)
    require(
        len(loaded) > len(loaded.all_special_ids), f"{name} holds no tokenizer. Save one there, or pass tokenizer=."
    )
    return loaded


def load_model(source: Source, device: torch.device, dtype: torch.dtype, quantize: str | None = None) -> Any:
    """A transformers model, or a peft model if `source` is an adapter. A loaded model is converted in place."""
    if isinstance(source, nn.Module):
        require(not quantize, "quantize applies while a model loads. Pass its name, or a model loaded quantised.")
        return _convert(source, device, dtype)
    name = name_of(source)
    with _explained("the weights of", name):
        base = _base_of(name)
        model = AutoModelForCausalLM.from_pretrained(
            base or name, dtype=dtype, device_map={"": device}, **_quantization(quantize, dtype)
        )
        return PeftModel.from_pretrained(model, name, is_trainable=True) if base else model


def _convert(model: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Widens weights to float32 if that is asked for, but never rounds the caller's weights."""
    if getattr(model, "is_quantized", False):
        return model
    for weight in model.parameters():
        if weight.is_floating_point() and weight.dtype != dtype:
            weight.data = weight.data.float()
    return model.to(device)


def _quantization(quantize: str | None, dtype: torch.dtype) -> dict[str, Any]:
    if quantize is None:
        return {}
    require(importlib.util.find_spec("bitsandbytes"), "quantize needs bitsandbytes: pip install bitsandbytes")
    if quantize == "8bit":
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"quantization_config": config}


def _base_of(name: str) -> str | None:
    """The base model, if `name` is an adapter."""
    return PeftConfig.from_pretrained(name).base_model_name_or_path if find_adapter_config_file(name) else None


@contextmanager
def _explained(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UsageError(f"Cannot load {what} {name!r}. Give a Hub name or a model's folder. ({cause})") from error


def fingerprint(weights: Iterable[Tensor]) -> int:
    """Of the first values of each weight, whatever their order, names and precision."""
    starts = (weight.detach().flatten()[:256].bfloat16().float().cpu().numpy() for weight in weights)
    return sum(zlib.crc32(start.tobytes()) for start in starts)


def lasting_name(source: Source) -> str:
    """The name from which the model, adapter aside, can be loaded again; empty if it has changed in memory."""
    name = name_of(source)
    if not name or not isinstance(source, nn.Module) or getattr(source, "is_quantized", False):
        return name
    try:
        saved = AutoModelForCausalLM.from_pretrained(_base_of(name) or name, dtype="auto")
    except (OSError, ValueError):
        return ""
    own = (weight for key, weight in source.named_parameters() if "lora_" not in key and "modules_to_save" not in key)
    return name if fingerprint(own) == fingerprint(saved.parameters()) else ""
