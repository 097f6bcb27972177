"""What text vectors add to the kernel head, on vectors alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from rcd_mm import KernelClassifier, RCDError
from rcd_mm.osr.kernel import KernelSolution, kernel_outputs
from rcd_mm.osr.metrics import oscr
from tests.osr.test_kernel import FORMS, assert_near, every_form, photos, refitted

WEIGHT = 3.0
CLASSES, WIDTH = 12, 64


def bonus(texts, features, labels, queries, median=None):
    """The formula of the manual, and the median that it used."""
    texts, features, queries = (normalize(each.double()) for each in (texts, features, queries))
    own = torch.stack([(features[labels == label] @ text).mean() for label, text in enumerate(texts)])
    median = own.median() if median is None else median
    own = own.nan_to_num(float(median))
    return queries @ texts.T - own + ((own - median) / 2).clamp(min=-0.01), median


@every_form
def test_answers_with_and_without_a_group_are_those_of_the_formula(form):
    features, labels = photos()
    texts = normalize(torch.randn(4, 12, generator=torch.Generator().manual_seed(1)))
    groups = torch.arange(70).clamp(max=44) // 2  # Pairs of two classes, and one group that outnumbers the centres.
    plain = KernelSolution(features, labels, 4, groups, FORMS[form])
    named = KernelSolution(features, labels, 4, groups, replace(FORMS[form], name_weight=WEIGHT), text_vectors=texts)
    added, median = bonus(texts, features, labels, features)
    assert_near(kernel_outputs(named.state, features)[0], kernel_outputs(plain.state, features)[0] + WEIGHT * added)

    def without(out):
        logits, variances = refitted(plain, features[~out], labels[~out], features[out])
        return logits + WEIGHT * bonus(texts, features[~out], labels[~out], features[out], median)[0], variances

    answers = named.left_out()
    for out in (groups == group for group in (0, 3, 22)):
        logits, variances = without(out)
        assert_near(answers.scores[out], logits.amax(1) - variances / 2, 1e-3)
        assert answers.closest[out].tolist() == logits.argmax(1).tolist()
    logits, variances = without(labels == 0)
    assert_near(named.class_left_out()[labels == 0], logits[:, 1:].amax(1) - variances / 2, 1e-3)


def scene(photos_a_class):
    """Noisy photos of known classes, new ones of those and of as many others, and texts near the classes' means."""
    rng = np.random.default_rng(0)
    means = rng.normal(size=(2 * CLASSES, WIDTH))
    labels, new_labels = np.repeat(np.arange(CLASSES), photos_a_class), np.repeat(np.arange(2 * CLASSES), 60)
    train, new = (means[each] + 2 * rng.normal(size=(len(each), WIDTH)) for each in (labels, new_labels))
    texts = 0.25 * normalize(torch.tensor(means + 0.3 * rng.normal(size=means.shape))).numpy()
    return (train, labels), (new, new_labels), texts


def oscr_of(head, new, labels):
    scores, known = head.score_samples(new), labels < CLASSES
    return oscr(scores[known], (head.predict_proba(new).argmax(1) == labels)[known], scores[~known])


def test_true_names_get_a_weight_and_help_few_photos():
    train, new, texts = scene(3)
    named = KernelClassifier(accept=None).fit(*train, text_vectors=dict(enumerate(texts)))
    assert named.name_weight_ >= 4
    assert oscr_of(named, *new) > oscr_of(KernelClassifier(accept=None).fit(*train), *new) + 0.1


@pytest.mark.parametrize("shift", [1, CLASSES], ids=["of other classes", "of nothing in the photos"])
def test_wrong_names_get_no_weight(shift):
    train, (new, _), texts = scene(10)
    named = KernelClassifier().fit(*train, text_vectors=dict(enumerate(np.roll(texts, -shift, axis=0))))
    assert named.name_weight_ == 0
    assert np.array_equal(named.score_samples(new), KernelClassifier().fit(*train).score_samples(new))


def test_the_weight_falls_where_some_names_are_swapped():
    train, _, texts = scene(20)
    swapped = texts[[1, 2, 3, 0, *range(4, CLASSES)]]
    true, mixed = (KernelClassifier().fit(*train, text_vectors=dict(enumerate(each))) for each in (texts, swapped))
    assert mixed.name_weight_ <= 2 < true.name_weight_


@pytest.mark.parametrize("has_text", [True, False], ids=["a name that means nothing", "no name"])
def test_one_class_without_a_true_name_is_still_accepted(has_text):
    train, (new, labels), texts = scene(20)
    given = dict(enumerate(texts[1:CLASSES], start=1)) | ({0: texts[-1]} if has_text else {})
    answers = KernelClassifier(name_weight=8).fit(*train, text_vectors=given).predict(new)
    assert np.mean(answers[labels == 0] == 0) >= 0.85


@pytest.mark.parametrize(
    ("texts", "cause"), [({"cat": np.ones(WIDTH)}, "No key"), ({0: [1.0]}, "64 finite"), ({0: [np.nan] * WIDTH}, "64")]
)
def test_text_vectors_that_do_not_fit_are_refused(texts, cause):
    with pytest.raises(RCDError, match=cause):
        KernelClassifier().fit(*scene(3)[0], text_vectors=texts)
