"""The modules that `compat.install` puts in the place of torch_scatter and torch_sparse."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

import torch

from .. import _arithmetic, _functions, _storage, _structure
from .._storage import SparseStorage
from .._tensor import SparseTensor
from . import functions, groups, operators, scatter, scatter_operators, scripting, segments

Names = dict[str, Any]

_VERSIONS = {"torch_scatter": "2.1.2", "torch_sparse": "0.6.18"}


def _pick(source: Any, names: str) -> Names:
    return {name: getattr(source, name) for name in names.split()}


def _segment_functions(form: str) -> Names:
    kinds = ["segment", "segment_sum", "segment_mean", "segment_min", "segment_max", "gather"]
    found = _pick(segments, " ".join(f"{kind}_{form}" for kind in kinds))
    return found | {f"segment_add_{form}": found[f"segment_sum_{form}"]}


def _torch_scatter() -> dict[str, Names]:
    """List the names in each module of torch_scatter."""
    basic = _pick(scatter, "scatter scatter_sum scatter_mul scatter_mean scatter_min scatter_max")
    composite = {
        "composite.softmax": _pick(scatter, "scatter_softmax scatter_log_softmax"),
        "composite.logsumexp": _pick(scatter, "scatter_logsumexp"),
        "composite.std": _pick(scatter, "scatter_std"),
    }
    modules = {
        "scatter": basic | {"scatter_add": scatter.scatter_sum},
        "segment_coo": _segment_functions("coo"),
        "segment_csr": _segment_functions("csr"),
        "composite": _joined(composite),
        **composite,
    }
    return {"": _joined(modules), **modules, "utils": _pick(groups, "broadcast")}


def _torch_sparse() -> dict[str, Names]:
    """List the names in each module of torch_sparse. Most are the methods of `SparseTensor`."""
    methods = {
        "narrow": "narrow __narrow_diag__",
        "select": "select",
        "index_select": "index_select index_select_nnz",
        "masked_select": "masked_select masked_select_nnz",
        "permute": "permute",
        "diag": "remove_diag set_diag fill_diag get_diag",
        "add": "add add_ add_nnz add_nnz_",
        "mul": "mul mul_ mul_nnz mul_nnz_",
        "reduce": "sum mean min max",
        "matmul": "matmul",
        "transpose": "t",
        "rw": "random_walk",
        "metis": "partition",
        "bandwidth": "reverse_cuthill_mckee",
        "saint": "saint_subgraph",
        "sample": "sample sample_adj",
    }
    modules = {path: _pick(SparseTensor, names) for path, names in methods.items()}
    modules["transpose"] |= _pick(_functions, "transpose")
    modules |= {name: _pick(_functions, name) for name in ("coalesce", "spspmm")}
    modules |= {name: _pick(functions, name) for name in ("eye", "spadd", "spmm")}
    modules |= {
        "storage": _pick(_storage, "SparseStorage"),
        "tensor": {"SparseTensor": SparseTensor},
        "cat": _pick(_structure, "cat"),
        "convert": _pick(functions, "to_torch_sparse from_torch_sparse to_scipy from_scipy"),
    }
    exported = _joined(modules)
    modules["reduce"] |= _pick(_arithmetic, "reduction")
    modules["matmul"] |= _pick(functions, "spmm_sum spmm_mean spmm_min spmm_max")
    modules["matmul"] |= _pick(_arithmetic, "spmm spspmm") | {"spmm_add": functions.spmm_sum}
    modules["matmul"] |= dict.fromkeys(("spspmm_sum", "spspmm_add"), _arithmetic.spspmm)
    modules["tensor"] |= modules["storage"] | _pick(SparseTensor, "from_scipy to_scipy")
    return {"": exported, **modules, "utils": _pick(functions, "index_sort is_scalar")}


def _joined(modules: dict[str, Names]) -> Names:
    return {name: x for names in modules.values() for name, x in names.items()}


def _add_package(package: str, version: str, modules: dict[str, Names]) -> None:
    """Put a package into `sys.modules`. A function hides the submodule that has its name."""
    for path, names in modules.items():
        name = f"{package}.{path}".rstrip(".")
        spec = ModuleSpec(name, None, origin="torchsparsefix", is_package=True)
        module = sys.modules[name] = module_from_spec(spec)
        vars(module).update(names, __all__=list(names), __version__=version)
        module.__doc__ = f"torchsparsefix's stand-in for {name}."
        if path:
            parent, _, child = name.rpartition(".")
            vars(sys.modules[parent]).setdefault(child, module)


def register() -> None:
    """Make both packages importable, under the versions whose behaviour they have."""
    packages = {"torch_scatter": _torch_scatter(), "torch_sparse": _torch_sparse()}
    scripting.register(
        (f"{package}.{name}", member)
        for package, modules in packages.items()
        for name, member in modules[""].items()
    )
    operators.register()
    scatter_operators.register()
    torch.serialization.add_safe_globals(
        [
            (SparseTensor, "torch_sparse.tensor.SparseTensor"),
            (SparseStorage, "torch_sparse.storage.SparseStorage"),
        ]
    )
    # A program that uses `compat` alone keeps `a *= x` as `a = a * x`, which leaves aliases alone.
    SparseTensor.__iadd__ = functions.add_in_place  # type: ignore[attr-defined]
    SparseTensor.__imul__ = functions.mul_in_place  # type: ignore[attr-defined]
    for package, modules in packages.items():
        _add_package(package, _VERSIONS[package], modules)
