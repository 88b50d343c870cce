"""From a checkpoint, or another program's model, to a checked model file."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from multivstain.card import Card, Geometry
from multivstain.errors import ModelError, MvsError, check_choice
from multivstain.export.foreign import FOREIGN_SUFFIXES, Foreign, read_foreign
from multivstain.export.large import weights_set_aside
from multivstain.export.rewrite import rewritten
from multivstain.export.trial import Trial
from multivstain.export.verify import Errors, make_reference, measure_errors
from multivstain.export.wrapping import wrap
from multivstain.files import PathLike, check_replaceable, written_whole
from multivstain.geometry import round_up
from multivstain.runtime.backends.reference import TOLERANCE
from multivstain.runtime.backends.tensorrt import engines
from multivstain.runtime.graph.prepare import typed
from multivstain.runtime.model_file import ModelFile, attach_card, read_model_file
from multivstain.runtime.setup import Setup
from multivstain.train.checkpoint import Checkpoint, load_checkpoint

# Exact windows differ by float32 rounding alone, which is near 1e-6.
_SHIFT_TOLERANCE = TOLERANCE / 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    """The errors are the largest differences from the checkpoint, in levels of 255.

    Another program's model has only that of float16, from its own float32. A network on a backbone has no float16.
    """

    model: Path
    engine: Path | None
    model_hash: str
    markers: list[str]
    context: tuple[int, int]
    exact: bool
    float32_error: float | None
    float16_error: float | None
    float16_safe: bool
    output_mpp: float
    statement: str

    @classmethod
    def of(cls, file: ModelFile, float32_error: float | None, float16_error: float | None) -> Exported:
        geometry = file.card.geometry
        return cls(
            model=file.path,
            engine=None,
            model_hash=file.hash,
            markers=file.card.marker_names,
            context=(geometry.context_before, geometry.context_after),
            exact=geometry.exact,
            float32_error=float32_error and 255 * float32_error,
            float16_error=float16_error and 255 * float16_error,
            float16_safe=file.card.float16_safe,
            output_mpp=geometry.output_mpp,
            statement=file.card.statement,
        )


def export(
    checkpoint: PathLike | None,
    out: PathLike,
    *,
    card: PathLike | None = None,
    published: str | None = None,
    output_mpp: float | None = None,
    precision: str = "fp32",
    context: int | None = None,
    tensorrt: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Write the checkpoint as one ONNX file with its card, or fail if that would not give the same stain.

    The checkpoint may be HistoPlexer's. With `card`, a TOML file that describes it, it may be any ONNX model or
    `torch.export` program. With `published`, the name of a stainer, it is that one's weights, or None to download them.
    `output_mpp` is the size of the stain's pixels, for another program's network.
    `precision` sets only how the weights are stored. `context` caps the pixels read around each window.
    `tensorrt` also builds an engine, for this machine's first GPU and the default options of `stain`.
    """
    check_choice("precision", precision, ["fp32", "fp16"])
    source = Path(checkpoint) if checkpoint else None
    description = Path(card) if card else None
    path = Path(out)
    inputs = [each for each in (source, description) if each]
    if tensorrt:
        engines.tensorrt()
        if path == engines.beside(path):
            raise MvsError(f"-o names the ONNX file, and the engine goes beside it.\nGive {path.with_suffix('.onnx')}.")
        check_replaceable(engines.beside(path), overwrite=overwrite, inputs=inputs)
    check_replaceable(path, overwrite=overwrite, inputs=inputs)
    if source and not (card or published or source.suffix.lower() in FOREIGN_SUFFIXES):
        if output_mpp is not None:
            raise MvsError("A checkpoint's network gives the pixels that it was trained for.\nLeave out --output-mpp.")
        exported = export_checkpoint(load_checkpoint(source), path, source, precision, context, overwrite=overwrite)
    elif precision != "fp32" or context is not None:
        raise MvsError(
            "A wrapped model keeps its own types, and is always blended.\nLeave out --precision and --context."
        )
    else:
        exported = _export_foreign(read_foreign(source, description, published, output_mpp), path, overwrite=overwrite)
    if not tensorrt:
        return exported
    engines.build(Setup.choose(read_model_file(path)).request, 0, engines.beside(path))
    return dataclasses.replace(exported, engine=engines.beside(path))


def export_checkpoint(
    loaded: Checkpoint,
    path: Path,
    name: object,
    precision: str = "fp32",
    context: int | None = None,
    *,
    overwrite: bool,
) -> Exported:
    """`name` is for messages."""
    model, card = _graph_of(loaded, precision, context)
    with _writing(model, path, overwrite=overwrite) as folder:
        errors = measure_errors(model, loaded.translator, loaded.card.geometry, folder)
        _check(errors, card.geometry, name, precision)
        card = _attached(model, replace(card, float16_safe=_is_safe_in_float16(errors.float16, TOLERANCE)), folder)
    return Exported.of(ModelFile(path, model, card), errors.float32, errors.float16)


def _export_foreign(foreign: Foreign, path: Path, *, overwrite: bool) -> Exported:
    model = foreign.model
    with _writing(model, path, overwrite=overwrite) as folder:
        trial = Trial(model, foreign.name, folder)
        card = foreign.description.card(wrap(trial, foreign.description, foreign.usual_mpp), foreign.origin)
        error = trial.check(card, leeway=foreign.leeway)
        # The error is known from one window alone, so it must leave room.
        card = _attached(model, replace(card, float16_safe=_is_safe_in_float16(error, TOLERANCE / 2)), folder)
    return Exported.of(ModelFile(path, model, card), None, error)


@contextmanager
def _writing(model: onnx.ModelProto, path: Path, *, overwrite: bool) -> Iterator[Path | None]:
    """Write the model as the block leaves it. Yields the folder of any weights that lie outside it."""
    # Overflow and NaN are not warned of one by one: the comparisons find them all.
    with (
        written_whole(path, overwrite=overwrite) as partial,
        weights_set_aside(model, path, overwrite=overwrite) as folder,
        np.errstate(all="ignore"),
    ):
        yield folder
        partial.write_bytes(model.SerializeToString())


def _attached(model: onnx.ModelProto, card: Card, folder: Path | None) -> Card:
    """Put the card into the model, with its reference."""
    card = replace(card, reference=make_reference(model, card.geometry, folder))
    attach_card(model, card)
    return card


def _graph_of(loaded: Checkpoint, precision: str, context: int | None) -> tuple[onnx.ModelProto, Card]:
    card = replace(loaded.card, geometry=_with_context(loaded.card.geometry, context))
    if not loaded.shape.backbone:
        return typed(rewritten(loaded.translator, card.geometry), half=precision == "fp16"), card
    if precision != "fp32":
        raise MvsError("A network on a backbone is stored in float32 alone.\nLeave out --precision.")
    from multivstain.export.tracing import traced

    return traced(loaded.translator, card.geometry), card


def _is_safe_in_float16(error: float | None, tolerance: float) -> bool:
    if error is None:
        return False
    safe = error <= tolerance
    if not safe:
        log.warning("float16 is off by %.2f of 255, so GPUs will run this model in float32.", 255 * error)
    return safe


def _with_context(geometry: Geometry, context: int | None) -> Geometry:
    if context is None:
        return geometry
    if geometry.fixed_side:
        raise MvsError("This network takes windows of one size, which are blended.\nLeave out --context.")
    if context < 0:
        raise MvsError(f"--context is {context}.\nGive 0 or more pixels, or leave it out for exact seams.")
    rounded = round_up(context, geometry.stride)
    if rounded != context:
        log.info("--context is rounded up to %d, a multiple of the network's stride.", rounded)
    if rounded >= max(geometry.context_before, geometry.context_after):
        return geometry
    return replace(geometry, context_before=rounded, context_after=rounded, exact=False)


def _check(errors: Errors, geometry: Geometry, source: object, precision: str) -> None:
    # The comparisons are negated so that NaN fails them.
    if not errors.float32 <= TOLERANCE:
        problem = "gives NaN or infinity"
        if math.isfinite(errors.float32):
            problem = f"is off by {255 * errors.float32:.2f} of 255, where 1 is allowed"
        fix = "Export an earlier checkpoint, or train again."
        if precision == "fp16":
            fix = "Export with --precision fp32."
        raise ModelError(f"Exported, {source} {problem}.\n{fix}")
    if geometry.exact and not errors.shifted <= _SHIFT_TOLERANCE:
        raise ModelError(
            f"The context in the card of {source} is not exact: shifted windows differ by "
            f"{255 * errors.shifted:.2f} of 255.\nExport with --context {geometry.stride}, which blends the seams."
        )
