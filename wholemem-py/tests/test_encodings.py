"""Encoded tables and float8 from Python. The Rust tests check the bits of each encoding."""

import numpy as np
import pytest
import torch
from ranks import on_ranks

import wholemem as wm
import wholemem.pyg

X = torch.randn(60, 21, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 3, 21)
ALL = torch.arange(60)


def error_bound(encoding):
    """That of the manual, with room for the rounding of float32."""
    greatest = X.abs().amax(1, keepdim=True)
    spread = X.amax(1, keepdim=True) - X.amin(1, keepdim=True)
    bounds = {
        "fp8": torch.maximum(X.abs() / 16, greatest / 458_752),
        "int8": spread / 510,
        "int4": spread / 30,
    }
    return bounds[encoding] + 1e-6 * greatest


@on_ranks("0", "0011")
def test_every_constructor_encodes(group, folder):
    wm.Table.from_array(X).export_npy(folder / "x.npy")
    wm.Table.from_array(X).save(folder / "plain")
    for encoding, row_bytes in [("fp8", 32), ("int8", 32), ("int4", 24)]:
        scattered = wm.Table(X.shape, encoding=encoding)
        scattered[ALL] = X.to(group.device)
        rows = scattered[ALL].cpu()
        assert ((rows - X).abs() <= error_bound(encoding)).all()
        scattered.save(folder / encoding)
        tables = [
            wm.Table.from_array(X.to(group.device), encoding=encoding),
            wm.Table.from_local(X.chunk(group.size)[group.rank], encoding=encoding),
            wm.Table.from_blocks(iter(X.split(7)), X.shape, encoding=encoding),
            wm.Table.from_table(wm.Table.from_array(X), encoding=encoding),
            wm.Table.from_files(folder / "x.npy", encoding=encoding),
            wm.Table.open(folder / "x.npy", encoding=encoding),
            wm.Table.load(folder / "plain", encoding=encoding),
            wm.Table.load(folder / encoding),
        ]
        for table in tables:
            assert (table.encoding, table.row_bytes) == (encoding, row_bytes)
            assert table.dtype == "float32" and encoding in repr(table)
            assert torch.equal(table[ALL].cpu(), rows)
        own = np.concatenate(list(scattered.local_blocks(4)))
        assert np.array_equal(own, rows[scattered.local_ids()])
        decoded = wm.Table.from_table(scattered, encoding="plain")
        assert decoded.encoding is None and torch.equal(decoded[ALL].cpu(), rows)


def test_fp8_rows_are_torch_s_float8_times_a_scale(group):
    scale = X.abs().amax(1, keepdim=True) / 448
    expected = (X / scale).to(torch.float8_e4m3fn).float() * scale
    table = wm.Table.from_array(X, encoding="fp8", dtype="bfloat16")
    assert torch.equal(table[ALL].cpu(), expected.bfloat16())
    assert torch.equal(table.gather(ALL, dtype="float32").cpu(), expected)


def test_what_an_encoded_table_cannot_do_is_refused(group):
    table = wm.Table.from_array(X, encoding="int8")
    embedding = wm.torch.EmbeddingBag.from_table(table)
    refusals = {
        "cannot be trained": lambda: wm.torch.SGD(embedding, lr=0.1),
        "no scatter-add": lambda: table.scatter_add([0], 1.0),
        "no views": table.local,
        "no wire dtype": lambda: wm.Table.from_array(X, encoding="fp8", wire="bfloat16"),
        "none of plain, fp8, int8, int4": lambda: wm.Table.from_array(X, encoding="int2"),
        "float dtype": lambda: wm.Table.from_array(ALL, encoding="int8"),
        "row 5 holds NaN": lambda: wm.Table.from_array(
            X.index_fill(0, ALL[5:7], torch.nan), encoding="int4"
        ),
    }
    for words, call in refusals.items():
        with pytest.raises(wm.Error, match=words):
            call()
    assert embedding.requires_grad_(False)(ALL.view(6, 10)).shape == (6, 21)

    with pytest.raises(wm.UnsupportedError, match="cannot be trained"):
        wm.torch.SGD(embedding, lr=0.1)
    model = torch.nn.ModuleList([embedding, wm.torch.EmbeddingBag(10, 4)])
    assert len(wm.torch.SGD(model, lr=0.1).param_groups[0]["params"]) == 1


def test_a_scatter_in_pieces_is_refused_whole(group):
    table = wm.Table((1_500_000, 2), encoding="int8")
    values = np.ones(table.shape, np.float32)
    values[1_400_000, 1] = np.inf
    with pytest.raises(wm.InvalidInputError, match="position 1400000 holds inf"):
        table[:] = values
    assert not table[:].any()

    wide = wm.Table((400_000, 64), encoding="int8")
    wide.scatter(np.full(300_000, -1), np.nan, padding=True)


def test_a_feature_store_encodes_only_rows_of_floats(group):
    store = wm.pyg.FeatureStore(encoding="int4", wire="bfloat16")
    attributes = {"x": X, "y": ALL, "target": X[:, 0]}
    for name, values in attributes.items():
        store[None, name, None] = values
    exact = [torch.equal(store[None, name, ALL].cpu(), each) for name, each in attributes.items()]
    assert exact == [False, True, True]


def test_a_plain_table_holds_float8(group, tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).view(32, 8)
    values = codes.view(torch.float8_e4m3fn)
    ids = torch.arange(32)
    wm.Table.from_array(values).save(tmp_path)
    table = wm.Table.load(tmp_path)
    assert table.dtype == torch.float8_e4m3fn
    assert torch.equal(table[ids].view(torch.uint8).cpu(), codes)
    assert torch.equal(table.local().view(torch.uint8).cpu(), codes)
    np.testing.assert_array_equal(table[:], values.float())
    np.testing.assert_array_equal(
        table.pool(ids.view(16, 2)).cpu(), values.float().view(16, 2, 8).sum(1)
    )

    small = X[:32, :8].to(group.device)
    table[ids] = small
    assert torch.equal(table[ids].float(), small.to(torch.float8_e4m3fn).float())
