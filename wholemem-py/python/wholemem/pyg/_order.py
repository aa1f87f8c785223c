"""Which of its inputs each of a rank's batches has, and the seeds of its random choices."""

import hashlib
import math

import torch


def derive(*parts: int | str) -> int:
    """A seed of 63 bits that depends on all of `parts`."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*parts))


class Division:
    """Cuts `count` inputs into batches, and deals them to the ranks in rounds.

    The inputs that do not fill a round are shared evenly. If they are too few to give each rank
    one, the round before is shared with them.
    """

    def __init__(self, count: int, size: int, drop_last: bool, rank: int, ranks: int) -> None:
        self.count = count
        self.size = size
        self.rank = rank
        self.ranks = ranks
        whole_rounds, rest = divmod(count, size * ranks)
        self.rounds = whole_rounds if drop_last else math.ceil(count / (size * ranks))
        if not drop_last and 0 < rest < ranks and whole_rounds > 0:
            whole_rounds -= 1
        self._whole_batches = whole_rounds * ranks

    def number(self, index: int) -> int:
        """The number, among the batches of all ranks, of this rank's batch `index`."""
        return index * self.ranks + self.rank

    def places(self, index: int) -> slice:
        """The places of that batch's inputs in the epoch's order."""
        number = self.number(index)
        return slice(self._start(number), self._start(number + 1))

    def _start(self, number: int) -> int:
        if number <= self._whole_batches:
            return number * self.size
        first = self._whole_batches * self.size
        later_batches = self.rounds * self.ranks - self._whole_batches
        share = (number - self._whole_batches) * (self.count - first)
        return first + math.ceil(share / later_batches)

    def usual_size(self) -> int:
        """That of this rank's first batch."""
        first = self.places(0) if self.rounds else slice(0, 0)
        return int(first.stop - first.start)
