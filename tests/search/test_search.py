import csv
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import optuna
import psutil
import pytest

from sparkdl import Config, Search, SearchTrialSpec, Solver, TrainTrialSpec
from sparkdl.search.candidates import Candidate
from sparkdl.search.space import Space
from sparkdl.search.specs import parse_spec
from tests.support import BODY, data_layer, refusal, write_project

SPEC = """algorithm = "grid"
[space]
solver.base_lr = { choice = [1e-6, 0.02, 1e30] }
[search]
max_trial_count = 3
max_parallel_trial_count = 2
settings = { "solver.max_iter" = 20 }
[train]
settings = { "solver.max_iter" = 40, clusterSize = 2 }
"""


def rows():
    with Path("out/trials.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_killed_search_resumes_and_ends_with_a_model_that_is_ready(spark):
    write_project()
    Path("search.toml").write_bytes(SPEC.replace("\n", "\r\n").encode("utf-8-sig"))
    flags = ["search", "-conf", "solver.prototxt", "-spec", "search.toml", "-output", "out"]
    with subprocess.Popen([sys.executable, "-m", "sparkdl", *flags]) as command:
        while not (Path("out/trials.csv").exists() and any(row["seconds"] for row in rows())):
            assert command.poll() is None
            time.sleep(0.05)
        for process in (*psutil.Process(command.pid).children(recursive=True)[::-1], command):
            with suppress(psutil.Error):
                process.kill()
    finished = [row for row in rows() if row["seconds"]]
    spec = parse_spec(Path("search.toml").read_bytes(), "search.toml")
    search = Search(spark, Config(spark, protoFile="solver.prototxt"), "out", **spec).run()
    assert all(row in rows() for row in finished)
    found = {(row["stage"], row["solver.base_lr"]): row["state"] for row in rows()}
    assert (len(rows()), found["search", "1e+30"], found["train", "0.02"]) == (
        4,
        "failed",
        "complete",
    )
    assert (search.best["solver.base_lr"], search.best["accuracy"]) == (0.02, 1)
    assert search.trials().columns[:5] == ["trial", "stage", "state", "solver.base_lr", "accuracy"]
    assert search.trials().where("accuracy = 1 and stage = 'train'").count() == 1
    assert Path("out/trials.png").read_bytes().startswith(b"\x89PNG")
    best = Config(
        protoFile="out/best/solver.prototxt", snapshotModelFile="out/best/model.caffemodel"
    )
    assert (best.solverParameter.max_iter, Solver(best).net.load_report.fresh) == (40, [])


def test_a_function_builds_the_net_and_limits_rule_candidates_out(spark):
    def build(trial):
        kernel = [3, 9, 1, 3][trial.number] if trial.number < 4 else 3
        trial.suggest_int("depth", 1, 9)
        body = BODY.replace("kernel_size: 3 weight", f"kernel_size: {kernel} weight")
        return data_layer() + (
            body.replace("num_output: 4", "num_output: 400") if kernel == 1 else body
        )

    write_project(test_iter=1)
    options = {
        "build": build,
        "max_parameters": 1000,
        "max_latency_ms": 1000,
        "pruner": "median",
        "metric": "loss",
        "goal": "minimize",
    }
    search = Search(
        spark,
        Config(spark, protoFile="solver.prototxt"),
        "viewfs://test/d/search",
        search=SearchTrialSpec(3, 2),
        **options,
    )
    found = search.run().trials().collect()
    assert [row.state for row in found] == [
        "complete",
        "failed",
        "rejected",
        "complete",
        "complete",
    ]
    assert "its kernel covers 9 x 9" in found[1].message
    assert "above max_parameters" in found[2].message


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"space": {"solver.base_rl": {"log": [1, 2]}}}, 'Did you mean "base_lr"?'),
        ({"space": {"cnov.convolution_param.num_output": {"int": [1, 2]}}}, 'Did you mean "conv"?'),
        ({"space": {"conv.pooling_param.stride": {"int": [1, 2]}}}, "does not read pooling_param"),
        ({"space": {"pool.pooling_param.pool": {"choice": ["AVG"]}}}, 'Did you mean "AVE"?'),
        ({"space": {"solver.base_lr": {"log": [0, 1]}}}, "above 0"),
        ({"space": {"solver.base_lr": {"logs": [1, 2]}}}, 'Did you mean "log"?'),
        ({"algorithm": "grid"}, "a grid needs a list"),
        ({"metric": "acuracy"}, 'Did you mean "accuracy"?'),
        ({"train": TrainTrialSpec(settings={"clustersize": 2})}, 'Did you mean "clusterSize"?'),
        ({"train": TrainTrialSpec(settings={"solver.base_lr": 2})}, "both in the space"),
        ({"train": TrainTrialSpec(settings={"solver": {"base_lr": 2}})}, "both in the space"),
        ({"space": {"solver": {"base_lr": [1, 2]}}}, '"solver.base_lr" must say what to draw'),
        ({"space": {"solver.base_lr": {"uniform": [0, float("inf")]}}}, "a list of numbers"),
        ({"space": {"solver.max_iter": {"uniform": [1, 9], "step": 0.5}}}, "cannot be 1.5"),
        ({"space": {"ip.num_output": {"int": [1, 2]}}}, '"ip.inner_product_param.num_output"?'),
        ({"train": TrainTrialSpec(settings={"solver.type": "Adm"})}, "solver.prototxt: the solver"),
        ({"metric": 5}, "metric must be text"),
        ({"max_parameters": 0}, "max_parameters must be a whole number"),
        ({"train": TrainTrialSpec(settings={"max_iter": 2})}, 'Did you mean "solver.max_iter"?'),
        (
            {"build": print, "train": TrainTrialSpec(settings={"solver.lr_policy": "step"})},
            'train trials: solver.prototxt: lr_policy "step" needs a stepsize',
        ),
    ],
)
def test_a_wrong_key_is_named_before_anything_runs(spark, options, expected):
    write_project()
    options = {"space": {"solver.base_lr": {"log": [1, 2]}}, "search": SearchTrialSpec(2)} | options
    assert expected in refusal(
        Search, spark, Config(spark, protoFile="solver.prototxt"), "out", **options
    )
    assert not Path("out/study.journal").exists()


def test_a_search_does_not_replace_the_net_that_it_starts_from(spark):
    write_project()
    Path("out/best").mkdir(parents=True)
    Path("out/study.journal").touch()
    for name in ("solver.prototxt", "net.prototxt"):
        shutil.copy(name, "out/best")
    conf = Config(spark, protoFile="out/best/solver.prototxt")
    options = {"space": {"solver.base_lr": {"log": [0.01, 0.1]}}, "search": SearchTrialSpec(2)}
    assert "would replace out/best/solver.prototxt" in refusal(
        Search, spark, conf, "out", **options
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SPEC.replace("max_trial_count", "max_trials"), 'Did you mean "max_trial_count"?'),
        (SPEC + 'metric = "loss"', "It belongs before the first table"),
        (SPEC.replace("= 3", "= 0"), "max_trial_count must be a whole number"),
        (SPEC.replace('"grid"', "\u201cgrid\u201d"), "typographic quotes"),
    ],
)
def test_mistakes_in_a_spec(text, expected):
    assert expected in refusal(parse_spec, text.encode(), "search.toml")


def test_keys_reach_repeated_fields_and_separate_nets():
    write_project(net=None, train_net='"net.prototxt"', test_net='"test.prototxt"', test_iter=1)
    Path("test.prototxt").write_text(Path("net.prototxt").read_text())
    candidate = Candidate.of(Config(protoFile="solver.prototxt"))
    candidate.update(
        {
            "conv.convolution_param.kernel_size": 2.0,
            "conv.param.1.lr_mult": 0.5,
            "solver.stepvalue": [1, 2],
        }
    )
    edited = [each for each in candidate.net.layer if each.name == "conv"]
    assert [(each.convolution_param.kernel_size, each.param[1].lr_mult) for each in edited] == [
        ([2], 0.5)
    ] * 2
    assert Solver(candidate.as_config()).net.params["conv"][0].shape == (4, 3, 2, 2)


def test_draws_suit_their_fields():
    write_project()
    candidate = Candidate.of(Config(protoFile="solver.prototxt"))
    steps = {"uniform": [0, 0.35], "step": 0.1}
    space = Space({"nbatches": {"log": [1, 16]}, "solver.momentum": steps})
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    draws = [space.draw(study.ask(), candidate) for _ in range(20)]
    assert {type(each["nbatches"]) for each in draws} == {int}
    assert {round(each["solver.momentum"], 9) for each in draws} == {0, 0.1, 0.2, 0.3}


def test_a_grid_has_each_point_once_whatever_the_order_of_its_keys():
    axes = {"b": {"choice": [1, 2, 2]}, "a": {"uniform": [0.1, 0.3], "step": 0.1}}
    grid = Space(axes).grid(0)
    assert grid == Space(dict(reversed(axes.items()))).grid(0)
    assert sorted((each["a"], each["b"]) for each in grid) == [
        (a, b) for a in (0.1, 0.2, 0.3) for b in (1, 2)
    ]


def test_a_source_that_a_setting_names_is_found_from_anywhere():
    write_project()
    shutil.copytree("db", "larger")
    candidate = Candidate.of(Config(protoFile="solver.prototxt"))
    candidate.update({"data.data_param.source": "larger", "clusterSize": 2})
    solver, net = candidate.prototxts("net")
    assert f'source: "{Path("larger").absolute()}"'.encode() in net
    assert b"# Trained with clusterSize: 2" in solver


def test_the_space_may_give_what_the_solver_lacks_and_a_moved_project_resumes(spark, monkeypatch):
    def search():
        space, conf = {"solver.base_lr": {"log": [1, 2]}}, Config(protoFile="solver.prototxt")
        return Search(spark, conf, "out", space=space, search=SearchTrialSpec(2))

    top = Path.cwd()
    (top / "old").mkdir()
    monkeypatch.chdir(top / "old")
    write_project(base_lr=None)
    search()._study.save()
    monkeypatch.chdir((top / "old").rename(top / "new"))
    search()
    write_project(base_lr=None, max_iter=9)
    assert "another solver or net" in refusal(search)
    write_project(max_iter=None)
    assert "search trials: there is no max_iter" in refusal(search)


@pytest.mark.parametrize("spec", [SearchTrialSpec, TrainTrialSpec])
def test_a_spec_has_dotted_keys_and_keeps_a_params_dict(spec):
    given = {"solver": {"max_iter": 5}, "classWeight": {"a.b": 2}}
    assert spec(1, settings=given).settings == {"solver.max_iter": 5, "classWeight": {"a.b": 2}}
