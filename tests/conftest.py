"""Settings shared by every test."""

import os

# Tests run side by side and each rank has one thread, so thread pools would only fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A test's function brings pytest's assertion helpers with it; import them once, not in every rank.
os.environ["SHARDBOOK_PRELOAD"] = os.environ.get("SHARDBOOK_PRELOAD", "") + " pytest"
