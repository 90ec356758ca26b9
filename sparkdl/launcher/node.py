"""The folder that the ranks of one slot have in common."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sparkdl.gang.program import Worker
from sparkdl.launcher.checkpoint_files import Listing
from sparkdl.launcher.checkpoint_sender import CheckpointSender
from sparkdl.launcher.checkpoint_watcher import CheckpointWatcher
from sparkdl.launcher.spec import WORKING_DIR, LaunchSpec

#: They lie beside the files that Spark has sent. A script must not write to them through a link.
_EXECUTOR_LOGS = ("stdout", "stderr")


class NodeFolder:
    def __init__(self, path: str, spec: LaunchSpec) -> None:
        self.path = path
        self.checkpoint_dir = os.path.join(path, spec.checkpoint_path)
        self.working_dir = spec.local_dir or os.path.join(path, WORKING_DIR)
        self.kill_log = Path(path, "kills")

    def log_kill(self, guard_pid: int) -> None:
        with self.kill_log.open("a") as file:
            file.write(f"{guard_pid}\n")


class NodeFiles:
    """Prepares a node's folder for the script, and follows what the script writes there.

    The node's first rank makes one, once the driver's files are in the folder.
    """

    def __init__(
        self, worker: Worker, spec: LaunchSpec, folder: NodeFolder, trainer_pids: Sequence[int]
    ) -> None:
        self._folder = folder
        self._own_dir = os.path.join(folder.path, WORKING_DIR)
        os.makedirs(self._own_dir, exist_ok=True)
        os.makedirs(folder.checkpoint_dir, exist_ok=True)
        folder.kill_log.touch()
        if worker.staged and not spec.local_dir:
            _link_entries(worker.staged, self._own_dir)
        self._given_files = Listing.of(self._own_dir).files
        self._watcher = CheckpointWatcher(folder.checkpoint_dir, trainer_pids, folder.kill_log)
        self._sender = CheckpointSender(
            watcher=self._watcher,
            folder=folder.checkpoint_dir,
            node=worker.rank // spec.devices,
            emit=worker.send,
        )
        self._closing = threading.Event()
        self._thread = worker.start_thread(lambda: self._sender.run(self._closing))

    def close(self) -> None:
        """Stops watching. Call it before the folder is deleted."""
        self._closing.set()
        self._thread.join()

    def send_last_checkpoints(self) -> list[str]:
        """Call it once all ranks have ended. Returns the files that are left out as not whole."""
        self.close()
        self._sender.finish()
        return self._watcher.unsent_files()

    def lost_files(self) -> list[str]:
        """What the script has written in its working directory, which is about to be deleted."""
        kept = Path(self._folder.checkpoint_dir)
        written = Listing.of(self._own_dir).files.items() - self._given_files.items()
        return sorted(
            path
            for path, _ in written
            if kept not in Path(self._own_dir, path).parents and not path.endswith(".pyc")
        )


def _link_entries(source: str, target: str) -> None:
    """A script then finds what Spark's --files and --archives have sent, as a Spark task does."""
    with suppress(FileNotFoundError):
        for name in os.listdir(source):
            if name not in _EXECUTOR_LOGS and not os.path.lexists(os.path.join(target, name)):
                os.symlink(os.path.abspath(os.path.join(source, name)), os.path.join(target, name))
