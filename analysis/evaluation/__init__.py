"""Scoring models: `mvs-eval`."""

from multivstain.analysis.evaluation.run import Evaluated, evaluate

__all__ = ["Evaluated", "evaluate"]
