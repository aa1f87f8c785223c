"""Gathering the same ids from several tables."""

from collections.abc import Iterable
from typing import Any

from . import _native
from ._access import Access
from ._arguments import as_ids
from ._collective import NO_PEERS, combined
from ._errors import InvalidInputError
from ._libraries import current_stream, library_of


def gather_many(tables: Iterable[Access], ids: Any, padding: bool = False) -> list[Any]:
    """The rows of `ids` from each of `tables`.

    Uncached tables of one layout, location and partition, such as features and labels, share one
    route.
    """
    if isinstance(tables, Access):
        with tables._gather_entry:
            raise InvalidInputError("`tables` must be a list of tables, not one table")
    tables = list(tables)
    if not tables:
        return []
    entries = [table._gather_entry if isinstance(table, Access) else NO_PEERS for table in tables]
    with combined(entries):
        if not all(isinstance(table, Access) for table in tables):
            raise InvalidInputError("`tables` must hold wholemem tables")
        library = library_of(ids)
        ids = as_ids(library, ids, len(tables[0]))
        index = library.hold(ids)
        outputs = [table._new_output(library, ids, index.shape, None) for table in tables]
        pairs = zip(tables, outputs, strict=True)
        targets = [(table._native, output.raw) for table, output in pairs]
        stream = current_stream(tables[0]._gpu)
        padding = bool(padding)
    _native.gather_many(index.raw, targets, stream, padding)
    if library.needs_wait:
        for table in tables:
            table._native.synchronize()
    return [output.array for output in outputs]
