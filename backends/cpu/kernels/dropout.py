"""Attention's dropout, with the hash that `composite/random.py` defines."""

from numpy import float32 as f32
from numpy import uint32 as u32

from minitorch_ut.backends.cpu.kernels.jit import inline
from minitorch_ut.backends.cpu.kernels.scalar import ZERO


@inline
def _mix(bits: u32) -> u32:
    bits = u32(u32(bits ^ (bits >> u32(16))) * u32(0x21F0AAAD))
    bits = u32(u32(bits ^ (bits >> u32(15))) * u32(0x735A2D97))
    return u32(bits ^ (bits >> u32(15)))


@inline
def dropped(x: f32, index: int, low_word: int, high_word: int, threshold: int, scale: f32) -> f32:
    low, high = u32(u32(index) + u32(low_word)), u32(u32(index >> 32) + u32(high_word))
    return x * scale if u32(_mix(u32(_mix(low) ^ high)) >> u32(8)) >= u32(threshold) else ZERO
