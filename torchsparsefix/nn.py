"""Linear layers that store only the weights which pruning has left.

>>> dense = torch.nn.Sequential(torch.nn.Linear(20, 20))
>>> _ = torch.nn.init.eye_(dense[0].weight)
>>> torchsparsefix.nn.sparsify(dense)[0]
SparseLinear(in_features=20, out_features=20, entries=20, bias=True)
"""

import collections as _collections
from typing import Any as _Any

import torch as _torch
from torch import Tensor as _Tensor
from torch.nn import Linear as _Linear
from torch.nn import Module as _Module
from torch.nn import Parameter as _Parameter

from ._dispatch.direct import require_tensors as _require_tensors
from ._layouts.parts import BSR as _BSR
from ._layouts.parts import CSR as _CSR
from ._layouts.parts import is_sparse as _is_sparse
from ._prepared import matrix as _matrix
from ._prepared import prepare as _prepare
from ._prepared import short_paths as _short_paths
from ._torch import extras as _extras
from ._torch.arrays import new_compressed as _new_compressed

__all__ = ["SparseLinear", "sparsify"]

_EXTRAS = ("shape", "crow_indices", "col_indices")


class SparseLinear(_extras.ModuleWithExtras):
    """``x @ weight.T + bias``, for a weight of (out_features, in_features) on a fixed pattern.

    `weight` is a sparse or prepared matrix, or a dense one whose non-zeros are kept. It and `bias`
    are copied. The parameters are dense, `values` and `bias`, so every optimizer trains them.

    >>> layer = torchsparsefix.nn.SparseLinear(torch.tensor([[0.0, 2.0, 0.0], [1.0, 0.0, 3.0]]))
    >>> layer(torch.ones(3)).tolist(), layer.values.tolist()
    ([2.0, 4.0], [2.0, 1.0, 3.0])
    """

    bias: _Parameter | None

    def __init__(self, weight: _Tensor, bias: _Tensor | None = None) -> None:
        super().__init__()
        _require_tensors(weight=weight)
        if weight.dim() != 2 or not (weight.is_floating_point() or weight.is_complex()):
            raise RuntimeError(
                "argument 'weight' must be a floating-point or complex matrix, "
                f"not {weight.dtype} of shape {tuple(weight.shape)}"
            )
        self.out_features, self.in_features = weight.shape
        self._require_bias(bias)
        weight = weight.detach()
        parts = _by_rows(weight if _is_sparse(weight) else weight.to_sparse())
        # No buffer, since DistributedDataParallel would broadcast that as a dense tensor.
        self._pattern = _matrix.blank(parts)
        self.values = _Parameter(parts.values.clone(memory_format=_torch.contiguous_format))
        self.register_parameter("bias", None if bias is None else _Parameter(bias.detach().clone()))

    @property
    def weight(self) -> _Tensor:
        """The weight as a prepared matrix on `values`."""
        return self._pattern.with_values(self.values)

    def forward(self, input: _Tensor) -> _Tensor:
        if not _torch.compiler.is_compiling() and type(self).weight is SparseLinear.weight:
            out: _Tensor | None = _short_paths.layer(input, self._pattern, self.values, self.bias)
            if out is not None:
                return out
        return _torch.nn.functional.linear(input, self.weight, self.bias)

    def to_dense(self) -> _Linear:
        """A `torch.nn.Linear` with copies of the same weight and bias."""
        dense = _Linear(self.in_features, self.out_features, bias=False, device="meta")
        with _torch.no_grad():
            dense.weight = _Parameter(self.weight.to_dense(), self.values.requires_grad)
            if self.bias is not None:
                dense.bias = _Parameter(self.bias.clone(), self.bias.requires_grad)
        return dense.train(self.training)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"entries={self.values.numel()}, bias={self.bias is not None}"
        )

    def _require_bias(self, bias: _Any) -> None:
        if bias is not None and getattr(bias, "shape", None) != (self.out_features,):
            raise RuntimeError(f"bias must be a tensor of shape ({self.out_features},)")

    def _follow_parameters(self) -> None:
        parts = _matrix.outline(self._pattern)
        if self._pattern.device != self.values.device:
            self._pattern = _matrix.blank(_matrix.moved(parts, self.values.device))

    def _extras(self) -> dict[str, _Tensor]:
        pattern: _Any = _matrix.outline(self._pattern).pattern
        shape = _torch.tensor([self.out_features, self.in_features], device="cpu")
        arrays = shape, pattern.pointers.clone(), pattern.indices.clone()
        return dict(zip(_EXTRAS, arrays, strict=True))

    def _load_extras(self, state: dict[str, _Any]) -> list[str]:
        needed = (*_EXTRAS, "values")
        self._require_bias(state.get("bias"))
        if not any(name in state for name in needed):
            return list(_EXTRAS)
        for name in needed:
            if not isinstance(state.get(name), _Tensor) or _is_sparse(state[name]):
                raise RuntimeError(
                    f"{', '.join(needed)} go together, but {name} is no dense tensor"
                )
        shape, pointers, indices = (state.pop(name) for name in _EXTRAS)
        values, own = state["values"].detach(), [self.out_features, self.in_features]
        if shape.tolist() != own:
            raise RuntimeError(f"the checkpoint has shape {shape.tolist()}, but the layer {own}")
        layout = _CSR if values.dim() == 1 else _BSR
        parts = _by_rows(_new_compressed(pointers, indices, values, own, layout))
        pattern = _matrix.blank(
            parts if self.values.is_meta else _matrix.moved(parts, self.values.device)
        )
        if parts.values.shape != self.values.shape:
            _extras.resize(self.values, parts.values.shape)
        self._pattern, state["values"] = pattern, parts.values
        return []


def _by_rows(weight: _Tensor) -> _Any:
    return _matrix.by_rows(_matrix.outline(_prepare(weight)))


def _effective(layer: _Linear, name: str) -> tuple[_Tensor | None, _Tensor | None]:
    """What the layer's next call would use as its weight or bias, and the parameter behind it."""
    original, mask = (getattr(layer, f"{name}_{suffix}", None) for suffix in ("orig", "mask"))
    if original is None or mask is None:
        return getattr(layer, name), getattr(layer, name)
    return original.detach() * mask, original


def _memory(parameter: _Tensor) -> _Any:
    """What two tensors have in common if they are tied."""
    is_plain = type(parameter) in (_Parameter, _Tensor) and not _is_sparse(parameter)
    return (parameter.device, parameter.data_ptr()) if is_plain else id(parameter)


def _sparse_twin(layer: _Linear, threshold: float, uses: _Any) -> SparseLinear | None:
    from torch.nn.utils.prune import BasePruningMethod

    if not all(isinstance(hook, BasePruningMethod) for hook in _extras.hooks_of(layer)):
        return None
    (weight, source), (bias, bias_source) = _effective(layer, "weight"), _effective(layer, "bias")
    assert weight is not None
    if type(source) is not _Parameter or _is_sparse(source) or source.is_meta:
        return None
    size = weight.numel()
    if uses[_memory(source)] > 1 or not size:
        return None
    if size - int(weight.count_nonzero()) < max(round(threshold * size), threshold > 0):
        return None
    twin = SparseLinear(weight, bias).train(layer.training)
    twin.values.requires_grad_(source.requires_grad)
    if isinstance(bias, _Parameter):
        twin.bias = bias
    elif twin.bias is not None and bias_source is not None:
        twin.bias.requires_grad_(bias_source.requires_grad)
    return twin


def sparsify(model: _Module, threshold: float = 0.79) -> _Module:
    """Swaps, in place, each `nn.Linear` with a share of zeros of `threshold` or more.

    It returns `model`, or the new layer if `model` itself is one. It takes the masks of
    `torch.nn.utils.prune`. It leaves alone subclasses, tied weights, and layers with other hooks.
    Make the optimizer afterwards.
    """
    if not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be a share from 0 to 1, not {threshold!r}")
    uses = _collections.Counter(
        _memory(x)
        for module in model.modules()
        for x in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    )
    twins: dict[_Module, SparseLinear | None] = {
        x: _sparse_twin(x, threshold, uses) for x in model.modules() if type(x) is _Linear
    }
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if path and (twin := twins.get(layer)) is not None:
            model.set_submodule(path, twin)
    return twins.get(model) or model
