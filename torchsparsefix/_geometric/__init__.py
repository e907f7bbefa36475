"""Message passing without a tensor of edges x features.

| Module | Job |
|---|---|
| `kernels` | Products with several numbers an entry: native, and in dense torch calls |
| `products` | The same products with gradients |
| `messages` | Messages as formulas in the nodes' rows, and the products that reduce them |
| `deferred` | The tensor that stands for such messages until something needs its elements |
| `rules` | The calls that such a tensor serves from its formula |
| `narrow` | The few numbers for each edge that are formed, such as attention scores |
| `layers` | Where PyTorch Geometric's layers are given those tensors |
"""
