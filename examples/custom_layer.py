"""Write a layer, check its gradient, and train it among built-in ones."""

import numpy as np

import minitorch_ut as mt
from minitorch_ut import layers, ops


class Swish(mt.Layer):
    """x * sigmoid(sharpness * x), with a learned sharpness for each feature."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.sharpness = mt.Parameter(np.ones(width))

    def forward(self, x: mt.Tensor) -> mt.Tensor:
        gate = ops.sigmoid(x * self.sharpness)
        self.save(x, gate)
        return x * gate

    def backward(self, grad: mt.Tensor) -> mt.Tensor:
        x, gate = self.saved()
        through_gate = grad * x * gate * (1 - gate)
        self.sharpness.accumulate((through_gate * x).sum_to(self.sharpness.shape))
        return grad * gate + through_gate * self.sharpness


mt.seed(0)
generator = np.random.default_rng(0)

mt.gradcheck(Swish(8), generator.standard_normal((4, 8)))
print("the gradient is right")

model = layers.Sequential(layers.Linear(1, 32), Swish(32), layers.Linear(32, 1)).to("auto")
optimizer = mt.AdamW(model.parameters(), lr=0.02)


@mt.capture(model, optimizer)
def step(x: mt.Tensor, y: mt.Tensor) -> mt.Tensor:
    loss, grad = mt.mse(model(x), y)
    model.backpropagate(grad)
    optimizer.step()
    return loss


for count in range(501):
    x = generator.uniform(-3, 3, (128, 1))
    loss = step(x, np.sin(x))
    if count % 100 == 0:
        print(f"step {count}: loss {loss.item():.4f}")
