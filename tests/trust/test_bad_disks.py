import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def test_a_full_disk_and_a_read_only_one_give_every_rank_a_clear_error(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*OWN_MOUNTS, "mount", "-t", "tmpfs", "x", tmp_path]).returncode:
        pytest.skip("needs user namespaces, to mount a small disk that nobody else sees")
    subprocess.run([*OWN_MOUNTS, sys.executable, Path(__file__).with_name("bad_disks.py"), tmp_path], check=True)
    results = json.loads((tmp_path / "result.json").read_text())
    assert len(results) == 2
    for messages, old_is_whole, names in results:
        assert len(messages) == 14 and old_is_whole and names == ["saved"]
        for name, message in messages.items():
            cause = "No space left on device" if name.startswith("full") else "Read-only file system"
            assert cause in message and str(tmp_path / "disk") in message, name
