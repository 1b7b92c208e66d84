"""Runs the `inside_*.py` tests beside the stand-in for Cloud Storage, with no other network."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import support


@pytest.mark.parametrize("name", ["inside_unsteady.py", "inside_steady.py"])
def test_beside_the_stand_in(name, tmp_path):
    isolate = ["unshare", "--map-root-user", "--net", "--mount", "true"]
    if (
        not all(map(shutil.which, ("unshare", "ip", "openssl")))
        or subprocess.run(isolate).returncode
    ):
        pytest.skip("gs:// is opened only in a loopback-only namespace, which is not allowed here")
    stand_in = [sys.executable, support.ROOT / "scripts" / "fake_gcs.py", "--latency-ms=1", "--"]
    tests = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "inside"]
    subprocess.run([*stand_in, *tests, Path(__file__).with_name(name)], check=True, timeout=800)
