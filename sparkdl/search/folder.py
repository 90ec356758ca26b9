"""The files in a search's output."""

from collections.abc import Iterable, Sequence

from sparkdl.errors import SparkdlError
from sparkdl.storage.drafts import drafting
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import absolute, base_name, display, drafted_name
from sparkdl.storage.protection import ReadPaths, refuse_to_replace
from sparkdl.storage.spreadsheets import to_csv

CAFFE_MODEL = "model.caffemodel"


class SearchFolder:
    def __init__(self, storage: Storage, path: str) -> None:
        self.storage = storage
        self._path = absolute(path)
        self.study = f"{self._path}/study.journal"
        self.best = f"{self._path}/best"
        self.table = f"{self._path}/trials.csv"
        self._plot = f"{self._path}/trials.png"
        self._trials = f"{self._path}/trials"

    def trial(self, stage: str, number: int) -> str:
        return f"{self._trials}/{stage}-{number}"

    def model(self, stage: str, number: int) -> str:
        return f"{self.trial(stage, number)}/{CAFFE_MODEL}"

    def stage(self, number: int) -> str:
        """Returns the folder of the fitted model of an estimator's train trial."""
        return f"{self.trial('train', number)}/model"

    def checkpoints(self, number: int) -> str:
        return f"{self.trial('train', number)}/checkpoints"

    def check(self, read: ReadPaths) -> None:
        """Fails if the folder cannot be written, or if a file of the user's would be replaced."""
        if not self.storage.exists(self.study):
            for path in (self.best, self._trials, self.table, self._plot):
                if self.storage.exists(path):
                    raise SparkdlError(
                        f"{display(self._path)} is not a search's, and has its own "
                        f"{base_name(path)}. Give another output."
                    )
        for path in (self.best, self._trials, self.table, self.study):
            refuse_to_replace(self.storage, path, read, "the output")
        self.storage.check_writable(self.study)

    def clear_leftovers(self) -> None:
        """Deletes the drafts and the search trials' folders that a killed search has left."""
        for name in filter(drafted_name, self.storage.names(self._path)):
            self.storage.delete(f"{self._path}/{name}")
        for name in self.storage.names(self._trials):
            if name.startswith("search-"):
                self.storage.delete(f"{self._trials}/{name}")

    def forget_search(self) -> None:
        """Deletes the record of a search that has no results, so that another may begin here."""
        for path in (self.table, self.study):
            self.storage.delete(path)

    def write_table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        self.storage.publish(self.table, to_csv(header, rows))

    def write_plot(self, png: bytes) -> None:
        self.storage.publish(self._plot, png)

    def write_best(self, files: Iterable[tuple[str, bytes]]) -> None:
        """Replaces best/ with these files, each of which is a name and its content."""
        with drafting(self.storage, self.best) as draft:
            for name, data in files:
                self.storage.publish(f"{draft}/{name}", data)
