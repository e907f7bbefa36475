"""The benchmark. Run ``python -m bench --help`` from the repository root.

cases/      for each row: its operands, its contenders and the right answer
rivals/     the same work in SciPy, GraphBLAS, torch_sparse and MKL, or by hand in PyTorch
harness/    the inputs, the targets, the timing, and the results as JSON, tables and a chart
"""

import warnings

warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta state")
warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly disabled")
