"""The default schedule, and mixed precision on CPUs and GPUs alike."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.optim import AmpOptimWrapper, OptimWrapper, _ParamScheduler
from mmpretrain.registry import OPTIM_WRAPPERS, PARAM_SCHEDULERS
from torch import nn

from rcd_runtime.utils.errors import RCDError

PRECISIONS = ("auto", "bf16", "fp32")


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(_ParamScheduler):
    """A linear warm-up, then cosine decay with optional restarts.

    Args:
        optimizer: The optimiser or its wrapper, which the runner passes.
        warmup: The share of the steps over which the rate rises.
        cycles: How many times it then falls from its full value.
        floor: The share of the full rate to which it falls.
        kwargs: Those of MMEngine's schedulers, such as `by_epoch`, `begin` and `end`.
    """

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
    """Trains under autocast to bfloat16, which needs no loss scaler. MMEngine's `AmpOptimWrapper` refuses a CPU.

    Args:
        optimizer: The optimiser, or in a config its `dict(type=...)`.
        accumulative_counts: The batches whose gradients make one step.
        clip_grad: The arguments of `torch.nn.utils.clip_grad_norm_`.
    """

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast(get_device(), dtype=torch.bfloat16):
            yield


@OPTIM_WRAPPERS.register_module()
class LossScalingOptimWrapper(AmpOptimWrapper):
    """MMEngine's `AmpOptimWrapper`, made safe for fused SGD. It takes that one's place in every stage.

    Args:
        loss_scale: "dynamic", a fixed number, or the arguments of torch's `GradScaler`.
        dtype: The type to autocast to; by default float16.
        kwargs: Those of `OptimWrapper`: `optimizer`, `accumulative_counts` and `clip_grad`.
    """

    def step(self, **kwargs: Any) -> None:
        # Fused SGD allocates its momentum and leaves the filling to its first step, which the scaler often skips.
        for group in self.optimizer.param_groups:
            if group.get("fused") and group.get("momentum"):
                for weight in group["params"]:
                    if weight.grad is not None and self.optimizer.state[weight].get("momentum_buffer") is None:
                        self.optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight.grad)
        super().step(**kwargs)


def has_fast_bf16() -> bool:
    """Whether bfloat16 beats float32 here. Intel's AVX-512 has the instructions, but without AMX they are slower."""
    if get_device() == "cuda":
        return torch.cuda.get_device_capability()[0] >= 8
    flags: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # Older torch lacks it.
    is_amd = flags.get("sse4a")
    return get_device() == "cpu" and bool(flags.get("amx_bf16") or (is_amd and flags.get("avx512_bf16")))


def with_precision(optim_wrapper: dict[str, Any], precision: str) -> dict[str, Any]:
    """The wrapper's config for this precision. The `AmpOptimWrapper` of `--amp` is bf16 on a CPU or Apple's GPU."""
    if precision not in PRECISIONS:
        raise RCDError(f"train_cfg.precision must be one of {', '.join(PRECISIONS)}; got {precision!r}.")
    wrapper = optim_wrapper.get("type", "OptimWrapper")
    if wrapper == "AmpOptimWrapper" and get_device() not in ("cpu", "mps"):
        return {**optim_wrapper, "type": "mmpretrain.LossScalingOptimWrapper"}
    wants_bf16 = precision == "bf16" or (precision == "auto" and has_fast_bf16())
    if wrapper == "AmpOptimWrapper" or (wrapper == "OptimWrapper" and wants_bf16):
        if get_device() == "mps" and torch.__version__ < "2.6":
            raise RCDError("Mixed precision on Apple's GPU needs torch 2.6. Upgrade torch, or train in float32.")
        kept = {key: value for key, value in optim_wrapper.items() if key not in ("loss_scale", "dtype")}
        return {**kept, "type": "mmpretrain.Bf16OptimWrapper"}
    return optim_wrapper
