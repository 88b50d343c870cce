"""What one region adds to the scores. Tallies add up, so pooling, grouping and resampling are all sums."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from skimage.filters import threshold_otsu

from multivstain.analysis.cells.means import LEAST_CELLS, Means, coexpression, disc_means
from multivstain.analysis.evaluation.ground_truth import Truth
from multivstain.analysis.evaluation.ms_ssim import ms_ssim, scales_for
from multivstain.analysis.pixels import Floats, PixelSums
from multivstain.slides.pair_images import PROTEIN_MPP, Planes
from multivstain.workers import Spread

# A correlation over fewer regions is noise.
LEAST_REGIONS = 5

_AUC_BINS = 2048

Tally = dict[str, Floats]
# By metric: one value for each marker, or a single one for all. NaN is undefined.
Scores = dict[str, Floats]


@dataclass(frozen=True)
class Thresholds:
    """For each marker, the cell mean above which a real and a virtual cell is positive. NaN is unknown."""

    real: Floats
    virtual: Floats


def real_thresholds(real: Means) -> Floats:
    """Otsu's, for each marker."""
    usable = [len(true) >= LEAST_CELLS and np.ptp(true) > 0 for true in real.T]
    otsu = (threshold_otsu(true) if is_usable else np.nan for true, is_usable in zip(real.T, usable, strict=True))  # type: ignore[no-untyped-call]
    return np.fromiter(otsu, np.float64)


def fit_thresholds(of_real: Floats, real: Means, virtual: Means) -> Thresholds:
    """A virtual cell's threshold is that which leaves as many positive as there really are in the same regions."""
    fitted = np.full(len(of_real), np.nan)
    for marker, (true, predicted) in enumerate(zip(real.T, virtual.T, strict=True)):
        if len(predicted) and not np.isnan(of_real[marker]):
            fitted[marker] = np.quantile(predicted, max(0, 1 - (true > of_real[marker]).sum() / len(predicted)))
    return Thresholds(of_real, fitted)


def tally(truth: Truth, predicted: Planes, thresholds: Thresholds, scales: int, spread: Spread) -> Tally:
    true = truth.images.protein
    virtual = truth.over_virtual_cells(predicted)
    similarity = np.zeros((2, len(true)))
    if 0 < scales <= scales_for(min(true.shape[1:])):
        similarity[0] = 1
        similarity[1] = spread(lambda m: ms_ssim(predicted[m], true[m], scales), range(len(true)))
    known = ~np.isnan(thresholds.real)
    positive = truth.means > thresholds.real
    bins = np.minimum(truth.over_real_cells(predicted) * _AUC_BINS, _AUC_BINS - 1).astype(int) + _AUC_BINS * positive
    densities = [
        np.sum(cells, axis=0)[:, None, None] / truth.area_mm2 for cells in (virtual > thresholds.virtual, positive)
    ]
    pairs = np.array([coexpression(virtual), coexpression(disc_means(true, truth.real, PROTEIN_MPP))])
    defined = ~np.isnan(pairs)
    both = pairs[:, defined.all(axis=0)]
    return {
        "pixels": PixelSums.of(predicted, true).sums,
        "similarity": similarity,
        "cells": np.array([np.bincount(column, minlength=2 * _AUC_BINS) for column in bins.T], np.float64).T * known,
        "densities": PixelSums.of(*densities).sums * ~np.isnan(thresholds.virtual),
        "pairs": np.array(
            [np.square(both[0] - both[1]).sum(), np.square(both[1]).sum(), both.shape[1], pairs.shape[1]]
        ),
        # For Figure 2: the sums and the counts, of the virtual and of the true correlations.
        "spearman": np.array([np.nan_to_num(pairs), defined]),
    }


def summed(tallies: Sequence[Tally]) -> Tally:
    return {key: np.sum([each[key] for each in tallies], axis=0) for key in tallies[0]}


def scores_of(total: Tally, scales: int) -> Scores:
    pixels = PixelSums(total["pixels"])
    densities = total["densities"]
    negatives, positives = total["cells"].reshape(2, _AUC_BINS, -1)
    squared_error, squared_truth, defined, possible = total["pairs"]
    with np.errstate(all="ignore"):
        ranked = (positives * (negatives.cumsum(axis=0) - negatives / 2)).sum(axis=0)
        enough = np.minimum(positives.sum(axis=0), negatives.sum(axis=0)) >= LEAST_CELLS
        scores = {
            "pearson": pixels.pearson,
            "psnr": -10 * np.log10(pixels.mse),
            "rmse": np.sqrt(pixels.mse),
            ms_ssim_name(scales): total["similarity"][1] / total["similarity"][0],
            "cell_auc": np.where(enough, ranked / positives.sum(axis=0) / negatives.sum(axis=0), np.nan),
            "density_r": np.where(densities[0] >= LEAST_REGIONS, PixelSums(densities).pearson, np.nan),
            "density_bias": densities[1] / densities[2] - 1,
            "coexpression_nmse": np.array(squared_error / squared_truth),
            "coexpression_pairs": np.array(defined),
            "coexpression_pairs_left_out": np.array(possible - defined),
        }
    return {name: np.where(np.isfinite(values), values, np.nan) for name, values in scores.items()}


def ms_ssim_name(scales: int) -> str:
    return "ms_ssim_4_scales" if scales == 4 else "ms_ssim"
