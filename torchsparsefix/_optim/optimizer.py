"""What the optimizers share: torch.optim takes the dense updates, and `rows` the sparse ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._layouts.parts import HALVES
from .._torch.state import hide_from_compiler, without_autograd
from . import rows, targets

Group = dict[str, Any]
State = dict[str, Any]
Plan = tuple[int, list[Tensor], rows.Step]

_REFUSED = "capturable", "differentiable"


def moment(state: State, name: str, weights: Tensor, initial: float = 0.0) -> Tensor:
    """Return a dense tensor of state, which is made on first use.

    For half-precision weights it is float32, in which small squares do not vanish.
    """
    found: Tensor | None = state.get(name)
    dtype = torch.float32 if weights.dtype in HALVES else weights.dtype
    if found is None:
        start = complex(initial, initial) if dtype.is_complex else initial
        found = state[name] = rows.new_moment(weights, dtype, start)
    elif found.shape != weights.shape:
        raise RuntimeError(
            f"the optimizer's {name} has shape {tuple(found.shape)}, but the parameter stores "
            f"values of shape {tuple(weights.shape)}"
        )
    elif found.dtype is not dtype or found.layout is not torch.strided:
        found = state[name] = found.to_dense().to(dtype)
    return found


def count_steps(state: State, group: Group, weights: Tensor, steps: int = 1) -> float:
    """Add to the parameter's count of steps, kept as torch.optim keeps it, and return the count."""
    if "step" not in state:
        is_fused = bool(group.get("fused"))
        is_double = torch.get_default_dtype() is torch.float64 and not is_fused
        dtype = torch.float64 if is_double else torch.float32
        state["step"] = torch.zeros((), dtype=dtype, device=weights.device if is_fused else "cpu")
    count: float = state["step"].item() + steps
    state["step"].fill_(count)
    return count


class SparseSteps(torch.optim.Optimizer):
    """Comes before one of torch.optim's classes among the bases of an optimizer."""

    def _plan(self, group: Group, p: Tensor, weights: Tensor) -> Plan:
        """Advance the count of `p`, and return the rule, the moments and the numbers of a step."""
        raise NotImplementedError

    @hide_from_compiler
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns, if given.

        Raises:
            RuntimeError: If a sparse gradient has an invalid index, or its group has `capturable`
                or `differentiable` set. No parameter has changed by then.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        dense_groups, sparse = [], []
        for group in self.param_groups:
            dense = []
            for p in group["params"]:
                if (grad := p.grad) is None:
                    continue
                if grad.layout is torch.strided and p.layout is torch.strided:
                    dense.append(p)
                else:
                    sparse.append((group, p, grad))
            if dense:
                dense_groups.append(group | {"params": dense})
        with without_autograd():  # as `no_grad`, at a fraction of its cost
            found = [self._target(*each) for each in sparse]
        if dense_groups:
            self._dense_step(dense_groups)
        if sparse and not getattr(self, "found_inf", None):  # GradScaler sets it, if `fused`
            with without_autograd():
                for (group, p, _), target in zip(sparse, found, strict=True):
                    self._sparse_step(group, p, target)
        return loss

    def _target(self, group: Group, p: Tensor, grad: Tensor) -> targets.Target:
        for option in _REFUSED:
            if group.get(option):
                raise RuntimeError(
                    f"{type(self).__name__} does not support {option}=True with a sparse gradient "
                    "or parameter; put that parameter in a group without it"
                )
        return targets.of(p, grad)

    def _sparse_step(self, group: Group, p: Tensor, target: targets.Target) -> None:
        weights, pattern, values = target
        rule, moments, step = self._plan(group, p, weights)
        loss_scale = getattr(self, "grad_scale", None)
        if group["maximize"] or loss_scale is not None:
            scale = 1.0 if loss_scale is None else 1 / float(loss_scale)
            step = step._replace(scale=-scale if group["maximize"] else scale)
        rows.update(weights, moments, pattern, values, rule, step)
        increment_version((p, *moments) if weights is p else (p, weights, *moments))

    def _dense_step(self, groups: list[Group]) -> None:
        for p in (p for group in groups for p in group["params"] if p.dtype in HALVES):
            state = self.state.get(p, {})  # earlier gradients may have been sparse
            state.update({name: x.to(p.dtype) for name, x in _moments(state)})
        theirs: Any = super().step
        # Once torch.optim's class has had an instance, its `step` runs the hooks, as ours has.
        theirs = theirs.__wrapped__ if getattr(theirs, "hooked", False) else theirs.__func__
        every_group, self.param_groups = self.param_groups, groups
        try:
            theirs(self)
        finally:
            self.param_groups = every_group

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of this class or of torch.optim's. `SparseAdam`'s counts as `Adam`'s."""
        loaded: dict[str, Any] = {}  # as the program's own hooks leave it
        with (
            self.register_load_state_dict_pre_hook(lambda _, state: loaded.update(state)),
            self.register_load_state_dict_post_hook(lambda _: self._complete(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _complete(self, loaded: dict[str, Any]) -> None:
        """Add the options that a loaded state lacks, and undo the rounding of float32 moments."""
        for group, saved in zip(self.param_groups, loaded["param_groups"], strict=True):
            group.update({name: x for name, x in self.defaults.items() if name not in group})
            for p, key in zip(group["params"], saved["params"], strict=True):
                if p.dtype in HALVES and p in self.state:
                    moments = _moments(loaded["state"].get(key, {}))
                    self.state[p].update({name: x.to(p.device) for name, x in moments})


def _moments(state: State) -> list[tuple[str, Tensor]]:
    """List the state's float32 tensors, other than the count of steps."""
    tensors = ((name, x) for name, x in state.items() if isinstance(x, Tensor) and name != "step")
    return [(name, x) for name, x in tensors if x.dtype is torch.float32]
