"""A gather or pool that is under way."""

from typing import Any

from . import _native
from ._libraries import current_stream


class Prefetch:
    """A gather or pool that is under way."""

    def __init__(
        self, rows: Any, flight: _native.Prefetch | None, ids: Any, gpu: int | None
    ) -> None:
        self._rows = rows
        self._pending = flight
        self._inputs = ids if isinstance(ids, tuple) else (ids,)
        self._gpu = gpu
        # The stream in which the arrays were allocated, and the one that has waited for the rows.
        self._allocated_in = current_stream(gpu)
        self._ready_in = self._allocated_in
        self._failure: BaseException | None = None

    def wait(self) -> Any:
        """The rows as of the `prefetch` call.

        On a GPU, torch's current stream waits, not the host.
        """
        if self._failure is not None:
            raise self._failure
        stream = current_stream(self._gpu)
        if self._pending is not None:
            pending = self._pending
            self._pending = None
            try:
                pending.wait(stream)
            except BaseException as error:
                self._failure = error
                raise
            self._ready_in = stream
        if self._gpu is not None and (stream != self._ready_in or stream != self._allocated_in):
            from ._tensors import follow_stream

            follow_stream(self._gpu, self._ready_in, (self._rows, *self._inputs))
        return self._rows
