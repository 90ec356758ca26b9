"""The variables through which each kind of script finds its peers."""

import json
import os
import site
import sys
import sysconfig
from collections.abc import Sequence

from sparkdl.launcher.spec import LaunchSpec


def base_environment() -> dict[str, str]:
    """This process's variables, made fit for a command that runs in another folder."""
    # A command may run another Python, which must not load this one's libraries.
    standard = sysconfig.get_path("stdlib")
    own = {standard, os.path.join(standard, "lib-dynload"), *site.getsitepackages()}
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    python_path = [each for each in map(os.path.abspath, entries) if each not in own]
    programs = os.environ.get("PATH", os.defpath)
    return {
        **os.environ,
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), programs]),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(python_path)),
        "PYTHONUNBUFFERED": "1",
    }


def torchrun_environment(
    spec: LaunchSpec, rank: int, size: int, address: str, port: int
) -> dict[str, str]:
    """`address` and `port` are where rank 0 is to listen."""
    node, local_rank = divmod(rank, spec.devices)
    values = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": spec.devices,
        "NODE_RANK": node,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": size // spec.devices,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": size,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        # By this, Lightning knows that it must not start processes of its own.
        "TORCHELASTIC_RUN_ID": spec.run_id,
        "TORCHELASTIC_RESTART_COUNT": spec.restarts,
        "TORCHELASTIC_MAX_RESTARTS": spec.max_restarts,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    return {name: str(value) for name, value in values.items()}


def tensorflow_environment(
    workers: Sequence[str], servers: Sequence[str], kind: str, index: int
) -> dict[str, str]:
    """`workers` and `servers` are as `host_and_port` gives them. `kind` is "worker" or "ps"."""
    cluster = {"worker": workers, "ps": servers} if servers else {"worker": workers}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


def host_and_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
