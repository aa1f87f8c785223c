"""The tables of a job: what they are saved as, and which saved table each one loads."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from .. import _native
from .._errors import InvalidInputError
from .._group import Group
from .._table import Table
from ._checkpoint import match_names
from ._embedding import Embedding
from ._saved_rows import Listed, Move, Sections, check_rows, saved_sections, section_moves
from ._stateful import BareTable, SparseOptimizer, Stateful, check_names


@dataclasses.dataclass
class _Found:
    """One table, however many objects hold it."""

    path: str
    """The first path to it, which is its name in a save."""
    table: Table
    sections: Sections | None = None
    optimizer: _native.Optimizer | None = None

    def listed(self, name: str, moves: list[Move] | None = None) -> Listed:
        return Listed(name, self.optimizer or self.table._native, moves)


def _table_of(holder: Table | Embedding) -> Table:
    return holder if isinstance(holder, Table) else holder.table


def _in_memory(item: Stateful) -> dict[str, Table | Embedding]:
    """The tables of `item`, without those that stay in their files."""
    if isinstance(item, BareTable) and item.target.location == "file":
        raise InvalidInputError(f"`{item.name}` is read-only in its files: leave it out")
    holders = item.tables().items()
    return {path: holder for path, holder in holders if _table_of(holder).location != "file"}


def group_of_tables(objects: Iterable[Stateful]) -> Group | None:
    """The group of the first table in `objects`, if there is one."""
    for item in objects:
        for _, holder in sorted(item.tables().items()):
            return _table_of(holder).group
    return None


class JobTables:
    """The tables that `objects` hold, which must all lie on `group`."""

    def __init__(self, objects: list[Stateful], group: Group) -> None:
        self._group = group
        self._optimizers = [each for each in objects if isinstance(each, SparseOptimizer)]
        self._others = [each for each in objects if not isinstance(each, SparseOptimizer)]
        self._found: dict[_native.Table, _Found] = {}
        # A model's paths make better names than an optimizer's positions, so they come first.
        for item in self._others + self._optimizers:
            for holder in item.tables().values():
                if isinstance(holder, Embedding):
                    # A program that uses checkpoints needs no warning about `state_dict`.
                    holder._warned.add("state_dict")
            for path, holder in sorted(_in_memory(item).items()):
                self._add(path, holder)
        for item in self._optimizers:
            self._add_states(item)

    def _add(self, path: str, holder: Table | Embedding) -> None:
        table = _table_of(holder)
        if table.group is not self._group:
            raise InvalidInputError(
                f"the tables of a checkpoint must share one group, and `{path}` lies on another"
            )
        found = self._found.setdefault(table._native, _Found(path, table))
        if isinstance(holder, Embedding) and holder._sections is not None:
            found.sections = holder._sections

    def _add_states(self, item: SparseOptimizer) -> None:
        for trained in item.target._trained.values():
            found = self._find(trained.embedding)
            if found.optimizer not in (None, trained.native):
                raise InvalidInputError(
                    f"the table of `{found.path}` is trained twice, and a checkpoint keeps one "
                    "optimizer's states for a table"
                )
            found.optimizer = trained.native

    def _find(self, holder: Table | Embedding) -> _Found:
        return self._found[_table_of(holder)._native]

    def to_save(self) -> list[Listed]:
        return [found.listed(found.path) for found in self._found.values()]

    def note(self) -> dict[str, Any]:
        """What `to_load` needs to know of these tables."""
        tables = {}
        for found in self._found.values():
            sections = saved_sections(found.sections)
            tables[found.path] = {"rows": len(found.table), "sections": sections}
        paths = {}
        for item in self._others:
            holders = _in_memory(item).items()
            paths[item.name] = {path: self._find(holder).path for path, holder in holders}
        optimizers = {}
        for item in self._optimizers:
            optimizers[item.name] = [
                {
                    "name": trained.name,
                    "group": trained.group_index,
                    "table": self._find(trained.embedding).path,
                }
                for trained in item.target._trained.values()
            ]
        return {"tables": tables, "paths": paths, "optimizers": optimizers}

    def to_load(self, note: dict[str, Any]) -> list[Listed]:
        """Each table under the name of the saved one that it gets."""
        # The name of the saved table, by the path of the one that gets it.
        sources: dict[str, str] = {}
        for item in self._others:
            self._match_paths(item, note["paths"].get(item.name, {}), sources)
        for item in self._optimizers:
            self._match_trained(item, note["optimizers"][item.name], sources)
        listed = []
        for found in self._found.values():
            name = sources[found.path]
            listed.append(found.listed(name, _moves(found, note["tables"][name])))
        return listed

    def _match_paths(self, item: Stateful, saved: dict[str, str], sources: dict[str, str]) -> None:
        holders = _in_memory(item)
        check_names(f"among its tables in memory, `{item.name}`", holders, saved)
        for path, holder in holders.items():
            first = self._find(holder).path
            if sources.setdefault(first, saved[path]) != saved[path]:
                raise InvalidInputError(
                    f"`{first}` and `{path}` are one table, but were saved as two"
                )

    def _match_trained(
        self, item: SparseOptimizer, saved: list[dict[str, Any]], sources: dict[str, str]
    ) -> None:
        """Embeddings that no model of the call holds are matched as in `Optimizer.load`."""
        own = {self._find(each.embedding).path: each for each in item.target._trained.values()}
        if len(own) != len(saved):
            raise InvalidInputError(
                f"`{item.name}` trains {len(own)} embeddings, but was saved with {len(saved)}"
            )
        unmatched = [path for path in own if path not in sources]
        if unmatched:
            left = [each for each in saved if each["table"] not in sources.values()]
            own_names = [own[path].name for path in unmatched]
            positions = match_names(own_names, [each["name"] for each in left], stacklevel=5)
            for path, position in zip(unmatched, positions, strict=True):
                sources[path] = left[position]["table"]
        groups = {each["table"]: each["group"] for each in saved}
        for path, trained in own.items():
            if groups.get(sources[path]) != trained.group_index:
                raise InvalidInputError(
                    f"`{item.name}` trains `{path}` in its group {trained.group_index}, but did "
                    "not when it was saved"
                )


def _moves(found: _Found, saved: dict[str, Any]) -> list[Move]:
    what = f"`{found.path}`"
    moves = section_moves(what, saved["sections"], found.sections, may_grow=True)
    if moves is not None:
        return moves
    check_rows(what, saved["rows"], len(found.table), may_grow=True)
    return [Move(0, 0, saved["rows"])]
