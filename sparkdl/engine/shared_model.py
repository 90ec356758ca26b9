"""Has a model run by a process that several clients share, so that a GPU holds it only once.

The first client starts that process. It keeps nothing between requests but the models, so if it
dies, a client starts another and sends its batch again.
"""

import errno
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from sparkdl import pickling
from sparkdl.engine import model_server
from sparkdl.errors import SparkdlError
from sparkdl.gang.peers import own_peer

#: It is pickled, and gives the model, as a function whose arguments and result can be pickled.
Loader = Callable[[], Callable[..., Any]]

_ATTEMPTS = 3
#: A client that has taken the address listens on it a moment later.
_PAUSE_S = 0.01
_PATIENCE_S = 10


class SharedModel:
    """A client. Calling it calls the model in the process that all clients of that name share."""

    def __init__(
        self, process: str, device: torch.device, token: str, loader: Loader, files: object = None
    ) -> None:
        """It returns once the process has the model of that `token`, from some client's `loader`.

        `files` are those that the loader opens. They are kept, in case it is needed again.
        """
        self._process = process
        self._device = device
        self._token = token
        self._loader = loader
        self._files = files
        self._link: Connection | None = None
        self._send(None)

    def __call__(self, *arguments: Any) -> Any:
        return self._send(pickling.dumps_batch(arguments))

    def pause(self) -> None:
        """Until the next call, the process may drop the model, or end."""
        if self._link is not None:
            self._link.close()
        self._link = None

    def _send(self, request: bytes | None) -> Any:
        """With no request, this only has the model loaded."""
        for _ in range(_ATTEMPTS):
            try:
                if self._link is None:
                    self._link = _connect(self._process, self._device)
                    is_loaded = _exchange(self._link, self._token.encode())
                    if not is_loaded:
                        _exchange(self._link, pickle.dumps(self._loader))
                return _exchange(self._link, request) if request else None
            except (EOFError, ConnectionError):
                self.pause()
            except BaseException:
                # An answer may still come, and must not be taken for that of the next request.
                self.pause()
                raise
        raise SparkdlError(
            f"the process that runs the model on the GPU has died {_ATTEMPTS} times. The host may "
            "be short of memory. The executor's log has what the process printed."
        )


def _exchange(link: Connection, request: bytes) -> Any:
    link.send_bytes(request)
    answer = pickle.loads(link.recv_bytes())
    if isinstance(answer, SparkdlError):
        raise answer
    return answer


def _connect(name: str, device: torch.device) -> Connection:
    """Connects to the process of that name, and starts it if there is none."""
    # An abstract address leaves no file, and is free again when its process ends.
    address = f"\0sparkdl-{name}"
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as link:
            # The user's code may have set a default timeout, which a Connection cannot work with.
            listener.setblocking(True)
            link.setblocking(True)
            is_first = _listen(listener, address)
            with suppress(ConnectionRefusedError):
                link.connect(address)
                if own_peer(link) is None:
                    break
                if is_first:
                    _start_process(listener, device)
                return Connection(link.detach())
        time.sleep(_PAUSE_S)
    raise SparkdlError(f"another program holds the socket {address[1:]}, which shares the model.")


def _listen(listener: socket.socket, address: str) -> bool:
    """Returns False if another process has that address."""
    try:
        listener.bind(address)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return False
        raise
    listener.listen(socket.SOMAXCONN)
    return True


def _start_process(listener: socket.socket, device: torch.device) -> None:
    descriptor = listener.fileno()
    process = subprocess.Popen(
        # Without -u, what the model has printed would be lost if the process is killed.
        [sys.executable, "-u", "-m", model_server.__name__, str(descriptor), str(device)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        pass_fds=[descriptor],
        stdin=subprocess.DEVNULL,
        stdout=2,
    )
    threading.Thread(target=process.wait, name="sparkdl-model", daemon=True).start()
