"""A differential test of whole programs. Run ``python -m tests.drop_in.programs --help``.

Each line of a program has a twin for dense tensors. A line is kept if, after it, stock PyTorch
agrees with the twin in every live tensor and gradient. So stock gets every finished program right,
and patched PyTorch must too, after each line. One program in 250 has matrices too large for the
fast paths.

steps        the table of lines that programs are made of
vocabulary   the functions that those lines call, besides PyTorch's
features     the functions through which they use the mode, ops, prepared matrices and layers
inputs       lines that construct tensors
world        runs lines, and reads the live tensors with no sparse operator
generate     the program of a seed
compare      runs programs patched, and shrinks and prints the ones that fail
"""
