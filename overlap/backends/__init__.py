"""The ways to run a collective product. All give the same result."""
