"""Finds the user's source line of an FX node, or its layer where torch's own modules are all that there is."""

import functools
import os
import re
import types

import torch

from braze import dialects, frontend, passes, runtime
from braze.dialects.graph import Location

_FRAME = re.compile(r'^ *File "(.+)", line (\d+)', re.MULTILINE)
# What Python and IPython call code that was typed in. Other names in angle brackets are of generated code.
_TYPED = ("<stdin", "<string>", "<console>", "<python-input-", "<ipython-input-")
_TORCH = os.path.dirname(torch.__file__) + os.sep

_OURS = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (dialects, frontend, passes, runtime))


def is_users(file: str) -> bool:
    """Whether it is a file of the user's, or of a library of models: neither torch's, Braze's nor Python's own."""
    if file.startswith("<"):
        return file.startswith(_TYPED)
    return not file.startswith((_TORCH, *_OURS)) and os.path.dirname(file) != os.path.dirname(os.__file__)


def runs_users_code(frame: types.FrameType) -> bool:
    """Inductor's code is in files outside torch, and Dynamo's guards are in a "<string>" of no module."""
    file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__", ""))
    return is_users(file) and not module.startswith("torch.") and (file != "<string>" or module != "")


def place(file: str, line: int) -> str:
    """For a reader. An installed package's file goes by its path in that package. A layer has no line."""
    return f"{file.rpartition('site-packages' + os.sep)[2]}:{line}" if line else file


@functools.lru_cache(maxsize=4096)
def _innermost_user_frame(trace: str) -> tuple[str, int]:
    frames = [(file, int(line)) for file, line in _FRAME.findall(trace)] or [("", 0)]
    return next((frame for frame in reversed(frames) if not frame[0].startswith(_TORCH)), frames[-1])


def _layer(node: torch.fx.Node) -> str:
    """Such as "Sequential.0.norm1 (LayerNorm)". A node that Braze added takes a neighbour's."""
    for near in (node, *node.all_input_nodes, *node.users):
        if stack := near.meta.get("nn_module_stack") or near.meta.get("fwd_nn_module_stack"):
            # torch.export gives each class by its name.
            layers = [(path, getattr(kind, "__name__", kind).rpartition(".")[2]) for path, kind in stack.values()]
            (root, outer), (path, inner) = layers[0], layers[-1]
            path = path.removeprefix(root).lstrip(".")
            return f"{outer}.{path} ({inner})" if path else outer
    return ""


def location(node: torch.fx.Node) -> Location:
    file, line = _innermost_user_frame(node.meta.get("stack_trace") or "")
    if (not file or file.startswith(_TORCH)) and (layer := _layer(node)):
        file, line = layer, 0
    # A decomposition's parts are put down to the op that the user called.
    target = node.meta.get("original_aten") or node.target
    origin = str(target) if hasattr(target, "namespace") else getattr(target, "__name__", str(target))
    return Location(file, line, 1 if line else 0, origin.removesuffix(".default"))
