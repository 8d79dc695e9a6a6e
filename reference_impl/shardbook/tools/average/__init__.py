"""The tool ``average``."""
