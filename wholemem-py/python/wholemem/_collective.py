"""The entry to collective calls, which keeps the ranks in step when one of them fails.

A rank that raises on its way to a collective call would leave its peers waiting in that call. So
every collective function has this form:

    with group._entry:
        ...  # Everything that can fail on this rank alone, checks of argument types included.
    native_call(...)

If the block raises, the entry refuses the call, and the peers' call fails with the same error.
The native call stays outside the block, because its errors reach every rank by themselves.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from . import _native
from ._errors import Error, kind_of


class Cause(NamedTuple):
    """An exception, as the other ranks are to get it."""

    kind: str
    message: str
    rank: int | None


def _cause(error: BaseException) -> Cause:
    message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    # The native module takes no lone surrogates, which a file's name may hold.
    message = message.encode(errors="replace").decode()
    return Cause(kind_of(error), message, error.rank if isinstance(error, Error) else None)


class Entry:
    """A context manager that refuses the next call on each of `groups` if its block raises.

    It has no state, so one instance serves every call and every thread. It is a class because
    `contextlib.contextmanager` would add over a microsecond to each call.
    """

    __slots__ = ("_groups",)

    def __init__(self, groups: Iterable[_native.Group]) -> None:
        self._groups = tuple(groups)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._refuse(error)

    def _refuse(self, error: Exception) -> None:
        for group in self._groups:
            group.refuse(_cause(error))


@contextlib.contextmanager
def block(native: _native.Join | _native.Edit) -> Iterator[None]:
    """Ends a join or an edit, however its block ends. An exception reaches the other ranks."""
    try:
        yield
    except (SystemExit, KeyboardInterrupt):
        # The process is likely to end, and then must not wait for the others.
        native.leave(None)
        raise
    except BaseException as error:
        native.leave(_cause(error))
        raise
    native.finish()


NO_PEERS = Entry([])
"""The entry to a call that no other rank waits for: a one-sided one, or any of a lone rank."""


def combined(entries: Iterable[Entry]) -> Entry:
    """The entry to calls on several groups. It refuses once on each, in the order of `entries`."""
    groups = [group for entry in entries for group in entry._groups]
    return Entry(dict.fromkeys(groups))


class Call(NamedTuple):
    """One of several calls in a row, with the entry of the group that it is made on."""

    entry: Entry
    run: Callable[[], object]


def call_in_order(calls: Sequence[Call]) -> None:
    """Makes `calls`, which may be on different groups, until one fails.

    A failure reaches only the ranks of that call's group. The other groups that still have a call
    to come get a refusal in its place.
    """
    for position, call in enumerate(calls):
        try:
            call.run()
        except Exception as error:
            waiting = [later.entry for later in calls[position:] if later.entry is not call.entry]
            combined(waiting)._refuse(error)
            raise
