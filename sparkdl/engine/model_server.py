"""The process behind a SharedModel. It answers one request at a time.

A client first sends its model's token, and hears whether that is loaded. If not, it sends a loader.
Each further request has the arguments of one call. Any answer may be a SparkdlError.
"""

import gc
import os
import pickle
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from sparkdl import user_code
from sparkdl.engine.accelerator import Accelerator
from sparkdl.errors import SparkdlError
from sparkdl.gang.allocator import keep_freed_memory
from sparkdl.gang.peers import own_peer

#: It ends after this long without a client, as Spark ends an idle Python worker.
_IDLE_S = 60
#: A call may go on for this long after its client has gone, as when a job is cancelled.
_GRACE_S = 3
#: What errors call this process.
_DESCRIPTION = "the process that runs the model on the GPU"


class ModelServer:
    """Holds models on one device, and calls them for the clients that connect to `listener`."""

    def __init__(self, listener: socket.socket, accelerator: Accelerator) -> None:
        self._listener = listener
        self._accelerator = accelerator
        #: The token of each client's model. It is None until the client has sent it.
        self._tokens: dict[Connection, str | None] = {}
        #: The models by their tokens, in the order in which clients have last asked for them.
        self._models: dict[str, Callable[..., Any]] = {}
        self._serving: Connection | None = None
        self._has_failed = False

    def run(self) -> None:
        """It ends when it has long had no client, or after an error of a model.

        CUDA cannot recover from some errors.
        """
        os.register_at_fork(after_in_child=self._close_sockets)
        threading.Thread(target=self._end_abandoned_calls, daemon=True).start()
        while ready := wait([self._listener, *self._tokens], None if self._tokens else _IDLE_S):
            for each in ready:
                if each is self._listener:
                    self._accept()
                else:
                    self._serve(cast(Connection, each))
                if self._has_failed:
                    return

    def _accept(self) -> None:
        with self._listener.accept()[0] as accepted:
            accepted.setblocking(True)
            if own_peer(accepted) is not None:
                self._tokens[Connection(accepted.detach())] = None

    def _serve(self, link: Connection) -> None:
        self._serving = link
        try:
            token = self._tokens[link]
            if token is None:
                self._join(link)
            else:
                link.send_bytes(self._call(token, link.recv_bytes()))
        except (EOFError, OSError):
            del self._tokens[link]
            link.close()
        self._serving = None

    def _join(self, link: Connection) -> None:
        token = link.recv_bytes().decode()
        link.send_bytes(pickle.dumps(token in self._models))
        if token not in self._models:
            error = self._load(token, link.recv_bytes())
            link.send_bytes(pickle.dumps(error))
            if error:
                return
        self._models[token] = self._models.pop(token)
        self._tokens[link] = token

    def _load(self, token: str, loader: bytes) -> SparkdlError | None:
        """Of the models that have no client, only the latest stays."""
        unused = [each for each in self._models if each not in self._tokens.values()]
        for each in unused[:-1]:
            del self._models[each]
        gc.collect()
        self._accelerator.release_memory()
        try:
            with user_code.running(_DESCRIPTION):
                self._models[token] = pickle.loads(loader)()
        except SparkdlError as error:
            return error
        return None

    def _call(self, token: str, request: bytes) -> bytes:
        try:
            with user_code.running(_DESCRIPTION):
                result = self._models[token](*pickle.loads(request))
                return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
        except SparkdlError as error:
            self._has_failed = True
            return pickle.dumps(error)

    def _end_abandoned_calls(self) -> None:
        """A call that is stuck would keep the GPU, and hold up the next job."""
        while True:
            link = self._serving
            is_abandoned = link is not None and _has_hung_up(link)
            time.sleep(_GRACE_S)
            if is_abandoned and self._serving is link:
                os._exit(0)

    def _close_sockets(self) -> None:
        """If a model's forked child outlived this process, clients would wait on its copies."""
        self._listener.close()
        for link in self._tokens:
            link.close()


def _has_hung_up(link: Connection) -> bool:
    poll = select.poll()
    # The other thread may have just closed it.
    with suppress(OSError):
        poll.register(link.fileno(), select.POLLRDHUP)
    return bool(poll.poll(0))


def _main() -> None:
    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.set_inheritable(False)
    keep_freed_memory()
    accelerator = Accelerator.of(sys.argv[2])
    accelerator.claim()
    server = ModelServer(listener, accelerator)
    server.run()
    # The sockets close with the process, so no client starts another while this one holds the GPU.
    os._exit(0)


if __name__ == "__main__":
    _main()
