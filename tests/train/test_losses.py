"""Each loss against its equation, on small numbers."""

import math

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import tiny_encoder

from multivstain.train.data.augment import Batch
from multivstain.train.distributed import Team
from multivstain.train.losses import acp
from multivstain.train.losses.pix2pix import least_squares, pyramid_l1, r1_penalty
from multivstain.train.networks.discriminator import Discriminator, MinibatchDeviation
from multivstain.train.networks.unet import Translator
from multivstain.train.settings import Settings
from multivstain.train.step import Learner, acp_ramp

FLOAT32 = torch.autocast("cpu", enabled=False)


def test_least_squares_averages_within_a_scale_and_then_over_scales():
    maps = [torch.tensor([0.0, 2.0, 1.0, 1.0]), torch.tensor([3.0])]
    assert least_squares(maps, 1) == pytest.approx((2 / 4 + 4) / 2)
    assert least_squares(maps, 0) == pytest.approx((6 / 4 + 9) / 2)


def test_r1_of_a_linear_discriminator_is_the_square_of_its_slopes():
    real = [torch.rand(5, 1, side, side, requires_grad=True) for side in (1, 2)]
    # The score is (3 y₁ + mean(8 y₂)) / 2: slopes of 3/2 for one pixel, and of 1 for each of four.
    assert r1_penalty([3 * real[0], 8 * real[1]], real).item() == pytest.approx((1.5**2 + 4) / 2)


@given(seed=st.integers(0, 1000), height=st.sampled_from([16, 40]), width=st.sampled_from([24, 64]))
def test_pyramid_l1_equals_two_pyramids_built_with_opencv(seed, height, width):
    images = np.random.default_rng(seed).random((2, height, width, 3), np.float32)
    pair = list(images)
    expected = []
    for weight in (1 / 16, 1 / 8, 1 / 4, 1):
        expected.append(weight * np.abs(pair[0] - pair[1]).mean())
        for _ in range(5):
            pair = [cv2.GaussianBlur(image, (3, 3), 1) for image in pair]
        pair = [image[::2, ::2] for image in pair]
    difference = torch.from_numpy(images[0] - images[1]).permute(2, 0, 1)[None]
    assert pyramid_l1(difference).item() == pytest.approx(np.mean(expected), rel=1e-4)


@pytest.mark.parametrize("ramp", [0, 0.4, 1])
@pytest.mark.parametrize("count", [3, 4])
def test_adaptive_nce_equals_equations_7_to_9(ramp, count):
    anchor_angles = [0.1, 1.0, 4.5, 2.0]
    positive_angles = [0.0, 1.3, 2.0, 0.2]
    losses = []
    weights = []
    for p in range(count):
        cosines = [math.cos(anchor_angles[p] - angle) for angle in positive_angles[:count]]
        losses.append(-math.log(math.exp(cosines[p] / 0.07) / sum(math.exp(c / 0.07) for c in cosines)))
        weights.append((1 - ramp) + ramp * max(0, cosines[p]))
    anchors = torch.tensor([[[math.cos(angle), math.sin(angle)] for angle in anchor_angles]])
    positives = torch.tensor([[[math.cos(angle), math.sin(angle)] for angle in positive_angles]])
    loss = acp.adaptive_nce(anchors, positives, torch.arange(4)[None] < count, ramp)
    assert loss.item() == pytest.approx(np.average(losses, weights=weights), rel=1e-4)


def test_the_adaptive_weights_come_in_over_the_last_share_of_the_run():
    settings = Settings(steps=1000, acp_ramp=0.2)
    assert [acp_ramp(step, settings) for step in (1, 800, 900, 1000)] == pytest.approx([0, 0, 0.5, 1])


def test_acp_in_parts_gives_the_gradient_of_the_whole(monkeypatch):
    torch.manual_seed(0)
    # At 8 px every position is used, so the draw does not matter.
    loss = acp.Acp(tiny_encoder(), FLOAT32)
    fake, true = torch.rand(2, 2, 3, 8, 8)
    mask = torch.ones(2, 1, 8, 8)
    monkeypatch.setattr(acp, "_PIXELS_AT_ONCE", 4 * 64)
    value, gradient = loss.gradient(fake, true, mask, ramp=0.5, images=0, random=torch.Generator())

    fake.requires_grad_()
    layers = []
    fake_maps = loss.encoder(fake.view(6, 1, 8, 8))
    true_maps = loss.encoder(true.view(6, 1, 8, 8))
    for head, *maps in zip(loss.heads, fake_maps, true_maps, strict=True):
        anchors, positives = (torch.nn.functional.normalize(head(x.flatten(2).mT), dim=2) for x in maps)
        layers.append(acp.adaptive_nce(anchors, positives, torch.ones(anchors.shape[:2], dtype=bool), 0.5))
    expected = torch.stack(layers).mean()
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, fake)[0], atol=1e-5, rtol=1e-3)


def test_every_discriminator_convolution_has_unit_spectral_norm_and_every_scale_counts():
    torch.manual_seed(0)
    discriminator = Discriminator(2)
    for module in discriminator.modules():
        if isinstance(module, torch.nn.Conv2d):
            assert torch.linalg.matrix_norm(module.weight.flatten(1), 2).item() == pytest.approx(1, abs=0.05)
    he = torch.rand(2, 3, 256, 256, requires_grad=True)
    proteins = [torch.rand(2, 2, side, side, requires_grad=True) for side in (4, 16, 64)]
    maps = discriminator(discriminator.stem(he), proteins)
    assert [tuple(scale.shape[1:]) for scale in maps] == [(1, 16, 16), (1, 4, 4), (1, 2, 2)]
    assert all(gradient.abs().sum() > 0 for gradient in torch.autograd.grad(maps[-1].sum(), [he, *proteins]))


def test_minibatch_deviation_is_numpys():
    x = torch.rand(4, 3, 2, 2)
    np.testing.assert_allclose(MinibatchDeviation()(x)[:, 3], np.full((4, 2, 2), x.numpy().std(axis=0).mean()), 1e-4)


def test_the_presets_have_the_weights_of_table_2():
    names = "adversarial", "l1", "pyramid", "acp", "r1", "mse"
    weights = {
        method: [getattr(Settings(method=method), f"{name}_weight") for name in names]
        for method in ("pix2pix", "pyramid-p2p", "multi-v-stain")
    }
    assert weights == {
        "pix2pix": [1, 1, 0, 0, 1, 0],
        "pyramid-p2p": [1, 0, 1, 0, 1, 0],
        "multi-v-stain": [1, 0, 5, 1, 1, 0],
    }


def learner_and_batch(**settings):
    torch.manual_seed(0)
    settings = Settings(steps=30, batch=2, precision="fp32", warm_up=0, **{"method": "multi-v-stain"} | settings)
    network = Translator(2, width=4, head="relu")
    learner = Learner(network, ["A", "B"], settings, Team(torch.device("cpu")), tiny_encoder())
    protein = torch.nn.functional.interpolate(torch.rand(2, 2, 16, 16), scale_factor=4, mode="bilinear")
    he = torch.nn.functional.interpolate(torch.cat([protein, protein[:, :1]], 1), scale_factor=4)
    return learner, Batch(he, protein, torch.ones(2, 1, 64, 64))


def test_acp_alone_moves_the_translator_and_its_heads_and_not_the_encoder():
    learner, batch = learner_and_batch(adversarial_weight=0, pyramid_weight=0)
    parts = learner.network.encoder[0], learner.network.output, learner._acp.heads, learner._acp.encoder
    before = [torch.cat([p.detach().flatten() for p in part.parameters()]) for part in parts]
    losses = [learner.step(batch, step) for step in range(1, 21)]
    after = [torch.cat([p.detach().flatten() for p in part.parameters()]) for part in parts]
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [False, False, False, True]
    assert list(losses[0]) == ["acp"]
    assert losses[-1]["acp"] < 0.9 * losses[0]["acp"]


def test_what_lies_under_the_mask_changes_no_loss():
    def losses_with(shift):
        learner, batch = learner_and_batch(l1_weight=1, mse_weight=1)
        mask = (torch.arange(64) < 32).float().expand(2, 1, 64, 64)
        learner.network.output.register_forward_hook(lambda _, __, y: y + shift * (1 - mask))
        return learner.step(Batch(batch.he, batch.protein * mask, mask), 1)

    assert len(losses_with(0)) == 7
    torch.testing.assert_close(losses_with(0), losses_with(5))
