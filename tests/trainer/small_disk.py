"""Run inside a mount namespace: each command meets a disk that fills at another point."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tfpipe import cli

sys.path.append(str(Path(__file__).parent.parent))


def fails_plainly(reason, *arguments):
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        status = cli.main(list(map(str, arguments)))
    last = messages.getvalue().splitlines()[-1]
    assert (status, reason in last, len(last) < 300) == (2, True, True), (arguments, last)


def main():
    old, disk = map(Path, sys.argv[1:])
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", disk], check=True)
    train = ["train", old / "shards", "--model=own_models:two_layers", "--target=y", "--steps=2"]
    commands = [
        ["predict", old / "first", old / "large.csv"],
        ["export", old / "first", "--format=keras"],
        ["export", old / "first", "--format=saved-model"],
        [*train, "--checkpoint-steps=1"],
    ]
    for options, reason in (
        ("size=4k", "No space left"),
        ("size=16k", "No space left"),
        ("ro", "Read-only file system"),
    ):
        subprocess.run(["mount", "-o", f"remount,{options}", disk], check=True)
        for command in commands:
            fails_plainly(reason, *command, "-o", disk / "out")
            if command[0] == "train":
                shutil.rmtree(disk / "out", ignore_errors=True)
            assert not os.listdir(disk), command


if __name__ == "__main__":
    main()
