"""Each measure of `mvs-eval` against an independent one."""

import json

import cv2
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, ndimage, spatial, stats
from torchmetrics.functional.image import multiscale_structural_similarity_index_measure

from multivstain.analysis.cells.means import coexpression, disc_means, mask_means
from multivstain.analysis.cells.nuclei import outlines_in_channel, outlines_in_he
from multivstain.analysis.cells.readers import Origin, read_centres
from multivstain.analysis.evaluation.fid import Inception, fid, kid
from multivstain.analysis.evaluation.ms_ssim import ms_ssim, scales_for
from multivstain.analysis.predictors import rescaled
from multivstain.card import Arcsinh, Marker
from multivstain.errors import MvsError
from multivstain.geometry import Rect
from multivstain.slides.multiplex import read_multiplex
from multivstain.slides.raster import ArrayRaster
from multivstain.slides.slide import read_rgb

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(("side", "scales"), [(175, 4), (128, 4), (176, 5), (301, 5)])
def test_ms_ssim_equals_torchmetrics(side, scales):
    blobs = ndimage.gaussian_filter(RANDOM.normal(0, 0.5, (side, side + 9)), 4)
    true = (0.4 + 4 * blobs).clip(0, 1).astype(np.float32)
    predicted = (0.7 * np.roll(true, 2, 0) + RANDOM.normal(0, 0.05, true.shape)).clip(0, 1).astype(np.float32)
    images = (torch.from_numpy(image)[None, None] for image in (predicted, true))
    betas = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)[:scales]
    expected = multiscale_structural_similarity_index_measure(*images, data_range=1.0, betas=betas)
    assert scales_for(side) == scales
    assert ms_ssim(predicted, true, scales) == pytest.approx(expected.item(), abs=0.006)


def test_fid_and_kid_equal_their_formulas():
    x = RANDOM.normal(size=(60, 5))
    y = RANDOM.normal(0.3, 1.4, (60, 5))
    a = np.cov(x.T)
    b = np.cov(y.T)
    between_means = np.sum((x.mean(0) - y.mean(0)) ** 2)
    between_covariances = np.trace(a + b - 2 * linalg.sqrtm(a @ b))
    assert fid(x, y) == pytest.approx(between_means + between_covariances)
    xx, yy, xy = ((p @ q.T / 5 + 1) ** 3 for p, q in [(x, x), (y, y), (x, y)])
    assert kid(x, y) == pytest.approx((xx + yy)[~np.eye(60, dtype=bool)].mean() - 2 * xy.mean())


@torch.no_grad()
def test_inception_features_are_timms_for_each_tile():
    import timm

    planes = np.stack([RANDOM.random((300, 520), np.float32), np.zeros((300, 520), np.float32)])
    features = Inception().features(planes)
    tile = torch.from_numpy(cv2.resize(planes[0, :256, 256:512], (299, 299))).expand(1, 3, -1, -1)
    expected = timm.create_model("inception_v3.tv_in1k", pretrained=True, num_classes=0).eval()(2 * tile - 1)
    assert features.shape == (2, 2, 2048)
    np.testing.assert_allclose(features[0, 1], expected[0], atol=2e-3)


def test_means_over_masks_equal_steinbocks(data):
    folder = data / "imc/steinbock"
    tables = list(folder.glob("intensities_deepcell/*.csv"))
    assert len(tables) == 15
    for table in tables:
        image, mask = (tifffile.imread(folder / name / f"{table.stem}.tiff") for name in ("img", "masks_deepcell"))
        expected = np.loadtxt(table, delimiter=",", skiprows=1)[:, 1:]
        np.testing.assert_allclose(mask_means(image, mask), expected, 1e-5)


@given(st.integers(0, 29), st.integers(0, 19))
def test_a_pseudo_cell_is_the_part_of_a_10_um_disc_inside_the_image(x, y):
    planes = np.random.default_rng(0).random((2, 20, 30), np.float32)
    rows, columns = np.indices((20, 30))
    disc = np.hypot(rows - y, columns - x) <= 5
    np.testing.assert_allclose(disc_means(planes, np.array([[x + 0.5, y + 0.5]]), 1)[0], planes[:, disc].mean(1), 1e-5)


def test_coexpression_is_spearmans_and_undefined_for_a_constant_marker_or_few_cells():
    means = np.column_stack([RANDOM.integers(5, size=(40, 3)), np.ones(40)])
    r = stats.spearmanr(means[:, :3]).statistic
    np.testing.assert_allclose(coexpression(means), [r[0, 1], r[0, 2], np.nan, r[1, 2], np.nan, np.nan])
    assert np.isnan(coexpression(means[:5])).all()


def test_nuclei_in_real_he_lie_on_those_in_its_dapi_and_glass_has_none(data):
    stem = "f12146_53552_01"
    virtual = outlines_in_he(ArrayRaster(read_rgb(data / f"colon/he/{stem}.jpg"), (0.25, 0.25))).centres
    dapi = read_multiplex(data / f"colon/restored/{stem}.ome.tif").channels[0]
    real = outlines_in_channel(dapi.astype(np.float32), 1).centres
    assert len(real) > 30
    assert len(real) == pytest.approx(len(virtual), rel=0.2)
    assert not len(outlines_in_channel(np.zeros((90, 70), np.float32), 1))
    for these, those in [(real, virtual), (virtual, real)]:
        distances_um, _ = spatial.KDTree(these).query(those)
        assert (distances_um < 3).mean() > 0.6
    glass = RANDOM.normal(243, 3, (400, 400, 3)).clip(0, 255).astype(np.uint8)
    assert not len(outlines_in_he(ArrayRaster(glass, (0.25, 0.25))).centres)


def test_every_kind_of_cell_file_gives_the_same_centres(tmp_path):
    he = ArrayRaster(np.zeros((80, 120, 3), np.uint8), (0.25, 0.25))
    labels = np.zeros((40, 60), np.uint16)
    labels[4:8, 10:20] = 3
    labels[30:36, 2:6] = 900
    rings = [[[20, 8], [30, 8], [40, 8], [40, 16], [20, 16], [20, 8]], [[4, 60], [12, 60], [12, 72], [4, 72], [4, 60]]]
    features = [
        {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": {"objectType": kind}}
        for ring, kind in [(rings[0], "detection"), (rings[0], "annotation"), (rings[1], "cell")]
    ]
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    (tmp_path / "b.json").write_text(
        json.dumps({"mag": 40, "nuc": {"1": {"centroid": [30, 12]}, "2": {"centroid": [8, 66]}}})
    )
    (tmp_path / "c.tsv").write_text("Centroid X µm\tCentroid Y µm\n7,5\t3\n2\t16,5\n", "utf-8")
    cv2.imwrite(str(tmp_path / "d.png"), labels)
    tifffile.imwrite(tmp_path / "e.tif", labels > 0)
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(read_centres(path, he.extent, he.mpp), [(7.5, 3), (2, 16.5)])
    with pytest.raises(MvsError, match="outside the H&E"):
        read_centres(tmp_path / "b.json", Rect.sized(120, 40), (0.25, 0.25), origin=Origin(objective=160))


def test_values_pass_between_scales_by_way_of_counts():
    linear = Marker("A", "#000000", 50, "counts")
    compressed = Marker("A", "#000000", np.sinh(4), "counts", Arcsinh(1, 0, 0, 1, 0, 4))
    assert rescaled(np.array(0.2), linear, compressed) == pytest.approx(np.arcsinh(10) / 4)
    assert rescaled(np.array(0.5), compressed, linear) == pytest.approx(np.sinh(2) / 50)
