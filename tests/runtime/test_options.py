"""The staining options are the same in Python and on the command line, and stains record them as they always have."""

import dataclasses

import pytest

import multivstain
from multivstain.cli import run
from multivstain.runtime.options import OptionKeywords, Options


def test_the_keywords_and_the_command_follow_the_declared_options():
    declared = {field.name: field.type for field in dataclasses.fields(Options)}
    assert OptionKeywords.__annotations__ == declared
    others = {"slides", "model", "out", "scheduler", "overwrite", "as_json", "version"}
    assert {parameter.name for parameter in run.main.params} - others == set(declared)


@pytest.mark.parametrize("name", ["stain", "stain_cohort"])
def test_a_misspelt_keyword_is_refused_before_any_work(name, tmp_path):
    with pytest.raises(TypeError, match="'tiles'"):
        getattr(multivstain, name)("absent.svs", "demo", tmp_path, tiles=512)
    assert not list(tmp_path.iterdir())


def test_the_digest_and_the_record_stay_as_stored_stains_have_them(model):
    options = Options(mpp=1, markers="CD8a", dtype="uint16", backend="cpu", tile=1024)
    assert options.digest(model, None) == "8f0df63e679ebec4"
    assert options.for_provenance(options.setup(model)) == {
        "mpp": 1.0,
        "dtype": "uint16",
        "tissue": "auto",
        "roi": False,
        "decode": "auto",
        "tile": 1024,
        "blend": 0,
        "skip_stain_check": False,
    }
