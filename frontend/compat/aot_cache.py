"""Lets a second process skip AOTAutograd. This is the adapter for the private names of torch's cache.

torch works out a key, checks an entry's guards and rebuilds its wrappers. The entries live in Braze's own cache.
"""

import contextlib
import importlib.metadata
import itertools
import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, BypassAOTAutogradCache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from braze import frontend
from braze.frontend.compat import internals, overrides, patches
from braze.runtime.cache import pass_results
from braze.runtime.cache.disk import Cache, digest
from braze.runtime.options import Options

__all__ = ["BypassAOTAutogradCache", "OutputCode", "SerializableAOTDispatchCompiler"]

FRONTEND = digest(
    pass_results.COMPILER,
    pass_results.source_digest(frontend),
    (torch.__version__, torch.version.git_version, importlib.metadata.version("sympy")),
)

_PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor)


def _lifted(graph: GraphModule) -> dict[str, torch.Tensor]:
    """The graph's own tensors that AOTAutograd makes inputs, such as an optimizer's parameters and state."""
    return dict((*graph.named_parameters(remove_duplicate=False), *graph.named_buffers(remove_duplicate=False)))


def _hides_something(module: GraphModule, node: Node, lifted: Mapping[str, torch.Tensor]) -> bool:
    """Whether tracing the node depends on what a key only names: a user's Python code, or a constant's values."""
    target, example = node.target, node.meta.get("example_value")
    if isinstance(example, torch.Tensor) and type(example) not in _PLAIN:
        return True
    # An op that needs a constant takes the float's value, and the entry gets no guard for that.
    if isinstance(example, torch.SymFloat):
        return True
    if isinstance(target, OpOverload | OpOverloadPacket):
        return not str(target).startswith(("aten.", "prims."))
    if node.op == "get_attr":
        is_input = type(lifted.get(str(target))) in _PLAIN
        return not (is_input or isinstance(getattr(module, str(target), None), GraphModule))
    return node.op == "call_module"


def _dense(inputs: Sequence[Any]) -> list[torch.Tensor]:
    return [x for x in inputs if isinstance(x, torch.Tensor) and type(x) in _PLAIN and x.layout == torch.strided]


def obstacle(graph: GraphModule, inputs: Sequence[Any]) -> str | None:
    """Why no key can say all that decides what AOTAutograd makes of Dynamo's graph."""
    if not patches.holds(patches.OWN_ENTRIES):
        return "Braze does not know this release of torch"
    if overrides.any_in_force():
        return "this process overrides an op of torch"
    # Tracing depends on how inputs overlap, which torch's key leaves out.
    lifted = _lifted(graph)
    storages = list(map(internals.storage_of, _dense([*lifted.values(), *inputs])))
    if len(set(storages)) < len(storages):
        return "inputs share memory"
    for module in internals.graph_modules(graph):
        for node in module.graph.nodes:
            if _hides_something(module, node, lifted if module is graph else {}):
                return f"no key can cover {node.name}: a custom op, a subclass, a constant or a float that varies"
        try:
            # torch does not look inside the bodies of higher-order ops.
            autograd_cache.check_cacheable(module)
        except (BypassAOTAutogradCache, AttributeError) as error:
            return str(error).strip().partition("\n")[0]
    return None


def _settings() -> list[object]:
    """The global state that tracing reads, beside what torch's key covers."""
    cuda, backends = torch.backends.cuda, torch.backends
    return [
        [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        (torch.is_autocast_cache_enabled(), torch.is_inference_mode_enabled()),
        (torch.get_default_dtype(), torch.get_default_device()),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (torch._C._get_sdp_priority_order(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        (backends.cudnn.enabled, torch._C._get_cudnn_deterministic(), backends.mkldnn.enabled),
        backends.cpu.get_cpu_capability(),
    ]


def _shape_env() -> Any:
    return AOTAutogradCache._get_shape_env()


def _known_of_sizes() -> list[list[str]]:
    """What Dynamo has learned. Kernels rely on it, and a hit would force an entry's guards on code that has none."""
    if (env := _shape_env()) is None:
        return []
    facts = (internals.known_conditions(env), env.var_to_range.items(), env.replacements.items())
    return [sorted(map(str, part)) for part in facts]


def _keeps_guards(sizes: list[torch.SymInt], since: int) -> bool:
    """Whether an entry has each guard that tracing added. torch drops those on a symbol that it has since replaced."""
    kept = {guard.expr for guard in _shape_env().get_pruned_guards(sizes)}
    added = (guard.expr for guard in _shape_env().guards[since:])
    return all(guard in kept or _shape_env().replace(guard) in (*kept, sympy.true) for guard in added)


def _devices(inputs: Sequence[Any]) -> object:
    gpus = sorted({x.device.index for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda})
    libraries = (torch.backends.cudnn.version(), torch.cuda.current_device()) if gpus else None
    return [torch.cuda.get_device_name(gpu) for gpu in gpus], libraries


def eagers_key(tensors: Sequence[Any], calls: object) -> str | None:
    """For what eager does with these calls, on the devices of those tensors, or `None` if no key can cover that."""
    if overrides.any_in_force():
        return None
    mode = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    return digest("eager", FRONTEND, _settings(), mode, _devices(tensors), calls)


def _parts(graph: GraphModule, inputs: Sequence[Any], options: Options) -> dict[str, str]:
    """A digest of each thing that a key covers. torch's own key has the code and the types again."""
    lifted = list(_lifted(graph).values())
    inputs = [*lifted, *inputs]
    modules = internals.graph_modules(graph)
    # Errors name the user's lines, or else layers.
    metas = [node.meta for module in modules for node in module.graph.nodes]
    lines = [(meta.get("stack_trace"), list(meta.get("nn_module_stack", {}).values())) for meta in metas]
    # torch's key leaves out where each input lies in its storage, which `as_strided` can see.
    places = [(x.storage_offset(), internals.fills_storage(x)) for x in _dense(inputs)]
    traced = lifted + [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    parts = {
        "Braze, torch or Python": FRONTEND,
        "the options": options,
        "autocast, attention or other settings": (_settings(), torch.compiler.config.cache_key_tag),
        "the device": _devices(inputs),
        "the source lines": lines,
        "the graph": [[str(getattr(n.target, "__name__", n.target)) for n in module.graph.nodes] for module in modules],
        "the inputs' types": ([(x.dtype, x.shape, x.stride(), x.requires_grad) for x in _dense(traced)], places),
        "what is known of the sizes": _known_of_sizes(),
    }
    return {name: digest(part) for name, part in parts.items()}


def _last_compile() -> str:
    """The key of the parts that the function being traced was last stored with."""
    context = TracingContext.try_get()
    return digest(
        "last", [(code.co_filename, code.co_qualname) for code in (context.traced_code if context else [])[:1]]
    )


def forecast(graph: GraphModule, inputs: Sequence[Any], options: Options) -> str:
    """What the cache would do for this graph in a run that may use it."""
    if torch.compiler.config.force_disable_caches:
        return "off, by force_disable_caches"
    if not (cache := Cache.default()).limit:
        return "nothing is stored, since BRAZE_CACHE_MIB is 0"
    if reason := obstacle(graph, inputs):
        return f"traced in every process, since {reason}"
    parts = _parts(graph, inputs, options)
    if cache.get(digest("stored", parts)):
        return "an earlier run stored this graph"
    if (last := cache.get(_last_compile())) is None:
        return "a miss, since no run has stored this function"
    changed = [name for name, part in parts.items() if json.loads(last).get(name) != part]
    return f"a miss, since these have changed: {'; '.join(changed)}" if changed else "a miss, since it was evicted"


@contextlib.contextmanager
def stored_in(cache: Cache, graph: GraphModule, inputs: Sequence[Any], options: Options) -> Iterator[None]:
    """Inside, AOTAutograd looks for the graph in `cache`, and puts it there. Dynamo's lock keeps other threads out."""
    tag = digest(parts := _parts(graph, inputs, options))
    traced = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    sizes, guards = AOTAutogradCache._filter_backed_symints(traced), len(_shape_env().guards) if _shape_env() else 0

    def stored(key: str) -> Iterator[bytes]:
        """Entries of one key differ in their guards. Processes that race for a slot each write a whole entry."""
        for slot in itertools.count():
            if (content := cache.get(digest("graph", tag, key, slot))) is None:
                return
            yield content

    def candidates(local: bool, remote: None, key: str) -> Iterator[tuple[Any, bytes, bool]]:
        return ((pickle.loads(content), content, True) for content in stored(key))

    def write(key: str, content: bytes) -> None:
        if not sizes or _keeps_guards(sizes, guards):
            cache.put(digest("graph", tag, key, len(list(stored(key)))), content)
            for note in (digest("stored", parts), _last_compile()):
                cache.put(note, json.dumps(parts).encode())

    with (
        functorch_config.patch(bundled_autograd_cache=True, enable_remote_autograd_cache=False),
        # torch's key does not say which backend made an entry.
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        patches.quick_keys(),
        patches.entries_kept_by(candidates, write),
    ):
        yield
