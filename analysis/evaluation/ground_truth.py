"""What a pair really holds: its images, and its cells as each of the two sections shows them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from multivstain.analysis.cells.cells import Cells
from multivstain.analysis.cells.label_images import read_labels
from multivstain.analysis.cells.means import Labels, Means, mask_centres, mask_means, outline_means
from multivstain.analysis.cells.nuclei import outlines_in_channel, outlines_in_he
from multivstain.analysis.cells.readers import read_cells
from multivstain.card import Marker
from multivstain.markers import is_nuclear
from multivstain.pairs import Pair
from multivstain.slides.multiplex import read_multiplex
from multivstain.slides.pair_images import PROTEIN_MPP, PairImages, Planes, in_order, read_pair, resized


@dataclass(frozen=True)
class Truth:
    """`real` cells are those of the protein image, and `virtual` ones those of the H&E.

    `source` says in words where the real cells were found.
    """

    pair: Pair
    images: PairImages
    real: Cells
    virtual: Cells
    labels: Labels | None
    source: str

    @property
    def area_mm2(self) -> float:
        return float(self.images.protein[0].size * PROTEIN_MPP**2 / 1e6)

    @cached_property
    def means(self) -> Means:
        """The true markers over the real cells."""
        return self.over_real_cells(self.images.protein)

    def over_real_cells(self, planes: Planes) -> Means:
        """Over their masks, if the user gave any."""
        if self.labels is not None:
            return mask_means(planes, self.labels)
        return outline_means(planes, self.real.bodies, PROTEIN_MPP)

    def over_virtual_cells(self, planes: Planes) -> Means:
        return outline_means(planes, self.virtual.bodies, PROTEIN_MPP)


def read_truths(pairs: Sequence[Pair], markers: Sequence[Marker], nuclear: Sequence[str] | None) -> Iterator[Truth]:
    """Each is read while the one before is in use."""
    with ThreadPoolExecutor(1) as reader:
        previous = None
        for pair in pairs:
            upcoming = reader.submit(_read_truth, pair, markers, nuclear)
            if previous:
                yield previous.result()
            previous = upcoming
        if previous:
            yield previous.result()


def _read_truth(pair: Pair, markers: Sequence[Marker], nuclear: Sequence[str] | None) -> Truth:
    images = read_pair(pair, markers)
    virtual = _virtual_cells(pair, images)
    labels = _labels(pair, images)
    if labels is not None:
        real = Cells.at(mask_centres(labels, (PROTEIN_MPP, PROTEIN_MPP)))
        source = "the masks"
    elif (plane := _nuclear_plane(pair, images, nuclear)) is not None:
        real = Cells.around(outlines_in_channel(plane, PROTEIN_MPP))
        source = "the nuclear channel"
    else:
        real = virtual
        source = "the H&E, for want of masks and a nuclear channel"
    return Truth(pair, images, real, virtual, labels, source)


def _virtual_cells(pair: Pair, images: PairImages) -> Cells:
    """The nuclei of the H&E that lie inside the protein image."""
    he = images.scanned
    path = pair.file("nuclei")
    cells = read_cells(path, he.extent, he.mpp).completed() if path else Cells.around(outlines_in_he(he))
    _, height, width = images.protein.shape
    return cells.where(((cells.centres >= 0) & (cells.centres < np.array([width, height]) * PROTEIN_MPP)).all(axis=1))


def _labels(pair: Pair, images: PairImages) -> Labels | None:
    """The user's masks, on the pixels of the protein image."""
    path = pair.file("mask")
    if not path:
        return None
    _, height, width = images.protein.shape
    field_width, field_height = _field_size(images)
    labels = read_labels(path, field_width / field_height).astype(np.int32)
    whole = cv2.resize(labels, (field_width, field_height), interpolation=cv2.INTER_NEAREST_EXACT)
    return np.asarray(whole[:height, :width], np.int32)


def _nuclear_plane(pair: Pair, images: PairImages, chosen: Sequence[str] | None) -> Planes | None:
    """The sum of the chosen channels, or else of those whose names are nuclear."""
    path = pair.protein if chosen else (pair.file("nuclear") or pair.protein)
    multiplex = read_multiplex(path)
    names = chosen or [name for name in multiplex.names if is_nuclear(name)]
    if not names:
        return None
    _, height, width = images.protein.shape
    plane = in_order(multiplex, names, path).sum(axis=0, dtype=np.float32)
    return resized(plane[None], _field_size(images))[0, :height, :width]


def _field_size(images: PairImages) -> tuple[int, int]:
    """The width and height of the pair's whole field, of which the protein image may have lost a last pixel."""
    _, height, width = images.protein.shape
    width_um, height_um = images.field_um
    return max(width, round(width_um / PROTEIN_MPP)), max(height, round(height_um / PROTEIN_MPP))
