"""The package as a whole: its structure, documents, examples and benchmark."""
