"""The indexing, joining and shape calls that stock serves on every device."""
