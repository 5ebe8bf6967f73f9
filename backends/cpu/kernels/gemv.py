"""One row times a matrix, as in decoding. Memory bounds it, so it reads eight streams at once."""

import numpy as np

from minitorch_ut.backends.cpu.kernels.jit import Floats, inline, serial
from minitorch_ut.backends.cpu.kernels.scalar import ZERO, floats_at

STREAMS = 8


@inline
def _streams(b: Floats, index: int) -> tuple[Floats, ...]:
    """Row `index` of each eighth of `b`. Past its end, the last row stands in."""
    step, last, length = -(-len(b) // STREAMS), len(b) - 1, b.shape[1]
    start, pitch = np.int64(b.ctypes.data), b.strides[0]
    return (
        floats_at(start + pitch * index, length),
        floats_at(start + pitch * min(index + step, last), length),
        floats_at(start + pitch * min(index + 2 * step, last), length),
        floats_at(start + pitch * min(index + 3 * step, last), length),
        floats_at(start + pitch * min(index + 4 * step, last), length),
        floats_at(start + pitch * min(index + 5 * step, last), length),
        floats_at(start + pitch * min(index + 6 * step, last), length),
        floats_at(start + pitch * min(index + 7 * step, last), length),
    )


@serial
def add_weighted_rows(out: Floats, x: Floats, b: Floats) -> None:
    """`out += x @ b`, for a row-major `b`."""
    step = len(b) // STREAMS
    for row in range(step):
        b0, b1, b2, b3, b4, b5, b6, b7 = _streams(b[: step * STREAMS], row)
        x0, x1, x2, x3, x4, x5, x6, x7 = x[row : step * STREAMS : step]
        for i in range(len(out)):
            first = x0 * b0[i] + x1 * b1[i] + x2 * b2[i] + x3 * b3[i]
            out[i] += first + x4 * b4[i] + x5 * b5[i] + x6 * b6[i] + x7 * b7[i]
    for row in range(step * STREAMS, len(b)):
        for i in range(len(out)):
            out[i] += x[row] * b[row, i]


@serial
def add_dot_products(out: Floats, x: Floats, b: Floats) -> None:
    """`out += b @ x`, for a row-major `b`."""
    step = -(-len(b) // STREAMS)
    for row in range(step):
        b0, b1, b2, b3, b4, b5, b6, b7 = _streams(b, row)
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = ZERO
        for i in range(len(x)):
            s0, s1, s2, s3 = (
                s0 + x[i] * b0[i],
                s1 + x[i] * b1[i],
                s2 + x[i] * b2[i],
                s3 + x[i] * b3[i],
            )
            s4, s5, s6, s7 = (
                s4 + x[i] * b4[i],
                s5 + x[i] * b5[i],
                s6 + x[i] * b6[i],
                s7 + x[i] * b7[i],
            )
        for stream, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
            if row + stream * step < len(out):
                out[row + stream * step] += total
