"""Linear systems with a sparse matrix.

spellings   PyTorch's calls, with their shape rules
systems     any layout and any batches as one system, and its gradients
solvers     the libraries that solve it
"""
