"""Appendix C, and the split by patient."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.filters import threshold_otsu

from multivstain.train.prepare.scaling import RegionCounts, Scaling
from multivstain.train.prepare.splits import fold_patients, split_patients


def stored(folder, arrays, samples):
    for index, array in enumerate(arrays):
        np.save(folder / f"{index}.npy", np.asarray(array, np.float32))
    return [RegionCounts(folder / f"{index}.npy", sample) for index, sample in enumerate(samples)]


def test_it_equals_appendix_c_step_by_step_with_statistics_from_training_alone(tmp_path):
    random = np.random.default_rng(0)
    cells = ndimage.gaussian_filter(random.normal(size=(4, 70, 90)), (0, 3, 3)) > 0.05
    counts = random.gamma(2, (0.3 + 10 * cells) * np.array([1, 2, 0.7, 30])[:, None, None])
    regions = stored(tmp_path, counts[:, None], "aabc")
    scaling = Scaling(["CD3"], regions[:3], regions)

    compressed = np.arcsinh(counts.clip(max=np.percentile(counts[:3], 99.9)))
    blurred = ndimage.gaussian_filter(compressed, (0, 3, 3), radius=(0, 1, 1), mode="mirror")
    thresholds = [threshold_otsu(blurred[part]) for part in (slice(2), slice(2), 2, 3)]
    signal = compressed * (blurred > np.array(thresholds)[:, None, None])
    standard = (signal - signal[:3].mean()) / signal[:3].std()
    expected = (standard - standard[:3].min()) / np.ptp(standard[:3])
    values = np.concatenate([scaling.applied_to(region) for region in regions])
    # Only pixels within one histogram bin of the threshold may differ.
    assert np.isclose(values, expected, atol=1e-5).mean(axis=(1, 2)).min() > 0.99
    (marker,) = scaling.markers
    assert marker.full_scale == pytest.approx(np.percentile(counts[:3], 99.9), rel=1e-5)
    assert (marker.arcsinh.mean, marker.arcsinh.std) == pytest.approx((signal[:3].mean(), signal[:3].std()), rel=0.01)
    back = eval(marker.formula(255).split(" = ")[1], {"sinh": np.sinh, "pixel": 255 * values})
    between = (values > 0) & (values < 0.999)
    np.testing.assert_allclose(back[between], counts[between], rtol=1e-4)


def test_empty_regions_and_dead_channels_give_zeros_and_an_erased_marker_is_named(tmp_path, caplog):
    counts = np.zeros((2, 3, 100, 100))
    counts[0, 0, :50] = 5
    counts[0, 2, 10:13, 10:13] = 80
    regions = stored(tmp_path, counts, "ab")
    scaling = Scaling(["Common", "Dead", "Rare"], regions, regions)
    assert [scaling.applied_to(region).max(axis=(1, 2)).tolist() for region in regions] == [[1, 0, 1], [0, 0, 0]]
    assert [marker.is_blank for marker in scaling.markers] == [False, True, False]
    assert [message.split()[0] for message in caplog.messages] == ["Rare", "Dead"]


STRATA = st.lists(st.sampled_from(["hot", "cold", "excluded"]), min_size=5, max_size=90).map(
    lambda names: {f"p{index}": name for index, name in enumerate(names)}
)


@given(STRATA, st.integers(0, 99))
def test_each_split_gets_its_share_of_each_stratum(strata, seed):
    split = split_patients(strata, seed)
    assert (split.keys(), set(split.values())) == (strata.keys(), {"train", "valid", "test"})
    counts = Counter((strata[p], split[p]) for p in strata)
    sizes = Counter(strata.values())
    for part, share in {"train": 0.7, "valid": 0.1, "test": 0.2}.items():
        assert all(abs(counts[name, part] - share * size) < 1.6 for name, size in sizes.items())


@given(STRATA, st.integers(2, 5))
def test_each_patient_is_tested_in_exactly_one_fold(strata, folds):
    splits = fold_patients(strata, folds, 0)
    assert sorted(p for split in splits for p in strata if split[p] == "test") == sorted(strata)
    assert all(set(split.values()) == {"train", "valid", "test"} for split in splits)
    for name in set(strata.values()):
        assert np.ptp([sum(split[p] == "test" for p in strata if strata[p] == name) for split in splits]) <= 1
