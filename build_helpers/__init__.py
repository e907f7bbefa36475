"""What setup.py and pip need to build the native libraries. It is not installed."""
