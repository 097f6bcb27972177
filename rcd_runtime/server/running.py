"""Starting a server's parts, and stopping them in order."""

import asyncio
import threading
from contextlib import ExitStack

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from rcd_runtime.server.answering import Answerer
from rcd_runtime.server.app import create_app
from rcd_runtime.server.listening import address_of, listen
from rcd_runtime.server.metrics import Metrics
from rcd_runtime.server.reloading import ModelWatcher
from rcd_runtime.server.settings import Settings
from rcd_runtime.utils.progress import log

# For a client that never reads its answer. It is on top of the time that a body may take.
_SECONDS_TO_FINISH = 60


class Server:
    """It takes its port and loads its model when it is made, and answers while `run` lasts."""

    def __init__(self, settings: Settings) -> None:
        with ExitStack() as opened:
            self._listener = opened.enter_context(listen(settings.host, settings.port))
            self.address = address_of(self._listener)
            self.watcher = ModelWatcher(settings)
            metrics = Metrics(self.watcher)
            answerer = Answerer(settings, metrics)
            opened.callback(answerer.close)
            config = uvicorn.Config(
                create_app(settings, self.watcher, answerer, metrics),
                http=_impatient_protocol(settings.patience_seconds),
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=round(settings.body_seconds + _SECONDS_TO_FINISH),
            )
            self._uvicorn, self._opened = uvicorn.Server(config), opened.pop_all()

    def run(self) -> None:
        """Answer until `stop`, or in the main thread until a signal, and finish the requests that have begun."""
        stopped = threading.Event()
        watching = threading.Thread(target=self.watcher.watch, args=(stopped,), daemon=True)
        with self._opened:
            watching.start()
            self._opened.callback(watching.join)
            self._opened.callback(stopped.set)
            log.info(f"Serving the model {self.watcher.current.model.id} at {self.address}")
            self._uvicorn.run(sockets=[self._listener])

    def stop(self) -> None:
        self._uvicorn.should_exit = True


def _impatient_protocol(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn's protocol, which by itself waits for ever for a request's headers, or for the rest of a refused body."""

    class Protocol(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._restart_timer()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            self._restart_timer()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            if self._timer:
                self._timer.cancel()

        def _restart_timer(self) -> None:
            if self._timer:
                self._timer.cancel()
            self._timer = self.loop.call_later(seconds, self._close_if_idle)

        def _close_if_idle(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

    return Protocol
