"""One rule for markers' names, and one way between values and counts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multivstain.card import Arcsinh, Marker
from multivstain.markers import position_of
from multivstain.runtime.setup import channels_of


@pytest.mark.parametrize(
    ("name", "position"), [("pan-CK", 0), ("PANCK", 0), ("cd8", 1), ("CD8a", 2), ("CD 8", None), ("CD4", None)]
)
def test_a_marker_is_found_however_it_is_spelt_unless_that_is_ambiguous(name, position):
    assert position_of(name, ["panCK", "CD8", "CD8a"]) == position


def test_the_option_markers_follows_that_rule():
    assert channels_of(["DAPI", "panCK"], "pan-CK, dapi") == (1, 0)


@given(value=st.floats(0, 1), least=st.floats(0, 1), span=st.floats(0.1, 6))
def test_counts_follow_the_stated_formula_and_lead_back(value, least, span):
    marker = Marker("A", "#000000", 1, "counts", Arcsinh(5, 0, 0, 1, least, least + span))
    counts = marker.to_counts(np.array(value))
    stated = eval(marker.formula(255).partition("=")[2], {"sinh": np.sinh, "pixel": 255 * value})
    assert counts == pytest.approx(stated, rel=1e-6, abs=1e-9)
    assert marker.from_counts(counts) == pytest.approx(value, abs=1e-9)
