"""A list of every hand-written kernel, with template instances that the back end launches.

`make kernels` compiles them all. Given only a kernel's name, the inspector shows its first
instance.
"""

import functools
import itertools
import re

from minitorch_ut.backends.cuda.chains import Chain
from minitorch_ut.backends.cuda.compiler import instance_of
from minitorch_ut.backends.dtypes import BFLOAT16, FLOAT16, FLOAT32
from minitorch_ut.backends.options import Link

# The instances in each file. `T` stands for each of bf16, f16 and float, and `P` for the number of
# them that make 16 bytes.
PATTERNS = {
    "cached_attention.cu": [
        "cached_attention<bf16, 64, 8, 8, false>",
        "cached_attention<float, 64, 4, 16, false>",
        "cached_attention<T, 5, 1, 8, true>",
    ],
    "chain_sums.cu": ["sum_partials"],
    "elementwise.cu": [
        "elementwise<op_add, 1, float, T, T, T, Number>",
        "elementwise<op_copy, 6, float, i64, T, Number, Number>",
        "elementwise<op_copy, 1, u8, T, u8, Number, Number>",
        "elementwise<op_copy, 1, double, T, double, Number, Number>",
        "elementwise<op_where, 2, float, T, bool, T, Number>",
        "elementwise<op_invert, 1, bool, bool, bool, Number, Number>",
        "elementwise_by_packs<op_add, 2, float, T, T, T, Number>",
        "elementwise_by_packs<op_where, 1, double, i64, bool, double, Number>",
    ],
    "embedding.cu": [
        "gather<short, 8, int>",
        "gather<i64, 1, u8>",
        "scatter_add<float, T, int>",
        "scatter_add<float, T, int, 4>",
        "scatter_add<double, double, i64>",
        "scatter_add_in_order<float, T, int>",
    ],
    "flash_attention.cu": [
        *(
            f"{name}<{template}>"
            for name in ("attention", "query_gradients", "key_gradients")
            for template in ("0, 0, bf16, 1", "1, 1, f16, 1", "0, 1, bf16, 2", "0, 2, f16, 1")
        ),
        "document_spans<i64>",
    ],
    "losses.cu": [
        "count_targets<int>",
        "cross_entropy<T, P, 1024, int, 0>",
        "cross_entropy<T, 1, 32, i64, 1>",
        "squared_error<T, float, 4>",
        "mean_loss",
    ],
    "optimizers.cu": [
        "square_sums",
        "begin_step",
        *(f"{name}<{kind}>" for name in ("sgd", "adamw") for kind in ("bf16, 0", "f16, 1")),
    ],
    "pooling.cu": [f"{x}<T, {pack}>" for x in ("pooling", "pooling_backward") for pack in "P1"],
    "random.cu": [
        "next_keys",
        *(f"{name}<{real}>" for name in ("uniform", "normal") for real in ("float", "double")),
    ],
    "short_attention.cu": [f"head_gradients<{x}>" for x in ("0, 0, bf16", "1, 1, f16")],
    "small_matmul.cu": [f"small_matmul<{x}>" for x in ("bf16, 0, 4", "bf16, 1, 2", "f16, 0, 8")],
    "softmax.cu": ["softmax<T, float, 32>", "softmax<T, T, 256>", "softmax_backward<T, float, 32>"],
    "sorting.cu": [f"sort_step<{name}>" for name in ("float", "u8", "i64")],
    "timing.cu": ["spin"],
}


def _mlp(*sizes: int, activation: str = "relu") -> tuple[Link, ...]:
    links = [
        Link(inputs, outputs, True, activation) for inputs, outputs in itertools.pairwise(sizes)
    ]
    return *links[:-1], links[-1]._replace(activation=None)


# These include the longest and the widest chains that fit, which are the likeliest to spill.
CHAINS = [
    Chain(_mlp(4, 2, 4), FLOAT32),
    Chain(_mlp(*[16] * 8), FLOAT32),
    Chain(_mlp(*[16] * 5, activation="gelu_exact"), FLOAT32),
    Chain(_mlp(32, 64, 64, 64, 64, 4), BFLOAT16),
    Chain(_mlp(3, 128, 128, 128, 128, 3), BFLOAT16),
    Chain(_mlp(*[64] * 6, activation="gelu"), BFLOAT16),
    Chain(_mlp(3, 128, 128, 128, 128, 3), FLOAT16),
    Chain(_mlp(*[64] * 6, activation="gelu"), FLOAT16),
]


@functools.cache
def instances() -> list[tuple[str, str]]:
    """Every (file, instance), with the patterns expanded."""
    found = [
        (file, re.sub(r"\bP\b", pack, re.sub(r"\bT\b", real, pattern)))
        for file, patterns in PATTERNS.items()
        for pattern in patterns
        for real, pack in (("bf16", "8"), ("f16", "8"), ("float", "4"))
    ]
    found += [
        instance_of(*chain.kernel(backward)) for chain in CHAINS for backward in (False, True)
    ]
    return list(dict.fromkeys(found))


def runs_on(file: str, instance: str, arch: str) -> bool:
    """Whether `arch` can run it. Tensor-core kernels need sm_75 for float16, and sm_80 for bf16."""
    capability = int(re.sub(r"\D", "", arch))
    if file == "short_attention.cu":
        return capability == 90
    needs_tensor_cores = file in ("chain_mma.cu", "flash_attention.cu", "small_matmul.cu")
    return not needs_tensor_cores or capability >= (80 if "bf16" in instance else 75)
