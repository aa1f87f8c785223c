"""What both loaders have in common."""

import abc
import functools
import hashlib
import json
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch_geometric.sampler import NumNeighbors

from .. import _native
from .._arguments import natural
from .._collective import NO_PEERS
from .._errors import InvalidInputError, MismatchError
from .._graph import Graph
from .._group import Group
from .._init import init, lone_group, open_default
from .._sample import sampling
from ._batches import Assembler
from ._calibration import Probes, Windows
from ._copies import Copies, Placement
from ._draws import Draws, RandomSeeds, Recipe
from ._epoch import JOIN_ADVICE, Epoch, Parts, Position
from ._graph_store import DrawnBy
from ._inputs import Inputs
from ._options import Options, as_transform
from ._order import Division
from ._outputs import FixedOutputs, Outputs
from ._overlap import InStream, OnThread, Overlap
from ._padding import MAX_PADDED_HOPS, Sizes
from ._peers import Peers
from ._readers import POOLED, Reader, TableReader, reader_for
from ._sources import as_source
from ._values import Owner

# How much of a calibration is due.
_NONE, _SIZES, _CACHES_TOO = range(3)


class _Loader(abc.ABC):
    def __init__(self, data: Any, num_neighbors: Any, given: dict[str, Any]) -> None:
        options = Options.checked(given)
        source = as_source(data)
        groups = source.groups()
        team = _team(options.split, groups)
        copies = Copies(_own_group(groups), Placement(options.location, options.cache))
        graph = source.build_graph(DrawnBy(options.weight_attr, options.time_attr), copies)
        self._data = data
        self._source = source
        self._copies = copies
        self._options = options
        self._graph = graph

        with team._entry if team else NO_PEERS:
            inputs = self._inputs()
            draws = _sampling(graph, num_neighbors, options)
            self._seed = _own_seed(options)
            self._overridden = self._names_of_fields(inputs)
            self._readers = self._make_readers()
            self._check_placement_is_used()
        rank, ranks = (team.rank, team.size) if team else (0, 1)
        division = Division(len(inputs), options, rank, ranks)
        if team:
            self._seed = _agree_to_split(team, self._seed, inputs, options)
        self._recipe = Recipe(graph, draws, inputs, division, options)

        self._position = Position()
        self._windows: Windows | None = None
        self._calibrated_for: list[Hashable] | None = None
        self._sizes: Sizes | None = None
        self._fixed = FixedOutputs(graph.group.device)
        self._idle: dict[Hashable, _native.Lookahead] = {}

    @abc.abstractmethod
    def _inputs(self) -> Inputs: ...

    def _names_of_fields(self, inputs: Inputs) -> set[tuple[Owner, str]]:
        """The attributes of the data that batches have their own of."""
        start = inputs.start(torch.empty(0, dtype=torch.int64), seed=0)
        names = set(start.fields)
        if self._options.disjoint or not self._source.is_typed:
            names |= {(node_type, "batch") for node_type in self._graph._nodes_by_type}
        return names

    def _make_readers(self) -> list[Reader]:
        """One for each attribute that the data has now."""
        pooling = self._options.pool_last_hop
        overridden = self._overridden
        if not self._source.is_typed:
            names = {name for _, name in overridden}
            entries = [entry for entry in self._source.entries() if entry.name not in names]
        else:
            entries = [entry for entry in self._source.entries() if entry[:2] not in overridden]
        readers = [reader_for(entry, pooling, self._copies) for entry in entries]
        if pooling and not any(reader.pooling for reader in readers):
            raise InvalidInputError(f"`pool_last_hop` pools `{POOLED}`, which no nodes have")
        return readers

    def _check_placement_is_used(self) -> None:
        if self._copies.graph_copy is None and self._copies.placement != Placement():
            raise InvalidInputError(
                "`location` and `cache` are for plain tensors: give them to the stores"
            )
        if self._options.cache is not None and not self._copies.has_features:
            raise InvalidInputError(
                "`cache` is for features that are plain tensors, and the data has none: give it "
                "to their table"
            )

    @property
    def data(self) -> Any:
        return self._data

    @property
    def batch_size(self) -> int:
        return self._options.batch_size

    @property
    def drop_last(self) -> bool:
        return self._options.drop_last

    @property
    def transform(self) -> Any:
        return self._options.transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        self._options.transform = as_transform(transform)

    @property
    def dataset(self) -> range:
        """The positions of the inputs, as in PyG."""
        return range(len(self._recipe.inputs))

    @property
    def window(self) -> int | None:
        """The batches in a window. If none was given, it is known once an epoch has begun."""
        return self._options.window if self._windows is None else self._windows.size

    def __len__(self) -> int:
        return self._recipe.division.rounds

    def __iter__(self) -> Iterator[Any]:
        try:
            return self._begin_epoch()
        except MismatchError as error:
            error.add_note(JOIN_ADVICE)
            raise

    def _begin_epoch(self) -> Epoch:
        self._readers = readers = self._make_readers()
        tables = [reader for reader in readers if isinstance(reader, TableReader)]
        self._lend_memory(tables)
        peers = Peers(self._graph, readers)
        overlap = self._overlap()
        position = self._advance(peers)
        seeds = self._random_seeds(peers)
        with overlap.ahead():
            windows = self._calibrate([each for each in tables if _is_slow(each)], seeds, peers)

        left_out = self._overridden | {reader.key for reader in readers}
        outputs = self._fixed if self._options.pad else Outputs(self._graph.group.device)
        template = self._source.template(outputs, left_out)
        parts = Parts(
            draws=Draws(self._recipe, seeds, position.epoch),
            assembler=Assembler(template, readers, self._options, self._fixed),
            readers=tables,
            windows=windows,
            sizes=self._sizes,
            peers=peers,
            overlap=overlap,
            give_back=functools.partial(_give_back, self._idle, tables),
        )
        return Epoch(parts, position, len(self))

    def _lend_memory(self, readers: list[TableReader]) -> None:
        for reader in readers:
            reader.lookahead = self._idle.get((reader.key, reader.table), reader.lookahead)
        self._idle.clear()

    def _overlap(self) -> Overlap:
        gpu = self._graph.group._gpu
        if gpu is not None:
            return InStream(gpu)
        # Collective calls stay on the caller's thread.
        return Overlap() if self._graph._native.needs_peers() else OnThread()

    def _advance(self, peers: Peers) -> Position:
        """The position of a new iterator. Ranks that need each other get the same epoch."""
        epoch = self._position.epoch
        batch = self._position.batch
        if self._position.is_begun:
            epoch += 1
            batch = 0
        agreed = peers.maximum("epoch", epoch)
        self._position = Position(agreed, batch if agreed == epoch else 0, is_begun=True)
        return self._position

    def _random_seeds(self, peers: Peers) -> RandomSeeds:
        if self._options.method != "labor":
            return RandomSeeds(self._seed, self._seed)
        return RandomSeeds(self._seed, peers.maximum("seed", self._seed))

    def _calibrate(self, slow: list[TableReader], seeds: RandomSeeds, peers: Peers) -> Windows:
        """Samples a few batches, if the tables are new to the loader or a cache still learns."""
        tables: list[Hashable] = [(reader.key, reader.table) for reader in slow]
        due = _NONE if tables == self._calibrated_for else _SIZES
        if any(reader.table._native.cache_is_learning() for reader in slow):
            due = _CACHES_TOO
        due = peers.maximum("calibration", due)
        if due == _NONE and self._windows is not None:
            return self._windows
        probes = Probes(self._recipe, seeds, peers)
        if due == _CACHES_TOO:
            probes.warm_caches(slow)
        if self._options.pad:
            sizes = probes.padded_sizes()
            self._sizes = self._sizes or sizes
        self._windows = probes.windows(slow)
        self._calibrated_for = tables
        return self._windows

    def _terms(self) -> dict[str, int]:
        """What a state holds for only."""
        division = self._recipe.division
        return {
            "inputs": division.count,
            "batch_size": division.size,
            "ranks": division.ranks,
            "shuffle": int(self._options.shuffle),
        }

    def state_dict(self) -> dict[str, int]:
        """The seed, the epoch, and the batches of it that have been taken."""
        position = self._position
        return {
            "seed": self._seed,
            "epoch": position.epoch,
            "batch": position.batch,
            **self._terms(),
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Has the next loop go on where `state_dict` was called.

        Between epochs, the batch size and the number of ranks may differ.
        """
        if not isinstance(state, Mapping) or state.keys() != self.state_dict().keys():
            raise InvalidInputError("`state` must come from a loader's `state_dict`")
        seed, epoch, batch = (natural(state[name], name) for name in ("seed", "epoch", "batch"))
        for name, own in self._terms().items():
            if batch > 0 and state[name] != own:
                raise InvalidInputError(
                    f"the state was saved within an epoch with `{name}` at {state[name]}, but this "
                    f"loader has {own}"
                )
        self._seed = seed
        self._position = Position(epoch, batch)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def _is_slow(reader: TableReader) -> bool:
    return reader.table._native.has_slow_rows()


def _give_back(idle: dict[Hashable, _native.Lookahead], readers: list[TableReader]) -> None:
    idle.update({(reader.key, reader.table): reader.lookahead for reader in readers})


def _team(split: bool | Group, groups: list[Group]) -> Group | None:
    """The ranks that divide the inputs. The data's `groups` may be only nodes of them."""
    if isinstance(split, Group):
        return split
    if not split:
        return None
    known = [group for group in (open_default(), *groups) if group is not None]
    return max(known, key=lambda group: group.size) if known else init()


def _own_group(groups: list[Group]) -> Group:
    """This rank alone, on the device of the data's tables."""
    devices = {group.device for group in groups}
    if len(devices) > 1:
        raise InvalidInputError(
            f"the data's tables and graph are on {' and '.join(sorted(devices))}"
        )
    return lone_group(groups[0] if groups else None)


def _own_seed(options: Options) -> int:
    if options.seed is not None:
        return options.seed
    random = options.generator
    device = "cpu" if random is None else random.device
    return int(torch.randint(2**62, (), generator=random, device=device))


def _sampling(graph: Graph, num_neighbors: Any, options: Options) -> _native.Sampling:
    """Checked against the graph."""
    if isinstance(num_neighbors, Mapping | NumNeighbors):
        if not isinstance(num_neighbors, NumNeighbors):
            num_neighbors = NumNeighbors(dict(num_neighbors))
        is_typed = isinstance(graph.num_edges, dict)
        try:
            num_neighbors = num_neighbors.get_values(graph._edge_types if is_typed else None)
        except ValueError as cause:
            raise InvalidInputError(f"`num_neighbors`: {cause}") from None
    draws: Any = {"weighted": options.weight_attr is not None, "disjoint": options.disjoint}
    if options.time_attr is not None:
        draws["temporal"] = options.temporal_strategy
    checked = sampling(num_neighbors, 0, options.replace, options.method, draws)
    hops = graph._native.check_sampling(checked)
    if options.pool_last_hop and hops == 0:
        raise InvalidInputError("`pool_last_hop` needs a hop, but `num_neighbors` is empty")
    if options.pad and hops > MAX_PADDED_HOPS:
        raise InvalidInputError(f"`pad=True` takes {MAX_PADDED_HOPS} hops at most, not {hops}")
    return checked


def _agree_to_split(group: Group, seed: int, inputs: Inputs, options: Options) -> int:
    """Checks that all ranks divide the same inputs alike, and gives rank 0's seed. Collective."""
    digest = hashlib.blake2b()
    for tensor in inputs.tensors:
        digest.update(tensor.contiguous().numpy())
    terms = {
        "inputs": f"{len(inputs)} with the hash {digest.hexdigest()[:8]}",
        **{name: getattr(options, name) for name in ("batch_size", "shuffle", "drop_last", "seed")},
    }
    offers = [
        json.loads(each) for each in group._native.all_gather(json.dumps([seed, terms]).encode())
    ]
    first_seed, first_terms = offers[0]
    for rank, (_, other) in enumerate(offers):
        for name in terms:
            if other[name] != first_terms[name]:
                raise MismatchError(
                    f"`split=True` needs the same `{name}` on every rank, but rank 0 has "
                    f"{first_terms[name]} and rank {rank} has {other[name]}"
                )
    return int(first_seed)
