"""What the user draws and sets on one slide. A draft keeps every change, and saving makes files for `mvs-analyze`."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import shapely
import tomli_w

from multivstain.errors import MvsError
from multivstain.files import written_whole
from multivstain.markers import plain_marker
from multivstain.slides.raster import Mpp
from multivstain.slides.regions.annotations import Annotation, as_geojson
from multivstain.staging import is_as_written, staged

ANNOTATIONS = "annotations.geojson"
GATES = "gates.toml"


class NeedsConsent(MvsError):
    """A file would be replaced that is not as the viewer wrote it."""


class _Draft(msgspec.Struct):
    """Each region is a name, a kind and well-known binary in µm, by a key of its own."""

    regions: dict[str, tuple[str, str, bytes]]
    thresholds: dict[str, float] = {}


class Review:
    """It starts from an analysis's `regions` and `written` gates, or goes on with the draft of that `identity`.

    Only one thread may use it at a time.
    """

    def __init__(self, folder: Path, identity: str, regions: Sequence[Annotation], written: Mapping[str, Any]) -> None:
        self.folder = folder
        self._written = written
        self._path = folder / f".draft-{hashlib.sha256(identity.encode()).hexdigest()[:12]}.json"
        self._start = _Draft({str(index): _stored(each) for index, each in enumerate(regions)})
        self._take(self._read())

    def gates(self, dragged: Mapping[str, float] = {}) -> dict[str, Any]:
        """As a gates file holds them."""
        thresholds = {**self.thresholds, **dragged}
        moved = set(map(plain_marker, thresholds))
        own = {
            name: value
            for name, value in self._written.get("thresholds", {}).items()
            if plain_marker(name) not in moved
        }
        return {key: table for key, table in {**self._written, "thresholds": own | thresholds}.items() if table}

    def set_threshold(self, marker: str, value: float | None) -> None:
        """None goes back to the one that the review began with."""
        draft = self._read()
        draft.thresholds.pop(marker, None)
        if value is not None:
            draft.thresholds[marker] = round(value, 4)
        self._keep(draft)

    def add_region(
        self, name: str, kind: str, points_um: Sequence[tuple[float, float]], slide: shapely.Polygon
    ) -> None:
        drawn = shapely.Polygon(points_um) if len(points_um) > 2 else shapely.Polygon()
        # A hand-drawn outline often crosses itself.
        valid = shapely.make_valid(drawn, method="structure", keep_collapsed=False)
        if not (valid & slide).area:
            raise MvsError("That outline holds none of the slide.\nHold the button down, and draw around an area.")
        if not (name or kind):
            raise MvsError("That region has no name.\nType one, and draw it again.")
        draft = self._read()
        draft.regions[secrets.token_hex(4)] = _stored(Annotation(name, kind, valid))
        self._keep(draft)

    def remove_region(self, key: str) -> None:
        draft = self._read()
        draft.regions.pop(key, None)
        self._keep(draft)

    def save(self, mpp: Mpp, *, replace: bool) -> dict[str, Path]:
        """Returns the files by their option. One that would be empty is not written."""
        texts = {}
        if self.regions:
            texts[ANNOTATIONS] = as_geojson(list(self.regions.values()), mpp)
        if gates := self.gates():
            texts[GATES] = tomli_w.dumps(gates).encode()
        if not replace:
            check_are_ours(self.folder, ANNOTATIONS, list(texts))
        with staged(self.folder, (ANNOTATIONS, GATES), overwrite=True, inputs=[]) as scratch:
            for name, text in texts.items():
                (scratch / name).write_bytes(text)
        return {Path(name).stem: self.folder / name for name in texts}

    def _read(self) -> _Draft:
        """From the file each time, since another viewer may have the same slide open."""
        if not self._path.exists():
            return _Draft(dict(self._start.regions))
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=_Draft)
        except (OSError, msgspec.DecodeError) as error:
            raise MvsError(f"Cannot read the draft {self._path}: {error}.\nMove it away to start afresh.") from error

    def _keep(self, draft: _Draft) -> None:
        try:
            with written_whole(self._path, overwrite=True) as partial:
                partial.write_bytes(msgspec.json.encode(draft))
        except MvsError as error:
            raise MvsError(
                f"{str(error).splitlines()[0]}\nStart mvs-view with -o and a folder that you can write."
            ) from error
        self._take(draft)

    def _take(self, draft: _Draft) -> None:
        self.thresholds = draft.thresholds
        self.regions = {
            key: Annotation(name, kind, shapely.from_wkb(wkb)) for key, (name, kind, wkb) in draft.regions.items()
        }


def check_are_ours(folder: Path, main: str, names: Sequence[str]) -> None:
    foreign = [
        str(folder / name) for name in names if (folder / name).exists() and not is_as_written(folder, main, name)
    ]
    if foreign:
        raise NeedsConsent(f"This would replace {' and '.join(foreign)}, which someone else wrote or changed.")


def _stored(region: Annotation) -> tuple[str, str, bytes]:
    return region.name, region.kind, region.shape.wkb
