"""Random functions of tensors. Their choices depend only on shapes, so each run makes the same."""

import math

import numpy as np

from minitorch_ut import ops

LENGTHS = [1, 2, 3, 4, 5, 6, 8, 17, 32, 64, 130]
# Their reductions need stages: rows too long for registers, one of them prime, and tall columns.
LONG_SHAPES = [(8209,), (2, 8200), (9000, 2), (3, 70, 48), (300, 2, 16), (2, 2, 4100)]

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
    lambda x: ops.dropout(x, 0.25)[0],
]
BINARY = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * ops.tanh(b),
    lambda a, b: a / (1 + b * b),
    ops.maximum,
    ops.minimum,
]


def broadcasts(shape, target):
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(n in (1, wanted) for n, wanted in pairs)


class Program:
    """It takes arguments of `shapes`, and state of the same, which it writes to."""

    def __init__(self, seed):
        self.seed, rng = seed, np.random.default_rng(seed)
        shape = rng.choice(LENGTHS, rng.integers(1, 5))
        while shape.prod() > 20000:
            shape[shape.argmax()] //= 3
        if seed % 7 == 6:
            shape = np.array(LONG_SHAPES[rng.integers(len(LONG_SHAPES))])
        elif seed % 5 == 4:
            shape = np.minimum(shape, rng.choice([2, 4, 6]))
        if seed % 13 == 12:
            shape[rng.integers(len(shape))] = 0
        self.shape = shape = tuple(shape.tolist())
        self.shapes = [shape, shape, shape[-1:], (*shape[:-1], 1), ()]

    def run(self, arguments, state, steps, count):
        self.rng, self.state = np.random.default_rng(self.seed), state
        # Each value, and whether it may be written.
        self.values = [(x, True) for x in state] + [(x, False) for x in arguments[::-1]]
        # Leaving some steps out makes long runs of the others likely.
        steps = [step for step in steps if self.rng.random() < 0.7] or steps
        for _ in range(count):
            self.pick(steps)()
        return [x for x, _ in self.values[-2:] + [self.pick(self.values) for _ in range(2)]]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def operand(self):
        return self.pick(self.values[-3:] if self.rng.random() < 0.7 else self.values)

    def partner(self, x):
        """A value that broadcasts to the shape of `x`."""
        found = [y for y, _ in self.values if broadcasts(y.shape, x.shape)]
        return self.pick(found[-3:] if self.rng.random() < 0.5 else found)

    def target(self):
        x, is_writable = self.operand()
        return x if is_writable else self.pick([y for y, is_free in self.values if is_free])

    def total(self, shape):
        """Something to add to: state if there is any of that shape."""
        found = [x for x, is_writable in self.values if is_writable and x.shape == shape]
        return self.pick(found[: self.pick([1, None])]) if found else None

    def axes(self, x):
        choice = self.rng.integers(4)
        some = [axis for axis in range(x.ndim) if self.rng.random() < 0.5]
        return [None, list(range(x.ndim))[-1:], list(range(x.ndim - 1)), some][choice]

    def alike(self, x):
        """A view of the same shape, which may overlap itself in any way."""
        i, j = (int(self.rng.integers(x.ndim or 1)) for _ in range(2))
        if x.ndim and i != j and x.shape[i] == x.shape[j]:
            return x.swapaxes(i, j)
        return x[*(slice(None),) * i, ::-1] if x.ndim and self.rng.random() < 0.5 else x

    def two_parts(self, x):
        """Of one shape: shifted by one, interleaved, or side by side."""
        axis = int(self.rng.integers(x.ndim))
        before, half = (slice(None),) * axis, x.shape[axis] // 2
        shifted = slice(1, None), slice(-1)
        interleaved = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
        parts = self.pick([shifted, interleaved, (slice(half), slice(half, 2 * half))])
        return [x[*before, part] for part in parts[:: self.pick([1, -1])]]

    def view(self):
        x, is_writable = self.operand()
        parts = [slice(None), slice(None, None, -1), slice(1, None), slice(None, None, 2)]
        kind = self.rng.integers(8)
        if kind == 0 and x.ndim:
            x = x.transpose(self.rng.permutation(x.ndim).tolist())
        elif kind == 1:
            x = x[tuple(self.pick(parts if n > 1 else parts[:2]) for n in x.shape)]
        elif kind == 2 and x.ndim and len(x):
            x = x[int(self.rng.integers(len(x)))]
        elif kind == 3 and x.size < 5000:
            axis = int(self.rng.integers(x.ndim + 1))
            shape = *x.shape[:axis], self.pick([2, 5]), *x.shape[axis:]
            x, is_writable = ops.expand_dims(x, axis).broadcast_to(shape), False
        elif kind == 4 and max(x.shape, default=0) > 1:
            other, x = self.two_parts(x) if min(x.shape) > 1 else (x, x)
            self.values.append((other, is_writable))
        elif kind == 5:
            x = self.pick([self.alike(x), self.reshaped(x, x.shape[::-1])])
        elif x.ndim and x.shape[-1] % 2 == 0 and self.rng.random() < 0.5:
            x = self.reshaped(x, (*x.shape[:-1], 2, x.shape[-1] // 2))
        else:
            x = self.reshaped(x, (math.prod(x.shape[:2]), *x.shape[2:]))
        self.values.append((x, is_writable))

    def reshaped(self, x, shape):
        """Of a copy. Whether a reshape is a view depends on how the device pads its rows."""
        return x.copy().reshape(shape)


class SmoothProgram(Program):
    """Of floats, with built-in ops among the arithmetic. `noise` stands in for rounding."""

    def __call__(self, arguments, state, ids, noise=lambda x: x):
        self.ids, self.noise = ids, noise
        steps = [self.view, self.write, self.unary, self.binary, self.binary, self.reduce]
        steps += [self.normalize, self.select, self.join, self.norm, self.linear, self.gate]
        return self.run(arguments, state, steps, 24)

    def keep(self, x):
        self.values.append((self.noise(x), True))
        return self.values[-1][0]

    def written(self, target):
        if target is not None and (rounded := self.noise(target)) is not target:
            target.assign(rounded)

    def write(self):
        target = self.target()
        source, kind = self.alike(self.partner(target)), self.rng.integers(4)
        if kind == 0:
            target.assign(source)
        elif kind == 1:
            target += source
        elif kind == 2:
            target *= 0.5
        elif target.ndim:
            target[..., ::2] = 0.25
        self.written(target)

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
            x = self.keep(x - self.noise(x.mean(axes, keepdims=True)))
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

    def norm(self):
        """Forward and backward. A saved input is a copy, since nothing may write to it."""
        x, _ = self.operand()
        if x.ndim < 2 or min(x.shape[0] - 1, x.size) < 1:
            return
        x, grad = x.copy(), self.partner(x).broadcast_to(x.shape)
        is_batch = self.rng.random() < 0.3
        first = x.swapaxes(1, -1 if is_batch else 1)[(0,) * (x.ndim - 1)]
        weight, bias = (ops.tanh(self.partner(first)).broadcast_to(first.shape) for _ in range(2))
        total = ops.zeros(first.shape, "float64" if x.dtype == "float64" else "float32", x.device)
        if is_batch:
            y, saved = ops.batch_norm(x, None, None, weight, bias, True, eps=1.0)
            dx = ops.batch_norm_backward(grad, saved, weight_grad=total)
        else:
            norm = self.pick([ops.rms_norm, lambda *args, eps: ops.layer_norm(*args, bias, eps)])
            y, saved = norm(x, weight, eps=1.0)
            dx = ops.layer_norm_backward(grad, saved, weight_grad=total)
        for each in (total * len(total) / x.size).astype(x.dtype), dx, y:
            self.keep(each)

    def linear(self):
        x, _ = self.operand()
        if x.ndim and 0 < x.shape[-1] <= 130 and x.size:
            row = self.partner(x[(0,) * (x.ndim - 1)]).broadcast_to(x.shape[-1:])
            weight = self.noise(ops.tanh(row[:, None] - 2 * row[::-1]) / len(row))
            activation = self.pick([None, None, "gelu", "silu", "relu"])
            self.keep(ops.linear(x, weight, self.pick([None, row]), activation=activation)[0])

    def gate(self):
        x, _ = self.operand()
        if x.ndim == 4 and x.shape[-1] % 2 == 0 and x.size:
            self.keep(self.pick([ops.rotary, ops.rotary_backward])(x))
        elif x.ndim and x.shape[-1] % 2 == 0:
            x = self.noise(ops.tanh(x))
            self.keep(ops.swiglu_backward(self.keep(ops.swiglu(x)), x))
        else:
            self.keep(ops.gelu_backward(self.partner(x).broadcast_to(x.shape), x))


class ExactProgram(Program):
    """Of whole numbers in every dtype, so small that no order of operations rounds them."""

    DTYPES = "float32", "float32", "bfloat16", "int32", "int64", "uint8"
    # Inputs lie from 0 to this.
    START = 3

    def __call__(self, arguments, state):
        # For each storage, the largest size that a value in it can have.
        self.bounds = {x._storage: self.START for x in (*arguments, *state)}
        steps = [self.view, self.view, self.write, self.write, self.shift, self.unary, self.cast]
        steps += [self.binary, self.binary, self.reduce, self.spread, self.accumulate, self.join]
        steps += [self.select, self.product, self.repeat]
        return self.run(arguments, state, steps, 30)

    def bound(self, x):
        return self.bounds[x._storage]

    def keep(self, x, bound):
        self.bounds[x._storage] = max(bound, 255 * (x.dtype == "uint8"))
        self.values.append((x, True))
        return x

    def small(self, x, limit=15):
        if self.bound(x) <= limit:
            return x
        x = x % 4
        self.bounds[x._storage] = 3
        return x

    def reshaped(self, x, shape):
        y = super().reshaped(x, shape)
        self.bounds[y._storage] = self.bound(x)
        return y

    def store(self, target, source, adds):
        room = (256 if target.dtype == "bfloat16" else 2**20) - self.bound(target)
        source = self.small(source, 100 if target.dtype == "bfloat16" else 2**18)
        adds, bound = adds and self.bound(source) <= room, self.bound(source)
        source = self.converted(source, target.dtype)
        target.assign(target + source if adds else source)
        old = self.bound(target)
        bound = max(bound, 255 * (target.dtype == "uint8"))
        self.bounds[target._storage] = old + bound if adds else max(old, bound)

    def converted(self, x, dtype):
        # A negative float has no defined value as a uint8.
        return (x.astype("int32") if dtype == "uint8" != x.dtype else x).astype(dtype)

    def write(self):
        target = self.target()
        if self.rng.random() < 0.15:
            target.assign(self.pick([0, 1, 3]))
            self.bounds[target._storage] = max(self.bound(target), 3)
        else:
            self.store(target, self.alike(self.partner(target)), self.rng.random() < 0.5)

    def shift(self):
        if min((x := self.target()).shape, default=0) > 1:
            target, source = self.two_parts(x)
            self.store(target, self.keep(-self.small(source), 15), self.rng.random() < 0.5)

    def unary(self):
        x = self.small(self.operand()[0])
        choices = [abs, ops.sign, lambda x: x.copy(), lambda x: x // 2, lambda x: 3 - x]
        choices += [lambda x: ops.full_like(x, 2), lambda x: ops.clip(x, 1, 9)]
        if x.dtype.kind in "fV":
            choices += [ops.relu, lambda x: ops.relu_backward(x, self.alike(x))]
            choices += [lambda x: ops.dropout(x, 0.5)[0]] * 2
        self.keep(self.pick(choices)(x), 2 * self.bound(x) + 3)

    def cast(self):
        x = self.small(self.operand()[0], 255)
        if (y := self.converted(x, self.pick(self.DTYPES))) is not x:
            self.keep(y, self.bound(x))

    def binary(self, x=None, y=None):
        x = self.operand()[0] if x is None else x
        y = self.alike(self.partner(x)) if y is None else y
        op = self.pick(["__add__", "__add__", "__sub__", "__mul__"])
        x, y = (self.small(each, 15 if op == "__mul__" else 127) for each in (x, y))
        a, b = self.bound(x), self.bound(y)
        self.keep(getattr(x, op)(y), a * b if op == "__mul__" else a + b)

    def reduced(self, x, axes, keepdims):
        op = self.pick([ops.sum, ops.sum, ops.max, ops.min]) if x.size else ops.sum
        if op is not ops.sum:
            return self.keep(op(x, axes, keepdims), self.bound(x))
        x = self.small(x)
        y = ops.sum(x.astype("float32") if x.dtype == "bfloat16" else x, axes, keepdims)
        return self.keep(y, self.bound(x) * (x.size // max(y.size, 1)))

    def reduce(self):
        x, _ = self.operand()
        self.reduced(x, self.axes(x), bool(self.rng.integers(2)))

    def spread(self):
        x, _ = self.operand()
        self.binary(x, self.reduced(x, self.axes(x), True))

    def accumulate(self):
        x, _ = self.operand()
        y = self.reduced(x, self.axes(x), bool(self.rng.integers(2)))
        if (total := self.total(y.shape)) is not None:
            self.values.pop()
            self.store(total, y, self.rng.random() < 0.8)

    def select(self):
        x, _ = self.operand()
        y = self.partner(x)
        mask = self.pick([x > y, (x == y) | (y < 1), ~(x != 2) ^ (y >= 2)])
        if x.size and self.rng.random() < 0.3:
            mask = self.pick([ops.any, ops.all, ops.max, ops.min])(mask, self.axes(x), True)
        x, y = self.small(x, 255), self.small(y, 255)
        self.keep(ops.where(mask, x, y), max(self.bound(x), self.bound(y)))

    def join(self):
        x, _ = self.operand()
        if x.ndim and x.size < 5000:
            parts = [self.partner(x).broadcast_to(x.shape) for _ in range(self.rng.integers(3))]
            parts = [self.small(each, 255) for each in (x, *parts)]
            join = self.pick([ops.concatenate, ops.concatenate, ops.stack])
            self.keep(join(parts, int(self.rng.integers(x.ndim))), max(map(self.bound, parts)))

    def product(self):
        """A Linear, and sometimes its backward."""
        x, _ = self.operand()
        if not (x.ndim and x.size and x.shape[-1] <= 32):
            return
        dtype, width = self.pick(["float32", "bfloat16", "bfloat16"]), x.shape[-1]
        row = self.small(self.partner(x[(0,) * (x.ndim - 1)]), 3).broadcast_to((width,))
        x, row = self.small(x, 3).astype(dtype), row.astype(dtype)
        weight = ops.sign(row[:, None] - row[::-1])
        options = self.pick([None, row]), self.pick([None, None, "relu"])
        y, saved = ops.linear(x, weight, options[0], activation=options[1])
        self.keep(y, 3 * width + 3)
        if self.rng.random() < 0.5:
            grad = self.small(self.partner(y), 3).astype(dtype).broadcast_to(y.shape)
            sums = [ops.zeros(shape, "float32", x.device) for shape in ((width, width), width)]
            dx = ops.linear_backward(grad, saved, weight_grad=sums[0], bias_grad=sums[1])
            for each, bound in (sums[0], 9 * x.size), (sums[1], 3 * x.size), (dx, 3 * width):
                self.keep(each, bound)

    def repeat(self):
        """The same op on the same operand, with a step between that may change it."""
        x = self.small(self.operand()[0])
        self.keep(x + 1, 16)
        self.write()
        self.keep(self.small(x) + 1, 16)
