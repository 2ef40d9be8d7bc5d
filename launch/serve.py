"""Serves a model over HTTP, with a chat page at /. Each request includes the dialogue state.

python -m launch.serve --model=runs/quickstart/model --port=8000
"""

import gc
import os
import signal
import socket
import sys
from collections.abc import Callable

from absl import flags

from gsat_jax.errors import InputError
from gsat_jax.tracker import Tracker
from launch.common.command import cache_all_compilations, run_command
from launch.common.input_flags import define_model_flags

OPTIONS = flags.FlagValues()
define_model_flags(OPTIONS)
flags.DEFINE_string("host", "127.0.0.1", "The address to listen on. There is no authentication.", OPTIONS)
flags.DEFINE_integer("port", 8000, "The port to listen on; 0 selects a free port.", 0, 65535, OPTIONS)

_SHUTDOWN_TIMEOUT_SECONDS = 20  # for the requests in progress at SIGINT or SIGTERM
_KEEP_ALIVE_TIMEOUT_SECONDS = 5


def main() -> None:
    try:
        import uvicorn

        from launch.server.app import make_app
        from launch.server.protocol import TimeoutProtocol
    except ModuleNotFoundError as error:
        raise InputError(
            f'serving needs {error.name}, from the "serve" extra. Install gsat-jax again with it: '
            'in a clone, pip install ".[serve]"'
        ) from None
    _set_exit_handler(sys.exit)
    cache_all_compilations()
    tracker = Tracker.load(OPTIONS.model, OPTIONS.schema)
    print("Warming up…", file=sys.stderr)
    tracker.warm_up()
    config = uvicorn.Config(
        make_app(tracker),
        http=TimeoutProtocol,
        ws="none",
        lifespan="off",  # its shutdown step would resume the cancelled requests, and each would log a traceback
        log_level="warning",
        access_log=False,
        proxy_headers=False,  # no route reads the client address
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    gc.freeze()  # a full collection would traverse all of JAX's objects and block requests
    # Uvicorn re-raises the signal after its graceful shutdown. `sys.exit` would then join the worker threads, and a
    # running turn cannot be interrupted.
    _set_exit_handler(os._exit)
    with _create_listener(OPTIONS.host, OPTIONS.port) as listener:
        host, port = listener.getsockname()[:2]
        print(f"Ready at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
        uvicorn.Server(config).run([listener])


def _set_exit_handler(exit_process: Callable[[int], object]) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: exit_process(0))


def _create_listener(host: str, port: int) -> socket.socket:
    if not host.strip():  # an empty host binds all interfaces, and is usually an unset shell variable
        raise InputError("--host is empty. Use 127.0.0.1 for loopback only, or 0.0.0.0 for all interfaces.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port.") from None


if __name__ == "__main__":
    run_command(main, OPTIONS, __doc__)
