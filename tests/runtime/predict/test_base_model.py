"""`stream` on files, and on sources that are slow, fast, endless or broken."""

import builtins
import hashlib
import itertools
import queue
import sqlite3
import threading

import pytest

from rcd_runtime.utils import threads
from tests.runtime.brightness import Brightness, png


def test_frames_are_answered_while_the_source_waits_for_the_next():
    frames = queue.Queue()
    answers = Brightness().stream(iter(lambda: frames.get(timeout=10), None))
    for burst in ([60], [70], range(80, 120), [200]):
        for level in burst:
            frames.put(png(level))
        assert [next(answers).score for _ in burst] == list(burst)
    frames.put(None)
    assert not list(answers)


def test_a_fast_source_gets_full_batches(monkeypatch):
    monkeypatch.setattr(threads, "_BATCH_WAIT_SECONDS", 5)  # On a busy machine every source is slow at times.
    model = Brightness()
    assert [each.score for each in model.stream((png(level) for level in range(70)), 32)] == list(range(70))
    assert model.sizes == [32, 32, 6]


def test_an_endless_source_is_read_only_a_little_ahead_and_then_let_go():
    numbers, frame, released = itertools.count(), png(60), threading.Event()

    def camera():
        try:
            for _ in numbers:
                yield frame
        finally:
            released.set()

    answers = Brightness().stream(camera(), 4)
    next(answers)
    del answers
    assert released.wait(10)
    assert next(numbers) <= 4 * 4


def test_a_failure_of_the_source_comes_after_its_last_answer():
    def camera():
        yield png(60)
        raise ConnectionError

    answers = Brightness().stream(camera())
    assert next(answers).score == 60
    with pytest.raises(ConnectionError):
        next(answers)


def test_a_source_that_is_tied_to_its_thread_can_stay_there():
    database = sqlite3.connect(":memory:")

    def blobs():
        yield from database.execute("select ?", [png(60)]).fetchone()

    model = Brightness()
    assert [each.score for each in (*model.predict(blobs()), *model.stream(blobs(), live=False))] == [60, 60]
    database.close()


def test_a_file_is_read_once_for_its_answer_and_its_key(tmp_path, monkeypatch):
    (photo := tmp_path / "a.png").write_bytes(png(60))
    (damaged := tmp_path / "b.png").write_bytes(b"no image")
    opened, real_open = [], builtins.open
    monkeypatch.setattr(builtins, "open", lambda file, *a, **k: opened.append(str(file)) or real_open(file, *a, **k))
    good, bad = Brightness().predict([photo, damaged])
    assert opened.count(str(photo)) == 1
    assert (good.score, good.key) == (60, f"sha256:{hashlib.sha256(png(60)).hexdigest()[:15]}")
    assert bad.error.startswith(f"Cannot read {damaged}: it is damaged")
