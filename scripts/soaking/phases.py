"""A job's processes tell the soak which phase they are in, and wait while it decides on a fault.

The calls are in the jobs' own code, or in hooks on Python and pyspark. None is in sparkdl.
"""

import json
import os
import socket

#: The variable that holds the path of the soak's socket.
SOCKET = "SPARKDL_SOAK_SOCKET"

READING = "reading the DataFrame"
PREPARING = "preparing the rows"
SHARDING = "sharding"
START_UP = "start-up"
TRAINING = "training"
VALIDATION = "validation"
SAVING = "writing a snapshot"
END = "the end"

#: The driver's last word on a job.
FINISHED = "finished"
FAILED = "failed"


def report(phase: str, **facts) -> None:
    with socket.socket(socket.AF_UNIX) as soak:
        soak.connect(os.environ[SOCKET])
        message = json.dumps({"phase": phase, "pid": os.getpid(), **facts})
        soak.sendall(f"{message}\n".encode())
        # The soak hangs up when this process may go on.
        soak.recv(1)
