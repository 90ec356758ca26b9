"""The Python of the nodes, which has a few packages, and the archive that brings the rest."""

import hashlib
import os
import runpy
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from hadoop_check.downloads import CACHE

ROOT = Path(__file__).resolve().parents[2]
_PACKER = ROOT / "scripts/pack-environment"
#: The nodes have these, as those of a managed cluster do. A CUDA build of torch has several
#: gigabytes, and the others have thousands of files, which each node would have to unpack.
_ON_NODES = ("torch", "numpy", "pandas", "pyarrow")


def write_node_python(folder: Path) -> Path:
    """Makes an environment with links to the nodes' packages, and returns its Python."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    found: dict[tuple[str, ...], metadata.Distribution] = {}
    add_needed = runpy.run_path(str(_PACKER))["needed"]
    for name in _ON_NODES:
        add_needed(name, set(), found, set())
    links = {
        file.parts[0]: distribution.locate_file(file.parts[0])
        for distribution in found.values()
        for file in distribution.files or ()
        if file.parts[0] not in ("..", "__pycache__")
    }
    for name, original in links.items():
        (packages / name).symlink_to(str(original))
    return folder / "bin/python"


def packed_environment() -> Path:
    """Returns the archive, which is packed again only if sparkdl or a package has changed."""
    versions = sorted(f"{each.name} {each.version}" for each in metadata.distributions())
    digest = hashlib.sha256(repr([sys.version, versions, _ON_NODES]).encode())
    for source in [_PACKER, *sorted((ROOT / "sparkdl").rglob("*.py"))]:
        digest.update(source.read_bytes())
    archive = CACHE / f"environment-{digest.hexdigest()[:12]}.tar.gz"
    if not archive.exists():
        for old in CACHE.glob("environment-*.tar.gz"):
            old.unlink()
        left_out = [f"--without={name}" for name in _ON_NODES]
        # The sparkdl that is installed may be that of another clone.
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        command = [sys.executable, _PACKER, archive, "mpi4py", "mpich", *left_out]
        subprocess.run(command, env=environment, check=True)
    return archive
