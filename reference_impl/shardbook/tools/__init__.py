"""The jobs behind the commands, as plain functions."""
