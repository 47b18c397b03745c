"""The public signatures stay, and no package reaches into another's private names or into torch's."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import fusedtp as tp

pytestmark = pytest.mark.cpu
ROOT = Path(__file__).parents[1]
SOURCES = sorted([*ROOT.glob("fusedtp/**/*.py"), *ROOT.glob("bench/*.py"), *ROOT.glob("docs/*.py")])
COMPAT = [
    ROOT / "fusedtp" / name for name in ("_compat.py", "_core/dtensors.py", "hf/compat.py", "hf/trainer/compat.py")
]
OF_TORCH = {*dir(torch), *dir(torch.Tensor), *dir(nn.Module())}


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


def trespasses(tree, package, own):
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
        if names := list(trespasses(trees[path], package, own)):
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
def test_that_check_finds_each_kind(line):
    assert list(trespasses(ast.parse(line), "fusedtp.convert", {"_parameters"}))


def spelled(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def signatures():
    for module in (tp, tp.functional, tp.plan):
        for name in module.__all__:
            value, prefix = getattr(module, name), f"{module.__name__}.{name}"
            if name == "Layout":  # a grid makes these
                yield from (f"{prefix}.{m}{spelled(f)}" for m, f in vars(value).items() if not m.startswith("_"))
            elif inspect.isfunction(value) or (inspect.isclass(value) and name != "Plan"):
                yield prefix + spelled(value)
                for method in ("from_dense", "forward"):
                    yield from [f"{prefix}.{method}{spelled(getattr(value, method))}"] if hasattr(value, method) else []
            else:
                yield prefix


def test_public_signatures():
    """A line may gain keyword arguments with defaults, and lines may be added. Nothing else may change."""
    assert list(signatures()) == (ROOT / "tests" / "public_signatures.txt").read_text().splitlines()
