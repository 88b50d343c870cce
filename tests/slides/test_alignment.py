"""Finding a region in its H&E. `benchmarks/alignment.py` runs the same cases on all of the data."""

import alignment
import cv2
import numpy as np
import pytest

from multivstain.slides.align.registration import Registration
from multivstain.slides.raster import ArrayRaster
from multivstain.slides.synthetic import generate_section


def test_altered_fields_are_found_in_the_whole_slide(data):
    for match, error_um, _ in alignment.in_the_crohn_slide(data, 2):
        assert match.problem is None
        assert error_um < 10


def test_colon_pairs_are_accepted_with_their_shifts_and_wrong_ones_are_not(data):
    pairs = alignment.colon_pairs(data / "colon/pairs-restored.csv", every=15)
    matches = [alignment.search(he, 0.25, nuclei) for he, nuclei in pairs]
    errors = [alignment.shift_error_um(*pairs[i], match, i) for i, match in enumerate(matches) if not match.problem]
    assert len(errors) >= 0.96 * len(pairs)
    assert max(errors) <= 2
    wrong = [(pairs[i][0], pairs[i - 1][1]) for i in range(len(pairs))]
    wrong += alignment.colon_pairs(data / "colon-mispaired/pairs.csv")
    assert all(alignment.search(he, 0.25, nuclei).problem for he, nuclei in wrong)


def test_consecutive_kidney_sections_are_accepted(data):
    match, errors_px = alignment.between_kidney_sections(data)
    assert match.problem is None
    assert np.median(errors_px) < 6


def test_a_region_that_lies_twice_is_ambiguous_until_a_position_is_given():
    section = generate_section(800, 800, seed=1)
    other = generate_section(3200, 800, seed=2)
    nuclei = cv2.resize(section.nuclei.astype(np.float32), (200, 200), interpolation=cv2.INTER_AREA)
    he = ArrayRaster(np.hstack([section.rgb, other.rgb, section.rgb]), (0.25, 0.25))
    registration = Registration(nuclei, 1.0, [he])
    assert registration.search().problem == "two near-equal matches"
    match = registration.search(near_um=(1040, 130))
    assert match.problem is None
    assert match.placement[:2] @ (100, 100, 1) == pytest.approx([1100, 100], abs=0.5)
