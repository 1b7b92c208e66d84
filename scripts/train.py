#!/usr/bin/env python3
"""The same as `tfpipe train`."""

import sys

from tfpipe.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
