"""A trainer's process: `python -m sparkdl.gang.worker FD RANK`.

Its slot writes a WorkerSpec and the program to the socket FD, and then relays all messages to and
from the driver. The process never ends of its own accord: if it did, its peers would fail too,
and hide the first cause.
"""

import pickle
import sys
import threading
import time
from multiprocessing.connection import Connection

from sparkdl.gang.address_space import address_limit_mb, explaining_limit, require_room
from sparkdl.gang.allocator import importing, share_arenas
from sparkdl.gang.failures import error_report
from sparkdl.gang.lifetime import die_with_parent
from sparkdl.gang.program import Link, Program, Worker, WorkerSpec
from sparkdl.gang.protocol import Done


def main(descriptor: int, rank: int) -> None:
    began = time.monotonic()
    die_with_parent()
    if address_limit_mb():
        share_arenas()
    slot = Connection(descriptor)
    spec: WorkerSpec = pickle.loads(slot.recv_bytes())
    link = Link(slot, rank, spec)
    try:
        with explaining_limit():
            program = _load_program(slot, link)
            require_room()
            link.wait_for_shards()
            finished = program.run(Worker(link, spec, began))
        link.send(Done(rank, finished))
    except BaseException as error:
        link.send(error_report(error, rank))
    threading.Event().wait()


def _load_program(slot: Connection, link: Link) -> Program:
    pickled = slot.recv_bytes()
    link.listen()
    with importing():
        program: Program = pickle.loads(pickled)
    return program


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
