"""The listening socket."""

import errno
import socket
from ipaddress import ip_address

from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.server.access import KEY_VARIABLE, Access

BACKLOG = 2048


def listen(host: str, port: int, access: Access) -> socket.socket:
    """Takes the port at once, so that a mistake does not wait for the model. Early clients do wait."""
    check_integer("port", port, 0, 65535)
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ArgumentError(f"{host!r} is not an address: give --host one such as 127.0.0.1") from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not ip_address(address[0]).is_loopback and not access.api_key:
        raise ArgumentError(f"other machines can reach {host}, so it needs an API key: set {KEY_VARIABLE}")
    try:
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ArgumentError(f"port {port} is in use: choose another with --port") from None
        reason = error.strerror.partition(" (")[0] if error.strerror else error
        message = f"cannot listen on {host} port {port} ({reason}): check --host and --port"
        raise ArgumentError(message) from None
    return listener


def url_of(listener: socket.socket) -> str:
    """Where a client on this machine finds it."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
