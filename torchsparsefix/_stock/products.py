"""The products that stock serves on every device."""
