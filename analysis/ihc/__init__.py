"""Comparing a virtual immunostain with a real one: `mvs-eval-ihc`."""

from multivstain.analysis.ihc.compare import compare_ihc

__all__ = ["compare_ihc"]
