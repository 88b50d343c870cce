"""Getting windows from an image to the lanes: decoded on the CPU, or on the GPU once that has proved right."""

import logging
import threading
from collections.abc import Iterable

import cv2
import numpy as np

from multivstain.errors import BackendError
from multivstain.geometry import Rect
from multivstain.runtime.backends.cuda.nvjpeg import FEWEST_TILES, Compressed, Mosaic
from multivstain.runtime.backends.interface import Undecoded, Window
from multivstain.runtime.backends.runner import Runner
from multivstain.slides.raster import Raster, Rgb, read_mirrored_into
from multivstain.slides.sampling import recipe_of
from multivstain.workers import Spread

_READ_AHEAD_BYTES = 2**30
# Decoders round differently, most at sharp edges of colour. A wrong colour space or layout is off by tens of levels.
_MOST_MEAN_DIFFERENCE = 1
_MOST_DIFFERENCE = 24
# A window with less contrast is glass, and would prove little.
_LEAST_DEVIATION = 8

log = logging.getLogger(__name__)


class Reader:
    """Reads the windows of one image, for any number of threads. It decodes on the CPU until `allow_gpu` is called."""

    def __init__(self, source: Raster, *, may_use_gpu: bool = False) -> None:
        self._source = source
        self._recipe = recipe_of(source) if may_use_gpu else None
        self._ahead: dict[Rect, Rgb] = {}
        self._runner: Runner | None = None
        self._proving = threading.Lock()
        self._proven = False

    @property
    def decoder(self) -> str:
        return "gpu" if self._runner and self._proven else "cpu"

    def allow_gpu(self, runner: Runner) -> None:
        if runner.backend.gpus and self._recipe:
            self._runner = runner

    def give_up_gpu(self, reason: object) -> None:
        if self._runner:
            self._runner = None
            log.warning("Decoding on the CPU: %s.", str(reason).splitlines()[0].rstrip("."))

    def work_ahead(self, rects: Iterable[Rect], spread: Spread, until: threading.Event) -> None:
        """Use the cores while a back end starts: to check the tiles that a GPU will decode, or else to decode some."""
        if self._recipe:
            self._recipe.tiles.check(map(self._recipe.source_of, rects), spread, until)
            return
        held = 0
        for rect in rects:
            held += 3 * rect.area
            if until.is_set() or held > _READ_AHEAD_BYTES:
                return
            self._ahead[rect] = np.empty((*rect.shape, 3), np.uint8)
            read_mirrored_into(self._source, rect, self._ahead[rect], spread)

    def keep_ahead(self, rects: Iterable[Rect]) -> None:
        """Drop what was read ahead for other windows than these."""
        if self._ahead:
            self._ahead = {rect: self._ahead[rect] for rect in rects if rect in self._ahead}

    def read(self, rect: Rect, out: Rgb, spread: Spread) -> Window:
        """The window, which may lie beyond the image. `out` is where to put it, if it is decoded here."""
        if (pixels := self._ahead.pop(rect, None)) is not None:
            return pixels
        runner = self._runner
        if runner and self._proven and (window := self._undecoded(runner, rect, spread)):
            return window
        read_mirrored_into(self._source, rect, out, spread)
        # Other threads carry on with the CPU while one tries the GPU.
        if runner and not self._proven and self._proving.acquire(blocking=False):
            try:
                self._prove(runner, rect, out, spread)
            except BackendError as error:
                self.give_up_gpu(error)
            finally:
                self._proving.release()
        return out

    def decoded(self, rect: Rect) -> Rgb:
        """By the calling thread alone."""
        out = np.empty((*rect.shape, 3), np.uint8)
        read_mirrored_into(self._source, rect, out)
        return out

    def _undecoded(self, runner: Runner, rect: Rect, spread: Spread) -> Undecoded | None:
        """None where a tile is missing or damaged, or where the CPU is the better or the only way."""
        recipe = self._recipe
        assert recipe is not None
        tiles = recipe.tiles
        source = recipe.source_of(rect)
        sampling = recipe.sampling_of(rect)
        grid = tiles.grid_of(source)
        if grid.area < FEWEST_TILES or (sampling and not runner.backend.resamples):
            return None
        if not (jpegs := tiles.sound_jpegs(source, spread)):
            return None
        wanted = source.moved(-grid.left * tiles.tile.width, -grid.top * tiles.tile.height)
        mosaic = Mosaic(jpegs, tiles.tile, grid.width, tiles.ycbcr, wanted, recipe.interpolates_chroma)
        return Compressed(mosaic, sampling, runner.decoders)

    def _prove(self, runner: Runner, rect: Rect, expected: Rgb, spread: Spread) -> None:
        """Trust the GPUs from now on, if they decode this window as the CPU did.

        It takes a whole window, because nvJPEG decodes a small batch in another way.
        """
        green_sample = expected[::16, ::16, 1]
        if green_sample.std() < _LEAST_DEVIATION:
            return
        window = self._undecoded(runner, rect, spread)
        if window is None:
            return
        for decoded in runner.decoded_by_each_gpu(window):
            mean = cv2.norm(decoded, expected, cv2.NORM_L1) / decoded.size
            most = cv2.norm(decoded, expected, cv2.NORM_INF)
            if mean > _MOST_MEAN_DIFFERENCE or most > _MOST_DIFFERENCE:
                raise BackendError(f"the GPU's JPEG decoder is off by {most:.0f} levels on this slide")
        self._proven = True
