import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.torch_version import TorchVersion

from rcd_mm.engine import optim
from rcd_mm.engine.optim import Bf16OptimWrapper, LossScalingOptimWrapper, WarmupCosineLR, with_precision
from rcd_runtime.utils.errors import RCDError

BF16 = "mmpretrain.Bf16OptimWrapper"


def sgd(*rates):
    return torch.optim.SGD([{"params": [torch.zeros(1, requires_grad=True)], "lr": rate} for rate in rates])


def follow(scheduler, steps, group=0):
    rates = []
    for _ in range(steps):
        rates.append(scheduler.optimizer.param_groups[group]["lr"])
        scheduler.optimizer.step()
        scheduler.step()
    return rates


def schedule(steps, **options):
    return follow(WarmupCosineLR(sgd(1.0), end=steps, by_epoch=False, **options), steps)


def test_worked_examples():
    assert schedule(5, warmup=0.4) == pytest.approx([0.5, 1, 1, 0.75, 0.25])
    assert schedule(6, warmup=0, cycles=3, floor=0.2) == pytest.approx([1, 0.6] * 3)
    assert schedule(1) == [1]


def test_after_the_warm_up_it_is_torchs_cosine_with_restarts():
    reference = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(sgd(1.0), T_0=30, eta_min=0.001)
    assert schedule(100, warmup=0.1, cycles=3, floor=0.001)[10:] == pytest.approx(follow(reference, 90))


@given(st.integers(1, 60), st.floats(0, 0.9))
def test_the_rate_rises_to_its_full_value_then_falls_and_is_never_zero(steps, warmup):
    rates = schedule(steps, warmup=warmup)
    peak = rates.index(1)
    assert rates[:peak] == sorted(rates[:peak])
    assert rates[peak:] == sorted(rates[peak:], reverse=True)
    assert min(rates) > 0


def test_each_group_keeps_its_own_rate():
    scheduler = WarmupCosineLR(sgd(1.0, 0.01), warmup=0, end=4, by_epoch=False)
    expected = [0.01 * (1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    assert follow(scheduler, 4, group=1) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("wrapper", "precision", "fast", "device", "expected"),
    [
        ("OptimWrapper", "auto", True, "cpu", BF16),
        ("OptimWrapper", "auto", False, "cpu", "OptimWrapper"),
        ("OptimWrapper", "bf16", False, "cpu", BF16),
        ("OptimWrapper", "fp32", True, "cuda", "OptimWrapper"),
        ("AmpOptimWrapper", "auto", False, "cpu", BF16),
        ("AmpOptimWrapper", "auto", False, "mps", BF16),
        ("AmpOptimWrapper", "auto", True, "cuda", "mmpretrain.LossScalingOptimWrapper"),
        ("OwnWrapper", "auto", True, "cuda", "OwnWrapper"),
    ],
)
def test_precision_chooses_the_wrapper(monkeypatch, wrapper, precision, fast, device, expected):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.6.0"))
    monkeypatch.setattr(optim, "has_fast_bf16", lambda: fast)
    monkeypatch.setattr(optim, "get_device", lambda: device)
    chosen = with_precision({"type": wrapper, "loss_scale": "dynamic", "accumulative_counts": 2}, precision)
    assert (chosen["type"], chosen["accumulative_counts"]) == (expected, 2)
    assert ("loss_scale" in chosen) == (expected != BF16)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="needs fused SGD and a loss scaler on the CPU")
@pytest.mark.filterwarnings("ignore:.*GradScaler")
def test_fused_sgd_starts_its_momentum_rightly_after_a_skipped_first_step(monkeypatch):
    monkeypatch.setattr("mmengine.optim.optimizer.amp_optimizer_wrapper.is_cuda_available", lambda: True)
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, math.nan))
    weight = torch.ones(2, requires_grad=True)
    wrapper = LossScalingOptimWrapper(optimizer=torch.optim.SGD([weight], lr=0.1, momentum=0.9, fused=True))
    wrapper.loss_scaler = torch.amp.GradScaler("cpu")
    for slope in (math.inf, 1, 1):
        wrapper.update_params(slope * weight.sum())
    assert weight.tolist() == pytest.approx([1 - 0.1 - 0.19] * 2)


def test_an_unknown_precision_is_refused():
    with pytest.raises(RCDError, match="auto, bf16, fp32; got 'fp16'"):
        with_precision({}, "fp16")


def test_bf16_computes_in_half_precision_and_updates_float32_weights(monkeypatch):
    monkeypatch.setattr(optim, "get_device", lambda: "cpu")
    layer = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    wrapper = Bf16OptimWrapper(torch.optim.SGD(layer.parameters(), lr=1e-4))
    with wrapper.optim_context(layer):
        output = layer(torch.tensor([[1.0, 2.0]]))
    wrapper.update_params(output.sum())
    assert output.dtype == torch.bfloat16
    assert layer.weight[0].tolist() == pytest.approx([0.9999, 0.9998])


@pytest.mark.parametrize(
    ("flags", "fast"),
    [
        (["amx_bf16", "avx512_bf16"], True),
        (["sse4a", "avx512_bf16"], True),
        (["avx512_bf16"], False),
        (["sse4a"], False),
    ],
    ids=["Intel with AMX", "AMD with bf16", "Intel without AMX", "older AMD"],
)
def test_bf16_is_chosen_only_on_processors_where_it_is_faster(monkeypatch, flags, fast):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(optim, "get_device", lambda: "cpu")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags, True), raising=False)
    assert optim.has_fast_bf16() is fast
