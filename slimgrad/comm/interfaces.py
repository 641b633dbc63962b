"""Finding where other hosts can reach this one. Its own name often resolves to 127.0.1.1."""

import fcntl
import ipaddress
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

_GET_FLAGS, _RUNNING = 0x8913, 0x40  # Linux's SIOCGIFFLAGS and IFF_RUNNING.


def selected(pattern: str) -> Iterator[str]:
    """Give the running interfaces that a value of NCCL_SOCKET_IFNAME selects.

    It lists prefixes. `^` before them excludes, and `=` asks for whole names.
    """
    excludes, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    exact, words = pattern.startswith("="), pattern.removeprefix("=").split(",")
    for _, name in socket.if_nameindex():
        listed = any(name == w if exact else name.startswith(w) for w in words if w)
        if listed != excludes and _is_running(name):
            yield name


def outside_address(host: str) -> str | None:
    """Return an address of a host that means the same on others, if its name gives one."""
    with suppress(socket.gaierror):
        for *_, (text, *_) in socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM):
            address = ipaddress.ip_address(text)
            if not (address.is_loopback or address.is_unspecified or address.is_link_local):
                return str(address)
    return None


def address_towards(address: str) -> str:
    """Return this host's own address on the route to another. Nothing is sent."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return probe.getsockname()[0]


def _is_running(name: str) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        answer = fcntl.ioctl(probe, _GET_FLAGS, struct.pack("40s", name.encode()))
    return bool(struct.unpack_from("16xH", answer)[0] & _RUNNING)
