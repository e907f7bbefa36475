"""The record that declares an operator once. Every spelling of it is made from the registry."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

COO_KEYS = ("SparseCPU", "SparseCUDA")
COMPRESSED_KEYS = ("SparseCsrCPU", "SparseCsrCUDA")
SPARSE_KEYS = (*COO_KEYS, *COMPRESSED_KEYS)
# Dense tensors have these keys too, so they are only for operators that dense code never calls.
AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA")


@dataclass(frozen=True, eq=False)
class Operator:
    """What an operator computes, how it is spelled, and the rules that the gate applies to it."""

    name: str
    # Takes PyTorch's arguments, with `Parts` for sparse tensors, and raises `Unsupported` to
    # decline them. It returns dense tensors, and parts whose values nothing else uses.
    function: Function | None = None

    # ATen's functional, in-place and ``out=`` overloads, and the dispatch keys to override.
    aten: Sequence[str] = ()
    in_place: Sequence[str] = ()
    out: Sequence[str] = ()
    keys: Sequence[str] = SPARSE_KEYS
    # Its names in torch, Tensor, torch.nn.functional and torch.linalg, for `sparse_mode()`.
    mode: Sequence[str] = ()
    # Its names in torch.sparse, likewise.
    sparse_mode: Sequence[str] = ()
    # Its schemas in ``torch.ops.sparsefix``.
    schemas: Sequence[str] = ()
    # Serves `ops` in place of `function`, where that keeps a quirk of stock's.
    direct: Function | None = None
    # By ATen name: a fast path on the CPU, which the gate tries first. It returns None to decline.
    fast: Mapping[str, Function] = field(default_factory=dict)
    # By ATen name: the kernels that PyTorch's derivative formula for this operator needs.
    gradient: Mapping[str, Function] = field(default_factory=dict)

    # By a set from `_stock.formulas`: serves in place of `function` inside those formulas.
    in_formulas: Mapping[Collection[str], Function] = field(default_factory=dict)

    # Gives the result's dtype from the operands, or refuses them. `function` gets it as `dtype`.
    promotion: Callable[..., torch.dtype] | None = None
    # Says whether autocast lowers operands that agree in dtype. A mix is always lowered.
    autocast: Callable[..., bool] | None = None
    # into(destination, *operands) may write the result itself, and returns whether it did.
    into: Callable[..., bool] | None = None
    # recorded(stock, *arguments) serves a call that autograd records, unless it returns None.
    recorded: Function | None = None
    # Sees an override's arguments first, even those that go to stock, to warn or to refuse.
    advice: Callable[..., None] | None = None
    # Whether to sort a tracked COO operand first, since its gradient has to be sorted anyway.
    sorts: bool = False
    # Whether its sparse operands are only patterns or masks, and so take no part in autocast.
    has_masks: bool = False
    # Whether it makes a sparse tensor from dense ones, and so has no sparse operand.
    creates: bool = False
    # Says from the call's arguments whether dense PyTorch's result is a view of the first.
    view: Callable[..., bool] | None = None

    # A second name under which the table of stock's calls lists it, such as "unary".
    family: str = ""

    # What the manual calls it.
    title: str = ""


OPERATORS: dict[str, Operator] = {}


def declare(name: str, function: Function | None = None, **fields: Any) -> None:
    assert name not in OPERATORS, name
    OPERATORS[name] = Operator(name, function, **fields)


def operator(name: str, **fields: Any) -> Callable[[F], F]:
    """Declare the decorated function as an operator. The fields are those of `Operator`."""

    def register(function: F) -> F:
        declare(name, function, **fields)
        return function

    return register
