"""What the training loop tells a model about the stage that it is in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

TrainingFeatures = Callable[[], tuple[Tensor, Tensor]]
"""Returns (N x d features as the part receives them, N labels) of all known training images, from every rank.

The features come from one pass in eval mode with the test pipeline, so call it only when they are needed.
"""


@dataclass(frozen=True)
class Stage:
    """A run of epochs with one optimiser."""

    name: str
    epochs: int
    trains: tuple[str, ...] = ("",)
    """Dotted names of the modules that train; the empty name is the whole model."""
    freezes: tuple[str, ...] = ()
    """Exceptions to `trains`."""
    optim_wrapper: dict[str, Any] = field(default_factory=dict)
    """Merged over the config's own `optim_wrapper`."""
    param_scheduler: list[dict[str, Any]] | None = None
    """MMEngine schedulers, counted from the stage's start."""
    shares_schedule: bool = False
    """The stages that set this run along one schedule, which pauses for the others."""
    fits_head: bool = False
    """Whether the stage begins by fitting the linear head to the features that it then receives."""
    fit_penalty: float | None = None
    """That of `OpenSetLinearHead.fit`."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Anything more that the model's `loss` needs to know."""

    def covers(self, name: str) -> bool:
        """Whether the module or parameter of this dotted name trains."""

        def lies_in(parents: tuple[str, ...]) -> bool:
            return any(not parent or f"{name}.".startswith(f"{parent}.") for parent in parents)

        return lies_in(self.trains) and not lies_in(self.freezes)


class StagedPart:
    """A neck or head that can react to stages. Every method is optional."""

    def enter_stage(self, stage: Stage) -> None:
        """Note the stage. Runs again on resuming, so it must change no weight."""

    def begin_stage(self, stage: Stage, training_features: TrainingFeatures) -> None:
        """One-off work before a stage's first epoch, such as placing centres."""

    def finish_stage(self, stage: Stage, training_features: TrainingFeatures) -> None:
        """One-off work after a stage's last epoch."""
