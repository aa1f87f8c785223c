"""A job's checkpoint that is damaged, does not fit, or fails on one rank."""

import argparse
import fcntl

import numpy as np
import pytest
import torch
from jobs import Job, assert_same
from ranks import on_ranks
from torch import nn

import wholemem as wm


class Counter:
    """An object that can be made to fail."""

    def __init__(self, count, fails=False):
        self.count = count
        self.fails = fails

    def state_dict(self):
        if self.count is None:
            raise KeyError("no count")
        return {"count": self.count}

    def load_state_dict(self, state):
        if self.fails and state["count"] != self.count:
            raise KeyError("not that count")
        self.count = state["count"]


def saved_job(group, folder, **more):
    job = Job(group, seed=1)
    job.train(2)
    wm.torch.save(folder, **job.objects, **more)
    return job


def assert_refused(job, folder, error, words, **replaced):
    before = job.state()
    with pytest.raises(error, match=words):
        wm.torch.load(folder, **{**job.objects, **replaced})
    assert_same(job.state(), before)


@on_ranks("0011")
def test_damage_to_any_file_changes_nothing(group, folder):
    saved_job(group, folder)
    job = Job(group, seed=2)
    job.train(1)
    shards = sorted(folder.glob("*-3.safetensors"))
    assert len(shards) == 6
    for shard in shards:
        whole = shard.read_bytes()
        group.barrier()
        for content in (whole[:-1] + bytes([whole[-1] ^ 1]), whole[:-1], whole):
            if group.rank == 0:
                shard.write_bytes(content)
            group.barrier()
            if content != whole:
                assert_refused(job, folder, wm.FileError, shard.name)


def test_a_checkpoint_that_does_not_fit_changes_nothing(group, tmp_path):
    saved_job(group, tmp_path, epoch=1, labels=wm.Table((4, 2)))
    job = Job(group, seed=2)
    job.train(1)
    parameters = list(job.model.parameters())
    closed = wm.Table((4, 2))
    closed.close()
    for words, replaced in {
        "has no `ema`, only": {"ema": nn.Linear(1, 1)},
        "`dense` is a dense SGD, but .* has a dense AdamW": {"dense": torch.optim.SGD(parameters)},
        r"groups of \[1\] parameters": {"dense": torch.optim.AdamW(parameters[:1])},
        "`schedulers` lacks 'schedulers.1'": {"schedulers": job.schedulers[:1]},
        "`scaler` lacks 'scaler'": {"scaler": None},
        "`epoch` has no state to load into": {"epoch": 0},
        "`epoch` is a tensor, but was not saved as one": {"epoch": torch.zeros(())},
        "has adam for .*, not sgd": {"sparse": wm.torch.SGD(job.model)},
        r"in the shape \[4, 2\], not \[4, 3\]": {"labels": wm.Table((4, 3))},
        "closed": {"labels": closed},
    }.items():
        assert_refused(job, tmp_path, wm.Error, f"(?i){words}", **replaced)

    wider = Job(group, seed=2, width=3)
    assert_refused(wider, tmp_path, wm.InvalidInputError, r"`model.head.weight` has the shape \(3")
    shorter = Job(group, seed=2, rows=49)
    assert_refused(shorter, tmp_path, wm.InvalidInputError, "`model.rows` has 49 rows.*shrink")
    job.model.norm.running_mean = torch.zeros(3, device=group.device)
    assert_refused(job, tmp_path, wm.InvalidInputError, "(?s)`model` does not take.*running_mean")
    job.model.more = nn.Buffer(torch.zeros(1))
    assert_refused(job, tmp_path, wm.InvalidInputError, "`model` has 'more', which the checkpoint")
    assert_refused(job, tmp_path / "absent", wm.FileError, "wholemem.json")


@on_ranks("0011")
def test_a_failure_on_one_rank_reaches_all_and_changes_nothing(group, folder):
    for ranks in (group, group.split(group.rank % 2)):
        path = folder / f"{ranks.size}-{group.rank % 2 if ranks.size == 2 else 0}"
        saved = saved_job(ranks, path, counter=Counter(1), epoch=1)
        odd_one = ranks.rank == 1
        for words, bad in [
            ("no count", Counter(None)),
            ("pickle", object()),
            ("mixes", [1, saved.dense]),
        ]:
            with pytest.raises((wm.InvalidInputError, KeyError), match=words):
                wm.torch.save(path, **saved.objects, epoch=bad if odd_one else 2)

        job = Job(ranks, seed=2)
        counter = Counter(5, fails=odd_one)
        assert_refused(job, path, wm.InvalidInputError, "not that count", counter=counter)
        assert counter.count == 5
        assert_refused(job, 7 if odd_one else path, wm.InvalidInputError, "path")
        assert wm.torch.load(path, **job.objects) == {"epoch": 1}
        assert_same(job.state()["tables"], saved.state()["tables"])


def test_a_folder_that_another_job_saves_to_is_busy(group, tmp_path):
    wm.torch.save(tmp_path, epoch=1)
    with open(tmp_path / "wholemem.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(wm.BusyError):
            wm.torch.save(tmp_path, epoch=2)
        assert wm.torch.load(tmp_path) == {"epoch": 1}
    wm.torch.save(tmp_path, epoch=3)
    assert len(list(tmp_path.iterdir())) == 3


def test_what_cannot_be_saved_is_named(group, tmp_path):
    loop = []
    loop.append(loop)
    embedding = wm.torch.Embedding(2, 2)
    for words, value in {
        r"`it\['args'\]\[0\]` is a value of the type Namespace": {"args": [argparse.Namespace()]},
        "a numpy array of object": np.array([None]),
        "contains itself": loop,
        "meta": nn.Linear(1, 1, device="meta"),
        "trained twice": [wm.torch.SGD(embedding), wm.torch.Adam(embedding)],
        "share one group": [embedding, wm.Table(2, group=group.duplicate())],
        "two objects are called `it.1`": {1: embedding, "1": embedding},
    }.items():
        with pytest.raises(wm.InvalidInputError, match=words):
            wm.torch.save(tmp_path, it=value)
    assert not list(tmp_path.iterdir())


def test_each_load_points_to_the_other(group, tmp_path):
    sparse = wm.torch.SGD(wm.torch.Embedding(2, 2))
    sparse.save(tmp_path)
    with pytest.raises(wm.InvalidInputError, match=r"was not saved by `wholemem\.torch\.save`"):
        wm.torch.load(tmp_path, sparse=sparse)
    wm.torch.save(tmp_path, sparse=sparse)
    with pytest.raises(wm.InvalidInputError, match="holds a whole job"):
        sparse.load(tmp_path)
