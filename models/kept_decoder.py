"""The decoder that a model keeps from one `generate` to the next.

Capturing a step takes as long as replaying it hundreds of times on a GPU, so a later call reuses
the cache and the graph. The graph's guards notice any change to the model, as for any capture.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from minitorch_ut.core.layer import Layer
from minitorch_ut.core.members import Kept, tensors_of
from minitorch_ut.core.watching import Same
from minitorch_ut.models.decoding import CachedDecoder

# Caches have room for a multiple of this many tokens, so that calls of similar lengths share one.
CAPACITY_STEP = 128
# A larger cache is not worth its memory, since decoding with it takes far longer than capturing.
MAX_KEPT_BYTES = 256 << 20


class KeptDecoder(CachedDecoder):
    """A decoder that can start afresh. It suits the calls whose `purpose` is equal to its own."""

    def __init__(self, model: Layer, capacity: int, purpose: Hashable) -> None:
        super().__init__(model, capacity)
        self.purpose = purpose

    def restart(self, capacity: int) -> None:
        """Starts from the first position, and takes at most `capacity` tokens from now on."""
        self.reset()
        self.capacity = capacity
        # The model's code or attributes may have changed, so it must pass its trials again.
        self._forget_trials()

    def is_worth_keeping(self) -> bool:
        size = sum(x.size * x.dtype.itemsize for x in tensors_of(self._store))
        return self._is_caching and self._step != self._run and size <= MAX_KEPT_BYTES


@contextmanager
def decoder_for(
    model: Layer, batch: int, capacity: int, context: int | None
) -> Iterator[CachedDecoder]:
    """A decoder for `capacity` tokens of `batch` rows, which no other call has meanwhile."""
    # With no known context, the model may be unable to take a larger cache than was asked for.
    room = min(-(-capacity // CAPACITY_STEP) * CAPACITY_STEP, context or capacity)
    weights = tuple([(Same(x), x.device, x.dtype) for x in tensors_of(model)])
    purpose = Same(model), weights, batch, room
    decoder = Kept.take_from(model)
    if decoder is None or decoder.purpose != purpose:
        decoder = KeptDecoder(model, room, purpose)
    decoder.restart(capacity)
    try:
        yield decoder
    finally:
        if decoder.is_worth_keeping():
            Kept(decoder).give_to(model)
