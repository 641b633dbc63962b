"""A network namespace for each host, and their links. The launcher shares the first with rank 0."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.link import delay

INTERFACE, ADDRESSES = "link0", [f"10.0.0.{host}" for host in range(1, 255)]
LINKS = {"100 Mbit/s": 100e6, "1 Gbit/s": 1e9, "unshaped": None}
LATENCY = 0.05
SLOW_LINKS = {"unshaped": None, "100 Mbit/s": 100e6, "20 Mbit/s": 20e6}
_INSIDE, _OTHERS, _BURST = (f"SLIMGRAD_LINK_{name}" for name in ("INSIDE", "OTHERS", "BURST"))


def _run(command: str, *prefix: str) -> None:
    subprocess.run([*prefix, *command.split()], check=True)


def _again_under(*prefix: str) -> None:
    os.execvp(prefix[0], [*prefix, sys.executable, *sys.orig_argv[1:]])


@contextmanager
def namespaces(hosts: int = 2, latency: float = 0.0) -> Iterator[None]:
    """Start this program again in a new namespace, and join the other hosts' to it.

    `latency` is in seconds, each way.
    """
    if _INSIDE not in os.environ:
        os.environ[_INSIDE] = "1"
        _again_under("unshare", "--map-root-user", "--net")
    with ExitStack() as stack:
        others = [stack.enter_context(_namespace()) for _ in range(hosts - 1)]
        if hosts == 2:
            _cable(others[0], latency)
        else:
            stack.enter_context(_switch([str(os.getpid()), *others], latency))
        for address, prefix in zip(ADDRESSES, [(), *map(_entering, others)], strict=False):
            _run(f"ip address add {address}/24 dev {INTERFACE}", *prefix)
            for name in (INTERFACE, "lo"):
                _run(f"ip link set {name} up", *prefix)
        os.environ[_OTHERS] = " ".join(others)
        os.environ[_BURST] = str(2 * delay.MTU * bool(latency))
        yield
        _run(f"ip link delete {INTERFACE}")


@contextmanager
def _namespace() -> Iterator[str]:
    """Give the id of a process that holds a new one."""
    hold = ["unshare", "--net", "sh", "-c", "echo; read _"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield str(holder.pid)


def _entering(namespace: str) -> tuple[str, ...]:
    return "nsenter", "--target", namespace, "--net"


def _cable(other: str, latency: float) -> None:
    if latency:
        delay.delayed_pair((INTERFACE, "far"), latency)
        _run(f"ip link set {INTERFACE} mtu {delay.MTU}")
        _run(f"ip link set far mtu {delay.MTU} netns {other} name {INTERFACE}")
    else:
        _run(f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {other}")


@contextmanager
def _switch(hosts: list[str], latency: float) -> Iterator[None]:
    with _namespace() as own:
        inside = _entering(own)
        _run("ip link add name switch up type bridge", *inside)
        for host in hosts:
            if latency:
                delay.delayed_pair((f"port{host}", "far"), latency / 2)
                _run(f"ip link set port{host} mtu {delay.MTU} netns {own}")
                _run(f"ip link set far mtu {delay.MTU} netns {host} name {INTERFACE}")
            else:
                _run(
                    f"ip link add port{host} type veth peer name {INTERFACE} netns {host}", *inside
                )
            _run(f"ip link set port{host} master switch up", *inside)
        yield


def on_host(host: int) -> tuple[str, ...]:
    """Return the words that run a command there."""
    enter = _entering(os.environ[_OTHERS].split()[host - 1]) if host else ()
    # Horovod and torchrun take a host's address from its name, whatever interface they are given.
    return *enter, "unshare", "--uts", "sh", "-c", f'hostname {ADDRESSES[host]} && exec "$@"', "sh"


def move_in(host: int) -> None:
    """Call it first thing in a rank."""
    if _OTHERS in os.environ:
        prefix = on_host(host)
        del os.environ[_OTHERS]
        os.environ["MASTER_ADDR"] = ADDRESSES[0]  # On one host, DeepSpeed's launcher ignores ours.
        _again_under(*prefix)


def shape(bits: float | None) -> None:
    """Limit what this rank sends. The bucket holds a millisecond of it, or two large frames."""
    burst = max((bits or 0) / 8000, int(os.environ[_BURST]))
    limit = f"tbf rate {bits:.0f} burst {burst:.0f} latency 100ms" if bits else "pfifo"
    _run(f"tc qdisc replace dev {INTERFACE} root {limit}")


def bytes_sent() -> int:
    """Return what this host has sent over the link so far, with TCP's and IP's headers."""
    line = next(x for x in Path("/proc/net/dev").read_text().splitlines() if f"{INTERFACE}:" in x)
    return int(line.split(":")[1].split()[8])


def plain_transfer(rank: int, size: int, barrier) -> float:
    """Send bytes from rank 1 to rank 0 over one TCP connection. Return rank 0's bits a second."""
    if rank == 1:
        barrier()
        with socket.create_connection((ADDRESSES[0], 29400)) as link:
            link.sendall(bytes(size))
            link.recv(1)
        return 0.0
    with socket.create_server((ADDRESSES[0], 29400)) as server:
        barrier()
        with server.accept()[0] as link:
            start, left = time.perf_counter(), size
            while left:
                left -= len(link.recv(1 << 20))
            return 8 * size / (time.perf_counter() - start)
