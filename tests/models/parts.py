"""Small classifiers that take feature vectors, and a way to watch the real training loop."""

from dataclasses import dataclass

import torch
from mmengine.registry import DefaultScope
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample

from rcd_mm.apis.configs import load_method
from rcd_mm.apis.runs import train
from rcd_mm.engine.staged_loop import StagedTrainLoop
from tests.tiny import BACKBONE

CLASSES = 3


def build(config):
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        return MODELS.build(config)


def classifier(method, **overrides):
    """The model of a shipped method on the tiny backbone. Keywords are merged into its parts."""
    config = load_method(method).to_dict()["model"]
    config["head"]["num_classes"] = CLASSES
    config["backbone"] = {"type": "TimmEncoder", "model_name": BACKBONE, "pretrained": False}
    for part, options in overrides.items():
        config[part] = {**config.get(part, {}), **options}
    torch.manual_seed(0)
    return build(config)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def labelled(labels):
    return [DataSample(gt_label=torch.tensor([int(label)])) for label in labels]


def reached_by(loss, module):
    """The names of the parameters on which `loss` has a gradient that is not zero."""
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    gradients = torch.autograd.grad(loss, list(weights.values()), retain_graph=True, allow_unused=True)
    return {name for name, gradient in zip(weights, gradients, strict=True) if gradient is not None and gradient.any()}


def copy_of_state(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def differences(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@dataclass
class Epoch:
    stage: str
    before: dict
    after: dict
    rates: list

    @property
    def changed(self):
        return differences(self.before, self.after)


def watch_training(cfg, monkeypatch):
    """Train `cfg`. Returns the loop, and for each epoch the model's state around it and the rate of each step."""
    epochs, loops = [], []
    run_epoch, run_iter = StagedTrainLoop.run_epoch, StagedTrainLoop.run_iter

    def watched_epoch(loop):
        loops.append(loop)
        epochs.append(Epoch("", copy_of_state(loop.runner.model), {}, []))
        run_epoch(loop)
        epochs[-1].stage, epochs[-1].after = loop.stage.name, copy_of_state(loop.runner.model)

    def watched_iter(loop, index, batch):
        epochs[-1].rates.append(loop.runner.optim_wrapper.get_lr()["lr"][0])
        run_iter(loop, index, batch)

    with monkeypatch.context() as patch:
        patch.setattr(StagedTrainLoop, "run_epoch", watched_epoch)
        patch.setattr(StagedTrainLoop, "run_iter", watched_iter)
        train(cfg, quiet=True)
    return loops[0], epochs
