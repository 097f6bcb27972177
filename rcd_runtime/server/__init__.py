"""Answering over HTTP. FastAPI and uvicorn are imported only when a server starts."""

import os
from pathlib import Path

from rcd_runtime.images.batches import BATCH_SIZE
from rcd_runtime.server.drift import TOLERANCE
from rcd_runtime.server.listening import require_server_packages
from rcd_runtime.server.settings import HOST, MAX_BODY_MB, MAX_MEGAPIXELS, MAX_QUEUE, PORT, TOKEN_VARIABLE, Settings

__all__ = ["serve"]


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
) -> None:
    """Serve a model folder or an ONNX file until SIGTERM or Ctrl-C, and finish the requests that have begun.

    Args:
        token: What clients must send as `Authorization: Bearer TOKEN`; by default the variable RCD_TOKEN.
            Any `host` but loopback needs one.
    """
    settings = Settings(
        Path(model).expanduser(),
        host=host,
        port=port,
        token=token or os.environ.get(TOKEN_VARIABLE) or None,
        device=device,
        precision=precision,
        batch_size=batch_size,
        max_queue=max_queue,
        max_body_mb=max_body_mb,
        max_megapixels=max_megapixels,
        drift_tolerance=drift_tolerance,
    )
    require_server_packages()
    from rcd_runtime.server.running import Server

    Server(settings).run()
