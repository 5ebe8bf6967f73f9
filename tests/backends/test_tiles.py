"""The CPU's matrix products, for every width of vector.

LLVM cuts or joins vectors to fit, so the code for any processor's registers runs on this one.
"""

import ctypes
import functools
import mmap
import re
import sys

import numpy as np
import pytest
from llvmlite import binding as llvm

import minitorch_ut as mt
from minitorch_ut import layers
from minitorch_ut.backends.cpu import kernels
from minitorch_ut.backends.cpu.codegen import jit
from minitorch_ut.backends.cpu.kernels import gemm, indirect, routines, simd
from tests.helpers import assert_close

TARGETS = {
    "avx512": jit.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"),
    "avx2": jit.Target("x86_64-unknown-linux-gnu", "haswell", "+avx"),
    "sse": jit.Target("x86_64-unknown-linux-gnu", "nehalem", ""),
    "neon": jit.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
}
SIDES = [1, 2, 5, 8, 17, 33, 48, 64, 97, 130, 530, 1100]


@functools.cache
def compiled(emit, name):
    address = jit.load(simd.source(emit, *simd.registers_of(TARGETS[name])))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (emit.__code__.co_argcount - 1))(address)


def address(x):
    return x.ctypes.data if x.size else 0


def multiply(name, out, a, b, addend, bias, relu):
    compiled(gemm.strided_product, name)(
        *out.shape, len(b), address(out), out.strides[0], address(a), *a.strides,
        address(b), *b.strides, address(addend), addend.strides[0], address(bias), relu,
    )  # fmt: skip


def cases(count):
    """Operands, each cut from a larger array, and what the one around `out` should become."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        rows, depth, columns = rng.choice(SIDES, 3)
        rows = 1 if seed % 5 == 0 else rows

        def matrix(height, width, may_transpose=False, rng=rng):
            if may_transpose and rng.random() < 0.5:
                return matrix(width, height).T
            return rng.standard_normal((height + 1, width + 3), np.float32)[:height, 1 : width + 1]

        a, b, out = matrix(rows, depth, True), matrix(depth, columns, True), matrix(rows, columns)
        a /= depth**0.5
        addend, bias = [out[:0], out, matrix(rows, columns)][seed % 3], matrix(seed % 2, columns)
        total = sum((term for term in (addend, bias) if term.size), a.astype(np.float64) @ b)
        expected, relu = out.base.astype(np.float64), seed % 7 < 2
        expected[:rows, 1 : columns + 1] = total.clip(0) if relu else total
        yield out, a, b, addend, bias, relu, expected


@pytest.mark.parametrize("name", TARGETS)
def test_the_strided_product_on_any_shape(name):
    for *operands, expected in cases(80):
        multiply(name, *operands)
        assert_close(operands[0].base, expected)


@pytest.mark.parametrize("name", TARGETS)
def test_the_indirect_product_on_any_shape(name):
    for out, a, b, addend, bias, relu, expected in cases(40):
        out[: len(addend)] = addend
        targets, starts = (np.arange(len(x)) * x.strides[0] for x in (out, a))
        tables = out, targets, a, starts, np.arange(len(b)) * a.strides[1]
        compiled(indirect.indirect_product, name)(
            *out.shape, len(b), *map(address, tables), address(b), *b.strides,
            address(bias), addend.size > 0, relu,
        )  # fmt: skip
        assert_close(out.base, expected)


def test_the_product_by_blas_on_any_shape():
    """Apple's processors choose it."""
    for *operands, expected in cases(40):
        kernels.blas.product(*operands)
        assert_close(operands[0].base, expected)


@pytest.mark.parametrize(("name", "products"), [("avx512", 24), ("avx2", 4 * 12), ("neon", 24)])
def test_the_widest_tile_stays_in_registers(name, products):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    text = simd.source(gemm.strided_product, *simd.registers_of(TARGETS[name]))
    assembly = TARGETS[name].machine().emit_assembly(llvm.parse_assembly(text))
    loops = [x for x in assembly.split("\n.LBB") if len(re.findall("vfmadd|fmla", x)) == products]
    assert loops
    assert not any(re.search(r"mm\d+.*%rsp|%rsp.*mm\d|q\d+, \[sp", loop) for loop in loops)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
@pytest.mark.parametrize("name", TARGETS)
def test_nothing_past_an_operand_is_touched(name):
    """Each ends at a page that faults."""
    rng, protect = np.random.default_rng(0), ctypes.CDLL(None).mprotect

    def fenced(rows, columns, transposed=False):
        if transposed:
            return fenced(columns, rows).T
        size = -(-4 * rows * columns // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.float32, size // 4)
        assert protect(ctypes.c_void_p(address(memory) + size), mmap.PAGESIZE, 0) == 0
        memory[:] = rng.standard_normal(len(memory))
        return memory[-rows * columns :].reshape(rows, columns)

    for case in range(80):
        rows, depth, columns = rng.choice([1, 3, 13, 37, 131], 3).tolist()
        a, b = fenced(rows, depth, case & 1), fenced(depth, columns, case & 2)
        out, addend, bias = fenced(rows, columns), fenced(rows, columns), fenced(1, columns)
        multiply(name, out, a, b, addend, bias, False)
        assert_close(out, a.astype(np.float64) @ b + addend + bias)


@pytest.mark.parametrize("name", ["avx512", "neon"])
def test_attention_and_convolution_at_another_width(name, monkeypatch):
    """Forward and backward, against this processor's own width, which other tests check."""

    def results():
        mt.seed(0)
        rng, found = np.random.default_rng(0), []
        heads = layers.MultiHeadAttention(24, 2, dropout=0.25, causal=True)
        for layer, shape in (heads, (2, 83, 24)), (layers.Conv2d(5, 19, 3), (2, 5, 7, 7)):
            y = layer(mt.tensor(rng.standard_normal(shape, np.float32)))
            found += [y, layer.backward(y), *(x.grad for x in layer.parameters())]
        return [x.numpy() for x in found]

    expected = results()
    monkeypatch.setattr(routines, "registers_of", lambda _: simd.registers_of(TARGETS[name]))
    for module, kernel in (
        (kernels.attention, "forward"),
        (kernels.attention, "backward"),
        (kernels.convolution, "add_partials"),
    ):
        emit = getattr(module, kernel).__wrapped__
        monkeypatch.setattr(module, kernel, routines.threaded_routine(emit))
    for found, wanted in zip(results(), expected, strict=True):
        assert_close(found, wanted)
