"""Optimizers that update only the rows that a sparse gradient touches.

`rows` is the update itself, `targets` finds the rows for each kind of parameter and gradient, and
`optimizer` fits both into torch.optim's classes.
"""
