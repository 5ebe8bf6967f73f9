"""Random programs give the same results plain and captured, on the first call and on replays."""

import numpy as np

import minitorch_ut as mt
from minitorch_ut import ops
from tests.compiler.targets import UNFUSED, as_the_cpu
from tests.helpers import assert_equal, normal
from tests.properties.programs import ExactProgram, SmoothProgram

SEEDS = {"device": (3, 150), "target": (14, 1500)}
ROUNDING = {"float32": 2**-22, "bfloat16": 2**-8}


def results(function, state, draw, captured):
    """The outputs and the state of two calls with different values. A third repeats the first."""
    function, calls = mt.capture(*state)(function) if captured else function, []
    for seed in (0, 1, 0)[: 2 + captured]:
        mt.seed(seed)
        values, *arguments = draw(np.random.default_rng(seed))
        for x, value in zip(state, values, strict=True):
            x.assign(value)
        calls.append([x.numpy() for x in (*function(*arguments), *state)])
    if captured:
        for first, replayed in zip(calls[0], calls[2], strict=True):
            assert first.tobytes() == replayed.tobytes()
    return calls[0] + calls[1]


def exact_results(program, device, captured=False):
    count = len(program.shapes)
    dtypes = np.random.default_rng(program.seed).choice(program.DTYPES, (2, count))
    if program.seed % 2:
        dtypes[:] = "float32"
    state = [ops.zeros(*pair, device) for pair in zip(program.shapes, dtypes[0], strict=True)]

    def draw(rng):
        for row in dtypes:
            values = [rng.integers(program.START + 1, size=shape) for shape in program.shapes]
            yield [mt.tensor(*pair, device) for pair in zip(values, row, strict=True)]

    return results(lambda arguments: program(arguments, state), state, draw, captured)


def smooth_results(program, device, dtype, captured=False, noise=lambda x: x):
    state = [ops.zeros(shape, dtype, device) for shape in program.shapes]

    def draw(rng):
        for _ in range(2):
            yield [noise(mt.tensor(normal(rng, *x), dtype, device)) for x in program.shapes]
        yield mt.tensor(rng.integers(-5, 6, program.shape[-1:]), device=device)

    return results(lambda xs, ids: program(xs, state, ids, noise), state, draw, captured)


def allowances(program, exact, rounding):
    """How far the results move when each step is rounded at random by that much."""
    rng = np.random.default_rng(1)

    def noise(x):
        # Errors of one size could cancel exactly, as in `logsumexp(x) - x`.
        return x * (1 + rounding * rng.choice([-1.0, 1.0], x.shape) * rng.uniform(0.5, 1.5))

    trials = [smooth_results(program, "cpu", "float64", noise=noise) for _ in range(3)]
    for wanted, *moved in zip(exact, *trials, strict=True):
        spread = max(np.abs(x - wanted).max(initial=0) for x in moved)
        yield 8 * spread + 4 * rounding * (np.abs(wanted) + 0.5)


def check_exact(seed, device, ways):
    program = ExactProgram(seed)
    with as_the_cpu(UNFUSED):
        expected = exact_results(program, "cpu")
    for captured in ways:
        for actual, wanted in zip(exact_results(program, device, captured), expected, strict=True):
            assert actual.dtype == wanted.dtype
            assert_equal(actual, wanted)


def check_smooth(seed, device, ways):
    program, dtype = SmoothProgram(seed), "bfloat16" if seed % 3 == 2 else "float32"
    with as_the_cpu(UNFUSED):
        exact = smooth_results(program, "cpu", "float64")
        allowed = list(allowances(program, exact, ROUNDING[dtype]))
    for captured in ways:
        found = smooth_results(program, device, dtype, captured)
        for place, (actual, wanted) in enumerate(zip(found, exact, strict=True)):
            assert actual.shape == wanted.shape
            excess = (np.abs(actual - wanted) / allowed[place]).max(initial=0)
            assert excess <= 1, f"result {place} is {excess:.3g} times too far off; {captured=}"


def test_a_program_of_whole_numbers(device, seed):
    check_exact(seed, device, [False, True])


def test_a_program_of_floats(device, seed):
    # Atomic additions would make a replay differ from the first call.
    mt.deterministic(True)
    check_smooth(seed, device, [False, True])


def test_the_passes_on_whole_numbers(target, seed):
    check_exact(seed, "cpu", [True])


def test_the_passes_on_floats(target, seed):
    check_smooth(seed, "cpu", [True])
