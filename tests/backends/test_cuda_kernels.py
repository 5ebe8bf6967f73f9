"""Compiles every CUDA kernel. This needs NVRTC, and no GPU."""

import importlib
import re

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.nvrtc

KERNELS = ROOT / "backends/cuda/kernels"
ARCHITECTURES = ["sm_75", "sm_90"]
# `T` stands for both float and bf16.
INSTANCES = {
    "activations.cu": [
        *(
            f"{name}<T, 4, {kind}>"
            for name in ("activation", "activation_backward")
            for kind in ("relu", "gelu", "gelu_exact", "silu", "sigmoid", "tanh_unit")
        ),
        "add_bias<T, 4, unchanged>",
        "add_bias<T, 1, relu>",
        "swiglu<T, 4>",
        "swiglu_backward<T, 4>",
    ],
    "batch_norm.cu": [
        "centred_sums<T, 4>",
        "finish_moments<T>",
        "batch_norm<T, 4>",
        "batch_norm_backward<T, 4>",
    ],
    "elementwise.cu": [
        "elementwise<op_copy, 6, float, i64, T, Number, Number>",
        "elementwise<op_copy, 1, u8, T, u8, Number, Number>",
        "elementwise<op_copy, 1, double, T, double, Number, Number>",
        "elementwise<op_where, 2, float, T, bool, T, Number>",
        "elementwise<op_invert, 1, bool, bool, bool, Number, Number>",
    ],
    "embedding.cu": [
        "gather<short, 8, int>",
        "gather<i64, 1, u8>",
        "scatter_add<float, T, i64>",
        "scatter_add<double, double, int>",
        "scatter_add_in_order<float, T, int>",
    ],
    "losses.cu": [
        "count_targets<int>",
        "cross_entropy<T, 1, 32, int, 1>",
        "cross_entropy<T, 4, 1024, i64, 0>",
        "mean_loss",
    ],
    "normalization.cu": [
        f"{name}<T, {shape}>"
        for name in ("layer_norm", "layer_norm_backward")
        for shape in ("5, 1, 32, 0", "1024, 4, 32, 1", "8192, 4, 256, 1")
    ],
    "optimizers.cu": ["square_sums", "begin_step", "sgd", "adamw"],
    "pooling.cu": ["pooling<T, 4>", "pooling<bf16, 8>", "pooling_backward<T, 1>"],
    "positions.cu": [
        "rotary<T, 4>",
        "cached_attention<T, 64, 4, 16>",
        "cached_attention<T, 5, 1, 8>",
    ],
    "random.cu": [
        "next_key",
        "dropout<T, 4>",
        *[f"{name}<{real}>" for name in ("uniform", "normal") for real in ("float", "double")],
    ],
    "softmax.cu": [
        "softmax<T, float, 32>",
        "softmax<T, T, 256>",
        "softmax_backward<T, float, 32>",
    ],
    "sorting.cu": ["sort_step<float>", "sort_step<u8>", "sort_step<i64>"],
    "sums.cu": ["sum_rows<T, 1>", "sum_rows<T, 4>"],
}


@pytest.fixture
def compiler():
    return importlib.import_module("minitorch_ut.backends.cuda.compiler")


def test_every_kernel_is_listed():
    for path in KERNELS.glob("*.cu"):
        pattern = r"__global__ void (?:__launch_bounds__\(\w+\)\s+)?(\w+)"
        listed = {instance.partition("<")[0] for instance in INSTANCES[path.name]}
        assert set(re.findall(pattern, path.read_text())) == listed


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("file", INSTANCES)
def test_kernels_compile(compiler, file, arch):
    typed = {re.sub(r"\bT\b", real, x) for x in INSTANCES[file] for real in ("float", "bf16")}
    for instance in sorted(typed):
        assert compiler.compile_kernel(file, instance, arch).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "op", re.findall(r"^DEFINE_OP\((\w+)", (KERNELS / "elementwise.cu").read_text(), re.M)
)
def test_elementwise_ops_compile(compiler, op):
    from minitorch_ut.core.ops.elementwise import BITWISE, FLOAT_VALUED

    types = ["float", "double"] * (op not in BITWISE) + ["u8", "i64"] * (op not in FLOAT_VALUED)
    for name in types:
        instance = f"elementwise<op_{op}, 2, {name}, {name}, {name}, Number, Number>"
        assert compiler.compile_kernel("elementwise.cu", instance, "sm_90").cubin


def test_a_damaged_cache_file_is_compiled_again(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = compiler.cached_kernel("losses.cu", "mean_loss", "sm_90")
    (path,) = tmp_path.rglob("*.kernel")
    path.write_bytes(path.read_bytes()[:-100])
    assert compiler.cached_kernel("losses.cu", "mean_loss", "sm_90") == first
    monkeypatch.setattr(compiler, "compile_kernel", None)
    assert compiler.cached_kernel("losses.cu", "mean_loss", "sm_90") == first
