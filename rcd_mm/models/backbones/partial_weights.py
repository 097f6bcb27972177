"""Some tensors, or some rows of one, of a published safetensors file, without fetching the rest of it."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import safetensors.torch
from huggingface_hub import cached_assets_path, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff
from torch import Tensor

from rcd_mm.models.backbones.weights import local_file
from rcd_runtime.utils import limits
from rcd_runtime.utils.files import write_bytes, write_text
from rcd_runtime.utils.progress import track
from rcd_runtime.utils.tabular import parse_json

_FILE = "model.safetensors"
_LENGTH_BYTES = 8
_THREADS = 8
_SECONDS_TO_CONNECT, _SECONDS_TO_READ = 10, 60

Span = tuple[int, int]
"""The first byte of a part of the file, and the one after its last."""


class PartialWeights:
    """The `model.safetensors` of a model on the hub, or in a folder. Use it within `fetching_weights`.

    Unless the whole file is at hand, parts are fetched by their ranges of bytes. They are kept among the assets of the
    Hugging Face cache, all from one revision, so that none is fetched twice and a stopped download goes on.

    Args:
        name: The model on the hub, or its folder.
    """

    def __init__(self, name: str) -> None:
        self._name, self._whole = name, local_file(name, [_FILE])
        if not self._whole and Path(name).is_dir():
            raise FileNotFoundError(f"it has no {_FILE}")
        (length,) = self._read([(0, _LENGTH_BYTES)])
        self._start = _LENGTH_BYTES + int.from_bytes(length, "little")
        header = f"The header of {name}'s {_FILE}"
        limits.SETTINGS_FILE.check_size(self._start, header)
        self._header = parse_json(self._read([(_LENGTH_BYTES, self._start)])[0], header, "Download it again.")
        self.shapes = {key: each["shape"] for key, each in self._header.items() if key != "__metadata__"}

    def tensors(self, keys: Sequence[str]) -> dict[str, Tensor]:
        """These of the tensors that `shapes` lists."""
        contents = self._read(list(map(self._span, keys)))
        return {key: self._decoded(key, self.shapes[key], contents.pop(0)) for key in keys}

    def rows(self, key: str, rows: Sequence[int]) -> Tensor:
        """These rows of one tensor, in this order."""
        (start, end), (count, *rest) = self._span(key), self.shapes[key]
        size = (end - start) // count
        if not all(0 <= row < count for row in rows):
            raise IndexError(f"{key} has only {count:,} rows")
        contents = self._read([(start + row * size, start + (row + 1) * size) for row in rows])
        return self._decoded(key, [len(rows), *rest], b"".join(contents))

    def bytes_to_fetch(self, keys: Iterable[str]) -> int:
        """How much of these tensors is not at hand."""
        return sum(end - start for start, end in self._missing(map(self._span, keys)))

    def _span(self, key: str) -> Span:
        start, end = self._header[key]["data_offsets"]
        return self._start + start, self._start + end

    def _decoded(self, key: str, shape: list[int], contents: bytes) -> Tensor:
        header = json.dumps({key: {**self._header[key], "shape": shape, "data_offsets": [0, len(contents)]}}).encode()
        return safetensors.torch.load(len(header).to_bytes(_LENGTH_BYTES, "little") + header + contents)[key]

    def _read(self, spans: list[Span]) -> list[bytes]:
        if self._whole:
            with self._whole.open("rb") as file:
                return [file.read(end - file.seek(start)) for start, end in spans]
        if missing := self._missing(spans):
            # Unlike a download, this is not tried again, so it fails at once without a network.
            get_hf_file_metadata(self._url, timeout=_SECONDS_TO_CONNECT)
            with ThreadPoolExecutor(_THREADS) as pool:
                list(track(pool.map(self._fetch, missing), f"Fetching {self._name}", len(missing)))
        return [self._part(span).read_bytes() for span in spans]

    def _missing(self, spans: Iterable[Span]) -> list[Span]:
        def is_kept(span: Span) -> bool:
            return self._part(span).is_file() and self._part(span).stat().st_size == span[1] - span[0]

        return [] if self._whole else [span for span in dict.fromkeys(spans) if not is_kept(span)]

    def _fetch(self, span: Span) -> None:
        start, end = span
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
        response = http_backoff("GET", self._url, headers=headers, timeout=_SECONDS_TO_READ)
        hf_raise_for_status(response)
        if len(response.content) != end - start:
            raise OSError("the server does not send the parts of a file that it is asked for")
        write_bytes(self._part(span), response.content)

    def _part(self, span: Span) -> Path:
        return self._folder / f"{self._revision}-{span[0]}-{span[1]}"

    @property
    def _url(self) -> str:
        return hf_hub_url(self._name, _FILE, revision=self._revision)

    @cached_property
    def _folder(self) -> Path:
        return cached_assets_path("rcd_mm", self._name, "weights")

    @cached_property
    def _revision(self) -> str:
        """The one that was current when the first part was fetched."""
        with suppress(FileNotFoundError):
            return (self._folder / "revision").read_text()
        revision = get_hf_file_metadata(hf_hub_url(self._name, _FILE), timeout=_SECONDS_TO_CONNECT).commit_hash
        if not (revision and revision.isalnum()):
            raise OSError("the server does not say which revision it has")
        write_text(self._folder / "revision", revision)
        return revision
