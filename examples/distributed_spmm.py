"""Learns the edge weights of a graph whose rows are spread over several processes.

    torchrun --nproc-per-node 2 examples/distributed_spmm.py

Each rank builds its own rows of the graph and of the features, and never sees the rest. The
targets come from two hops of smoothing with hidden weights, which training has to imitate.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor

from torchsparsefix import distributed

OFFSETS = (-40, -2, -1, 0, 1, 2, 40)  # the neighbours of a node on the ring
WIDTH = 16


def two_hops(nodes: Tensor, total: int, weights: Tensor, features: Tensor) -> Tensor:
    """This rank's rows of ``A @ A @ X``. Rows are numbered locally, and columns globally."""
    columns = (nodes[:, None] + nodes.new_tensor(OFFSETS)) % total
    pointers = torch.arange(len(nodes) + 1, device=nodes.device) * len(OFFSETS)
    shard = torch.sparse_csr_tensor(
        pointers, columns.flatten(), weights.flatten(), (len(nodes), total), check_invariants=False
    )
    return distributed.spmm(shard, distributed.spmm(shard, features))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --nproc-per-node 2 " + parser.prog)
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    rank, size, total = dist.get_rank(), dist.get_world_size(), options.nodes

    # The data depend only on a node's number, so any number of ranks solves the same problem.
    nodes = torch.arange(total * rank // size, total * (rank + 1) // size, device=options.device)
    phases = (nodes[:, None] + 1.0) * torch.arange(1, WIDTH + 1, device=options.device)
    features = (phases * 1.7).sin()
    hidden = 0.25 + 0.1 * phases[:, : len(OFFSETS)].cos()
    targets = two_hops(nodes, total, hidden, features)

    weights = torch.full_like(hidden, 0.1, requires_grad=True)
    optimizer = torch.optim.Adam([weights], lr=0.02)
    for step in range(options.steps + 1):
        optimizer.zero_grad()
        loss = (two_hops(nodes, total, weights, features) - targets).square().sum()
        loss.backward()  # the gradient of the sum of all ranks' losses
        optimizer.step()
        if step % 10 == 0:
            mean = loss.detach() / (total * WIDTH)
            dist.all_reduce(mean)
            if rank == 0:
                print(f"step {step:3}  loss {mean.item():.6f}")
    dist.barrier()  # gloo aborts if a thread of its own still holds a tensor when Python exits
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
