"""The step in minitorch_ut, as a user writes it."""

import minitorch_ut as mt
from benchmarks.workloads import CLIP_NORM, LR, WEIGHT_DECAY, Language, Runner, Workload
from minitorch_ut import layers
from minitorch_ut.backends import get_backend


def model_of(work: Workload) -> mt.Layer:
    if isinstance(work, Language):
        sizes = work.vocab_size, work.context, work.layers, work.heads, work.width
        return mt.models.GPT(mt.models.GPTConfig(*sizes))
    stages = [
        layers.Sequential(
            layers.Conv2d(*channels, 3, padding=1), layers.ReLU(), layers.MaxPool2d(2)
        )
        for channels in work.convolutions
    ]
    return layers.Sequential(*stages, layers.Flatten(), mt.models.MLP(work.sizes))


def build(work: Workload, device: str, mode: str) -> Runner:
    mt.seed(0)
    mt.deterministic(mode == "deterministic")
    dtype = get_backend(device).training_dtype
    model = model_of(work).to(device, dtype)
    optimizer = mt.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY, clip_norm=CLIP_NORM)
    x, y = (mt.tensor(x, dtype if x.dtype.kind == "f" else None, device) for x in work.data())

    def step(x: mt.Tensor, y: mt.Tensor) -> mt.Tensor:
        loss, grad = mt.cross_entropy(model(x), y, overwrite=True)
        model.backpropagate(grad)
        optimizer.step()
        return loss

    run = step if mode == "uncaptured" else mt.capture(model, optimizer)(step)
    # All that the pools hold, which is more than the peers' measure of what is in use.
    return Runner(lambda: run(x, y), get_backend(device).reserved_bytes)
