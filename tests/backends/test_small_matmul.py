"""CUDA's kernel for small 16-bit products, and which products it takes."""

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import ops
from minitorch_ut.backends import get_backend
from minitorch_ut.backends.cuda.small_matmul import small_matmul_of
from minitorch_ut.backends.dtypes import BFLOAT16, FLOAT32
from minitorch_ut.core import dispatch
from tests.helpers import assert_close, assert_equal, assert_rounded_once

SHAPES = [(1, 8, 8), (5, 24, 40), (33, 136, 72), (70, 264, 32), (768, 128, 384), (31, 504, 104)]


@pytest.fixture(params=["bfloat16", "float16"])
def matrix(cuda, request, rng):
    """Makes random matrices as views whose surroundings are NaN, so that a stray read shows."""
    if get_backend(cuda).capability < 80:
        pytest.skip("the kernel is used from sm_80 on")

    def make(rows, columns, column_major=False, margin=8):
        if column_major:
            return make(columns, rows, margin=margin).T
        whole = np.full((rows + 2, columns + 2 * margin), np.nan)
        inside = np.s_[1:-1, margin:-margin]
        whole[inside] = rng.standard_normal((rows, columns))
        return mt.tensor(whole, request.param, cuda)[inside]

    return make


@pytest.fixture
def without_cublas(cuda, monkeypatch):
    monkeypatch.setattr(get_backend(cuda), "cublas", None)


def exact(x):
    return x.astype("float64").numpy()


@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize(("height", "inner", "width"), SHAPES)
def test_products_on_cuda(matrix, without_cublas, height, inner, width, column_major):
    a, b = matrix(height, inner), matrix(inner, width, column_major)
    bias, residual = matrix(1, width)[0], matrix(height, width)
    product = exact(a) @ exact(b)
    assert_rounded_once(a @ b, product)

    y, _ = dispatch.run("linear", a, b, bias, None, residual)
    assert_rounded_once(y, product + exact(bias) + exact(residual))

    y, before = dispatch.run("linear", a, b, bias, "gelu", None)
    assert_rounded_once(before, product + exact(bias))
    assert_close(y, exact(ops.gelu(before)), y.dtype)


def test_adding_into_a_view_on_cuda_changes_nothing_around_it(matrix, without_cublas):
    a, b = matrix(37, 48), matrix(48, 24)
    whole = ops.ones((40, 48), a.dtype, a.device)
    total = whole[1:38, 8:32]
    dispatch.run("accumulate_matmul", total, a, b, updates=[total])
    assert_rounded_once(total, exact(a) @ exact(b) + 1)
    whole[1:38, 8:32] = 1
    assert_equal(whole, np.ones((40, 48)))


def test_rows_that_start_unaligned_on_cuda(matrix):
    a, b = matrix(9, 16, margin=4), matrix(16, 16)
    assert_rounded_once(a @ b, exact(a) @ exact(b))


def test_which_products_it_takes():
    def takes(height, inner, width, dtype=BFLOAT16, a_strides=None):
        strides = (2 * width, 2), a_strides or (2 * inner, 2), (2 * width, 2)
        return small_matmul_of(dtype, (height, width), inner, strides, 132) is not None

    assert takes(768, 128, 512)
    assert takes(1, 8, 8)
    assert not takes(768, 128, 512, FLOAT32)
    assert not takes(16384, 384, 384)
    assert not takes(8, 8192, 8)
    assert not takes(8, 12, 8)
    assert not takes(8, 8, 12)
    assert not takes(8, 8, 8, a_strides=(2, 16))
    assert not takes(8, 8, 8, a_strides=(24, 2))
