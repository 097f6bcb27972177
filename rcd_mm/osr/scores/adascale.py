"""AdaSCALE: SCALE with a fraction of its own for each image, which follows how its features react to a nudge."""

from collections.abc import Callable

import torch
from torch import Tensor

from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores.base import AGREES_WITH_OPENOOD, FitData, Score, count_option, real_option, register_score
from rcd_mm.osr.scores.gradients import input_gradient
from rcd_mm.osr.scores.logits import energy
from rcd_mm.osr.scores.statistics import FLOOR
from rcd_runtime.utils.errors import RCDError

# The authors' constants.
_NUDGED_SHARE, _STEP = 0.05, 0.5
_SHARE_FOR_LEVEL, _SHARE_FOR_SHIFT, _SHIFT_WEIGHT = 0.05, 0.01, 10


@register_score("adascale")
class AdaScale(Score):
    """E(W h exp(r) + b), where r is the sum of relu(h) over that of its d - round(f d) largest entries.

    The image's 5% least important values are nudged, which gives the features h'. Its reaction Q is the sum of
    relu(h') at the 5% largest entries of h, plus ten times that of |h - h'| at the 1% largest. f falls from `most` to
    `least` with the rank of Q among those of known `images`. These are training images, and validation images for the
    authors. Here `Outputs.head_score` carries Q.
    """

    summary = "SCALE, which scales less for an image whose features a small nudge moves far (AdaSCALE-A)"
    source = "Regmi, 2025, arXiv 2503.08023"
    fidelity = f"{AGREES_WITH_OPENOOD}, but ranked among training images"
    needs_training_images = True
    needs_last_layer = True
    perturbs_input = True
    exportable = False  # The graph would need the network's backward pass.
    state_names = ("bias", "reactions")
    bias: Tensor
    reactions: Tensor

    def __init__(self, least: float = 0.75, most: float = 0.85, images: int = 1000) -> None:
        super().__init__()
        self.most = real_option("most", most, maximum=1)
        self.least = real_option("least", least, maximum=self.most)
        self.images = count_option("images", images)

    def probe(self, network: Callable[[Tensor], Outputs], inputs: Tensor, outputs: Outputs, std: Tensor) -> Outputs:
        gradient = input_gradient(lambda images: network(images).logits.amax(1).sum(), inputs).flatten(1)
        weakest = gradient.abs().topk(int(_NUDGED_SHARE * gradient.shape[1]), largest=False).indices
        nudge = torch.zeros_like(gradient).scatter_(1, weakest, _STEP) * gradient.sign()
        features, nudged = outputs.features, network(inputs + nudge.view(inputs.shape)).features

        def sum_at_largest(values: Tensor, share: float) -> Tensor:
            return values.gather(1, features.topk(max(int(share * features.shape[1]), 1)).indices).sum(1)

        shift = sum_at_largest((features - nudged).abs(), _SHARE_FOR_SHIFT)
        return outputs._replace(head_score=sum_at_largest(nudged.relu(), _SHARE_FOR_LEVEL) + _SHIFT_WEIGHT * shift)

    def estimate(self, data: FitData) -> dict[str, Tensor]:
        if data.probe is None:
            raise RCDError(f"The score {self.name!r} needs the training images themselves, and not only features.")
        reactions = data.probe(self, self.images).to(data.linear.bias)
        return {"bias": data.linear.bias, "reactions": reactions.sort().values}

    def compute(self, outputs: Outputs) -> Tensor:
        return energy((outputs.logits - self.bias) * self._ratio(outputs).exp()[:, None] + self.bias)

    def _ratio(self, outputs: Outputs) -> Tensor:
        assert outputs.head_score is not None
        reactions, width = outputs.head_score.double().contiguous(), outputs.features.shape[1]
        rank = torch.searchsorted(self.reactions, reactions, right=True).double() / len(self.reactions)
        kept = width - (width * (self.most - rank * (self.most - self.least))).round().long()
        sums = outputs.features.double().relu().sort(descending=True).values.cumsum(1)
        top = sums.gather(1, (kept - 1).clamp(min=0)[:, None])[:, 0]
        return (sums[:, -1] / top.clamp(min=FLOOR)).clamp(1, 600)


@register_score("adascale_l")
class AdaScaleLogits(AdaScale):
    """E(r^2 z), with the r of `adascale`."""

    summary = "The same, scaling the logits in the place of the features (AdaSCALE-L)"

    def compute(self, outputs: Outputs) -> Tensor:
        return energy(outputs.logits * self._ratio(outputs).square()[:, None])
