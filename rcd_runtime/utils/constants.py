"""The label, the class name and the tiers that have a fixed meaning everywhere, and the width of printed text."""

UNKNOWN = -1
"""The label of an image of no known class."""
UNKNOWN_NAME = "unknown"
"""The folder, or CSV label, of such images."""
KNOWN_TIER = "known"
ALL_TIERS = "all"
CANDIDATE_PREFIX = "candidate-"
"""With a number, a group in the CSV of `rcd discover`. It proposes a class, so its photos are not left out together."""
LINE_WIDTH = 100
