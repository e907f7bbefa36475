"""Where things may be written: one gate, one table of stock's calls, and so on."""

import ast
import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchsparsefix
from tools import tables
from torchsparsefix._dispatch.record import OPERATORS, Operator
from torchsparsefix._stock.table import ROWS

PACKAGE = Path(torchsparsefix.__file__).parent
ROOT = Path(__file__).parents[2]
_OWNERS = (
    torch,
    torch.Tensor,
    torch._ops.OpOverload,
    torch.UntypedStorage,
    torch.autograd.forward_ad,
)


def private_names(source):
    """The attributes and imports in `source` that are private to PyTorch."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            root = ast.unparse(node).partition(".")[0]
            is_theirs = any(hasattr(owner, node.attr) for owner in _OWNERS)
            if root == "torch" or (is_theirs and root != "self") or node.attr in ("_op", "_schema"):
                yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
                if re.match(r"torch\b.*\._", path):
                    yield path


def modules_with(pattern, folder=PACKAGE):
    """The files under `folder` whose code, less its docstrings and comments, matches."""

    def code(path):
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = None
        return ast.unparse(tree)

    paths = [path for path in folder.rglob("*.py") if re.search(pattern, path.read_text())]
    return {path.relative_to(folder).as_posix() for path in paths if re.search(pattern, code(path))}


def test_only_the_gate_runs_an_operator():
    assert modules_with(r"\bComputation\(") == {"_dispatch/gate.py"}
    assert modules_with(r"(self|operator|\])\.function\(") == {"_dispatch/computation.py"}
    entries = {f"_dispatch/{name}.py" for name in ("overrides", "mode", "direct")}
    assert modules_with(r"\bGate\(") == {*entries, "_prepared/functions.py"}


def test_one_table_says_what_stock_serves():
    assert {name.partition("/")[0] for name in modules_with(r"@serves\(|\bRow\(")} == {"_stock"}
    assert modules_with(r"\.serves\(\*") == {"_dispatch/gate.py", "_dispatch/routes.py"}
    assert not [x.name for x in dataclasses.fields(Operator) if "stock" in x.name]
    known = {name for x in OPERATORS.values() for name in (x.name, x.family)}
    assert {name for row in ROWS for name in row.operators.split()} <= known


def test_no_call_tries_stock_and_swallows_its_error():
    def calls_stock(node):
        called = (ast.unparse(x.func) for x in ast.walk(node) if isinstance(x, ast.Call))
        return any(re.search(r"\b(stock|run_stock|_leave|boxed)$", name) for name in called)

    def swallows(node):
        if isinstance(node, ast.With):
            return "suppress" in ast.unparse(node.items[0]) and calls_stock(node)
        is_caught = isinstance(node, ast.Try) and any(
            not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers
        )
        return is_caught and any(map(calls_stock, node.body))

    assert swallows(ast.parse("try:\n stock(a)\nexcept RuntimeError:\n pass").body[0])
    trees = {path.name: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    assert [name for name, tree in trees.items() if any(map(swallows, ast.walk(tree)))] == []


def test_one_module_asks_who_is_calling():
    stack = r"_getframe|inspect\.(stack|currentframe)|f_back|extract_stack"
    assert modules_with(stack) == {"_stock/formulas.py"}
    assert modules_with(r"\bcurrent_node\b|graph_task") == {"_stock/formulas.py", "_torch/state.py"}


def test_there_are_few_autograd_nodes():
    count = sum(
        "autograd.Function" in ast.unparse(base)
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        for base in getattr(node, "bases", ())
    )
    assert 0 < count <= 13


def test_no_test_file_imports_another():
    assert modules_with(r"(?m)^\s*(from|import) .*\btest_\w+", ROOT / "tests") == set()


def test_the_search_finds_private_names():
    source = "from torch._C import x\na._values(), torch.ops.aten._coalesce, a._replace()"
    assert set(private_names(source)) == {"torch._C.x", "a._values", "torch.ops.aten._coalesce"}


def test_private_names_appear_in_one_folder():
    files = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_torch"]
    assert {
        path.name: found for path in files if (found := [*private_names(path.read_text())])
    } == {}


@pytest.mark.parametrize(
    ("removal", "name"),
    [
        ("del torch._C._storage_Use_Count", "torch._C._storage_Use_Count"),
        (
            "get = torch._C._get_schema\n"
            "torch._C._get_schema = lambda name, x: get(name.replace('_sparse_addmm', 'gone'), x)",
            "the operator aten::_sparse_addmm",
        ),
    ],
)
def test_a_torch_that_lacks_a_name_is_left_unpatched_with_one_message(removal, name):
    code = f"""
import torch, warnings
stock = torch._C._dispatch_dump_table("aten::mm")
{removal}
with warnings.catch_warnings(record=True) as caught:
    import torchsparsefix
print(*(warning.message for warning in caught), sep="\\n")
with torchsparsefix.unpatched():
    assert not torchsparsefix.is_patched()
assert torch._C._dispatch_dump_table("aten::mm") == stock
try:
    torchsparsefix.ops
except ImportError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    warning, error = done.stdout.splitlines()
    assert warning == error and f"needs {name}, which torch {torch.__version__} lacks" in error


@pytest.mark.parametrize("page", tables.PAGES)
def test_the_manual_has_the_tables_that_the_code_gives(page):
    text = (ROOT / page).read_text()
    assert tables.PAGES[page]() in text, "run `python -m tools.tables`"
