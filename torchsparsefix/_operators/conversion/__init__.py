"""Changes of layout or dtype, and copies."""
