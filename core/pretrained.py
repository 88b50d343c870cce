"""Pretrained weights from the Hugging Face hub, kept in its usual cache."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from multivstain.errors import MvsError

ACP_ENCODER = "vgg19"
FID_ENCODER = "inception_v3.tv_in1k"
HUB_PREFIX = "hf-hub:"

_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
# A node without internet often drops packets silently, and must not sit waiting for them.
_PATIENCE_S = 4


def fetch_weights(names: Sequence[str] = ()) -> dict[str, Path]:
    """Store the weights of these timm models, or else all that the default settings use."""
    for name in names:
        if name.startswith(HUB_PREFIX):
            hub_file(name, "config.json")
    return {name: weights_file(name) for name in names or [FID_ENCODER, ACP_ENCODER]}


def weights_file(name: str) -> Path:
    """The weights of a timm model or a hub repository, downloaded if they are not yet stored."""
    return hub_file(name, *_WEIGHTS_FILES)


def hub_file(name: str, *files: str, otherwise: str = "") -> Path:
    """The first of `files` that the repository of `name` has. `otherwise` says what to do if there is no download."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, GatedRepoError

    repository, _, revision = _repository(name).partition("@")
    at: dict[str, Any] = {"revision": revision or None}
    try:
        for file in files:
            stored = hub.try_to_load_from_cache(repository, file, **at)
            if isinstance(stored, str):
                return Path(stored)
        for file in files:
            with suppress(EntryNotFoundError):
                hub.get_hf_file_metadata(hub.hf_hub_url(repository, file, **at), timeout=_PATIENCE_S)
                return Path(hub.hf_hub_download(repository, file, **at))
    except GatedRepoError as error:
        raise MvsError(
            f"{repository} is open only to those whom its publisher admits.\n"
            f"Ask for access at https://huggingface.co/{repository}, and then sign in here with: hf auth login"
        ) from error
    except Exception as error:  # The hub's errors, its HTTP library's and the disk's share no other base.
        option = "" if name in (ACP_ENCODER, FID_ENCODER) else f" --encoder {name}"
        fetch = f"On a machine with internet that shares this home folder or HF_HOME, run: mvs-doctor --fetch{option}"
        raise MvsError(
            f"The pretrained weights {repository} are not stored here, and cannot be downloaded "
            f"({type(error).__name__}).\n{otherwise or fetch}"
        ) from error
    raise MvsError(f"{repository} has no {' or '.join(files)}.\n{otherwise or 'Give a repository that timm can load.'}")


def import_timm() -> Any:
    try:
        import timm
    except (RuntimeError, OSError, AttributeError) as error:
        raise MvsError(
            f"timm cannot be imported: {error}.\nInstall torch and torchvision together, so that their builds match."
        ) from error
    return timm


def _repository(name: str) -> str:
    if name.startswith(HUB_PREFIX):
        return name.removeprefix(HUB_PREFIX)
    if "." in name:
        return f"timm/{name}"
    if name.startswith("vgg"):
        return f"timm/{name}.tv_in1k"
    config = import_timm().models.get_pretrained_cfg(name)
    if not config or not config.tag:
        raise MvsError(f"timm has no pretrained model {name!r}.\nGive a name such as vgg16 or resnet18.")
    return f"timm/{name}.{config.tag}"
