"""The primitives: operators on plain index and value tensors, under ``torch.ops.sparsefix``.

A *pattern* takes three arguments, ``(pointers, indices, shape)``, in one of two forms:

- compressed: ``pointers`` has ``shape[0] + 1`` elements and ``indices`` one column per entry,
  both int32 or both int64;
- coordinates: ``pointers`` is None and ``indices`` is int64, ``len(shape)`` by entries.

A pattern is *canonical* when its entries are in strictly increasing row-major order. Unless a
primitive says otherwise it takes any valid pattern, with any strides, and raises on an invalid one.
Patterns given together share their form and index dtype, and so does a returned pattern; returned
coordinates come with an empty ``pointers``. Values have one leading dimension of entries and share
one dtype. Returned values come before their pattern, since ``torch.library.opcheck`` needs a
floating-point result first. ``reference.py`` defines what each primitive computes.

The last arguments say what the caller knows of each pattern (see ``facts.py``), so that a kernel
can skip that work. They never change a result. On a GPU only ``_check`` with `wait` raises for a
bad index; every other call reports one by a device-side assertion.
"""

import torch

from .._torch.library import Library


def _pattern(prefix: str = "", *, compressed: bool = False) -> str:
    pointers = "Tensor" if compressed else "Tensor?"
    return f"{pointers} {prefix}pointers, Tensor {prefix}indices, SymInt[] {prefix}shape"


def _pair(*, compressed: bool) -> str:
    return ", ".join(
        f"{_pattern(p, compressed=compressed)}, Tensor {p}values" for p in ("a_", "b_")
    )


_ANY = _pattern()
_COMPRESSED = _pattern(compressed=True)

_FACTS = "int facts=0"
_PAIR_FACTS = "int a_facts=0, int b_facts=0"
_SPARSE = "(Tensor, Tensor, Tensor)"
_PRODUCT = f"{_ANY}, Tensor values, Tensor dense, bool transpose"

SCHEMAS = {
    "_check": f"({_ANY}, bool wait=True) -> int",
    "_copy": f"({_ANY}) -> (Tensor, Tensor, int)",
    "_sort": f"({_ANY}, {_FACTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    "_coalesce": f"({_ANY}, Tensor values, {_FACTS}) -> {_SPARSE}",
    "_transpose": f"({_COMPRESSED}, {_FACTS}) -> (Tensor, Tensor, Tensor)",
    "_locate": f"({_ANY}, {_pattern('query_')}, {_FACTS}, int query_facts=0) -> Tensor",
    "_gather": "(Tensor values, Tensor positions) -> Tensor",
    "_segment_sum": "(Tensor values, Tensor order, Tensor offsets) -> Tensor",
    "_merge": f"({_pair(compressed=False)}, bool intersect, {_PAIR_FACTS}) -> {_SPARSE}",
    "_to_dense": f"({_ANY}, Tensor values, {_FACTS}) -> Tensor",
    "_scatter_add": f"(Tensor(a!) out, {_ANY}, Tensor values, float alpha, {_FACTS}) -> ()",
    "_spmm": f"({_PRODUCT}, {_FACTS}) -> Tensor",
    "_spmm_add": f"(Tensor(a!) out, {_PRODUCT}, float alpha, {_FACTS}) -> ()",
    "_spmm_extreme": (
        f"({_COMPRESSED}, Tensor values, Tensor dense, bool minimum, bool positions, {_FACTS})"
        " -> Tensor"
    ),
    "_sddmm": f"({_ANY}, Tensor x, Tensor y, {_FACTS}) -> Tensor",
    "_spgemm": f"({_pair(compressed=True)}, {_PAIR_FACTS}) -> {_SPARSE}",
    "_sparse_dot": f"({_COMPRESSED}, {_pair(compressed=True)}, {_FACTS}, {_PAIR_FACTS}) -> Tensor",
}

LIBRARY = Library("sparsefix", "DEF")
for _name, _schema in SCHEMAS.items():
    LIBRARY.define(_name + _schema, torch.Tag.pt2_compliant_tag)
