"""The step that launches scripts which know nothing of sparkdl."""

import re

from hadoop_check.packing import ROOT
from hadoop_check.servers import wait_for
from hadoop_check.site import S3, Site
from hadoop_check.submitting import require

_SCRIPTS = ROOT / "tests/launcher/scripts"
_COMMAND = [ROOT / "sparkdl_main.py", "launch", "-clusterSize", 2, "-timeout", 900]
_OPTIONS = ["--num-executors", 2, "--conf", "spark.yarn.maxAppAttempts=1"]


def launch_scripts(site: Site) -> None:
    """MPI in client mode. DDP in cluster mode, which resumes from S3 after a container's kill."""
    mpi = [*_COMMAND, "-distribution", "mpi", _SCRIPTS / "with_mpi4py.py"]
    with site.submit("client", [*_OPTIONS, *mpi]) as job:
        _require_learned(job.finish())
    folder = f"{site.new_folder(S3, 'launch')}/kept"
    files = ["--files", f"{_SCRIPTS / 'ddp.py'},{_SCRIPTS / 'line_data.py'}"]
    paused = site.servers.folder / "paused"
    ddp = [*_COMMAND, "-checkpointDir", folder, "ddp.py", "--output", "kept", "--pause", paused]
    with site.submit("cluster", [*_OPTIONS, *files, *ddp]) as job:
        job.wait_for_output("from step 0")
        wait_for(lambda: site.storage.exists(f"{folder}/last.pt"), "a checkpoint", 300)
        job.kill_container(job.container_logs()[-1].name)
        output = job.finish()
        require(re.search(r"rank 1\] from step [12]0", output), "the script has not resumed.")
        _require_learned(output)
        names = site.storage.names(folder)
        require(names == ["last.pt"], f"{folder} has {names}.")


def _require_learned(output: str) -> None:
    for rank in range(2):
        require(f"[rank {rank}] slope 3.00" in output, f"rank {rank} has not learned the slope.")
