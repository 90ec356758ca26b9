"""What the executors are told of a launch."""

from dataclasses import dataclass

PYTORCH = "PyTorch"
MPI = "Mpi"
TENSORFLOW = "TensorFlow"

#: The places in a node's folder to which the driver sends files.
WORKING_DIR = "work"
FUNCTION_FILE = "function.pickle"


@dataclass(frozen=True, kw_only=True)
class LaunchSpec:
    """A node is the ranks of one slot."""

    distribution: str
    #: A command or, with `is_for_python`, the arguments for the executor's own Python.
    words: list[str]
    is_for_python: bool
    #: The ranks of each node.
    devices: int
    parameter_servers: int
    #: Where the script runs, if that is a folder of the driver's. Otherwise it is WORKING_DIR.
    local_dir: str | None
    #: The place of `checkpointDir` in a node's folder.
    checkpoint_path: str
    #: It names the nodes' folders. Launches with the same checkpointDir have the same.
    folder_key: str
    run_id: str
    max_restarts: int
    restarts: int = 0
