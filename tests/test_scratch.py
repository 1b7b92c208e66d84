"""Temporary folders of jobs that run side by side."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tfpipe.plumbing.scratch import scratch_folder

MANY_SHORT_JOBS = """
import pathlib, sys
from tfpipe.plumbing.scratch import scratch_folder
print(flush=True)
sys.stdin.read()
for _ in range(500):
    with scratch_folder(sys.argv[1]) as folder:
        (file := pathlib.Path(folder, "work")).write_text(folder)
        assert file.read_text() == folder
"""


def test_jobs_that_start_while_others_end_do_not_disturb_them(tmp_path):
    command = [sys.executable, "-c", MANY_SHORT_JOBS, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    jobs = [subprocess.Popen(command, **pipes) for _ in range(4)]
    for job in jobs:
        with job.stdout:
            job.stdout.readline()
    for job in jobs:
        job.stdin.close()
    assert [job.wait(120) for job in jobs] == [0] * 4
    assert os.listdir(tmp_path) == []


def test_a_folder_is_private_and_outlasts_another_of_its_process(tmp_path):
    with scratch_folder(str(tmp_path)) as outer:
        with scratch_folder(str(tmp_path)) as inner:
            assert inner != outer
        assert stat.S_IMODE(os.stat(outer).st_mode) == 0o700
    assert os.listdir(tmp_path) == []


def test_a_folder_that_cannot_be_removed_costs_no_result_and_goes_later(tmp_path):
    def busy(path, **_):
        raise OSError(f"{path} is busy")  # As on NFS, while one of its files is open.

    with pytest.MonkeyPatch.context() as patch, scratch_folder(str(tmp_path)) as folder:
        patch.setattr(os, "rmdir", busy)
    assert Path(folder).is_dir()
    with scratch_folder(str(tmp_path)):
        assert not Path(folder).exists()
    assert os.listdir(tmp_path) == []
