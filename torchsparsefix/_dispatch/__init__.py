"""The way in: each operator's record, the gate that every call passes, and the entries to it.

| Module | Job |
|---|---|
| `record` | What an operator declares, and the registry of all of them |
| `gate` | Finds the sparse operands, and decides on declining, autocast and autograd |
| `overrides`, `mode`, `direct` | The entries: ATen's operators, `sparse_mode()`, and `ops` |
| `destinations`, `writes` | The rules of in-place and ``out=`` calls, and their writes |
| `views` | Calls that stock serves in part, and the refusal of a write to a slice |
| `promotion` | The rules that records name for dtypes |
| `routes` | The calls that a GPU leaves to stock |
"""
