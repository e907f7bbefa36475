"""The way in: each operator's record, the gate that every call passes, and the entries to it.

| Module | Job |
|---|---|
| `record` | What an operator declares, and the registry of all of them |
| `gate` | Decides between the fast path, stock and our function, and whether autograd records |
| `computation` | Takes the operands apart, applies autocast and promotion, and calls the function |
| `arguments` | Binds PyTorch's arguments to a function's, and turns its result into tensors |
| `overrides`, `mode`, `direct` | The entries: ATen's operators, `sparse_mode()`, and `ops` |
| `destinations`, `writes` | The rules of in-place and ``out=`` calls, and their writes |
| `views` | The refusal of a write to a slice |
| `promotion` | The rules that records name for dtypes |
| `fallback`, `refusals` | A call with no sparse kernel: on dense copies, or refused with advice |
| `routes` | Stock's route on a GPU |
"""
