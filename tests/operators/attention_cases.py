"""Sparse masks for attention, and what dense attention says of each."""

import torch
import torch.nn.functional as F

from ..support.samples import dense_sample
from .cases import Case, singles


def attentions(rng, device):
    for mask in singles(rng, device, [(4, 6), (2, 4, 6)], dtypes=[torch.bool, torch.float64]):
        q, k, v = (
            dense_sample(rng, (2, *shape), torch.float64, device=device)
            for shape in ((4, 3), (6, 3), (6, 2))
        )
        dense = mask.dense
        if dense.is_floating_point():
            dense = dense.masked_fill(~mask.stored, -torch.inf)
        want = F.scaled_dot_product_attention(q.dense, k.dense, v.dense, dense)
        yield Case((q, k, v, mask), want, is_exact=False)
