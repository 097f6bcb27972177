"""`rcd download`, against a server that these tests start."""

import hashlib
import io
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from filelock import FileLock
from huggingface_hub import constants

from rcd_mm.apis.configs import load_config
from rcd_mm.datasets import OpenSetCUB
from rcd_runtime.data.published import AIRCRAFT, CUB, DATA_FOLDER, FINE_GRAINED, Archive
from tests.apis.commands import rcd, refusal
from tests.runtime.data.layouts import write_cars, write_image, write_lines

FOLDER = Path("data/CUB_200_2011")
CHUNK = 256


class Handler(BaseHTTPRequestHandler):
    """Redirects, as Caltech's server does. Each answer takes the next of `faults`: a status, or where to hang up."""

    def do_GET(self):
        server = self.server
        if self.path != "/stored":
            return self.answer(302, {"Location": "/stored", "Content-Length": 0})
        start, size = int(self.headers.get("Range", "bytes=0-")[6:-1]), len(server.body)
        server.starts.append(start)
        fault = server.faults.pop(0) if server.faults else {}
        if "status" in fault:
            return self.answer(fault["status"], {"Content-Length": 0})
        if start and server.has_ranges:
            self.answer(206, {"Content-Length": size - start, "Content-Range": f"bytes {start}-{size - 1}/{size}"})
        else:
            start = 0
            self.answer(200, {"Content-Length": size})
        self.wfile.write(server.body[start : fault.get("until")])

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def birds(tmp_path_factory):
    """Two classes of three images in CUB's layout."""
    root = tmp_path_factory.mktemp("birds")
    rows = [(f"{name}/{index}.jpg", label, index % 2) for label, name in enumerate("ab", 1) for index in range(3)]
    for column, file in enumerate(("images.txt", "image_class_labels.txt", "train_test_split.txt")):
        write_lines(root / file, (f"{number} {row[column]}" for number, row in enumerate(rows, 1)))
    write_lines(root / "classes.txt", ["1 a", "2 b"])
    for path, _, _ in rows:
        write_image(root / "images" / path)
    return root


@pytest.fixture
def server(birds, tmp_path, monkeypatch):
    """It stands in for every data set's host. `publish` chooses the archive, and what the project expects of it."""
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.starts, server.faults, server.has_ranges = [], [], True

    def publish(images=6, also_named=None):
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
            tar.add(birds, CUB.folder)
            tar.add(birds / "classes.txt", also_named or "attributes.txt")
        server.body, url = packed.getvalue(), f"http://127.0.0.1:{server.server_port}/CUB_200_2011.tgz"
        archive = Archive(url, len(server.body), hashlib.sha256(server.body).hexdigest(), images)
        for data in (AIRCRAFT, CUB):
            monkeypatch.setitem(FINE_GRAINED, data.key, replace(data, archive=archive))

    server.publish = publish
    publish()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", CHUNK)
    monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda _: None)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("data", FINE_GRAINED.values(), ids=FINE_GRAINED)
def test_the_shipped_configs_look_where_a_download_goes(data):
    assert Path(load_config(f"rcd/swinb_{data.key}").train_dataloader.dataset.data_root) == DATA_FOLDER / data.folder


def test_a_download_leaves_the_data_set_alone_and_is_not_repeated(server, birds):
    assert rcd("download", "cub").out == f"{FOLDER}\n"
    assert list(Path("data").iterdir()) == [FOLDER]
    assert contents(FOLDER) == contents(birds)
    assert "already" in rcd("download", "cub").err
    assert server.starts == [0]


@pytest.mark.parametrize("out", ["disk", "disk/CUB_200_2011"])
def test_the_folder_given_as_out_serves_as_the_data_root(server, out):
    rcd("download", "cub", "--out", out)
    assert OpenSetCUB.read(Path(out)).source == str(Path("disk/CUB_200_2011"))


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_download_goes_on_where_it_broke_off(server, birds, has_ranges):
    server.faults = [{"until": 2 * CHUNK}, {"until": 5 * CHUNK}, {"status": 503}]
    assert "Run the same command to go on" in refusal("download", "cub")
    assert not FOLDER.exists()
    server.has_ranges = has_ranges
    assert "is here already" in rcd("download", "cub").err
    assert server.starts == [0, 2 * CHUNK, 5 * CHUNK, 5 * CHUNK]
    assert contents(FOLDER) == contents(birds)


def test_a_wrong_checksum_unpacks_nothing_and_the_next_try_starts_afresh(server):
    whole, server.body = server.body, server.body[:-1] + b"\1"
    assert "SHA-256" in refusal("download", "cub")
    assert not list(Path().rglob("*.jpg"))
    server.body = whole
    rcd("download", "cub")
    assert server.starts == [0, 0]


@pytest.mark.parametrize(
    ("published", "cause"), [({"images": 7}, "6 of the 7 images"), ({"also_named": "../../mine.txt"}, "Cannot unpack")]
)
def test_an_archive_with_too_few_images_or_a_path_outside_is_refused(server, published, cause):
    server.publish(**published)
    assert cause in refusal("download", "cub")
    assert not FOLDER.exists()
    assert not list(Path().rglob("mine.txt"))


def test_a_folder_with_anything_else_is_left_as_it_is(server):
    rcd("download", "cub")
    (FOLDER / "images/a/2.jpg").unlink()
    write_lines(Path("mine/CUB_200_2011/notes.txt"), ["mine"])
    before = contents(".")
    assert "5 of the 6 images" in refusal("download", "cub")
    assert "Nothing was changed" in refusal("download", "cub", "--out", "mine")
    assert (contents("."), server.starts) == (before, [0])


def test_a_link_to_an_empty_folder_is_followed(server, birds):
    for folder in ("data", "disk"):
        Path(folder).mkdir()
    FOLDER.symlink_to("../disk")
    rcd("download", "cub")
    assert contents("disk") == contents(birds)


@pytest.mark.parametrize(("length", "requests"), [(None, []), (100, [0])])
def test_a_users_archive_is_used_if_it_is_whole_and_is_kept_either_way(server, birds, length, requests):
    Path("data").mkdir()
    (own := Path("data/CUB_200_2011.tgz")).write_bytes(server.body[:length])
    rcd("download", "cub")
    assert (server.starts, own.read_bytes(), contents(FOLDER)) == (requests, server.body[:length], contents(birds))


def test_a_second_download_does_not_write_into_the_first(server):
    with FileLock("data/.CUB_200_2011.download/lock"):
        assert "Another process" in refusal("download", "cub")
    assert not server.starts


def test_cars_has_no_source_and_a_copy_of_it_is_verified(server):
    assert "no stable public source" in refusal("download", "cars")
    assert "Did you mean 'cub'" in refusal("download", "CUB")
    assert not Path("data").exists()
    write_cars("data/stanford_cars", 1)
    assert "already" in rcd("download", "cars").err
