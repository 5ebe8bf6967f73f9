"""What `train` gives a Trainer: windows of a corpus, their loss, and its own way to evaluate."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from minitorch_ut import ops
from minitorch_ut.core.checkpoint import Checkpoint
from minitorch_ut.core.members import placement_of
from minitorch_ut.core.modes import no_grad
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.training import parallel, windows
from minitorch_ut.training.corpus import Corpus
from minitorch_ut.training.history import Line
from minitorch_ut.training.losses import chunked_cross_entropy, cross_entropy, rows_in_a_chunk
from minitorch_ut.training.optimizer import Optimizer
from minitorch_ut.training.recipe import Recipe
from minitorch_ut.training.step import Batch, Step, Values
from minitorch_ut.training.stitching import Tokens
from minitorch_ut.training.trainer import Trainer
from minitorch_ut.training.windows import IGNORED

# Those of the `history` in a checkpoint.
FIRST_METRICS = "step", "train_loss", "val_loss"


class RandomWindows:
    """Endless batches, each the training tokens and where its windows start."""

    _reads_ahead = True

    def __init__(self, tokens: Tokens, recipe: Recipe) -> None:
        self.tokens, self.recipe = tokens, recipe
        self.generator = np.random.default_rng(recipe.seed)

    def __iter__(self) -> Iterator[Batch]:
        sizes = self.recipe.batch, self.recipe.context
        while True:
            yield self.tokens, windows.random_starts(self.tokens, *sizes, self.generator)

    def state_dict(self) -> Any:
        return self.generator.bit_generator.state

    def load_state_dict(self, state: Any) -> None:
        self.generator.bit_generator.state = state


class NextToken(Step):
    """A step's number of targets is known beforehand, so each part's loss divides by that."""

    def __init__(self, model: Any, corpus: Corpus, recipe: Recipe, is_own: bool) -> None:
        self.model, self.corpus, self.recipe, self.is_own = model, corpus, recipe, is_own
        self.world, self.rows = parallel.current(), recipe.rows_in_a_part()
        share = recipe.batch * recipe.context / self.world.size
        self._targets = ops.full((), share, device=placement_of(model)[0].device)
        self._body = model
        # A user's model may have saved its logits.
        self._loss_of: Callable[..., Any] = functools.partial(cross_entropy, overwrite=not is_own)
        if not is_own and rows_in_a_chunk(model[-1]) < self.rows * recipe.context:
            self._body = model[:-1]
            self._loss_of = functools.partial(chunked_cross_entropy, model[-1])

    def cut(self, batch: Batch) -> list[Batch]:
        sizes = self.rows, self.recipe.context, self.world.rank, self.world.size
        tokens, starts = batch
        parts = windows.batches(self.corpus, tokens, starts, *sizes)
        if self.is_own and self.model.training:
            # An auxiliary loss would count the rows that only fill a part up.
            return [(x[:, : max(np.count_nonzero(x[1, :, 0] != IGNORED), 1)],) for x in parts]
        return [(x,) for x in parts]

    def train(self, parts: Any) -> Values:
        first, *others = [self._backpropagate(*pair) for (pair,) in parts]
        return {"loss": sum(others, first)}

    def _backpropagate(self, inputs: Tensor, targets: Tensor) -> Any:
        logits, *auxiliary = outputs_of(self._body(inputs))
        loss, grad = self._loss_of(logits, targets, denominator=self._targets)
        if not auxiliary:
            self._body.backpropagate(grad)
            return loss
        weight = (targets != IGNORED).sum() / self._targets
        self._body.backpropagate(grad, weight)
        share = auxiliary[0].astype(loss.dtype) * weight
        if self.world.size > 1:
            self.world._average([share])
        return loss + share

    def evaluate(self, part: Batch) -> Values:
        inputs, targets = part[0]
        # A slice of the model has a mode of its own.
        with no_grad():
            loss = self._loss_of(outputs_of(self._body(inputs))[0], targets, denominator=1)[0]
        return {"loss": ops.stack([loss, (targets != IGNORED).sum().astype(loss.dtype)])}


def outputs_of(returned: Any) -> tuple[Tensor, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


class TextRun(Trainer):
    """Its checkpoints also hold `notes`. `after_each` follows an evaluation's checkpoints."""

    _cure = "lower --lr, or find the layer with --debug"

    def __init__(
        self,
        step: NextToken,
        optimizers: dict[str, Optimizer],
        notes: dict[str, Any],
        out: Path,
        tensorboard: bool,
        evaluates_first: bool,
    ) -> None:
        self.corpus, self.recipe, self.notes = step.corpus, (recipe := step.recipe), notes
        super().__init__(
            step.model,
            optimizers,
            RandomWindows(self.corpus.train, recipe),
            step=step,  # type: ignore[arg-type]
            steps=recipe.steps,
            schedule={name: recipe.schedules()[name] for name in optimizers},
            eval_every=recipe.eval_every,
            out=out,
            tensorboard=tensorboard,
        )
        self.optimizers = optimizers
        self.after_each: Callable[[], None] = lambda: None
        self._evaluates_first, self._tokens_per_step = (
            evaluates_first,
            recipe.batch * recipe.context,
        )
        # Scores are losses over the held-out windows of the first evaluation. A `val_loss` may be
        # over others.
        self._compared_windows = 0

    def _loss_over(self, tokens: Tokens, limit: int | None) -> float:
        """The mean over all of `tokens`, or over `limit` windows of them."""
        starts = windows.even_starts(tokens, self.recipe.context, limit)
        size = self.recipe.rows_in_a_part() * self.world.size
        batches = ((tokens, starts[i : i + size]) for i in range(0, len(starts), size))
        return self._evaluator.means(batches, self._stop_if_signalled)["loss"]

    def _measure(self) -> tuple[dict[str, Any], float]:
        recipe, held_out = self.recipe, self.corpus.held_out
        limit: int | None = recipe.eval_batches * recipe.batch
        if self.step == 0:
            train_loss = self._loss_over(self.corpus.train, limit)
        else:
            train_loss = self._means_of_training()["loss"]
        if self.step == recipe.steps:
            limit = -(-recipe.final_eval_tokens // recipe.context) or None
        val_loss = score = self._loss_over(held_out, limit)
        count = windows.even_count(held_out, recipe.context, limit)
        if not self._history.lines:
            self._compared_windows = count
        elif count != windows.even_count(held_out, recipe.context, self._compared_windows):
            score = self._loss_over(held_out, self._compared_windows)
        return {"train_loss": train_loss, "val_loss": val_loss}, score

    def _announce(self, line: Line) -> None:
        self.after_each()
        text = "step {step}: train loss {train_loss:.4f}, held-out loss {val_loss:.4f}"
        tqdm.write(text.format_map(line))

    def _state(self) -> Checkpoint:
        tensors, notes = super()._state()
        progress = notes["progress"]
        progress |= {
            "history": [[line[name] for name in FIRST_METRICS] for line in progress["metrics"]],
            "comparison": {"windows": self._compared_windows, "losses": progress.pop("scores")},
            "data_generator": progress.pop("data"),
            "data_sha256": self.corpus.digest,
        }
        return Checkpoint(tensors, self.notes | notes)

    def _restore(self, saved: Checkpoint) -> None:
        progress = saved.notes["progress"]
        lines = [dict(zip(FIRST_METRICS, x, strict=True)) for x in progress["history"]]
        progress = {"metrics": lines, "rates_and_norms": {}, "sums": []} | progress
        progress |= {"scores": progress["comparison"]["losses"], "data": progress["data_generator"]}
        super()._restore(Checkpoint(saved.tensors, {"progress": progress}))
        self._compared_windows = progress["comparison"]["windows"]
