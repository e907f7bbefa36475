"""One dense matrix in each sparse form that a rank may hold."""

import torch


def _uncoalesced(dense):
    indices, values = dense.nonzero().t(), dense[dense != 0]
    indices, values = torch.cat([indices.flip(1), indices], 1), [values.flip(0) * 2, -values]
    return torch.sparse_coo_tensor(indices, torch.cat(values), dense.shape)


def _from_scipy(dense):
    """int32, with each row's columns in descending order."""
    mirrored = dense.flip(1).to_sparse_csr()
    pointers, columns = mirrored.crow_indices(), dense.shape[1] - 1 - mirrored.col_indices()
    return torch.sparse_csr_tensor(pointers.int(), columns.int(), mirrored.values(), dense.shape)


LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "uncoalesced": _uncoalesced,
    "hybrid": lambda dense: dense.to_sparse(1),
    "csr": torch.Tensor.to_sparse_csr,
    "scipy": _from_scipy,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
    "bsc": lambda dense: dense.to_sparse_bsc((2, 2)),
}
