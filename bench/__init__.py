"""The benchmark. Run ``python -m bench --help`` from the repository root.

matrices    the inputs, generated or read
rows        what is measured, and against which target
cases       for each operation: its operands, its contenders and the right answer
steps       the same for the calls of a training step, which the small calls are too
few         the same for a few entries against a large dense operand
prepared    the same for prepared matrices and pruned layers
jobs        the same for the calls that jobs spend their time in
whole       the same for four whole jobs
peers       the same operations in SciPy, GraphBLAS, torch_sparse and MKL
mkl         MKL's inspector-executor interface
by_hand     what a user writes on stock PyTorch in place of our calls
answers     brings results to one form and compares them
timing      checks the contenders of a case, then times them in turns, beside the floor
run         goes through the chosen cases
footprint   peak memory, growth and import time, each in a fresh process
results     the record of a run, its JSON form and its summaries
tables      Markdown
chart       the whole jobs, as SVG or PNG
"""

import warnings

warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta state")
warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly disabled")
