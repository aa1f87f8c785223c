"""A state as JSON and raw arrays, in place of a pickle.

None, bools, ints, finite floats, strings and lists are themselves in JSON. Any other value is an
object whose "type" says what it is. Only the types named here are ever made from a file.
"""

import collections
import math
import pathlib
from typing import Any, NamedTuple

import numpy as np
import torch

from .._errors import InvalidInputError

_COLLECTIONS: dict[str, type] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "Size": torch.Size,
}
_MAPPINGS: dict[str, type] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_MAX_DEPTH = 100


class Encoded(NamedTuple):
    tree: Any
    arrays: list[torch.Tensor]
    """Flat and of uint8. The tree refers to them by position."""


def encode(value: Any, name: str) -> Encoded:
    """`name` is what an error calls `value`. The arrays may share their memory with it."""
    encoder = _Encoder(name)
    return Encoded(encoder.encode(value, ()), encoder.arrays)


def decode(encoded: Encoded, gpu: torch.device | None) -> Any:
    """The value, with those tensors on `gpu` that were saved from one."""
    return _Decoder(encoded.arrays, gpu).decode(encoded.tree)


class _Encoder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.arrays: list[torch.Tensor] = []

    def encode(self, value: Any, keys: tuple[Any, ...]) -> Any:
        """`keys` lead from the top to `value`."""
        if len(keys) > _MAX_DEPTH:
            raise self._refusal(keys[:3], "a value that contains itself, or is nested too deeply")
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"type": "float", "text": str(value)}
        if kind is list:
            return self._items(value, keys)
        if kind in _COLLECTIONS.values():
            return {"type": kind.__name__, "items": self._items(value, keys)}
        if kind in _MAPPINGS.values():
            pairs = []
            for key, item in value.items():
                pairs.append([self.encode(key, keys), self.encode(item, (*keys, key))])
            return {"type": kind.__name__, "pairs": pairs}
        if kind is bytes:
            return {"type": "bytes", "array": self._add_bytes(value)}
        if kind is torch.dtype:
            return {"type": "dtype", "text": str(value)}
        if isinstance(value, pathlib.Path):
            return {"type": "Path", "text": str(value)}
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._numpy(value, keys)
        if torch.nn.parameter.is_lazy(value):
            return {"type": "lazy"}
        if kind in (torch.Tensor, torch.nn.Parameter):
            return self._tensor(value.detach(), keys)
        raise self._refusal(keys, f"a value of the type {kind.__name__}")

    def _items(self, items: Any, keys: tuple[Any, ...]) -> list[Any]:
        return [self.encode(item, (*keys, index)) for index, item in enumerate(items)]

    def _numpy(self, value: Any, keys: tuple[Any, ...]) -> dict[str, Any]:
        if value.dtype.kind not in "biufcSUmM":
            raise self._refusal(keys, f"a numpy array of {value.dtype}")
        return {
            "type": "ndarray" if isinstance(value, np.ndarray) else "numpy scalar",
            "dtype": np.asarray(value).dtype.str,
            "shape": list(value.shape),
            "array": self._add_bytes(np.asarray(value).tobytes()),
        }

    def _tensor(self, tensor: torch.Tensor, keys: tuple[Any, ...]) -> dict[str, Any]:
        if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            raise self._refusal(keys, "a meta, quantized or nested tensor")
        if tensor.layout is torch.strided:
            return self._dense(tensor)
        sparse: dict[str, Any] = {"shape": list(tensor.shape)}
        if tensor.layout is torch.sparse_coo:
            sparse.update(type="coo", coalesced=tensor.is_coalesced())
            parts = [tensor._indices(), tensor._values()]
        elif tensor.layout is torch.sparse_csr:
            sparse.update(type="csr")
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        else:
            raise self._refusal(keys, f"a {tensor.layout} tensor")
        return {**sparse, "parts": [self._dense(part) for part in parts]}

    def _dense(self, tensor: torch.Tensor) -> dict[str, Any]:
        # A fused optimizer needs its states in the memory format of their parameters.
        order = list(range(tensor.ndim))
        if not tensor.is_contiguous():
            order.sort(key=tensor.stride, reverse=True)
        stored = tensor.resolve_conj().resolve_neg().permute(order).contiguous()
        flat = stored.as_strided((stored.numel(),), (1,))
        return {
            "type": "tensor",
            "dtype": str(tensor.dtype),
            "shape": list(stored.shape),
            "order": order,
            "gpu": tensor.is_cuda,
            "array": self._add(flat.view(torch.uint8)),
        }

    def _add_bytes(self, data: bytes) -> int:
        return self._add(torch.from_numpy(np.frombuffer(data, np.uint8).copy()))

    def _add(self, array: torch.Tensor) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def _refusal(self, keys: tuple[Any, ...], what: str) -> InvalidInputError:
        place = self.name + "".join(f"[{key!r}]" for key in keys)
        return InvalidInputError(
            f"`{place}` is {what}, which cannot be saved without pickle: use numbers, strings, "
            "tensors and arrays, in plain lists, tuples and dicts"
        )


class _Decoder:
    def __init__(self, arrays: list[torch.Tensor], gpu: torch.device | None) -> None:
        self.arrays = arrays
        self.gpu = gpu

    def decode(self, tree: Any) -> Any:
        if isinstance(tree, list):
            return [self.decode(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        match tree["type"]:
            case kind if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](self.decode(tree["items"]))
            case kind if kind in _MAPPINGS:
                return _MAPPINGS[kind](dict(self.decode(tree["pairs"])))
            case "float":
                return float(tree["text"])
            case "bytes":
                return self.arrays[tree["array"]].numpy().tobytes()
            case "dtype":
                return _DTYPES[tree["text"]]
            case "Path":
                return pathlib.Path(tree["text"])
            case "ndarray":
                return self._numpy(tree)
            case "numpy scalar":
                return self._numpy(tree)[()]
            case "lazy":
                return torch.nn.UninitializedParameter()
            case "tensor":
                return self._dense(tree)
            case "coo":
                indices, values = self.decode(tree["parts"])
                return torch.sparse_coo_tensor(
                    indices,
                    values,
                    tree["shape"],
                    device=values.device,
                    is_coalesced=tree["coalesced"],
                    check_invariants=True,
                )
            case "csr":
                offsets, columns, values = self.decode(tree["parts"])
                return torch.sparse_csr_tensor(
                    offsets,
                    columns,
                    values,
                    tree["shape"],
                    device=values.device,
                    check_invariants=True,
                )
            case kind:
                raise InvalidInputError(f"the checkpoint has a value of the unknown type {kind!r}")

    def _numpy(self, tree: dict[str, Any]) -> Any:
        data = self.arrays[tree["array"]].numpy()
        return np.frombuffer(data, np.dtype(tree["dtype"])).reshape(tree["shape"])

    def _dense(self, tree: dict[str, Any]) -> torch.Tensor:
        stored = self.arrays[tree["array"]].view(_DTYPES[tree["dtype"]]).reshape(tree["shape"])
        if tree["gpu"] and self.gpu is not None:
            stored = stored.to(self.gpu)
        order = tree["order"]
        return stored.permute([order.index(axis) for axis in range(len(order))])
