"""How tables name scores and options: as a user types them, or as a paper prints them."""

from collections.abc import Mapping
from typing import Any

from rcd_mm.osr.scores import SCORES
from rcd_mm.report.published import OPTION_TITLES, SCORE_OPTION

_PLUMBING = {"model", "train_cfg", "optim_wrapper", "optimizer", "train_dataloader", "dataset"}
"""Parts of a config key that tell a paper's reader nothing."""


def option_name(key: str) -> str:
    return key.removeprefix("model.")


class Wording:
    """For the terminal, the report and the CSV, whose names can be copied into a command."""

    def name(self, text: str) -> str:
        """That of a data set, a tier, a backbone or a rule."""
        return text

    def score(self, name: str) -> str:
        return name

    def option(self, key: str, value: Any) -> str:
        return f"{option_name(key)}={value}"


class PaperWording(Wording):
    """For a table that goes into a paper as it is.

    >>> PAPER.option("model.score", {"type": "knn", "k": 5}), PAPER.option("model.head.use_bias", True)
    ('KNN, k = 5', 'head use bias = True')
    """

    def name(self, text: str) -> str:
        is_address = "." in text or "/" in text  # As a file's or a hub model's, which must stay exact.
        return text if is_address else text.replace("_", " ")

    def score(self, name: str) -> str:
        return (name in SCORES and SCORES[name].title) or self.name(name[:1].upper() + name[1:])

    def option(self, key: str, value: Any) -> str:
        if isinstance(value, Mapping):
            return ", ".join(self.option(key if name == "type" else name, each) for name, each in value.items())
        if key == SCORE_OPTION:
            return self.score(str(value))
        title = OPTION_TITLES.get(key) or " ".join(part for part in key.split(".") if part not in _PLUMBING)
        return f"{self.name(title)} = {self.name(str(value))}"


TYPED, PAPER = Wording(), PaperWording()
