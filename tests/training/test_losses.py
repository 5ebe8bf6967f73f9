import math

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers
from tests.helpers import assert_close, assert_equal, gradients, normal


class Loss(mt.Layer):
    def __init__(self, function, targets, **options):
        super().__init__()
        self.function = lambda x: function(x, targets, **options)

    def forward(self, x):
        loss, grad = self.function(x)
        self.save(grad)
        return loss

    def backward(self, upstream):
        return upstream * self.saved()[0]


@pytest.mark.parametrize("denominator", [None, 5])
def test_gradients(rng, denominator):
    x, targets = normal(rng, 2, 3, 4), np.array([[0, -100, 3], [1, 1, 2]])
    assert mt.gradcheck(Loss(mt.cross_entropy, targets, denominator=denominator), x) is None
    assert mt.gradcheck(Loss(mt.mse, normal(rng, 2, 3, 4), denominator=denominator), x) is None


def test_every_target_ignored(device, dtype):
    loss, grad = mt.cross_entropy(mt.tensor([[1, 2, 3]], dtype, device), [-100])
    assert (loss.item(), grad.tolist()) == (0, [[0, 0, 0]])


def test_infinite_logits(device, dtype):
    loss, grad = mt.cross_entropy(mt.tensor([-np.inf, 0, 0], dtype, device), 1)
    assert loss.item() == pytest.approx(0.693147, abs=1e-6)
    assert_close(grad, [0, -0.5, 0.5])


def test_large_logits_and_ignored_nan(device):
    logits = mt.tensor([[1e4, 0], [np.nan, 0]], device=device)
    loss, grad = mt.cross_entropy(logits, np.array([1, 0], np.uint8), ignore_index=0)
    assert (loss.item(), grad.tolist()) == (1e4, [[1, -1], [0, 0]])


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("label", [2, -2])
def test_a_label_out_of_range(device, dtype, label):
    with pytest.raises(IndexError, match=f"target {label} is out of range; expected 0 to 1"):
        mt.cross_entropy(mt.tensor([[0, 0]], dtype, device), [label])[0].item()


def test_the_denominator_makes_accumulation_one_batch(device):
    model = layers.Linear(4, 4, bias=False).to(device)
    model.weight.assign(np.eye(4))
    x, targets = np.zeros((4, 4)) + 1, np.zeros(4, int)
    x[0, 2:] = -100
    total = 0
    for part in (slice(1), slice(1, 4)):
        loss, grad = mt.cross_entropy(model(x[part]), targets[part], denominator=4)
        model.backpropagate(grad)
        total += loss.item()
    accumulated = model.weight.grad.numpy()
    model.zero_grad()
    model.backpropagate(mt.cross_entropy(model(x), targets)[1])
    assert total == pytest.approx(1.21301, abs=1e-5)
    assert_close(accumulated, model.weight.grad)


def test_the_denominator_is_live_in_a_captured_step(device):
    loss = mt.capture()(lambda x, n: mt.cross_entropy(x, 0, denominator=n)[0])
    logits = mt.tensor([0.0, 0.0], device=device)
    values = [loss(logits, n).item() for n in (1.0, 2.0, 4.0)]
    assert_close(values, math.log(2) / np.array([1, 2, 4]))


@pytest.mark.parametrize("transposed", [False, True])
def test_overwrite_reuses_the_logits(device, dtype, rng, transposed):
    values = normal(rng, 3, 3)
    logits = (
        mt.tensor(values.T, dtype, device).T if transposed else mt.tensor(values, dtype, device)
    )
    expected = mt.cross_entropy(logits, [0, 1, 2])
    assert_equal(logits, values)
    loss, grad = mt.cross_entropy(logits, [0, 1, 2], overwrite=True)
    assert_equal(loss, expected[0].numpy())
    assert_equal([grad, logits], [expected[1].numpy()] * 2)


@pytest.mark.parametrize("captures", [False, True])
def test_weights_soft_targets_and_each_loss_by_hand(device, dtype, captures):
    def losses(x):
        weight, labels = [1, 3, 0.5], [1, 2, -100]
        return (
            mt.cross_entropy(x, labels, weight=weight),
            mt.cross_entropy(x, labels, reduction="none"),
            mt.cross_entropy(x, labels, reduction="sum"),
            mt.cross_entropy(x[:2], [[0, 0.25, 0.75], [0, 0, 0]], weight=weight),
            mt.cross_entropy(x.copy(), [-100] * 3, overwrite=True, weight=weight),
        )

    x = mt.tensor([[-np.inf, 0, 0], [-np.inf, 7, 7], [np.nan, 0, 0]], dtype, device)
    rows, ln2 = np.array([[0, -0.5, 0.5], [0, 0.5, -0.5], [0, 0, 0]]), math.log(2)
    expected = [
        (ln2, rows * [[3], [0.5], [0]] / 3.5),
        ([ln2, ln2, 0], rows),
        (2 * ln2, rows),
        (1.125 * ln2 / 2, [[0, -0.09375, 0.09375], [0, 0, 0]]),
        (0, rows * 0),
    ]
    results = (mt.capture()(losses) if captures else losses)(x)
    for (loss, grad), (wanted, wanted_grad) in zip(results, expected, strict=True):
        assert (loss.dtype, grad.dtype) == ("float32", dtype)
        assert_close(loss, wanted)
        assert_close(grad, wanted_grad, dtype)


@pytest.mark.parametrize("options", [{"weight": [1, 2]}, {"reduction": "none"}])
def test_a_label_out_of_range_outside_the_kernel(device, options):
    with pytest.raises(IndexError, match="target 2 is out of range; expected 0 to 1"):
        mt.cross_entropy(mt.tensor([[0.0, 0]], device=device), [2], **options)[0].item()


def test_mse(device, dtype):
    loss, grad = mt.mse(mt.tensor([1, 3], dtype, device), np.array([0.0, 0.0]))
    assert (loss.item(), loss.dtype, grad.tolist(), grad.dtype) == (5, "float32", [1, 3], dtype)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: mt.mse(np.ones((3, 1)), np.ones(3)),
            r"the target has shape \(3,\), expected \(3, 1\)",
        ),
        (lambda: mt.cross_entropy(np.ones((2, 3)), np.ones(2)), "targets must be integers"),
        (lambda: mt.cross_entropy(np.ones((2, 3)), [0, 1, 2]), r"got \(2, 3\) and \(3,\)"),
        (lambda: mt.cross_entropy(np.ones(2), 0, denominator=0), "more than 0"),
        (lambda: mt.cross_entropy(np.ones(2), np.ones(3)), "probabilities of 3 classes"),
        (lambda: mt.cross_entropy(np.ones(2), np.ones(2), 0), "ignore_index is for integer"),
        (lambda: mt.cross_entropy(np.ones(2), 0, weight=[1.0]), r"weight has shape \(1,\)"),
        (lambda: mt.cross_entropy(np.ones(2), 0, reduction=None), "reduction must be 'mean'"),
    ],
)
def test_mistakes_name_their_cause(mistake, message):
    with pytest.raises(mt.Error, match=message):
        mistake()


def test_binary_cross_entropy_at_the_extremes(device):
    logits = mt.tensor([np.inf, -np.inf, -200, 0], device=device)
    loss, grad = mt.binary_cross_entropy_with_logits(logits, [True, False, True, False])
    assert loss.item() == pytest.approx((200 + np.log(2)) / 4)
    assert grad.tolist() == [0, 0, -0.25, 0.125]


@pytest.mark.parametrize(
    "loss_of",
    [
        mt.l1,
        mt.huber,
        lambda x, y: mt.huber(x, y, 0.3, denominator=5),
        lambda x, y: mt.binary_cross_entropy_with_logits(x, abs(y) % 1, pos_weight=[1.0, 2, 3]),
        lambda x, _: mt.cross_entropy(x, [2, -100, 0, 1], label_smoothing=0.3),
        lambda x, _: mt.cross_entropy(x, [2, -100, 0, 1], label_smoothing=0.3, weight=[1, 0, 3]),
        lambda x, y: mt.cross_entropy(x, abs(y), weight=[0.1, 2, 3], reduction="sum"),
    ],
)
def test_each_gradient_is_its_losss_own(device, dtype, rng, loss_of):
    x, y = normal(rng, 2, 4, 3)

    class Loss(mt.Layer):
        def forward(self, x):
            loss, grad = loss_of(x, y)
            self.save(grad)
            return loss

        def backward(self, grad):
            return grad * self.saved()[0]

    mt.gradcheck(Loss(), x)
    expected = loss_of(mt.tensor(x, "float64"), y)
    for result, wanted in zip(loss_of(mt.tensor(x, dtype, device), y), expected, strict=True):
        assert_close(result, wanted, dtype)


@pytest.mark.parametrize("rows", [None, 1, 4, 15])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"denominator": 3, "label_smoothing": 0.1},
        {"weight": np.arange(7) / 100},
        {"reduction": "none"},
    ],
)
@pytest.mark.parametrize(
    "make_head",
    [
        lambda: layers.TiedHead(layers.Embedding(7, 6)),
        lambda: layers.Linear(6, 7, activation="relu"),
        lambda: layers.Sequential(layers.Linear(6, 7), layers.Tanh()),
    ],
)
def test_chunks_give_the_whole_loss_and_gradients(device, rng, make_head, rows, options):
    head, hidden = make_head().to(device), normal(rng, 3, 5, 6)
    targets = rng.integers(7, size=(3, 5))
    targets[0] = -100
    expected, grad = mt.cross_entropy(head(hidden), targets, **options)
    expected_grad, expected_gradients = head.backward(grad), gradients(head)

    @mt.capture(head)
    def chunked(hidden, targets):
        head.zero_grad()
        return mt.chunked_cross_entropy(head, hidden, targets, rows=rows, **options)

    for _ in range(2):
        loss, grad = chunked(hidden, targets)
        assert_close(loss, expected)
        assert_close(grad, expected_grad)
        for name, found in gradients(head).items():
            assert_close(found, expected_gradients[name])
    head.eval()
    loss, grad = chunked(hidden, targets)
    assert_close(loss, expected)
    assert grad is None


def test_chunks_with_nothing_to_learn_from():
    head = layers.Linear(6, 7)
    for count in (0, 5):
        loss, grad = mt.chunked_cross_entropy(
            head, np.ones((count, 6)), np.full(count, -100), rows=2
        )
        assert loss.item() == 0
        assert_equal(grad, np.zeros((count, 6)))


@pytest.mark.parametrize(
    ("head", "targets", "options", "message"),
    [
        (len, [0, 0], {}, "head must be an mt.Layer"),
        (layers.Linear(6, 7), [0], {}, r"hidden \[..., width\] and targets"),
        (layers.Linear(6, 7), [0, 0], {"rows": 0}, "rows must be a positive integer"),
        (layers.Linear(5, 7), [0, 0], {}, "expected a last axis of 5"),
    ],
)
def test_chunked_mistakes_name_their_cause(head, targets, options, message):
    with pytest.raises(mt.Error, match=message):
        mt.chunked_cross_entropy(head, np.ones((2, 6)), targets, **options)
