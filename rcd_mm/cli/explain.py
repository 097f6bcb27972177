"""Say why a model answers as it does for one photo, and draw which regions counted."""

import argparse

from rcd_mm.apis.explain import NEIGHBOURS, explain
from rcd_mm.cli.common import add_model, call
from rcd_runtime.cli.common import add_columns, print_wrapped
from rcd_runtime.data.keys import key_text
from rcd_runtime.prediction import score_text
from rcd_runtime.utils import limits
from rcd_runtime.utils.progress import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    add("photo", metavar="PHOTO", help="the one image whose answer to explain")
    add("--train", metavar="DATA", help="the model's training photos, to name and show the nearest ones")
    add_columns(parser)
    nearest = f"how many of the nearest training photos to list, {limits.NEIGHBOURS} (default: %(default)s)"
    add("--neighbours", type=int, default=NEIGHBOURS, metavar="N", help=nearest)
    add("--out", default="explanation.png", metavar="FILE", help="the PNG file to draw (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace an earlier picture even if it was edited, but never a photo")


def run(args: argparse.Namespace) -> int:
    found = call(explain, args)
    print_wrapped(found.words)
    figures = {"Score": found.prediction.score, "threshold": found.prediction.threshold}
    shown = [f"{name} {score_text(value)}" for name, value in figures.items() if value is not None]
    shown += [] if found.percentile is None else [f"percentile {found.percentile:.1f} among known photos"]
    print(f"\n{', '.join(shown)}.\n")
    if found.neighbours:
        print("The nearest training photos, by similarity:")
        width = max(len(each.label) for each in found.neighbours)
        for number, each in enumerate(found.neighbours, 1):
            where = printable(each.path or key_text(each.key))
            print(f"{number:3}. {each.similarity:.3f}  {each.label:{width}}  {where}")
    if args.neighbours and not args.train:
        print(f"Add --train DATA to see {'those' if found.neighbours else 'the nearest training'} photos.")
    print(f"Wrote {args.out}: what the model saw, and roughly which regions spoke for {found.prediction.closest!r}.")
    return 0
