"""``python -m torchsparsefix check``: known faults, run on stock and on patched PyTorch."""
