"""A real server on loopback, in a thread, and a reverse proxy before it."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from rcd_runtime.server import Settings
from rcd_runtime.server.app import Server


@contextmanager
def running(model, **options):
    server = Server(Settings(Path(model), port=0, **options))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        with httpx.Client(base_url=server.address, trust_env=False, verify=False, timeout=20) as client:
            client.server = server
            yield client
    finally:
        server.stop()
        thread.join()


def figures(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {" ".join([each.name, *each.labels.values()]): each.value for family in families for each in family.samples}


def files(*contents):
    return [("files", (f"{number}.png", each)) for number, each in enumerate(contents)]


@contextmanager
def proxy(client, prefix):
    """Yields an address that ends in the prefix. The server is told nothing of it, and other paths are not found."""

    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(prefix):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            reply = client.request(self.command, self.path.removeprefix(prefix) or "/", content=body, headers=headers)
            self.send_response_only(reply.status_code)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            return self.wfile.write(reply.content)

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}"
        finally:
            server.shutdown()
