"""The subcommands that rcd_mm adds to `rcd`, through the entry point `rcd.commands`.

The table lies outside the package because importing any part of that imports torch, and `rcd --help` should not wait.
"""

from rcd_runtime.cli import Command

_SUMMARIES = {
    "fit": 'Train on your photos and save a model that answers a class or "unknown".',
    "evaluate": "Measure a model on test photos: every metric, for each tier of unknown images.",
    "calibrate": "Set a model's threshold again, from new photos of its classes or for another level.",
    "update": "Add photos, classes or negatives to a model, or remove a class, without the old photos.",
    "review": "Go through a model's answers for new photos on a local page, label them, and update the model.",
    "discover": "Group the photos that a model rejects into candidate classes, in a CSV for you to label.",
    "explain": "Say why a model answers as it does for one photo, and draw which regions counted.",
    "compare": "Rank methods, backbones and image sizes on your photos, and print the best one's `fit` command.",
    "export": "Write a model as one ONNX file, or as a folder that answers without torch.",
    "adopt": 'Teach a trained MMPretrain classifier to answer "unknown", without retraining it.',
    "download": "Download a published data set to where the shipped configs look for it. Run it again to go on.",
    "train": "Train a config, calibrate and save its model, and test it.",
    "test": "Calibrate a checkpoint on the held-out images and test it.",
    "bench": "Run a plan of methods x data x seeds x options, and print its table. Run it again to go on.",
    "report": "Tables and plots of finished runs and of other programs' results, as one HTML file or as LaTeX.",
    "metrics": "Every metric, with intervals and paired tests, from the predictions or the arrays of any program.",
}
COMMANDS = {name: Command(f"rcd_mm.cli.{name}", summary) for name, summary in _SUMMARIES.items()}
