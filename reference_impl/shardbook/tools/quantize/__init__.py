"""The tools ``quantize`` and ``perplexity``."""
