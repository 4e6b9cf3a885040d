"""The shape of the source tree: imports point one way, a name means one thing, and every package is shipped."""

import ast
import functools
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]

TOP = ("api", "dialects", "passes", "runtime", "frontend", "tools")
# For each folder, its parts from the lowest layer up. A part may import only from the layers below its own. Every
# subfolder is listed. A module that is not is shared: any part may import it.
LAYERS = {
    ".": "dialects < passes < runtime < frontend < api < tools",
    "dialects": "algebra reducers < ops < mlir",
    "passes": "tensor nest lower < schedule < fusion host < masks < pipeline variants",
    "passes/lower": "common < ttir llvm",
    "passes/schedule": "gpu cpu < rewrites emit < search < staged < steps",
    "runtime": "compat cache < signatures devices < kernels < host < replay marked < executor",
    "runtime/devices": "interface < cuda cpu simulator < placement",
    "runtime/devices/simulator": "formats < checks < interpreter < launcher",
    "frontend": "compat < fx < importer < chunks < attention < flex < tracing autograd report verify < compiled < saved"
    " < backend",
    "frontend/importer": "builder registry < addressing < rules < constants statistics pairs < graph",
    "frontend/importer/rules": "irregular signals",
    "tools": "bench fuzz opinfo opt < codegen < cli",
    "tools/bench": "workloads < worker",
    "tools/bench/workloads": "models < attention products",
    "tools/fuzz": "program templates < compare < attention < check command",
}
MOST_MODULES = 13
SLOW_IMPORTS = {"torch", "triton", "sympy"}


def sources(*folders):
    return [path.relative_to(ROOT) for folder in folders for path in sorted((ROOT / folder).rglob("*.py"))]


def module_name(path):
    parts = path.with_suffix("").parts
    return ".".join(["braze", *parts[parts[0] == "api" :]]).removesuffix(".__init__")


@functools.cache
def tree(path):
    return ast.parse((ROOT / path).read_text())


def imports(path):
    """The full name of everything that a file imports, in functions too."""
    for node in ast.walk(tree(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers(package, folders=TOP):
    paths = sources(*folders)
    return {str(path) for path in paths if any(f"{name}.".startswith(f"{package}.") for name in imports(path))}


def place(name):
    """The folders, and then the module, that a full name in `braze` lies in."""
    parts = name.split(".")[1:]
    return parts if parts and parts[0] in TOP else ["api"]


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_point_one_way(folder):
    layer = {part: at for at, parts in enumerate(LAYERS[folder].split("<")) for part in parts.split()}
    above = list(Path(folder).parts)
    wrong = []
    for path in sources(*TOP) if folder == "." else sources(folder):
        own = path.with_suffix("").parts[len(above)]
        for name in imports(path):
            parts = place(name)
            if name.partition(".")[0] == "braze" and parts[:-1][: len(above)] == above:
                other = parts[len(above)]
                if other != own and {own, other} <= layer.keys() and layer[other] >= layer[own]:
                    wrong.append(f"{path} imports {name}")
    assert wrong == []


def test_every_folder_has_a_layer_a_description_and_few_modules():
    for folder, count in Counter(path.parent for path in sources(*TOP)).items():
        assert folder.name in LAYERS.get(str(folder.parent), "").split(), f"{folder} is in no layer"
        assert ast.get_docstring(tree(folder / "__init__.py")), f"{folder} does not say what lives there"
        assert count - 1 <= MOST_MODULES, f"{folder} needs subfolders"


def test_no_two_classes_share_a_name():
    nodes = (node for path in sources(*TOP) for node in ast.walk(tree(path)))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_private_names_of_torch_and_triton_stay_in_compat():
    private = re.compile(r"(torch(\.\w+)*\._[a-zA-Z]|triton\b)")
    wrong = []
    for path in sources("api", "runtime", "frontend"):
        if path.parent.name != "compat":
            used = (ast.unparse(node) for node in ast.walk(tree(path)) if isinstance(node, ast.Attribute))
            wrong += [f"{path}: {name}" for name in (*imports(path), *used) if private.match(name)]
    assert wrong == []


def test_dialects_and_passes_import_no_torch():
    for package in SLOW_IMPORTS:
        assert importers(package, ("dialects", "passes")) == set()
    # The package's root is imported on the way to them, so it must not either.
    modules = ", ".join(map(module_name, sources("dialects", "passes")))
    code = f"import sys, {modules}; print(sorted({SLOW_IMPORTS} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_one_file_names_the_distribution_of_the_bindings():
    assert importers("torch_mlir") == {"dialects/mlir/bindings.py"}


def test_pyproject_lists_every_package():
    folders = {path.parent for path in sources(*TOP)}
    assert {folder for folder in folders if not (ROOT / folder / "__init__.py").exists()} == set()
    assert sorted(SETUPTOOLS["packages"]) == sorted(module_name(folder / "__init__.py") for folder in folders)
    assert set(SETUPTOOLS["package-dir"].values()) == set(TOP)
