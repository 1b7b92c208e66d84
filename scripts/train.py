#!/usr/bin/env python3
"""The same as `tfpipe train`."""

import sys

from tfpipe.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
