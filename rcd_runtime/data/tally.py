"""The account of one source of data: each of its files, rows or annotations is used, or is counted under its cause."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from rcd_runtime.data.names import first_few


@dataclass
class Tally:
    """What became of the things in a folder or a label file.

    `found` is counted in the source and `used` in the result, apart from the code that leads from one to the other. So
    whatever that code drops without giving a cause still shows, as the difference.

    Args:
        source: The folder or file, for messages.
        unit: What is counted, in the plural, such as "files".
        found: How many the source holds.
        used: How many became an image of the data set.

    >>> tally = Tally("photos", "files", found=6, used=2)
    >>> tally.leave_out("videos, which are not read", ["'a.mp4'", "'b.mp4'"])
    >>> tally.leave_out("files beside the class folders", ["'LICENSE'"], is_expected=True)
    >>> print(*tally.summary(), *tally.warnings(), sep="\\n")
    Used 2 of the 6 files in photos.
    Left out files beside the class folders (1): 'LICENSE'.
    Left out videos, which are not read (2): 'a.mp4', 'b.mp4'.
    Left out files of a kind that is not read (1), in photos.
    """

    source: str
    unit: str
    found: int
    used: int = 0
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """For each cause, the things that it applies to, as messages name them."""
    expected: set[str] = field(default_factory=set)
    """The causes that are no reason for a warning."""

    def leave_out(self, cause: str, names: Iterable[str], is_expected: bool = False) -> None:
        """Count things under their cause.

        Args:
            cause: What they are, in words that follow "Left out".
            names: One for each thing, as a message is to show it.
            is_expected: Whether such things are usual, so that they are mentioned without a warning.
        """
        if names := list(names):
            self.left_out.setdefault(cause, []).extend(names)
            self.expected |= {cause} if is_expected else set()

    @property
    def unexplained(self) -> int:
        return self.found - self.used - sum(map(len, self.left_out.values()))

    def summary(self) -> list[str]:
        """The sum, and the causes that are expected."""
        used = "all" if self.used == self.found else f"{self.used:,} of the"
        return [f"Used {used} {self.found:,} {self.unit} in {self.source}.", *self._causes(expected=True)]

    def warnings(self) -> list[str]:
        """The other causes, and what is left over."""
        rest = f"Left out {self.unit} of a kind that is not read ({self.unexplained:,}), in {self.source}."
        return self._causes(expected=False) + [rest] * (self.unexplained > 0)

    def _causes(self, expected: bool) -> list[str]:
        return [
            f"Left out {cause} ({len(names):,}): {first_few(names)}."
            for cause, names in self.left_out.items()
            if (cause in self.expected) == expected
        ]
