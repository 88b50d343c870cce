"""The public API. Each name is imported on first use, so that commands start at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from multivstain.errors import MvsError

if TYPE_CHECKING:
    from multivstain.analysis.cohort.analyzing import analyze_cohort
    from multivstain.analysis.slide.analyzing import analyze
    from multivstain.analysis.spatial import to_spatialdata
    from multivstain.analysis.viewer.viewing import view
    from multivstain.runtime.cohort.running import stain_cohort
    from multivstain.runtime.model import load_model
    from multivstain.runtime.staining import stain
    from multivstain.slides.output.reader import open_stained as open

__version__ = "0.5.0"
__all__ = [
    "MvsError",
    "__version__",
    "analyze",
    "analyze_cohort",
    "load_model",
    "open",
    "stain",
    "stain_cohort",
    "to_spatialdata",
    "view",
]

_LAZY = {
    "analyze": ("analysis.slide.analyzing", "analyze"),
    "analyze_cohort": ("analysis.cohort.analyzing", "analyze_cohort"),
    "to_spatialdata": ("analysis.spatial", "to_spatialdata"),
    "view": ("analysis.viewer.viewing", "view"),
    "stain_cohort": ("runtime.cohort.running", "stain_cohort"),
    "load_model": ("runtime.model", "load_model"),
    "open": ("slides.output.reader", "open_stained"),
    "stain": ("runtime.staining", "stain"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attribute = _LAZY[name]
    return getattr(import_module(f"{__name__}.{module}"), attribute)


def __dir__() -> list[str]:
    return __all__
