"""Time `rcd review` in Chromium on many photos whose features are cached.

    python -m benchmarks.review MODEL PHOTOS [--count 20000] [--rounds 3]

The JPEG files under PHOTOS are copied until there are enough. Each copy ends in other bytes, so it is hashed, cached,
answered and shown as a photo of its own. Its pixels are the original's, and so the original's vector is stored for it.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from playwright.sync_api import Page

import rcd_mm
from benchmarks.review_browser import chromium
from rcd_mm.features.cache import FeatureCache, _key
from rcd_mm.features.encoder import Encoder
from rcd_mm.inspection.inspector import ModelInspector
from rcd_runtime.data.samples import Sample

WINDOW = {"width": 1400, "height": 860}
PATIENCE_MS = 300_000
# The command, which also says when its imports are over.
COMMAND = "import rcd_mm.cli.review, sys; print(flush=True); sys.exit(rcd_mm.cli.main(sys.argv[1:]))"
SCREEN_IS_FULL = """async () => {
  const inSight = (tile) => (box => box.bottom > 0 && box.top < innerHeight)(tile.getBoundingClientRect());
  for (;;) {
    await new Promise(requestAnimationFrame);
    const tiles = [...document.querySelectorAll(".tile")].filter(inSight);
    if (tiles.length >= 12 && tiles.every((tile) => tile.classList.contains("loaded"))) return;
  }
}"""
FRAME_TIMES = """async (pixels) => {
  const times = [];
  while (times.length < 180) {
    document.querySelector("#grid").scrollTop += pixels;
    times.push(await new Promise(requestAnimationFrame));
  }
  return times.slice(1).map((time, at) => time - times[at]);
}"""


def write_cached_copies(model: Path, photos: Path, count: int, work: Path) -> None:
    """Fill `work/photos`, and a feature cache in `work` that the rest of this run uses."""
    loaded, originals = rcd_mm.load(model), sorted(photos.rglob("*.jpg"))[:count]
    vectors = [each.vector.numpy() for each in ModelInspector(loaded).embed(originals)]
    pipeline, stored = loaded.classifier.pipeline, {}
    for number, (original, vector) in enumerate(islice(cycle(zip(originals, vectors, strict=True)), count)):
        copy = work / "photos" / f"{number // 1000}" / f"{number}.jpg"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(original.read_bytes() + b"%d" % number)
        stored[_key(Sample(str(copy)), 0, pipeline)] = vector.tobytes()
    os.environ["RCD_CACHE"] = str(work)
    FeatureCache(loaded.classifier)._table(pipeline, Encoder(loaded.classifier)).write(stored)


def seconds(*steps: Callable[[], object]) -> float:
    start = time.perf_counter()
    for step in steps:
        step()
    return time.perf_counter() - start


def measure_page(page: Page, url: str, count: int) -> dict[str, float]:
    def decided(keys: list[str], saved: int) -> float:
        return seconds(
            lambda: [page.keyboard.press(key) for key in keys],
            lambda: page.wait_for_selector(f"#saved:text-matches('^{saved:,} decision')"),
        )

    def main_thread_seconds() -> float:
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")

    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")
    first_screen = seconds(lambda: page.goto(url), lambda: page.evaluate(SCREEN_IS_FULL))
    figures = {
        "Address to a full first screen (s)": first_screen,
        "Address to every photo answered (s)": first_screen
        + seconds(lambda: page.wait_for_selector(f"#sidebar [aria-current] span:text-is('{count:,}')")),
        "Reload to a full screen (s)": seconds(page.reload, lambda: page.evaluate(SCREEN_IS_FULL)),
    }
    for pixels in (30, 2000):
        before, times = main_thread_seconds(), np.array(page.evaluate(FRAME_TIMES, pixels))
        work = 1000 * (main_thread_seconds() - before) / len(times)
        figures[f"Frame at {pixels} px a frame, CPU of the page's thread (ms)"] = work
        for name, share in (("median", 50), ("95th percentile", 95), ("longest", 100)):
            figures[f"Frame at {pixels} px a frame, {name} (ms)"] = float(np.percentile(times, share))
    figures["Full screen after the fling (s)"] = seconds(lambda: page.evaluate(SCREEN_IS_FULL))
    figures["Saving the first decision (s)"] = decided(["Home", "x"], 1)
    figures["Deciding on every photo at once (s)"] = decided(["Control+a", "x"], count)
    figures["One more change after that (s)"] = decided(["Home", "Backspace"], count - 1)
    figures["Grouping (s)"] = seconds(
        lambda: page.click("[data-tab=groups]"), lambda: page.wait_for_selector("#sidebar img")
    )
    return figures


def measure(page: Page, model: Path, work: Path, count: int) -> dict[str, float]:
    (decisions := work / "decisions.csv").unlink(missing_ok=True)
    command = [sys.executable, "-c", COMMAND, "review", model, work / "photos", "--decisions", decisions]
    with subprocess.Popen([*command, "--no-browser"], stdout=subprocess.PIPE, text=True) as server:
        try:
            imports, start = seconds(server.stdout.readline), time.perf_counter()
            url = server.stdout.readline().split()[1]
            figures = {"Imports (s)": imports, "Imports to the address (s)": time.perf_counter() - start}
            return figures | measure_page(page, url, count)
        finally:
            server.terminate()
            server.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    args, rounds = parser.parse_args(), defaultdict(list)
    with TemporaryDirectory() as folder, chromium() as browser:
        write_cached_copies(args.model, args.photos, args.count, Path(folder))
        for _ in range(args.rounds):
            with browser.new_page(viewport=WINDOW) as page:
                page.set_default_timeout(PATIENCE_MS)
                for name, value in measure(page, args.model, Path(folder), args.count).items():
                    rounds[name].append(value)
    for name, values in rounds.items():
        print(f"{name}: {np.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
