"""Prunes a pretrained transformer, swaps in sparse layers, and compares it with the dense model.

It needs `pip install transformers`. The weights are pruned by magnitude and not fine-tuned, so the
comparison is with the same pruned weights held densely, not with the model as it was published.
"""

import argparse
import copy
import io
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

import torchsparsefix
from torchsparsefix.nn import SparseLinear

TEXT = "A pruned layer keeps few of its weights, and a sparse layer stores only those."
REPEATS = 7


def prune_layers(model: nn.Module, share: float) -> None:
    """Sets that share of each linear layer's weights, the smallest, to zero."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            prune.l1_unstructured(layer, "weight", share)
            prune.remove(layer, "weight")


def saved_bytes(model: nn.Module) -> int:
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return file.tell()


def median_seconds(call: Callable[[], Tensor]) -> float:
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


@torch.no_grad()
def compare(dense: nn.Module, run: Callable[[nn.Module], Tensor], share: float) -> None:
    prune_layers(dense.eval(), share)
    sparse = torchsparsefix.nn.sparsify(copy.deepcopy(dense), threshold=share)
    layers = [x for x in sparse.modules() if isinstance(x, SparseLinear)]
    kept = sum(x.values.numel() for x in layers)
    total = sum(x.in_features * x.out_features for x in layers)
    print(f"{len(layers)} sparse layers keep {kept:,} of {total:,} weights")
    print(f"The outputs differ by at most {(run(sparse) - run(dense)).abs().max():.1e}.")
    print(f"\n{'':<7} {'forward':>10} {'state dict':>12}")
    for name, model in (("dense", dense), ("sparse", sparse)):
        seconds = median_seconds(lambda: run(model))  # noqa: B023
        print(f"{name:<7} {seconds * 1e3:>7.1f} ms {saved_bytes(model) / 1e6:>9.2f} MB")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilbert-base-uncased", help="a hub name or a folder"
    )
    parser.add_argument("--share", type=float, default=0.9, help="of the weights to prune")
    parser.add_argument("--batch", type=int, default=8, help="sentences in the input")
    args = parser.parse_args(argv)
    if not 0 <= args.share <= 1 or args.batch < 1:
        parser.error("--share must be from 0 to 1, and --batch at least 1")
    try:
        import transformers
    except ImportError:
        sys.exit("error: this example needs transformers: pip install transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = transformers.AutoModel.from_pretrained(args.model)
    except OSError as error:
        sys.exit(f"error: cannot load {args.model}: {error}")
    inputs = tokenizer([TEXT] * args.batch, return_tensors="pt")
    compare(model, lambda model: model(**inputs).last_hidden_state, args.share)


if __name__ == "__main__":
    main()
