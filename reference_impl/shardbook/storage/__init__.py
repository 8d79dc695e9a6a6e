"""Bytes: where they lie, how they are checked, and how a write becomes whole."""
