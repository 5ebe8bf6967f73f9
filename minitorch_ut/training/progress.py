"""The bar that training shows."""

import time

from tqdm import tqdm

from minitorch_ut.core.tensor import Tensor

# Reading the loss makes the host wait for the device, so the bar does it only this often.
SECONDS_BETWEEN_READS = 0.25


class Progress:
    """The bar. Its tokens/s, if a step has tokens, leaves out the evaluations."""

    def __init__(self, done: int, steps: int, tokens_per_step: int, is_shown: bool) -> None:
        self.bar = tqdm(
            initial=done, total=steps, unit="step", dynamic_ncols=True, disable=not is_shown
        )
        self.tokens_per_step = tokens_per_step
        self.restart_clock()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def restart_clock(self) -> None:
        self.read_at, self.unread_steps = time.perf_counter(), 0

    def advance(self, loss: Tensor, now: bool) -> None:
        self.unread_steps += 1
        if now or time.perf_counter() - self.read_at > SECONDS_BETWEEN_READS:
            text = f"loss {loss.item():.3f}"
            if tokens := self.unread_steps * self.tokens_per_step:
                text += f", {tokens / (time.perf_counter() - self.read_at):,.0f} tokens/s"
            self.bar.set_postfix_str(text, refresh=False)
            self.bar.update(self.unread_steps)
            self.restart_clock()
