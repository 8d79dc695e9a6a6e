"""One module per checkpoint format: detect, read, write."""
