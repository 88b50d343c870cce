"""Finding cells, reading those of other programs, and measuring them."""

from multivstain.analysis.cells.means import mask_means

__all__ = ["mask_means"]
