"""Training batches."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from multivstain.train.data import augment
from multivstain.train.data.augment import Batches, restained
from multivstain.train.data.cache import Example
from multivstain.train.settings import Settings


def batches_of(protein, stem, crop, seed=0):
    """Its H&E is the protein image in grey, and is not restained."""
    he = cv2.resize(protein, None, fx=4, fy=4, interpolation=cv2.INTER_CUBIC)
    np.save(stem.with_suffix(".he.npy"), np.dstack([(255 * he).round().astype(np.uint8)] * 3))
    np.save(stem.with_suffix(".protein.npy"), protein[..., None].astype(np.float16))
    settings = Settings(augmentation="one-lab", restain=0, compress=0, seed=seed)
    return Batches([Example(stem)], settings, side=crop // 4, device=torch.device("cpu"))


def batch_of(batches, size):
    return batches.finish([batches.cut(1, place) for place in range(size)])


@pytest.fixture(scope="module")
def without_glass():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(augment, "_GLASS_SHARE", 0)
        yield


def test_bare_glass_without_protein_reaches_the_batches(tmp_path):
    batch = batch_of(batches_of(np.full((100, 100), 0.5, np.float32), tmp_path / "e", 256), 100)
    light = batch.he[:, :1, 2::4, 2::4]
    assert 0.02 < (light > 0.88).float().mean() < 0.15
    assert batch.protein[light > 0.88].max() == 0
    assert batch.protein[(light < 0.55) & (batch.mask > 0)].min() > 0.49


@given(seed=st.integers(0, 10**6), crop=st.sampled_from([256, 512]))
def test_both_images_move_alike(folder, without_glass, seed, crop):
    coarse = np.random.default_rng(seed).uniform(0.2, 0.8, (25, 30)).astype(np.float32)
    protein = cv2.resize(coarse, (120, 100), interpolation=cv2.INTER_CUBIC)
    batch = batch_of(batches_of(protein, folder / "e", crop, seed), 1)
    error = (torch.nn.functional.avg_pool2d(batch.he[:, :1], 4) - batch.protein).abs()
    assert error[batch.mask > 0].mean() < 0.012


def test_a_small_image_is_padded_and_masked(tmp_path, without_glass):
    batch = batch_of(batches_of(np.full((40, 30), 0.5, np.float32), tmp_path / "e", 256), 20)
    assert batch.mask.sum((1, 2, 3)).median() == pytest.approx(40 * 30, rel=0.1)
    torch.testing.assert_close(batch.protein, 0.5 * batch.mask, atol=1e-3, rtol=0)
    torch.testing.assert_close(batch.he, torch.full_like(batch.he, 0.5), atol=0.01, rtol=0)


def test_all_eight_flips_and_turns_occur(tmp_path, without_glass, monkeypatch):
    monkeypatch.setattr(augment, "_WARPED_SHARE", 0)
    slope = np.add.outer(np.linspace(0, 0.3, 80), np.linspace(0, 0.6, 80)).astype(np.float32)
    corners = batch_of(batches_of(slope, tmp_path / "e", 256), 100).protein[:, 0, 20:44:23, 20:44:23]
    assert len(corners.flatten(1).argsort().unique(dim=0)) == 8


def test_restaining_is_linear_in_absorbance_and_differs_between_images():
    greys = torch.tensor([0.4, 0.2, 0.1]).view(1, 3, 1).expand(1, 3, 3)
    random = np.random.default_rng(0)
    absorbance = torch.cat([-restained(greys, 1, random).log() for _ in range(4)])
    torch.testing.assert_close(absorbance[:, 1] - absorbance[:, 0], absorbance[:, 2] - absorbance[:, 1])
    assert absorbance[:, 0].std(dim=0).min() > 0.03


@pytest.mark.parametrize("seed", range(4))
def test_compression_loses_detail_and_keeps_colour_and_place(section, seed):
    he = section.rgb[:256, :384]
    lossy = augment.compressed(he, np.random.default_rng(seed), zoom=0.5)
    assert np.abs(lossy.mean(axis=(0, 1)) - he.mean(axis=(0, 1))).max() < 3
    assert 1 < np.abs(lossy - he.astype(int)).mean() < np.abs(lossy - np.roll(he, 4, axis=1).astype(int)).mean()
