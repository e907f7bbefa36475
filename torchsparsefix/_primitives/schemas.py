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
"""

import torch


def _pattern(prefix: str = "", *, compressed: bool = False) -> str:
    pointers = "Tensor" if compressed else "Tensor?"
    return f"{pointers} {prefix}pointers, Tensor {prefix}indices, SymInt[] {prefix}shape"


def _pair(*, compressed: bool) -> str:
    return ", ".join(
        f"{_pattern(p, compressed=compressed)}, Tensor {p}values" for p in ("a_", "b_")
    )


_ANY = _pattern()
_COMPRESSED = _pattern(compressed=True)

SCHEMAS = {
    "_check": f"({_ANY}) -> Tensor",
    "_sort": f"({_ANY}) -> (Tensor, Tensor, Tensor, Tensor)",
    "_transpose": f"({_COMPRESSED}) -> (Tensor, Tensor, Tensor)",
    "_locate": f"({_ANY}, {_pattern('query_')}) -> Tensor",
    "_gather": "(Tensor values, Tensor positions) -> Tensor",
    "_segment_sum": "(Tensor values, Tensor order, Tensor offsets) -> Tensor",
    "_merge": f"({_pair(compressed=False)}, bool intersect) -> (Tensor, Tensor, Tensor)",
    "_to_dense": f"({_ANY}, Tensor values) -> Tensor",
    "_scatter_add": f"(Tensor(a!) out, {_ANY}, Tensor values, float alpha) -> ()",
    "_spmm": f"({_ANY}, Tensor values, Tensor dense, bool transpose) -> Tensor",
    "_spmm_extreme": (
        f"({_COMPRESSED}, Tensor values, Tensor dense, bool minimum, bool positions) -> Tensor"
    ),
    "_sddmm": f"({_ANY}, Tensor x, Tensor y) -> Tensor",
    "_spgemm": f"({_pair(compressed=True)}) -> (Tensor, Tensor, Tensor)",
    "_sparse_dot": f"({_COMPRESSED}, {_pair(compressed=True)}) -> Tensor",
}

LIBRARY = torch.library.Library("sparsefix", "DEF")
for _name, _schema in SCHEMAS.items():
    LIBRARY.define(_name + _schema, tags=(torch.Tag.pt2_compliant_tag,))
