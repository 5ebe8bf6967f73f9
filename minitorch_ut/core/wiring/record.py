"""How one forward of a Network joined its layers, and the backward that follows from that."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minitorch_ut.core.calls import Call, check_saved
from minitorch_ut.core.layer import Layer, as_tuple
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.core.wiring.links import Link, Node

# `None` stands for a value that has no gradient.
Nodes = list[Node | None]
Gradients = Sequence[Tensor | None]


class OpStep(NamedTuple):
    operands: list[tuple[Node, Link]]
    result: Node
    saved_at: int


class LayerStep(NamedTuple):
    layer: Layer
    calls: list[Call]
    inputs: Nodes
    outputs: Nodes

    def backward(self, parent: Call, needs_input_grad: bool) -> Gradients:
        grads = _take(self.outputs)
        if all(grad is None for grad in grads):
            for call in self.calls:
                call.discard()
            return ()
        parent.due = self.calls
        backward = self.layer.backward if needs_input_grad else self.layer.backpropagate
        return as_tuple(backward(*_or_zeros(self.outputs, grads)))


@dataclass
class Record:
    inputs: Nodes = field(default_factory=list)
    steps: list[OpStep | LayerStep] = field(default_factory=list)
    outputs: Nodes = field(default_factory=list)

    def backward(self, call: Call, grads: Gradients, needs_input_grad: bool) -> Any:
        def wants(node: Node | None) -> bool:
            return node is not None and (needs_input_grad or not node.is_of_inputs)

        def deliver(nodes: Sequence[Any], grads: Gradients) -> None:
            for node, grad in zip(nodes, grads, strict=False):
                if grad is not None and wants(node):
                    node.add(grad)

        deliver(self.outputs, grads)
        # Each step goes when it is done, and what it saved goes with it.
        while self.steps:
            step = self.steps.pop()
            if isinstance(step, LayerStep):
                deliver(step.inputs, step.backward(call, any(map(wants, step.inputs))))
            elif (grad := step.result.take()) is not None:
                for node, link in step.operands:
                    if wants(node):
                        check_saved(link.saved, step.saved_at)
                        node.add(link.gradient(grad, *link.saved), link.region)
        if not needs_input_grad:
            return None
        return _or_zeros(self.inputs, _take(self.inputs))


def _take(nodes: Nodes) -> Gradients:
    return [None if node is None else node.take() for node in nodes]


def _or_zeros(nodes: Nodes, grads: Gradients) -> Gradients:
    pairs = zip(nodes, grads, strict=True)
    return [node.zeros() if grad is None and node is not None else grad for node, grad in pairs]
