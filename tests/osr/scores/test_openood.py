"""The scores that pytorch-ood lacks, against plain loops over one image at a time."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import logsumexp, softmax
from sklearn.covariance import EmpiricalCovariance
from torch import nn

from rcd_mm.osr.outputs import LinearLayer, Outputs
from rcd_mm.osr.scores import FitData, build_score
from rcd_runtime.utils.errors import RCDError
from tests.osr.scores.problems import assert_matches, fitted, make_problem

PROBLEM = make_problem()
DATA, QUERIES = PROBLEM.data, PROBLEM.queries
TRAINED, TRAINED_LOGITS, ASKED, ASKED_LOGITS = (part.double().numpy() for part in (*DATA.outputs[:2], *QUERIES[:2]))
WEIGHT, BIAS = (part.double().numpy() for part in DATA.last_layer)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


@pytest.mark.parametrize("power", [1, 4])
def test_relation(power):
    def one(h, z):
        relations = (unit(TRAINED) @ unit(h)) * (softmax(TRAINED_LOGITS, 1) @ softmax(z))
        return sum(each**power for each in relations if each > 0.03)

    assert_matches(fitted("relation", DATA, power=power)(QUERIES), list(map(one, ASKED, ASKED_LOGITS)))


def test_residual():
    origin = -np.linalg.pinv(WEIGHT) @ BIAS
    rest = np.linalg.svd(TRAINED - origin)[2][6:]
    assert_matches(fitted("residual", DATA, dimension=6)(QUERIES), -np.linalg.norm((ASKED - origin) @ rest.T, axis=1))


def test_ssd():
    assert_matches(fitted("ssd", DATA)(QUERIES), -EmpiricalCovariance().fit(unit(TRAINED)).mahalanobis(unit(ASKED)))


def test_cfood_is_the_least_neighbourhood_that_enough_images_count_it_in():
    bank, sizes = unit(TRAINED), np.r_[1:101, 105:501:5, 510:991:10] / 1000
    among_themselves = np.sort(np.linalg.norm(bank[:, None] - bank, axis=2))

    def one(h):
        distances = np.linalg.norm(bank - unit(h), axis=1)
        reached = ((distances <= among_themselves[:, max(int(size * 400), 1)]).mean() for size in sizes)
        return -next((size for size, share in zip(sizes, reached, strict=True) if share >= 0.05), 1)

    expected = list(map(one, ASKED))
    assert len(set(expected)) > 10
    # OpenOOD's shares lie a little off these round ones.
    assert fitted("cfood", DATA, share=0.05)(QUERIES).tolist() == pytest.approx(expected, abs=0.0051)


def test_weiper():
    score = fitted("weiper", DATA, copies=7)
    copies = score.weight.double().view(7, 5, 20).numpy()
    lengths = np.linalg.norm(copies - WEIGHT, axis=2) / np.linalg.norm(WEIGHT, axis=1)
    assert lengths == pytest.approx(1.8, abs=1e-5)

    def logits(h):
        return copies @ h + BIAS

    def divergence(own, trained, window, least):
        def histogram(values):
            return np.histogram(values, 100, (trained.min(), trained.max()))[0] / values.size

        padded = np.pad(histogram(own), ((window - 1) // 2, window // 2), "edge")
        p, q = np.convolve(padded, np.ones(window) / window, "valid") + least, histogram(trained) + least
        p, q = p / p.sum(), q / q.sum()
        return (p * np.log(p / q) + q * np.log(q / p)).sum()

    trained = np.stack(list(map(logits, TRAINED)))
    expected = [
        0.1 * softmax(logits(h), 1).max(1).mean()
        - divergence(h, TRAINED, 4, 0.01)
        - 2.5 * divergence(logits(h), trained, 15, 0.025)
        for h in ASKED
    ]
    assert_matches(score(QUERIES), expected)


def test_a_score_too_large_to_store_is_refused_before_it_is_drawn():
    with pytest.raises(RCDError, match="would store 1,000,000,000 numbers"):
        fitted("weiper", DATA, copies=10**7)


@pytest.fixture
def network():
    torch.manual_seed(0)
    body, layer = nn.Sequential(nn.Flatten(), nn.Linear(48, 200), nn.GELU()).double(), nn.Linear(200, 3).double()
    return lambda images: Outputs(body(images), layer(body(images))), layer


def images(count, seed):
    return torch.randn(count, 3, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def gradient_of(objective, image):
    return torch.autograd.functional.jacobian(objective, image[None])[0]


@pytest.mark.parametrize("name", ["adascale", "adascale_l"])
def test_adascale(name, network):
    run, layer = network

    def reaction(image):
        gradient, nudged = gradient_of(lambda x: run(x).logits.max(), image).flatten(), image.flatten().clone()
        for place in gradient.abs().argsort()[:2]:
            nudged[place] += 0.5 * gradient[place].sign()
        h, moved = (run(each.view(1, 3, 4, 4)).features[0] for each in (image, nudged))
        order = h.argsort(descending=True)
        return (moved[order[:10]].relu().sum() + 10 * (h - moved)[order[:2]].abs().sum()).item()

    def one(image):
        rank = np.mean(np.array(usual) <= reaction(image))
        h, z, _ = (part if part is None else part[0].detach() for part in run(image[None]))
        ratio = h.relu().sum() / h.relu().topk(200 - round(200 * (0.6 + (1 - rank) * 0.3))).values.sum()
        return logsumexp((layer(h * ratio.exp()) if name == "adascale" else z * ratio**2).detach())

    known, asked, score = images(30, 1), images(8, 2), build_score({"type": name, "least": 0.6, "most": 0.9})
    usual = list(map(reaction, known))
    with torch.no_grad():
        data = FitData(run(known), torch.arange(30) % 3, "abc", LinearLayer(layer.weight, layer.bias))
        with pytest.raises(RCDError, match="needs the training images themselves"):
            score.fit(data)
        score.fit(replace(data, probe=lambda own, _: own.probe(run, known, run(known), None).head_score))
        actual = score(score.probe(run, asked, run(asked), None))
    assert_matches(actual, list(map(one, asked)))


def test_iodin_moves_only_the_value_with_the_largest_gradient(network):
    (run, _), asked, std = network, images(5, 3), torch.tensor([0.2, 0.4, 0.5])
    steps = build_score({"type": "iodin", "epsilon": 0.1}).perturb(lambda x: run(x).logits, asked, std) - asked
    for image, step in zip(asked, steps, strict=True):
        gradient = gradient_of(lambda x: (run(x).logits / 1000).log_softmax(1).max(), image).flatten()
        place = gradient.abs().argmax().item()
        assert step.flatten().nonzero().flatten().tolist() == [place]
        assert step.sum().item() == pytest.approx(math.copysign(0.1 / std[place // 16].item(), gradient[place].item()))
