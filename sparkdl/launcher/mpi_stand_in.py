"""What Hydra's proxy starts in place of a rank: `python -m sparkdl.launcher.mpi_stand_in`.

It hands its socket and its variables to the rank's trainer, and waits until that hangs up.
"""

import json
import os
import socket

#: It has the path of a socket for each rank of the node, as a JSON list.
SOCKETS_VARIABLE = "SPARKDL_MPI_SOCKETS"
_PREFIXES = ("PMI_", "MPI_LOCAL")


def main() -> None:
    paths = json.loads(os.environ[SOCKETS_VARIABLE])
    variables = {name: value for name, value in os.environ.items() if name.startswith(_PREFIXES)}
    with socket.socket(socket.AF_UNIX) as trainer:
        trainer.connect(paths[int(os.environ["MPI_LOCALRANKID"])])
        socket.send_fds(trainer, [json.dumps(variables).encode()], [int(os.environ["PMI_FD"])])
        trainer.recv(1)


if __name__ == "__main__":
    main()
