"""The reductions that stock serves on every device."""
