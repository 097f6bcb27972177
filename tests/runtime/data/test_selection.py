from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from rcd_runtime.data.catalogue import Entry
from rcd_runtime.data.selection import draw_holdout

quick = settings(derandomize=True, max_examples=50, deadline=None, database=None)


def images(label, count, group=lambda index: "", suffix="jpg"):
    return [Entry(f"{label}/{i}", f"/any/{i}.{suffix}", label, "train", group(i)) for i in range(count)]


def test_the_share_is_exact_and_depends_only_on_names_and_seed():
    held = draw_holdout(images("a", 100), 0.29, seed=0)
    assert len(held) == 29
    assert held == draw_holdout(images("a", 100, suffix="png")[::-1], 0.29, seed=0)
    assert held != draw_holdout(images("a", 100), 0.29, seed=1)


@quick
@given(st.integers(1, 60), st.integers(0, 99), st.integers(0, 9))
def test_adding_a_photo_moves_at_most_one_other(count, percent, seed):
    before, after = (draw_holdout(images("a", n) + images("b", 7), percent / 100, seed) for n in (count, count + 1))
    assert len(before) == count * percent // 100 + 7 * percent // 100
    assert len((before ^ after) - {f"a/{count}"}) <= 1


@quick
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["", *"uvwxyz"])), min_size=1), st.integers(0, 99))
def test_groups_stay_whole_and_every_class_still_trains(rows, percent):
    entries = [Entry(str(index), f"{index}.jpg", label, "train", group) for index, (label, group) in enumerate(rows)]
    held = draw_holdout(entries, percent / 100, seed=0)
    train = [entry for entry in entries if entry.id not in held]
    assert {entry.label for entry in train} == {label for label, _ in rows}
    assert {entry.group for entry in train} & {entry.group for entry in entries if entry.id in held} <= {""}


def test_bursts_larger_than_a_classs_quota_still_give_the_share():
    entries = [e for label in "abcdefghij" for e in images(label, 30, lambda i, label=label: f"{label}{i // 10}")]
    held = draw_holdout(entries, 0.1, seed=0)
    assert list(Counter(name[0] for name in held).values()) == [10, 10, 10]


def test_one_of_two_sites_is_held_out_rather_than_nothing():
    entries = [entry for label in "ab" for entry in images(label, 20, lambda i: "north" if i < 6 else "south")]
    assert draw_holdout(entries, 0.1, seed=0) == {entry.id for entry in entries if entry.group == "north"}
