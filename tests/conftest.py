"""Settings shared by every test, and what changes when ``nox -s gallery-gpu`` demands GPUs."""

import os
import re

import pytest

# Tests run side by side and each rank has one thread, so thread pools would only fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Imported once, not in every rank. A test's function brings pytest's assertion helpers with it.
PRELOADED = " pytest shardbook.dist_checkpointing shardbook.training"
os.environ["SHARDBOOK_PRELOAD"] = os.environ.get("SHARDBOOK_PRELOAD", "") + PRELOADED

GPUS_REQUIRED = bool(os.environ.get("SHARDBOOK_REQUIRE_GPU"))


def pytest_sessionstart():
    if GPUS_REQUIRED:
        import torch

        if torch.cuda.device_count() < 2:
            pytest.exit(f"This run needs at least 2 GPUs and found {torch.cuda.device_count()}.", returncode=1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Report by name, rather than fail or run on the CPU, whatever needs more GPUs than this machine has."""
    report = yield
    if GPUS_REQUIRED and report.failed:
        shortage = re.search(r"needs \d+ GPUs and found [1-9]\d*", str(call.excinfo and call.excinfo.value))
        if shortage:
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 0, f"NOT RUN: {item.nodeid} {shortage[0]}")
    return report
