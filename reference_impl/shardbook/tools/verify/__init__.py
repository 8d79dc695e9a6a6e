"""The tool ``verify``."""
