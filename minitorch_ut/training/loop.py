"""Training a language model on a corpus."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tqdm import tqdm

from minitorch_ut import ops
from minitorch_ut.core.capture import capture
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import Error
from minitorch_ut.training.data import IGNORED, Corpus, evaluation_batches, random_batches
from minitorch_ut.training.losses import cross_entropy
from minitorch_ut.training.optimizers import AdamW
from minitorch_ut.training.schedules import warmup_cosine

# Reading the loss makes the host wait for the device, so the bar does it only this often.
SECONDS_BETWEEN_READS = 0.25


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch: int
    context: int
    lr: float
    min_lr: float
    warmup: int
    beta1: float
    beta2: float
    weight_decay: float
    clip_norm: float
    eval_every: int
    eval_batches: int
    seed: int


class Metrics(NamedTuple):
    step: int
    # The mean over the steps since the last evaluation.
    train_loss: float
    val_loss: float


class Diverged(Error):  # noqa: N818
    """The loss is no longer a number."""


class Trainer:
    def __init__(self, model: Layer, corpus: Corpus, recipe: Recipe) -> None:
        self.model, self.corpus, self.recipe = model, corpus, recipe
        parameters = model.parameters()
        self.optimizer = AdamW(
            [
                {"params": [x for x in parameters if x.ndim >= 2]},
                {"params": [x for x in parameters if x.ndim < 2], "weight_decay": 0.0},
            ],
            recipe.lr,
            (recipe.beta1, recipe.beta2),
            weight_decay=recipe.weight_decay,
            clip_norm=recipe.clip_norm or None,
        )
        self.loss_sum = ops.zeros((), device=parameters[0].device)
        self.step: Callable[..., Tensor] = capture(model, self.optimizer, self.loss_sum)(self._step)
        self.summed_loss: Callable[..., Tensor] = capture(model)(self._summed_loss)

    def _step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss, grad = cross_entropy(self.model(inputs), targets, overwrite=True)
        self.model.backpropagate(grad)
        self.optimizer.step()
        self.loss_sum += loss
        return loss

    def _summed_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(self.model(inputs), targets, IGNORED, True, denominator=1)[0]

    def evaluate(self, limit: int | None = None) -> float:
        """The mean loss over the held-out part, or over `limit` batches of it."""
        recipe, losses, count = self.recipe, [], 0
        self.model.eval()
        for batch in evaluation_batches(self.corpus.held_out, recipe.batch, recipe.context, limit):
            losses.append(self.summed_loss(*batch))
            count += int((batch[1] != IGNORED).sum())
        self.model.train()
        return math.fsum(map(float, losses)) / count

    def run(self) -> Iterator[Metrics]:
        """Train, giving the metrics at each evaluation. The last covers all the held-out part."""
        recipe = self.recipe
        schedule = warmup_cosine(recipe.lr, recipe.steps, recipe.warmup, recipe.min_lr)
        batches = random_batches(self.corpus.train, recipe.batch, recipe.context, recipe.seed)
        evaluated_at = 0
        with Progress(recipe.steps, recipe.batch * recipe.context) as progress:
            for step in range(1, recipe.steps + 1):
                self.optimizer.lr = schedule(step - 1)
                loss = self.step(*next(batches))
                is_last = step == recipe.steps
                evaluates = is_last or step % recipe.eval_every == 0
                progress.advance(loss, now=evaluates)
                if not evaluates:
                    continue
                train_loss = self.loss_sum.item() / (step - evaluated_at)
                self.loss_sum.assign(0)
                val_loss = self.evaluate(None if is_last else recipe.eval_batches)
                if not math.isfinite(train_loss + val_loss):
                    raise Diverged(f"the loss is not finite by step {step}; lower --lr")
                yield Metrics(step, train_loss, val_loss)
                evaluated_at = step
                progress.restart_clock()


class Progress:
    """The bar. Its tokens/s leaves out the evaluations."""

    def __init__(self, steps: int, tokens_per_step: int) -> None:
        self.bar = tqdm(total=steps, unit="step", dynamic_ncols=True)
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
            value = loss.item()
            speed = self.unread_steps * self.tokens_per_step / (time.perf_counter() - self.read_at)
            self.bar.set_postfix_str(f"loss {value:.3f}, {speed:,.0f} tokens/s", refresh=False)
            self.bar.update(self.unread_steps)
            self.restart_clock()
