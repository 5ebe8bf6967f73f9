"""Every released name, member, argument, sub-command and flag still exists. More may be added."""

import ast
import builtins
import functools
import inspect
import re

import pytest

from tests import surface
from tests.helpers import ROOT

Parameter = inspect.Parameter
POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
COLLECTING = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def read_sections():
    """By heading: the public classes, and by each member's name, the rest of its line."""
    text, sections = (ROOT / "tests/fixtures/released_surface.txt").read_text("utf-8"), {}
    for title, body in re.findall(r"^(\w.*)\n((?: .*\n)*)", text, re.MULTILINE):
        heading, _, classes = title.partition(" is ")
        sections[heading] = (
            classes.replace(",", "").split(),
            dict(re.findall(r" +([\w-]+)(.*)", body)),
        )
    return sections


SECTIONS = read_sections()
COMMANDS = [heading for heading in SECTIONS if heading.startswith("minitorch-ut")]
makers, commands = functools.cache(surface.makers), functools.cache(surface.commands)


def released_members(heading):
    classes, own = SECTIONS[heading]
    bases = [f"{x}()" for x in classes if f"{x}()" in SECTIONS.keys() - {heading}]
    return (released_members(bases[0]) if bases else {}) | own


def parsed(signature):
    names = {}
    exec(f"def function{signature}: pass", names)
    return inspect.signature(names["function"])


def breaks(old, new):
    """How a call that suited the signature `old` could fail, or mean something else, with `new`."""
    current = list(new.parameters.values())
    kept = set()
    for position, was in enumerate(old.parameters.values()):
        if was.kind in COLLECTING:
            found = [x for x in current if x.kind == was.kind]
            # A new positional argument would take the first of the collected ones.
            if was.kind == Parameter.VAR_POSITIONAL:
                found = [x for x in current[position : position + 1] if x in found]
        elif was.kind in POSITIONAL:
            found = [x for x in current[position : position + 1] if x.kind in POSITIONAL]
        else:
            found = [x for x in current if x.kind not in COLLECTING]
        if was.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
            found = [x for x in found if x.name == was.name and x.kind != Parameter.POSITIONAL_ONLY]
        if not found:
            yield f"{was.name} is gone or has moved"
        elif was.default is not was.empty and found[0].default != was.default:
            yield f"{was.name} no longer defaults to {was.default!r}"
        kept.update(x.name for x in found)
    for x in current:
        if x.name not in kept and x.default is x.empty and x.kind not in COLLECTING:
            yield f"{x.name} is new and required"


def faults(owner, members):
    for name, rest in members.items():
        # A property may raise in the state that the object is in.
        if inspect.getattr_static(owner, name, ...) is ... and not hasattr(owner, name):
            yield f"{name} is gone"
        elif inspect.ismodule(owner) and name not in surface.public_names(owner):
            yield f"{name} is no longer exported"
        elif rest == " =" and not surface.is_assignable(owner, name):
            yield f"{name} can no longer be assigned to"
        elif rest.startswith("("):
            now = surface.signature(getattr(owner, name))
            # No release has let a layer's backward take its gradient by keyword.
            if (name, rest, str(now)) == ("backward", "(grad)", "(*grads)"):
                continue
            yield from (f"{name}: {fault}" for fault in breaks(parsed(rest), now))


@pytest.mark.parametrize("root", [x for x in SECTIONS if x not in COMMANDS and " > " not in x])
def test_objects_keep_their_members(root):
    whole, found = makers()[root](), []
    for heading, (classes, _) in SECTIONS.items():
        start, *path = heading.split(" > ")
        if start != root:
            continue
        owner, known = surface.part(whole, path), vars(builtins) | surface.public_classes()
        lost = [f"it is no longer a {x}" for x in classes if not isinstance(owner, known[x])]
        found += [f"{heading}: {x}" for x in (*lost, *faults(owner, released_members(heading)))]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_keep_their_flags(command):
    now, released = surface.flags(commands()[command]), released_members(command)
    for flag, rest in released.items():
        old, new = surface.USUAL_FLAG | ast.literal_eval(rest or "{}"), now[flag]
        assert (flag, new["values"], new["default"]) == (flag, old["values"], old["default"])
        assert old["required"] or not new["required"], flag
        if new["choices"] is not None:
            assert old["choices"] is not None, flag
            assert set(old["choices"]) <= set(new["choices"]), flag
    assert [flag for flag in now if flag not in released and now[flag]["required"]] == []


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", False),
        ("(a, *, b=1)", "(a=0, b=1)", False),
        ("(a, /, *rest, **options)", "(x, *others, c=1, **more)", False),
        ("(a, b=1)", "(a, c=2, b=1)", True),
        ("(a, b=1)", "(a, *, b=1)", True),
        ("(a, b=1)", "(a, b=2)", True),
        ("(a, b=1)", "(a, b)", True),
        ("(a)", "(x)", True),
        ("(a)", "(a, /)", True),
        ("(a)", "(a, *, b)", True),
        ("(*rest)", "(a=1, *rest)", True),
        ("(**options)", "()", True),
    ],
)
def test_what_counts_as_a_break(old, new, is_break):
    assert bool(list(breaks(parsed(old), parsed(new)))) == is_break
