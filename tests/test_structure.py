"""Imports run in one direction, private names stay in their package, and the public signatures do not change."""

import ast
import importlib.util
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import fusedtp as tp

from support import ROOT

pytestmark = pytest.mark.cpu
SOURCES = sorted([*ROOT.glob("fusedtp/**/*.py"), *ROOT.glob("bench/*.py"), *ROOT.glob("docs/*.py")])
# Only these files may use the private names of torch, Transformers and the libraries around it.
COMPAT = [
    ROOT / "fusedtp" / name for name in ("_compat.py", "_core/dtensors.py", "_core/dtensor_handlers.py", "hf/compat.py")
]
COMPAT.append(ROOT / "bench" / "compat.py")
OF_TORCH = {*dir(torch), *dir(torch.Tensor), *dir(nn.Module())}


# The package's files and folders. Each may import from its own row and from the rows above it.
ROWS = [
    ["_compat", "native"],
    ["_core"],
    ["functional", "grid", "plan", "nn"],
    ["derive"],
    ["convert", "checkpoint"],
    ["hf"],
    ["models", "pretrained", "storage", "compare"],
    ["__init__"],
    ["tools", "__main__"],
]
ROW_OF = {part: number for number, row in enumerate(ROWS) for part in row}
HF_LIBRARIES = {"transformers", "peft", "trl", "accelerate"}


# The direction of imports


def imported(source, package):
    """Yields the full name of everything that a file of `package` imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names = [each.value for each in node.args[:1] if isinstance(each, ast.Constant)]
            yield from (importlib.util.resolve_name(name, package) for name in names)


def row_of(name):
    """The first row that may import `name`. A name that fusedtp/__init__.py exports counts as part of that file."""
    library, part, *_ = f"{name}.".split(".")
    if library == "fusedtp":
        return ROW_OF.get(part, ROW_OF["__init__"])
    return ROW_OF["hf"] if library in HF_LIBRARIES else 0


def imports_from_below(path, source):
    """`path` is relative to the project's root."""
    part = path.with_suffix("").parts[1]
    if part not in ROW_OF:
        return ["this file is in none of ROWS"]
    return [name for name in imported(source, ".".join(path.parent.parts)) if row_of(name) > ROW_OF[part]]


def test_imports_run_in_one_direction():
    paths = [path.relative_to(ROOT) for path in sorted(ROOT.glob("fusedtp/**/*.py"))]
    found = [f"{path}: {name}" for path in paths for name in imports_from_below(path, (ROOT / path).read_text())]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "import fusedtp.hf.trainer",
        "import fusedtp as tp",
        "from fusedtp import hf",
        "from fusedtp import parallelize",
        "from ..tools import launch",
        "def late():\n    from fusedtp.hf import compat",
        "from transformers.utils import logging",
        "def late():\n    import peft",
        "importlib.import_module('accelerate')",
    ],
)
def test_an_import_from_below_is_found(source):
    assert imports_from_below(Path("fusedtp/convert/example.py"), source)
    assert not imports_from_below(Path("fusedtp/tools/example.py"), source)


def imported_tests(source):
    modules = {path.stem for path in ROOT.glob("tests/**/test_*.py")}
    return [name for name in imported(source, "tests") if modules & set(name.split("."))]


def test_no_test_imports_another():
    """What tests share belongs in tests/support."""
    found = [f"{path}: {name}" for path in ROOT.glob("tests/**/*.py") for name in imported_tests(path.read_text())]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("source", ["from test_structure import ROWS", "def late():\n    import test_structure"])
def test_an_import_of_a_test_is_found(source):
    assert imported_tests(source)


# Private names


def private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def foreign_private_names(tree, package, own):
    """Yields each use of another package's private name. `own` holds the names that `package` defines."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                parts = re.sub(rf"^fusedtp\._(core|compat)\b|^{re.escape(package)}\.\w+(\.\w+)?$", "", path).split(".")
                if any(map(private, parts)) or (path.count(".") > 2 and package == "fusedtp" and private(alias.name)):
                    yield path
        elif isinstance(node, ast.Attribute) and private(node.attr):
            if node.attr not in own or (node.attr in OF_TORCH and ast.unparse(node.value) != "self"):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and re.search("attr$|import_module$", ast.unparse(node.func)):
            texts = [each.value for each in node.args if isinstance(each, ast.Constant) and type(each.value) is str]
            yield from (text for text in texts if any(map(private, text.split("."))))


def test_no_private_name_is_used_outside_its_package():
    trees, found = {path: ast.parse(path.read_text()) for path in SOURCES}, {}
    for path in set(SOURCES) - set(COMPAT):
        own = {name for other in SOURCES if other.parent == path.parent for name in defined(trees[other])}
        package = ".".join(path.parent.relative_to(ROOT).parts)
        if names := list(foreign_private_names(trees[path], package, own)):
            found[str(path.relative_to(ROOT))] = names
    assert found == {}


@pytest.mark.parametrize(
    "line",
    [
        "from fusedtp.nn.linear import _Linear",
        "from fusedtp.tools import _check",
        "from fusedtp._core.partial import _record",
        "import torch._dynamo",
        "grid._scheme",
        "module._parameters",
        "getattr(model, '_init_weights')",
    ],
)
def test_a_foreign_private_name_is_found(line):
    assert list(foreign_private_names(ast.parse(line), "fusedtp.convert", {"_parameters"}))


# Public signatures


def spelled(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def signatures():
    for module in (tp, tp.functional, tp.plan):
        for name in module.__all__:
            value, prefix = getattr(module, name), f"{module.__name__}.{name}"
            if name == "Layout":  # only a grid makes a Layout, and its other methods are for our own layers
                methods = "split", "gather", "sum", "parameter", "local"
                yield from (f"{prefix}.{method}{spelled(getattr(value, method))}" for method in methods)
            elif inspect.isfunction(value) or (inspect.isclass(value) and name != "Plan"):
                yield prefix + spelled(value)
                for method in ("from_dense", "forward"):
                    yield from [f"{prefix}.{method}{spelled(getattr(value, method))}"] if hasattr(value, method) else []
            else:
                yield prefix


def test_public_signatures():
    """A line may gain keyword arguments with defaults, and lines may be added. Nothing else may change."""
    assert list(signatures()) == (ROOT / "tests" / "public_signatures.txt").read_text().splitlines()
