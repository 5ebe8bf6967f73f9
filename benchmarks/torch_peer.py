"""The step in PyTorch, with its fused attention and optimizer."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads import (
    CLIP_NORM,
    INITIAL_STD,
    LR,
    WEIGHT_DECAY,
    Classifier,
    Field,
    Language,
    Runner,
    Workload,
)

STEPS_BEFORE_GRAPH = 3


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projected = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = (part.transpose(1, 2) for part in projected.unbind(2))
        dropout = self.drop.p * self.training
        mixed = functional.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True)
        x = x + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        hidden = functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh")
        return x + self.drop(self.down(hidden))


class GPT(nn.Module):
    def __init__(self, work: Language, dropout: float = 0.0) -> None:
        super().__init__()
        self.drop = nn.Dropout(dropout)
        self.tokens = nn.Parameter(torch.empty(work.vocab_size, work.width))
        self.positions = nn.Parameter(torch.empty(work.context, work.width))
        self.blocks = nn.Sequential(
            *[Block(work.width, work.heads, dropout) for _ in range(work.layers)]
        )
        self.norm = nn.LayerNorm(work.width)
        for name, parameter in self.named_parameters():
            adds = 2 * work.layers if name.endswith(("out.weight", "down.weight")) else 1
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.ndim == 2:
                nn.init.normal_(parameter, std=INITIAL_STD / math.sqrt(adds))

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(ids, self.tokens) + self.positions
        # Autocast alone would keep the residual stream in float32, which is slower.
        x = x.bfloat16() if torch.is_autocast_enabled("cuda") else x
        return functional.linear(self.norm(self.blocks(self.drop(x))), self.tokens)

    def forward(self, ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.logits(ids).flatten(0, 1), targets.flatten())


class Network(nn.Sequential):
    def __init__(self, work: Classifier | Field) -> None:
        super().__init__()
        self.loss = functional.mse_loss if isinstance(work, Field) else functional.cross_entropy
        for channels in work.convolutions:
            self.extend([nn.Conv2d(*channels, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2)])
        self.append(nn.Flatten())
        for sizes in itertools.pairwise(work.sizes[:-1]):
            self.extend([nn.Linear(*sizes), nn.ReLU(True)])
        self.append(nn.Linear(*work.sizes[-2:])).to(memory_format=torch.channels_last)

    def forward(self, x: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self.loss(super().forward(x), targets)


class OneDNNLinear(torch.autograd.Function):
    """`functional.linear` on oneDNN. PyTorch's own uses MKL, which can be slow on AMD's CPUs."""

    @staticmethod
    def product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def forward(call, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None):
        call.save_for_backward(x, weight)
        return OneDNNLinear.product(x, weight, bias)

    @staticmethod
    def backward(call, grad: torch.Tensor):
        (x, weight), rows = call.saved_tensors, grad.flatten(0, -2)
        needs_x, _, needs_bias = call.needs_input_grad
        return (
            OneDNNLinear.product(grad, weight.T, None) if needs_x else None,
            OneDNNLinear.product(rows.T, x.flatten(0, -2).T, None),
            rows.sum(0) if needs_bias else None,
        )


def graphed(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    def steps():
        """PyTorch wants a few steps on a side stream before it captures one."""
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
        for _ in range(STEPS_BEFORE_GRAPH):
            yield step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            loss = step()
        while True:
            graph.replay()
            yield loss

    return steps().__next__


def build(work: Workload, device: str, mode: str) -> Runner:
    torch.manual_seed(0)
    on_cuda, compiled = device == "cuda", mode == "compile"
    peak_bytes = torch.cuda.max_memory_allocated if on_cuda else torch.mps.driver_allocated_memory
    device = "mps" if device == "metal" else device
    torch.backends.cudnn.benchmark = True
    torch.set_flush_denormal(True)
    if mode == "onednn":
        functional.linear = lambda x, weight, bias=None: OneDNNLinear.apply(x, weight, bias)
    model = (GPT if isinstance(work, Language) else Network)(work).to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(),
        LR,
        weight_decay=WEIGHT_DECAY,
        fused=True,
        capturable=on_cuda and compiled,
    )
    loss_of = torch.compile(model) if compiled else model
    x, y = (torch.as_tensor(ids, device=device) for ids in work.data())
    x = x.bfloat16() if on_cuda and x.is_floating_point() else x

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=on_cuda, cache_enabled=False):
            loss = loss_of(x, y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        return loss.detach()

    run = graphed(step) if on_cuda and compiled else step
    return Runner(run, peak_bytes)
