"""`Group.join` together with torch's `Join`.

A rank that has run out of batches must serve our calls, and shadow the collective calls of DDP. It
does both from one thread and in the order of the working ranks, as NCCL needs. For that, a working
rank announces each point at which it may block in one of torch's calls. A finished rank serves ours
until it hears of such a point, and only then goes on with torch's hooks.

torch tells nobody of its `Join`, so three of that class's methods are wrapped. Outside `Group.join`
they do what they did.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import _native
from ._collective import block

_group_joins: list[_native.Join] = []
_torch_joins: list["_TorchJoin"] = []


def _forward_point(position: int) -> int:
    """Where the joinable at `position` begins its collective calls."""
    return 2 * position


def _backward_point(position: int) -> int:
    """Where the DDP module at `position` waits for its gradients."""
    return 2 * position + 1


def _is_ddp(joinable: Any) -> bool:
    return isinstance(joinable, sys.modules["torch"].nn.parallel.DistributedDataParallel)


class _Stop(NamedTuple):
    """A method of torch's in which a finished rank shadows the calls that are made at `point`."""

    owner: Any
    method: str
    point: int


class _Server:
    """Serves a group's join from one of torch's points to the next."""

    def __init__(self, join: _native.Join) -> None:
        self._join = join
        self._announced: int | None = None
        self._all_finished = False

    def serve_before(self, stop: _Stop) -> None:
        """Hides the method of `stop` behind an attribute that first serves until its point."""
        method = getattr(stop.owner, stop.method)

        def after_serving() -> Any:
            self.serve_until(stop.point)
            return method()

        setattr(stop.owner, stop.method, after_serving)

    def serve_until(self, point: int | None) -> None:
        """Serves until the working ranks have reached or skipped `point`, or have all finished."""
        while not self._all_finished:
            if self._announced is None:
                self._announced = self._join.serve()
                self._all_finished = self._announced is None
            elif self._announced == point:
                self._announced = None
                return
            elif point in (None, _forward_point(0)):
                self._announced = None
            else:
                return


class _TorchJoin:
    """A block of torch's `Join` that is under way."""

    def __init__(self, join: Any, finish: Callable[[], None]) -> None:
        self.join = join
        self._finish = finish
        self._gradient_hooks: dict[int, list[Any]] = {}
        self._awaiting_backward: set[int] = set()

    def announce(self, joinable: Any) -> None:
        """On a working rank, as `joinable` begins an iteration."""
        for position, listed in enumerate(self.join._joinables):
            if listed is joinable:
                _group_joins[-1].pause(_forward_point(position))
                if _is_ddp(joinable) and joinable.require_backward_grad_sync:
                    self._await_backward(position, joinable)

    def _await_backward(self, position: int, ddp: Any) -> None:
        self._awaiting_backward.add(position)
        if position in self._gradient_hooks:
            return
        hook = functools.partial(self._on_gradient, position)
        handles = []
        for parameter in ddp.parameters():
            if parameter.requires_grad:
                handles.append(parameter.register_hook(hook))
        self._gradient_hooks[position] = handles

    def _on_gradient(self, position: int, gradient: Any) -> None:
        if position not in self._awaiting_backward or not _group_joins:
            return
        self._awaiting_backward.remove(position)
        pause = functools.partial(_group_joins[-1].pause, _backward_point(position))
        # It runs when backward ends: after any lookup that backward repeats, and before DDP waits.
        sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(pause)

    def shadow(self, group_join: _native.Join) -> None:
        """On a finished rank: serves and shadows the others until all have finished."""
        server = _Server(group_join)
        with contextlib.ExitStack() as restore:
            for stop in self._stops():
                server.serve_before(stop)
                restore.callback(delattr, stop.owner, stop.method)
            self._finish()
        server.serve_until(None)

    def _stops(self) -> list[_Stop]:
        stops = [_Stop(self.join, "_get_num_nonjoined_procs", _forward_point(0))]
        for position, joinable in enumerate(self.join._joinables):
            if position > 0:
                hook = self.join._join_hooks[position]
                stops.append(_Stop(hook, "main_hook", _forward_point(position)))
            if _is_ddp(joinable):
                point = _backward_point(position)
                stops.append(_Stop(joinable, "_match_all_reduce_for_bwd_pass", point))
        return stops

    def close(self) -> None:
        for hooks in self._gradient_hooks.values():
            for hook in hooks:
                hook.remove()


def _find_torch_join(join: Any) -> _TorchJoin | None:
    for watched in _torch_joins:
        if watched.join is join:
            return watched
    return None


@functools.cache
def _wrap(kind: Any) -> None:
    enter = kind.__enter__
    leave = kind.__exit__
    notify = kind.notify_join_context

    @functools.wraps(enter)
    def enter_watched(join: Any) -> Any:
        if join._enable:
            _torch_joins.append(_TorchJoin(join, functools.partial(leave, join, None, None, None)))
        return enter(join)

    @functools.wraps(leave)
    def leave_watched(join: Any, error_type: Any, error: Any, traceback: Any) -> Any:
        watched = _find_torch_join(join)
        if watched is None:
            return leave(join, error_type, error, traceback)
        _torch_joins.remove(watched)
        watched.close()
        if error_type is not None or not _group_joins:
            return leave(join, error_type, error, traceback)
        return watched.shadow(_group_joins[-1])

    @functools.wraps(notify)
    def notify_watched(joinable: Any) -> Any:
        if _torch_joins and _group_joins:
            _torch_joins[-1].announce(joinable)
        return notify(joinable)

    kind.__enter__ = enter_watched
    kind.__exit__ = leave_watched
    kind.notify_join_context = staticmethod(notify_watched)


def watch_torch() -> None:
    """Learns of torch's `Join` blocks from now on, if the program uses torch."""
    module = sys.modules.get("torch.distributed.algorithms.join")
    if module is not None:
        _wrap(module.Join)


@contextlib.contextmanager
def joined(group: _native.Group) -> Iterator[None]:
    """The block of `Group.join`. Whichever ends first, it or torch's, does the work of both."""
    watch_torch()
    join = group.join()
    _group_joins.append(join)
    with block(join):
        try:
            yield
            if _torch_joins:
                _torch_joins[-1].shadow(join)
        finally:
            _group_joins.remove(join)
