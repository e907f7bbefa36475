"""The conversions that stock serves on every device."""
