"""Keeping a training step from waiting for the GPU, as it would to copy a batch there or to read a loss back."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from mmengine.dist import all_reduce
from torch import Tensor


def copied_ahead(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """The batches, whose images go to a GPU on a stream of their own.

    No step waits for the GPU, so the CPU runs ahead, and queues this copy while the last step is still at work.
    """
    copying = torch.cuda.Stream(device) if device.type == "cuda" else None
    for batch in batches:
        if copying and isinstance(batch, dict) and isinstance(batch.get("inputs"), torch.Tensor):
            with torch.cuda.stream(copying):
                inputs = batch["inputs"].to(device, non_blocking=True)
            computing = torch.cuda.current_stream(device)
            computing.wait_stream(copying)
            inputs.record_stream(computing)  # Its memory must not be reused before the step has read it.
            batch = {**batch, "inputs": inputs}
        yield batch


class UnreadLosses:
    """The losses of the latest steps, left on the device."""

    def __init__(self) -> None:
        self._steps: list[dict[str, Tensor]] = []

    def add(self, terms: Mapping[str, Tensor]) -> None:
        self._steps.append({name: value.detach().float().reshape(()) for name, value in terms.items()})

    def read(self) -> list[dict[str, float]]:
        """Each step's terms since the last reading. They are averaged over the ranks, so that all stop together."""
        steps, self._steps = self._steps, []
        values = torch.stack([value for terms in steps for value in terms.values()])
        all_reduce(values, "mean")
        numbers = iter(values.tolist())
        return [{name: next(numbers) for name in terms} for terms in steps]
