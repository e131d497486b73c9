"""Goes when its last two importers have moved."""

from parallelx.verdict.evidence import Evidence

__all__ = ["Evidence"]
