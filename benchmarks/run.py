"""Runs the benchmark suites that are named, or all, and prints Markdown tables.

Run it on an idle machine. docs/benchmarks.md has the method and the current figures.
"""

import argparse
import importlib

import harness

SUITES = (
    "features",
    "converter",
    "formats",
    "loader",
    "bucket",
    "trainer",
    "backbones",
    "dropout",
    "prediction",
    "pictures",
    "ceiling",
    "batches",
    "gpu",
    "balancing",
    "epochs",
    "repeats",
    "goemotions",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    harness.WORK.mkdir(parents=True, exist_ok=True)
    for suite in parser.parse_args().suites or SUITES:
        print(f"\n## {suite}")
        importlib.import_module(f"{suite}_suite").run()
