"""The folder of a training run, and the tools ``latest`` and ``prune``."""
