"""Finds what lies within a few hops, with Boolean sparse products.

A Boolean product is an OR of ANDs and a Boolean sum is an OR. Stock PyTorch has no such product;
with the import it is plain `@`, at one byte per element and with no detour through floats.
"""

import torch

import torchsparsefix  # noqa: F401

CITIES = ["Lisbon", "Madrid", "Paris", "Berlin", "Warsaw", "Rome", "Oslo"]
ONE_WAY_ROUTES = [
    ("Lisbon", "Madrid"),
    ("Madrid", "Paris"),
    ("Paris", "Berlin"),
    ("Paris", "Rome"),
    ("Berlin", "Warsaw"),
    ("Rome", "Madrid"),
    ("Oslo", "Berlin"),
]


def names(mask: torch.Tensor) -> str:
    return ", ".join(city for city, chosen in zip(CITIES, mask, strict=True) if chosen)


pairs = torch.tensor([[CITIES.index(city) for city in route] for route in ONE_WAY_ROUTES])
present = torch.ones(len(pairs), dtype=torch.bool)
routes = torch.sparse_coo_tensor(pairs.T, present, (len(CITIES),) * 2, check_invariants=True)

# Sparse @ dense: one column per starting city, all of them searched at once.
starts = ["Lisbon", "Oslo"]
reached = torch.tensor([[city == start for start in starts] for city in CITIES])
for hops in range(1, 4):
    reached |= routes.t() @ reached
    for start, column in zip(starts, reached.T, strict=True):
        print(f"within {hops} of {start}: {names(column)}")

# Sparse @ sparse: every pair that some path joins, by squaring until nothing is added.
closure = routes.coalesce()
while len((longer := (closure + closure @ closure).coalesce()).values()) > len(closure.values()):
    closure = longer
print(f"connected pairs: {len(closure.values())}")
print(f"on a round trip: {names(closure.to_dense().diagonal())}")
