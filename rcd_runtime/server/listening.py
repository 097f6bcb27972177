"""Opening a server's socket."""

import ipaddress
import os
import socket
from importlib.util import find_spec
from urllib.parse import urlsplit

from rcd_runtime.utils.errors import RCDError

SERVE_PACKAGES = ("fastapi", "filelock", "prometheus-client", "python-multipart", "uvicorn")
_BACKLOG = 2048


def require_server_packages() -> None:
    if missing := [name for name in SERVE_PACKAGES if not find_spec(name.replace("-", "_"))]:
        raise RCDError(f"Serving needs more packages: pip install {' '.join(missing)}")


def is_loopback(host: str) -> bool:
    """Whether a name or an address can only mean this machine. No name is looked up.

    >>> [is_loopback(host) for host in ("localhost", "127.0.0.1", "::1", "0.0.0.0", "", "localhost.example")]
    [True, True, True, False, False, False]
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_local_request(host: str, origin: str | None) -> bool:
    """Whether the headers Host and Origin name this machine and no other site.

    Any site that the user visits can make a browser post here, or point a name of its own at this address.
    """
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "") and origin in (None, f"http://{host}")
    except ValueError:
        return False


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Port 0 takes any free one."""
    if not 0 <= port < 2**16:
        raise RCDError(f"The port must be from 0 to 65535; got {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise RCDError(f"Cannot listen on {host}, port {port}: {cause}. Choose another port or host.") from error
    # Connections inherit this. Without it, a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
