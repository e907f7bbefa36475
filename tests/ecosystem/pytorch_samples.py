"""Calls built from PyTorch's own sample generators, each judged on stock and on patched.

Importing `torch.testing._internal` changes global settings, so this runs in a process of its own.
Run it as a module to print the counts.
"""

import functools
import itertools
import unittest
import warnings
from collections import Counter

import torch

import torchsparsefix
from torchsparsefix._selftest.case import well_formed

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]
DTYPES = [torch.float64, torch.complex128, torch.int64]

# The positions of the arguments that are made sparse, in turn.
_BINARY, _TERNARY = [(0,), (1,), (0, 1)], [(1,), (2,), (1, 2)]
PATCHED_OPS = dict.fromkeys(("add", "sub", "rsub", "mul", "mm", "bmm"), _BINARY)
PATCHED_OPS |= {"mv": [(0,)], "addmv": [(1,)], "addmm": _TERNARY}
_OF_ONE = "sum mean amax amin argmax argmin any all count_nonzero trace abs sgn"
PATCHED_OPS |= {name: [(0,)] for name in _OF_ONE.split()}


def _dense(value):
    """With stock's kernels, from a contiguous copy."""
    if not isinstance(value, torch.Tensor) or value.layout is torch.strided:
        return value
    with torchsparsefix.unpatched():
        return value.detach().clone().to_dense()


def _verdict(call, expected):
    try:
        result = call()
    except Exception as error:
        return "error", str(error)[:200], None
    try:
        well_formed(result)
        torch.testing.assert_close(result.to_dense(), expected, equal_nan=True)
    except AssertionError as error:
        return "wrong", str(error)[:200], None
    return "right", "", result.layout


def _op_db():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def _sparsified(dense, layout):
    if not isinstance(dense, torch.Tensor) or (layout is not torch.sparse_coo and dense.dim() != 2):
        return None
    block = [1 + (size % 2 == 0) for size in dense.shape] if layout in LAYOUTS[3:] else None
    kept = (torch.arange(dense.numel()) % 3 != 1).view(dense.shape)
    return (dense * kept).to_sparse(layout=layout, blocksize=block)


def dense_samples():
    """`op_db`'s samples of the patched operators, with operands made sparse."""
    for op in (op for op in _op_db() if op.name in PATCHED_OPS and not op.variant_test_name):
        for dtype in DTYPES:
            for number, sample in enumerate(op.sample_inputs("cpu", dtype)):
                for layout, positions in itertools.product(LAYOUTS, PATCHED_OPS[op.name]):
                    args = [sample.input, *sample.args]
                    for position in positions:
                        args[position] = _sparsified(args[position], layout)
                    if all(arg is not None for arg in args):
                        label = f"{op.name} {dtype} sample {number}, {layout} at {positions}"
                        yield label, op.op, args, sample.kwargs


def sparse_samples():
    """`op_db`'s own sparse samples, of `mul` and of operators that are built on patched ones.

    Masked reductions and `randn_like` have no dense counterpart, so stock's result is expected.
    """
    for op, layout in itertools.product(_op_db(), LAYOUTS):
        if op.supports_sparse_layout(layout) and op.supports_dtype(torch.float64, "cpu"):
            try:
                samples = list(op.sample_inputs_sparse(layout, "cpu", torch.float64))
            except (NotImplementedError, unittest.SkipTest):  # it has none in this layout
                continue
            for number, sample in enumerate(samples):
                label = f"{op.name} {layout} sample {number}"
                yield label, op.op, [sample.input, *sample.args], sample.kwargs


def simple_inputs():
    """`TestCase.generate_simple_inputs`: batched, hybrid, empty and strided, in every layout."""
    from torch.testing._internal.common_utils import TestCase

    for layout, (dtype, index_dtype) in itertools.product(
        LAYOUTS, [(torch.float64, torch.int64), (torch.complex128, torch.int32)]
    ):
        index_dtype = torch.int64 if layout is torch.sparse_coo else index_dtype
        inputs = TestCase().generate_simple_inputs(layout, "cpu", dtype, index_dtype)
        for number, a in enumerate(inputs):
            dense = torch.randn(a.shape, dtype=dtype)
            calls = {
                "to_dense": (torch.Tensor.to_dense, a),
                "a + a": (torch.add, a, a),
                "dense - a": (torch.sub, dense, a),
                "a * a": (torch.mul, a, a),
                "a * dense": (torch.mul, a, dense),
                "a * 3": (torch.mul, a, 3),
            }
            if a.dim() in (2, 3):
                product = torch.mm if a.dim() == 2 else torch.bmm
                calls["a @ dense"] = product, a, dense.mT
                calls["dense @ a"] = product, dense.mT, a
            for name, (function, *args) in calls.items():
                yield f"{name}, {layout} {dtype} input {number}", function, args, {}


def _crashes_stock(function, args):
    """Sums with a hybrid or batched compressed operand, which can end the process."""
    return function in (torch.add, torch.sub) and any(
        getattr(arg, "layout", None) in LAYOUTS[1:] and arg.dim() > 2 for arg in args
    )


def _seeded(function, args, kwargs):
    torch.default_generator.manual_seed(0)
    return function(*args, **kwargs)


def _result(function, args, kwargs):
    try:
        return _seeded(function, args, kwargs)
    except Exception:
        return None


SOURCES = {source.__name__: source for source in (dense_samples, sparse_samples, simple_inputs)}


def compare(name):
    """The count of each verdict on each side, and the calls in which patched falls short."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with torchsparsefix.unpatched():
        cases = []
        for label, function, args, kwargs in SOURCES[name]():
            operands = args if name == "sparse_samples" else [_dense(arg) for arg in args]
            expected = _result(function, operands, kwargs)
            if isinstance(expected, torch.Tensor):
                call = functools.partial(_seeded, function, args, kwargs)
                cases.append((label, call, _dense(expected), _crashes_stock(function, args)))
    torchsparsefix.patch()
    patched = [_verdict(call, expected) for _, call, expected, _ in cases]
    with torchsparsefix.unpatched():
        stock = [
            ("not run", "", None) if crashes else _verdict(call, expected)
            for _, call, expected, crashes in cases
        ]
    failures = [
        f"{label}: {after}, but stock is {before}"
        for (label, *_), before, after in zip(cases, stock, patched, strict=True)
        if after[0] != "right" or (before[0] == "right" and after != before)
    ]
    return *(Counter(verdict[0] for verdict in side) for side in (stock, patched)), failures


if __name__ == "__main__":
    for name in SOURCES:
        stock, patched, failures = compare(name)
        print(f"{name}: stock {dict(stock)}, patched {dict(patched)}", *failures, sep="\n")
