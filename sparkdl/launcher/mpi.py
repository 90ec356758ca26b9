"""Makes one MPI world of the ranks, through MPICH's process manager, Hydra.

A rank finds its peers through a socket to Hydra's proxy on its node. A proxy gives those sockets
only to processes that it starts itself, so it starts stand-ins, which hand theirs over. The script
is then started as any other is, and Hydra sees neither its arguments, its output nor its end.
"""

import json
import os
import re
import shutil
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from sparkdl.errors import SparkdlError
from sparkdl.gang.addresses import interface_of
from sparkdl.gang.failures import RetryableError
from sparkdl.gang.program import Worker
from sparkdl.gang.scratch import temporary_folder
from sparkdl.launcher.guarded import GuardedProcess
from sparkdl.launcher.mpi_stand_in import SOCKETS_VARIABLE

_MPIEXEC = "mpiexec.hydra"
_PROXY = "hydra_pmi_proxy"
#: Python's path differs from node to node, and mpiexec takes one command for all.
_STAND_IN = ["/bin/sh", "-c", 'exec "$SPARKDL_PYTHON" -m sparkdl.launcher.mpi_stand_in']
#: A request of PMI, the protocol on those sockets, in its version 1 or 2.
_ABORT = re.compile(rb"cmd=abort(?: exitcode=(-?\d+))?")
_INIT = re.compile(rb"cmd=(full)?init\b")
_FINALIZE = b"cmd=finalize"
#: A proxy writes this file for its ranks, and deletes it only if it is not killed.
_TOPOLOGY_FILE = re.compile(rb"/tmp/hydra_hwloc_xmlfile_\w+")
_READ_BYTES = 1 << 16


class MpiRank:
    """One rank's way into the world. What it starts ends with `stack`."""

    def __init__(self, worker: Worker, environment: Mapping[str, str], stack: ExitStack) -> None:
        self._worker = worker
        self._environment = environment
        self._stack = stack
        self._mpiexec = _find_program(_MPIEXEC, environment)
        self._proxy = _find_program(_PROXY, environment)
        # A socket's path has at most 107 bytes, which YARN's folders exceed.
        self.socket_path = os.path.join(stack.enter_context(temporary_folder("/tmp")), "pmi")
        self._listener = socket.create_server(self.socket_path, family=socket.AF_UNIX)
        self._listener.settimeout(worker.network.timeout_s)
        self._to_script, self.scripts_end = socket.socketpair()
        #: The script has called MPI_Init, and has not yet left the world in good order.
        self.is_in_world = False

    def start_mpiexec(self, nodes: int, devices: int) -> list[list[str]]:
        """Rank 0 calls this. It returns the arguments for each node's proxy."""
        # With real names, Hydra would join the nodes of one host, whose GPUs differ.
        hosts = ",".join(f"node{node}:{devices}" for node in range(nodes))
        command = [self._mpiexec, "-launcher", "manual", "-rmk", "user"]
        command += ["-localhost", self._worker.address, "-disable-hostname-propagation"]
        command += ["-hosts", hosts, "-n", str(nodes * devices), "-genvnone", "-wdir", "/"]
        mpiexec = self._start([*command, *_STAND_IN], self._port_range("MPIEXEC_PORT_RANGE"))
        proxies = []
        for line in mpiexec.stdout:
            if line.startswith(b"HYDRA_LAUNCH:"):
                # The line names the proxy's path on this node, and then its options.
                proxies.append(line[line.index(b" --control-port") :].decode().split())
            if len(proxies) == nodes:
                return proxies
        raise SparkdlError(f"{self._mpiexec} has failed: {mpiexec.stderr.read().decode().strip()}")

    def start_proxy(self, arguments: Sequence[str], socket_paths: Sequence[str]) -> None:
        """A node's first rank calls this, with the `socket_path` of each rank of its node."""
        variables = {
            "SPARKDL_PYTHON": sys.executable,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            SOCKETS_VARIABLE: json.dumps(socket_paths),
        }
        self._start([self._proxy, *arguments], variables)

    def join(self) -> dict[str, str]:
        """Returns the variables for the script, which must also inherit `scripts_end`."""
        try:
            stand_in = self._stack.enter_context(self._listener.accept()[0])
        except TimeoutError:
            raise RetryableError(
                f"{_PROXY} has not joined {_MPIEXEC} on rank 0 within "
                f"{self._worker.network.timeout_s:g} s. Check that the executors have the same "
                "MPICH, and can reach each other on any port."
            ) from None
        text, (descriptor,), *_ = socket.recv_fds(stand_in, _READ_BYTES, 1)
        self._to_proxy = socket.socket(fileno=descriptor)
        variables: dict[str, str] = json.loads(text)
        variables["PMI_FD"] = str(self.scripts_end.fileno())
        network = self._worker.network
        if network.interface and (name := interface_of(self._worker.address)):
            # MPICH is built on UCX or on libfabric.
            variables |= {"UCX_NET_DEVICES": name, "FI_TCP_IFACE": name, "FI_SOCKETS_IFACE": name}
        return variables

    def relay(self, on_abort: Callable[[int], None]) -> None:
        """Connects the script to the proxy. `on_abort` gets the status of an MPI_Abort."""
        self.scripts_end.close()
        self._worker.start_thread(lambda: self._relay_requests(on_abort))
        self._worker.start_thread(self._relay_answers)

    def _relay_requests(self, on_abort: Callable[[int], None]) -> None:
        with suppress(OSError):
            while request := self._to_script.recv(_READ_BYTES):
                # Hydra would end all ranks at once, and leave no word of the first.
                if abort := _ABORT.search(request):
                    on_abort(int(abort[1] or 1) % 256 or 1)
                    return
                if _INIT.search(request):
                    self.is_in_world = True
                if _FINALIZE in request:
                    self.is_in_world = False
                self._to_proxy.sendall(request)

    def _relay_answers(self) -> None:
        with suppress(OSError):
            while answer := self._to_proxy.recv(_READ_BYTES):
                if found := _TOPOLOGY_FILE.search(answer):
                    self._stack.callback(Path(found[0].decode()).unlink, missing_ok=True)
                self._to_script.sendall(answer)
            # Without its proxy, the script must fail and not wait.
            self._to_script.shutdown(socket.SHUT_RDWR)

    def _start(self, command: Sequence[str], variables: Mapping[str, str]) -> GuardedProcess:
        process = GuardedProcess(command, {**self._environment, **variables}, folder=os.getcwd())
        return self._stack.enter_context(closing(process))

    def _port_range(self, variable: str) -> dict[str, str]:
        ports = self._worker.network.ports
        return {variable: f"{ports[0]}:{ports[1]}"} if ports else {}


def _find_program(name: str, environment: Mapping[str, str]) -> str:
    path = shutil.which(name, path=environment["PATH"])
    if path is None:
        raise SparkdlError(
            f"the distribution Mpi needs MPICH, but {name} is neither beside {sys.executable} nor "
            'on the PATH. Install it on every executor, as with pip install ".[mpi]" in '
            "sparkdl's folder. Open MPI is not supported."
        )
    return path
