"""A process that runs one model for several others on its host, so that a GPU holds it only once.

The first client starts it, and it ends with its last client. It keeps nothing between requests but
the model, so if it dies, a client starts another and sends its batch again.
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
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from sparkdl import pickling, user_code
from sparkdl.errors import SparkdlError
from sparkdl.gang.allocator import keep_freed_memory
from sparkdl.gang.peers import own_peer

#: It is pickled, and gives the model, as a function whose arguments and result can be pickled.
Loader = Callable[[], Callable[..., Any]]

_ATTEMPTS = 3
#: A client that has taken the address listens on it a moment later.
_PAUSE_S = 0.01
_PATIENCE_S = 10


class SharedModel:
    """A client. Calling it calls the model in the process that all clients of that name share."""

    def __init__(self, name: str, loader: Loader, files: object = None) -> None:
        """It returns once the process has its model, for which it calls one client's `loader`.

        `files` are those that the loader opens. They are kept, in case it is needed again.
        """
        self._name = name
        self._loader = loader
        self._files = files
        self._link: Connection | None = None
        self._send(None)

    def __call__(self, *arguments: Any) -> Any:
        return self._send(pickling.dumps_batch(arguments))

    def _send(self, request: bytes | None) -> Any:
        """With no request, this only joins the process."""
        for _ in range(_ATTEMPTS):
            try:
                if self._link is None:
                    self._link = _connect(self._name)
                    _exchange(self._link, pickle.dumps(self._loader))
                return _exchange(self._link, request) if request else None
            except (EOFError, ConnectionError):
                self._close()
            except BaseException:
                # An answer may still come, and must not be taken for that of the next request.
                self._close()
                raise
        raise SparkdlError(
            f"the process that runs the model on the GPU has died {_ATTEMPTS} times. The host may "
            "be short of memory. The executor's log has what the process printed."
        )

    def _close(self) -> None:
        if self._link is not None:
            self._link.close()
        self._link = None


def _exchange(link: Connection, request: bytes) -> Any:
    link.send_bytes(request)
    answer = pickle.loads(link.recv_bytes())
    if isinstance(answer, SparkdlError):
        raise answer
    return answer


def _connect(name: str) -> Connection:
    """Connects to the process of that name, and starts it if there is none."""
    # An abstract address leaves no file, and is free again when its process ends.
    address = f"\0sparkdl-model-{name}"
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as link:
            is_first = _listen(listener, address)
            # Spark's workers may have set a default timeout, which a Connection cannot work with.
            listener.setblocking(True)
            link.setblocking(True)
            with suppress(ConnectionRefusedError):
                link.connect(address)
                if own_peer(link) is None:
                    break
                if is_first:
                    _start_process(listener)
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


def _start_process(listener: socket.socket) -> None:
    process = subprocess.Popen(
        # Without -u, what the model has printed would be lost if the process is killed.
        [sys.executable, "-u", "-m", __name__, str(listener.fileno())],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        pass_fds=[listener.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=2,
    )
    threading.Thread(target=process.wait, name="sparkdl-model", daemon=True).start()


class _Server:
    """Answers one request at a time. A client's first request is its loader."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._links: list[Connection] = []
        #: The clients that have yet to send their loaders.
        self._new: set[Connection] = set()
        self._model: Callable[..., Any] | None = None
        self._has_failed = False

    def run(self) -> None:
        """It also ends after an error of the model, since CUDA cannot recover from some."""
        self._accept()
        while self._links and not self._has_failed:
            for ready in wait([self._listener, *self._links]):
                if ready is self._listener:
                    self._accept()
                elif not self._has_failed:
                    self._serve(cast(Connection, ready))

    def _accept(self) -> None:
        with self._listener.accept()[0] as accepted:
            if own_peer(accepted) is not None:
                link = Connection(accepted.detach())
                self._links.append(link)
                self._new.add(link)

    def _serve(self, link: Connection) -> None:
        try:
            request = link.recv_bytes()
            link.send_bytes(self._answer(link, request))
        except (EOFError, OSError):
            self._links.remove(link)
            self._new.discard(link)
            link.close()

    def _answer(self, link: Connection, request: bytes) -> bytes:
        try:
            with user_code.running("the process that runs the model on the GPU"):
                if link in self._new:
                    self._new.remove(link)
                    if self._model is None:
                        self._model = pickle.loads(request)()
                    return pickle.dumps(None)
                assert self._model is not None
                return pickle.dumps(self._model(*pickle.loads(request)), pickle.HIGHEST_PROTOCOL)
        except SparkdlError as error:
            # If a loader has failed, the next client's is tried.
            self._has_failed = self._model is not None
            return pickle.dumps(error)


def _main() -> None:
    keep_freed_memory()
    server = _Server(socket.socket(fileno=int(sys.argv[1])))
    server.run()
    # The sockets close with the process, so no client starts another while this one holds the GPU.
    os._exit(0)


if __name__ == "__main__":
    _main()
