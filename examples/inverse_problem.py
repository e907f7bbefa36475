"""Recover a plate's conductivity from its temperatures, by gradient descent through a solve.

    python examples/inverse_problem.py

The temperature u obeys -div(k grad u) = f, and is 0 at the edge. Each step builds the sparse matrix
of that equation from the current guess of k, solves it, and compares u with the measurements.
It needs SciPy.
"""

import torch
from torch import Tensor

import torchsparsefix  # noqa: F401

SIDE, HEATERS, STEPS = 32, 8, 150


def stiffness(conductivity: Tensor) -> Tensor:
    """Build the finite-volume matrix of a grid of cells. Entries at one position add up."""
    cells = torch.arange(conductivity.numel()).view_as(conductivity)
    first = torch.cat([cells[:-1].flatten(), cells[:, :-1].flatten()])
    second = torch.cat([cells[1:].flatten(), cells[:, 1:].flatten()])
    edge = torch.cat([cells[0], cells[-1], cells[:, 0], cells[:, -1]])
    k = conductivity.flatten()
    face = 2 / (1 / k[first] + 1 / k[second])
    rows = torch.cat([first, second, first, second, edge])
    columns = torch.cat([first, second, second, first, edge])
    values = torch.cat([face, face, -face, -face, 2 * k[edge]])
    return torch.sparse_coo_tensor(
        torch.stack([rows, columns]), values, (len(k), len(k)), check_invariants=True
    )


def bump(side: int, x: float, y: float, width: float) -> Tensor:
    line = torch.linspace(0, 1, side, dtype=torch.float64)
    return torch.exp(-((line[:, None] - x) ** 2 + (line - y) ** 2) / width**2)


def main(side: int = SIDE, steps: int = STEPS) -> None:
    torch.manual_seed(0)
    truth = torch.exp(bump(side, 0.3, 0.35, 0.2) - bump(side, 0.7, 0.65, 0.2))
    places = torch.rand(HEATERS, 2).tolist()
    heat = torch.stack([bump(side, x, y, 0.15).flatten() for x, y in places], 1)
    measured = torch.sparse.spsolve(stiffness(truth), heat)

    guess = torch.zeros_like(truth, requires_grad=True)  # of the logarithm, so that k is positive
    optimizer = torch.optim.Adam([guess], lr=0.05)
    for step in range(steps + 1):
        temperature = torch.sparse.spsolve(stiffness(guess.exp()), heat)
        misfit = (temperature - measured).square().sum() / measured.square().sum()
        if step % (steps // 5) == 0:
            error = (guess.exp() / truth - 1).abs().mean()
            print(f"step {step:3}  misfit {misfit:.2e}  conductivity is off by {error:.1%}")
        optimizer.zero_grad()
        misfit.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
