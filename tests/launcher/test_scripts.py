"""What can be launched, and what travels with it."""

import functools
import json
import os
import sys
from pathlib import Path

import pytest

from sparkdl.launcher import node, source_files
from sparkdl.launcher.script import Script
from sparkdl.storage.files import Storage
from tests.launcher.launching import launch, printed_by, write_script
from tests.support import refusal

AWKWARD = ["two words", "$(touch hacked)", "; ls *", "", ":", "'\"\\", "-n", "é\n", "--"]


def write_files(*paths):
    for path in paths:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(f"NAME = {str(path)!r}\n")


def sent(program, extra=(), left_out=None):
    extra = [Path(each).absolute() for each in extra]
    return sorted(map(str, Script.of(program, [], Storage()).files(extra, left_out)))


@pytest.mark.parametrize("distribution", ["pytorch", "mpi"])
def test_arguments_arrive_as_they_were_given(capsys, distribution):
    script = write_script("print(json.dumps([__name__, *sys.argv[1:]]))", "-my script.py")
    launch(script, [*AWKWARD, 3, 0.5, Path("a")], distribution=distribution, clusterSize=1)
    (line,) = printed_by("rank 0", capsys.readouterr().out)
    assert json.loads(line) == ["__main__", *AWKWARD, "3", "0.5", "a"]


@pytest.mark.parametrize("program", ["src/train.py", ["python", "src/train.py"], ["./run.sh"]])
def test_a_scripts_modules_and_named_files_are_copies_at_the_same_paths(capsys, tmp_path, program):
    write_files("src/select.py.txt", "src/models/net.py", "data/rows.csv")
    Path("run.sh").write_text("#!/bin/sh\nexec python src/train.py\n")
    Path("run.sh").chmod(0o755)
    script = """
        import models.net
        print(models.net.NAME, Path("data/rows.csv").read_text().strip(), models.net.__file__)
    """
    write_script(script, "src/train.py")
    launch(program, files=["data"], clusterSize=1)
    (line,) = printed_by("rank 0", capsys.readouterr().out)
    assert line.startswith("src/models/net.py NAME = 'data/rows.csv' /")
    assert f"{tmp_path}/" not in line


def test_a_restart_runs_the_code_that_was_launched(capsys, tmp_path):
    script = write_script("""
        if not context.restarts:
            Path(sys.argv[1]).write_text("print('edited')")
            os.kill(os.getpid(), signal.SIGKILL)
        print("launched")
    """)
    launch(script, [tmp_path / script], clusterSize=1)
    assert printed_by("rank 0", capsys.readouterr().out) == ["launched"]


def test_on_one_machine_a_script_runs_where_it_lies():
    Path("rows.csv").write_text("1")
    script = write_script('Path(f"out{context.rank}").write_text(open("rows.csv").read())')
    launch(script, is_local=True)
    assert [Path(f"out{rank}").read_text() for rank in range(2)] == ["1", "1"]


def test_a_function_gets_any_arguments_and_its_modules_and_returns_any_value(tmp_path):
    Path("project").mkdir()
    write_files("project/late.py")
    Path("project/mine.py").write_text(
        "import os, sys\n"
        "class Weights(list): ...\n"
        "def train(weights, size):\n"
        "    import late\n"
        "    rank = int(os.environ['RANK'])\n"
        "    return Weights([*weights, rank]), late.NAME, sys.argv[1:], bytes([rank]) * size\n"
    )
    sys.path.append(str(tmp_path / "project"))
    import mine

    sys.path.pop()
    results = launch(mine.train, [mine.Weights([{1}]), 9 << 20])
    assert results == [
        ([{1}, rank], "project/late.py", [], bytes([rank]) * (9 << 20)) for rank in range(2)
    ]
    assert isinstance(results[0][0], mine.Weights)


def test_a_functions_error_has_its_traceback():
    message = refusal(launch, lambda: {}["rate"], clusterSize=1)
    assert "<lambda> failed: rank 0" in message
    assert message.endswith("KeyError: 'rate'")


def test_code_and_settings_travel_but_data_secrets_and_environments_do_not():
    wanted = ["conf/a.yaml", "deep/er/module.py", "linked/shared.py", "train.py"]
    unwanted = [".env", ".git/hook.py", "model.pt", "venv/pyvenv.cfg", "venv/x.py", "out/a.json"]
    write_files(*(f"project/{each}" for each in wanted + unwanted if "linked" not in each))
    write_files("elsewhere/shared.py", *(f"project/labels/{at}.json" for at in range(1001)))
    os.chdir("project")
    Path("large.json").write_bytes(bytes(2 << 20))
    Path("linked").symlink_to("../elsewhere")
    Path("deep/circle").symlink_to("..")
    Path("dangling.py").symlink_to("nowhere")
    assert sent("train.py", left_out=Path("out")) == wanted


def test_what_lies_outside_the_working_directory_goes_to_the_top():
    write_files("a/train.py", "a/lib/x.py", "b/rows.csv", "c/rows.csv", "here/unrelated.py")
    os.chdir("here")
    script = Script.of("../a/train.py", [], Storage())
    assert script.words(is_sent=True) == ["./train.py"]
    assert sent("../a/train.py", [Path("../b").resolve()]) == ["b/rows.csv", "lib/x.py", "train.py"]
    clashing = [Path(f"../{each}/rows.csv").resolve() for each in "bc"]
    assert "would both be rows.csv" in refusal(sent, "../a/train.py", clashing)


def test_a_folder_that_is_too_large_is_announced(monkeypatch, capsys):
    monkeypatch.setattr(source_files, "_MOST_ENTRIES", 2)
    write_files("train.py", "a/near.py", "a/b/far.py")
    assert sent("train.py") == ["a/near.py", "train.py"]
    assert "only the nearest 2 of its source files" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("program", "options", "words"),
    [
        ("trian.py", {}, 'the script "trian.py" does not exist'),
        ("python train.py", {}, "A command is a list"),
        ("hdfs:///train.py", {}, "must be on the driver's disk"),
        (".", {}, "is a folder"),
        ("notes.txt", {}, "neither ends in .py nor is executable"),
        ([], {}, "a script's path, a command as a list, or a function"),
        ("train.py", {"args": "--epochs 3"}, "args must be a list"),
        ("train.py", {"args": ["--rate", None]}, "but one is None"),
        ("train.py", {"files": ["rows.csv"]}, 'the file "rows.csv" does not exist'),
        ("train.py", {"distribution": "tensorflo"}, 'Did you mean "tensorflow"?'),
        ("train.py", {"parameterServers": 1}, "is for the distribution TensorFlow"),
        ("train.py", {"clustersize": 1}, 'Did you mean "clusterSize"?'),
        ("train.py", {"minClusterSize": 1}, 'launch has no setting "minClusterSize"'),
        ("train.py", {"devices": 0}, "devices must be a whole number"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(program, options, words):
    write_files("train.py", "notes.txt")
    assert words in refusal(launch, program, **options)


def test_a_partial_function_is_shown_with_its_name_and_its_arguments():
    script = Script.of(functools.partial(round, ndigits=1), [0.25], Storage())
    assert (script.title, script.arguments) == ("round", ["0.25", "ndigits=1"])


def test_sparks_files_are_linked_but_not_the_executors_logs():
    Path("staged").mkdir()
    Path("node").mkdir()
    for name in ("data.csv", "stdout", "stderr"):
        Path("staged", name).touch()
    node._link_entries("staged", "node")
    assert os.listdir("node") == ["data.csv"]
