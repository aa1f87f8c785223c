"""What programs use of WholeGraph's native module: its start, its end and its enumerations."""

from enum import IntEnum
from typing import Any

from ._left_out import RMM, native_name, refusal

WholeMemoryDataType = IntEnum(
    "WholeMemoryDataType",
    "DtUnknown DtFloat DtHalf DtDouble DtBF16 DtInt DtInt64 DtInt16 DtInt8",
    start=0,
)
WholeMemoryMemoryType = IntEnum(
    "WholeMemoryMemoryType", "MtNone MtContinuous MtChunked MtDistributed MtHierarchy", start=0
)
WholeMemoryMemoryLocation = IntEnum("WholeMemoryMemoryLocation", "MlNone MlDevice MlHost", start=0)
WholeMemoryLogLevel = IntEnum(
    "WholeMemoryLogLevel", "LevFatal LevError LevWarn LevInfo LevDebug LevTrace", start=0
)
WholeMemoryAccessType = IntEnum("WholeMemoryAccessType", "AtNone AtReadOnly AtReadWrite", start=0)
WholeMemoryOptimizerType = IntEnum(
    "WholeMemoryOptimizerType", "OptNone OptSgd OptLazyAdam OptRmsProp OptAdaGrad", start=0
)
WholeMemoryDistributedBackend = IntEnum(
    "WholeMemoryDistributedBackend", "DbNone DbNCCL DbNVSHMEM", start=0
)


def init(*flags: Any, **more: Any) -> None:
    """Does nothing: the first communicator forms the group."""


def finalize() -> None:
    """Closes the shared communicators. torch's process group stays."""
    from .comm import reset_communicators

    reset_communicators()


def is_rmm_enabled() -> bool:
    return False


def set_rmm_enabled(enabled: bool) -> None:
    if enabled:
        raise refusal("set_rmm_enabled(True)", RMM)


def __getattr__(name: str) -> Any:
    return native_name(name)
