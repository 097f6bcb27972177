"""Go through a model's answers for new photos on a local page, decide on them, and update the model."""

import argparse

from rcd_mm.cli.common import add_model, call
from rcd_mm.reviewing.review import review
from rcd_runtime.cli.common import add_columns, shell_word


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    add("photos", nargs="+", metavar="PHOTOS", help="the new images to review, or folders of them")
    add("--train", metavar="DATA", help="the model's training photos, to show the audit's suspects and nearest photos")
    add_columns(parser)
    add("--decisions", metavar="FILE", help="the CSV that saves and resumes your work (default: MODEL-decisions.csv)")
    add("--out", metavar="NEW", help="the updated model's folder (default: the last update's, or MODEL-2, MODEL-3...)")
    add("--overwrite", action="store_true", help="let the updated model replace any model that is in --out")
    add("--port", type=int, default=0, metavar="N", help="the page's port on 127.0.0.1 (default: any free one)")
    add("--no-browser", dest="open_browser", action="store_false", help="print the address, and open no browser")


def run(args: argparse.Namespace) -> int:
    with call(review, args, wait=False) as page:
        print(f"Open {page.url}\nEach decision is saved at once in {page.decisions_file}. Ctrl-C stops.", flush=True)
        page.wait()
    if page.updated_model:
        print(f"The updated model is in {page.updated_model}.")
    if decided := len(page.decisions):
        print(f"{page.decisions_file} holds {decided:,} decision{'s' if decided > 1 else ''}.")
    if decided and not page.updated_model:
        print(
            f"To teach them: rcd update {shell_word(args.model)} {shell_word(page.decisions_file)} --keep-all --out NEW"
        )
    return 0
