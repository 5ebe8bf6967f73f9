"""Random programs of views, writes, element-wise ops and sums: plain, captured and in float64."""

import numpy as np

import minitorch_ut as mt
from minitorch_ut import ops
from tests.helpers import normal

SEEDS = 16, 400
STEPS, CALLS = 24, 3
ROUNDING = {"float32": 2**-22, "bfloat16": 2**-8}
LENGTHS = [1, 2, 3, 4, 5, 8, 17, 32, 64, 130]

# None has a jump, and each keeps its values in a modest range.
UNARY = [
    ops.tanh,
    ops.sigmoid,
    ops.erf,
    ops.relu,
    ops.gelu,
    ops.softplus,
    abs,
    lambda x: -x / 3 + 1,
    lambda x: ops.gelu(x, approximate=False),
    lambda x: ops.exp(-abs(x)),
    lambda x: ops.log1p(abs(x)) + ops.log(1 + x * x),
    lambda x: 1 / ops.sqrt(x * x + 1),
    lambda x: ops.sin(ops.tanh(x)) * ops.cos(ops.tanh(x)),
    lambda x: ops.clip(x, -1, 2) ** 2,
    lambda x: (1 + ops.sigmoid(x)) ** 1.5,
    lambda x: x.copy(),
]
BINARY = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * ops.tanh(b),
    lambda a, b: a / (1 + b * b),
    ops.maximum,
    ops.minimum,
]


class Program:
    """Running it makes the same choices each time, since they depend only on shapes."""

    def __init__(self, seed):
        self.seed, rng = seed, np.random.default_rng(seed)
        shape = rng.choice(LENGTHS, rng.integers(1, 5))
        while shape.prod() > 20000:
            shape[shape.argmax()] //= 3
        if seed % 13 == 12:
            shape[rng.integers(len(shape))] = 0
        self.shape = tuple(shape.tolist())
        self.shapes = [self.shape, self.shape, self.shape[-1:], (*self.shape[:-1], 1)]

    def __call__(self, arguments, state, ids, noise=lambda x: x):
        self.rng, self.ids, self.noise = np.random.default_rng(self.seed), ids, noise
        # Each value, and whether it may be written.
        self.values = [(x, False) for x in arguments] + [(x, True) for x in state]
        steps = [self.view, self.write, self.unary, self.binary, self.binary, self.reduce]
        steps += [self.normalize, self.select, self.join]
        for _ in range(STEPS):
            self.pick(steps)()
        return [x for x, _ in self.values[-2:] + [self.pick(self.values) for _ in range(2)]]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def operand(self):
        return self.pick(self.values[-3:] if self.rng.random() < 0.7 else self.values)

    def partner(self, x):
        """A value that broadcasts to the shape of `x`."""
        return self.pick([y for y, _ in self.values if broadcasts(y.shape, x.shape)])

    def keep(self, x):
        self.values.append((self.noise(x), True))

    def axes(self, x):
        choice = self.rng.integers(4)
        some = [axis for axis in range(x.ndim) if self.rng.random() < 0.5]
        return [None, list(range(x.ndim))[-1:], list(range(x.ndim - 1)), some][choice]

    def view(self):
        x, is_writable = self.operand()
        parts = [slice(None), slice(None, None, -1), slice(1, None), slice(None, None, 2)]
        kind = self.rng.integers(5)
        if kind == 0 and x.ndim:
            x = x.transpose(self.rng.permutation(x.ndim).tolist())
        elif kind == 1:
            x = x[tuple(self.pick(parts if n > 1 else parts[:2]) for n in x.shape)]
        elif kind == 2 and x.ndim and len(x):
            x = x[int(self.rng.integers(len(x)))]
        elif kind == 3 and x.size < 5000:
            x, is_writable = x[None].broadcast_to((2, *x.shape)), False
        elif x.ndim and x.shape[-1] % 2 == 0 and self.rng.random() < 0.5:
            x = x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2)
        else:
            x = x.reshape(int(np.prod(x.shape[:2])), *x.shape[2:])
        self.values.append((x, is_writable))

    def write(self):
        target = self.pick([x for x, is_writable in self.values if is_writable])
        source, kind = self.partner(target), self.rng.integers(4)
        if kind == 0:
            target.assign(source)
        elif kind == 1:
            target += source
        elif kind == 2:
            target *= 0.5
        elif target.ndim:
            target[..., ::2] = 0.25
        if (rounded := self.noise(target)) is not target:
            target.assign(rounded)

    def unary(self):
        self.keep(self.pick(UNARY)(self.operand()[0]))

    def binary(self):
        x, _ = self.operand()
        pair = [x, self.partner(x)]
        self.keep(self.pick(BINARY)(*(pair if self.rng.random() < 0.5 else pair[::-1])))

    def reduce(self):
        x, _ = self.operand()
        reduction = self.pick([ops.sum, ops.mean, ops.max, ops.min, ops.var, ops.logsumexp])
        axes, keepdims = self.axes(x), bool(self.rng.integers(2))
        self.keep((reduction if x.size else ops.sum)(x, axes, keepdims))

    def normalize(self):
        x, _ = self.operand()
        if x.size:
            axes = self.axes(x)
            self.keep(x - x.mean(axes, keepdims=True))
            x = self.values[-1][0]
            self.keep(x / ops.sqrt((x * x).mean(axes, keepdims=True) + 1))

    def select(self):
        x, _ = self.operand()
        ids = self.ids if broadcasts(self.ids.shape, x.shape) else self.ids.sum()
        mask = self.pick([ids % 3 == 0, (ids // 2 > 1) | (ids < -3), ~(ids * 2 - 1 >= 0)])
        self.keep(ops.where(mask, x, self.partner(x)) + mask * x)

    def join(self):
        x, _ = self.operand()
        if x.ndim and x.size < 5000:
            axis = int(self.rng.integers(x.ndim))
            self.keep(ops.concatenate([x * 2, self.partner(x).broadcast_to(x.shape), x], axis))


def broadcasts(shape, target):
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(n in (1, wanted) for n, wanted in pairs)


def results(program, device, dtype, captured=False, noise=lambda x: x):
    """The outputs and the state after each call. Each starts from new values."""
    rng, found = np.random.default_rng(program.seed), []
    state = [ops.zeros(shape, dtype, device) for shape in program.shapes[1:3]]

    def function(arguments, ids):
        return program(arguments, state, ids, noise)

    function = mt.capture(*state)(function) if captured else function
    for _ in range(CALLS):
        arguments = [noise(mt.tensor(normal(rng, *x), dtype, device)) for x in program.shapes]
        for x in state:
            x.assign(noise(mt.tensor(normal(rng, *x.shape), dtype, device)))
        ids = mt.tensor(rng.integers(-5, 6, program.shape[-1:]), device=device)
        found += [x.numpy().astype(np.float64) for x in (*function(arguments, ids), *state)]
    return found


def allowances(program, exact, rounding):
    """How far the results move when each step is rounded at random by that much."""
    rng = np.random.default_rng(1)

    def noise(x):
        return x * (1 + rounding * rng.choice([-1.0, 1.0], x.shape))

    trials = [results(program, "cpu", "float64", noise=noise) for _ in range(3)]
    for wanted, *moved in zip(exact, *trials, strict=True):
        spread = max(np.abs(x - wanted).max(initial=0) for x in moved)
        yield 8 * spread + 4 * rounding * (np.abs(wanted) + 0.5)


def test_a_random_program(device, seed):
    program, dtype = Program(seed), "bfloat16" if seed % 3 == 2 else "float32"
    exact = results(program, "cpu", "float64")
    allowed = list(allowances(program, exact, ROUNDING[dtype]))
    for captured in (False, True):
        found = results(program, device, dtype, captured)
        for place, (actual, wanted) in enumerate(zip(found, exact, strict=True)):
            assert actual.shape == wanted.shape
            excess = (np.abs(actual - wanted) / allowed[place]).max(initial=0)
            assert excess <= 1, f"result {place} is {excess:.3g} times too far off; {captured=}"
