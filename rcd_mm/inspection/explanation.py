"""Why a model answered as it did for one photo, in words and as a picture."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps, PngImagePlugin

from rcd_mm.inspection.inspector import ModelInspector, Neighbour
from rcd_mm.inspection.regions import Regions, colour_key
from rcd_mm.osr.decision import Decision
from rcd_runtime.prediction import Prediction
from rcd_runtime.utils.outputs import OutputKind, writing_output

_SIGN = ("Software", "rcd explain")
_GAP, _LINE, _COLUMNS, _SMALL = 16, 22, 5, 176
_WIDTH = _COLUMNS * (_SMALL + _GAP) + _GAP
_LARGE = (_WIDTH - 3 * _GAP) // 2
_INK, _PAPER = "#1f2933", "white"


@dataclass(frozen=True)
class Explanation:
    """What `explain` found."""

    prediction: Prediction
    words: str
    """The verdict and its reason."""
    percentile: float | None
    """The percentage of known photos that score lower. None for a model without a threshold."""
    neighbours: list[Neighbour]
    """The nearest training photos. There are none if the model stores no features and `train` was not given."""
    regions: Regions
    inspector: ModelInspector = field(repr=False)

    def picture(self) -> Image.Image:
        """What the model saw, the regions that counted with their key, and the nearest training photos at hand."""
        from matplotlib import get_data_path

        # Pillow's own font has only Latin letters.
        font = ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 14)
        shown = [(number, each, each.image) for number, each in enumerate(self.neighbours, 1) if each.image is not None]
        top, row_height = 2 * _GAP + 4 * _LINE + _LARGE, _SMALL + 2 * _LINE + _GAP
        rows = -(-len(shown) // _COLUMNS)
        page = Image.new("RGB", (_WIDTH, top + rows * row_height if shown else top - _LINE), _PAPER)
        draw = ImageDraw.Draw(page)

        def write(text: str, left: int, up: int, width: int) -> None:
            text = " ".join(text.split())[: width // 2]
            while draw.textlength(text, font) > width:
                text = f"{text[:-2]}…"
            draw.text((left, up), text, _INK, font)

        def paste(image: Image.Image, left: int, up: int, side: int) -> None:
            page.paste(ImageOps.pad(image, (side, side), color=_PAPER), (left, up))

        prediction, regions = self.prediction, self.regions
        counted = f"What spoke for {prediction.closest}" if regions.weights.any() else "No region stands out"
        panels = {f"What the model saw. Answer: {prediction.prediction or prediction.verdict}": regions.seen}
        for column, (title, image) in enumerate((panels | {counted: regions.overlay()}).items()):
            write(title, _GAP + column * (_LARGE + _GAP), _GAP, _LARGE)
            paste(image, _GAP + column * (_LARGE + _GAP), _GAP + _LINE, _LARGE)
        if regions.weights.any():
            left, up = 2 * _GAP + _LARGE, _GAP + _LINE + _LARGE + 6
            page.paste(colour_key((_LARGE, _LINE - 8)), (left, up))
            draw.text((left, up + _LINE - 4), "Grey: did not count", _INK, font)
            draw.text((left + _LARGE, up + _LINE - 4), "Orange: counted most", _INK, font, anchor="ra")
        if shown:
            write("The nearest training photos", _GAP, top - _LINE, _WIDTH)
        for place, (number, neighbour, source) in enumerate(shown):
            left, up = _GAP + place % _COLUMNS * (_SMALL + _GAP), top + place // _COLUMNS * row_height
            paste(self.inspector.as_seen(source), left, up, _SMALL)
            write(f"{number}. {neighbour.label}", left, up + _SMALL + 4, _SMALL)
            write(f"similarity {neighbour.similarity:.2f}", left, up + _SMALL + _LINE, _SMALL)
        return page


def score_percentile(decision: Decision, score: float | None) -> float | None:
    """The percentage of the known photos that set the threshold which score lower. Ties count half."""
    known = decision.calibration.held_out_scores
    if score is None or known is None or not len(known):
        return None
    return 50 * int((known.double() < score).sum() + (known.double() <= score).sum()) / len(known)


def verdict_in_words(decision: Decision, prediction: Prediction) -> str:
    """The answer and its reason, for someone who is no expert."""
    closest, threshold, standing = repr(prediction.closest), decision.threshold, _standing(decision, prediction.score)
    if prediction.verdict == "unknown" and threshold:
        return (
            f"The answer is unknown: the photo is too unlike the model's classes. {standing}The model rejects about "
            f"the lowest {100 - threshold.level * 100:.3g}%. The closest class is {closest}."
        )
    rival = f" The next class is {prediction.candidates[1]!r}." if len(prediction.candidates) > 1 else ""
    chance = ""
    if prediction.confidence is not None and rival:
        share = "over 99%" if prediction.confidence > 0.99 else f"{prediction.confidence:.0%}"
        chance = f"If it is of a known class, the chance that {closest} is right is {share}."
    if prediction.verdict == "unsure" and decision.error_cap:
        return (
            f"The answer is unsure: the photo looks like a known class, but not clearly like one. {standing}{chance} "
            f"The cap on errors asks for {decision.error_cap.value:.1%}.{rival}"
        )
    if threshold is None:
        standing = "The model has no threshold, so it would accept any photo. "
    return " ".join(f"The answer is {closest}. {standing}{chance}{rival}".split())


def _standing(decision: Decision, score: float | None) -> str:
    if (percentile := score_percentile(decision, score)) is None:
        return ""
    if percentile in (0, 100):
        side = "higher" if percentile else "lower"
        return f"It scores {side} than all {len(decision.calibration):,} known photos that set the threshold. "
    share = f"{percentile:.0f}" if 10 <= percentile <= 99 else f"{min(max(percentile, 0.1), 99.9):.1f}"
    return f"It scores higher than {share}% of known photos. "


def _is_signed(file: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(file) as earlier:
        return earlier.info.get(_SIGN[0]) == _SIGN[1]
    return False


PICTURE_FILE = OutputKind("rcd explain", _is_signed, ".png")


def save_picture(picture: Image.Image, out: Path, overwrite: bool) -> None:
    notes = PngImagePlugin.PngInfo()
    notes.add_text(*_SIGN)
    with writing_output(out, PICTURE_FILE, overwrite) as partial:
        picture.save(partial, "PNG", pnginfo=notes)
