"""The score that a method brings with it."""

from torch import Tensor

from rcd_mm.osr.outputs import Outputs
from rcd_mm.osr.scores.base import Score, register_score
from rcd_runtime.utils.errors import RCDError


@register_score("head")
class HeadScore(Score):
    """Passes on `Outputs.head_score`."""

    summary = "The head's own score, such as a prototype distance or a flow's density"
    source = "The head's method"
    fidelity = "that of the head"
    needs_head_score = True

    def compute(self, outputs: Outputs) -> Tensor:
        if outputs.head_score is None:
            raise RCDError("This model's head has no score of its own. Replace the score 'head', say by 'max_logit'.")
        return outputs.head_score
