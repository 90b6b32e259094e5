"""The cases of `overlap check` that provoke the ways in which overlap libraries fail."""

from overlap.check.drills import neighbours, numerics, peers, races, resources  # noqa: F401
from overlap.check.drills.catalogue import DrillCase, all_drills

__all__ = ["DrillCase", "all_drills"]
