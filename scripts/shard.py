#!/usr/bin/env python3
"""The same as `tfpipe shard`."""

import sys

from tfpipe.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "shard")
    sys.exit(main())
