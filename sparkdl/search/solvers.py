"""A Caffe solver as the subject of a search."""

import hashlib
from typing import Any

from sparkdl.config import Config, given_settings
from sparkdl.data.labels import classes_beside
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.models.caffe.protection import add_starting_point, paths_read
from sparkdl.search.candidates import OWN_SETTINGS, Candidate, serialize_definitions
from sparkdl.search.folder import CAFFE_MODEL
from sparkdl.search.subject import SearchRequest, Subject, trial_config
from sparkdl.search.trials import SparkTrials
from sparkdl.storage.paths import display


class SolverSubject(Subject):
    version = 1
    trials: SparkTrials

    def __init__(self, request: SearchRequest, conf: Config) -> None:
        for name in OWN_SETTINGS:
            if getattr(conf, name):
                raise SettingError(f"a search has no use for {name}. Remove it.")
        self._folder = request.folder
        self.metric = "accuracy" if request.metric is None else request.metric
        self.goal = request.goal or "maximize"
        with_net = not request.build
        base = Candidate.of(conf, with_net)
        self.conf = trial_config(request.session, given_settings(conf))
        base.conf = self.conf
        self.trials = SparkTrials(
            session=request.session,
            base=base,
            folder=request.folder,
            space=request.space,
            build=request.build,
            settings=request.settings,
            metric=self.metric,
            prunes=request.prunes,
            limits=request.limits,
            cores=request.cores_of_a_task(self.conf),
        )
        self.trials.check_stages()
        read = paths_read(conf, with_nets=with_net)
        add_starting_point(read, conf)
        request.folder.check(read)
        definitions = serialize_definitions(conf, with_net)
        self.identity = {"solver or net": hashlib.sha256(definitions).hexdigest()}

    def write_best(self, trial: Any) -> None:
        folder = self._folder
        model = folder.model("train", trial.number)
        candidate = self.trials.candidate(trial, "train")
        solver, net = candidate.prototxts(f"{folder.best}/net.prototxt")
        files = {"solver.prototxt": solver, "net.prototxt": net}
        files[CAFFE_MODEL] = folder.storage.read(model)
        if folder.storage.exists(classes_beside(model)):
            files[classes_beside(CAFFE_MODEL)] = folder.storage.read(classes_beside(model))
        folder.write_best(files.items())

    def load_model(self, number: int) -> Any:
        raise SparkdlError(
            "only the search of an estimator has a bestModel. The best solver, its net and its "
            f"weights are in {display(self._folder.best)}."
        )

    def close(self) -> None:
        """Each trial frees its own data."""
