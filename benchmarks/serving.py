"""Measure `rcd serve` under 32 clients on loopback, against the bare network, beside bad clients and with `--keep`.

    python -m benchmarks.serving MODEL.onnx PHOTOS [--only rate memory bad_clients keep mishaps] [--other OTHER.onnx]

Every answer is compared with that of `predict`. The clients run in this process, on the server's own cores.
The server's memory and CPU time come from its /metrics, which has them on Linux.
"""

import argparse
import hashlib
import http.client
import io
import json
import os
import re
import resource
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from PIL import Image

import rcd_runtime
from rcd_runtime.data.kept import ANSWERS, REJECTED, SAMPLE, kept_files
from rcd_runtime.scan import find_images
from rcd_runtime.utils.tabular import read_table
from rcd_runtime.utils.threads import batched

CLIENTS = 32
PHOTOS = 128
SLOW_CLIENTS = 100
HOST = "127.0.0.1"


class Load:
    """Clients that each send their next photo as soon as they have an answer."""

    def __init__(self, args: argparse.Namespace, server: subprocess.Popen, port: int) -> None:
        paths = find_images([args.photos])
        self.photos = [Path(path).read_bytes() for path in paths[:: max(1, len(paths) // PHOTOS)][:PHOTOS]]
        self.model, self.server, self.port = rcd_runtime.load(args.model), server, port
        self.expected, self.answered = {self.model.id: self.model.predict(self.photos)}, Counter()

    def run(self, requests: int) -> list[float]:
        """The seconds of each request. A wrong or lost answer stops the benchmark."""
        numbers, models = iter(range(requests)), []

        def client(_: int) -> list[float]:
            connection, seconds = http.client.HTTPConnection(HOST, self.port), []
            for number in numbers:
                row, sent = number % len(self.photos), time.perf_counter()
                # Bytes after its end make the file new to `--keep`, and leave the picture as it is.
                connection.request("POST", "/predict", self.photos[row] + os.urandom(8))
                (answer,) = json.load(connection.getresponse())
                seconds.append(time.perf_counter() - sent)
                expected = self.expected[answer["model_id"]][row]
                models.append(answer["model_id"])
                if answer["prediction"] != expected.prediction or abs(answer["score"] - expected.score) > 1e-4:
                    raise SystemExit(f"Got {answer}, and not {expected}.")
            connection.close()
            return seconds

        with ThreadPoolExecutor(CLIENTS) as pool:
            seconds = [each for own in pool.map(client, range(CLIENTS)) for each in own]
        self.answered.update(models)
        return seconds

    def get(self, route: str) -> str:
        with closing(http.client.HTTPConnection(HOST, self.port)) as connection:
            connection.request("GET", route)
            return connection.getresponse().read().decode()

    def figure(self, name: str) -> float:
        return float(re.findall(rf"^{name} (\S+)", self.get("/metrics"), re.MULTILINE)[0])

    def timed(self, work: Callable[[], object]) -> np.ndarray:
        """The seconds that pass, and those of CPU time in this process and the server together."""

        def clocks() -> list[float]:
            return [time.perf_counter(), time.process_time() + self.figure("process_cpu_seconds_total")]

        start = clocks()
        work()
        return np.subtract(clocks(), start)


@contextmanager
def serving(args: argparse.Namespace, model: Path, *options: object) -> Iterator[Load]:
    command = [sys.executable, "-m", "rcd_runtime", "serve", model, "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            started = next(line for line in server.stderr if not line.startswith("Warning"))
            load = Load(args, server, int(started.rpartition(":")[2]))
            load.run(2 * CLIENTS)
            yield load
            print(f"All {load.answered.total():,} answers were right.")
        finally:
            server.terminate()
            print(server.stderr.read(), end="")


def spread(ratios: np.ndarray) -> str:
    return f"{np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def rate(load: Load, args: argparse.Namespace) -> None:
    """The bare sides get pixels that are decoded already."""
    pixels = [load.model.prepare(photo) for photo in load.photos]
    session = onnxruntime.InferenceSession(args.model, providers=["CPUExecutionProvider"])
    stacks = [np.stack(batch) for batch in batched(pixels, CLIENTS)]
    sides = {
        "the server": lambda: load.run(len(pixels)),
        "our own session": lambda: load.model.run(pixels),
        "a default session, in batches of 32": lambda: [session.run(None, {"images": stack}) for stack in stacks],
    }
    session.run(None, {"images": stacks[0]})
    served, *bare = np.stack([[load.timed(side) for side in sides.values()] for _ in range(args.rounds)], axis=1)
    print(f"The server answers {len(pixels) / np.median(served[:, 0]):.1f} photos a second.")
    print(f"It and its clients had {spread(served[:, 1] / served[:, 0])} cores.")
    for name, seconds in zip(list(sides)[1:], bare, strict=True):
        by_clock, by_cpu = (seconds / served).T
        print(f"Against {name}: {spread(by_clock)} by the clock, and {spread(by_cpu)} by CPU time.")


def memory(load: Load, args: argparse.Namespace) -> None:
    for done in range(500, args.requests + 1, 500):
        load.run(500)
        print(f"After {done:,} requests: {load.figure('process_resident_memory_bytes') / 1e6:.1f} MB", flush=True)


@contextmanager
def misbehaving(port: int, statuses: Counter) -> Iterator[None]:
    """Clients that send a byte a second, and one that sends something to be refused 20 times a second."""
    huge, done = io.BytesIO(), threading.Event()
    Image.new("1", (10_000, 10_000)).save(huge, "PNG")
    bad = [(b"<html>", {}), (huge.getvalue(), {}), (b"", {"Content-Length": str(10**9)}), (huge.getvalue()[:30], {})]

    def trickle() -> None:
        with ExitStack() as stack:
            slow = [stack.enter_context(socket.create_connection((HOST, port))) for _ in range(SLOW_CLIENTS)]
            for each in slow:
                each.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n\r\n")
            while not done.wait(1):
                for each in slow:
                    each.sendall(b"x")

    def refused() -> None:
        while not done.wait(0.05):
            connection = http.client.HTTPConnection(HOST, port)
            connection.request("POST", "/predict", *bad[statuses.total() % len(bad)])
            statuses[connection.getresponse().status] += 1
            connection.close()

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(trickle), pool.submit(refused)]
        try:
            yield
        finally:
            done.set()
        for client in clients:
            client.result()


def bad_clients(load: Load, args: argparse.Namespace) -> None:
    ratios, alone, beside, statuses = [], [], [], Counter()
    for _ in range(args.rounds):
        calm = load.timed(lambda: alone.extend(load.run(PHOTOS)))
        with misbehaving(load.port, statuses):
            ratios.append(calm / load.timed(lambda: beside.extend(load.run(PHOTOS))))
    by_clock, by_cpu = np.transpose(ratios)
    print(f"Beside bad clients the rate is {spread(by_clock)} of itself by the clock, {spread(by_cpu)} by CPU time.")
    print(f"99% wait under {quantiles(beside, n=100)[-1]:.2f} s, against {quantiles(alone, n=100)[-1]:.2f} s alone.")
    print(f"The refused requests got {dict(statuses)}.")


def keep(load: Load, args: argparse.Namespace) -> None:
    """Three servers take turns. A turn's CPU time includes the writing that follows its last answer."""

    def turn(side: Load) -> list[float]:
        def work() -> None:
            seconds.append(side.timed(lambda: side.run(2 * PHOTOS))[0])
            time.sleep(0.6)

        seconds = []
        by_cpu = side.timed(work)[1]
        return [*seconds, by_cpu]

    with TemporaryDirectory(dir=args.scratch) as scratch, ExitStack() as stack:
        options = {"--keep": [], "--keep of every photo, at its cap": ["--keep-sample", 1, "--keep-mb", 2]}
        sides = [load]
        for number, more in enumerate(options.values()):
            sides.append(stack.enter_context(serving(args, args.model, "--keep", f"{scratch}/{number}", *more)))
        times = np.zeros((len(sides), args.rounds, 2))
        for round_ in range(args.rounds):
            for side in np.roll(range(len(sides)), round_):
                times[side, round_] = turn(sides[side])
        rejected = np.mean([not each.known for each in load.expected[load.model.id]])
        print(f"The server answers {2 * PHOTOS / np.median(times[0, :, 0]):.0f} photos a second.", end=" ")
        print(f"They have {np.mean(list(map(len, load.photos))) / 1000:.0f} kB, and {rejected:.0%} are rejected.")
        for name, side, seconds in zip(options, sides[1:], times[1:], strict=True):
            by_clock, by_cpu = (times[0] / seconds).T
            print(f"With {name}, the rate is {spread(by_clock)} of that by the clock, {spread(by_cpu)} by CPU time.")
            print(f"It lost {side.figure('rcd_kept_lost_total'):g} photos and rows.")


def mishaps(_: Load, args: argparse.Namespace) -> None:
    """Three replacements while no file can be written whole, and at last a kill.

    A limit on the size of the server's files stands in for a full disk: both end a write halfway, with an error.
    """

    def put_in_place(model: Path) -> None:
        if model.is_dir():
            shutil.copytree(model, served, dirs_exist_ok=True)
        else:
            shutil.copyfile(model, served)

    def limit_files(size: int) -> None:
        resource.prlimit(load.server.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def run_until(condition: Callable[[dict], bool]) -> None:
        while not condition(json.loads(load.get("/model"))):
            load.run(2 * PHOTOS)

    with TemporaryDirectory(dir=args.scratch) as scratch:
        served, kept, other = Path(scratch, args.model.name), Path(scratch, "kept"), rcd_runtime.load(args.other)
        put_in_place(args.model)
        with serving(args, served, "--keep", kept, "--keep-sample", 1) as load:
            load.expected[other.id] = other.predict(load.photos)
            limit_files(1000)
            run_until(lambda state: state["kept"]["error"])
            for path, model in ((args.other, other), (args.model, load.model), (args.other, other)):
                threading.Timer(0.2, put_in_place, [path]).start()
                run_until(lambda state, model=model: state["id"] == model.id)
            limit_files(resource.RLIM_INFINITY)
            run_until(lambda state: not state["kept"]["error"])
            load.run(PHOTOS)
            print(f"By model, the answers were {dict(load.answered)}.", end=" ")
            print(f"{load.figure('rcd_kept_lost_total'):g} photos and rows were not kept.")
            last = kept_files(kept, SAMPLE)[-1]
            load.run(CLIENTS)
            while kept_files(kept, SAMPLE)[-1] == last and time.time() - last.path.stat().st_mtime < 2:
                pass  # Until the server has just written, and likely still does.
            load.server.kill()
        photos = kept_files(kept, SAMPLE, REJECTED)
        whole = sum(hashlib.sha256(file.path.read_bytes()).hexdigest()[:15] in file.path.name for file in photos)
        rows = [row for part in kept_files(kept, ANSWERS) for row in read_table(part.path, ["score", "name"])]
        print(f"After a kill, {whole:,} of {len(photos):,} photos are whole, and the log has {len(rows):,} rows.")


def main() -> None:
    cases = {case.__name__: case for case in (rate, bad_clients, memory, keep, mishaps)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", type=Path, help="a folder of photos of one size")
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases)[:-1])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=5000, help="for `memory`")
    parser.add_argument("--other", type=Path, help="for `mishaps`: a second model. Both may be folders")
    parser.add_argument("--scratch", type=Path, help="where --keep writes (default: the temporary folder)")
    args = parser.parse_args()
    if "mishaps" in args.only and not args.other:
        parser.error("`mishaps` needs --other.")
    with serving(args, args.model) as load:
        for name in args.only:
            cases[name](load, args)


if __name__ == "__main__":
    main()
