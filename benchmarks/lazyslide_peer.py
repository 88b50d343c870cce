"""LazySlide's virtual_stain on all of one slide. It needs `pip install lazyslide`, and nothing of ours."""

import sys

import lazyslide
import numpy as np
from lazyslide_models import MODEL_REGISTRY
from shapely import box
from wsidata.io import add_tissues


def main(name: str, weights: str, slide: str, out: str = "") -> None:
    """With `out`, the stain is also saved there, averaged to 1 µm."""
    wsi = lazyslide.open_wsi(slide, reader="openslide")
    height, width = wsi.properties.shape
    # It is spared finding the tissue.
    add_tissues(wsi, "tissues", [box(0, 0, width, height)])
    lazyslide.pp.tile_tissues(wsi, 256, stride_px=192, mpp=0.25, edge=True, background_filter=False)
    model = MODEL_REGISTRY[name](model_path=weights)  # type: ignore[call-arg]
    lazyslide.tl.virtual_stain(wsi, model, image_key="stain", pbar=False)
    print(len(wsi["tiles"]))
    if out:
        np.save(out, wsi.images["stain"].coarsen(y=4, x=4, boundary="trim").mean().to_numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
