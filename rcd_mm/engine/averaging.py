"""MMEngine's `EMAHook` in a run of several stages."""

from mmengine.hooks import EMAHook
from mmengine.runner import Runner


def restart_averages(runner: Runner) -> None:
    """The next step copies the whole model, so an average spans one stage.

    Across stages it would blend networks that subtract different pools, keep part of a trained branch's random start,
    and miss any change to a buffer of integers, such as the pool's size.
    """
    for hook in runner.hooks:
        if isinstance(hook, EMAHook):
            hook.ema_model.steps.zero_()


def swap_averaged_weights(runner: Runner) -> None:
    """Exchange the model's weights with their average, if that is what tests use. A second call undoes it."""
    for hook in runner.hooks:
        if isinstance(hook, EMAHook) and getattr(hook, "evaluate_on_ema", True):
            hook._swap_ema_parameters()
