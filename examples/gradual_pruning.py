"""Prunes a network step by step to 90% while it trains, with `SparseLinear.rewire`.

The same run on dense layers, whose weights, gradients and moments are masked by hand, comes to the
same weights. Both are in float64, so that rounding cannot make them prune different ones.
"""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from torchsparsefix.nn import SparseLinear, densify, sparsify

FINAL_SHARE = 0.9
ROUNDS = 10
STEPS_PER_ROUND = 30


def largest(weights: Tensor, count: int) -> Tensor:
    """Marks the `count` weights of the greatest magnitude."""
    sizes = weights.detach().abs()
    return sizes >= sizes.flatten().topk(count).values[-1]


def prune_sparse(layer: SparseLinear, count: int, optimizer: Optimizer) -> None:
    mask = layer.weight.with_values(largest(layer.values, count))
    layer.rewire(mask, optimizer)


def prune_dense(layer: nn.Linear, count: int, optimizer: Optimizer) -> None:
    mask, state = largest(layer.weight, count), optimizer.state[layer.weight]
    for tensor in (layer.weight.data, state["exp_avg"], state["exp_avg_sq"]):
        tensor.mul_(mask)
    layer.weight.register_hook(lambda grad: grad * mask)


def linear_layers(model: nn.Module) -> list[nn.Linear | SparseLinear]:
    return [x for x in model.modules() if isinstance(x, nn.Linear | SparseLinear)]


def train(model: nn.Module, prune: Callable[..., None], x: Tensor, y: Tensor) -> list[float]:
    """Returns the loss after each round. All rounds but the first begin by pruning."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for turn in range(ROUNDS + 1):
        share = FINAL_SHARE * (1 - (1 - turn / ROUNDS) ** 3)  # fast at first, and then gently
        for layer in linear_layers(model) if turn else []:
            prune(layer, round((1 - share) * layer.in_features * layer.out_features), optimizer)
        for _ in range(STEPS_PER_ROUND):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    x = torch.randn(1500, 20, dtype=torch.float64)
    y = (x[:, :4] * x[:, 4:8]).argmax(1)
    dense = nn.Sequential(nn.Linear(20, 100), nn.ReLU(), nn.Linear(100, 4)).double()
    sparse = sparsify(copy.deepcopy(dense), threshold=0)

    data = x[:1000], y[:1000]
    runs = train(sparse, prune_sparse, *data), train(dense, prune_dense, *data)
    for turn, (ours, masked) in enumerate(zip(*runs, strict=True)):
        print(f"round {turn:>2}: sparse loss {ours:.6f}, masked dense loss {masked:.6f}")

    kept = sum(x.values.numel() for x in sparse.modules() if isinstance(x, SparseLinear))
    print(f"{kept} of {sum(x.weight.numel() for x in linear_layers(dense))} weights are left")
    print(f"test accuracy {(sparse(x[1000:]).argmax(1) == y[1000:]).double().mean():.1%}")
    pairs = zip(densify(sparse).parameters(), dense.parameters(), strict=True)
    print(f"The weights differ by at most {max((a - b).abs().max() for a, b in pairs):.1e}.")


if __name__ == "__main__":
    main()
