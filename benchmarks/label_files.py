"""Measures how the time and the memory of listing a label file grow with its rows.

Listing opens no image, so the images are empty files. Each reading has a process of its own.
"""

import argparse
import json
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from rcd_runtime.data.reading import read_data
from rcd_runtime.utils.tabular import markdown_row, markdown_table

CLASSES = 100


def json_list(items: Iterable[object]) -> str:
    return f"[{','.join(map(json.dumps, items))}]"


def label_studio(rows: range) -> str:
    def task(row: int) -> dict:
        result = {"from_name": "choice", "type": "choices", "value": {"choices": [f"c{row % CLASSES}"]}}
        return {"data": {"image": f"/data/upload/1/{row:08x}-{row}.jpg"}, "annotations": [{"result": [result]}]}

    return json_list(map(task, rows))


def coco(rows: range) -> str:
    images = json_list({"id": row, "file_name": f"images/{row}.jpg", "width": 64, "height": 64} for row in rows)
    boxes = json_list({"image_id": row, "category_id": row % CLASSES, "bbox": [1, 2, 30, 40]} for row in rows)
    names = json_list({"id": number, "name": f"c{number}"} for number in range(CLASSES))
    return f'{{"images": {images}, "annotations": {boxes}, "categories": {names}}}'


FORMATS: dict[str, tuple[str, Callable[[range], str]]] = {
    "CSV of paths": (
        "paths.csv",
        lambda rows: "path,label\n" + "".join(f"images/{r}.jpg,c{r % CLASSES}\n" for r in rows),
    ),
    "CSV of ids": ("ids.csv", lambda rows: "id,label\n" + "".join(f"{r},c{r % CLASSES}\n" for r in rows)),
    "List": ("list.txt", lambda rows: "".join(f"images/{r}.jpg {r % CLASSES}\n" for r in rows)),
    "Label Studio's JSON": ("tasks.json", label_studio),
    "COCO's JSON": ("coco.json", coco),
}


def peak_megabytes() -> float:
    """The peak of this process. `ru_maxrss` would start from that of its parent."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def listing_cost(path: Path, rows: int) -> tuple[float, float]:
    """The processor's seconds, and the megabytes by which the peak rose."""
    before, start = peak_megabytes(), time.process_time()
    entries = read_data(path).entries
    cost = time.process_time() - start, peak_megabytes() - before
    if len(entries) != rows or not all(os.path.isfile(entry.path) for entry in entries[::97]):
        raise SystemExit(f"{path} was misread.")
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.label_files", description=__doc__)
    parser.add_argument("--rows", type=int, default=10**6, help="compared with a tenth as many")
    args = parser.parse_args()
    sizes = (args.rows // 10, args.rows)
    with TemporaryDirectory() as scratch:
        for size in sizes:
            (images := Path(scratch, str(size), "images")).mkdir(parents=True)
            for row in range(size):
                os.mknod(f"{images}/{row}.jpg")
        print(markdown_table(["Format", f"Seconds for {args.rows:,} rows", "Growth", "Megabytes", "Growth"], []))
        for title, (name, write) in FORMATS.items():
            costs = []
            for size in sizes:
                (path := Path(scratch, str(size), name)).write_text(write(range(size)))
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    costs.append(pool.submit(listing_cost, path, size).result())
            cells = [text for few, many in zip(*costs, strict=True) for text in (f"{many:,.0f}", f"{many / few:.1f}")]
            print(markdown_row([title, *cells]), flush=True)


if __name__ == "__main__":
    main()
