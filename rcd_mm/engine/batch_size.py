"""The batch and the rate of a run, which do not depend on how many processes share it."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.runner import Runner

from rcd_mm.compat import checkpoint_to_resume, unbuilt_loader_configs
from rcd_mm.store.checkpoints import read_checkpoint
from rcd_runtime.utils.errors import RCDError


@dataclass(frozen=True)
class BatchPlan:
    """How many images each step of the optimiser sees, and how its rate is scaled for them.

    Attributes:
        per_process: The images of one forward pass in one process.
        accumulation: The forward passes that make one step.
        rate_scale: What multiplies the config's rate.
        shared: False where MMEngine's rule held: each process takes the config's whole batch.
    """

    processes: int
    per_process: int
    accumulation: int
    rate_scale: float
    shared: bool

    @property
    def total(self) -> int:
        return self.processes * self.per_process * self.accumulation

    def record(self, cfg: Config) -> dict[str, Any]:
        """The plan as `run.json` holds it, with the total batch and the rate that result."""
        rate = cfg.optim_wrapper.get("optimizer", {}).get("lr")
        return {"total": self.total, "rate": rate and rate * self.rate_scale, **asdict(self)}

    def __str__(self) -> str:
        return (
            f"{self.total} images a step ({self.processes} processes x {self.per_process} images x "
            f"{self.accumulation} accumulated), at {self.rate_scale:.4g} times the config's rate"
        )


def plan_batch(cfg: Config, processes: int = 1, shared: bool = True) -> BatchPlan:
    """Share the step that one process would take. Where it does not divide, the batch and the rate grow together.

    A batch that already adds up to `auto_scale_lr.base_batch_size` over the processes stays as it is. With
    `auto_scale_lr.enable`, each process takes the whole batch, and the rate follows the total. Without `shared`,
    MMEngine's own rule holds.

    >>> cfg = Config({"train_dataloader": {"batch_size": 6}, "optim_wrapper": {"accumulative_counts": 4}})
    >>> print(plan_batch(cfg, 8), plan_batch(cfg, 16), sep="\\n")
    24 images a step (8 processes x 3 images x 1 accumulated), at 1 times the config's rate
    32 images a step (16 processes x 2 images x 1 accumulated), at 1.333 times the config's rate
    """
    size, accumulation = cfg.train_dataloader.get("batch_size", 1), cfg.optim_wrapper.get("accumulative_counts", 1)
    if not all(isinstance(count, int) and count > 0 for count in (size, accumulation)):
        raise RCDError(
            "train_dataloader.batch_size and optim_wrapper.accumulative_counts must be whole numbers from 1; "
            f"got {size} and {accumulation}."
        )
    scaling, step = cfg.get("auto_scale_lr") or {}, size * accumulation
    base = scaling.get("base_batch_size")
    if scaling.get("enable"):
        if not base:
            raise RCDError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config.")
        return BatchPlan(processes, size, accumulation, processes * (step if shared else size) / base, shared)
    if not shared or processes * step == base:
        return BatchPlan(processes, size, accumulation, 1.0, shared)
    # BatchNorm, and the methods that mix images, need two.
    share = max(math.ceil(step / processes), min(size, 2))
    accumulation = math.ceil(share / size)
    size = math.ceil(share / accumulation)
    return BatchPlan(processes, size, accumulation, processes * size * accumulation / step, shared)


def apply_batch_plan(runner: Runner) -> BatchPlan | None:
    """Set the batch, the accumulation and the rate of a runner that has yet to build them."""
    cfg, loader = runner.cfg, unbuilt_loader_configs(runner).get("train")
    if loader is None or not cfg.get("train_dataloader"):
        return None
    plan = plan_batch(cfg, runner.world_size, shared=False)
    if "part" not in loader["dataset"]:  # A stock data set keeps MMEngine's rule.
        return plan
    # A run goes on by the rule that it began with. A checkpoint that records no batch had MMEngine's.
    checkpoint = checkpoint_to_resume(runner)
    if checkpoint and not read_checkpoint(Path(checkpoint).expanduser())[1].get("batch", {}).get("shared"):
        return plan
    stated, plan = plan, plan_batch(cfg, runner.world_size)
    loader["batch_size"] = plan.per_process
    if plan.accumulation != stated.accumulation:
        runner.optim_wrapper["accumulative_counts"] = plan.accumulation
    # MMEngine multiplies the rate by the images of one forward pass in all processes, over this base.
    base = plan.processes * plan.per_process / plan.rate_scale
    runner.auto_scale_lr = {"enable": plan.rate_scale != 1, "base_batch_size": base}
    if plan.per_process < stated.per_process and get_device() == "cuda":
        cfg.setdefault("sync_bn", "torch")  # Each process alone would have too few images for its statistics.
    return plan
