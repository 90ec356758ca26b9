"""Tells who is at the other end of a Unix socket, since any user can reach an abstract address."""

import os
import socket
import struct

#: Linux's struct ucred: a process, its user and its group.
_CREDENTIALS = struct.Struct("iII")


def own_peer(link: socket.socket) -> int | None:
    """The id of the process at the other end, or None if that is another user's."""
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    process: int
    process, user, _ = _CREDENTIALS.unpack(credentials)
    return process if user == os.getuid() else None
