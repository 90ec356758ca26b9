"""Launches on a gang of this machine's processes, with the files sent as they are to executors."""

import textwrap
from pathlib import Path

import psutil

from sparkdl.gang.local import LocalGang
from sparkdl.launcher.launching import Launch
from sparkdl.launcher.settings import LaunchSettings

SCRIPTS = Path(__file__).parent / "scripts"
_IMPORTS = """\
import json, os, signal, subprocess, sys, time
from pathlib import Path
import sparkdl
context = sparkdl.context()
folder = Path(context.checkpointDir)
def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)
"""


def launch(program, args=(), is_local=False, **settings):
    prepared = Launch(program, args, LaunchSettings(None, {"clusterSize": 2} | settings))
    return prepared.run_on(LocalGang(prepared.layout), is_local, shard_sizes=None)


def write_script(text, path="train.py"):
    """It has the usual imports, `context`, its checkpoints' `folder`, and `wait_for`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(_IMPORTS + textwrap.dedent(text))
    return path


def printed_by(name, text):
    mark = f"[{name}] "
    return [line.removeprefix(mark) for line in text.split("\n") if line.startswith(mark)]


def launched_processes(folder):
    """Those of any launch whose driver runs in this folder, which has set PROBE to its path."""
    found = []
    for process in psutil.process_iter(["environ"]):
        variables = process.info["environ"] or {}
        if variables.get("PROBE") == str(folder) and process.pid != psutil.Process().pid:
            found.append(process)
    return found
