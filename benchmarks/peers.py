"""The two programs that `mvs-run` is timed against. Neither gives context or writes a file.

Both are spared finding the tissue: they get the squares to stain from our own mask.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import openslide
import torch

from multivstain.train.networks.registry import Shape

TILE = 1024
# MONAI's inferer takes an image in memory, so it is given the slide in squares of this side.
SIDES = {"plain": TILE, "monai": 4 * TILE}


@torch.inference_mode()
def main(peer: str, job_file: str) -> None:
    job = json.loads(Path(job_file).read_text())
    torch.set_num_threads(job["threads"])
    network = Shape(**job["shape"]).build(job["markers"]).eval().to(job["device"])
    infer: Callable[[torch.Tensor], object] = network
    if peer == "monai":
        from monai.inferers.inferer import SlidingWindowInferer

        infer = partial(SlidingWindowInferer((TILE, TILE), overlap=0.25, mode="gaussian"), network=network)
    for slide_job in job["slides"]:
        scale = slide_job["scale"]
        with openslide.OpenSlide(slide_job["path"]) as slide:
            for left, top, width, height in slide_job[peer]:
                at = slide_job["origin"][0] + round(left * scale), slide_job["origin"][1] + round(top * scale)
                region = slide.read_region(at, 0, (round(width * scale), round(height * scale))).convert("RGB")
                pixels = torch.from_numpy(np.array(region if scale == 1 else region.resize((width, height))))
                stain = infer(pixels.to(job["device"]).permute(2, 0, 1)[None].float() / 255)
                assert isinstance(stain, torch.Tensor)
                stain.cpu()


if __name__ == "__main__":
    main(*sys.argv[1:])
