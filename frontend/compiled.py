"""One graph from AOTAutograd, on its way from the importer to an executor."""

import contextlib
import copy
import dataclasses
import functools
import pickle
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule

from braze.dialects.graph import IRError, Module
from braze.dialects.mlir import text
from braze.dialects.mlir.writer import Writer
from braze.dialects.ops.tensor import CALL
from braze.dialects.types import OBJECT, TensorType
from braze.frontend.autograd import aliases, transforms
from braze.frontend.compat import internals
from braze.frontend.compat.aot_cache import BypassAOTAutogradCache, OutputCode
from braze.frontend.flex.expand import expand_flex_attention
from braze.frontend.fx import control
from braze.frontend.fx.chunk_loop import BODY, run_in_chunks
from braze.frontend.fx.locations import place
from braze.frontend.fx.marks import EXPOSED
from braze.frontend.fx.traced import graph_device
from braze.frontend.importer.constants import keep_constants
from braze.frontend.importer.graph import Importer
from braze.frontend.importer.pairs import with_complex
from braze.frontend.progress import progress, without_collection
from braze.frontend.report import GraphReport, Report, open_reports, recorder, timeline
from braze.frontend.report.findings import Finding
from braze.frontend.report.step import StepSite
from braze.frontend.verify import NotFinite, VerifyingExecutor
from braze.frontend.verify.draws import separate_masks
from braze.passes import clock
from braze.passes.blame import blame, is_blamed
from braze.runtime import reproducer
from braze.runtime.cache import pass_results
from braze.runtime.cache.disk import Bundle, Cache, digest
from braze.runtime.executor import Executor
from braze.runtime.options import Options

Run = Callable[[list[Any]], list[Any]]

UNCHECKED = "stop_at_nan does not check a function that was compiled earlier. Call torch.compiler.reset() first."


def _shows_stages(options: Options, reports: Iterable[Report]) -> bool:
    return options.dump is not None or options.verify or any(reports)


def cache_for(options: Options, reports: Iterable[Report]) -> Cache | None:
    """`None` where every stage must really run."""
    if _shows_stages(options, reports) or torch.compiler.config.force_disable_caches:
        return None
    return Cache.default()


class CompiledGraph(OutputCode):
    """Takes one list of inputs, which it clears. It pickles as the imported module, for AOTAutograd's cache.

    `kind` is "inference", "forward", "backward" or "body". The graphs of a program that may be saved share a `bundle`.
    """

    # Its base is a dataclass, by which all graphs would be equal.
    __eq__, __hash__ = object.__eq__, object.__hash__
    _stops_at_nan = False

    def __init__(
        self, kind: str, graph: GraphModule, options: Options, reports: Iterable[Report], bundle: Bundle | None = None
    ) -> None:
        if BODY in graph.meta:
            # The loops of the forward and the backward graph must find the same bits.
            options = dataclasses.replace(options, products="library", replay=False)
        if stops_at_nan := any(report.stop_at_nan for report in reports):
            # Each op is repeated in eager, which could not repeat a fused draw.
            options = dataclasses.replace(options, rng="eager")
        is_checked = options.verify or stops_at_nan
        # Whether a table is kept depends on its size, and ATen's bits are not a kernel's.
        if not (is_checked or options.batch_invariant):
            keep_constants(graph)
        expand_flex_attention(graph, options)
        if is_checked and options.rng != "eager":
            separate_masks(graph.graph)
        self._kind, self._options, self._device = kind, options, graph_device(graph)
        # The calls of a region share one.
        body = functools.cache(
            functools.partial(CompiledGraph, "body", options=options, reports=reports, bundle=bundle)
        )
        importer = Importer(graph, self._device, options.rng == "eager", body, packs=not is_checked)
        try:
            with internals.unset_fake_temporarily(), clock.phase("the importer"):
                module, self._objects, self._constants, self._fixed = importer.run()
                self._complex = importer.complex_inputs, importer.complex_outputs
        except Exception as error:
            blame(error, "importer", importer.builder.loc)
            raise
        self._module, self._digest = pass_results.dumps(module), digest(Writer().module(module))
        self._donated = _donated(graph, module) if kind == "backward" else graph.meta.get(BODY, ())
        self._aliases = aliases.find(graph.graph) if kind in ("inference", "forward") else []
        # For gradients that have tangents. An entry of the cache holds it pickled, since it is slow to load.
        self._graph: GraphModule | bytes | None = graph if kind == "backward" else None
        self._verifier: Callable[..., Executor] | None = None
        if is_checked:
            on_nan = functools.partial(_stop_at_nan, kind, weakref.WeakSet(reports)) if stops_at_nan else None
            self._verifier = functools.partial(VerifyingExecutor, graph, importer.env, on_nan, module)
            self._donated, self._stops_at_nan = (), stops_at_nan
        self._begin(reports, bundle)

    def _begin(self, reports: Iterable[Report], bundle: Bundle | None) -> None:
        self._bundle, self._compile = bundle, recorder.current
        # Weakly, so that the backward graph of a function that outlives its report keeps no stages.
        self._reports = weakref.WeakSet(reports)
        # By whether the run overwrites saved tensors.
        self._runs: dict[bool, Run] = {}
        self._executors: dict[bool, Executor] = {}
        internals.boxed(self)

    def __call__(self, inputs: Any) -> list[Any]:
        if self._kind == "backward" and transforms.has_tangents(inputs):
            return self._run_in_eager(inputs)
        donates = bool(self._donated) and (self._kind == "body" or not internals.retains_graph())
        # The user's code may have kept one, as a hook for saved tensors can.
        donates = donates and all(internals.holds_alone(inputs, at) for at in self._donated)
        return (self._runs.get(donates) or self.build(donates))(inputs)

    def _run_in_eager(self, inputs: list[Any]) -> list[Any]:
        if self._graph is None:
            raise NotImplementedError("the backward pass of a program that was loaded takes no dual tensors")
        transforms.leave_to_eager(self._options)
        if isinstance(self._graph, bytes):
            self._graph = pickle.loads(self._graph)
        assert isinstance(self._graph, GraphModule)
        return list(self._graph.forward(*inputs))

    @without_collection()
    def build(self, donates: bool = False) -> Run:
        """Run the passes. A backward graph waits for its first call, which may never come."""
        options, module = self._options, pickle.loads(self._module)
        reports = {*self._reports, *open_reports()}
        if options.strict:
            _refuse_fallbacks(module)
        unwatched = internals.outside_alias_check if _hands_objects_to_aten(module) else contextlib.nullcontext
        if donated := self._donated if donates else ():
            module.main.attrs["braze.donated"] = donated
        subject = self._digest, donated, dataclasses.replace(options, dump=None)
        kept = pass_results.Memo(cache_for(options, reports), subject, self._bundle, _shows_stages(options, reports))
        # A verifier changes the module.
        kept = pass_results.Memo() if self._verifier else kept
        timed = any(report.timed for report in reports)
        make = self._verifier or functools.partial(Executor, module)
        with progress(f"fusing the {self._kind} graph"), internals.unset_fake_temporarily():
            try:
                executor = make(self._device, options, self._objects, keep_stages=bool(reports), timed=timed, memo=kept)
            except Exception as error:
                if isinstance(error, IRError):
                    blame(error, "host program")
                if is_blamed(error):
                    imported = pickle.loads(self._module)
                    imported.target, imported.main.attrs = module.target, module.main.attrs
                    reproducer.attach(error, imported, options)
                raise
            if self._kind in ("inference", "forward"):
                # Meanwhile the backward graph is imported, and Dynamo builds its guards.
                executor.start_compiling()
            for report in reports:
                report.graphs.append(GraphReport(self._kind, executor, self._compile))
            for body in self._bodies():
                if not body._runs:
                    body.build(bool(body._donated))
        self._executors[donates] = executor
        timeline.graphs.add(self)
        run, runs, kind = self._runner(executor.run_boxed), self._runs, self._kind

        def first_run(inputs: list[Any]) -> list[Any]:
            runs[donates] = run
            with progress(f"compiling the {kind} graph's kernels"), without_collection(), unwatched():
                return run(inputs)

        runs[donates] = first_run
        return first_run

    @contextlib.contextmanager
    def _running(self, runs: dict[bool, Run]) -> Iterator[None]:
        usual = dict(self._runs)
        self._runs.update(runs)
        try:
            yield
        finally:
            self._runs.update(usual)

    def marked(self, marks: timeline.MarkedRun) -> contextlib.AbstractContextManager[None]:
        """Inside, calls tell the timeline of their steps."""

        @functools.cache
        def program(executor: Executor) -> Run:
            return self._runner(executor.marked(marks, functools.partial(StepSite, executor)))

        def run(executor: Executor, inputs: list[Any]) -> list[Any]:
            marks.has_checks |= self._verifier is not None
            marks.begin(None)
            try:
                return program(executor)(inputs)
            finally:
                marks.end()

        return self._running({donates: functools.partial(run, each) for donates, each in self._executors.items()})

    def expected_to_stop(self) -> contextlib.AbstractContextManager[None]:
        """Inside, a call warns unless it would stop at a NaN."""

        def run(usual: Run, inputs: list[Any]) -> list[Any]:
            warnings.warn(UNCHECKED, stacklevel=1)
            return usual(inputs)

        unchecked = {} if self._stops_at_nan else self._runs
        return self._running({donates: functools.partial(run, usual) for donates, usual in unchecked.items()})

    def _bodies(self) -> list["CompiledGraph"]:
        return [held for held in self._objects.values() if isinstance(held, CompiledGraph)]

    def compile(self) -> None:
        """Build what a usual call runs, and compile its kernels for the sizes that were traced."""
        if (donates := bool(self._donated)) not in self._executors:
            self.build(donates)
        with progress(f"compiling the {self._kind} graph's kernels"), without_collection():
            self._executors[donates].compile()
        for body in self._bodies():
            body.compile()

    def portable(self) -> dict[str, Any]:
        """What a file holds of it. Another release reads this, so a change needs a new `saved.container.FORMAT`."""
        if self._verifier:
            raise ValueError("it was compiled with the option 'verify', or to stop at a NaN")
        objects = {name: x.portable() if isinstance(x, CompiledGraph) else x for name, x in self._objects.items()}
        return {
            "kind": self._kind,
            "options": dataclasses.asdict(dataclasses.replace(self._options, dump=None)),
            "device": str(self._device),
            "text": Writer().module(pickle.loads(self._module)),
            "module": self._module,
            "objects": objects,
            "bodies": [name for name, x in self._objects.items() if isinstance(x, CompiledGraph)],
            "constants": self._constants,
            "fixed": self._fixed,
            "complex": self._complex,
            "donated": tuple(self._donated),
            "aliases": list(map(tuple, self._aliases)),
        }

    @classmethod
    def restored(cls, saved: dict[str, Any], bundle: Bundle, same_source: bool) -> "CompiledGraph":
        """From what `portable` gave. Only the source that pickled the module can read it: others read the text."""
        self = cls.__new__(cls)
        self._kind, self._options, self._device = (
            saved["kind"],
            Options(**saved["options"]),
            torch.device(saved["device"]),
        )
        bodies = {name: cls.restored(saved["objects"][name], bundle, same_source) for name in saved["bodies"]}
        self._objects, self._constants, self._fixed = saved["objects"] | bodies, saved["constants"], saved["fixed"]
        self._module, self._digest = saved["module"], digest(saved["text"])
        if not same_source:
            self._module = pass_results.dumps(text.from_mlir(text.parse_mlir(saved["text"])))
        self._donated, self._aliases = saved["donated"], [aliases.Alias(*alias) for alias in saved["aliases"]]
        self._complex = saved["complex"]
        self._graph = self._verifier = None
        self._begin((), bundle)
        return self

    def _runner(self, run: Run) -> Run:
        constants, fixed, shared = self._constants, list(self._fixed.items()), self._aliases

        def run_graph(inputs: list[Any]) -> list[Any]:
            inputs += constants
            outputs = run(inputs)
            for at, value in fixed:
                outputs.insert(at, value)
            aliases.restore(shared, outputs)
            return outputs

        return with_complex(run_graph if constants or fixed or shared else run, *self._complex)

    def prepare_for_serialization(self) -> None:
        held = [each for each in self._objects.values() if each is not run_in_chunks and each is not control.region]
        if not all(isinstance(each, CompiledGraph) and not each._objects for each in held):
            raise BypassAOTAutogradCache(f"the graph needs objects of this process: {', '.join(self._objects)}")
        if isinstance(graph := self._graph, GraphModule):
            # What tracing noted on the module does not pickle.
            with internals.unset_fake_temporarily():
                self._graph = pickle.dumps(GraphModule(graph, copy.deepcopy(graph.graph)))

    def __getstate__(self) -> dict[str, Any]:
        # torch pickles an entry while it traces, and a tensor's way to and from a GPU is made of ops.
        with internals.unset_fake_temporarily():
            constants = pickle.dumps(self._constants)
        return vars(self) | {"_runs": {}, "_executors": {}, "_reports": (), "_compile": None, "_constants": constants}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with internals.unset_fake_temporarily():
            vars(self).update(state, _constants=pickle.loads(state["_constants"]))

    def __deepcopy__(self, _: object) -> "CompiledGraph":
        """torch copies an entry that it loads, to keep it as it was. Loading changes nothing here."""
        return self

    def post_compile(self, *_: Any, **__: Any) -> None:
        """AOTAutograd has loaded this from its cache, or from a file."""
        if self._kind != "backward":
            self.build()


def _stop_at_nan(kind: str, reports: Iterable[Report], found: NotFinite) -> None:
    title = f"{found.op} made {found.made}" + ", in the backward pass" * (kind == "backward")
    finding = Finding(title, place(found.loc.file, found.loc.line), f"Its operands: {found.operands}")
    for report in reports:
        report.nan = report.nan or finding
    raise FloatingPointError(str(finding))


def _hands_objects_to_aten(module: Module) -> bool:
    """Complex tensors are objects."""
    calls = (op for op in module.main.ops if op.name == CALL and op.attrs["target"].startswith("aten."))
    return any(value.type == OBJECT for op in calls for value in op.operands)


def _refuse_fallbacks(module: Module) -> None:
    ops = [op for op in module.main.ops if op.name == CALL and op.attrs["kind"] == "fallback"]
    if ops:
        places = dict.fromkeys(f"{op.attrs['target'].removeprefix('object.')} at {op.loc}" for op in ops)
        raise NotImplementedError("Braze is strict, and these would fall back to ATen:\n  " + "\n  ".join(places))


def _donated(graph: GraphModule, module: Module) -> tuple[int, ...]:
    """The saved tensors that may be overwritten: those that fill a storage which nothing else holds."""
    arguments = graph.graph.find_nodes(op="placeholder")
    examples = [node.meta.get("val") for node in arguments]
    dense = {at: x for at, x in enumerate(examples) if isinstance(x, torch.Tensor) and x.layout == torch.strided}
    holders = Counter(map(internals.storage_of, dense.values()))
    return tuple(
        at
        for at in internals.take_donated_positions()
        if at in dense and holders[internals.storage_of(dense[at])] == 1 and internals.fills_storage(dense[at])
        if not arguments[at].meta.get(EXPOSED) and isinstance(module.main.args[at].type, TensorType)
    )
