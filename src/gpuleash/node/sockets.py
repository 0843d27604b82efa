"""Which of a process's sockets listen, and what is at the other end of those that are connected."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Iterable, Iterator

from gpuleash.model import Process, Socket
from gpuleash.node import privilege, proc

NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, DUMP, DONE, ERROR = 4, 20, 0x301, 3, 2
SHOW_NAME_PEER_AND_QUEUE, NAME, PEER, QUEUE = 0xD, 0, 2, 3
ESTABLISHED, LISTEN = 1, 10
TCP_LISTEN, TCP_OPEN = b"0A", (b"01", b"02", b"04", b"05")  # Established, calling, or done sending and not receiving.
V4_IN_V6 = b"0000000000000000" + b"%08X" % socket.htonl(0xFFFF)


def of(processes: Iterable[Process], neighbours: Iterable[int] = ()) -> dict[int, Socket]:
    """By inode. Datagram sockets, and those whose peer has gone, are left out.

    The other ends are sought in the network namespaces of these processes, and in those of the pids in `neighbours`.
    """
    holders = [process for process in processes if process.sockets]
    wanted = set[int]().union(*(process.sockets for process in holders))
    namespaces = one_per_namespace([*neighbours, *(process.pid for process in holders)])
    found = _tcp(namespaces)
    if wanted - found.keys():
        try:
            found |= _unix()
        except OSError:
            found |= _unix_without_peers(os.getpid())
    if wanted - found.keys():
        for pid in one_per_namespace([os.getpid(), *namespaces])[1:]:
            found = _unix_in_another_namespace(pid) | found
    return {inode: found[inode] for inode in wanted & found.keys()}


def one_per_namespace(pids: Iterable[int]) -> list[int]:
    """Returns the first of the pids in each network namespace. Unlike ns/net, this file needs no right to ptrace."""
    first: dict[int, int] = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            first.setdefault(os.stat(f"/proc/{pid}/net/unix").st_ino, pid)
    return list(first.values())


def _tcp(pids: Iterable[int]) -> dict[int, Socket]:
    """`0: 0100007F:2328 0100007F:C350 01 00000000:00000000 00:00000000 00000000 5001 0 91234 ...`

    The namespaces are read as one table, since a connection may cross a bridge. Two may have the same addresses.
    """
    lines = (line for pid in pids for name in ("tcp", "tcp6") for line in _lines(f"/proc/{pid}/net/{name}"))
    rows = [(row[1].removeprefix(V4_IN_V6), row[2].removeprefix(V4_IN_V6), row[3], int(row[9])) for row in lines]
    ends: dict[tuple[bytes, bytes], tuple[int, ...]] = {}
    for near, far, _, inode in (row for row in rows if row[3]):
        ends[near, far] = (*ends.get((near, far), ()), inode)
    doors = {_port(near) for near, _, state, _ in rows if state == TCP_LISTEN}
    waiting: dict[bytes, list[int]] = {}  # By port. Until a client is accepted, the server's end has no inode.
    for near, far, state, inode in rows:
        if state in TCP_OPEN and not inode:
            waiting.setdefault(_port(near), []).extend(ends.get((far, near), ()))
    found = {}
    for near, far, state, inode in rows:
        if state == TCP_LISTEN:
            found[inode] = Socket(listens=True, peers=tuple(waiting.get(_port(near), ())))
        elif state in TCP_OPEN:
            peers, outbound = ends.get((far, near), ()), _port(far) in doors and _port(near) not in doors
            found[inode] = Socket(peers=peers, outbound=outbound, local=bool(peers))
    return found


def listening_on_tcp(pid: int) -> set[int]:
    """Returns the inodes of all such sockets in the process's network namespace."""
    return {inode for inode, each in _tcp([pid]).items() if each.listens}


def _port(address: bytes) -> bytes:
    return address.partition(b":")[2]


def _lines(path: str) -> list[list[bytes]]:
    return [line.split() for line in (proc.read(path, whole=True) or b"").splitlines()[1:]]


def _unix() -> dict[int, Socket]:
    """The end that a server accepted has the server's name. A client that is not yet accepted is in its queue."""
    rows = dict(_dump())
    queued = {inode for _, more in rows.values() for (inode,) in struct.iter_unpack("I", more.get(QUEUE, b""))}
    found = {}
    for inode, (state, more) in rows.items():
        peer = struct.unpack("I", more.get(PEER, bytes(4)))[0]
        if state == LISTEN:
            found[inode] = Socket(
                listens=True, peers=tuple(i for (i,) in struct.iter_unpack("I", more.get(QUEUE, b"")))
            )
        elif peer or inode in queued:
            outbound = not peer or (NAME not in more and NAME in rows.get(peer, (0, {}))[1])
            found[inode] = Socket(peers=(peer,) if peer else (), outbound=outbound)
    return found


def _dump() -> Iterator[tuple[int, tuple[int, dict[int, bytes]]]]:
    """sock_diag(7): each Unix stream socket's inode, with its state and attributes."""
    states = 1 << ESTABLISHED | 1 << LISTEN
    request = struct.pack("BBHIIIII", socket.AF_UNIX, 0, 0, states, 0, SHOW_NAME_PEER_AND_QUEUE, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
        kernel.send(struct.pack("IHHII", 16 + len(request), SOCK_DIAG_BY_FAMILY, DUMP, 0, 0) + request)
        while True:
            for kind, body in _pieces(kernel.recv(1 << 16), "IH10x"):
                if kind == ERROR or (kind == DONE and any(body[:4])):
                    raise OSError("the kernel has no unix_diag")
                if kind == DONE:
                    return
                style, state, inode = struct.unpack_from("xBBxI", body)
                if style != socket.SOCK_DGRAM:
                    yield inode, (state, dict(_pieces(body[16:], "HH")))


def _pieces(data: bytes, header: str) -> Iterator[tuple[int, bytes]]:
    """Netlink's messages and attributes alike start with a length and a type, and are padded to four bytes."""
    at, size = 0, struct.calcsize(header)
    while at + size <= len(data):
        length, kind = struct.unpack_from(header, data, at)
        yield kind, data[at + size : at + length]
        at += max(size, (length + 3) & ~3)


def _unix_without_peers(pid: int) -> dict[int, Socket]:
    """`ffff...: 00000003 00000000 00000000 0001 03 91234 /tmp/tmux-5001/default`"""
    rows = [row for row in _lines(f"/proc/{pid}/net/unix") if len(row) > 6 and row[6].isdigit() and row[4] != b"0002"]
    found = {int(row[6]): Socket(outbound=len(row) == 7) for row in rows if row[5] == b"03"}
    return found | {int(row[6]): Socket(listens=True) for row in rows if row[3] == b"00010000"}


def _unix_in_another_namespace(pid: int) -> dict[int, Socket]:
    """The end that a server has accepted lies in its client's namespace, where sock_diag does not reach.

    /proc names no peers, so every caller in that namespace may be the client.
    """
    there = _unix_without_peers(pid)
    callers = tuple(inode for inode, each in there.items() if each.outbound)
    listening = {inode: each for inode, each in there.items() if each.listens}
    accepted = [inode for inode, each in there.items() if callers and not (each.outbound or each.listens)]
    return listening | dict.fromkeys(accepted, Socket(peers=callers))


def held_by(pid: int) -> set[int] | None:
    """The inodes of the process's sockets, or None if its fds may not be read."""
    found: set[int] = set()

    def read() -> None:
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(*proc.GONE):
                if (link := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                    found.add(int(link[8:-1]))

    with contextlib.suppress(*proc.GONE):
        try:
            read()
        except PermissionError:
            stat = proc.stat(pid)
            has_no_fds = stat is None or stat.flags & proc.PF_EXITING
            return found if has_no_fds or privilege.as_owner(pid, read) else None
    return found
