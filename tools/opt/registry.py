"""Builds passes from their text: `name`, `a=1 b=x` as options, and `one,two{a=1}` as a pipeline."""

import dataclasses
import inspect
import re
import shlex
import types
import typing
from typing import Any

from braze.passes.base import Pass
from braze.passes.pipeline import PASSES
from braze.tools.errors import UsageError
from braze.tools.opt.native import CSE, Canonicalize

REGISTRY: dict[str, type[Pass]] = {**PASSES, CSE.name: CSE, Canonicalize.name: Canonicalize}

_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_ANCHORS = ("builtin.module", "func.func")
_EMPTY = re.compile(r"(?:builtin.module|func.func)\(\s*\)\s*,?")
_STEP = re.compile(r"\s*(?P<name>[\w.-]+)\s*(?:(?P<opens>\()|(?:\{(?P<options>[^{}]*)\})?(?P<closes>[\s)]*)(?:,|$))")


def summary(kind: type[Pass]) -> str:
    return " ".join((inspect.getdoc(kind) or "").split("\n\n")[0].split())


def option_types(kind: type[Pass]) -> dict[str, Any]:
    """Each option by its name on the command line. `None` is only ever a default, so `int | None` gives `int`."""
    hints = typing.get_type_hints(kind)
    found = {}
    for field in dataclasses.fields(kind):
        hint = hints[field.name]
        if typing.get_origin(hint) in (types.UnionType, typing.Union):
            hint = next(member for member in typing.get_args(hint) if member is not types.NoneType)
        found[field.name.replace("_", "-")] = hint
    return found


def spelling(hint: Any) -> str:
    """How a value of this type is written: `<int>`, `<str>:<int>,...`."""
    members = typing.get_args(hint)
    if typing.get_origin(hint) is typing.Literal:
        return "|".join(members)
    if typing.get_origin(hint) is tuple:
        return f"{spelling(members[0])},..." if members[-1] is ... else ":".join(map(spelling, members))
    return "true|false" if hint is bool else f"<{hint.__name__}>"


def _value(hint: Any, text: str) -> Any:
    members = typing.get_args(hint)
    if typing.get_origin(hint) is typing.Literal:
        return members[members.index(text)]
    if typing.get_origin(hint) is tuple:
        if members[-1] is ...:
            return tuple(_value(members[0], item) for item in text.split(",") if item)
        return tuple(_value(member, item) for member, item in zip(members, text.split(":"), strict=True))
    return _TRUTH[text.lower()] if hint is bool else hint(text)


def build(name: str, options: str = "") -> Pass:
    if name not in REGISTRY:
        raise UsageError(f"unknown pass '{name}'; the passes are {', '.join(REGISTRY)}")
    hints, values = option_types(REGISTRY[name]), {}
    try:
        for option in shlex.split(options):
            key, given, text = option.partition("=")
            if (hint := hints.get(key.replace("_", "-"))) is None:
                known = f"its options are {', '.join(hints)}" if hints else "it has none"
                raise UsageError(f"pass '{name}' has no option '{key}'; {known}")
            try:
                values[key.replace("-", "_")] = _value(hint, text if given or hint is not bool else "true")
            except (ValueError, KeyError):
                raise UsageError(f"option '{key}' of pass '{name}' must be {spelling(hint)}, not '{text}'") from None
        return REGISTRY[name](**values)
    except ValueError as error:
        raise UsageError(f"bad options for pass '{name}': {error}") from None


def build_pipeline(text: str) -> list[Pass]:
    """Every pass runs on the whole module, so anchors such as `builtin.module(...)` only group."""
    passes, depth, rest = [], 0, _EMPTY.sub("", text).strip()
    while rest and depth >= 0:
        step = _STEP.match(rest)
        if step is None or (step["opens"] and step["name"] not in _ANCHORS):
            raise UsageError(f"cannot read the pipeline at '{rest[:40]}': expected builtin.module(one,two{{a=1 b=x}})")
        if step["opens"]:
            depth += 1
        else:
            passes.append(build(step["name"], step["options"] or ""))
            depth -= step["closes"].count(")")
        rest = rest[step.end() :]
    if depth:
        raise UsageError(f"the parentheses of the pipeline '{text}' do not match")
    return passes
