"""The one place that takes the five sparse layouts apart and rebuilds them."""
