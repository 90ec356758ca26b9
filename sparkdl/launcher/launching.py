"""A launch, as the process that the user started sees it."""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from sparkdl.config.storage import storage_of_config
from sparkdl.engine.stopping import StopRequests
from sparkdl.errors import SettingError
from sparkdl.gang.gang import Gang, Layout
from sparkdl.gang.scratch import temporary_folder
from sparkdl.launcher import advice
from sparkdl.launcher.checkpoint_store import ScriptCheckpoints
from sparkdl.launcher.console import Console
from sparkdl.launcher.coordinator import LaunchCoordinator
from sparkdl.launcher.reports import Reports
from sparkdl.launcher.script import Launchable, Script, find_local
from sparkdl.launcher.settings import LaunchSettings
from sparkdl.launcher.spec import FUNCTION_FILE, WORKING_DIR, LaunchSpec
from sparkdl.logs import log
from sparkdl.report.history import History
from sparkdl.report.mlflow_run import logged_to_mlflow
from sparkdl.report.progress import format_duration
from sparkdl.report.tensorboard import Board
from sparkdl.storage.files import explained_errors
from sparkdl.storage.paths import absolute, base_name, contains, local_path

#: No message comes near this, since files and output travel in pieces.
_MESSAGE_LIMIT = 64 << 20


class Results(list[Any]):
    """What each rank's function has returned, in rank order. For a script, each is None."""

    #: What the ranks have given to `report`.
    history: History


class Launch:
    """Making one checks all that can be checked before any process starts."""

    def __init__(
        self, program: Launchable, args: Iterable[object], settings: LaunchSettings
    ) -> None:
        conf = settings.conf
        self._settings = settings
        self._storage = storage_of_config(conf)
        self.layout = Layout.of(conf, _MESSAGE_LIMIT)
        self.script = Script.of(program, args, self._storage)
        self._extra_files = [find_local(each, "file", self._storage) for each in settings.files]
        place = settings.checkpointDir
        if place and (contains(place, os.getcwd()) or contains(place, str(self.script.folder))):
            raise SettingError(
                f"checkpointDir is {place}, which holds the script or the working directory. "
                "Give the checkpoints a folder of their own."
            )
        if self.layout.trainers > 1 and not settings.names_distribution:
            advice.warn_of_another_distribution(self.script)
        self._checkpoints = ScriptCheckpoints(self._storage, place)
        self._board = Board(absolute(conf.logDir), self._storage) if conf.logDir else None

    def run_on(self, gang: Gang, is_local: bool, shard_sizes: Sequence[int] | None) -> Results:
        """With `is_local`, the slots are on this machine, and the script runs where it lies."""
        began = time.monotonic()
        title = self.script.title
        console = Console()
        reports = Reports(self._board, before_printing=console.finish_line)
        params = {"program": title, "args": self.script.arguments, **self._settings.values()}
        with ExitStack() as stack:
            reports.mlflow = stack.enter_context(logged_to_mlflow(title, params))
            stack.enter_context(closing(reports))
            stack.callback(console.finish_line)
            self._warn_of_other_folders(is_local, stack)
            coordinator = LaunchCoordinator(
                title=title,
                spec=self._spec(is_local),
                files=self._copy_files(stack.enter_context(temporary_folder()), is_local),
                shard_sizes=shard_sizes,
                checkpoints=stack.enter_context(self._checkpoints),
                console=console,
                reports=reports,
                stop=stack.enter_context(StopRequests(self._storage, None, f"Stopping {title}.")),
            )
            results = Results(coordinator.run(gang))
        log.info("%s has finished in %s.", title, format_duration(time.monotonic() - began))
        results.history = reports.history
        return results

    def _spec(self, is_local: bool) -> LaunchSpec:
        run_id = uuid.uuid4().hex
        key = os.fsencode(self._checkpoints.place or run_id)
        return LaunchSpec(
            distribution=self._settings.distribution,
            words=self.script.words(is_sent=not is_local),
            is_for_python=self.script.is_for_python,
            devices=self.layout.devices,
            parameter_servers=self._settings.parameterServers,
            local_dir=os.getcwd() if is_local else None,
            checkpoint_path=self._checkpoint_path(),
            folder_key=hashlib.sha256(key).hexdigest()[:12],
            run_id=run_id,
            max_restarts=self.layout.max_restarts,
        )

    def _checkpoint_path(self) -> str:
        """A script that knows nothing of sparkdl can then be given the folder in an argument."""
        place = self._checkpoints.place
        if place is None:
            return "checkpoints"
        if local_path(place) and Path(place).is_relative_to(Path.cwd()):
            return os.path.join(WORKING_DIR, os.path.relpath(place))
        return os.path.join(WORKING_DIR, base_name(place))

    def _warn_of_other_folders(self, is_local: bool, stack: ExitStack) -> None:
        """A script may be given a path that only looks like its checkpointDir."""
        place = self._checkpoints.place
        if place is None:
            return
        name = os.path.relpath(self._checkpoint_path(), WORKING_DIR)
        if not is_local and local_path(place):
            advice.warn_of_drivers_path(self.script, place, name)
        elif is_local and os.path.realpath(name) != os.path.realpath(place):
            stack.enter_context(advice.warning_of_namesake(self.script, place, name))

    def _copy_files(self, folder: str, is_local: bool) -> dict[str, str]:
        """A restart must get the same code, even if the user has edited it since."""
        copies = {}
        if self.script.function is not None:
            copies[FUNCTION_FILE] = os.path.join(folder, FUNCTION_FILE)
            Path(copies[FUNCTION_FILE]).write_bytes(self.script.function)
        if is_local:
            return copies
        place = self._checkpoints.place
        left_out = Path(place) if place and local_path(place) else None
        for path, source in self.script.files(self._extra_files, left_out).items():
            name = os.path.join(WORKING_DIR, path)
            if Path(name).is_relative_to(self._checkpoint_path()):
                raise SettingError(
                    f"{source} would lie in checkpointDir on the executors. Give checkpointDir "
                    "another name."
                )
            with explained_errors("read", str(source)):
                copies[name] = shutil.copy2(source, os.path.join(folder, str(len(copies))))
        return copies
