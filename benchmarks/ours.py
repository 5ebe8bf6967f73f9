"""The step in minitorch_ut, as a user writes it."""

import minitorch_ut as mt
from benchmarks.workloads import CLIP_NORM, LR, WEIGHT_DECAY, Runner, Workload
from minitorch_ut.backends import get_backend


def build(work: Workload, device: str, mode: str) -> Runner:
    mt.seed(0)
    mt.deterministic(mode == "deterministic")
    config = mt.models.GPTConfig(work.vocab_size, work.context, work.layers, work.heads, work.width)
    model = mt.models.GPT(config).to(device, get_backend(device).training_dtype)
    optimizer = mt.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY, clip_norm=CLIP_NORM)
    x, y = (mt.tensor(ids, device=device) for ids in work.data())

    def step(x: mt.Tensor, y: mt.Tensor) -> mt.Tensor:
        loss, grad = mt.cross_entropy(model(x), y, overwrite=True)
        model.backpropagate(grad)
        optimizer.step()
        return loss

    run = step if mode == "uncaptured" else mt.capture(model, optimizer)(step)
    # All that the pools hold, which is more than the peers' measure of what is in use.
    return Runner(lambda: run(x, y), get_backend(device).reserved_bytes)
