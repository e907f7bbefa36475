"""The dtype of a result, by dense PyTorch's rules, and the checks on operands that go with it."""

from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import DTYPES, Parts, Unsupported
from .._layouts.parts import is_inexact as is_inexact

Number = bool | int | float | complex
Array = Parts | Tensor
Operand = Parts | Tensor | Number


def shape_of(operand: Operand) -> tuple[int, ...]:
    return operand.shape if isinstance(operand, Array) else ()


def require_same_device(a: Array, b: Array) -> None:
    if a.device != b.device:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {a.device} and {b.device}"
        )


def _is_host_scalar(operand: Array) -> bool:
    return isinstance(operand, Tensor) and operand.is_cpu and operand.dim() == 0


def _as_tensor(operand: Operand) -> Any:
    """Return a stand-in for `operand` that `torch.result_type` understands."""
    if not isinstance(operand, Parts):
        return operand
    return operand.values if operand.shape else operand.values.new_empty(())


def promoted(a: Operand, b: Operand, *others: Any, **options: Any) -> torch.dtype:
    """Return the dtype of an elementwise result of two operands."""
    if isinstance(a, Array) and isinstance(b, Array):
        if a.device != b.device and not (_is_host_scalar(a) or _is_host_scalar(b)):
            require_same_device(a, b)
        dtype = a.dtype if a.dtype is b.dtype else None
    else:
        is_kept = type(b) is not complex and isinstance(a, Array) and a.dtype.is_floating_point
        dtype = a.dtype if is_kept and isinstance(b, Number) else None  # type: ignore[union-attr]
    dtype = dtype or torch.result_type(_as_tensor(a), _as_tensor(b))
    if dtype not in DTYPES:
        raise Unsupported(f"sparse results of {dtype} are not supported")
    return dtype


def shared(first: Array, *others: Any, **options: Any) -> torch.dtype:
    """Return the dtype of a product, whose operands must agree as dense ones must."""
    array: Any = first.values if type(first) is Parts else first
    dtype, is_cpu = array.dtype, array.is_cpu
    for other in (*others, *options.values()) if options else others:
        array = other.values if type(other) is Parts else other
        if isinstance(array, Tensor):
            if not (is_cpu and array.is_cpu):
                require_same_device(first, other)
            if array.dtype is not dtype:
                raise RuntimeError(
                    f"the operands must have the same dtype, but got {dtype} and {array.dtype}"
                )
    return dtype  # type: ignore[no-any-return]


def always(*operands: Any, **options: Any) -> bool:
    """Say that autocast lowers the operands, as it does for a dense matrix product."""
    return True


def off_the_cpu(first: Array, *operands: Any, **options: Any) -> bool:
    """Say that autocast lowers the operands except on the CPU, as it does for dense `mv`."""
    return first.device.type != "cpu"


def _cast(operand: Any, dtype: torch.dtype) -> Any:
    """Cast an operand. A cast between floats is linear, so a sparse one keeps its entries."""
    if isinstance(operand, Parts):
        values = operand.values.to(dtype)
        return Parts(operand.layout, operand.shape, operand.pattern, values, operand.source)
    return operand.to(dtype)


def autocast(
    operands: list[Any], options: dict[str, Any], lowers_alike: bool, has_masks: bool
) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments in autocast's dtype.

    `lowers_alike` is the answer of the record's autocast rule, and `has_masks` is its field.
    """
    kind = Tensor if has_masks else Array
    arrays = [x for x in (*operands, *options.values()) if isinstance(x, kind)]
    if not arrays:
        return operands, options
    device, dtypes = arrays[0].device.type, {array.dtype for array in arrays}
    if not (
        torch.amp.is_autocast_available(device)
        and torch.is_autocast_enabled(device)
        and all(dtype.is_floating_point and dtype is not torch.float64 for dtype in dtypes)
        and (lowers_alike or len(dtypes) > 1)
    ):
        return operands, options
    dtype = torch.get_autocast_dtype(device)

    def lowered(x: Any) -> Any:
        return _cast(x, dtype) if isinstance(x, kind) else x

    return [*map(lowered, operands)], {name: lowered(x) for name, x in options.items()}


def from_numpy(value: Any) -> Any:
    """Turn a NumPy scalar into a Python number, as PyTorch does. Return anything else as is."""
    return value.item() if type(value).__module__ == "numpy" and value.shape == () else value


def coefficient(value: Any) -> Number:
    """Return `alpha` or `beta` as a number. Like PyTorch, take a constant one-element tensor."""
    if isinstance(value, Tensor) and not value.requires_grad:
        return value.item()
    if not isinstance(value := from_numpy(value), Number):
        raise TypeError(f"alpha and beta must be numbers, not {type(value).__name__}")
    return value
