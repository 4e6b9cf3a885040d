"""Finds the user's source line of an FX node."""

import functools
import os
import re

import torch

from braze import dialects, frontend, passes, runtime
from braze.dialects.graph import Location

_FRAME = re.compile(r'^ *File "(.+)", line (\d+)', re.MULTILINE)
_TORCH = os.path.dirname(torch.__file__) + os.sep

_OURS = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (dialects, frontend, passes, runtime))


def is_users(file: str) -> bool:
    """Whether it is a file of the user's, or of a library of models: neither torch's, Braze's nor Python's own."""
    return not file.startswith((_TORCH, *_OURS, "<")) and os.path.dirname(file) != os.path.dirname(os.__file__)


def place(file: str, line: int) -> str:
    """For a reader. An installed package's file goes by its path in that package."""
    return f"{file.rpartition('site-packages' + os.sep)[2]}:{line}" if file else ""


@functools.lru_cache(maxsize=4096)
def _innermost_user_frame(trace: str) -> tuple[str, int]:
    frames = [(file, int(line)) for file, line in _FRAME.findall(trace)] or [("", 0)]
    return next((frame for frame in reversed(frames) if not frame[0].startswith(_TORCH)), frames[-1])


def location(node: torch.fx.Node) -> Location:
    file, line = _innermost_user_frame(node.meta.get("stack_trace") or "")
    # A decomposition's parts are put down to the op that the user called.
    target = node.meta.get("original_aten") or node.target
    origin = str(target) if hasattr(target, "namespace") else getattr(target, "__name__", str(target))
    return Location(file, line, 1 if file else 0, origin.removesuffix(".default"))
