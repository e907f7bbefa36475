"""What sparse tensors need in order to cross processes."""
