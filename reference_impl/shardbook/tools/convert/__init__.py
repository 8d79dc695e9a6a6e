"""The tool ``convert``."""
