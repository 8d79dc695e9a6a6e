"""Lightning's ``.ckpt`` files."""
