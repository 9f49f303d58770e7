"""Runs the routes under uvicorn."""

import logging
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import uvicorn

from counterpoint.errors import InputError, warn
from counterpoint.server.app import build_app
from counterpoint.server.errors import logger
from counterpoint.server.service import Service

# Longer than clients and proxies keep an idle connection, or one would send a request on it as it closes.
KEEP_ALIVE_SECONDS = 620


def bind(host: str, port: int) -> socket.socket:
    """Takes the port without listening, so that a clash shows before a model loads for minutes."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    return listener


def _cannot_listen(host: str, port: int, error: Exception) -> InputError:
    return InputError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.")


def start_log() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def listen(service: Service, listener: socket.socket, shutdown_timeout: int) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests in flight have ended."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:  # two servers that load at the same time can both bind one port
        raise _cannot_listen(host, port, error) from None
    start_log()
    # No access log, because a URL can hold a client's text.
    config = uvicorn.Config(
        build_app(service),
        log_level="warning",
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=shutdown_timeout,
    )
    server = uvicorn.Server(config)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    if not ip_address(host).is_loopback and not service.settings.api_keys:
        warn(f"Anyone who can reach {host} can use this server. Set --api-key.")
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    logger.info(f"Serving {service.settings.names[0]} at {url}, by default with {service.catalog.default}")
    # The engine stays on the thread that loaded the model. On another, OpenMP would start a second team
    # of threads, find the cores oversubscribed, and sleep between operations.
    with ThreadPoolExecutor(1, "http") as pool:
        serving = pool.submit(server.run, [listener])
        serving.add_done_callback(lambda _: service.worker.stop())
        service.worker.run()
        serving.result()
