"""The default schedule, and bf16 training on CPUs and GPUs alike."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.optim import OptimWrapper, _ParamScheduler
from mmpretrain.registry import OPTIM_WRAPPERS, PARAM_SCHEDULERS
from torch import nn

from rcd_runtime.utils.errors import RCDError

PRECISIONS = ("auto", "bf16", "fp32")


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(_ParamScheduler):
    """A linear warm-up over the share `warmup` of the steps, then `cycles` cosine falls to `floor` times the rate."""

    def __init__(self, optimizer: Any, warmup: float = 0.1, cycles: int = 1, floor: float = 0.0, **kwargs: Any) -> None:
        self.warmup, self.cycles, self.floor = warmup, cycles, floor
        super().__init__(optimizer, param_name="lr", **kwargs)

    def _get_value(self) -> list[float]:
        steps = self.end - self.begin
        warm_steps = int(self.warmup * steps)
        if self.last_step < warm_steps:
            factor = (self.last_step + 1) / warm_steps
        else:
            phase = (self.last_step - warm_steps) * self.cycles / (steps - warm_steps) % 1
            factor = self.floor + (1 - self.floor) * (1 + math.cos(math.pi * phase)) / 2
        return [factor * rate for rate in self.base_values]


@OPTIM_WRAPPERS.register_module()
class Bf16OptimWrapper(OptimWrapper):
    """Trains under autocast to bfloat16, which needs no loss scaler. MMEngine's `AmpOptimWrapper` refuses a CPU."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast(get_device(), dtype=torch.bfloat16):
            yield


def has_fast_bf16() -> bool:
    """Whether bfloat16 beats float32 here. Intel's AVX-512 has the instructions, but without AMX they are slower."""
    if get_device() == "cuda":
        return torch.cuda.get_device_capability()[0] >= 8
    flags: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # Older torch lacks it.
    is_amd = flags.get("sse4a")
    return get_device() == "cpu" and bool(flags.get("amx_bf16") or (is_amd and flags.get("avx512_bf16")))


def with_precision(optim_wrapper: dict[str, Any], precision: str) -> dict[str, Any]:
    """The wrapper's config for `precision`. `--amp` asks for `AmpOptimWrapper`, which on a CPU becomes bf16."""
    if precision not in PRECISIONS:
        raise RCDError(f"train_cfg.precision must be one of {', '.join(PRECISIONS)}; got {precision!r}.")
    wrapper = optim_wrapper.get("type", "OptimWrapper")
    amp_on_cpu = wrapper == "AmpOptimWrapper" and get_device() == "cpu"
    wants_bf16 = precision == "bf16" or (precision == "auto" and has_fast_bf16())
    if amp_on_cpu or (wrapper == "OptimWrapper" and wants_bf16):
        kept = {key: value for key, value in optim_wrapper.items() if key not in ("loss_scale", "dtype")}
        return {**kept, "type": "mmpretrain.Bf16OptimWrapper"}
    return optim_wrapper
