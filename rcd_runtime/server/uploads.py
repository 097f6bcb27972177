"""Reading the images out of a request, within limits of size and time. Nothing is written to disk."""

import asyncio
import io
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from fastapi import HTTPException, Request
from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.requests import ClientDisconnect

from rcd_runtime.server import BODIES_HELD, Settings
from rcd_runtime.utils.errors import cause_of

_BYTES_ONLY = "Send the image's own bytes: this server opens no path and no address."
_CLOSE = {"Connection": "close"}


class Upload(NamedTuple):
    name: str | None
    """The file name that the client gave. It is only ever sent back or logged, and names no file here."""
    contents: bytes


def busy(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause} Try again in a moment.", {"Retry-After": "1"})


class UploadReader:
    """A slow client costs only the bytes that it has sent: it takes no thread and no place in the queue."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._bytes_held = settings, 0

    @asynccontextmanager
    async def uploads(self, request: Request) -> AsyncIterator[list[Upload]]:
        """The request's images, whose bytes count against the server's limit until the block ends."""
        self._check_size(int(request.headers.get("content-length", 0)))
        body, held = io.BytesIO(), 0
        try:
            async for chunk in self._chunks(request):
                self._check_size(held + len(chunk))
                if self._bytes_held + len(chunk) > BODIES_HELD * self._settings.max_body_bytes:
                    raise busy("The server holds as many uploaded bytes as it may.")
                self._bytes_held += len(chunk)
                held += body.write(chunk)
            kind, options = parse_options_header(request.headers.get("content-type"))
            if kind.lower() == b"multipart/form-data":
                yield await asyncio.to_thread(self._parts, body, options.get(b"boundary"))
            elif kind.lower() == b"application/json":
                raise HTTPException(415, f"The body is JSON. {_BYTES_ONLY}")
            else:
                yield [Upload(None, body.getvalue())]
        finally:
            self._bytes_held -= held
            body.close()

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_body_bytes:
            raise HTTPException(413, f"The body is over this server's limit of {self._settings.max_body_mb:g} MB.")

    async def _chunks(self, request: Request) -> AsyncIterator[bytes]:
        pause, whole = self._settings.idle_seconds, self._settings.body_seconds
        deadline, stream = time.monotonic() + whole, request.stream()
        try:
            while chunk := await asyncio.wait_for(anext(stream, b""), min(pause, deadline - time.monotonic())):
                yield chunk
        except asyncio.TimeoutError:
            cause = f"The body came too slowly: it may pause for {pause:g} s, and take {whole:g} s in all."
            raise HTTPException(408, cause, _CLOSE) from None
        except ClientDisconnect:
            raise HTTPException(400, "The client left before its body was complete.") from None

    def _parts(self, body: io.BytesIO, boundary: bytes | None) -> list[Upload]:
        uploads: list[Upload] = []
        ends: list[None] = []

        def on_field(field: Field) -> None:
            name = (field.field_name or b"")[:50].decode(errors="replace")
            raise HTTPException(422, f"The part {name!r} has no filename, so it is text and no file. {_BYTES_ONLY}")

        def on_file(file: File) -> None:
            if len(uploads) == self._settings.max_queue:
                raise HTTPException(413, f"A request may hold at most {self._settings.max_queue} images.")
            file.file_object.seek(0)
            uploads.append(Upload((file.file_name or b"").decode(errors="replace") or None, file.file_object.read()))

        in_memory = {"MAX_MEMORY_FILE_SIZE": self._settings.max_body_bytes}
        try:
            parser = FormParser(
                "multipart/form-data", on_field, on_file, lambda: ends.append(None), boundary, config=in_memory
            )
            parser.write(body.getvalue())
        except ValueError as error:
            raise HTTPException(400, f"The multipart body is malformed ({cause_of(error)}).") from None
        body.close()
        if not ends:
            raise HTTPException(400, "The multipart body ends before its closing boundary.")
        if not uploads:
            raise HTTPException(422, "The multipart body holds no file.")
        return uploads
