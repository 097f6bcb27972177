"""Measure `rcd serve` under 32 clients on loopback, against the bare network and beside bad clients.

    python -m benchmarks.serving MODEL.onnx PHOTOS [--only rate memory bad_clients]

Every answer is compared with that of `predict`. The clients run in this process, on the server's own cores.
The server's memory and CPU time come from its /metrics, which has them on Linux.
"""

import argparse
import http.client
import io
import json
import re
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

import numpy as np
import onnxruntime
from PIL import Image

import rcd_runtime
from rcd_runtime.scan import find_images
from rcd_runtime.utils.threads import batched

CLIENTS = 32
PHOTOS = 128
SLOW_CLIENTS = 100
HOST = "127.0.0.1"


class Load:
    """Clients that each send their next photo as soon as they have an answer."""

    def __init__(self, model: Path, photos: Path, port: int) -> None:
        paths = find_images([photos])
        self.photos = [Path(path).read_bytes() for path in paths[:: max(1, len(paths) // PHOTOS)][:PHOTOS]]
        self.model, self.port = rcd_runtime.load(model), port
        self.expected, self.answered = self.model.predict(self.photos), 0

    def run(self, requests: int) -> list[float]:
        """The seconds of each request. A wrong or lost answer stops the benchmark."""
        numbers = iter(range(requests))

        def client(_: int) -> list[float]:
            connection, seconds = http.client.HTTPConnection(HOST, self.port), []
            for number in numbers:
                row, sent = number % len(self.photos), time.perf_counter()
                connection.request("POST", "/predict", self.photos[row])
                (answer,), expected = json.load(connection.getresponse()), self.expected[row]
                seconds.append(time.perf_counter() - sent)
                if answer["prediction"] != expected.prediction or abs(answer["score"] - expected.score) > 1e-4:
                    raise SystemExit(f"Got {answer}, and not {expected}.")
            connection.close()
            return seconds

        with ThreadPoolExecutor(CLIENTS) as pool:
            seconds = [each for own in pool.map(client, range(CLIENTS)) for each in own]
        self.answered += len(seconds)
        return seconds

    def figure(self, name: str) -> float:
        with closing(http.client.HTTPConnection(HOST, self.port)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        return float(re.findall(rf"^{name} (\S+)", text, re.MULTILINE)[0])

    def timed(self, work: Callable[[], object]) -> np.ndarray:
        """The seconds that pass, and those of CPU time in this process and the server together."""

        def clocks() -> list[float]:
            return [time.perf_counter(), time.process_time() + self.figure("process_cpu_seconds_total")]

        start = clocks()
        work()
        return np.subtract(clocks(), start)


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


def main() -> None:
    cases = {case.__name__: case for case in (rate, bad_clients, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", type=Path, help="a folder of photos of one size")
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=5000, help="for `memory`")
    args = parser.parse_args()
    command = [sys.executable, "-m", "rcd_runtime", "serve", args.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            started = next(line for line in server.stderr if not line.startswith("Warning"))
            load = Load(args.model, args.photos, int(started.rpartition(":")[2]))
            load.run(2 * CLIENTS)
            for name in args.only:
                cases[name](load, args)
            print(f"All {load.answered:,} answers were right.")
        finally:
            server.terminate()
            print(server.stderr.read(), end="")


if __name__ == "__main__":
    main()
