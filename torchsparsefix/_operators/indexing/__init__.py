"""Indexing, joining and changes of shape: the calls that move entries."""
