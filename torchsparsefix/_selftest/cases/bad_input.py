"""Invalid tensors that are accepted, and then give garbage or crash."""

import torch

from ..case import Group, coo, csr, matrices, refused, same, tensor

fault = Group("Bad input", is_invalid=True)

_NAMED = "An error that names the index and its bound"


@fault("A COO column just past the end lands in the next row", _NAMED, unsafe=True)
def column_past_the_end(device: str) -> None:
    refused(lambda: coo([[1], [4]], tensor([7], device), (3, 4)).to_dense())


@fault("A COO index far out of range crashes to_dense", _NAMED, unsafe=True)
def coo_index_out_of_range(device: str) -> None:
    refused(lambda: coo([[0], [2**44]], tensor([7], device), (3, 4)).to_dense())


@fault("A negative COO index is accepted by to_dense", _NAMED, unsafe=True)
def negative_index(device: str) -> None:
    refused(lambda: coo([[2], [-1]], tensor([7], device), (3, 4)).to_dense())


@fault("A CSR column out of range crashes the product", _NAMED, unsafe=True)
def csr_column_out_of_range(device: str) -> None:
    _, _, x = matrices(device)
    bad = csr([0, 0, 1], [2**31 - 9], tensor([7], device), (2, 4))
    refused(lambda: bad @ x)
    refused(lambda: torch.sparse.mm(bad, x))


@fault("CSR row pointers that go backwards are accepted", "An error that names them", unsafe=True)
def broken_row_pointers(device: str) -> None:
    _, _, x = matrices(device)
    refused(lambda: csr([0, 2, 1, 2], [0, 3], tensor([7, 8], device), (3, 4)) @ x)


@fault("A false is_coalesced flag makes mul drop entries", "The right result")
def false_coalesced_flag(device: str) -> None:
    flagged = coo([[2, 1, 0]], tensor([3, 4, 5], device), (3,), is_coalesced=True)
    same((tensor([1, 2, 3], device).to_sparse() * flagged).to_dense(), [5, 8, 9])


@fault("A 1-D tensor becomes CSR and fails on first use (MXNet)", "An error at once")
def one_dimensional_csr(device: str) -> None:
    refused(tensor([4, 0, 9], device).to_sparse_csr)
