"""Train on your photos and save a model that answers a class or "unknown"."""

import argparse

from rcd_mm.apis.configs import method_names
from rcd_mm.apis.fit import fit
from rcd_mm.apis.fit_options import DEFAULT_BACKBONE, DEFAULT_METHOD, FINETUNED_METHOD, RESIZES, SECOND_BACKBONE
from rcd_mm.cli import common
from rcd_mm.fitting.assessment import NOT_MEASURED, POOR
from rcd_mm.fitting.photos import not_trained_on
from rcd_mm.fitting.saving import assessment_text
from rcd_mm.osr.decision import tensors_of
from rcd_runtime.cli.common import DATA_HELP, shell_word, with_resume_flag
from rcd_runtime.data.catalogue import TEST
from rcd_runtime.data.names import counted
from rcd_runtime.data.reading import read_data

resuming = with_resume_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help=DATA_HELP)
    add("--out", required=True, metavar="MODEL", help="the folder in which to save the model")
    common.add_accept(parser)
    common.add_reject(parser)
    common.add_max_error(parser, "no cap")
    add("--keep-all", action="store_true", help="train also on photos that plainly belong to no class")
    add("--resize", choices=RESIZES, help="squeeze the whole picture to a square (default), or cut out its centre")
    add(
        "--method",
        metavar="NAME|CONFIG",
        help=f"how to train: one of {', '.join(method_names())}, or your own file (default: {DEFAULT_METHOD}; "
        f"with --finetune, {FINETUNED_METHOD})",
    )
    add("--score", metavar="NAME", help="how to tell known from unknown (default: the method's)")
    add(
        "--backbone",
        metavar="NAME",
        help="the pretrained network, by its name in timm or transformers, or A+B to join two (default: "
        f"{DEFAULT_BACKBONE}, and beside it {SECOND_BACKBONE} where that helps)",
    )
    add("--weights", metavar="FILE|none", help="the backbone's weights from a local file, or random ones")
    mode = parser.add_mutually_exclusive_group()
    finetune = "train the backbone too; without --method, keep the frozen model unless the trained one is better"
    mode.add_argument("--finetune", action="store_true", help=finetune)
    mode.add_argument("--frozen", dest="finetune", action="store_false", help="train on cached features (default)")
    add("--no-flip", dest="flip", action="store_false", help="never mirror training photos, even where it seems safe")
    add("--image-size", type=int, metavar="N", help="the input's side in pixels (default: the backbone's own, or 224)")
    add("--epochs", type=int, metavar="N", help="a network's passes over the photos (default: the recipe's)")
    add("--seed", type=int, default=0, metavar="N", help="the seed of training and of the held-out images (default: 0)")
    add("--resume", action="store_true", help="go on with an interrupted fit")
    add("--overwrite", action="store_true", help="replace a finished model that is in --out")
    common.add_descriptions(parser)
    common.add_device(parser)
    common.add_training_inputs(parser)


def run(args: argparse.Namespace) -> int:
    catalogue = read_data(args.data, args.columns)
    model = common.call(fit, args, data=catalogue, descriptions=dict(args.descriptions))
    test_data = shell_word(args.data) if catalogue.part(TEST) else "TEST_PHOTOS"
    split = f" --split {shell_word(args.split)}" if args.split else ""
    columns = f" --columns {shell_word(args.columns)}" if args.columns else ""
    if not catalogue.has_label_file:
        print(" ".join(catalogue.understood))
    record, folder = model.description.record, shell_word(args.out)
    trained_on = len(tensors_of(model.classifier.provenance).get("training_images", ()))
    classes = counted(len(model.classes), "class", "classes")
    print(f"The model is in {args.out}: {classes}, trained on {trained_on:,} images.")
    if others := not_trained_on(model.classifier, catalogue):
        causes = ", ".join(f"{images:,} {cause}" for cause, images in others.items())
        print(f"The rest of the data's {len(catalogue.entries):,} images: {causes}.")
    score = model.classifier.decision.score
    with_score = "its own score" if score.needs_head_score else f"the score {score.name}"
    print(f"{record['method']['title']} on {record['backbone']}, with {with_score}.")
    common.print_name_weight(model)
    if record["pretraining"] == "none":
        print("The backbone was not pretrained, so expect little of it.")
    for approximation in record["approximations"]:
        print(f"An approximation: {approximation}.")
    if assessment := model.assessment:
        print(f"\n{assessment_text(assessment, record, model.advice)}", end="")
    print()
    common.print_decision(model)
    print(f"\nNext:\n  rcd predict {folder} PHOTO_OR_FOLDER")
    print(f"  rcd evaluate {folder} {test_data}{split}{columns if catalogue.part(TEST) else ''}")
    if len(model.classes) > 1 and assessment and assessment.verdict in (POOR, NOT_MEASURED):
        print(f"  rcd compare {shell_word(args.data)}{split}{columns}")
    else:
        print(f"  rcd export {folder} model.onnx")
    return 0
