"""From a checkpoint, or another program's model, to a checked model file."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from multivstain.card import Card, Geometry
from multivstain.errors import ModelError, MvsError
from multivstain.export.large import weights_set_aside
from multivstain.export.rewrite import rewritten
from multivstain.export.verify import Errors, make_reference, measure_errors
from multivstain.export.wrapping import wrapped
from multivstain.files import PathLike, check_replaceable, written_whole
from multivstain.geometry import round_up
from multivstain.runtime.backends.reference import TOLERANCE
from multivstain.runtime.backends.tensorrt import engines
from multivstain.runtime.graph.prepare import typed
from multivstain.runtime.model_file import ModelFile, attach_card
from multivstain.runtime.setup import Setup
from multivstain.train.checkpoint import Checkpoint, load_checkpoint

# Exact windows differ by float32 rounding alone, which is near 1e-6.
_SHIFT_TOLERANCE = TOLERANCE / 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    """The errors are the largest differences from the checkpoint, in levels of 255. A wrapped model has none.

    A network on a backbone always runs in float32.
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


def export(
    checkpoint: PathLike,
    out: PathLike,
    *,
    card: PathLike | None = None,
    precision: str = "fp32",
    context: int | None = None,
    tensorrt: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Write the checkpoint as one ONNX file with its card, or fail if that would not give the same stain.

    The checkpoint may be HistoPlexer's, or with `card`, a TOML file that describes it, any image-to-image ONNX model.
    `precision` sets only how the weights are stored. `context` caps the pixels read around each window.
    `tensorrt` also builds an engine, for this machine's first GPU and the default options of `stain`.
    """
    if precision not in ("fp32", "fp16"):
        raise MvsError(f"--precision is {precision!r}.\nChoose fp32 or fp16.")
    source = Path(checkpoint)
    path = Path(out)
    if tensorrt:
        engines.tensorrt()
        if path == engines.beside(path):
            raise MvsError(f"-o names the ONNX file, and the engine goes beside it.\nGive {path.with_suffix('.onnx')}.")
        check_replaceable(engines.beside(path), overwrite=overwrite, inputs=[source])
    description = Path(card) if card else None
    inputs = [source, description] if description else [source]
    foreign = card is not None or source.suffix.lower() == ".onnx"
    if foreign and (precision != "fp32" or context is not None):
        raise MvsError(
            "A wrapped model keeps its own types, and is always blended.\nLeave out --precision and --context."
        )
    # Overflow and NaN are not warned of one by one: the comparisons find them all.
    with written_whole(path, overwrite=overwrite, inputs=inputs) as partial, np.errstate(all="ignore"):
        loaded = None if foreign else load_checkpoint(source)
        if loaded:
            model, model_card = _graph_of(loaded, precision, context)
        else:
            model, model_card = wrapped(source, description)
        with weights_set_aside(model, path, overwrite=overwrite) as folder:
            geometry = model_card.geometry
            errors = None
            if loaded:
                errors = measure_errors(model, loaded.translator, loaded.card.geometry, folder)
                _check(errors, geometry, source, precision)
                model_card = replace(model_card, float16_safe=_is_safe_in_float16(errors))
            model_card = replace(model_card, reference=make_reference(model, geometry, folder))
            attach_card(model, model_card)
            partial.write_bytes(model.SerializeToString())
    file = ModelFile(path, model, model_card)
    if tensorrt:
        engines.build(Setup.choose(file).request, 0, engines.beside(path))
    return Exported(
        model=path,
        engine=engines.beside(path) if tensorrt else None,
        model_hash=file.hash,
        markers=model_card.marker_names,
        context=(geometry.context_before, geometry.context_after),
        exact=geometry.exact,
        float32_error=255 * errors.float32 if errors else None,
        float16_error=255 * errors.float16 if errors and errors.float16 is not None else None,
        float16_safe=model_card.float16_safe,
    )


def _graph_of(loaded: Checkpoint, precision: str, context: int | None) -> tuple[onnx.ModelProto, Card]:
    card = replace(loaded.card, geometry=_with_context(loaded.card.geometry, context))
    if not loaded.shape.backbone:
        return typed(rewritten(loaded.translator, card.geometry), half=precision == "fp16"), card
    if precision != "fp32":
        raise MvsError("A network on a backbone is stored in float32 alone.\nLeave out --precision.")
    from multivstain.export.tracing import traced

    return traced(loaded.translator, card.geometry), card


def _is_safe_in_float16(errors: Errors) -> bool:
    if errors.float16 is None:
        return False
    safe = errors.float16 <= TOLERANCE
    if not safe:
        log.warning("float16 is off by %.2f of 255, so GPUs will run this model in float32.", 255 * errors.float16)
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


def _check(errors: Errors, geometry: Geometry, source: Path, precision: str) -> None:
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
