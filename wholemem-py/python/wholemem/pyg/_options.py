"""The keywords that both loaders take."""

import dataclasses
from typing import Any, Self

import torch

from .._arguments import as_flag, as_text, natural
from .._errors import InvalidInputError, UnsupportedError
from .._group import Group
from .._settings import Cache

# They tune PyG's workers, or promise an order that we do not rely on.
_WITHOUT_NEED = {
    "filter_per_worker",
    "in_order",
    "is_sorted",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "pin_memory_device",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
}
_REFUSED = {
    "batch_sampler": "give the inputs in the order that you want",
    "collate_fn": "use `transform`",
    "custom_cls": "use `transform`",
    "neighbor_sampler": "the loader has its own",
    "sampler": "use `shuffle=True`, and `split=True` to share the inputs among ranks",
    "transform_sampler_output": "use `transform`",
}
_MAX_WINDOW = 1024


def positive(value: Any, what: str, limit: int = 2**63) -> int:
    if isinstance(value, bool) or natural(value, what, limit) == 0:
        raise InvalidInputError(f"{what} must be a whole number from 1 on, not {value!r}")
    return int(value)


def as_transform(value: Any) -> Any:
    if value is not None and not callable(value):
        raise InvalidInputError(f"`transform` must be callable, not {value!r}")
    return value


def _choice(value: Any, what: str, choices: tuple[str, ...]) -> str:
    # PyG has enums for some of these.
    name = getattr(value, "value", value)
    if not isinstance(name, str) or name not in choices:
        raise InvalidInputError(f"{what} is one of {', '.join(choices)}, not {value!r}")
    return name


@dataclasses.dataclass
class Options:
    batch_size: int = 1
    shuffle: bool = False
    drop_last: bool = False
    generator: torch.Generator | None = None
    replace: bool = False
    subgraph_type: str = "directional"
    directed: bool = True
    disjoint: bool = False
    temporal_strategy: str = "uniform"
    time_attr: str | None = None
    weight_attr: str | None = None
    transform: Any = None
    window: int | None = None
    window_bytes: int | None = None
    pad: bool = False
    pool_last_hop: str | None = None
    split: bool | Group = False
    seed: int | None = None
    method: str = "uniform"
    labor_span: int = 8
    location: str | None = None
    cache: Cache | None = None

    @classmethod
    def checked(cls, given: dict[str, Any]) -> Self:
        known = {field.name for field in dataclasses.fields(cls)}
        for name in sorted(given.keys() - known - _WITHOUT_NEED):
            if name not in _REFUSED:
                raise InvalidInputError(f"the loader has no argument `{name}`")
            if given[name] is not None:
                raise UnsupportedError(f"the loader does not take `{name}`: {_REFUSED[name]}")
        options = cls(**{name: given[name] for name in given.keys() & known})
        options._check_each()
        options._check_together()
        return options

    def _check_each(self) -> None:
        for name in ("shuffle", "drop_last", "replace", "directed", "disjoint", "pad"):
            setattr(self, name, as_flag(getattr(self, name), f"`{name}`"))
        if not isinstance(self.split, Group):
            self.split = as_flag(self.split, "`split`")
        for name in ("time_attr", "weight_attr"):
            if getattr(self, name) is not None:
                as_text(getattr(self, name), f"`{name}`")
        self.batch_size = positive(self.batch_size, "`batch_size`")
        self.labor_span = positive(self.labor_span, "`labor_span`")
        if self.window is not None:
            self.window = positive(self.window, "`window`", _MAX_WINDOW + 1)
        if self.window_bytes is not None:
            self.window_bytes = natural(self.window_bytes, "`window_bytes`", 2**63)
        if self.seed is not None:
            self.seed = natural(self.seed, "`seed`")
        self.subgraph_type = _choice(
            self.subgraph_type, "`subgraph_type`", ("directional", "bidirectional", "induced")
        )
        self.temporal_strategy = _choice(
            self.temporal_strategy, "`temporal_strategy`", ("uniform", "last")
        )
        self.method = _choice(self.method, "`method`", ("uniform", "labor"))
        if self.pool_last_hop is not None:
            self.pool_last_hop = _choice(self.pool_last_hop, "`pool_last_hop`", ("mean", "sum"))
        self.transform = as_transform(self.transform)
        if not isinstance(self.generator, torch.Generator | None):
            raise InvalidInputError(f"`generator` must be torch's, not {self.generator!r}")

    def _check_together(self) -> None:
        if self.subgraph_type == "induced" or not self.directed:
            raise UnsupportedError(
                "the loader does not take `subgraph_type='induced'` or `directed=False`: "
                "'bidirectional' is the nearest that it has"
            )
        if self.subgraph_type == "bidirectional" and (self.pad or self.pool_last_hop):
            raise UnsupportedError(
                "`pad` and `pool_last_hop` need each hop's edges, which "
                "`subgraph_type='bidirectional'` mixes"
            )
        if self.temporal_strategy == "last" and self.time_attr is None:
            raise InvalidInputError("`temporal_strategy='last'` needs a `time_attr`")
        if self.seed is not None and self.generator is not None:
            raise InvalidInputError("give either a `seed` or a `generator`")
        self.disjoint |= self.time_attr is not None
