"""Opens the port, and runs the application under uvicorn until it is told to stop."""

import logging
import signal
import socket

import uvicorn

from counterpoint.errors import InputError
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
    """Sends the server's log to stderr, with a time on each line."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def listen(service: Service, listener: socket.socket, shutdown_timeout: int) -> None:
    """Serves until SIGTERM or Ctrl-C, and then gives requests in flight `shutdown_timeout` seconds."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:  # two servers that load at the same time can both bind one port
        raise _cannot_listen(host, port, error) from None
    start_log()
    # No access log, because a URL can hold a client's text.
    config = uvicorn.Config(
        build_app(service),
        lifespan="off",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=shutdown_timeout,
    )
    server = uvicorn.Server(config)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    logger.info(f"Serving {service.catalog.names[0]} at {url}, by default with {service.catalog.default}")
    # The engine stays on the thread that loaded the model. On another, OpenMP would start a second team
    # of threads, find the cores oversubscribed, and sleep between operations.
    service.llm.run_engine_during(lambda: server.run([listener]))
