from pathlib import Path

import pytest


@pytest.mark.usefixtures("_on_spark")
@pytest.mark.parametrize("program", ["train.py", "-- python train.py"])
def test_all_after_the_script_is_its_own_and_so_is_the_exit_status(run, spark, program):
    Path("train.py").write_text("import sys; print(sys.argv[1:]); sys.exit(3)")
    line = f"launch --distribution=PyTorch -verbose -clusterSize 2 {program} -help -devices 'a b'"
    shown = run(line, status=3)
    assert "] ['-help', '-devices', 'a b']\n" in shown.out
    assert "exited with status 3" in shown.err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-clusterSize 2", "there is nothing to launch"),
        ("-clustersize 2 train.py", 'Did you mean "-clusterSize"?'),
        ("-distribution horovod train.py", "pytorch, mpi, tensorflow"),
        ("-devices train.py", "there is nothing to launch"),
        ("\u2013devices 2 train.py", "typographic dash"),
    ],
)
def test_a_bad_line_is_refused_before_spark_starts(run, line, words):
    assert words in run(f"launch {line}", status=2).err


def test_the_help_has_the_flags(run):
    for line in ("launch", "launch -devices 2 --help"):
        assert "-parameterServers N" in run(line).out
