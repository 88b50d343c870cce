"""What a pair really holds: its images, and its cells as each of the two sections shows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from multivstain.analysis.cells.label_images import read_labels
from multivstain.analysis.cells.means import Labels, Means, disc_means, mask_centres, mask_means
from multivstain.analysis.cells.nuclei import Points, nuclei_in_channel, nuclei_in_he
from multivstain.analysis.cells.readers import read_centres
from multivstain.card import Marker
from multivstain.pairs import Pair
from multivstain.slides.colours import is_nuclear
from multivstain.slides.multiplex import read_multiplex
from multivstain.slides.pair_images import PROTEIN_MPP, PairImages, Planes, in_order, read_pair, resized


@dataclass(frozen=True)
class Truth:
    """`real` cells are those of the protein image, and `virtual` ones those of the H&E. `source` says whence."""

    pair: Pair
    images: PairImages
    real: Points
    virtual: Points
    labels: Labels | None
    source: str

    @property
    def area_mm2(self) -> float:
        return float(self.images.protein[0].size * PROTEIN_MPP**2 / 1e6)

    @cached_property
    def means(self) -> Means:
        return self.over_real_cells(self.images.protein)

    def over_real_cells(self, planes: Planes) -> Means:
        """Over their masks, if the user gave any."""
        return disc_means(planes, self.real, PROTEIN_MPP) if self.labels is None else mask_means(planes, self.labels)

    def over_virtual_cells(self, planes: Planes) -> Means:
        return disc_means(planes, self.virtual, PROTEIN_MPP)


def read_truth(pair: Pair, markers: Sequence[Marker], nuclear: Sequence[str] | None) -> Truth:
    images = read_pair(pair, markers)
    height, width = images.protein.shape[1:]
    given = pair.file("nuclei")
    virtual = read_centres(given, images.scanned.extent, images.scanned.mpp) if given else nuclei_in_he(images.scanned)
    virtual = virtual[(virtual < np.array([width, height]) * PROTEIN_MPP).all(axis=1)]
    size = max(width, round(images.field_um[0] / PROTEIN_MPP)), max(height, round(images.field_um[1] / PROTEIN_MPP))
    if mask := pair.file("mask"):
        whole = read_labels(mask, size[0] / size[1]).astype(np.int32)
        labels = np.asarray(cv2.resize(whole, size, interpolation=cv2.INTER_NEAREST_EXACT)[:height, :width], np.int32)
        return Truth(pair, images, mask_centres(labels, (PROTEIN_MPP,) * 2), virtual, labels, "the masks")
    path = pair.protein if nuclear else pair.file("nuclear") or pair.protein
    multiplex = read_multiplex(path)
    if not (names := nuclear or list(filter(is_nuclear, multiplex.names))):
        return Truth(pair, images, virtual, virtual, None, "the H&E, for want of masks and a nuclear channel")
    plane = resized(in_order(multiplex, names, path).sum(axis=0, dtype=np.float32)[None], size)[0, :height, :width]
    return Truth(pair, images, nuclei_in_channel(plane, PROTEIN_MPP), virtual, None, "the nuclear channel")
