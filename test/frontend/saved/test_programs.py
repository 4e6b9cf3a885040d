"""Programs from `aot_compile`: a file runs without tracing or compiling, and never runs wrongly."""

import enum
import io
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from support import compare
from torch.autograd import forward_ad

from braze.dialects.target import Cpu
from braze.frontend.importer.graph import Importer
from braze.frontend.saved import container
from braze.passes import pipeline, variants
from braze.runtime.cache import pass_results
from braze.runtime.compat import triton_adapter
from braze.runtime.devices import placement
from braze.runtime.devices.cpu import code
from braze.runtime.kernels import bank

EXAMPLE = Path(__file__).parents[3] / "examples" / "serve.py"


@pytest.fixture(autouse=True)
def enabled():
    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """Calling it moves to empty caches, as in another process, and returns a count of the work that is done there."""
    counts = Counter()

    def count(owner, name, label):
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kw: counts.update([label]) or usual(*args, **kw))

    count(Importer, "run", "traced")
    count(pipeline, "run_levels", "passes")
    count(variants.Variants, "choose", "planned")
    count(variants.Variants, "lower", "lowered")
    count(triton_adapter, "compile_ttir", "compiled")
    count(code, "_compiled", "compiled")

    def move():
        folder = tmp_path / f"caches{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        for name in ("BRAZE", "TORCHINDUCTOR"):
            monkeypatch.setenv(f"{name}_CACHE_DIR", str(folder / name))
        torch.compiler.reset()
        counts.clear()
        return counts

    move()
    return move


def ahead(f, *args, dynamic=False, **options):
    return torch.compile(f, backend="braze", fullgraph=True, dynamic=dynamic, options=options).aot_compile((args, {}))


def saved(program):
    return type(program).serialize(program).serialized_data


def load(data):
    return torch.compiler.load_compiled_function(io.BytesIO(data))


def row_loss(x, w):
    return (x * w).logsumexp(-1)


def results(f, x, w):
    return (y := f(x, w)), torch.autograd.grad(y.sum(), w)


def test_a_loaded_program_compiles_only_the_variants_that_it_lacks(device, elsewhere, each_target):
    def inputs(width):
        return torch.randn(3, width, device=device), torch.randn(width, device=device, requires_grad=True)

    example = inputs(16)
    program = ahead(row_loss, *example, dynamic=True)
    data, want = saved(program), results(program, *example)
    work = elsewhere()
    loaded = load(data)
    torch.testing.assert_close(results(loaded, *example), want, rtol=0, atol=0)
    assert not work
    longer = inputs(3001)
    torch.testing.assert_close(loaded(*longer), row_loss(*longer))
    assert "planned" in work and not {"traced", "passes"} & work.keys()
    # Saved again, it holds what it has compiled since.
    data, work = saved(loaded), elsewhere()
    load(data)(*longer)
    assert not work


@pytest.fixture(scope="module")
def small(request):
    x = torch.randn(4, 8, device=request.config.getoption("--device"))
    with torch._dynamo.config.patch(enable_aot_compile=True):
        program = ahead(row_loss, x, x[0].clone(), simulate=None)
    return program, (x, x[0].clone())


def rewritten(program, change):
    """Loads Braze's part of the file, after `change` has been applied to its header."""
    ours = program._artifacts.compiled_fn
    header, body = container.unpack(ours.serialize_compile_artifacts(ours))
    return ours.deserialize_compile_artifacts(container.pack(header | change, body))


def test_another_release_compiles_the_text_again(small, elsewhere, monkeypatch):
    program, args = small
    data, work = saved(program), elsewhere()
    monkeypatch.setattr(pass_results, "SOURCE", "another")
    with pytest.warns(UserWarning, match="again from its IR, since it was saved by another release"):
        loaded = load(data)
    compare(row_loss, loaded, args)
    assert set(work) == {"passes", "planned", "lowered", "compiled"}


def test_another_cpu_compiles_it_again(elsewhere, monkeypatch):
    args = torch.randn(4, 8), torch.randn(8)
    with monkeypatch.context() as other:
        for module in (placement, bank):
            other.setattr(module, "host_target", lambda: Cpu("generic"))
        data = saved(ahead(row_loss, *args, simulate=None))
    work = elsewhere()
    with pytest.warns(UserWarning, match="saved for .*generic"):
        compare(row_loss, load(data), args)
    assert {"passes", "lowered"} <= work.keys()


def test_a_file_that_cannot_run_here_is_refused_with_the_reason(small, monkeypatch):
    program, _ = small
    for change, reason in [({"torch": "2.1.0"}, "saved with torch 2.1.0"), ({"device": "cuda:99"}, "for cuda:99")]:
        with pytest.raises(container.LoadError, match=reason):
            rewritten(program, change)
    with monkeypatch.context() as later:
        later.setattr(container, "FORMAT", container.FORMAT + 1)
        data = saved(program)
    with pytest.raises(container.LoadError, match="format 2, and this release reads format 1: upgrade"):
        load(data)


def test_a_damaged_file_is_refused(small):
    def flipped(data, at):
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    data = saved(small[0])
    # In torch's part, and in Braze's.
    for at in (300, data.index(b"braze program") + 500, len(data) - 5):
        with pytest.raises(container.LoadError, match="damaged, since its checksum fails"):
            load(flipped(data, at))
        with pytest.raises(container.LoadError, match=f"truncated: it has {at:,} of its {len(data):,} bytes"):
            load(data[:at])
    for at, reason in [(3, "is damaged"), (99, "checksum fails")]:
        with pytest.raises(container.LoadError, match=reason):
            container.unpack(flipped(container.pack({}, b"body"), at))


def test_a_file_runs_on_another_number_of_threads(small):
    data, usual = saved(small[0]), torch.get_num_threads()
    torch.set_num_threads(usual + 1)
    try:
        compare(row_loss, load(data), small[1])
    finally:
        torch.set_num_threads(usual)


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


def test_a_model_that_holds_gradients_is_saved(device, tmp_path):
    def loss(model, x):
        return model(x).sum()

    args, path = (torch.nn.Linear(4, 4, device=device), torch.randn(2, 4, device=device)), tmp_path / "program"
    loss(*args).backward()
    torch.compile(loss, backend="braze", fullgraph=True).aot_compile((args, {})).save_compiled_function(path)
    with path.open("rb") as file:
        torch.testing.assert_close(torch.compiler.load_compiled_function(file)(*args), loss(*args))


def test_other_functions_and_constants_are_refused(device):
    class Twice(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    def f(x, first, second, third, local, sign, eps):
        return F.layer_norm(local(third(second(first(x)))), x.shape, eps=eps) + (1 if sign is Sign.PLUS else -1)

    # Under `dynamic`, Dynamo must start again once it finds that `eps` cannot vary.
    args = [torch.randn(4, device=device), F.gelu, F.silu, lambda x: x.sin(), Twice(), Sign.PLUS, 0.5]
    program = ahead(f, *args, dynamic=True)
    for each in (program, load(saved(program))):
        compare(f, each, args)
        for at, other in enumerate([torch.tanh, F.relu, lambda x: x.cos(), torch.nn.Module(), Sign.MINUS, 0.25], 1):
            with pytest.raises(RuntimeError, match="compiled for" if at < 6 else "0.5"):
                each(*args[:at], other, *args[at + 1 :])


def test_inputs_are_checked_even_without_guards(small):
    loaded, (x, w) = load(saved(small[0])), small[1]
    loaded.disable_guard_check()
    with pytest.raises(ValueError, match=r"has the shape \[2, 8\]"):
        loaded(x[:2], w)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        loaded(forward_ad.make_dual(x, x), w)


def test_no_triton_is_asked_of_the_loading_process(small):
    assert small[0]._artifacts.system_info.triton_version == (0, 0)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        # torch guards on the identity of a builtin, which no file can hold.
        self.fc, self.norm, self.act = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), F.gelu

    def forward(self, x):
        return self.act(self.norm(self.fc(x)))


@pytest.mark.sweep
def test_a_module_trains_with_the_weights_of_the_loading_process(device, elsewhere, each_target):
    x = torch.randn(6, 4, device=device)
    data = saved(torch.compile(Block().to(device), backend="braze", fullgraph=True).forward.aot_compile(((x,), {})))
    work, ours, theirs = elsewhere(), Block().to(device), Block().to(device)
    theirs.load_state_dict(ours.state_dict())
    for model, y in [(ours, load(data)(ours, x)), (theirs, theirs(x))]:
        y.square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert not work
    with pytest.raises(RuntimeError, match="GuardManager check failed"):
        load(data)(ours.eval(), x)


@torch.library.custom_op("saved_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


@torch.compiler.nested_compile_region
def region(x):
    return x.sin() + 1


def with_constant(x):
    return x * torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device), None, x[0]


def with_branches(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), [x])


def with_regions(x):
    return region(region(x))


def with_custom_op(x):
    bump(x[1])
    return x * 2


def with_size_from_data(x):
    return x[x > 0].exp()


@pytest.mark.sweep
@pytest.mark.parametrize("f", [with_constant, with_branches, with_regions, with_custom_op, with_size_from_data])
def test_what_a_graph_names_is_saved_with_it(f, device, elsewhere, each_target):
    x = torch.randn(3, 4, device=device)
    program = ahead(f, x.clone())
    program(x.clone())
    data, work = saved(program), elsewhere()
    compare(f, load(data), (x,))
    assert not work


@pytest.mark.sweep
def test_random_numbers_follow_the_seed(device, elsewhere, each_target):
    x = torch.ones(64, device=device)
    program = ahead(lambda x: F.dropout(x, 0.5), x)
    draws = [(torch.manual_seed(3), f(x), f(x))[1:] for f in (program, load(saved(program)))]
    torch.testing.assert_close(*draws, rtol=0, atol=0)
    assert not torch.equal(*draws[0])


@pytest.mark.sweep
def test_what_cannot_be_saved_says_why(device):
    x = torch.ones(2, 2, device=device)
    with pytest.raises(RuntimeError, match="cannot save this program: it was compiled with the option 'verify'"):
        saved(ahead(row_loss, x, x[0].clone(), verify=True))


@pytest.mark.gpu
def test_the_winners_of_autotune_are_saved(device, elsewhere):
    args = torch.randn(512, 1000, device=device), torch.randn(1000, device=device)
    program = ahead(row_loss, *args, autotune=True)
    want, data, work = program(*args), saved(program), elsewhere()
    assert torch.equal(load(data)(*args), want) and not work


@pytest.mark.sweep
def test_the_example_serves_where_triton_cannot_be_imported(tmp_path):
    for step in ("save", "serve"):
        environment = os.environ | {"BRAZE_CACHE_DIR": str(tmp_path / step)}
        printed = subprocess.check_output([sys.executable, EXAMPLE, step, tmp_path], env=environment, text=True)
    assert "same bits" in printed


def test_cache_artifacts_leave_nothing_to_compile(device, elsewhere, each_target):
    args = torch.randn(3, 16, device=device), torch.randn(16, device=device, requires_grad=True)
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        want = results(torch.compile(row_loss, backend="braze"), *args)
        data, _ = torch.compiler.save_cache_artifacts()
    work = elsewhere()
    torch.compiler.load_cache_artifacts(data)
    torch.testing.assert_close(results(torch.compile(row_loss, backend="braze"), *args), want, rtol=0, atol=0)
    assert not work


FLEET = """
import sys, pathlib, torch
file, device = pathlib.Path(sys.argv[1]), sys.argv[2]
if loads := file.exists():
    torch.compiler.load_cache_artifacts(file.read_bytes())
    assert "braze" not in sys.modules
    from braze.passes import pipeline, variants
    from braze.runtime.compat import triton_adapter
    from braze.runtime.devices.cpu import code
    pipeline.run_levels = variants.Variants.__init__ = triton_adapter.compile_ttir = code._compiled = sys.exit
x = torch.randn(7, 300, device=device, requires_grad=True)
torch.compile(lambda x: x.softmax(1)[:, 0].sum(), backend="braze", dynamic=True)(x).backward()
file.write_bytes(torch.compiler.save_cache_artifacts()[0])
"""


@pytest.mark.sweep
def test_artifacts_load_before_braze_is_imported(device, elsewhere, tmp_path):
    for _ in ("saves", "loads"):
        elsewhere()
        subprocess.run([sys.executable, "-c", FLEET, tmp_path / "artifacts", device], check=True)
