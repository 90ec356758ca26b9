"""Output that Jupyter updates in place, with no widgets to install."""

import sys
from typing import Any

from sparkdl.report.pages import escape


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


class LiveOutput:
    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, markup: str, text: str) -> None:
        content = {"text/html": markup, "text/plain": text}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(
                content, raw=True, display_id=True
            )
        else:
            self._handle.update(content, raw=True)


class NotebookBar:
    """Has as much of tqdm's interface as progress uses."""

    def __init__(self, total: int, initial: int) -> None:
        self.n = initial
        self._total = total
        self._output = LiveOutput()
        self.set_description_str("")

    def update(self, count: int) -> None:
        self.n += count
        self.set_description_str("")

    def set_description_str(self, figures: str) -> None:
        text = f"{self.n:,}/{self._total:,} {figures}"
        bar = (
            f'<progress style="width: 40%; vertical-align: middle" value="{self.n}" '
            f'max="{max(1, self._total)}"></progress>'
        )
        self._output.show(f"{bar} {escape(text)}", text)

    def close(self) -> None:
        """It stays, as the record of the run."""
