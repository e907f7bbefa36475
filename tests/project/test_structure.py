"""Where things may be written: private names in one folder, and one table of what is supported."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchsparsefix
from tools import tables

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
