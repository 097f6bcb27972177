"""Answering over HTTP. FastAPI and uvicorn are imported only when a server starts."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path

from rcd_runtime.images.batches import BATCH_SIZE
from rcd_runtime.predict.drift import TOLERANCE, check_tolerance
from rcd_runtime.server.listening import is_loopback, require_server_packages
from rcd_runtime.utils import limits
from rcd_runtime.utils.errors import RCDError

HOST, PORT = "127.0.0.1", 8000
TOKEN_VARIABLE = "RCD_TOKEN"
MAX_QUEUE = 256
MAX_BODY_MB = 32
MAX_MEGAPIXELS = 60
"""Under the budget for decoding, so that small photos decode beside the largest."""
KEEP_MB = 2000
KEEP_SAMPLE = 0.05
BODIES_HELD = 16
"""The bytes of all requests together may be this many times the limit for one."""


@dataclass(frozen=True)
class Settings:
    """The arguments of `serve`, checked, and the server's time limits."""

    model: Path
    host: str = HOST
    port: int = PORT
    token: str | None = field(default=None, repr=False)
    device: str | None = None
    precision: str = "fp32"
    batch_size: int = BATCH_SIZE
    max_queue: int = MAX_QUEUE
    max_body_mb: float = MAX_BODY_MB
    max_megapixels: float = MAX_MEGAPIXELS
    drift_tolerance: float = TOLERANCE
    keep: Path | None = None
    keep_mb: float = KEEP_MB
    keep_sample: float = KEEP_SAMPLE
    idle_seconds: float = 10
    """How long a client may take over its headers, or pause in its body."""
    body_seconds: float = 60
    reload_seconds: float = 0.5
    """How often the model's files are looked at."""
    keep_seconds: float = 0.5
    """How often the answers and photos that wait are written."""

    def __post_init__(self) -> None:
        limits.BATCH.check(self.batch_size)
        check_tolerance(self.drift_tolerance)
        for name in ("max_queue", "max_body_mb", "max_megapixels"):
            flag, cap = f"--{name.replace('_', '-')}", getattr(self, name)
            if not 0 < cap < math.inf:
                raise RCDError(f"{flag} must be above 0; got {cap}.")
            limits.SERVER_CAP.check(cap, flag)
        if not 1 <= self.keep_mb < math.inf:
            raise RCDError(f"--keep-mb must be at least 1; got {self.keep_mb:g}.")
        limits.SERVER_CAP.check(self.keep_mb, "--keep-mb")
        if not 0 <= self.keep_sample <= 1:
            raise RCDError(f"--keep-sample is a share from 0 to 1, such as 0.05; got {self.keep_sample:g}.")
        if self.keep is None and (self.keep_mb, self.keep_sample) != (KEEP_MB, KEEP_SAMPLE):
            raise RCDError("--keep-mb and --keep-sample need --keep DIR. Without it, nothing is kept.")
        if self.token and not all("!" <= char <= "~" for char in self.token):
            raise RCDError("The token must be ASCII letters, digits and punctuation, with no spaces.")
        if not self.token and not is_loopback(self.host):
            raise RCDError(
                f"Listening on {self.host!r} lets other machines in, so it needs a token. "
                f"Set {TOKEN_VARIABLE} to a long random text, or pass --token."
            )

    @property
    def max_body_bytes(self) -> int:
        return round(self.max_body_mb * 10**6)


def serve(
    model: str | Path,
    port: int = PORT,
    host: str = HOST,
    *,
    token: str | None = None,
    device: str | None = None,
    precision: str = "fp32",
    batch_size: int = BATCH_SIZE,
    max_queue: int = MAX_QUEUE,
    max_body_mb: float = MAX_BODY_MB,
    max_megapixels: float = MAX_MEGAPIXELS,
    drift_tolerance: float = TOLERANCE,
    keep: str | Path | None = None,
    keep_mb: float = KEEP_MB,
    keep_sample: float = KEEP_SAMPLE,
) -> None:
    """Serve a model folder or an ONNX file until SIGTERM or Ctrl-C, and finish the requests that have begun.

    Args:
        model: A model folder or an ONNX file. When its files are replaced, the new model is served without a pause.
        port: The port to listen on. 0 takes any free one.
        host: The address to listen on. Any but loopback needs a token.
        token: What clients must send as `Authorization: Bearer TOKEN`. The default is the variable RCD_TOKEN.
        device: For a folder, such as "cpu", "cuda:1" or "mps". The default is a GPU if there is one.
        precision: For a folder, "fp32" or "bf16".
        batch_size: The most images that the network takes at once.
        max_queue: The most images that may wait for their answers. More get status 503.
        max_body_mb: The largest request, in megabytes. A larger one gets status 413.
        max_megapixels: The largest image. A larger one is refused without being decoded.
        drift_tolerance: By how much the share of low scores may grow before it counts as drift.
        keep: A folder for a log of every answer, the rejected and unsure photos, and a sample of all photos. `review`,
            `monitor` and `calibrate` read it. By default nothing is kept.
        keep_mb: The most that this folder may hold, in megabytes. The oldest files are deleted first.
        keep_sample: The share of all photos that are kept whatever their verdict, for `calibrate`.
    """
    model, token = Path(model).expanduser(), token or os.environ.get(TOKEN_VARIABLE) or None
    keep = None if keep is None else Path(keep).expanduser()
    settings = Settings(**locals())  # Each argument is a field of it.
    require_server_packages()
    from rcd_runtime.server.app import Server

    Server(settings).run()
