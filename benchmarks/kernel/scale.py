"""Time, peak memory and state size of the kernel head on simulated features. Linux only.

python -m benchmarks.kernel.scale [PHOTOSxCLASSES[xWIDTH] ...]
"""

import argparse
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rcd_mm.osr.audit.near_duplicates import find_near_duplicates
from rcd_mm.osr.kernel import KernelSolution, kernel_outputs

CASES = ("2000x50", "4777x50", "4778x50", "10000x100", "20000x100", "100000x100", "20000x5000x1024")
FRESH_PHOTOS = 2000


def simulate(photos: int, classes: int, width: int) -> tuple[Tensor, Tensor]:
    """Gaussian classes with equal, round spreads, for which the nearest class mean is the rule to beat."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(photos) % classes
    features = torch.randn(photos, width, generator=generator).mul_(4)
    return features.add_(torch.randn(classes, width, generator=generator)[labels]), labels


def measure(photos: int, classes: int, width: int = 384) -> dict[str, str]:
    """One line of the table. Times are processor seconds, and memory is the whole process's."""
    torch.set_num_threads(1)
    all_features, all_labels = simulate(photos + FRESH_PHOTOS, classes, width)
    features, fresh = all_features.split([photos, FRESH_PHOTOS])
    labels, fresh_labels = all_labels.split([photos, FRESH_PHOTOS])
    line = {"photos": str(photos), "classes": str(classes), "width": str(width)}

    def timed(name: str, work: Callable[[], Any]) -> Any:
        start = time.process_time()
        result = work()
        line[f"{name}, s"] = f"{time.process_time() - start:.3g}"
        return result

    groups = timed("near-duplicates", lambda: find_near_duplicates(features, labels, torch.full_like(labels, -1)))
    fit = timed("fit", lambda: KernelSolution(features, labels, classes, groups))
    answers = timed("left out", fit.left_out)
    timed("classes left out", fit.class_left_out)
    timed("one answer", lambda: kernel_outputs(fit.state, fresh[:1]))
    logits, scores = kernel_outputs(fit.state, fresh)
    means = normalize(torch.zeros(classes, width).index_add_(0, labels, normalize(features)))
    return line | {
        "form": fit.form,
        "peak MB": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f}",
        "state MB": f"{sum(tensor.nbytes for tensor in fit.state.values()) / 1e6:.1f}",
        "accuracy": f"{(logits.argmax(1) == fresh_labels).double().mean():.4f}",
        "nearest class mean": f"{((fresh @ means.T).argmax(1) == fresh_labels).double().mean():.4f}",
        "accepted at 0.95": f"{(scores >= answers.scores.quantile(0.05)).double().mean():.3f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    for number, case in enumerate(parser.parse_args().cases):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # a new process has a new peak
            line = process.submit(measure, *map(int, case.split("x"))).result()
        if number == 0:
            print("| " + " | ".join(line) + " |\n" + "|---" * len(line) + "|")
        print("| " + " | ".join(line.values()) + " |", flush=True)


if __name__ == "__main__":
    main()
