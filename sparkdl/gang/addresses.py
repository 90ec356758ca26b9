"""Which address a host is reached at, and listening there."""

import errno
import ipaddress
import os
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psutil

from sparkdl.errors import SparkdlError, format_names


@dataclass(frozen=True)
class Network:
    """The settings networkInterface, portRange and timeout."""

    #: A name such as "eth0", or a subnet such as "10.1.0.0/16".
    interface: str | None = None
    ports: tuple[int, int] | None = None
    timeout_s: float = 300

    def chosen_address(self) -> str | None:
        """This host's address on `interface`, if that is set."""
        if not self.interface:
            return None
        own = _addresses()
        for name, address in own:
            with suppress(ValueError):
                if name == self.interface or ipaddress.ip_address(address) in ipaddress.ip_network(
                    self.interface, False
                ):
                    return address
        raise SparkdlError(
            f'{socket.gethostname()} has no address for networkInterface "{self.interface}". It '
            f"has {format_names(f'{name} ({address})' for name, address in own)}."
        )

    def listen(self, address: str) -> socket.socket:
        """Listens on the first free port of the range."""
        return self._on_free_port(address, partial(socket.create_server, backlog=1024))

    def reserve(self, address: str) -> socket.socket:
        """Holds a free port for a server that starts later, and binds with SO_REUSEADDR."""
        return self._on_free_port(address, _reserve)

    def backend_environment(self, address: str) -> dict[str, str]:
        """Gives gloo and NCCL the interface that has `address`, unless the user has set theirs."""
        name = interface_of(address)
        variables = {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"} if name else {}
        return {
            variable: value
            for variable, value in variables.items()
            if self.interface or variable not in os.environ
        }

    def _on_free_port(self, address: str, bind: Callable[..., socket.socket]) -> socket.socket:
        first, last = self.ports or (0, 0)
        for port in range(first, last + 1):
            try:
                return bind((address, port), family=socket.getaddrinfo(address, 0)[0][0])
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise SparkdlError(
                        f"{socket.gethostname()} cannot listen on {address} ({error}). Check "
                        "spark.driver.bindAddress, networkInterface and portRange."
                    ) from None
        raise SparkdlError(
            f"no port from {first} to {last} is free on {socket.gethostname()}. Widen portRange."
        )


def _reserve(place: tuple[str, int], family: socket.AddressFamily) -> socket.socket:
    """Linux lets a server share the port of a socket that has SO_REUSEADDR and does not listen.

    The option is set after the binding, so that two reservations never share a port.
    """
    with socket.socket(family) as holder:
        holder.bind(place)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return holder.dup()


def reachable_address(towards_driver: str, peers: Iterable[str]) -> str:
    """The address from which this host reached the driver, unless that is only its loopback.

    Debian gives a host's own name the address 127.0.1.1. Then it is the one on the way to a peer.
    """
    if not _is_loopback(towards_driver):
        return towards_driver
    for peer in peers:
        with suppress(OSError):
            family, *_, target = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)  # This only looks up the route, and sends nothing.
                if not _is_loopback(address := probe.getsockname()[0]):
                    return str(address)
    return towards_driver


def interface_of(address: str) -> str | None:
    """The name of this host's interface that has `address`."""
    if _is_loopback(address):
        address = "127.0.0.1"
    return next((name for name, own in _addresses() if own == address), None)


def _addresses() -> list[tuple[str, str]]:
    """IPv4 first. A link-local IPv6 address is of no use to another host."""
    return [
        (name, each.address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == family and "%" not in each.address
    ]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
