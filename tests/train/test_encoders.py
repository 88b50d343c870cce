"""ACP's encoders and their pretrained weights."""

import json
import socket

import pytest
import safetensors.torch
import timm
import torch
from support import run_command

from multivstain.errors import MvsError
from multivstain.pretrained import weights_file
from multivstain.train.losses.encoders import Vgg, load_encoder

GREY = torch.rand(2, 1, 64, 64, generator=torch.Generator().manual_seed(0))
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
NORMALISED = (GREY - IMAGENET_MEAN) / IMAGENET_STD


@torch.no_grad()
def test_vgg19_is_torchvisions_at_relu1_1_to_relu5_1(tmp_path):
    from torchvision.models import vgg

    theirs = torch.nn.ModuleDict({"features": vgg.make_layers(vgg.cfgs["E"])})
    torch.save(theirs.state_dict(), tmp_path / "vgg19.pth")
    maps = load_encoder("vgg19", str(tmp_path / "vgg19.pth"))(GREY)
    torch.testing.assert_close(maps, [theirs.features[: relu + 1](NORMALISED) for relu in (1, 6, 11, 20, 29)])


@torch.no_grad()
def test_any_other_name_gives_timms_pretrained_features():
    expected = timm.create_model("resnet18", pretrained=True, features_only=True).eval()(NORMALISED)
    torch.testing.assert_close(load_encoder("resnet18")(GREY), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("vgg19", "vgg16.safetensors", "does not hold the weights of vgg19"),
        ("resnet18", "vgg16.safetensors", "does not hold the weights of resnet18"),
        ("vgg16", "absent.pth", "missing or damaged"),
        ("no_such_net", "", "no pretrained model"),
        ("weights/vgg.pth", "", "--encoder-weights"),
    ],
)
def test_there_is_no_falling_back_to_random_weights(tmp_path, name, file, message):
    safetensors.torch.save_file(Vgg("vgg16").state_dict(), tmp_path / "vgg16.safetensors")
    with pytest.raises(MvsError, match=message):
        load_encoder(name, file and str(tmp_path / file))


def test_fetched_weights_serve_offline():
    fetched = run_command("mvs-doctor", "--fetch", "--encoder", "resnet18.a1_in1k", "--json")
    assert json.loads(fetched.stdout) == {"resnet18.a1_in1k": str(weights_file("resnet18.a1_in1k"))}
    offline = run_command("mvs-doctor", "--fetch", "--encoder", "resnet18.a1_in1k", "--json", HF_HUB_OFFLINE="1")
    assert offline.stdout == fetched.stdout


def test_a_hub_that_never_answers_ends_in_the_fetch_command(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        result = run_command("mvs-doctor", "--fetch", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1", **hub)
    assert result.returncode == 1
    assert result.stderr.endswith("run: mvs-doctor --fetch\n")
    assert "Timeout" in result.stderr
