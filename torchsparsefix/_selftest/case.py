"""What a case of the catalogue is, and the inputs and assertions that cases share."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch.mode import sparse_mode
from .._dispatch.overrides import is_patched
from .._layouts.parts import COO
from .._layouts.tensors import compressed_arrays
from .._torch.arrays import coo_indices, coo_values

Body = Callable[[str], None]


class Case(NamedTuple):
    body: Body  # takes the device, and returns only if the result is right
    symptom: str
    right: str
    unsafe: bool = False  # where it fails, it may have written out of bounds
    has_stock: bool = True
    is_invalid: bool = False  # its input, which a GPU trusts unless PyTorch's checks are on

    def run(self, device: str) -> None:
        if not self.is_invalid or device == "cpu":
            return self.body(device)
        with torch.sparse.check_sparse_tensor_invariants():
            self.body(device)

    @property
    def name(self) -> str:
        return self.body.__name__


class Group:
    """The cases of one kind of fault. Calling it gives a decorator that adds one."""

    def __init__(self, title: str, **options: bool) -> None:
        self.title, self.options = title, options
        self.cases: list[Case] = []

    def __call__(self, symptom: str, right: str, **options: bool) -> Callable[[Body], Body]:
        def add(body: Body) -> Body:
            self.cases.append(Case(body, symptom, right, **self.options, **options))
            return body

        return add


def tensor(data: Any, device: str, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(data, dtype=dtype, device=device)


def coo(indices: Any, values: Tensor, shape: tuple[int, ...], **options: Any) -> Tensor:
    """Unchecked, as PyTorch builds it by default."""
    indices = torch.as_tensor(indices, device=values.device)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False, **options)


def csr(pointers: Any, columns: Any, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    pointers, columns = (torch.as_tensor(x, device=values.device) for x in (pointers, columns))
    return torch.sparse_csr_tensor(pointers, columns, values, shape, check_invariants=False)


def matrices(device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Two 4 x 4 matrices whose patterns overlap in part, and a 4 x 3 one to multiply them by."""
    a = [[2, 0, 0, 5], [0, 0, 0, 0], [1, 4, 0, 3], [0, 0, 6, 0]]
    b = [[0, 0, 7, 1], [3, 0, 0, 0], [0, 0, 2, 0], [0, 4, 5, 0]]
    x = [[1, 0, 2], [3, 1, 0], [0, 0, 4], [2, 5, 1]]
    return tensor(a, device), tensor(b, device), tensor(x, device)


def require(condition: object, otherwise: str) -> None:
    """An assertion that survives ``python -O``."""
    if not condition:
        raise AssertionError(otherwise)


def well_formed(result: Tensor) -> None:
    try:
        if result.layout is COO:
            arrays = coo_indices(result), coo_values(result), result.shape
            flag = result.is_coalesced()
            torch.sparse_coo_tensor(*arrays, is_coalesced=flag, check_invariants=True)
        elif result.layout is not torch.strided:
            torch.sparse_compressed_tensor(
                *compressed_arrays(result),
                result.shape,
                layout=result.layout,
                check_invariants=True,
            )
    except RuntimeError as error:
        raise AssertionError(f"the result is malformed: {error}") from None


def same(result: Tensor, expected: Any) -> None:
    """`result` is well formed and stands for exactly `expected`, a dense tensor or a list."""
    well_formed(result)
    result = result.detach().to_dense()
    if isinstance(expected, Tensor):
        require(result.dtype == expected.dtype, f"got {result.dtype}, not {expected.dtype}")
        expected = expected.tolist()
    require(result.tolist() == expected, f"got {result.tolist()}, not {expected}")


def refused(call: Callable[[], Tensor]) -> None:
    try:
        call().cpu()  # a device may report a fault only when it is waited for
    except (RuntimeError, IndexError, ValueError):
        return
    raise AssertionError("the call was accepted")


def opted_in() -> contextlib.AbstractContextManager[Any]:
    """`sparse_mode()`, except on the stock side of the comparison."""
    return sparse_mode() if is_patched() else contextlib.nullcontext()
