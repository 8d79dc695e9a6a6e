"""Keep Python's cycle collector out of work that makes many small objects and no garbage."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """With PyTorch imported, each full collection takes a tenth of a second, and planning would trigger several."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
