"""The settings of a training run, and each method's preset."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from multivstain.errors import MvsError
from multivstain.pretrained import ACP_ENCODER
from multivstain.toml import as_struct, read_toml

Method = Literal["multi-v-stain", "pix2pix", "pyramid-p2p", "regression", "residual"]
Architecture = Literal["paper", "residual"]
Augmentation = Literal["other-labs", "one-lab"]
Head = Literal["linear", "relu"]
OptimiserName = Literal["adam", "adamw", "muon"]
Precision = Literal["auto", "bf16", "fp32"]

# Every network's sides are multiples of this.
CROP_STEP = 256

DEMO = "demo"

_WEIGHTS = ("adversarial_weight", "l1_weight", "pyramid_weight", "acp_weight", "mse_weight")
_COMMON = dict.fromkeys(_WEIGHTS, 0.0) | {"restain": 1.0, "warm_up": 0.0, "weight_decay": 0.05, "average": 0.02}
# Appendix D of the paper.
_PAPER: dict[str, Any] = _COMMON | {
    "network": "paper",
    "width": 32,
    "steps": 50_000,
    "crop": 1024,
    "optimiser": "adam",
    "learning_rate": 2.5e-4,
    "adversarial_weight": 1.0,
    # The paper has none. But in a short run its losses learn little of what tells tissues apart.
    "warm_up": 0.3,
    "average": 0.1,
    "augmentation": "one-lab",
    "compress": 0.0,
    "parting_weight": 0.0,
}
_REGRESSION: dict[str, Any] = _COMMON | {
    "network": "paper",
    "width": 32,
    "steps": 6000,
    "crop": 512,
    "optimiser": "adamw",
    "learning_rate": 2e-3,
    "mse_weight": 1.0,
    "augmentation": "other-labs",
    "compress": 0.3,
    "parting_weight": 2.0,
}
# The first three have the weights of the paper's Table 2.
PRESETS: dict[str, dict[str, Any]] = {
    "multi-v-stain": _PAPER | {"pyramid_weight": 5.0, "acp_weight": 1.0},
    "pix2pix": _PAPER | {"l1_weight": 1.0},
    "pyramid-p2p": _PAPER | {"pyramid_weight": 1.0},
    "regression": _REGRESSION,
    "residual": _REGRESSION | {"network": "residual", "width": 16, "optimiser": "muon", "weight_decay": 0.1},
}
# The default of a setting that the method's preset gives.
_BY_METHOD: Any = None


def _is(description: str) -> Meta:
    return Meta(description=description)


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What is not given comes from the method's preset. Each field is also an option of `mvs-train`."""

    method: Annotated[Method, _is("The preset that the other settings start from.")] = "residual"
    steps: Annotated[int, _is("Batches to learn from.")] = _BY_METHOD
    batch: Annotated[int, _is("Crops in a batch, over all processes.")] = 16
    crop: Annotated[int, _is("A crop's side in pixels of 0.25 µm: a multiple of 256.")] = _BY_METHOD
    network: Annotated[Architecture, _is("The paper's U-Net, or the residual one.")] = _BY_METHOD
    width: Annotated[int, _is("The network's width: a multiple of 4.")] = _BY_METHOD
    head: Annotated[Head, _is("The last layer's activation. A ReLU can die on a sparse marker.")] = "linear"
    singleplex: Annotated[bool, _is("Train a network for each marker, and stack them.")] = False
    init: Annotated[str, _is("A checkpoint to fine-tune, or demo. It decides network, width and head.")] = ""
    backbone: Annotated[str, _is("A pretrained encoder to build on: a timm name, hf-hub:OWNER/NAME, or a file.")] = ""
    backbone_weights: Annotated[str, _is("A file of weights for --backbone, instead of the hub's.")] = ""
    backbone_rate: Annotated[float, _is("The backbone's learning rate, at its peak.")] = 2e-4
    freeze: Annotated[bool, _is("Keep the backbone's weights as they are.")] = False
    teacher: Annotated[str, _is("A model file, or demo, whose stain of the given slides is to be learnt.")] = ""
    teacher_mm2: Annotated[float, _is("The most that the teacher stains, over all slides.")] = 200.0
    taught_share: Annotated[float, _is("The share of crops that come from the teacher, beside real pairs.")] = 0.5
    optimiser: Annotated[OptimiserName, _is("adam keeps one rate; the others rise and fall.")] = _BY_METHOD
    learning_rate: Annotated[float, _is("The translator's, at its peak.")] = _BY_METHOD
    weight_decay: Annotated[float, _is("For adamw and muon.")] = _BY_METHOD
    discriminator_rate: Annotated[float, _is("The discriminator's learning rate.")] = 2.5e-4
    average: Annotated[float, _is("The share of the run that the running average of weights remembers.")] = _BY_METHOD
    warm_up: Annotated[float, _is("The first share of the run, which is plain regression and never best.")] = _BY_METHOD
    adversarial_weight: Annotated[float, _is("Of the least-squares adversarial loss.")] = _BY_METHOD
    r1_weight: Annotated[float, _is("Of the discriminator's gradient penalty.")] = 1.0
    l1_weight: Annotated[float, _is("Of plain L1.")] = _BY_METHOD
    pyramid_weight: Annotated[float, _is("Of Gaussian-pyramid L1.")] = _BY_METHOD
    mse_weight: Annotated[float, _is("Of the mean squared error.")] = _BY_METHOD
    parting_weight: Annotated[float, _is("Of the squared error between T-cell and B-cell markers.")] = _BY_METHOD
    acp_weight: Annotated[float, _is("Of the Adaptive Contrastive Perceptual loss.")] = _BY_METHOD
    acp_ramp: Annotated[float, _is("The last share of the run, over which ACP's adaptive weights come in.")] = 0.2
    acp_images: Annotated[int, _is("Marker images that ACP draws from each batch; 0 takes all.")] = 0
    encoder: Annotated[str, _is("ACP's encoder, by its timm name.")] = ACP_ENCODER
    encoder_weights: Annotated[str, _is("A file of weights for --encoder, instead of the hub's.")] = ""
    augmentation: Annotated[Augmentation, _is("How widely colour, sharpness and scale are varied.")] = _BY_METHOD
    restain: Annotated[float, _is("The strength of colour augmentation; 0 is none.")] = _BY_METHOD
    compress: Annotated[float, _is("The share of crops that go through a 20x scan's lossy compression.")] = _BY_METHOD
    background: Annotated[float, _is("The share of full scale that is background, and is taken off.")] = 0.0
    precision: Annotated[Precision, _is("auto takes bfloat16 where the hardware has it.")] = "auto"
    validate_every: Annotated[int, _is("Steps between validations, and so between checkpoints.")] = 250
    seed: Annotated[int, _is("For the first weights and every batch.")] = 0

    def __post_init__(self) -> None:
        if self.method not in PRESETS:
            raise MvsError(f"--method is {self.method!r}.\nChoose from {', '.join(PRESETS)}.")
        for name, value in PRESETS[self.method].items():
            if getattr(self, name) is _BY_METHOD:
                msgspec.structs.force_setattr(self, name, value)
        self._check_ranges()

    def _check_ranges(self) -> None:
        rates = ("learning_rate", "discriminator_rate", "backbone_rate")
        for name in ("width", "steps", "batch", "crop", *rates, "validate_every", "teacher_mm2"):
            self._require(name, 0 < getattr(self, name) < math.inf, "a positive number")
        for name in (*_WEIGHTS, "r1_weight", "parting_weight", "acp_images", "restain", "weight_decay", "seed"):
            self._require(name, 0 <= getattr(self, name) < math.inf, "zero or more")
        self._require("compress", 0 <= self.compress <= 1, "from 0 to 1")
        for name in ("average", "acp_ramp"):
            self._require(name, 0 <= getattr(self, name) <= 1, "a share from 0 to 1")
        for name in ("warm_up", "background"):
            self._require(name, 0 <= getattr(self, name) < 1, "a share from 0 to below 1")
        self._require("taught_share", 0 < self.taught_share < 1, "a share between 0 and 1")
        self._require("width", not self.width % 4, "a multiple of 4, such as 16 or 32")
        self._require("crop", not self.crop % CROP_STEP, f"a multiple of {CROP_STEP}, the network's stride")
        if not any(getattr(self, name) for name in _WEIGHTS):
            raise MvsError("Every loss has the weight 0.\nGive at least one a positive weight.")

    @property
    def warm_up_steps(self) -> int:
        """A network that is fine-tuned is already warm."""
        return 0 if self.init else int(self.warm_up * self.steps)

    @property
    def input_mpp(self) -> float:
        """The paper's network and its discriminator read 0.25 µm. The residual network needs only 0.5."""
        return 0.5 if self.network == "residual" and not self.adversarial_weight else 0.25

    def with_paths(self, change: Callable[[str], str]) -> Settings:
        """With `change` made to each setting that names a file."""
        values = msgspec.structs.asdict(self)
        changed = {name: change(value) for name, value in values.items() if _is_path(name, value)}
        return msgspec.structs.replace(self, **changed)

    def refuse_idle(self, *, has_pairs: bool, inherits_backbone: bool) -> None:
        """A setting that was changed, and that this run would not use, is a misunderstanding."""
        has_backbone = bool(self.backbone) or inherits_backbone
        # For each thing that a run may lack: whether this one has it, and the settings that need it.
        needs = {
            "an ACP loss (--method multi-v-stain, or --acp-weight)": (
                self.acp_weight,
                ["encoder", "encoder_weights", "acp_ramp", "acp_images"],
            ),
            "an adversarial loss": (self.adversarial_weight, ["discriminator_rate", "r1_weight"]),
            "the residual network, without --init": (self.network == "residual" and not self.init, ["backbone"]),
            "--backbone": (self.backbone, ["backbone_weights"]),
            "a backbone": (has_backbone, ["freeze"]),
            "a backbone that is not frozen": (has_backbone and not self.freeze, ["backbone_rate"]),
            "--teacher": (self.teacher, ["teacher_mm2"]),
            "both --teacher and real pairs": (self.teacher and has_pairs, ["taught_share"]),
            "--optimiser adamw or muon": (self.optimiser != "adam" or self.warm_up_steps, ["weight_decay"]),
            "a run without --init": (not self.init, ["warm_up"]),
        }
        preset = Settings(method=self.method)
        for needed, (is_there, names) in needs.items():
            for name in names:
                if not is_there and getattr(self, name) != getattr(preset, name):
                    raise MvsError(f"{option_of(name)} would have no effect: it needs {needed}.\nLeave it out.")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise MvsError(f"{option_of(name)} is {getattr(self, name)}.\nGive {wanted}.")


# The settings whose value is one of a few words.
_CHOICES = {field.name for field in msgspec.structs.fields(Settings) if get_origin(get_args(field.type)[0]) is Literal}


def is_weights_file(name: str) -> bool:
    return bool(re.search(r"\.(pth?|safetensors|bin)$", name, re.IGNORECASE))


def _is_path(name: str, value: object) -> bool:
    if not isinstance(value, str) or not value:
        return False
    if name == "backbone":
        return is_weights_file(value)
    if name in ("init", "teacher"):
        return value != DEMO
    return name.endswith("_weights")


def read_settings(file: Path | None, **changes: Any) -> Settings:
    """The settings of a TOML file, whose paths are relative to it, with `changes` made."""
    if file is None:
        return as_struct(changes, Settings, source="The options")
    values = read_toml(file)
    for name, value in values.items():
        if _is_path(name, value):
            values[name] = str(file.parent / value)
        elif isinstance(value, str) and (name in _CHOICES or name == "encoder"):
            values[name] = value.casefold()
    if "method" in values and changes.get("method", values["method"]) != values["method"]:
        raise MvsError(
            f"{file} holds settings for {values['method']}, which would override those of {changes['method']}.\n"
            "Leave out --method, or the file."
        )
    return as_struct(values | changes, Settings, source=str(file))


def option_of(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"
