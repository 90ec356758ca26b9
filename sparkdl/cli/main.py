"""The entry point of both `sparkdl` and `sparkdl_main.py`."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import sparkdl
from sparkdl.cli.options import COMMAND_FLAGS, read_options
from sparkdl.config import SETTINGS, Config, given_settings
from sparkdl.config.flags import describe_flags
from sparkdl.errors import ProgramFailed, SettingError, SparkdlError, Stopped, suggest

_TOOLS = ("captions", "convert", "export", "predict", "search")
_HELP = """\
Deep learning on Spark.

  sparkdl demo [-output DIR]      Train, test and extract on a sample, and keep the files.
  sparkdl captions -help          Prepare COCO's images and captions for an LRCN net.
  sparkdl convert -help           Convert images between folders, LMDB, parquet and SequenceFiles.
  sparkdl export -help            Write a trained net as ONNX, torch.export or safetensors.
  sparkdl federate -help          Train across sites that cannot share their data.
  sparkdl launch -help            Run any PyTorch, MPI or TensorFlow script on the executors.
  sparkdl predict -help           Give images' classes, boxes or masks.
  sparkdl search -help            Search solvers and architectures.
  sparkdl -conf SOLVER [-train] [-test | -features A,B] [FLAG ...]
  spark-submit [SPARK OPTION ...] sparkdl_main.py -conf SOLVER ...

Flags take one dash or two.

{flags}
  -help, -version"""


def main(args: Sequence[str]) -> int:
    """Returns the exit status: 1 for a failure, 2 for a bad command line, 130 for Ctrl-C.

    The failure of a launched program has that program's status.
    """
    try:
        _dispatch(list(args))
    except SparkdlError as error:
        print(f"Error: {error}", file=sys.stderr)
        if isinstance(error, ProgramFailed):
            return error.exitStatus
        return 2 if isinstance(error, SettingError) else 1
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        return stopped.status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # A reader such as `head` has closed the pipe. Python's flush at exit must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def run() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminate)
    sys.exit(main(sys.argv[1:]))


def _terminate(number: int, _: object) -> NoReturn:
    """Raises an exception, so that SIGTERM runs the same clean-ups as Ctrl-C."""
    stopped = Stopped("Terminated.")
    stopped.status = 128 + number
    raise stopped


def _dispatch(args: list[str]) -> None:
    asks_help = {"-h", "-help", "--help"}.intersection(args)
    if args[:1] == ["launch"]:
        # A -help after the script is the script's own.
        from sparkdl.cli import launch

        launch.run(args[1:])
    elif args[:1] == ["federate"]:
        from sparkdl.cli import federate

        federate.run(args[1:])
    elif args and args[0] in _TOOLS:
        tool = import_module(f"sparkdl.cli.{args[0]}")
        if asks_help or not args[1:]:
            print(tool.Flags.help())
        else:
            tool.run(args[1:])
    elif not args or args[0] == "help" or asks_help:
        print(_HELP.format(flags=describe_flags([*SETTINGS.values(), *COMMAND_FLAGS])))
    elif {"-version", "--version"}.intersection(args):
        print(f"sparkdl {sparkdl.__version__}")
    elif args[0] == "demo":
        from sparkdl.cli.demo import run_demo

        run_demo(args[1:])
    elif args[0].isalpha():
        flags = [f"-{setting.flag}" for setting in SETTINGS.values() if setting.flag]
        hint = suggest(args[0], ["demo", "federate", "launch", *_TOOLS, *flags]) or " See -help."
        raise SettingError(f'there is no command "{args[0]}".{hint}')
    else:
        _run_job(args)


def _run_job(args: list[str]) -> None:
    options = read_options(args, SETTINGS.values())
    # Every flag is checked before Spark's slow start.
    conf = Config(None, options.rest)
    if not (conf.isTraining or conf.isTest or conf.isFeature):
        raise SettingError("there is nothing to do. Add -train, -test or -features.")
    if not conf.protoFile:
        raise SettingError("no solver is given. Name its prototxt with -conf.")
    _read_files_early(conf)
    from sparkdl.cli.job import run_job
    from sparkdl.spark.startup import command_session

    with command_session(options.master, conf.clusterSize, options.verbose) as session:
        run_job(session, Config(session, [], **given_settings(conf)))


def _read_files_early(conf: Config) -> None:
    """Reports a mistake in a local solver or net before Spark's slow start."""
    from sparkdl.models.caffe.formats.solver_files import SolverFiles
    from sparkdl.storage.files import Storage

    storage = Storage()
    if "PYSPARK_GATEWAY_PORT" not in os.environ and storage.can_reach(str(conf.protoFile)):
        files = SolverFiles(str(conf.protoFile), storage)
        solver = files.solver().proto
        if storage.can_reach(solver.net or solver.train_net):
            files.train_net()
