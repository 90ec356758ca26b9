"""The gang's program for a launch. Each trainer starts one rank of the script, and looks after it.

Every meeting's facts name its `stage`. `LaunchCoordinator.meet` has the answers.
"""

import os
import shutil
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from sparkdl.errors import SparkdlError
from sparkdl.gang.program import Worker
from sparkdl.gang.scratch import scratch_space, temporary_folder
from sparkdl.gang.script_events import ResultPiece
from sparkdl.launcher.context import SHARD_NAME, Context, context_environment, result_path
from sparkdl.launcher.delivery import PIECE_BYTES, write_pieces
from sparkdl.launcher.environments import (
    base_environment,
    host_and_port,
    tensorflow_environment,
    torchrun_environment,
)
from sparkdl.launcher.gpus import share_of, visible_gpus
from sparkdl.launcher.guarded import GuardedProcess
from sparkdl.launcher.mpi import MpiRank
from sparkdl.launcher.node import NodeFiles, NodeFolder
from sparkdl.launcher.node_path import claimed_folder, preferred_path
from sparkdl.launcher.script_process import ScriptProcess
from sparkdl.launcher.spec import FUNCTION_FILE, MPI, PYTORCH, TENSORFLOW, LaunchSpec
from sparkdl.report.events import Note

_POLL_S = 0.1
_MOST_NAMED_FILES = 1000
#: Rank 0 waits this long for the folder of the last attempt to be deleted.
_FOLDER_WAIT_S = 15


@dataclass(frozen=True)
class ScriptProgram:
    spec: LaunchSpec

    def run(self, worker: Worker) -> bool:
        worker.start_thread(lambda: _keep_ticking(worker))
        with ExitStack() as stack:
            return _Supervisor(worker, self.spec, stack).run()


def _keep_ticking(worker: Worker) -> None:
    """Nothing tells whether a script is stuck, so a trainer that is alive counts as working."""
    while True:
        worker.heartbeat.tick()
        time.sleep(_POLL_S)


class _Supervisor:
    def __init__(self, worker: Worker, spec: LaunchSpec, stack: ExitStack) -> None:
        self._worker = worker
        self._spec = spec
        self._stack = stack
        self._node, self._local_rank = divmod(worker.rank, spec.devices)
        self._nodes = worker.size // spec.devices
        self._own_folder = stack.enter_context(temporary_folder(scratch_space()))
        self._environment = base_environment() | worker.network.backend_environment(worker.address)
        self._mpi = MpiRank(worker, self._environment, stack) if spec.distribution == MPI else None
        #: The parameter servers that this trainer starts.
        self._server_indices = range(self._node, spec.parameter_servers, self._nodes)
        if self._local_rank:
            self._server_indices = range(0)

    def run(self) -> bool:
        """Returns False if the script had to be ended."""
        self._join()
        self._folder = NodeFolder(self._claim_node_folder(), self._spec)
        self._receive_files()
        files = None
        if self._local_rank == 0:
            pids = [each["pid"] for each in self._node_members]
            files = NodeFiles(self._worker, self._spec, self._folder, pids)
            self._stack.enter_context(closing(files))
        self._meet("ready")
        servers = [self._start_server(index) for index in self._server_indices]
        script = self._start_rank()
        while not (script.exited.wait(_POLL_S) or self._worker.stop_asked()):
            pass
        script.end()
        if self._mpi and self._mpi.is_in_world and script.has_succeeded:
            text = (
                f"rank {self._worker.rank} has exited with status 0 without finalizing MPI, so a "
                "rank that waits for it will wait for ever. End it with sys.exit, and not with "
                "os._exit. In C, call MPI_Finalize."
            )
            self._worker.send(Note(text))
        self._meet(
            "ended", finished=not script.was_asked_to_end, stop_asked=self._worker.stop_asked()
        )
        # This comes before the end of the servers, which would count as a kill.
        cut_files = files.send_last_checkpoints() if files else []
        for server in servers:
            server.ask_to_end()
        for server in servers:
            server.end()
        self._send_result()
        lost_files = files.lost_files() if files else []
        answer = self._meet(
            "closed",
            cut_files=cut_files[:_MOST_NAMED_FILES],
            lost_files=lost_files[:_MOST_NAMED_FILES],
        )
        return bool(answer["finished"])

    def _meet(self, stage: str, **facts: Any) -> dict[str, Any]:
        return self._worker.meet({"stage": stage, **facts})

    def _join(self) -> None:
        """Tells the other ranks where this one is, and learns the same of them."""
        worker = self._worker
        if worker.shards:
            # The slot deletes its own folder after the first meeting.
            name = f"{SHARD_NAME}-{worker.rank}.arrow"
            os.link(os.path.join(worker.shards, name), os.path.join(self._own_folder, name))
        needs_port = self._spec.distribution == TENSORFLOW or (
            self._spec.distribution == PYTORCH and worker.rank == 0
        )
        answer = self._meet(
            "joined",
            host=os.uname().nodename,
            address=worker.address,
            pid=os.getpid(),
            gpus=visible_gpus(),
            threads=os.environ["OMP_NUM_THREADS"],
            port=self._reserve_port() if needs_port else None,
            server_ports=[self._reserve_port() for _ in self._server_indices],
            mpi_socket=self._mpi.socket_path if self._mpi else None,
        )
        self._members: list[dict[str, Any]] = answer["members"]
        first = self._node * self._spec.devices
        self._node_members = self._members[first : first + self._spec.devices]
        self._gpus: list[str] = answer["gpus"][self._node]
        self._fewest_rows: int | None = answer["fewest_rows"]

    def _claim_node_folder(self) -> str:
        """Rank 0 chooses before the other nodes of its host, so that its path never changes."""
        key = self._spec.folder_key
        path = None
        if self._worker.rank == 0:
            path = self._stack.enter_context(claimed_folder(key, _FOLDER_WAIT_S))
            if path != preferred_path(key):
                text = (
                    f"rank 0 runs in {path}, since {preferred_path(key)} is taken. Absolute paths "
                    "in its checkpoints no longer hold. Is another launch using this checkpointDir?"
                )
                self._worker.send(Note(text))
        self._meet("claiming")
        if self._node and self._local_rank == 0:
            path = self._stack.enter_context(claimed_folder(key, wait_s=0))
        paths: list[str] = self._meet("claimed", path=path)["paths"]
        return paths[self._node]

    def _reserve_port(self) -> int:
        holder = self._stack.enter_context(self._worker.network.reserve(self._worker.address))
        return int(holder.getsockname()[1])

    def _receive_files(self) -> None:
        while pieces := self._meet("receiving")["pieces"]:
            if self._local_rank == 0:
                write_pieces(self._folder.path, pieces)

    def _start_rank(self) -> ScriptProcess:
        rank = self._worker.rank
        gpus = self._gpus
        if self._mpi:
            variables = self._join_mpi(self._mpi)
        elif self._spec.distribution == TENSORFLOW:
            variables = self._tensorflow_environment("worker", rank)
            # TensorFlow takes all the memory of every GPU that it sees.
            gpus = list(share_of(gpus, self._local_rank, self._spec.devices))
        else:
            master = self._members[0]
            variables = torchrun_environment(
                self._spec, rank, self._worker.size, master["address"], master["port"]
            )
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        script = self._start(f"rank {rank}", rank, self._own_folder, variables)
        if self._mpi:
            self._mpi.relay(on_abort=script.abort)
        return script

    def _start_server(self, index: int) -> ScriptProcess:
        folder = os.path.join(self._own_folder, f"ps{index}")
        os.mkdir(folder)
        variables = self._tensorflow_environment("ps", index) | {"CUDA_VISIBLE_DEVICES": ""}
        return self._start(f"ps {index}", None, folder, variables)

    def _join_mpi(self, mpi: MpiRank) -> dict[str, str]:
        proxies = None
        if self._worker.rank == 0:
            proxies = mpi.start_mpiexec(self._nodes, self._spec.devices)
        proxies = self._meet("sharing", proxies=proxies)["proxies"]
        if self._local_rank == 0:
            sockets = [each["mpi_socket"] for each in self._node_members]
            mpi.start_proxy(proxies[self._node], sockets)
        return mpi.join()

    def _tensorflow_environment(self, kind: str, index: int) -> dict[str, str]:
        workers = [host_and_port(each["address"], each["port"]) for each in self._members]
        servers = []
        for server in range(self._spec.parameter_servers):
            turn, node = divmod(server, self._nodes)
            member = self._members[node * self._spec.devices]
            servers.append(host_and_port(member["address"], member["server_ports"][turn]))
        return tensorflow_environment(workers, servers, kind, index)

    def _start(
        self, name: str, rank: int | None, folder: str, variables: dict[str, str]
    ) -> ScriptProcess:
        context = Context(
            rank=rank,
            worldSize=self._worker.size,
            restarts=self._spec.restarts,
            checkpointDir=self._folder.checkpoint_dir,
            _folder=folder,
            _function_path=os.path.join(self._folder.path, FUNCTION_FILE),
            _fewest_rows=self._fewest_rows,
        )
        environment = self._environment | variables | context_environment(context)
        environment["PWD"] = self._folder.working_dir
        process = GuardedProcess(
            command=self._command(),
            environment=environment,
            folder=self._folder.working_dir,
            pass_fds=[self._mpi.scripts_end.fileno()] if self._mpi else [],
        )
        self._stack.callback(process.close)
        return ScriptProcess(
            worker=self._worker,
            name=name,
            process=process,
            folder=folder,
            is_python=self._spec.is_for_python,
            on_killed=self._folder.log_kill,
        )

    def _command(self) -> list[str]:
        words = self._spec.words
        if self._spec.is_for_python:
            # Otherwise a rank that raises waits in MPI_Finalize for those that wait for it.
            aborting = ["-m", "mpi4py"] if self._mpi and find_spec("mpi4py") else []
            return [sys.executable, *aborting, *words]
        program = words[0]
        if os.sep in program:
            program = os.path.join(self._folder.working_dir, program)
        if not shutil.which(program, path=self._environment["PATH"]):
            raise SparkdlError(
                f'there is no program "{words[0]}" that can be run. Install it on every executor, '
                "or send it with `files` and name it by its relative path, as in ./train."
            )
        return words

    def _send_result(self) -> None:
        path = result_path(self._own_folder)
        if os.path.exists(path):
            with open(path, "rb") as file:
                while data := file.read(PIECE_BYTES):
                    self._worker.send(ResultPiece(self._worker.rank, data))
