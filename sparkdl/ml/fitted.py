"""What the stages that run a model share."""

import json
from typing import Any

from torch import nn

from sparkdl.config.settings import choice
from sparkdl.engine.bundle import TaskBundle
from sparkdl.errors import SparkdlError
from sparkdl.ml.params import Stage, param
from sparkdl.ml.persistence import Persistent
from sparkdl.report.history import History
from sparkdl.storage.stages import SavedStage

_HISTORY = "history.json"


class Applies(Stage):
    """The Params of a stage that runs a model over rows, and of the estimator that fits it."""

    onBadRecord = param(
        "onBadRecord",
        "What to do with a row that cannot be used: fail, skip it, or keep it with null outputs "
        "and the cause in errorCol. A fit takes keep as skip.",
        choice("fail", "skip", "keep"),
        "fail",
    )
    errorCol = param(
        "errorCol", 'With onBadRecord="keep": why the row is bad, or null.', default="error"
    )

    def __init_subclass__(cls) -> None:
        # Every other Stage has Config's onBadRecord, and may come first among the bases.
        cls.onBadRecord = Applies.onBadRecord
        super().__init_subclass__()

    def _config_settings(self) -> dict[str, Any]:
        settings = super()._config_settings()
        if settings.get("onBadRecord") == "keep":
            settings["onBadRecord"] = "skip"
        return settings


class Fitted(Applies, Persistent):
    """A model. Its subclass sets `_bundle` and saves it. The history is saved here."""

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        #: The training run.
        self.history = History()
        self._stored_bundle: TaskBundle | None = None
        #: The module that the user has been given, and the bundle that it was built from.
        self._built: tuple[TaskBundle, nn.Module] | None = None

    @property
    def _bundle(self) -> TaskBundle:
        return self._current_bundle()

    @_bundle.setter
    def _bundle(self, bundle: TaskBundle) -> None:
        self._stored_bundle = bundle

    @property
    def module(self) -> nn.Module:
        """The torch module, on the CPU and in evaluation mode.

        It is a copy: changing it changes neither `transform` nor what is saved.
        """
        bundle = self._bundle
        if self._built is None or self._built[0] is not bundle:
            _, module = bundle.build_copy()
            module.eval()
            self._built = (bundle, module)
        return self._built[1]

    def copy(self, extra: Any = None) -> Any:
        copied = super().copy(extra)
        copied._built = None
        return copied

    def _current_bundle(self) -> TaskBundle:
        if self._stored_bundle is None:
            raise SparkdlError(
                f"this {type(self).__name__} has no weights. Get one from fit, or from load."
            )
        return self._stored_bundle

    def _saved_records(self) -> dict[str, bytes]:
        return {_HISTORY: json.dumps(self.history.to_json()).encode()}

    def _load_records(self, saved: SavedStage) -> None:
        if _HISTORY in saved.files:
            self.history = History.from_json(json.loads(saved.read(_HISTORY)))
