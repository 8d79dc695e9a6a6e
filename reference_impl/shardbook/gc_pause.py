"""Keep Python's cycle collector out of work that makes many small objects and no garbage."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collections(lasting: bool = False) -> Iterator[None]:
    """With PyTorch imported, each full collection takes a tenth of a second, and planning would trigger several.

    With `lasting`, what exists afterwards counts as old, which spares a large plan the next collections too.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if lasting and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
