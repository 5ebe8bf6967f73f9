"""GPT-2's architecture from public layers, wired by `mt.Network`, and a loop that trains it."""

import math

import numpy as np

import minitorch_ut as mt
from minitorch_ut import init, layers


class Block(mt.Network):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = layers.LayerNorm(width)
        self.attention = layers.MultiHeadAttention(width, heads, causal=True)
        self.mlp_norm = layers.LayerNorm(width)
        self.up = layers.Linear(width, 4 * width, activation="gelu")
        self.down = layers.Linear(4 * width, width)

    def forward(self, x: mt.Tensor) -> mt.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(self.up(self.mlp_norm(x)))


class GPT(mt.Network):
    def __init__(self, vocab_size: int, context: int, depth: int, heads: int, width: int) -> None:
        super().__init__()
        self.tokens = layers.Embedding(vocab_size, width)
        self.positions = layers.PositionEmbedding(context, width)
        self.blocks = [Block(width, heads) for _ in range(depth)]
        self.norm = layers.LayerNorm(width)
        self.head = layers.TiedHead(self.tokens)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                init.zeros_(parameter)
            elif parameter.ndim == 2:
                # Each block adds to the residual stream twice; this keeps its variance level.
                adds = 2 * depth if name.endswith(("out.weight", "down.weight")) else 1
                init.normal_(parameter, std=0.02 / math.sqrt(adds))

    def forward(self, ids: mt.Tensor) -> mt.Tensor:
        x = self.positions(self.tokens(ids))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def main() -> None:
    mt.seed(0)
    generator = np.random.default_rng(0)
    mt.gradcheck(GPT(10, 5, depth=2, heads=2, width=8), generator.integers(10, size=(2, 5)))
    print("the gradient is right")

    model = GPT(10, 16, depth=2, heads=4, width=64).to("auto")
    optimizer = mt.AdamW(model.parameters(), lr=3e-3)

    @mt.capture(model, optimizer)
    def step(inputs: mt.Tensor, targets: mt.Tensor) -> mt.Tensor:
        loss, grad = mt.cross_entropy(model(inputs), targets, overwrite=True)
        model.backpropagate(grad)
        optimizer.step()
        return loss

    for count in range(201):
        # It learns to reverse eight digits. Only the answer can be predicted, so only it counts.
        digits = generator.integers(10, size=(32, 8))
        inputs = np.hstack([digits, digits[:, :0:-1]])
        targets = np.hstack([np.full((32, 7), -100), digits[:, ::-1]])
        loss = step(inputs, targets)
        if count % 50 == 0:
            print(f"step {count}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
