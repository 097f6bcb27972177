"""Answer over HTTP, with a page that shows the service and takes photos."""

import argparse
import logging
from contextlib import suppress

from rcd_runtime.cli.common import TOLERANCE_HELP, add_running_model
from rcd_runtime.predict.drift import TOLERANCE
from rcd_runtime.server import (
    HOST,
    KEEP_MB,
    KEEP_SAMPLE,
    MAX_BODY_MB,
    MAX_MEGAPIXELS,
    MAX_QUEUE,
    PORT,
    TOKEN_VARIABLE,
    serve,
)
from rcd_runtime.utils.progress import log

_DEFAULT = "(default: %(default)s)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_running_model(parser)
    add = parser.add_argument
    add("--port", type=int, default=PORT, metavar="N", help=f"the port to listen on; 0 takes any free one {_DEFAULT}")
    add(
        "--host",
        default=HOST,
        metavar="ADDRESS",
        help=f"the address to listen on; any but loopback needs a token {_DEFAULT}",
    )
    add(
        "--token",
        help="what clients must send as `Authorization: Bearer TOKEN` (default: the environment variable "
        f"{TOKEN_VARIABLE}, which keeps it out of the process list)",
    )
    for flag, kind, default, limit in (
        ("--max-queue", int, MAX_QUEUE, "the most images that may wait for answers; more get status 503"),
        ("--max-body-mb", float, MAX_BODY_MB, "the largest request, in megabytes; a larger one gets status 413"),
        ("--max-megapixels", float, MAX_MEGAPIXELS, "the largest image, in megapixels; a larger one is refused"),
    ):
        add(flag, type=kind, default=default, metavar="N", help=f"{limit} {_DEFAULT}")
    add("--drift-tolerance", type=float, default=TOLERANCE, metavar="SHARE", help=TOLERANCE_HELP)
    add(
        "--keep",
        metavar="DIR",
        help="log every answer in this folder, and keep the rejected and unsure photos and a sample of all, for "
        "`review`, `monitor` and `calibrate` (default: keep nothing)",
    )
    cap = "the most that --keep may hold, in megabytes; the oldest files are deleted first"
    add("--keep-mb", type=float, default=KEEP_MB, metavar="N", help=f"{cap} {_DEFAULT}")
    share = "the share of all photos that --keep keeps whatever their verdict, for `calibrate`"
    add("--keep-sample", type=float, default=KEEP_SAMPLE, metavar="SHARE", help=f"{share} {_DEFAULT}")


def run(args: argparse.Namespace) -> int:
    # The parser would print a line for every malformed body, whose sender is told the cause anyway.
    logging.getLogger("python_multipart").addHandler(logging.NullHandler())
    # uvicorn passes a signal on once the last request is answered. For a server that is the usual end.
    with suppress(KeyboardInterrupt):
        serve(**vars(args))
    log.info("Stopped.")
    return 0
