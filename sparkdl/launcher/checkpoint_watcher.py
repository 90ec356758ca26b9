"""Decides which files of a node's `checkpointDir` are whole, and when the driver gets them."""

import os
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkdl.gang.failures import RetryableError
from sparkdl.launcher.checkpoint_files import Listing, OpenFiles, Version, is_whole_zip

#: A new subfolder is often one checkpoint of several files. It is sent after this long a quiet.
_QUIET_S = 1
#: A file that is written more slowly than this is taken for a log, for which nothing waits.
_SLOWEST_BYTES_PER_S = 1 << 20
#: An executor that shuts down deletes the node's folder. This long after the last deletion, it
#: is clear that the script has made them.
DELETION_QUIET_S = 2
#: New files hold back their subfolder, and deletions, for no longer than this.
_LONGEST_HOLD_S = 60
#: Word of a kill comes a moment after the kill, so it concerns this many looks.
_RECENT_LOOKS = 3

#: The files below a new subfolder stand under its path, and any other file under its own.
_Groups = dict[str, dict[str, Version]]


@dataclass(frozen=True)
class Changes:
    """What the driver's copy needs next."""

    #: Whole files, in groups that are of use only together.
    groups: list[dict[str, Version]]
    #: The files that the driver has, and that the script has deleted.
    gone: list[str]
    #: Those of them that the driver may delete, once it has all the groups.
    deletable: list[str]


@dataclass(frozen=True)
class _Look:
    opened: OpenFiles
    #: The files that have changed since the look before.
    changed: set[str]
    #: The files that the script has been at for too long for their size.
    logs: set[str]


class CheckpointWatcher:
    """A file is whole if no process has it open for writing, and nothing has cut it short."""

    def __init__(
        self,
        folder: str,
        trainer_pids: Sequence[int],
        kill_log: Path,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """The files that are there now count as sent.

        `kill_log` gets a line with a guard's id whenever that guard's processes are killed.
        """
        self._folder = os.path.realpath(folder)
        self._trainer_pids = trainer_pids
        self._kill_log = kill_log
        self._clock = clock
        self.listing = Listing.of(self._folder)
        self._sent = dict(self.listing.files)
        self._looks = deque([_Look(OpenFiles(), changed=set(), logs=set())], _RECENT_LOOKS)
        self._kill_count = 0
        #: When the script began on each file that it has not finished.
        self._unfinished_since: dict[str, float] = {}
        #: When each new subfolder was first seen, and when the script last worked on it.
        self._first_seen_at: dict[str, float] = {}
        self._busy_at: dict[str, float] = {}
        #: When each file that the driver has was first missed.
        self._gone_at: dict[str, float] = {}
        #: For each file that was cut short, the files that are useless now, itself among them.
        self._spoiled: dict[str, dict[str, Version]] = {}

    def look(self, is_last: bool = False) -> Changes:
        """At the last look, all ranks have ended."""
        earlier = self.listing.files
        self.listing = Listing.of(self._folder)
        files = self.listing.files
        unsent = {path: each for path, each in files.items() if self._sent.get(path) != each}
        changed = {path for path in unsent if earlier.get(path) != files[path]}
        opened = OpenFiles.below(self._trainer_pids, self._folder) if unsent else OpenFiles()
        being_written = set(opened.written)
        if not is_last:
            # A file that has only just been closed waits for one more look, and for word of a kill.
            being_written |= self._looks[-1].opened.written.keys()
        unfinished = unsent.keys() & (changed | being_written | opened.logs)
        logs = self._find_logs(unfinished)
        self._looks.append(_Look(opened, changed, logs))
        groups = self._grouped(unsent)
        self._note_cut_files(groups, being_written)
        held = being_written | self._left_out()
        if not is_last:
            held |= unfinished - logs
            held |= self._in_busy_folders(groups, new_files=files.keys() - earlier.keys())
        ready = [
            {path: each for path, each in group.items() if path not in held}
            for group in groups.values()
        ]
        gone = [path for path in self._sent if path not in files]
        # What a script deletes is most often replaced by what it has just written.
        is_replacement_late = not (held - logs).isdisjoint(unsent)
        deletable = self._deletable(gone, is_replacement_late)
        return Changes(list(filter(None, ready)), gone, deletable)

    def note_sent(self, written: dict[str, Version], deleted: Collection[str]) -> None:
        self._sent |= written
        for path in written:
            self._unfinished_since.pop(path, None)
        for path in deleted:
            del self._sent[path]

    def unsent_files(self) -> list[str]:
        files = self.listing.files
        return sorted(path for path in files if self._sent.get(path) != files[path])

    def _find_logs(self, unfinished: set[str]) -> set[str]:
        """A file that is replaced at every step is among them too, and so is copied at times."""
        now = self._clock()
        since = {path: self._unfinished_since.get(path, now) for path in unfinished}
        self._unfinished_since = since
        return {
            path
            for path in unfinished
            if now - since[path] > _QUIET_S + self.listing.files[path].size / _SLOWEST_BYTES_PER_S
        }

    def _grouped(self, unsent: dict[str, Version]) -> _Groups:
        groups: _Groups = {}
        old_folders = {each for path in self._sent for each in _folders_of(path)}
        for path, version in unsent.items():
            new_folders = (each for each in _folders_of(path) if each not in old_folders)
            groups.setdefault(next(new_folders, path), {})[path] = version
        return groups

    def _in_busy_folders(self, groups: _Groups, new_files: set[str]) -> set[str]:
        """The files of the new subfolders that the script may not have finished."""
        now = self._clock()
        look = self._looks[-1]
        growing = look.opened.written.keys() - look.logs - new_files
        folders = {name: group for name, group in groups.items() if name not in group}
        self._first_seen_at = {name: self._first_seen_at.get(name, now) for name in folders}
        self._busy_at = {name: self._busy_at.get(name, now) for name in folders}
        for name, group in folders.items():
            is_young = now - self._first_seen_at[name] < _LONGEST_HOLD_S
            if growing.intersection(group) or (is_young and new_files.intersection(group)):
                self._busy_at[name] = now
        busy = [name for name in folders if now - self._busy_at[name] < _QUIET_S]
        return {path for name in busy for path in folders[name]}

    def _note_cut_files(self, groups: _Groups, being_written: set[str]) -> None:
        """A kill closes a process's files, which then look like those that it has finished."""
        suspects = self._suspects_of_new_kills()
        lately_open = {path for look in self._looks for path in look.opened.written}
        lately_closed = (lately_open | self._looks[-1].changed) - being_written
        logs = {path for look in self._looks for path in look.logs}
        for group in groups.values():
            for path in group.keys() & (suspects | lately_closed):
                is_whole = is_whole_zip(os.path.join(self._folder, path), group[path])
                if is_whole is False or (is_whole is None and path in suspects):
                    is_log = is_whole is None and path in logs
                    self._spoiled[path] = {path: group[path]} if is_log else dict(group)

    def _suspects_of_new_kills(self) -> set[str]:
        """The files that the killed processes had open, and those that were begun just then."""
        try:
            guard_pids = [int(line) for line in self._kill_log.read_text().split()]
        except FileNotFoundError:
            raise RetryableError(
                "its folder has been deleted, as it is when an executor shuts down."
            ) from None
        killed = set(guard_pids[self._kill_count :])
        self._kill_count = len(guard_pids)
        if not killed:
            return set()
        files = self.listing.files
        suspects = set()
        for look in self._looks:
            suspects |= {path for path, guards in look.opened.written.items() if guards & killed}
            suspects |= {path for path in look.changed & files.keys() if not files[path].size}
        return suspects

    def _left_out(self) -> set[str]:
        """A file that has changed since was not cut short after all, or has been written anew."""
        files = self.listing.files
        self._spoiled = {
            path: group for path, group in self._spoiled.items() if files.get(path) == group[path]
        }
        return {
            path
            for group in self._spoiled.values()
            for path, version in group.items()
            if files.get(path) == version
        }

    def _deletable(self, gone: list[str], is_replacement_late: bool) -> list[str]:
        now = self._clock()
        self._gone_at = {path: self._gone_at.get(path, now) for path in gone}
        is_quiet = all(now - at >= DELETION_QUIET_S for at in self._gone_at.values())
        if is_quiet and not is_replacement_late:
            return gone
        return [path for path in gone if now - self._gone_at[path] > _LONGEST_HOLD_S]


def _folders_of(path: str) -> list[str]:
    """The folders that a relative path leads through, from the top."""
    parts = path.split(os.sep)
    return [os.sep.join(parts[:count]) for count in range(1, len(parts))]
