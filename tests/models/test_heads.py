"""What sets apart each baseline that has a head of its own."""

import math
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rcd_mm.models.heads.arpl import ReciprocalPointHead
from rcd_mm.models.heads.camv import ActivationMapHead
from rcd_mm.models.heads.chen_mean import ClassMeanHead
from rcd_mm.models.heads.gcpl import PrototypeHead
from rcd_mm.models.heads.liu import ContextDebiasHead
from rcd_mm.models.heads.moep_ae import MoEPAutoencoderHead, sample_exponential_power, within_over_between
from rcd_mm.models.heads.openhybrid import CouplingFlow, FlowHead
from rcd_mm.models.stage import Stage
from rcd_runtime.utils.errors import RCDError
from tests.models.parts import CLASSES, classifier, labelled, randn, reached_by

WIDTH = 6
FEATURES, LABELS = randn(8, WIDTH), torch.tensor([0, 1, 2, 0, 1, 2, 0, 0])
MEANS = torch.stack([FEATURES[label == LABELS].mean(0) for label in range(CLASSES)])
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def begun(head, stage="train"):
    with torch.no_grad():
        head.enter_stage(Stage(stage, 1))
        head.begin_stage(Stage(stage, 1), lambda: (FEATURES, LABELS))
    return head


@pytest.mark.parametrize(("radius", "hinge"), [(0, 3), (2.5, 0.5), (4, 0)])
def test_arpl_worked_example(radius, hinge):
    head = ReciprocalPointHead(2, 2, temperature=2)
    head.load_state_dict({"points": torch.tensor([[1.0, 0], [-1, 0]]), "radius": torch.tensor([radius])})
    feature = torch.tensor([[-1.0, 0]])
    assert head(feature).logits.tolist() == [[3, -1]]
    terms = head.loss(feature, torch.tensor([0]))
    assert terms["loss_ce"].item() == pytest.approx(math.log(1 + math.exp(-2)))
    assert terms["loss_radius"].item() == pytest.approx(0.1 * hinge)
    assert reached_by(terms["loss_radius"], head) == ({"points", "radius"} if hinge else set())


def test_gcpl_scores_zero_at_a_class_mean_and_falls_along_every_ray():
    head = begun(PrototypeHead(WIDTH, CLASSES))
    close(head(MEANS).logits.amax(1), torch.zeros(CLASSES), atol=1e-4, rtol=0)
    assert head(MEANS).logits.argmax(1).tolist() == [0, 1, 2]
    near, far = (head(length * randn(200, WIDTH)).logits.amax(1) for length in (100, 1000))
    assert (near < 0).all()
    assert (far < 50 * near).all()


def test_gcpl_loss():
    head = begun(PrototypeHead(WIDTH, CLASSES, channels=4, temperature=2))
    distances = (head.projection(FEATURES)[:, None] - head.prototypes).square().sum(2)
    terms = head.loss(FEATURES, LABELS)
    close(terms["loss_ce"], F.cross_entropy(-distances / 2, LABELS))
    close(1000 * terms["loss_pull"], distances[range(8), LABELS].mean() / 2)


def test_gcpl_keeps_learnt_prototypes_in_a_later_stage():
    head = begun(PrototypeHead(WIDTH, CLASSES))
    learnt = head.prototypes.data.add_(1).clone()
    assert torch.equal(begun(head).prototypes, learnt)


def random_flow():
    flow = CouplingFlow(WIDTH, 5, depth=3).double()
    for weight in flow.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return flow


def test_openhybrids_density_follows_from_the_jacobian():
    flow, points = random_flow(), FEATURES.double()
    latents, log_determinants = flow(points)
    jacobians = [torch.autograd.functional.jacobian(lambda x: flow(x[None])[0][0], point) for point in points]
    expected = torch.stack(jacobians).slogdet().logabsdet
    assert expected.abs().min() > 0.01
    close(log_determinants, expected)
    close(flow.log_density(points), torch.distributions.Normal(0, 1).log_prob(latents).sum(1) + expected)


def test_openhybrid_trains_on_noisy_bits_per_channel_and_scores_without_noise():
    head = FlowHead(WIDTH, CLASSES, channels=4, noise=0.5).eval()
    embedding, normal = head.embed(FEATURES), torch.distributions.Normal(0, 1)
    # A new flow only reorders the channels.
    close(head(FEATURES).head_score, normal.log_prob(embedding).sum(1))
    noisy = embedding + 0.5 * randn(8, 4, seed=5)
    torch.manual_seed(5)
    terms = head.loss(FEATURES, LABELS)
    close(terms["loss_density"], -normal.log_prob(noisy).mean() / math.log(2))
    close(terms["loss_ce"], F.cross_entropy(head.fc(embedding), LABELS))


def test_openhybrids_density_alone_trains_the_backbone():
    model = classifier("openhybrid")
    density = model(randn(8, 3, 16, 16), labelled(LABELS), mode="loss")["loss_density"]
    assert {name.split(".")[0] for name in reached_by(density, model)} == {"backbone", "head"}


def test_openhybrid_refuses_an_embedding_that_has_no_halves():
    with pytest.raises(RCDError, match=r"model\.head\.channels must be even.*got 5"):
        FlowHead(WIDTH, CLASSES, channels=5)


def test_camv_tells_a_peaked_map_from_a_flat_one_with_the_same_logits():
    head = ActivationMapHead(2, 2)
    head.load_state_dict({"fc.weight": torch.eye(2), "fc.bias": torch.tensor([0.5, 0])})
    flat, peaked, other_class = [[2.0, 2], [2, 2]], [[8.0, 0], [0, 0]], [[-9.0, 9], [0, 0]]
    maps = torch.tensor([[flat, other_class], [peaked, other_class]])
    outputs = head(maps.mean((2, 3)), maps)
    assert outputs.logits.tolist() == [[2.5, 0], [2.5, 0]]
    assert outputs.head_score.tolist() == [2.5, 8.5]


@pytest.mark.parametrize("peaks", [4, 100], ids=["the whole map", "more than the map"])
@pytest.mark.parametrize("adapter", [{}, {"adapter": {"type": "FeatureAdapter", "hidden_channels": 0}}])
def test_camv_over_the_whole_map_is_the_max_logit(peaks, adapter):
    model, images = classifier("camv", head={"peaks": peaks}, **adapter).eval(), randn(8, 3, 64, 64)
    with torch.no_grad():
        model.begin_stage(Stage("train", 1), lambda: (model.encode(images)[0], LABELS))
    outputs = model.infer(images)
    close(outputs.head_score, outputs.logits.amax(1), atol=1e-4, rtol=1e-4)


def test_camv_needs_a_peak():
    with pytest.raises(RCDError, match=r"model\.head\.peaks must be 1 or more; got 0"):
        ActivationMapHead(2, 2, peaks=0)


@pytest.mark.parametrize(("power", "variance"), [(2, 1), (1, 2)], ids=["Gaussian", "Laplace"])
def test_moep_samples_have_the_known_variances(power, variance):
    draws = sample_exponential_power(*(torch.full((50_000,), float(value)) for value in (3, 0.5, power)))
    assert draws.var().item() == pytest.approx(variance * 0.5**2, rel=0.04)


@pytest.mark.parametrize("power", [0.5, 1.5, 8])
def test_moep_samples_follow_scipys_generalised_normal(power):
    draws = sample_exponential_power(*(torch.full((20_000,), float(value)) for value in (3, 0.5, power)))
    assert stats.kstest(draws, stats.gennorm(power, 3, 0.5 * power ** (1 / power)).cdf).statistic < 0.015


@given(st.lists(st.integers(0, 2), min_size=2, max_size=7))
def test_moep_pair_term(labels):
    values, sums = randn(len(labels), 3), {True: 0, False: 0}
    for i, j in combinations(range(len(labels)), 2):
        sums[labels[i] == labels[j]] += math.dist(values[i].tolist(), values[j].tolist())
    expected = sums[True] / sums[False] if sums[False] else 0
    assert within_over_between(values, torch.tensor(labels)).item() == pytest.approx(expected, rel=1e-5)


def test_moep_pair_term_has_a_finite_gradient_for_identical_images():
    values = torch.ones(8, 3, requires_grad=True)
    within_over_between(values, LABELS).backward()
    assert values.grad.isfinite().all()


def test_moep_reconstruction_trains_all_three_parameters_and_prediction_draws_nothing():
    head = MoEPAutoencoderHead(WIDTH, CLASSES, channels=4, target_size=16)
    terms = head.loss(FEATURES, LABELS, torch.rand(8, 3, 16, 16))
    for term in ("loss_reconstruction", "loss_pairs"):
        assert {"mean.weight", "scale.weight", "power.weight"} <= reached_by(terms[term], head)
    close(terms["loss_ce"], F.cross_entropy(head(FEATURES).logits, LABELS))
    assert torch.equal(head.eval()(FEATURES).logits, head(FEATURES).logits)


def test_moep_has_the_authors_decoder_at_224_px():
    decoder = MoEPAutoencoderHead(WIDTH, CLASSES).decoder.eval()
    widths = [layer.out_channels for layer in decoder if isinstance(layer, torch.nn.ConvTranspose2d)]
    assert widths == [64, 64, 64, 64, 32, 3]
    assert decoder(randn(1, 256)).shape == (1, 3, 224, 224)


def test_moep_is_asked_to_rebuild_the_rgb_image_in_0_to_1(monkeypatch):
    model = classifier("moep_ae", head={"target_size": 8})
    monkeypatch.setattr(model.head, "loss", lambda features, target, images: images)
    bgr = torch.tensor([0, 51, 255], dtype=torch.uint8)[:, None, None].expand(2, 3, 16, 16)
    target = model(model.data_preprocessor.normalise(bgr), labelled([0, 1]), mode="loss")
    close(target, torch.tensor([1, 0.2, 0])[:, None, None].expand(2, 3, 8, 8))


def test_chen_random_subtracts_fresh_noise_in_training_and_none_at_test():
    model = classifier("chen_random")
    features = randn(50, model.head.in_channels)
    assert not torch.equal(model(features), model(features))
    noise = features - model.neck(features)
    assert stats.kstest(noise.flatten(), stats.uniform(-0.1, 0.2).cdf).statistic < 0.03
    close(model.eval()(features), features @ model.head.fc.weight.T)


def test_chen_mean_subtracts_each_logits_own_class_mean():
    head = begun(ClassMeanHead(WIDTH, CLASSES))
    close(head(MEANS).logits.diagonal(), torch.zeros(CLASSES))
    close(head(FEATURES).logits, ((FEATURES[:, None] - MEANS) * head.fc.weight).sum(2))


def test_chen_mean_moves_the_means_of_the_batchs_classes_after_the_loss():
    head, batch, labels = begun(ClassMeanHead(WIDTH, CLASSES)), randn(3, WIDTH, seed=1), torch.tensor([0, 0, 2])
    expected = F.cross_entropy(((batch[:, None] - MEANS) * head.fc.weight).sum(2), labels)
    loss = head.loss(batch, labels)["loss_ce"]
    close(loss, expected)
    close(*(torch.autograd.grad(each, head.fc.weight) for each in (loss, expected)))
    close(head.means, 0.9 * MEANS + 0.1 * torch.stack([batch[:2].mean(0), MEANS[1], batch[2]]))


def test_liu_trains_the_context_classifier_first():
    head = begun(ContextDebiasHead(WIDTH, CLASSES), "context")
    close(head.loss(FEATURES, LABELS), {"loss_context": F.cross_entropy(head.context(FEATURES), LABELS)})
    close(begun(head, "debias").loss(FEATURES, LABELS), {"loss_ce": F.cross_entropy(head(FEATURES).logits, LABELS)})


def test_liu_subtracts_the_gated_expected_entry():
    head = ContextDebiasHead(WIDTH, CLASSES).requires_grad_(False)
    head.finish_stage(Stage("context", 1), lambda: (FEATURES, LABELS))
    for feature, logits in zip(FEATURES, head(FEATURES).logits, strict=True):
        entry = sum(share * mean for share, mean in zip(head.context(feature).softmax(0), MEANS, strict=True))
        close(logits, head.fc(feature - head.gate(feature).tanh() * entry))
    head.gate.weight.zero_()
    head.gate.bias.zero_()
    close(head(FEATURES).logits, head.fc(FEATURES))
