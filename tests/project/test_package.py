"""What is installed: its public names, its documented examples and its native libraries."""

import doctest
import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchsparsefix
from torchsparsefix import compat, ops

PACKAGE = Path(torchsparsefix.__file__).parent
ROOT = Path(__file__).parents[2]
PUBLIC = {
    "torchsparsefix": """Prepared compat geometric is_patched nn ops optim patch prepare sparse_mode
        unpatch unpatched""",
    "torchsparsefix.ops": "add coalesce eliminate_zeros mul sddmm spmm to_dense",
    "torchsparsefix.compat": "SparseTensor coalesce install matmul spmm spspmm transpose",
    "torchsparsefix.geometric": "accelerate",
    "torchsparsefix.optim": "Adagrad Adam AdamW SGD",
    "torchsparsefix.nn": "SparseLinear densify sparsify",
    "torchsparsefix.distributed": "split_rows spmm",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_are_the_documented_ones_and_their_examples_run(name):
    module = importlib.import_module(name)
    names = {name for name in vars(module) if not name.startswith("_")} - {"distributed"}
    assert names == set(PUBLIC[name].split()) == set(module.__all__) - {"__version__"}
    scope = {"torch": torch, "torchsparsefix": torchsparsefix, "ops": ops, "compat": compat}
    runner = doctest.DocTestRunner()
    for member in (module, *(getattr(module, name) for name in names)):
        assert member.__doc__
        runner.run(doctest.DocTestParser().get_doctest(member.__doc__, dict(scope), name, None, 0))
    assert runner.tries > 0 and runner.failures == 0


@pytest.mark.parametrize(
    "page", ["README.md", "docs/prepared.md", "docs/training.md", "docs/graphs.md"]
)
def test_python_blocks_of_the_manual_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_version_and_type_marker_are_shipped():
    assert re.fullmatch(r"\d+\.\d+\.\d+", torchsparsefix.__version__)
    assert (PACKAGE / "py.typed").is_file()


@pytest.mark.skipif(not shutil.which("nm") or sys.platform != "linux", reason="needs GNU nm")
def test_libraries_use_only_stable_symbols():
    libraries = list(PACKAGE.glob("*.so"))
    assert libraries and all(".abi3." in library.name for library in libraries)
    for library in libraries:
        command = ["nm", "--dynamic", "--undefined-only", "--demangle", library]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        # Versioned and std:: symbols are the C, C++ and CUDA runtimes', and weak ones are optional.
        needed = [line.split(None, 1)[1] for line in lines.splitlines() if " U " in line]
        needed = [symbol for symbol in needed if not re.search("@|^std::", symbol)]
        assert "aoti_torch_empty_strided" in needed
        assert not [symbol for symbol in needed if not re.fullmatch(r"(aoti_)?torch_\w+", symbol)]


def import_error(code, folder):
    result = subprocess.run(
        [sys.executable, "-c", f"{code}\nimport torchsparsefix"],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    return result.stderr.splitlines()[-1]


def test_missing_library_says_how_to_build_it(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("*.so"))
    message = import_error("import sys; sys.path.insert(0, '.')", tmp_path)
    assert re.match("ImportError: .* native library is missing .*pip install", message)


def test_unsupported_torch_is_named():
    message = import_error("import torch; torch.__version__ = '2.9.1+cpu'", PACKAGE.parent)
    assert re.match(r"ImportError: .* needs torch 2\.10 or later, but torch 2\.9\.1", message)
