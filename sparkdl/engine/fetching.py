"""A large file of the driver's, as a trainer sees it."""

from sparkdl.engine.packing import FileReference
from sparkdl.gang.program import Worker
from sparkdl.storage.large_files import LargeFile, pieces, scratch_file, writing_scratch


class FetchedFile(LargeFile):
    """A slice fetches only its own bytes. The whole is copied here once it is mapped or opened."""

    def __init__(self, worker: Worker, reference: FileReference) -> None:
        with writing_scratch():
            super().__init__(scratch_file(), reference.key)
        self._worker = worker
        self._size = reference.size
        self._is_copied = False

    def __len__(self) -> int:
        return self._size

    def fileno(self) -> int:
        if not self._is_copied:
            with writing_scratch():
                self._file.writelines(pieces(self))
                self._file.flush()
            self._is_copied = True
        return super().fileno()

    def _read(self, offset: int, size: int) -> bytes:
        if self._is_copied:
            return super()._read(offset, size)
        return self._worker.fetch(self.key, offset, size)
