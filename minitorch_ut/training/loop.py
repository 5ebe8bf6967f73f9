"""Training a language model on a corpus, in a way that can stop and continue exactly."""

import copy
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from minitorch_ut import ops
from minitorch_ut.core.capture import capture
from minitorch_ut.core.checkpoint import TRAINING, Checkpoint, is_of_model
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.members import named_tensors_of
from minitorch_ut.core.module import matched_state
from minitorch_ut.core.ops.dense import accumulate_rows
from minitorch_ut.core.ops.random import for_this_rank, random_state
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, NotFiniteError
from minitorch_ut.layers import Sequential
from minitorch_ut.training import windows
from minitorch_ut.training.corpus import Corpus
from minitorch_ut.training.feed import STEPS_AHEAD, Feed
from minitorch_ut.training.losses import chunked_cross_entropy, cross_entropy, rows_in_a_chunk
from minitorch_ut.training.parallel import data_parallel
from minitorch_ut.training.progress import Progress
from minitorch_ut.training.recipe import Recipe
from minitorch_ut.training.stitching import Tokens
from minitorch_ut.training.windows import IGNORED


class Metrics(NamedTuple):
    step: int
    # The mean over the steps since the last evaluation.
    train_loss: float
    val_loss: float


class Stopped(Exception):  # noqa: N818
    """`stop_requested` was set. The trainer is between two steps, and can be saved."""


class Trainer:
    def __init__(self, model: Sequential, corpus: Corpus, recipe: Recipe) -> None:
        self.model, self.corpus, self.recipe = model.train(), corpus, recipe
        self.world = world = data_parallel(model)
        parameters, self.optimizers = model.parameters(), recipe.optimizers(model)
        self.step, self.stop_requested = 0, False
        self.history: list[Metrics] = []
        # For each of `history`, the loss over the held-out windows of the first evaluation. Its
        # `val_loss` may be over others, so only these can be compared.
        self.compared_losses: list[float] = []
        self._compared_windows = 0
        self._generator = np.random.default_rng(recipe.seed)
        self._rows = -(-recipe.batch // (recipe.accumulate * world.size))
        self._loss_sum = ops.zeros((), device=parameters[0].device)
        self._targets = ops.full_like(self._loss_sum, recipe.batch * recipe.context / world.size)
        self._random_state = random_state(parameters[0]._backend)

        parts = -(-recipe.batch // (self._rows * world.size))
        sizes = parts, self._rows, recipe.context, len(self.optimizers)
        self._feed = Feed(*sizes).to(parameters[0].device, parameters[0].grad.dtype)
        # For each step in the feed, its rates and the data generator's state after it.
        self._fed: deque[tuple[list[float], Any]] = deque()
        self._body: Layer = model
        self._loss_of: Callable[..., tuple[Tensor, Tensor | None]]
        self._loss_of = functools.partial(cross_entropy, overwrite=True)
        if rows_in_a_chunk(model[-1]) < self._rows * recipe.context:
            self._body = model[:-1]
            self._loss_of = functools.partial(chunked_cross_entropy, model[-1])

        state = model, *self.optimizers.values(), self._loss_sum, self._feed
        self._learn: Callable[[], Tensor] = capture(*state)(self._update)
        self._summed_loss: Callable[..., Tensor] = capture(model)(self._loss)

    def _update(self) -> Tensor:
        parts, rates = self._feed.take()
        first, *others = [self._backpropagate(*part) for part in parts]
        for optimizer, rate in zip(self.optimizers.values(), rates, strict=True):
            optimizer._rate.assign(rate)
            optimizer.step()
        loss: Tensor = sum(others, first)
        accumulate_rows(self._loss_sum[None], loss[None, None])
        return loss

    def _backpropagate(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss, grad = self._loss_of(self._body(inputs), targets, denominator=self._targets)
        self._body.backpropagate(grad)
        return loss

    def _batches(self, part: Tokens, starts: Any) -> Iterator[windows.Batch]:
        sizes = self._rows, self.recipe.context, self.world.rank, self.world.size
        return windows.batches(self.corpus, part, starts, *sizes)

    def _loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self._loss_of(self._body(inputs), targets, IGNORED, denominator=1)[0]

    def _fill_feed(self) -> None:
        recipe, tokens, batches = self.recipe, self.corpus.train, []
        generator, schedules = copy.deepcopy(self._generator), recipe.schedules()
        for step in range(self.step, min(self.step + STEPS_AHEAD, recipe.steps)):
            starts = windows.random_starts(tokens, recipe.batch, recipe.context, generator)
            batches.append(list(self._batches(tokens, starts)))
            rates = [schedules[name](step) for name in self.optimizers]
            self._fed.append((rates, generator.bit_generator.state))
        self._feed.fill(batches, [rates for rates, _ in self._fed])

    def _take_step(self) -> Tensor:
        if not self._fed:
            self._fill_feed()
        loss = self._learn()
        # A checkpoint holds these as of the last step taken, not the last one fed.
        rates, self._generator.bit_generator.state = self._fed.popleft()
        for optimizer, rate in zip(self.optimizers.values(), rates, strict=True):
            optimizer._lr = rate
        self.step += 1
        return loss

    def evaluate(self, part: Tokens, limit: int | None) -> float:
        """The mean loss over `part`, or over `limit` windows of it."""
        context, losses, count = self.recipe.context, [], 0
        starts = windows.even_starts(part, context, limit)
        self._set_training(False)
        try:
            for batch in self._batches(part, starts):
                self._stop_if_requested()
                losses.append(self._summed_loss(*batch))
                count += int((batch[1] != IGNORED).sum())
        finally:
            self._set_training(True)
        return self.world.sum(math.fsum(map(float, losses))) / self.world.sum(count)

    def _set_training(self, mode: bool) -> None:
        self.model.train(mode)
        self._body.training = mode

    def run(self, evaluates_first: bool = False) -> Iterator[Metrics]:
        """Train, giving the metrics at each evaluation."""
        recipe = self.recipe
        with Progress(
            self.step, recipe.steps, recipe.batch * recipe.context, self.world.rank == 0
        ) as progress:
            while not self.is_finished:
                if self._evaluation_is_due() and (self.step or evaluates_first):
                    yield self._measure()
                    progress.restart_clock()
                    continue
                self._stop_if_requested()
                progress.advance(self._take_step(), now=self._evaluation_is_due())

    @property
    def is_finished(self) -> bool:
        return bool(self.history) and self.history[-1].step == self.recipe.steps

    @property
    def best(self) -> Metrics:
        return self.history[self.compared_losses.index(min(self.compared_losses))]

    def _evaluation_is_due(self) -> bool:
        is_done = bool(self.history) and self.history[-1].step == self.step
        is_last = self.step == self.recipe.steps
        return not is_done and (is_last or self.step % self.recipe.eval_every == 0)

    def _stop_if_requested(self) -> None:
        # A signal reaches each rank at another moment, and they must stop at one step.
        if self.world.sum(self.stop_requested):
            raise Stopped

    def _measure(self) -> Metrics:
        recipe, held_out = self.recipe, self.corpus.held_out
        limit: int | None = recipe.eval_batches * recipe.batch
        if self.step == 0:
            train_loss = self.evaluate(self.corpus.train, limit)
        else:
            since = self.history[-1].step if self.history else 0
            train_loss = self._loss_sum.item() / (self.step - since)
        if self.step == recipe.steps:
            limit = -(-recipe.final_eval_tokens // recipe.context) or None
        val_loss = compared_loss = self.evaluate(held_out, limit)
        count = windows.even_count(held_out, recipe.context, limit)
        if not self.history:
            self._compared_windows = count
        elif count != windows.even_count(held_out, recipe.context, self._compared_windows):
            compared_loss = self.evaluate(held_out, self._compared_windows)
        if not math.isfinite(train_loss + val_loss + compared_loss):
            raise NotFiniteError(
                f"the loss is not finite by step {self.step}; lower --lr, or find the layer "
                "with --debug"
            )
        self._loss_sum.assign(0)
        self.history.append(Metrics(self.step, train_loss, val_loss))
        self.compared_losses.append(compared_loss)
        return self.history[-1]

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and notes of a checkpoint, from which `restore` continues."""
        tensors = {
            f"{TRAINING}{owner}/{name}": x
            for owner, optimizer in self.optimizers.items()
            for name, x in optimizer._named_state().items()
        }
        progress = {
            "step": self.step,
            "history": self.history,
            "comparison": {"windows": self._compared_windows, "losses": self.compared_losses},
            "data_generator": self._generator.bit_generator.state,
            "data_sha256": self.corpus.digest,
        }
        return {**named_tensors_of(self.model), **tensors, **self._own_tensors()}, {
            "progress": progress
        }

    def restore(self, saved: Checkpoint) -> None:
        tensors, progress = saved.tensors, saved.notes["progress"]
        self.model.load_state_dict({name: x for name, x in tensors.items() if is_of_model(name)})
        for owner, optimizer in self.optimizers.items():
            prefix = f"{TRAINING}{owner}/"
            names = [name for name in tensors if name.startswith(prefix)]
            optimizer.load_state_dict({x.removeprefix(prefix): tensors[x] for x in names})
        own = self._own_tensors()
        found = {name: x for name, x in tensors.items() if name in own}
        for name, x in matched_state("the run", own, found).items():
            own[name].assign(x)
        self._random_state[0] = for_this_rank(int(self._random_state[0]))
        self.step, self.history = progress["step"], [Metrics(*x) for x in progress["history"]]
        self._compared_windows = progress["comparison"]["windows"]
        self.compared_losses = list(progress["comparison"]["losses"])
        steps = [x.step for x in self.history] + [self.step, self.recipe.steps]
        if steps != sorted(steps) or len(self.compared_losses) != len(self.history):
            raise ArgumentError(f"its history does not fit step {self.step} of {self.recipe.steps}")
        self._generator.bit_generator.state = progress["data_generator"]
        self._fed.clear()

    def _own_tensors(self) -> dict[str, Tensor]:
        return {f"{TRAINING}random": self._random_state, f"{TRAINING}loss_sum": self._loss_sum}
