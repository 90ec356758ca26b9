"""The driver's copy of a script's `checkpointDir`, which has the files of all nodes."""

import os
import shutil
import uuid
from contextlib import ExitStack
from pathlib import Path

from sparkdl.engine.background import Background
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.gang.scratch import temporary_folder
from sparkdl.gang.script_events import CheckpointChanged, CheckpointPiece
from sparkdl.launcher.checkpoint_files import Listing
from sparkdl.logs import log
from sparkdl.storage.files import Storage, explained_errors
from sparkdl.storage.paths import absolute, drafted_name, local_path, temporary_sibling


class ScriptCheckpoints:
    """Use it in `with`. A folder on another file system is a copy of a local one."""

    def __init__(self, storage: Storage, place: str | None) -> None:
        """Without a `place`, the files last as long as the block."""
        self._storage = storage
        self.place = absolute(place) if place else None
        self._remote = self.place if self.place and local_path(self.place) is None else None
        if self.place:
            if storage.is_file(self.place):
                raise SettingError(f"checkpointDir is {place}, which is a file. Name a folder.")
            storage.check_writable(f"{self.place}/checkpoint")
        #: The draft of each file that is on its way, by its node and its path.
        self._drafts: dict[tuple[int, str], str] = {}
        #: The node that has written each file in this attempt.
        self._writers: dict[str, int] = {}
        self._has_warned = False
        self._draft_folder = ""
        self._uploads = Background("upload", depth=2)

    def __enter__(self) -> "ScriptCheckpoints":
        with ExitStack() as stack:
            if self.place and not self._remote:
                self._folder = self.place
            else:
                self._folder = stack.enter_context(temporary_folder())
            if self._remote and self._storage.names(self._remote):
                os.rmdir(self._folder)
                shutil.move(self._storage.local_copy(self._remote), self._folder)
                for path, copy in self.files().items():
                    changed_at = self._storage.changed_at(f"{self._remote}/{path}")
                    os.utime(copy, (changed_at, changed_at))
            self._storage.make_folder(self._folder)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self._uploads.close()

    def files(self) -> dict[str, str]:
        """The driver's file for each relative path, the oldest first."""
        drafts = os.path.basename(self._draft_folder)
        found = Listing.of(self._folder).files
        return {
            path: os.path.join(self._folder, path)
            for path in sorted(found, key=lambda path: found[path].changed_ns)
            if not any(part == drafts or drafted_name(part) for part in Path(path).parts)
        }

    def check(self) -> None:
        """Raises if an upload has failed."""
        self._uploads.check()

    def rewind(self) -> None:
        """Forgets what a failed attempt has sent only in part."""
        self._writers.clear()
        while self._drafts:
            os.unlink(self._drafts.popitem()[1])

    def add_piece(self, piece: CheckpointPiece) -> None:
        draft = self._drafts.setdefault((piece.node, piece.path), self._new_draft())
        mode = "ab" if piece.offset else "wb"
        with explained_errors("write", self._local(piece.path)), open(draft, mode) as file:
            file.write(piece.data)

    def commit(self, change: CheckpointChanged) -> None:
        drafts = {path: self._drafts.pop((change.node, path)) for path in change.written}
        with explained_errors("write", self._folder):
            for path, draft in drafts.items():
                os.utime(draft, ns=(change.written[path], change.written[path]))
                with open(draft, "rb") as file:
                    os.fsync(file.fileno())
            self._delete(self._folder, change.in_the_way)
            # A script often writes a file last to say that the others are complete.
            written = sorted(drafts, key=change.written.__getitem__)
            for path in written:
                self._warn_of_two_writers(path, change.node)
                os.makedirs(os.path.dirname(self._local(path)), exist_ok=True)
                os.replace(drafts[path], self._local(path))
            self._delete(self._folder, change.deleted)
        # Those that are left are of files that changed while they were sent.
        for key in [key for key in self._drafts if key[0] == change.node]:
            os.unlink(self._drafts.pop(key))
        if self._remote:
            # A link keeps this content, whatever a later commit does to the file.
            links = {path: self._new_draft() for path in written}
            for path, link in links.items():
                os.link(self._local(path), link)
            self._uploads.submit(lambda: self._upload(links, change))

    def _new_draft(self) -> str:
        """Drafts lie on the files' own disk, so that a rename puts one in place."""
        if not self._draft_folder:
            # In local mode a script sees this folder, and must not take it for a checkpoint.
            hidden = temporary_folder(self._folder, prefix=".sparkdl-")
            self._draft_folder = self._cleanup.enter_context(hidden)
        return os.path.join(self._draft_folder, uuid.uuid4().hex)

    def _upload(self, links: dict[str, str], change: CheckpointChanged) -> None:
        assert self._remote
        self._delete(self._remote, change.in_the_way)
        for path, link in links.items():
            target = f"{self._remote}/{path}"
            draft = temporary_sibling(target)
            self._storage.upload(link, draft)
            self._storage.replace(draft, target)
            os.unlink(link)
        self._delete(self._remote, change.deleted)

    def _delete(self, top: str, paths: list[str]) -> None:
        for path in paths:
            self._storage.delete(_below(top, path))
            _remove_empty_folders(self._storage, top, path)

    def _local(self, path: str) -> str:
        return _below(self._folder, path)

    def _warn_of_two_writers(self, path: str, node: int) -> None:
        if self._writers.setdefault(path, node) != node and not self._has_warned:
            self._has_warned = True
            log.warning(
                "ranks on several executors write %s in checkpointDir, and only the last is kept. "
                "Unless they write the same, put the rank in the file's name.",
                path,
            )


def _below(top: str, path: str) -> str:
    if os.path.isabs(path) or ".." in Path(path).parts:
        raise SparkdlError(f"an executor has sent {path}, which is outside checkpointDir.")
    return f"{top}/{path}"


def _remove_empty_folders(storage: Storage, top: str, deleted: str) -> None:
    """A script could take an empty folder for a checkpoint."""
    for folder in Path(deleted).parents[:-1]:
        if storage.names(f"{top}/{folder}"):
            return
        storage.delete(f"{top}/{folder}")
