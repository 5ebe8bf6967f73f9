"""Layer: a Module with a forward and a backward, and the checks around both."""

import copy
import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from minitorch_ut.backends.dtypes import FLOAT64, FLOATS
from minitorch_ut.core import modes, observers, tracing
from minitorch_ut.core.calls import Call, CallStack, Spec, tensors_in
from minitorch_ut.core.module import Module
from minitorch_ut.core.ops import creation
from minitorch_ut.core.storage import tick
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import (
    CaptureError,
    DeviceError,
    DTypeError,
    Error,
    OrderError,
    ShapeError,
)

Method = Callable[..., Any]


@dataclass
class Frame:
    """A forward or backward that is running. `call` is `None` when nothing is being saved."""

    layer: "Layer"
    parent: "Frame | None"
    call: Call | None
    is_backward: bool = False
    needs_input_grad: bool = True


_frame: ContextVar[Frame | None] = ContextVar("frame", default=None)


class Layer(Module):
    """Subclass this, and write `forward` and `backward`."""

    _stack: CallStack
    # The layers that this one stands in for, if a container made it by fusing them.
    _parts: tuple["Layer", ...] = ()

    def __new__(cls, *_: Any, **__: Any) -> Self:
        layer = super().__new__(cls)
        layer._stack = CallStack(layer)
        return layer

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, run in (("forward", _run_forward), ("backward", _run_backward)):
            method = getattr(cls, name)
            if not hasattr(method, "unchecked"):
                setattr(cls, name, _checked(method, name, run))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        attributes = {name: value for name, value in vars(self).items() if name != "_stack"}
        vars(twin).update(copy.deepcopy(attributes, memo))
        return twin

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Tensors in, and a tensor or a tuple of them out. Options go by keyword."""
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def backward(self, *grads: Any, **options: Any) -> Any:
        """One gradient in for each output, and one out for each input."""
        raise NotImplementedError(f"{type(self).__name__} has no backward")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)

    def backpropagate(self, *grads: Any) -> None:
        """`backward`, for when the inputs' gradients are not wanted."""
        _run_backward(self, type(self).backward.unchecked, grads, {}, False)  # type: ignore[attr-defined]

    @property
    def needs_input_grad(self) -> bool:
        """False inside `backpropagate`, where `backward` may skip that work and return `None`."""
        frame = _frame.get()
        return frame is None or frame.layer is not self or frame.needs_input_grad

    def save(self, *values: Any) -> None:
        """Keep tensors (by reference) or plain values for this call's backward."""
        call = self._own_frame("save(...)", "forward").call
        if call is not None:
            call.push(values)

    def saved(self) -> tuple[Any, ...]:
        """The values of this call's latest `save`, always as a tuple."""
        call = self._own_frame("saved()", "backward").call
        assert call is not None
        return call.pop()

    def summary(self, *inputs: Any, **options: Any) -> str:
        """A table of the layers that a call runs: output shapes, parameters and what is fused.

        The call changes nothing.
        """
        from minitorch_ut.core.summary import summarize

        return summarize(self, inputs, options)

    @property
    def _is_saving(self) -> bool:
        return self._own_frame("save(...)", "forward").call is not None

    def _own_frame(self, action: str, phase: str) -> Frame:
        frame = _frame.get()
        if frame is None or frame.layer is not self or frame.is_backward != (phase == "backward"):
            raise OrderError(f"{type(self).__name__}.{action} belongs in that layer's own {phase}")
        return frame

    def _discard_calls(self) -> None:
        self._stack.discard_since()


def _checked(method: Method, name: str, run: Method) -> Method:
    @functools.wraps(method)
    def checked(self: Layer, *tensors: Any, **options: Any) -> Any:
        frame = _frame.get()
        overridden = getattr(type(self), name) is not checked
        if overridden and frame is not None and frame.layer is self:
            # Reached through super(): part of the call that is already running.
            return method(self, *tensors, **options)
        return run(self, method, tensors, options)

    checked.unchecked = method  # type: ignore[attr-defined]
    return checked


def _run_forward(layer: Layer, method: Method, inputs: Any, options: dict[str, Any]) -> Any:
    parent = _frame.get()
    frame = Frame(layer, parent, None)
    token = _frame.set(frame)
    try:
        inputs = tuple([as_input(layer, x) for x in inputs])
        options = {name: _as_option(layer, value) for name, value in options.items()}
        saving = modes.forced_saving()
        if saving is None:
            saving = layer.training if parent is None else parent.call is not None
        if saving:
            frame.call = Call(layer._stack, inputs, None if parent is None else parent.call)
            frame.call.in_eval_mode = not layer.training
            layer._stack.push(frame.call)
            layer._stack.warn_of_pile_up()
        if parent is None and (trace := tracing.active()) is not None:
            trace.layers.append(layer)

        started_at = tick()
        outputs = observers.run(frame, method, inputs, options)
        _check_unwritten(inputs, started_at, "forward wrote to its input")
        listed = outputs if isinstance(outputs, tuple) else (outputs,)
        if not all(isinstance(x, Tensor) for x in listed):
            kinds = ", ".join(type(x).__name__ for x in listed)
            raise DTypeError(f"forward must return a tensor or a tuple of tensors, got {kinds}")
        if frame.call is not None:
            frame.call.outputs, frame.call.finished_at = [Spec.of(x) for x in listed], tick()
        return outputs
    except BaseException as error:
        _abandon(frame, error)
        raise
    finally:
        _frame.reset(token)


def _run_backward(
    layer: Layer, method: Method, grads: Any, options: dict[str, Any], needs_input_grad: bool = True
) -> Any:
    frame = Frame(layer, _frame.get(), None, True, needs_input_grad)
    token = _frame.set(frame)
    try:
        call = _latest_call(frame)
        # Checked before the call is taken, so that it can be tried again with the right gradient.
        grads = _as_gradients(grads, call)
        frame.call = call
        layer._stack.remove(call)
        if frame.parent is None:
            _check_weights(layer, call)

        started_at = tick()
        results = observers.run(frame, method, grads, options)
        _check_unwritten(grads, started_at, "backward wrote to the gradient that it was given")
        return _input_gradients(results, call) if needs_input_grad else None
    except BaseException as error:
        _abandon(frame, error)
        raise
    finally:
        _frame.reset(token)


def _abandon(frame: Frame, error: BaseException) -> None:
    """Discard what a failed call saved, and put the layer's name on the error."""
    if frame.call is not None:
        frame.call.discard()
    if isinstance(error, Error) and not error.names_its_layer:
        error.args, error.names_its_layer = (f"{path_of(frame)}: {error}",), True


def path_of(frame: Frame) -> str:
    """Such as `GPT.blocks.2.attention (MultiHeadAttention)`."""
    root, kind = frame, type(frame.layer).__name__
    while root.parent is not None:
        root = root.parent
    name = name_in(root.layer, frame.layer)
    return f"{type(root.layer).__name__}.{name} ({kind})" if name else kind


def name_in(model: Layer, layer: Layer) -> str:
    """Empty, for the model itself and for a layer that it does not hold."""
    names = {id(member): name for name, member in model._members()}
    return " + ".join(names.get(id(part), "") for part in layer._parts or [layer])


def as_input(layer: Layer, x: Any) -> Tensor | None:
    if x is None or (isinstance(x, Tensor) and not x._storage.weak):
        return x
    if isinstance(x, Tensor | np.ndarray):
        converted: Tensor | None = _as_option(layer, x)
        return converted
    if isinstance(x, np.generic) or (isinstance(x, list) and not tensors_in(x)):
        return as_input(layer, creation.host_array(x, None, FLOAT64))
    raise DTypeError(
        f"inputs must be tensors or NumPy arrays, got {type(x).__name__}; "
        "pass several as separate arguments, and options by keyword"
    )


def _as_option(layer: Layer, value: Any) -> Any:
    """Host arrays go to the layer's device and float dtype; all else is left alone."""
    if isinstance(value, np.ndarray):
        value = creation.host_tensor(value, *layer._placement())
    if isinstance(value, Tensor) and value._storage.weak and value.dtype in FLOATS:
        return value.astype(layer._placement()[1])
    return value


def _latest_call(frame: Frame) -> Call:
    layer, calls = frame.layer, frame.layer._stack.calls
    # The latest call may be a training one from before eval(), not the one that was meant.
    if frame.parent is None and not layer.training and not (calls and calls[-1].in_eval_mode):
        raise OrderError(
            "backward in eval mode, where forward saves nothing; "
            "call .train() first, or run forward under mt.enable_grad()"
        )
    if not calls:
        raise OrderError(
            "backward has nothing saved; each one needs a forward of its own, outside "
            "mt.no_grad() and any other captured function, with no zero_grad() between them"
        )
    if (trace := tracing.active()) is not None and calls[-1].started_at < trace.started_at:
        raise CaptureError("a captured backward needs its forward in the same function")
    return calls[-1]


def _as_gradients(grads: tuple[Any, ...], call: Call) -> list[Tensor | None]:
    if len(grads) != len(call.outputs):
        raise ShapeError(
            f"backward takes one gradient for each output, {len(call.outputs)}; got {len(grads)}"
        )
    checked: list[Tensor | None] = []
    for grad, output in zip(grads, call.outputs, strict=True):
        if output is None or output.dtype not in FLOATS:
            checked.append(None)
            continue
        if grad is None or isinstance(grad, tuple):
            raise DTypeError(f"backward needs a gradient of shape {output.shape}, got {grad!r:.60}")
        if not isinstance(grad, Tensor):
            grad = creation.host_tensor(grad, output.backend, output.dtype)
        if grad.shape != output.shape:
            raise ShapeError(
                f"the gradient has shape {grad.shape}, but the output had {output.shape}"
            )
        if grad._backend is not output.backend:
            raise DeviceError(
                f"the gradient is on {grad.device}, but the output was on {output.backend.device}"
            )
        checked.append(grad.astype(output.dtype))
    return checked


def _input_gradients(results: Any, call: Call) -> Any:
    """What `backward` returned, checked against the inputs."""
    wanted = [spec if spec is not None and spec.dtype in FLOATS else None for spec in call.inputs]
    grads = list(results) if isinstance(results, tuple | list) else [results]
    if results is None and not any(wanted):
        grads = [None] * len(wanted)
    elif results is None or len(grads) != len(wanted):
        raise ShapeError(
            f"backward must return one gradient for each input, {len(wanted)}; "
            f"got {'None' if results is None else len(grads)}"
        )
    for position, (grad, spec) in enumerate(zip(grads, wanted, strict=True)):
        if spec is None or grad is None:
            grads[position] = None
        elif not isinstance(grad, Tensor):
            raise DTypeError(f"backward must return tensors, got {type(grad).__name__}")
        elif grad.shape != spec.shape:
            raise ShapeError(
                f"backward returned a gradient of shape {grad.shape} for input {position}, "
                f"which has {spec.shape}; sum a broadcast one with .sum_to(shape)"
            )
    return tuple(grads) if len(grads) > 1 else grads[0] if grads else None


def _check_weights(layer: Layer, call: Call) -> None:
    for name, parameter in layer.named_parameters():
        if parameter._storage.written_at > call.finished_at:
            raise OrderError(
                f"{name} was written between forward and backward; "
                "update weights after backward, or run forward again"
            )


def _check_unwritten(tensors: Any, since: int, problem: str) -> None:
    for tensor in tensors:
        if tensor is not None and tensor._storage.written_at > since:
            raise OrderError(f"{problem}, which others may still need; write to a .copy()")
