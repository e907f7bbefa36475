"""Linear layers that store only the weights which pruning has left.

>>> dense = torch.nn.Sequential(torch.nn.Linear(20, 20))
>>> _ = torch.nn.init.eye_(dense[0].weight)
>>> torchsparsefix.nn.sparsify(dense)[0]
SparseLinear(in_features=20, out_features=20, entries=20, bias=True)
"""

import collections as _collections
import warnings as _warnings
from typing import Any as _Any

import torch as _torch
from torch import Tensor as _Tensor
from torch.nn import Linear as _Linear
from torch.nn import Module as _Module
from torch.nn import Parameter as _Parameter

from ._dispatch.direct import require_tensors as _require_tensors
from ._layouts.parts import is_sparse as _is_sparse
from ._prepared import buffers as _buffers
from ._prepared import functions as _functions
from ._prepared import matrix as _matrix
from ._prepared import prepare as _prepare
from ._prepared import rewiring as _rewiring
from ._torch import extras as _extras
from ._torch.tracing import unobserved as _unobserved

__all__ = ["SparseLinear", "densify", "sparsify"]


class SparseLinear(_extras.ModuleWithIndices):
    """Compute ``x @ weight.T + bias`` with a sparse weight.

    The parameters, `values` and `bias`, are dense, so every optimizer trains them. The pattern is
    in the buffers `shape`, `crow_indices` and `col_indices`, and so is part of the module's state.

    Args:
        weight: A matrix of (out_features, in_features), which is copied. A sparse or prepared one
            gives its stored entries and its blocks, and a dense one its nonzeros.
        bias: A vector of (out_features,), which is copied, or None.

    Raises:
        TypeError: If `weight` is no tensor.
        RuntimeError: If `weight` is no floating-point or complex matrix, or `bias` does not fit.

    Example:
        >>> layer = torchsparsefix.nn.SparseLinear(torch.tensor([[0.0, 2, 0], [1, 0, 3]]))
        >>> layer(torch.ones(3)).tolist(), layer.values.tolist()
        ([2.0, 4.0], [2.0, 1.0, 3.0])
    """

    bias: _Parameter | None
    shape: _Tensor
    crow_indices: _Tensor
    col_indices: _Tensor

    _INDICES = _buffers.NAMES
    _last_checked: _buffers.Checked | None = None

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
        weight = _prepare(weight if _is_sparse(weight) else weight.to_sparse())
        parts = _matrix.by_rows(_matrix.outline(weight))
        self.values = _Parameter(parts.values.clone(memory_format=_torch.contiguous_format))
        self.register_parameter("bias", None if bias is None else _Parameter(bias.detach().clone()))
        self._set_pattern(parts)
        _rewiring.follow(self)

    @property
    def weight(self) -> _matrix.Prepared:
        """The weight as a prepared matrix on `values`, so that a write to it reaches them."""
        shape = self.out_features, self.in_features
        if _torch.compiler.is_compiling() or _buffers.is_traced(self._arrays()):
            return _buffers.TracedWeight(self.crow_indices, self.col_indices, self.values, shape)
        checked = self._checked()
        weight = _matrix.holding(checked.pattern, shape, self.values)
        if (node := weight.grad_fn) is not None:
            node.register_prehook(checked.refuse_if_replaced)
        return weight

    def forward(self, input: _Tensor) -> _Tensor:
        """Apply the layer.

        Args:
            input: A tensor of (..., in_features), with the layer's dtype and device.

        Returns:
            A tensor of (..., out_features).

        Raises:
            RuntimeError: If `input` does not fit, or the buffers hold no valid pattern.
        """
        if not _torch.compiler.is_compiling() and type(self).weight is SparseLinear.weight:
            values, bias = self.values, self.bias
            if _functions.can_skip_relay(input, values, bias):
                checked = self._checked(values)
                out: _Tensor = _functions.linear(input, checked.parts(values), bias)
                # If the input needs a gradient, autograd saves the values and notices a change.
                if out.grad_fn is not None and values.requires_grad and not input.requires_grad:
                    out.grad_fn.register_prehook(checked.refuse_if_replaced)
                return out
        return _torch.nn.functional.linear(input, self.weight, self.bias)

    def rewire(self, mask: _Tensor, optimizer: _torch.optim.Optimizer | None = None) -> None:
        """Change the pattern in place, to prune the layer further or to let weights grow back.

        Weights that stay keep their values, gradients and optimizer state, and new ones start at
        zero in all three. `values` stays the same `Parameter`.

        Args:
            mask: A matrix of (out_features, in_features). A dense one chooses its nonzeros, a
                sparse Boolean one its true entries, and any other sparse one its stored entries.
                The layer takes the mask's blocks if it has any, and otherwise keeps its blocks.
                A block is kept whole if any of its elements is chosen.
            optimizer: The optimizer that trains `values`. Each tensor in its state for them must
                be a scalar or have their shape. One that has stepped follows even if not given.

        Raises:
            TypeError: If `mask` is no tensor.
            ValueError: If `optimizer` does not train this layer.
            RuntimeError: If `mask` has another shape, `values` is sharded or tied, or the
                optimizer's state cannot follow. Nothing has changed then.

        Example:
            >>> layer = torchsparsefix.nn.SparseLinear(torch.tensor([[1.0, 2], [0, 3]]))
            >>> layer.rewire(torch.tensor([[False, True], [True, True]]))
            >>> layer.values.tolist()
            [2.0, 0.0, 3.0]
        """
        _require_tensors(mask=mask)
        values, shape = self.values, (self.out_features, self.in_features)
        if mask.shape != shape:
            raise RuntimeError(f"argument 'mask' must have shape {shape}, not {tuple(mask.shape)}")
        self._require_unsharded()
        _rewiring.require_untied(self)
        if optimizer is not None and not any(
            x is values for group in optimizer.param_groups for x in group["params"]
        ):
            raise ValueError("argument 'optimizer' does not train this layer's values")
        with _unobserved(), _torch.no_grad():
            old = self._checked().parts()
            new = _rewiring.chosen(mask, old)
            move = _rewiring.mover(old, new)
            states = _rewiring.moved_states(self, optimizer, move)
            kept, grad = move(values.detach()), None if values.grad is None else move(values.grad)
            self._leave_pattern()
            _extras.replace_data(values, kept)
            values.grad = grad
            self._set_pattern(new)
        _rewiring.store_states(self, states)

    def to_dense(self) -> _Linear:
        """Return a `torch.nn.Linear` with copies of the same weight and bias.

        Example:
            >>> torchsparsefix.nn.SparseLinear(torch.eye(2)).to_dense().weight.tolist()
            [[1.0, 0.0], [0.0, 1.0]]
        """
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

    def __getstate__(self) -> dict[str, _Any]:
        return {k: x for k, x in super().__getstate__().items() if k != "_last_checked"}

    def __setstate__(self, state: dict[str, _Any]) -> None:
        """Restore a pickled layer. Earlier versions kept its pattern as a prepared matrix."""
        super().__setstate__(state)
        if (pattern := vars(self).pop("_pattern", None)) is not None:
            self._set_pattern(_matrix.outline(pattern))
        _rewiring.follow(self)

    def _require_bias(self, bias: _Any) -> None:
        if bias is not None and getattr(bias, "shape", None) != (self.out_features,):
            raise RuntimeError(f"bias must be a tensor of shape ({self.out_features},)")

    def _require_unsharded(self) -> None:
        if type(self.values) is not _Parameter:
            raise RuntimeError("the layer's values cannot be resized: they are sharded or computed")

    def _checked(self, values: _Tensor | None = None) -> _buffers.Checked:
        """Return the pattern that the buffers hold now."""
        values, last = self.values if values is None else values, self._last_checked
        now = _buffers.checked(last, self._arrays(), values, (self.out_features, self.in_features))
        if now is not last:
            self._last_checked = now
        return now

    def _leave_pattern(self) -> None:
        """Drop what was computed for the present pattern: the gradient, and any graph's claim."""
        if self._last_checked is not None:
            self._last_checked.is_replaced = True
        self._last_checked, self.values.grad = None, None

    def _set_pattern(self, parts: _Any) -> None:
        for name, array in zip(self._INDICES, _buffers.arrays_of(parts, parts.device), strict=True):
            self.register_buffer(name, array)
        self._last_checked = _buffers.Checked(parts, parts.device)

    def _before_load(self, state: dict[str, _Any]) -> None:
        needed = (*self._INDICES, "values")
        self._require_bias(state.get("bias"))
        if not any(name in state for name in needed):
            return
        for name in needed:
            if not isinstance(state.get(name), _Tensor) or _is_sparse(state[name]):
                raise RuntimeError(
                    f"{', '.join(needed)} go together, but {name} is no dense tensor"
                )
        given = [state[name] for name in self._INDICES]
        with _unobserved():
            parts = _buffers.read(given, state["values"], (self.out_features, self.in_features))
            arrays = _buffers.arrays_of(parts, given[-1].device)
            size, held = parts.values.shape, self._arrays()
            if size != self.values.shape:
                self._require_unsharded()
                self._leave_pattern()
                # All four get new memory, so that an earlier `state_dict()` stays consistent.
                _extras.replace_data(self.values, self.values.new_empty(size))
                for name, new in zip(self._INDICES, arrays, strict=True):
                    self.register_buffer(name, _torch.empty_like(new, device=held[-1].device))
            elif not _buffers.lists(parts.pattern, held):
                self._leave_pattern()
        state.update(zip(needed, (*arrays, parts.values), strict=True))
        self._parked = tuple(arrays) if self.col_indices.is_meta else ()


def _effective(layer: _Linear, name: str) -> tuple[_Tensor | None, _Tensor | None]:
    """Return the weight or bias of the layer's next call, and the parameter behind it."""
    original, mask = (getattr(layer, f"{name}_{suffix}", None) for suffix in ("orig", "mask"))
    if original is None or mask is None:
        return getattr(layer, name), getattr(layer, name)
    return original.detach() * mask, original


def _memory(parameter: _Tensor) -> _Any:
    """Return what two tensors have in common if they are tied."""
    is_dense = type(parameter) in (_Parameter, _Tensor) and not _is_sparse(parameter)
    return (parameter.device, parameter.data_ptr()) if is_dense else id(parameter)


def _sparse_twin(layer: _Linear, threshold: float, uses: _Any) -> SparseLinear | None:
    """Return the layer that `sparsify` puts in the place of `layer`, if any."""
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


def _swap(model: _Module, twins: dict[_Module, _Any]) -> _Module:
    """Put each layer's twin in all its places, and return the model or the model's twin."""
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if path and (twin := twins.get(layer)) is not None:
            model.set_submodule(path, twin)
    return twins.get(model) or model


def sparsify(model: _Module, threshold: float = 0.79) -> _Module:
    """Swap, in place, each `torch.nn.Linear` that has enough zeros for a `SparseLinear`.

    It takes the masks of `torch.nn.utils.prune`. It leaves alone subclasses, tied weights, and
    layers with other hooks, and warns if it swaps nothing. Make the optimizer afterwards.

    Args:
        model: Any module.
        threshold: The least share of zeros in a weight, from 0 to 1.

    Returns:
        `model`, or the new layer if `model` itself is swapped.

    Raises:
        ValueError: If `threshold` is out of range.

    Example:
        >>> from torch.nn.utils import prune
        >>> layer = prune.l1_unstructured(torch.nn.Linear(10, 10), "weight", 0.9)
        >>> torchsparsefix.nn.sparsify(layer).values.shape
        torch.Size([10])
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
    if not any(twins.values()):
        reason = (
            f"each of its {len(twins)} nn.Linear layers has under {threshold:.0%} zeros, or is "
            "tied, hooked or on the meta device"
            if twins
            else "it has no nn.Linear, and subclasses are left alone"
        )
        _warnings.warn(f"sparsify found no layer to swap in this model: {reason}", stacklevel=2)
    return _swap(model, twins)


def densify(model: _Module) -> _Module:
    """Swap, in place, each `SparseLinear` for a `torch.nn.Linear` with zeros where it has no entry.

    This undoes `sparsify`, for code that knows only dense layers, such as ``save_pretrained``. The
    new layers keep the bias and the hooks, but not the pattern, so training would fill the zeros.
    Subclasses of `SparseLinear` are left alone. Make the optimizer afterwards.

    Args:
        model: Any module.

    Returns:
        `model`, or the new layer if `model` itself is swapped.

    Example:
        >>> model = torch.nn.Sequential(torchsparsefix.nn.SparseLinear(torch.eye(2)))
        >>> torchsparsefix.nn.densify(model)[0]
        Linear(in_features=2, out_features=2, bias=False)
    """
    from torch.nn.utils import prune

    twins: _Any = {}
    for layer in [x for x in model.modules() if type(x) is SparseLinear]:
        for name in ("values", "bias"):
            if hasattr(layer, f"{name}_orig") and hasattr(layer, f"{name}_mask"):
                prune.remove(layer, name)  # its hook could not run on the new layer
        twins[layer] = layer.to_dense()
        twins[layer].bias = layer.bias
        _extras.hand_over_hooks(layer, twins[layer])
    return _swap(model, twins)
