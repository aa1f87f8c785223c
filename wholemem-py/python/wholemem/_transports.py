"""Host bytes between ranks, over gloo or mpi4py.

The native module calls `start`, and then what that returns, until it gives None in place of the rank
that is still awaited. After a failure, or at the deadline, it calls `abort`.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from . import _native
from ._errors import DeadlineError, InvalidInputError, PeerLostError, UnsupportedError, build
from ._exit import at_very_end

Message = tuple[int, int, memoryview]
"""The peer, the tag and the bytes."""
Poll = Callable[[], int | None]

_UNUSED_TAG = 32_767
_ABORT_SECONDS = 15
_FOR_EVER = timedelta(days=10_000)


def _within(limit: timedelta, ready: Callable[[], bool]) -> bool:
    end = time.monotonic() + limit.total_seconds()
    while not ready():
        if time.monotonic() > end:
            return False
        time.sleep(0.005)
    return True


def _lost(peer: int, cause: Exception) -> Exception:
    # gloo starts with its source file, and goes on with advice.
    return build("PeerLost", str(cause).split("] ", 1)[-1].split(". ")[0], peer)


class Gloo:
    """A gloo group of our own, so that our messages never meet the program's."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        import torch
        import torch.distributed as dist

        self.rank, self.size, self._torch = rank, size, torch
        store = dist.PrefixStore(
            f"wholemem/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store
        )
        store = dist.PrefixStore(str(store.add(f"groups of {rank}", 1)), store)
        # gloo's own rendezvous can neither be interrupted nor say who is missing.
        names = [f"rank {peer}" for peer in range(size)]
        store.set(names[rank], "here")
        if not _within(timeout, lambda: store.check(names)):
            absent = [peer for peer, name in enumerate(names) if not store.check([name])]
            listed = ", ".join(names[peer] for peer in absent[:8])
            raise build(
                "Timeout", f"timed out waiting for {listed} to call init", next(iter(absent), None)
            )
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._store = store
        self._waiters = _native.Waiters()

    def start(self, sends: list[Message], receives: list[Message]) -> Poll:
        pending = []
        for post, messages in ((self._group.recv, receives), (self._group.send, sends)):
            for peer, tag, data in messages:
                try:
                    pending.append(
                        (
                            peer,
                            post(
                                [self._torch.frombuffer(data, dtype=self._torch.uint8)], peer, tag
                            ),
                        )
                    )
                except RuntimeError as cause:
                    raise _lost(peer, cause) from None
        awaited, done = [pending[0][0]], threading.Event()
        failures: list[Exception] = []

        def wait() -> None:
            try:
                for awaited[0], work in pending:
                    work.wait(_FOR_EVER)
            except Exception as cause:
                failures.append(_lost(awaited[0], cause))
            finally:
                done.set()

        # A gloo transfer cannot be polled, so another thread waits for it.
        self._waiters.run(wait)

        def poll() -> int | None:
            if not done.wait(0.02):
                return awaited[0]
            if failures:
                raise failures[0]
            return None

        return poll

    def abort(self) -> None:
        """A wait that times out closes the connections, which ends every other wait."""
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                self._group.recv([self._torch.empty(1)], peer, _UNUSED_TAG).wait(
                    timedelta(milliseconds=1)
                )


class Mpi:
    """A duplicate of an mpi4py communicator."""

    _library = threading.Lock()

    def __init__(self, communicator: Any, timeout: timedelta) -> None:
        from mpi4py import MPI

        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise UnsupportedError("initialize MPI with MPI_THREAD_SERIALIZED or above")
        self.rank, self.size, self._mpi = communicator.rank, communicator.size, MPI
        self._timeout, self._failed = timeout, False
        self._communicator, request = communicator.Idup()
        if not _within(timeout, request.Test):
            at_very_end(self._end_job)
            raise DeadlineError("timed out waiting for every rank to call init")
        self._communicator.Set_errhandler(MPI.ERRORS_RETURN)
        at_very_end(self._say_farewell)

    def start(self, sends: list[Message], receives: list[Message]) -> Poll:
        comm, byte = self._communicator, self._mpi.BYTE
        with self._library:
            pending = [(peer, comm.Irecv([data, byte], peer, tag)) for peer, tag, data in receives]
            pending += [(peer, comm.Isend([data, byte], peer, tag)) for peer, tag, data in sends]

        def poll() -> int | None:
            with self._library:
                # Each test moves only a fragment of a large message.
                while pending and any(pending[-1][1].Test() for _ in range(8)):
                    pending.pop()
            return pending[-1][0] if pending else None

        return poll

    def abort(self) -> None:
        self._failed = True

    def _say_farewell(self) -> None:
        """`MPI_Finalize` waits for every rank. After a failure, it runs only if they are all about to."""
        if self._mpi.Is_finalized():
            return
        failed = self._failed or _native.any_poisoned() or hasattr(sys, "last_value")
        limit = min(self._timeout, timedelta(seconds=10)) if failed else self._timeout
        if not _within(limit, self._communicator.Ibarrier().Test) and failed:
            self._end_job()

    def _end_job(self) -> None:
        """`MPI_Abort` waits for the launcher, which may be out of reach."""
        sys.stdout.flush()
        sys.stderr.flush()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_ABORT_SECONDS)
        self._mpi.COMM_WORLD.Abort(1)


def _import_mpi() -> Any:
    """mpi4py would finalize MPI at the exit of a forked child too. If we start MPI, we end it."""
    import mpi4py

    rc: Any = mpi4py.rc
    ours = "mpi4py.MPI" not in sys.modules and rc.initialize and rc.finalize is None
    if ours:
        rc.finalize = False
    from mpi4py import MPI

    if ours:
        at_very_end(lambda: None if MPI.Is_finalized() else MPI.Finalize())
    return MPI


def _number(variable: str, default: int | None = None) -> int:
    text = os.environ.get(variable, str(default))
    if not text.strip().isdigit():
        raise InvalidInputError(f"the environment variable {variable} must hold a number")
    return int(text)


def _of_process_group(group: Any, timeout: timedelta) -> Gloo | None:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not isinstance(group, dist.ProcessGroup):
        raise InvalidInputError(
            f"{group!r} is no process group or MPI communicator that holds this rank"
        )
    store = dist.distributed_c10d._get_process_group_store(group)
    return Gloo(store, group.rank(), group.size(), timeout) if group.size() > 1 else None


def _of_torchrun(timeout: timedelta) -> Gloo:
    import torch.distributed as dist

    rank, size, port = _number("RANK"), _number("WORLD_SIZE"), _number("MASTER_PORT")
    hosts = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = os.environ.get("MASTER_ADDR", "localhost")
    store = dist.TCPStore(
        address, port, None, hosts, timeout, wait_for_workers=False, multi_tenant=True
    )
    return Gloo(store, rank, size, timeout)


def _of_mpirun(launched: int, timeout: timedelta) -> Mpi:
    world = _import_mpi().COMM_WORLD
    if launched not in (1, world.size):
        raise UnsupportedError(
            f"the launcher started {launched} ranks, but MPI sees {world.size}: "
            "use the mpirun of the MPI library that mpi4py loads"
        )
    return Mpi(world, timeout)


def find_transport(group: Any, timeout: timedelta) -> Gloo | Mpi | None:
    """The transport between the ranks of `group`, or else of the launcher. None for a rank that is alone."""
    dist, mpi = sys.modules.get("torch.distributed"), sys.modules.get("mpi4py.MPI")
    try:
        if mpi is not None and isinstance(group, mpi.Comm):
            return Mpi(group, timeout)
        if group is not None:
            return _of_process_group(group, timeout)
        if dist is not None and dist.is_available() and dist.is_initialized():
            return _of_process_group(dist.group.WORLD, timeout)
        if "RANK" in os.environ and _number("WORLD_SIZE", 1) > 1:
            return _of_torchrun(timeout)
        launched = max(_number("OMPI_COMM_WORLD_SIZE", 1), _number("PMI_SIZE", 1))
        if launched > 1 or "PMIX_RANK" in os.environ or (mpi is not None and mpi.Is_initialized()):
            return _of_mpirun(launched, timeout)
    except ImportError as cause:
        raise UnsupportedError(f"to run under this launcher, install {cause.name}") from cause
    except RuntimeError as cause:
        if type(cause).__module__ == "wholemem":
            raise
        raise PeerLostError(f"the ranks could not meet: {cause}") from cause
    return None
