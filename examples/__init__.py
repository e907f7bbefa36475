"""Scripts that run by themselves, as in ``python examples/gcn.py``."""
