"""How a job's states lie in a checkpoint, beside its tables. `docs/files.md` has the format.

Each rank saves an index of its states as JSON, and the bytes of their arrays. An array that rank 0
has too is saved by rank 0 alone, so the replicas of a model take the room of one.
"""

import hashlib
import json
from typing import Any, NamedTuple

import torch

from .. import _native
from .._arguments import hold_array
from .._errors import InvalidInputError, UnsupportedError
from .._group import Group
from .._libraries import Raw
from ._checkpoint import parse_note
from ._saved_rows import Listed
from ._state_json import Encoded

_VERSION = 1
_INDEX = "job: index"
_ARRAYS = "job: arrays"


class State(NamedTuple):
    """The state of an object, or a plain value, on its way to a checkpoint."""

    keyword: str | None
    """The argument that it is, or is in. None for a global generator."""
    kind: str
    encoded: Encoded


class _Place(NamedTuple):
    """Where the bytes of an array are saved."""

    rank: int
    offset: int
    size: int


class Read(NamedTuple):
    rank: int
    offset: int
    out: Raw


def _empty(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _digest(array: torch.Tensor) -> str:
    return hashlib.sha256(array.cpu().numpy().data).hexdigest()


def _add_places(places: dict[str, _Place], arrays: dict[str, torch.Tensor], rank: int) -> None:
    """Lays those of `arrays` that have no place yet back to back, as the bytes of `rank`."""
    offset = 0
    for digest, array in arrays.items():
        if digest not in places:
            places[digest] = _Place(rank, offset, len(array))
            offset += len(array)


def _own_bytes(
    places: dict[str, _Place], arrays: dict[str, torch.Tensor], rank: int
) -> torch.Tensor:
    own = {digest: place for digest, place in places.items() if place.rank == rank}
    joined = _empty(sum(place.size for place in own.values()))
    for digest, place in own.items():
        joined[place.offset : place.offset + place.size].copy_(arrays[digest])
    return joined


def write(
    group: Group, path: str, states: dict[str, State], tables: list[Listed], note: dict[str, Any]
) -> None:
    """Saves this rank's `states` with the `tables`, and rank 0's `note`. Collective."""
    with group._entry:
        digests: dict[str, list[str]] = {}
        arrays: dict[str, torch.Tensor] = {}
        for name, state in states.items():
            digests[name] = [_digest(array) for array in state.encoded.arrays]
            arrays.update(zip(digests[name], state.encoded.arrays, strict=True))
        places: dict[str, _Place] = {}
        if group.rank == 0:
            _add_places(places, arrays, 0)
        offer = json.dumps(places).encode()
    offers = group._native.all_gather(offer)

    with group._entry:
        places = {digest: _Place(*place) for digest, place in json.loads(offers[0]).items()}
        _add_places(places, arrays, group.rank)
        index = {}
        for name, state in states.items():
            index[name] = {
                "keyword": state.keyword,
                "kind": state.kind,
                "tree": state.encoded.tree,
                "arrays": [places[digest] for digest in digests[name]],
            }
        text = bytearray(json.dumps(index).encode())
        held_index = hold_array(torch.frombuffer(text, dtype=torch.uint8))
        held_arrays = hold_array(_own_bytes(places, arrays, group.rank))
        note_text = json.dumps({"job": _VERSION, "ranks": group.size, **note})
        checkpoint = _native.Checkpoint(group._native, tables)
        group._await_views()
    checkpoint.save(path, note_text, [(_INDEX, held_index.raw), (_ARRAYS, held_arrays.raw)])


def read_note(snapshot: _native.Snapshot, path: str) -> dict[str, Any]:
    note = parse_note(snapshot.note())
    version = note.get("job")
    if not isinstance(version, int):
        raise InvalidInputError(
            f"{path} was not saved by `wholemem.torch.save`: open it with the `load` of the "
            "optimizer, table or graph that saved it"
        )
    if version > _VERSION:
        raise UnsupportedError(
            f"the job in {path} has version {version}, and this release reads up to {_VERSION}: "
            "upgrade wholemem"
        )
    return note


def read_index(group: Group, snapshot: _native.Snapshot, rank: int) -> dict[str, Any]:
    """The entry of each state that `rank` has saved, by name. Collective."""
    with group._entry:
        text = _empty(snapshot.blob_len(_INDEX, rank))
        reads = [Read(rank, 0, hold_array(text).raw)]
    snapshot.read_blob(group._native, _INDEX, reads)
    with group._entry:
        return json.loads(text.numpy().tobytes())


def read_states(
    group: Group, snapshot: _native.Snapshot, entries: dict[str, Any]
) -> dict[str, Encoded]:
    """The states of some `entries` of an index. No two arrays share memory. Collective."""
    with group._entry:
        states = {}
        reads = []
        for name, entry in entries.items():
            arrays = []
            for rank, offset, size in entry["arrays"]:
                arrays.append(_empty(size))
                if size > 0:
                    reads.append(Read(rank, offset, hold_array(arrays[-1]).raw))
            states[name] = Encoded(entry["tree"], arrays)
    snapshot.read_blob(group._native, _ARRAYS, reads)
    return states
