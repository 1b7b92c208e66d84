#!/usr/bin/env python3
"""The same as `tfpipe shard`."""

import sys

from tfpipe.cli import main

if __name__ == "__main__":
    sys.exit(main(["shard", *sys.argv[1:]]))
