"""Starting and stopping the viewer."""

import asyncio
import threading
import webbrowser
from collections.abc import Sequence
from pathlib import Path

from multivstain.analysis.viewer.server import Server
from multivstain.analysis.viewer.session import Session
from multivstain.analysis.viewer.sources import Source, sources_of
from multivstain.errors import printable
from multivstain.files import PathLike
from multivstain.workers import Workers

_MOST_OPEN = 2


class _Slides:
    """A slide is opened when it is first asked for. Only the last few stay open."""

    def __init__(self, sources: Sequence[Source], model: PathLike | None) -> None:
        self.names = [printable(source.name) for source in sources]
        self.workers = Workers()
        self._sources = sources
        self._model = model
        self._open: dict[int, Session] = {}
        self._opening = threading.Lock()

    def session(self, index: int) -> Session:
        with self._opening:
            session = self._open.pop(index, None) or Session(
                self._sources[index], self._model, self.workers.spread("view")
            )
            self._open[index] = session
            for old in [key for key in list(self._open)[:-_MOST_OPEN] if not self._open[key].is_analysing]:
                self._open.pop(old).close()
            return session

    def close(self) -> None:
        self.workers.__exit__()
        for session in self._open.values():
            session.close()


class Viewer:
    """It serves `url` until `close`, or the end of a `with` block."""

    def __init__(self, slides: _Slides, port: int) -> None:
        self._slides = slides
        self._server = Server(slides, port)
        self.url = f"{self._server.address}/{self._server.token}/"
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=[self._server.serve(self._stop)], daemon=True
        )
        self._thread.start()

    def open_browser(self) -> None:
        # A browser in a terminal would not return.
        address = f"{self._server.address}/{self._server.ticket}"
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()
            self._loop.close()
            self._slides.close()

    def __enter__(self) -> Viewer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def view(
    stain: PathLike,
    he: PathLike | None = None,
    *,
    analysis: PathLike | None = None,
    model: PathLike | None = None,
    out: PathLike | None = None,
    port: int = 0,
    browser: bool = True,
) -> Viewer:
    """Start the viewer in the background. The arguments are those of `mvs-view`."""
    sources = sources_of(Path(stain), *(Path(each) if each else None for each in (he, analysis, out)))
    slides = _Slides(sources, model)
    # One slide of many may be broken, and the page then says so.
    if len(sources) == 1:
        slides.session(0)
    viewer = Viewer(slides, port)
    if browser:
        viewer.open_browser()
    return viewer
