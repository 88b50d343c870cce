"""Checkpoints of HistoPlexer, the authors' own release of the method."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
from torch import Tensor
from torch.nn import functional

from multivstain.card import Card
from multivstain.errors import ModelError
from multivstain.train.networks.imported import imported_card
from multivstain.train.networks.registry import Shape
from multivstain.train.networks.unet import Translator

# The running average of the weights, which is what the authors evaluate.
WEIGHTS_KEY = "trans_ema_state_dict"

_OUR_NAMES = {
    "center_block.0": "centre_down",
    "center_block.1": "centre_up",
    "decoder.4": "output",
    "to_imc": "coarse_outputs",
    "conv1": "conv",
    "bn1.bn": "norm",
}
_NOTE = "Imported from a HistoPlexer checkpoint, and not validated by Multi-V-Stain."


class _Config(msgspec.Struct):
    markers: list[str]
    ngf: int
    channels: list[int] | None = None
    depth: int = 6
    use_high_res: bool = True
    use_multiscale: bool = True
    use_fm_features: bool = False


def import_histoplexer(weights: Mapping[str, Tensor], path: Path) -> tuple[Card, Shape, Translator]:
    config = _read_config(path.with_name("config.json"))
    translator = Translator(len(config.markers), width=config.ngf, head="relu")
    # Without them the coarse heads keep their first weights. Staining never uses them.
    renamed = {} if config.use_multiscale else translator.coarse_outputs.state_dict(prefix="coarse_outputs.")
    for name, tensor in weights.items():
        for theirs, ours in _OUR_NAMES.items():
            name = name.replace(theirs, ours)
        renamed[name.removeprefix("module.")] = tensor
    if not config.use_multiscale:
        _ignore_image_inputs(renamed, translator)
    try:
        translator.load_state_dict(renamed)
    except RuntimeError as error:
        raise ModelError(
            f"The weights in {path} do not fit its config.json ({len(config.markers)} markers, ngf {config.ngf}).\n"
            "Put the config.json of the same training run beside it."
        ) from error
    card = imported_card(config.markers, translator.geometry, origin="HistoPlexer", note=_NOTE)
    return card, Shape(width=config.ngf, head="relu"), translator


def _ignore_image_inputs(weights: dict[str, Tensor], translator: Translator) -> None:
    """Its deeper blocks are not fed the image, as ours are. Weights of zero for those inputs come to the same."""
    for name, own in translator.encoder.state_dict(prefix="encoder.").items():
        theirs = weights.get(name)
        if theirs is None or not own.ndim == theirs.ndim == 4:
            continue
        if own.shape[1] == theirs.shape[1] + 3:
            weights[name] = functional.pad(theirs, (0, 0, 0, 0, 0, 3))


def _read_config(path: Path) -> _Config:
    """Its `markers` come back as those that the network gives."""
    fix = "Put the config.json of the training run beside the checkpoint."
    try:
        config = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_Config)
        if config.channels is not None:
            config.markers = [config.markers[channel] for channel in config.channels]
    except OSError as error:
        raise ModelError(f"This is a HistoPlexer checkpoint, and there is no {path}.\n{fix}") from error
    except (msgspec.DecodeError, UnicodeDecodeError, IndexError) as error:
        raise ModelError(f"{path} is not a HistoPlexer configuration: {error}.\n{fix}") from error
    distinct_names = {name.casefold() for name in config.markers if name}
    if not config.markers or len(distinct_names) < len(config.markers):
        raise ModelError(f"{path} does not give each marker a name of its own.\nCorrect its list of markers.")
    for name, supported in (("depth", 6), ("use_high_res", True), ("use_fm_features", False)):
        if getattr(config, name) != supported:
            raise ModelError(
                f"{path} has {name} = {getattr(config, name)}, and only {supported} can be imported.\n"
                "Export that network to ONNX yourself, and wrap it with mvs-export --card."
            )
    return config
