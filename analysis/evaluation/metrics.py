"""What one region adds to the scores, and the scores of a total. Pooling, grouping and resampling are all sums."""

from dataclasses import dataclass

import numpy as np

from multivstain.analysis.cells.means import LEAST_CELLS, Means, coexpression, disc_means
from multivstain.analysis.evaluation.ground_truth import Truth
from multivstain.analysis.evaluation.ms_ssim import ms_ssim, scales_for
from multivstain.analysis.evaluation.pooling import scaled
from multivstain.analysis.evaluation.thresholds import Thresholds
from multivstain.analysis.pixels import Floats, PixelSums
from multivstain.slides.pair_images import PROTEIN_MPP, Planes
from multivstain.workers import Spread

# A correlation over fewer regions is noise.
LEAST_REGIONS = 5

_AUC_BINS = 2048

# By metric: one value for each marker, or a single one for all. NaN is undefined.
Scores = dict[str, Floats]


@dataclass(frozen=True)
class MeanSums:
    """A sum over regions of values that may be undefined, and the number of those that were defined."""

    total: Floats
    count: Floats

    @classmethod
    def of(cls, values: Floats) -> MeanSums:
        return cls(total=np.nan_to_num(values), count=(~np.isnan(values)).astype(np.float64))

    @property
    def mean(self) -> Floats:
        return self.total / np.where(self.count > 0, self.count, np.nan)


@dataclass(frozen=True)
class CellHistograms:
    """How many really negative and really positive cells have each predicted mean, as bins × markers."""

    negatives: Floats
    positives: Floats

    @classmethod
    def of(cls, predicted: Means, true: Means, thresholds: Floats) -> CellHistograms:
        """A marker whose threshold is NaN has no cells on either side."""
        bins = np.minimum(predicted * _AUC_BINS, _AUC_BINS - 1).astype(int)
        negatives = np.zeros((_AUC_BINS, len(thresholds)))
        positives = np.zeros((_AUC_BINS, len(thresholds)))
        for marker in np.flatnonzero(~np.isnan(thresholds)):
            is_positive = true[:, marker] > thresholds[marker]
            negatives[:, marker] = np.bincount(bins[~is_positive, marker], minlength=_AUC_BINS)
            positives[:, marker] = np.bincount(bins[is_positive, marker], minlength=_AUC_BINS)
        return cls(negatives, positives)

    @property
    def auc(self) -> Floats:
        """The chance that a positive cell is predicted brighter than a negative one. A tie counts half."""
        positive_count = self.positives.sum(axis=0)
        negative_count = self.negatives.sum(axis=0)
        dimmer_negatives = self.negatives.cumsum(axis=0) - self.negatives / 2
        in_order = (self.positives * dimmer_negatives).sum(axis=0)
        enough = np.minimum(positive_count, negative_count) >= LEAST_CELLS
        return np.where(enough, in_order / positive_count / negative_count, np.nan)


@dataclass(frozen=True)
class CoexpressionSums:
    """Of Spearman's correlation between each two markers, over the cells of a region.

    `predicted` and `true` have a value for each pair of markers. The rest are single numbers, and the squares are
    summed over the pairs that both images define.
    """

    predicted: MeanSums
    true: MeanSums
    squared_error: Floats
    squared_truth: Floats
    pairs_defined: Floats
    pairs_left_out: Floats

    @classmethod
    def of(cls, predicted_cells: Means, true_cells: Means) -> CoexpressionSums:
        predicted = coexpression(predicted_cells)
        true = coexpression(true_cells)
        defined = ~np.isnan(predicted) & ~np.isnan(true)
        return cls(
            predicted=MeanSums.of(predicted),
            true=MeanSums.of(true),
            squared_error=np.square(predicted[defined] - true[defined]).sum(),
            squared_truth=np.square(true[defined]).sum(),
            pairs_defined=np.array(defined.sum(), np.float64),
            pairs_left_out=np.array((~defined).sum(), np.float64),
        )


@dataclass(frozen=True)
class ScoreSums:
    """All that one stainer's scores follow from, for one region or for the total of many.

    In `densities` a whole region counts as one pixel, whose value is its positive cells per mm².
    """

    pixels: PixelSums
    ms_ssim: MeanSums
    cells: CellHistograms
    densities: PixelSums
    coexpression: CoexpressionSums


def sums_of(truth: Truth, predicted: Planes, thresholds: Thresholds, scales: int, spread: Spread) -> ScoreSums:
    """What one region adds. `scales` is the number of scales of MS-SSIM."""
    true = truth.images.protein
    # The paper's co-expression is over discs.
    virtual_discs = disc_means(predicted, truth.virtual.centres, PROTEIN_MPP)
    real_discs = disc_means(true, truth.real.centres, PROTEIN_MPP)
    virtual_cells = np.where(thresholds.virtual_on_discs, virtual_discs, truth.over_virtual_cells(predicted))
    real_cells = np.where(thresholds.real_on_discs & (truth.labels is None), real_discs, truth.means)
    return ScoreSums(
        pixels=PixelSums.of(predicted, true),
        ms_ssim=MeanSums.of(_similarities(predicted, true, scales, spread)),
        cells=CellHistograms.of(truth.over_real_cells(predicted), real_cells, thresholds.real),
        densities=_densities(real_cells, virtual_cells, thresholds, truth.area_mm2),
        coexpression=CoexpressionSums.of(virtual_discs, real_discs),
    )


def scores_of(total: ScoreSums, scales: int) -> Scores:
    densities = total.densities
    marker_pairs = total.coexpression
    with np.errstate(all="ignore"):
        scores = {
            "pearson": total.pixels.pearson,
            "psnr": -10 * np.log10(total.pixels.mse),
            "rmse": np.sqrt(total.pixels.mse),
            _ms_ssim_name(scales): total.ms_ssim.mean,
            "cell_auc": total.cells.auc,
            "density_r": np.where(densities.count >= LEAST_REGIONS, densities.pearson, np.nan),
            "density_bias": densities.predicted / densities.true - 1,
            "coexpression_nmse": marker_pairs.squared_error / marker_pairs.squared_truth,
            "coexpression_pairs": marker_pairs.pairs_defined,
            "coexpression_pairs_left_out": marker_pairs.pairs_left_out,
        }
    return {name: np.where(np.isfinite(values), values, np.nan) for name, values in scores.items()}


def _similarities(predicted: Planes, true: Planes, scales: int, spread: Spread) -> Floats:
    """Each marker's MS-SSIM, or NaN if the region is too small for that many scales."""
    markers = range(len(true))
    if not 0 < scales <= scales_for(min(true.shape[1:])):
        return np.full(len(markers), np.nan)
    return np.array(spread(lambda marker: ms_ssim(predicted[marker], true[marker], scales), markers))


def _densities(real_cells: Means, virtual_cells: Means, thresholds: Thresholds, mm2: float) -> PixelSums:
    """The region does not count for a marker that has no threshold."""
    virtual_per_mm2 = (virtual_cells > thresholds.virtual).sum(axis=0) / mm2
    real_per_mm2 = (real_cells > thresholds.real).sum(axis=0) / mm2
    has_threshold = ~np.isnan(thresholds.virtual)
    return scaled(PixelSums.of(virtual_per_mm2, real_per_mm2), has_threshold)


def _ms_ssim_name(scales: int) -> str:
    return "ms_ssim_4_scales" if scales == 4 else "ms_ssim"
