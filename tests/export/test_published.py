"""The published stainers, on random weights in their real layout, against their library's own output."""

import functools
import logging
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from lazyslide_models.style_transfer import gigatime, rosie
from random_stainers import save_random
from support import rows_in, write_tiff

import multivstain
from multivstain.errors import MvsError
from multivstain.export.exporting import export
from multivstain.markers import plain_marker
from multivstain.runtime.backends import choice
from multivstain.runtime.backends.torch.lanes import TorchBackend

LIBRARY = {"gigatime": gigatime.GigaTIME, "gigatime-flash": gigatime.GigaTIMEFlash}


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")

    @functools.cache
    def imported(name):
        weights = folder / f"{name}.pth"
        network = save_random(name, weights)
        path = export(weights, folder / f"{name}.onnx", published=name).model
        return SimpleNamespace(weights=weights, network=network, model=multivstain.load_model(path))

    return imported


@pytest.fixture(autouse=True)
def torch_on_the_cpu(monkeypatch):
    monkeypatch.setitem(choice.BACKENDS, "host", lambda wanted, _: TorchBackend(wanted, on_gpu=False))


@pytest.mark.parametrize("name", LIBRARY)
def test_gigatime_gives_the_librarys_probabilities_without_the_background(imported, section, name):
    found = imported(name)
    library = LIBRARY[name](model_path=str(found.weights))
    rgb = section.rgb[100:356, 100:356].copy()
    kept = [channel for channel, marker in enumerate(library.channel_names) if marker not in ("TRITC", "Cy5")]
    theirs = library.predict(library.get_transform()(rgb)[None])[0, kept].numpy()
    expected = theirs.reshape(21, 64, 4, 64, 4).mean(axis=(2, 4))
    assert expected.std(axis=(1, 2)).mean() > 0.03
    assert list(map(plain_marker, found.model.markers)) == [plain_marker(library.channel_names[i]) for i in kept]
    assert found.model.file.takes_batches
    for backend in ("cpu", "host"):
        assert np.abs(found.model.predict(rgb, 0.25, blend=0, backend=backend) - expected).max() < 1 / 255


@torch.no_grad()
def test_rosie_gives_each_pixel_the_values_of_the_window_around_it(imported, section):
    found = imported("rosie")
    rgb = section.rgb[200:216, 180:196]
    mirrored = np.pad(rgb, [(60, 60), (60, 60), (0, 0)], "reflect")
    transform = rosie.ROSIE.get_transform(None)
    windows = [transform(mirrored[y : y + 128, x : x + 128].copy()) for y in (0, 8) for x in (0, 8)]
    expected = found.network(torch.stack(windows)).T.reshape(50, 2, 2).clip(0, 1).numpy()
    assert np.ptp(expected, axis=(1, 2)).max() > 3 / 255
    assert found.model.markers == list(rosie.ROSIE_MARKERS)
    for backend in ("cpu", "host"):
        assert np.abs(found.model.predict(rgb, 0.3775, backend=backend) - expected).max() < 1 / 255


def test_the_unit_the_licence_and_the_want_of_validation_reach_the_stain_and_its_analysis(imported, section, tmp_path):
    slide = write_tiff(tmp_path / "a.tif", section.rgb[100:420, 100:420])
    stain = multivstain.stain(slide, imported("gigatime-flash").model, tmp_path)
    with multivstain.open(stain) as opened:
        assert (opened.scale, opened.provenance["licence"]) == ((1, 1), "Apache-2.0")
        assert opened.formulas["CD3"].startswith("probability")
    result = multivstain.analyze(stain, slide, tmp_path)
    assert {"CD8 T", "B", "macrophage", "epithelial"} <= set(result.gates.types)
    assert result.phenotype == "no call"
    for table in ("cells.csv", "regions.csv"):
        assert rows_in(tmp_path / table)[0]["marker_unit"] == "probability"
    report = (tmp_path / "report.html").read_text()
    assert all(words in report for words in ("not validated here", "probability", "Apache-2.0", "arXiv:2607.18218"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("final.bias"), "1 missing, such as final.bias"),
        (lambda weights: weights.update(extra=torch.ones(1)), "1 unexpected, such as extra"),
        (lambda weights: weights.update({"final.bias": torch.ones(3)}), "1 of another shape"),
    ],
)
def test_weights_that_are_not_all_its_own_are_refused(tmp_path, change, message):
    weights = gigatime.GigaTIMEModel(23).state_dict()
    change(weights)
    torch.save(weights, tmp_path / "model.pth")
    with pytest.raises(MvsError, match=message):
        export(tmp_path / "model.pth", tmp_path / "m.onnx", published="gigatime")
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize("error", [GatedRepoError.__new__(GatedRepoError), TimeoutError()], ids=["gated", "offline"])
def test_a_download_that_fails_says_how_to_get_access(tmp_path, monkeypatch, error):
    def refuse(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", refuse)
    with pytest.raises(MvsError, match=r"access at https://huggingface\.co/prov-gigatime/GigaTIME.*hf auth login"):
        export(None, tmp_path / "m.onnx", published="gigatime")


class Darkness(torch.nn.Module):
    """Its first channel is bright where little red comes through, as on a nucleus."""

    def __init__(self):
        super().__init__()
        self.noise = torch.nn.Dropout()

    def forward(self, x):
        return self.noise(torch.cat([-8 * x[:, :1], x[:, 1:2], x[:, 2:]], 1))


CARD = """markers = ["Hoechst", "Cy5", "CD3e"]
background = ["cy5"]
input_mpp = 0.5
activation = "Sigmoid"
license = "For trying out"
"""


def program(folder, card, network):
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    torch.export.save(
        torch.export.export(network, (torch.zeros(2, 3, 64, 64),), dynamic_shapes=shapes), folder / "p.pt2"
    )
    (folder / "card.toml").write_text(CARD + card)
    return multivstain.load_model(export(folder / "p.pt2", folder / "m.onnx", card=folder / "card.toml").model)


@pytest.mark.parametrize(("ends", "is_warned"), [("[-1, 1]", False), ("[1, -1]", True)])
def test_a_program_takes_a_card_and_a_wrong_one_moves_its_nuclei(section, tmp_path, caplog, ends, is_warned):
    with caplog.at_level(logging.WARNING):
        model = program(tmp_path, f"input_range = {ends}", Darkness().eval())
    assert ("Hoechst does not lie on the nuclei" in caplog.text) == is_warned
    rgb = section.rgb[:300, :500]
    logits = (rgb / 127.5 - 1)[..., [0, 2]].transpose(2, 0, 1) * [[[-8]], [[1]]] * (-1 if is_warned else 1)
    expected = (1 / (1 + np.exp(-logits))).reshape(2, 150, 2, 250, 2).mean(axis=(2, 4))
    assert (model.markers, model.card.licence) == (["Hoechst", "CD3e"], "For trying out")
    assert np.abs(model.predict(rgb, 0.5) - expected).max() < 1e-5


def test_a_program_that_was_saved_while_training_is_refused(tmp_path):
    with pytest.raises(MvsError, match=r"eval\(\)"):
        program(tmp_path, "input_range = [-1, 1]", Darkness())
