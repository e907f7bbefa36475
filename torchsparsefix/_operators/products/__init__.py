"""Matrix products, sampled products and attention."""
