"""The picture that `rcd explain` writes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps, PngImagePlugin

from rcd_mm.apis.training_photos import Neighbour
from rcd_mm.features.regions import Regions
from rcd_runtime.images.decoding import ImageSource
from rcd_runtime.prediction import Prediction
from rcd_runtime.utils.errors import RCDError
from rcd_runtime.utils.files import replacing

_SIGN = ("Software", "rcd explain")
_GAP, _LINE, _COLUMNS, _SMALL = 16, 22, 5, 176
_WIDTH = _COLUMNS * (_SMALL + _GAP) + _GAP
_LARGE = (_WIDTH - 3 * _GAP) // 2
_INK, _PAPER = "#1f2933", "white"


def draw_explanation(
    prediction: Prediction,
    regions: Regions,
    neighbours: Sequence[Neighbour],
    load: Callable[[ImageSource], Image.Image],
) -> Image.Image:
    from matplotlib import get_data_path

    # Pillow's own font has only Latin letters.
    font = ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 14)
    shown = [(number, each, each.image) for number, each in enumerate(neighbours, 1) if each.image is not None]
    top, row_height = 2 * _GAP + 2 * _LINE + _LARGE, _SMALL + 2 * _LINE + _GAP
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

    counted = f"What spoke for {prediction.closest}" if regions.weights.any() else "No region stands out"
    panels = {f"What the model saw. Answer: {prediction.prediction or prediction.verdict}": regions.seen}
    for column, (title, image) in enumerate((panels | {counted: regions.overlay()}).items()):
        write(title, _GAP + column * (_LARGE + _GAP), _GAP, _LARGE)
        paste(image, _GAP + column * (_LARGE + _GAP), _GAP + _LINE, _LARGE)
    if shown:
        write("The nearest training photos", _GAP, top - _LINE, _WIDTH)
    for place, (number, neighbour, source) in enumerate(shown):
        left, up = _GAP + place % _COLUMNS * (_SMALL + _GAP), top + place // _COLUMNS * row_height
        paste(load(source), left, up, _SMALL)
        write(f"{number}. {neighbour.label}", left, up + _SMALL + 4, _SMALL)
        write(f"similarity {neighbour.similarity:.2f}", left, up + _SMALL + _LINE, _SMALL)
    return page


def refuse_to_replace(out: Path) -> None:
    """Stop unless `out` is a new PNG file or an earlier explanation: a slip must not cost a photo."""
    if out.suffix.lower() != ".png":
        raise RCDError(f"The picture is a PNG file, so its name must end in .png; got {out}.")
    if out.is_file():
        with suppress(OSError, Image.DecompressionBombError), Image.open(out) as earlier:
            if earlier.info.get(_SIGN[0]) == _SIGN[1]:
                return
    if out.exists():
        raise RCDError(f"{out} exists, and `rcd explain` did not write it. Choose another name with --out.")


def save_picture(picture: Image.Image, out: Path) -> None:
    notes = PngImagePlugin.PngInfo()
    notes.add_text(*_SIGN)
    with replacing(out) as partial:
        picture.save(partial, "PNG", pnginfo=notes)
