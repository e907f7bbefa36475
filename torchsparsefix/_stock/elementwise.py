"""The elementwise calls that stock serves on every device."""
