"""One checkpoint for a whole job."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .. import _native
from .._arguments import PathLike, as_path
from .._errors import InvalidInputError
from .._group import Group
from .._init import init, warn_if_outgrown
from ._job_arguments import Arguments, find_objects
from ._job_files import State, read_index, read_note, read_states, write
from ._job_tables import JobTables, group_of_tables
from ._state_json import Encoded, decode, encode
from ._stateful import (
    BareTensor,
    DenseOptimizer,
    Model,
    Scheduler,
    SparseOptimizer,
    Stateful,
    check_names,
    global_generators,
)

_VALUE = BareTensor.kind


class _Job(NamedTuple):
    """What a call was given."""

    group: Group
    path: str
    arguments: Arguments
    tables: JobTables
    gpu: torch.device | None
    generators: list[Stateful]


def save(folder: PathLike, **named: Any) -> None:
    """Writes all that is `named`, and each rank's random state, as one checkpoint. Collective.

    Whatever happens, the folder holds either the old checkpoint or the new one.

    Args:
        named: Under names of your choice: modules with their embeddings, tables, optimizers,
            schedulers, loaders, generators, any object with `state_dict` and `load_state_dict`,
            lists and dicts of those, and plain values such as the epoch.
    """
    job = _begin(folder, named, loading=False)
    with job.group._entry:
        states = _encode_states(job)
        steps = _schedule_steps(job.arguments.objects)
        note = job.tables.note()
    note["leader"] = _leader(job.group, steps)
    write(job.group, job.path, states, job.tables.to_save(), note)


def load(folder: PathLike, **named: Any) -> dict[str, Any]:
    """Restores the `named` objects in place, and returns the plain values of `save`. Collective.

    On the same number of ranks, each gets its own states back, and its random state. On another
    number, all get the states of rank 0, and generators stay as they are. A table may have more
    rows than were saved, and keeps those. A checkpoint that is damaged or does not fit changes
    nothing.
    """
    job = _begin(folder, named, loading=True)
    group = job.group
    snapshot = _native.Snapshot(group._native, job.path)
    with group._entry:
        note = read_note(snapshot, job.path)
    same_ranks = note["ranks"] == group.size
    own_index = read_index(group, snapshot, group.rank if same_ranks else 0)
    leaders_index = own_index if same_ranks else read_index(group, snapshot, note["leader"])

    with group._entry:
        _check_kinds(job, own_index)
        checkpoint = _native.Checkpoint(group._native, job.tables.to_load(note))
        objects = _objects_to_restore(job, same_ranks)
        rest = [name for name in own_index if own_index[name]["kind"] == _VALUE]
        rest = [name for name in rest if name not in named]
        entries = {name: own_index[name] for name in rest}
        for item in objects:
            entries[item.name] = (leaders_index if item.follows_leader else own_index)[item.name]
    encoded = read_states(group, snapshot, entries)

    with group._entry:
        values = {name: decode(encoded[name], job.gpu) for name in rest}
        states = {item: _fit(job, item, encoded.pop(item.name), same_ranks) for item in objects}
        group._await_views()
    checkpoint.check(snapshot)
    # Tables are too large to be put back, so all that may refuse its state comes before them.
    with _restored(group, {item: states[item] for item in objects if item.may_refuse}):
        checkpoint.fill(snapshot)
    for item in objects:
        if not item.may_refuse:
            item.restore(states[item])
        if isinstance(item, DenseOptimizer | SparseOptimizer):
            item.target.zero_grad()
    return values


def _begin(folder: PathLike, named: dict[str, Any], loading: bool) -> _Job:
    group = group_of_tables(find_objects(named)) or init()
    with group._entry:
        warn_if_outgrown(group)
        arguments = Arguments(named, loading)
        tables = JobTables(arguments.objects, group)
        gpu = _gpu_of(group)
        return _Job(group, as_path(folder), arguments, tables, gpu, global_generators(gpu))


def _gpu_of(group: Group) -> torch.device | None:
    """The group's GPU, or else torch's current one, if there is any."""
    if not torch.cuda.is_available():
        return None
    return torch.device("cuda" if group.device == "cpu" else group.device)


def _encode_states(job: _Job) -> dict[str, State]:
    states = {}
    for item in job.arguments.objects + job.generators:
        keyword = job.arguments.keywords.get(item.name)
        states[item.name] = State(keyword, item.kind, encode(item.state(), item.name))
    for keyword, value in job.arguments.values.items():
        states[keyword] = State(keyword, _VALUE, encode(value, keyword))
    return states


def _schedule_steps(objects: list[Stateful]) -> int:
    """How far this rank's schedulers of sparse optimizers have got. In a join, some fall behind."""
    schedulers = [each for each in objects if isinstance(each, Scheduler) and each.follows_leader]
    return sum(max(0, int(getattr(each.target, "last_epoch", 0))) for each in schedulers)


def _leader(group: Group, steps: int) -> int:
    """The first of the ranks that give the most `steps`. Collective."""
    most = group._native.max("save a job", steps)
    ranks_from_here = group.size - group.rank if steps == most else 0
    return group.size - group._native.max("save a job", ranks_from_here)


def _check_kinds(job: _Job, index: dict[str, Any]) -> None:
    """Checks that each keyword was saved with the objects that it has now."""
    arguments = job.arguments
    saved_keywords = {entry["keyword"] for entry in index.values()} - {None}
    for item in arguments.objects:
        keyword = arguments.keywords[item.name]
        if keyword not in saved_keywords:
            raise InvalidInputError(f"{job.path} has no `{keyword}`, only {sorted(saved_keywords)}")
        kind = index.get(item.name, {}).get("kind", "nothing")
        if kind != item.kind:
            raise InvalidInputError(
                f"`{item.name}` is {item.kind}, but {job.path} has {kind} for it"
            )
    for keyword in {*arguments.keywords.values(), *arguments.values}:
        own = [each for each in arguments.objects if arguments.keywords[each.name] == keyword]
        own_names = [each.name for each in own if each.kind != _VALUE]
        saved = [name for name, entry in index.items() if entry["keyword"] == keyword]
        saved_names = [name for name in saved if index[name]["kind"] != _VALUE]
        check_names(f"`{keyword}`", own_names, saved_names)


def _objects_to_restore(job: _Job, same_ranks: bool) -> list[Stateful]:
    """Modules come late, since a lazy one cannot be made lazy again, and it may draw numbers."""
    objects = sorted(job.arguments.objects, key=lambda item: isinstance(item, Model))
    return [item for item in objects + job.generators if same_ranks or not item.needs_same_ranks]


def _fit(job: _Job, item: Stateful, encoded: Encoded, same_ranks: bool) -> Any:
    # A module copies its weights from the host, so the GPU need not hold them twice.
    saved = decode(encoded, None if isinstance(item, Model) else job.gpu)
    if not same_ranks:
        saved = item.for_other_ranks(saved, job.group.rank)
    return item.fit(saved)


@contextlib.contextmanager
def _restored(group: Group, states: dict[Stateful, Any]) -> Iterator[None]:
    """Restores the objects, and puts them back as they were if that or the block fails.

    The block must begin with a collective call, which fails if any rank's objects have.
    """
    with contextlib.ExitStack() as undo:
        with group._entry:
            for item, state in states.items():
                undo.callback(item.restore, item.backup())
                try:
                    item.restore(state)
                except Exception as cause:
                    raise InvalidInputError(
                        f"`{item.name}` does not take its saved state: {cause}"
                    ) from cause
        yield
        undo.pop_all()
