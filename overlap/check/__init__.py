"""The test matrix behind `overlap check` and tests/distributed."""
