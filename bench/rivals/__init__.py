"""What users would run without this package."""
