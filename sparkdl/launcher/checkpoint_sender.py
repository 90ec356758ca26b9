"""Sends the driver the whole files of a node's `checkpointDir`, as they appear."""

import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from sparkdl.gang.protocol import Emit
from sparkdl.gang.script_events import CheckpointChanged, CheckpointPiece
from sparkdl.launcher.checkpoint_files import Version
from sparkdl.launcher.checkpoint_watcher import DELETION_QUIET_S, Changes, CheckpointWatcher
from sparkdl.launcher.delivery import PIECE_BYTES
from sparkdl.report.events import Note

#: The least time between two looks at the folder.
_LEAST_PAUSE_S = 0.1
#: Looking takes at most this share of one core.
_MOST_CPU_SHARE = 0.05

#: The files that have been sent, and those that the driver has been told to delete.
_Sent = tuple[dict[str, Version], list[str]]


class CheckpointSender:
    def __init__(self, watcher: CheckpointWatcher, folder: str, node: int, emit: Emit) -> None:
        self._watcher = watcher
        self._folder = folder
        self._node = node
        self._emit = emit
        self._known_links: set[str] = set()

    def run(self, closing: threading.Event) -> None:
        """Another thread sends, since only frequent looks show which files a kill has cut."""
        sending: Future[_Sent] | None = None
        pause_s = _LEAST_PAUSE_S
        with ThreadPoolExecutor(1, "sparkdl-checkpoint") as thread:
            while not (closing.is_set() and sending is None):
                time.sleep(pause_s)
                if sending and sending.done():
                    self._watcher.note_sent(*sending.result())
                    sending = None
                began = time.thread_time()
                changes = self._watcher.look()
                pause_s = max(_LEAST_PAUSE_S, (time.thread_time() - began) / _MOST_CPU_SHARE)
                self._announce_links()
                if sending is None and not closing.is_set():
                    sending = thread.submit(self.send, changes)

    def finish(self) -> None:
        """Call it once `run` has returned, and all ranks have ended."""
        changes = self._watcher.look(is_last=True)
        if changes.gone:
            time.sleep(DELETION_QUIET_S)
            changes = self._watcher.look(is_last=True)
        self._announce_links()
        self._watcher.note_sent(*self.send(changes))

    def send(self, changes: Changes) -> _Sent:
        """The driver puts all these files in place together, and then deletes what has gone."""
        written: dict[str, Version] = {}
        for group in changes.groups:
            written |= self._send_group(group)
        in_the_way = [path for path in changes.gone if _is_in_the_way(path, written)]
        deleted = []
        if len(written) == sum(map(len, changes.groups)):
            deleted = [path for path in changes.deletable if path not in in_the_way]
        if written or deleted:
            times = {path: version.changed_ns for path, version in written.items()}
            self._emit(CheckpointChanged(self._node, times, deleted, in_the_way))
        return written, deleted + in_the_way

    def _send_group(self, group: dict[str, Version]) -> dict[str, Version]:
        """Returns the files that count. If the script is deleting them, none does."""
        try:
            return {path: each for path, each in group.items() if self._send_file(path, each)}
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return {}

    def _send_file(self, path: str, version: Version) -> bool:
        """Returns False if the file has changed since it was looked at."""
        with open(os.path.join(self._folder, path), "rb") as file:
            for offset in range(0, max(1, version.size), PIECE_BYTES):
                data = file.read(PIECE_BYTES)
                if Version.of(os.fstat(file.fileno())) != version:
                    return False
                self._emit(CheckpointPiece(self._node, path, offset, data))
        return True

    def _announce_links(self) -> None:
        for path in set(self._watcher.listing.links_to_folders) - self._known_links:
            self._known_links.add(path)
            text = (
                f"{path} in checkpointDir is a link to a folder, which is not kept and is missing "
                "after a restart. Write that folder's name in a file instead."
            )
            self._emit(Note(text))


def _is_in_the_way(gone: str, written: dict[str, Version]) -> bool:
    """Whether a file has given its name to a folder, or its folder's name to a file."""
    return any(path.startswith(gone + os.sep) or gone.startswith(path + os.sep) for path in written)
