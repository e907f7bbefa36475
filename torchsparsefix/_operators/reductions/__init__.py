"""Sums, norms and extremes over dimensions."""
