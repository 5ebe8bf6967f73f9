"""Our CUDA attention and cuDNN's, each forced in turn, at sizes of several boxes."""

import pytest

import minitorch_ut as mt
from minitorch_ut import ops
from minitorch_ut.backends import get_backend
from minitorch_ut.backends.options import AttentionOptions
from minitorch_ut.core import dispatch
from tests.backends.test_fused_ops import Maker, assert_attention_close, unfuse
from tests.core import test_masks
from tests.core.test_masks import Size, assert_match, both_ways, by_definition, case, placed
from tests.helpers import assert_close, assert_equal

# The axes of the memo tell whose forward ran.
OURS, CUDNNS = 3, 4


@pytest.fixture
def half(cuda):
    """The 16-bit dtype of this card's tensor cores."""
    if get_backend(cuda).capability < 75:
        pytest.skip("needs sm_75")
    return "bfloat16" if get_backend(cuda).capability >= 80 else "float16"


@pytest.fixture
def prefer(cuda, replace_op):
    def choose(whose):
        if whose == CUDNNS and get_backend(cuda).capability < 80:
            pytest.skip("cuDNN's attention needs sm_80")
        replace_op(get_backend(cuda), "_beats_cudnn", lambda *_: whose == OURS)

    return choose


@pytest.mark.parametrize(
    ("queries", "keys", "width"),
    [(1, 3, 8), (1, 200, 64), (64, 64, 32), (70, 130, 40), (333, 333, 64), (67, 200, 104)],
)
@pytest.mark.parametrize(("causal", "shared"), [(False, 6), (True, 6), (True, 2), (False, 1)])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_ours_repeats_and_matches_its_twin(
    cuda, half, prefer, queries, keys, width, causal, shared, dropout, replace_op
):
    prefer(OURS)
    make = Maker(cuda, half, False)
    q, grad = (make.values(3, 6, queries, width) for _ in range(2))
    k, v = (make.values(3, keys, shared, width).swapaxes(1, 2) for _ in range(2))

    def run():
        mt.seed(0)
        return both_ways(q, k, v, grad, causal=causal, dropout=dropout)

    assert ops.attention(q, k, v, causal=causal, dropout=dropout)[1].memo.ndim == OURS
    fused = run()
    for again, first in zip(run(), fused, strict=True):
        assert_equal(again, first.numpy())
    unfuse(replace_op, get_backend(cuda))
    options = AttentionOptions(width**-0.5, causal, dropout)
    assert_attention_close(fused, run(), half, q, k, options)


LONG = Size(520, 520, 64, 100, 4, 2), Size(333, 333, 128, 70)
OF_BOTH = "none", "causal", "window", "key_lengths", "causal+key_lengths"
OF_OURS = "documents", "causal+documents", "causal+key_lengths+holes", "window+scattered+allow+bias"


@pytest.mark.parametrize(
    ("whose", "size", "names"),
    [
        *((whose, size, x) for size in LONG for x in OF_BOTH for whose in (OURS, CUDNNS)),
        *((OURS, size, x) for size in (*LONG, Size(171, 401, 96, 100)) for x in OF_OURS),
        *((OURS, Size(200, 67, 24, 0), x) for x in ("none", "causal")),
    ],
    ids=str,
)
def test_each_takes_its_masks(cuda, half, prefer, whose, size, names):
    prefer(whose)
    inputs, masks, expected = case(size, names)
    tensors = placed(inputs, cuda, half)
    memo = ops.attention(*tensors[:3], **masks)[1].memo
    assert (memo.ndim, memo.dtype) == (whose, "float32")
    assert_match(both_ways(*tensors, **masks), expected, half)


@pytest.mark.parametrize("names", ["window", "key_lengths", "causal+key_lengths"])
@pytest.mark.parametrize("length", [256, 320, 333])
def test_cudnn_takes_very_negative_scores(cuda, half, prefer, length, names, rng):
    prefer(CUDNNS)
    test_masks.test_very_negative_scores(cuda, half, length, names, rng)


@pytest.fixture
def one_pass(cuda, monkeypatch):
    """Chooses Hopper's backward for short sequences, or the two kernels that serve any length."""
    if get_backend(cuda).capability != 90:
        pytest.skip("needs Hopper")
    name = "minitorch_ut.backends.cuda.flash_attention.one_pass_is_quicker"
    asked = []
    yield lambda answer: monkeypatch.setattr(name, lambda *_: asked.append(answer) or answer)
    assert True in asked


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("length", "width"), [(1, 8), (64, 32), (65, 64), (128, 64), (171, 40), (255, 16), (256, 64)]
)
@pytest.mark.parametrize("names", [*OF_BOTH, "causal+documents", "scattered+key_lengths+holes"])
def test_one_pass_takes_its_masks(cuda, one_pass, dtype, length, width, names):
    one_pass(True)
    inputs, masks, expected = case(Size(length, length, width, 70, 3, 3), names)
    assert_match(both_ways(*placed(inputs, cuda, dtype), **masks), expected, dtype)


@pytest.mark.parametrize("length", [40, 128, 200])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_one_pass_repeats_and_matches_two(cuda, one_pass, length, causal, dropout):
    """There are more heads than fit on the GPU at once."""
    q, k, v, grad = (ops.randn((101, 7, length, 64), "bfloat16", cuda) for _ in range(4))
    _, saved = ops.attention(q, k, v, causal=causal, dropout=dropout)
    one_pass(False)
    expected = ops.attention_backward(grad, saved)
    one_pass(True)
    first, second = (ops.attention_backward(grad, saved) for _ in range(2))
    for result, again, wanted in zip(first, second, expected, strict=True):
        assert_equal(again, result.numpy())
        assert_close(result, wanted, "bfloat16")


@pytest.mark.parametrize(("length", "width"), [(64, 32), (131, 64)])
@pytest.mark.parametrize("causal", [False, True])
def test_one_pass_rotates_back_and_sums(cuda, one_pass, length, width, causal):
    one_pass(True)
    make, options = Maker(cuda, "bfloat16", False), AttentionOptions(0.25, causal)
    q, k, v, grad = (make.values(2, 3, length, width) for _ in range(4))
    out, memo = dispatch.run("attention", q, k, v, [None] * 4, None, options)
    inputs = [grad, q, k, v, out.swapaxes(1, 2), memo, [None] * 4, None, options, True, False]
    table, total = make.buffer(2, length, width), ops.ones(9 * width, "float32", cuda)
    fused = dispatch.run("qkv_gradient", inputs, table, total, updates=[total])
    joined = dispatch.run("attention_backward", *inputs)
    assert_close(fused, dispatch.run("rotary", joined, table, 6, -1.0), "bfloat16")
    assert_close(total, 1 + fused.numpy().sum((0, 1), float).ravel(), "float32")


def test_a_grid_longer_than_its_tail(cuda, half, prefer, monkeypatch):
    prefer(OURS)
    inputs, masks, expected = case(LONG[0], "causal")
    # Four of the twelve query heads then take turns, and four of the six that they share.
    monkeypatch.setattr("minitorch_ut.backends.cuda.flash_attention.TAIL_BOXES", 1)
    monkeypatch.setattr(get_backend(cuda), "processors", 36)
    assert_match(both_ways(*placed(inputs, cuda, half), **masks), expected, half)


def test_a_biass_gradient_repeats_in_deterministic_mode(cuda, half):
    mt.deterministic(True)
    inputs, masks, _ = case(LONG[0], "causal+bias")
    masks = masks | {"bias": masks["bias"][0, 0]}
    first, second = (both_ways(*placed(inputs, cuda, half), **masks) for _ in range(2))
    assert_match(first, by_definition(*inputs, masks), half)
    assert_equal(second[-1], first[-1].numpy())


@pytest.mark.parametrize(("keys", "dropout"), [(4224, 0.0), (640, 0.1)])
def test_long_contexts_are_left_to_cudnn(cuda, half, keys, dropout):
    x = ops.randn((1, 1, keys, 64), half, cuda)
    whose = CUDNNS if get_backend(cuda).capability >= 80 else OURS
    assert ops.attention(x, x, x, dropout=dropout)[1].memo.ndim == whose
