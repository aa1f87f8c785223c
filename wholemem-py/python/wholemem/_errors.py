"""The exceptions. Each also derives from the built-in that fits."""


class Error(RuntimeError):
    """The base of all errors. `rank` is the rank at fault, where that can be known."""

    rank: int | None = None


class OutOfRangeError(IndexError, Error):
    """An id or a range lies outside the table."""


class InvalidInputError(ValueError, TypeError, Error):
    """An argument, or the content of a file, is wrong."""


class OutOfMemoryError(MemoryError, Error):
    """The memory could not be had."""


class MismatchError(ValueError, Error):
    """The ranks made different calls."""


class BusyError(Error):
    """Another thread is inside a collective call on the same group."""


class DeadlineError(TimeoutError, Error):
    """A wait reached the group's timeout."""


class PeerLostError(ConnectionError, Error):
    """A peer died, left or failed, or the link to it broke."""


class PoisonedError(Error):
    """An earlier failure left the group unusable."""


class FileError(OSError, Error):
    """The operating system refused, or a file is missing or damaged."""


class DeviceError(Error):
    """CUDA, NVRTC or NCCL failed or is missing."""


class UnsupportedError(ValueError, NotImplementedError, Error):
    """The topology, layout or location does not allow this."""


_BY_KIND: dict[str, type[Error]] = {
    "OutOfRange": OutOfRangeError,
    "InvalidInput": InvalidInputError,
    "OutOfMemory": OutOfMemoryError,
    "Mismatch": MismatchError,
    "Busy": BusyError,
    "Timeout": DeadlineError,
    "PeerLost": PeerLostError,
    "Poisoned": PoisonedError,
    "Io": FileError,
    "Device": DeviceError,
    "Unsupported": UnsupportedError,
}

for _class in (Error, *_BY_KIND.values()):
    _class.__module__ = "wholemem"


def build(kind: str, message: str, rank: int | None) -> Error:
    """The exception for an error of the native module."""
    error = _BY_KIND.get(kind, Error)(message)
    error.rank = rank
    return error


def kind_of(error: BaseException) -> str:
    """The kind under which a rank's own exception reaches its peers."""
    # torch's OutOfMemoryError is no MemoryError.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "OutOfMemory"
    for kind, known in _BY_KIND.items():
        if isinstance(error, known):
            return kind
    return "Io" if isinstance(error, OSError) else "InvalidInput"
