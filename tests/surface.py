"""Lists what users can reach: names, members of public objects, signatures and flags.

`fixtures/released_surface.txt` is what this file prints when the released package is first on
`PYTHONPATH`. Print it again only for a new release.
"""

import argparse
import ast
import contextlib
import inspect
import re
import typing
from unittest import mock

import numpy as np

import minitorch_ut as mt
from minitorch_ut import errors, init, layers, models, ops
from minitorch_ut.cli.main import main

NAMESPACES = dict(mt=mt, init=init, layers=layers, models=models, ops=ops, errors=errors)
# The other special methods are Python's own bookkeeping.
OPERATOR = re.compile(
    r"__([ri]?(add|sub|mul|matmul|truediv|floordiv|mod|pow|and|or|xor)|neg|pos|abs|invert|[lg][te]"
    r"|eq|ne|bool|int|float|index|len|iter|next|contains|[gs]etitem|delitem|call|enter|exit|array"
    r"|dlpack|dlpack_device)__"
)
# What the listing leaves unsaid about a flag.
USUAL_FLAG = {"values": 1, "required": False, "default": None, "choices": None}
HEADER = """\
# The released surface. A heading names a module, a command, or an object that tests/surface.py
# makes; "a > b" is the part b of a. After "is" come the object's public classes, and it also has
# the members listed for those. "name =" can be assigned to, and "..." is a default with no literal.
"""


def public_names(namespace):
    if namespace is errors:
        return [name for name, x in vars(errors).items() if inspect.isclass(x)]
    return sorted(namespace.__all__) + ["__version__"] * (namespace is mt)


def public_classes():
    found = {
        f"{prefix}.{name}": getattr(namespace, name)
        for prefix, namespace in NAMESPACES.items()
        for name in public_names(namespace)
    }
    return {name: x for name, x in found.items() if inspect.isclass(x)}


def _instances():
    """One of each public class. The arguments are given for those that need any."""
    linear, sizes = layers.Linear(2, 2), (8, 4, 1, 2, 8)
    arguments = {
        "Linear Embedding PositionEmbedding": (2, 2),
        "Conv1d Conv2d": (2, 2, 1),
        "MultiHeadAttention TransformerEncoderLayer TransformerDecoderLayer": (8, 2),
        "AvgPool2d MaxPool2d BatchNorm1d BatchNorm2d LayerNorm RMSNorm SinusoidalPositions": (2,),
        "Dropout": (0.5,),
        "EMA Recompute Residual": (linear,),
        "TiedHead": (layers.Embedding(2, 2),),
        "SGD Adam AdamW Muon": ([linear.weight], 0.1),
        "Buffer Parameter": (np.ones(2),),
        "GPTConfig LlamaConfig": sizes,
        "TransformerConfig": (8, 8, 1, 2, 8),
        "GPT": (models.GPTConfig(*sizes),),
        "Llama": (models.LlamaConfig(*sizes),),
        "Transformer": (models.TransformerConfig(8, 8, 1, 2, 8),),
        "MLP": ([2, 2, 2],),
        "ResNet": (2, 1, (2, 4), 1),
        "CachedDecoder": (models.GPT(models.GPTConfig(*sizes)).eval(), 4),
    }
    given = {name: x for names, x in arguments.items() for name in names.split()}
    made = {"Tensor": mt.tensor([1.0]), "Batches": mt.Batches(np.ones(2), batch_size=1)}

    def make(name, kind):
        return made[name] if name in made else kind(*given.get(name, ()))

    return {
        f"{name}()": lambda name=name, kind=kind: make(name.partition(".")[2], kind)
        for name, kind in public_classes().items()
    }


def _profiled():
    with mt.profile() as times:
        layers.Tanh()(mt.tensor([1.0], "float64"))
    return times


def _results():
    """What functions return, where that is not a tensor or one of Python's own types."""
    x, vector, matrix = (ops.ones(shape, "float64") for shape in ((2, 2, 2, 2), (2,), (2, 2)))
    # The real one needs NVRTC.
    inspection = typing.get_type_hints(mt.inspect_kernel)["return"]
    return {
        "mt.capture()(function)": lambda: mt.capture()(lambda: None),
        "mt.data_parallel()": lambda: mt.data_parallel(layers.Linear(2, 2)),
        "mt.debug()": mt.debug,
        "mt.enable_grad()": mt.enable_grad,
        "mt.no_grad()": mt.no_grad,
        "mt.inspect_kernel()": lambda: object.__new__(inspection),
        "with mt.profile() as times": _profiled,
        "times.layers[0]": lambda: _profiled().layers[0],
        "ops.attention()[1]": lambda: ops.attention(x, x, x)[1],
        "ops.avg_pool2d()[1]": lambda: ops.avg_pool2d(x, 2)[1],
        "ops.batch_norm()[1]": lambda: ops.batch_norm(x, vector, vector)[1],
        "ops.conv2d()[1]": lambda: ops.conv2d(x, x)[1],
        "ops.dropout()[1]": lambda: ops.dropout(x, 0.5)[1],
        "ops.layer_norm()[1]": lambda: ops.layer_norm(x, vector, vector)[1],
        "ops.linear()[1]": lambda: ops.linear(x, matrix)[1],
        "ops.max_pool2d()[1]": lambda: ops.max_pool2d(x, 2)[1],
        "ops.rms_norm()[1]": lambda: ops.rms_norm(x, vector)[1],
    }


def makers():
    """By heading, a function that gives the object."""
    return {name: lambda x=x: x for name, x in NAMESPACES.items()} | _instances() | _results()


def commands():
    """By heading, the parser of the program and of each sub-command."""
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True)
    with stop as parse, contextlib.suppress(SystemExit):
        parse.side_effect = SystemExit
        main([])

    def walk(name, parser):
        yield name, parser
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for word, child in action.choices.items():
                    yield from walk(f"{name} {word}", child)

    return dict(walk("minitorch-ut", parse.call_args.args[0]))


def flags(parser):
    """By flag, or by position, what it takes."""
    found = {}
    for position, action in enumerate(x for x in parser._actions if not x.option_strings):
        found[f"argument-{position + 1}"] = action
    found |= {flag: action for action in parser._actions for flag in action.option_strings}
    return {
        flag: {
            "values": 1 if action.nargs is None else action.nargs,
            "required": action.required,
            "default": None if action.default is argparse.SUPPRESS else literal(action.default),
            "choices": action.choices and list(action.choices),
        }
        for flag, action in found.items()
    }


def literal(value):
    try:
        return ast.literal_eval(repr(value))
    except (SyntaxError, ValueError):
        return ...


def signature(function):
    """Without annotations and private keywords."""
    if inspect.isclass(function):
        if not inspect.isfunction(function.__init__):
            return inspect.Signature()
        function = function.__init__.__get__(function)
    return inspect.Signature(
        x.replace(
            annotation=x.empty, default=x.empty if x.default is x.empty else literal(x.default)
        )
        for x in inspect.signature(function).parameters.values()
        if not x.name.startswith("_")
    )


def is_assignable(owner, name):
    found = inspect.getattr_static(owner, name, None)
    if isinstance(found, property):
        return found.fset is not None
    is_frozen = getattr(getattr(owner, "__dataclass_params__", None), "frozen", False)
    return not (is_frozen or isinstance(owner, tuple))


def _line(owner, name):
    found = inspect.getattr_static(owner, name, None)
    if OPERATOR.fullmatch(name) and (name != "__call__" or _is_context(owner)):
        return name
    if inspect.isroutine(found) or inspect.isclass(found):
        return name + str(signature(getattr(owner, name))).replace("=Ellipsis", "=...")
    return name + " =" * (is_assignable(owner, name) and not inspect.ismodule(owner))


def _is_context(owner):
    return type(owner).__module__ == "contextlib"


def _members(owner):
    if inspect.ismodule(owner):
        return [_line(owner, name) for name in public_names(owner)]
    builtin = [x for x in type(owner).__mro__ if x.__module__ == "builtins"]

    def is_public(name):
        if any(vars(x).get(name, x) is getattr(type(owner), name, None) for x in builtin):
            return False
        return OPERATOR.fullmatch(name) or (name[0].isalpha() and not _is_context(owner))

    return [_line(owner, name) for name in dir(owner) if is_public(name)]


def _parts(owner):
    """The modules in a module, and the lists and dicts that hold them."""
    if isinstance(owner, list):
        owner = {str(index): x for index, x in enumerate(owner)}
    named = vars(owner) if isinstance(owner, mt.Module) else owner
    return {
        name: x
        for name, x in (named.items() if isinstance(named, dict) else ())
        if not name.startswith("_") and (isinstance(x, mt.Module) or _parts(x))
    }


def part(owner, path):
    for name in path:
        if name.isdigit():
            owner = owner[int(name)]
        else:
            owner = owner[name] if isinstance(owner, dict) else getattr(owner, name)
    return owner


def _sections(heading, owner, samples):
    """`samples` has the name and an instance of each public class."""
    kinds = [x for x in type(owner).__mro__ if x in samples]
    others = [samples[x][1] for x in kinds if samples[x][1] is not owner]
    names = [samples[x][0] for x in kinds]
    if " > " in heading:
        names = names[:1]
    builtin = [x for x in type(owner).__mro__ if x.__module__ == "builtins"]
    names += [x.__name__ for x in builtin if issubclass(x, Exception | tuple)]
    yield heading + f" is {', '.join(names)}" * bool(names)
    inherited = _members(others[0]) if others else []
    yield from (f"    {line}" for line in _members(owner) if line not in inherited)
    for name, child in _parts(owner).items():
        yield from _sections(f"{heading} > {name}", child, samples)


def listing():
    objects = {heading: make() for heading, make in makers().items()}
    samples = {x: (name, objects[f"{name}()"]) for name, x in reversed(public_classes().items())}
    for heading, owner in objects.items():
        yield from _sections(heading, owner, samples)
    for heading, parser in commands().items():
        yield heading
        for flag, facts in flags(parser).items():
            unusual = {name: x for name, x in facts.items() if x != USUAL_FLAG[name]}
            yield f"    {flag} {unusual or ''}".replace("Ellipsis", "...").rstrip()


if __name__ == "__main__":
    print(HEADER + "\n".join(listing()))
