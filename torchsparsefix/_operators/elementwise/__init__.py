"""Functions that act element by element: arithmetic, comparisons and dropout."""
