"""Loading into tables that have grown, or whose sections lie in another order."""

import itertools
import random

import numpy as np
import pytest
import torch
from ranks import on_ranks, placements

import wholemem as wm


class Trained:
    """An embedding of sections with the given `sizes`, or a plain one if their name is None."""

    def __init__(self, sizes, dim=3, **settings):
        ends = itertools.accumulate(sizes.values())
        self.ids = {
            name: range(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)
        }
        self.embedding = wm.torch.Embedding(sum(sizes.values()), dim, **settings)
        self.embedding._sections = None if None in sizes else self.ids
        self.sparse = wm.torch.Adam(self.embedding)

    def step(self):
        self.embedding(torch.arange(len(self.embedding.table))).square().sum().backward()
        self.sparse.step()
        return self

    def arrays(self):
        tables = [self.embedding.table, *self.sparse.states(self.embedding).values()]
        return [table[:] for table in tables]

    def check_load(self, saved, load):
        expected = self.arrays()
        for array, source in zip(expected, saved.arrays(), strict=True):
            for name, ids in saved.ids.items():
                array[self.ids[name][: len(ids)]] = source[ids]
        load()
        for found, array in zip(self.arrays(), expected, strict=True):
            np.testing.assert_array_equal(found, array)


def random_settings(draw, group, rows):
    settings = draw.choice([each for each in placements(group) if each["layout"] != "continuous"])
    cuts = [0, *sorted(draw.choices(range(rows + 1), k=group.size - 1)), rows]
    partitions = [None, wm.RoundRobin(1), wm.RoundRobin(3), np.diff(cuts)]
    return {**settings, "partition": draw.choice(partitions)}


@on_ranks("0", "0011")
def test_sections_keep_their_rows_and_states_wherever_they_move(group, folder):
    draw = random.Random(0)
    for _ in range(15):
        names = draw.choice([[None], ["a", "b"], ["a", "b", "c"]])
        sizes = {name: draw.randint(1, 20) for name in names}
        saved = Trained(sizes, **random_settings(draw, group, sum(sizes.values()))).step()
        wm.torch.save(folder, sparse=saved.sparse)

        draw.shuffle(names)
        grown = {name: sizes[name] + draw.choice([0, 1, 9]) for name in names}
        loaded = Trained(grown, **random_settings(draw, group, sum(grown.values())))
        loaded.check_load(saved, lambda to=loaded: wm.torch.load(folder, sparse=to.sparse))


def test_sections_may_cross_the_blocks_of_a_file(group, tmp_path):
    # A block of 8 MiB holds 32 of these rows.
    saved = Trained({"a": 40, "b": 30}, dim=1 << 16)
    wm.torch.save(tmp_path, model=saved.embedding)
    loaded = Trained({"b": 33, "a": 41}, dim=1 << 16)
    loaded.check_load(saved, lambda: wm.torch.load(tmp_path, model=loaded.embedding))


@on_ranks("0011")
def test_an_optimizers_own_load_places_sections_but_lets_none_grow(group, folder):
    saved = Trained({"a": 5, "b": 7}, partition=wm.RoundRobin(1)).step()
    saved.sparse.save(folder)
    loaded = Trained({"b": 7, "a": 5}, partition=wm.RoundRobin(1))
    loaded.check_load(saved, lambda: loaded.sparse.load(folder))
    for sizes, words in [({"a": 7, "b": 5}, "lets a table grow"), ({None: 12}, "without a name")]:
        with pytest.raises(wm.InvalidInputError, match=words):
            Trained(sizes).sparse.load(folder)
    Trained({None: 12}).sparse.save(folder)
    with pytest.raises(wm.InvalidInputError, match="in the shape"):
        Trained({None: 13}).sparse.load(folder)


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({"a": 4, "b": 9}, "the table 'a' of `model` has 4 rows, but was saved with 5"),
        ({"a": 12}, r"holds the tables \['a'\], but was saved with the tables \['a', 'b'\]"),
        ({"a": 5, "b": 7, "c": 1}, r"holds the tables \['a', 'b', 'c'\]"),
        ({None: 12}, "holds one table without a name"),
    ],
)
def test_a_missing_or_shrunken_section_is_refused(group, tmp_path, sizes, words):
    wm.torch.save(tmp_path, model=Trained({"a": 5, "b": 7}).embedding)
    with pytest.raises(wm.InvalidInputError, match=words):
        wm.torch.load(tmp_path, model=Trained(sizes).embedding)
