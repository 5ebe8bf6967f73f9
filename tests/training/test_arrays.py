"""`Batches` and `read_idx`."""

import gzip

import numpy as np
import pytest

import minitorch_ut as mt
from tests.helpers import assert_equal, idx_bytes

ROWS = np.arange(10)


def order(batches):
    return np.concatenate([x for x, *_ in batches]).tolist()


def test_each_epoch_has_every_row_once_in_a_seeded_order():
    batches = mt.Batches(ROWS, -ROWS, batch_size=4, seed=1)
    first, second = order(batches), order(batches)
    assert sorted(first) == sorted(second) == list(ROWS) != first != second
    assert [(len(x), (x == -y).all()) for x, y in batches] == [(4, True), (4, True), (2, True)]
    again = mt.Batches(ROWS, batch_size=3, seed=1)
    again.epoch = 1
    assert order(again) == second


def test_without_shuffling_or_the_last_batch():
    batches = mt.Batches(ROWS, batch_size=4, shuffle=False, drop_last=True)
    assert (len(batches), order(batches)) == (2, list(range(8)))


@pytest.mark.parametrize("on_device", [False, True])
def test_the_last_batch_under_capture(device, on_device):
    total, traces = mt.tensor(0.0, device=device), []

    @mt.capture(total)
    def add(x):
        traces.append(len(x))
        total.assign(total + x.sum())

    batches = mt.Batches(mt.tensor(ROWS, device=device) if on_device else ROWS, batch_size=4)
    for _ in range(3):
        for batch in batches:
            add(*batch)
    assert (total.item(), traces) == (3 * 45, [4, 2])


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((ROWS, ROWS[1:]), {}, r"equally many rows, got \(10,\), \(9,\)"),
        ((ROWS, 4), {}, "equally many rows"),
        ((ROWS[:3],), {"drop_last": True}, "3 rows make no batch of 4"),
        ((ROWS,), {"seed": -1}, "seed must be an integer of 0 or more"),
    ],
)
def test_bad_batches(arrays, options, message):
    with pytest.raises(mt.Error, match=message):
        mt.Batches(*arrays, batch_size=4, **options)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("code", "kind"), [(8, "u1"), (11, "i2"), (13, "f4")])
def test_idx(tmp_path, pack, code, kind):
    values = np.arange(24).reshape(2, 3, 4).astype(kind)
    (path := tmp_path / "images.gz").write_bytes(pack(idx_bytes(values, code)))
    assert_equal(found := mt.read_idx(path), values)
    assert (found.dtype, found.flags.writeable) == (kind, True)


WHOLE = idx_bytes(np.arange(200, dtype=np.uint8))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not an IDX file"),
        (b"<!DOCTYPE html>", "is not an IDX file: it starts with b'<!DO'"),
        (WHOLE[:-1], "cut short or damaged .*200 more bytes, found 199"),
        (gzip.compress(WHOLE)[:-20], "cut short or damaged"),
        (bytes([0, 0, 8, 3] + [255] * 12), "cut short or damaged"),
        (WHOLE + b"0", r"more data than its shape, \(200,\), holds"),
    ],
    ids=range(6),
)
def test_a_bad_idx_file_is_named(tmp_path, content, message):
    (path := tmp_path / "labels").write_bytes(content)
    with pytest.raises(mt.Error, match=f"labels .*{message}"):
        mt.read_idx(path)
