"""Which of its inputs each of a rank's batches has, and the seeds of its random choices."""

import hashlib
import math

import torch

from ._options import Options


def derive(*parts: int | str) -> int:
    """A seed of 63 bits that depends on all of `parts`."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*parts))


class Division:
    """Gives each rank a share of `count` inputs, and cuts that into batches.

    The shares depend on neither the seed nor the epoch. So they still cover each input once after
    one rank alone has begun a loop, as it does to look at a batch.
    """

    def __init__(self, count: int, options: Options, rank: int, ranks: int) -> None:
        self.count = count
        self.size = options.batch_size
        self.rank = rank
        self.ranks = ranks
        self._shuffles = options.shuffle
        rounds = count / (self.size * ranks)
        self.rounds = math.floor(rounds) if options.drop_last else math.ceil(rounds)
        if options.shuffle and ranks > 1:
            everything = torch.randperm(count, generator=generator("shares"))
            self._share = everything[rank::ranks].clone()
        else:
            self._share = torch.arange(min(rank, count), count, ranks)

    def order(self, *key: int) -> torch.Tensor:
        """The positions of this rank's inputs, in the order of the epoch that `key` names."""
        if not self._shuffles:
            return self._share
        random = generator(*key, "order", self.rank)
        return self._share[torch.randperm(len(self._share), generator=random)]

    def number(self, index: int) -> int:
        """The number, among the batches of all ranks, of this rank's batch `index`."""
        return index * self.ranks + self.rank

    def places(self, index: int) -> slice:
        """The places of that batch's inputs in the epoch's order."""
        return slice(self._start(index), self._start(index + 1))

    def _start(self, index: int) -> int:
        own = len(self._share)
        # A last batch that would be empty takes half of the one before.
        if 0 < index == self.rounds - 1 and index * self.size == own:
            return own - self.size // 2
        return min(index * self.size, own)

    def usual_size(self) -> int:
        """That of this rank's first batch."""
        return self._start(1)
