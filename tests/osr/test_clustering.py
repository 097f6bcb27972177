import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score, silhouette_samples

from rcd_mm.osr import clustering
from rcd_mm.osr.clustering import CUTS, Clustering, looks_mixed, split


def classes(sizes, spread=0.4, seed=0):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    return rng.normal(size=(len(sizes), 32))[labels] + spread * rng.normal(size=(len(labels), 32)), labels


def numbers(clusters):
    found = {row: number for number, cluster in enumerate(clusters) for row in cluster.rows}
    assert sorted(found) == list(range(sum(len(cluster.rows) for cluster in clusters)))
    return [found[row] for row in sorted(found)]


def by_scikit_learn(features, cut):
    return (
        AgglomerativeClustering(None, metric="cosine", linkage="average", distance_threshold=cut).fit(features).labels_
    )


@given(st.lists(st.integers(1, 9), min_size=2, max_size=6), st.floats(0.1, 1.1), st.integers(0, 99))
@settings(max_examples=25, derandomize=True, deadline=None)
def test_clusters_are_those_of_average_linkage(sizes, cut, seed):
    features, _ = classes(sizes, 1.0, seed)
    assert adjusted_rand_score(numbers(Clustering(cut).clusters(features)), by_scikit_learn(features, cut)) == 1


def test_the_tuned_cut_is_nearly_the_best_for_the_known_classes():
    features, labels = classes([15] * 8, spread=1.2)
    best = max(adjusted_rand_score(labels, by_scikit_learn(features, cut)) for cut in CUTS[::4])
    tuned = adjusted_rand_score(labels, by_scikit_learn(features, Clustering.tuned(features, labels).cut))
    assert 0.7 < best - 0.03 < tuned


@pytest.mark.parametrize("labels", [[0] * 6, range(6)])
def test_one_class_or_one_photo_a_class_cannot_tune(labels):
    assert Clustering.tuned(classes([6])[0], np.array(labels)).cut is None


def test_very_many_small_classes_still_tune(monkeypatch):
    monkeypatch.setattr(clustering, "MOST_FOR_TUNING", 30)
    tuned, (features, labels) = Clustering.tuned(*classes([2] * 3000)), classes([10, 20, 5], seed=1)
    assert adjusted_rand_score(labels, numbers(tuned.clusters(features))) == 1


@pytest.mark.parametrize("shared_part", [0, 20])
def test_without_known_classes_the_photos_choose_the_cut_at_any_scale(shared_part):
    features, labels = classes([12, 30, 7, 20])
    assert adjusted_rand_score(labels, numbers(Clustering().clusters(features + shared_part))) == 1


def test_more_photos_than_fit_at_once_give_the_same_clusters(monkeypatch):
    monkeypatch.setattr(clustering, "MOST_AT_ONCE", 20)
    features, labels = classes([200, 100, 40, 3, 2, 1])
    clusters = Clustering(0.4).clusters(features)
    assert adjusted_rand_score(labels, numbers(clusters)) == 1
    assert [len(cluster.rows) for cluster in clusters] == [200, 100, 40, 3, 2, 1]


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_copies_are_one_cluster(count):
    assert [len(cluster.rows) for cluster in Clustering().clusters(np.ones((count, 4), np.float32))] == [count][
        : bool(count)
    ]


def test_a_worked_example_of_tightness_and_the_most_typical_photo():
    angles = np.radians([0, 60, 30])
    (cluster,) = Clustering(1.0).clusters(np.stack([np.cos(angles), np.sin(angles)], 1))
    assert (cluster.rows[0], cluster.tightness) == (2, pytest.approx((0.5 + 3**0.5) / 3))


@pytest.mark.parametrize("sizes", [[13, 11], [1, 1], [30, 2]])
def test_a_split_parts_two_kinds_with_the_larger_first(sizes):
    features, labels = classes(sizes)
    assert [len(each.rows) for each in split(features)] == sizes
    assert adjusted_rand_score(labels, numbers(split(features))) == 1


def test_copies_can_be_split_and_do_not_look_mixed():
    assert sorted(numbers(split(np.ones((2, 4))))) == [0, 1]
    assert not looks_mixed(np.ones((20, 4), np.float32))


@pytest.mark.parametrize("dimensions", [3, 32, 384])
def test_two_kinds_look_mixed_and_one_kind_or_a_few_outliers_do_not(dimensions):
    rng = np.random.default_rng(0)

    def drawn(*sizes):
        centres = 20 + 8 * np.eye(dimensions)[:2] * (dimensions / 32 + 1) ** 0.5
        return centres[np.repeat(np.arange(len(sizes)), sizes)] + rng.normal(size=(sum(sizes), dimensions))

    assert [sum(looks_mixed(drawn(*sizes)) for _ in range(20)) for sizes in ([13, 11], [24], [21, 3])] == [20, 0, 0]


def test_the_silhouette_is_that_of_scikit_learn():
    features, labels = classes([13, 11], spread=1.5)
    first, second = (clustering._unit(features[labels == label]) for label in (0, 1))
    expected = silhouette_samples(features, labels, metric="cosine")[:13].mean()
    assert clustering._silhouette(first, second) == pytest.approx(expected)
