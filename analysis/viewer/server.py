"""The web server. It listens on the loopback address, and answers only beneath a path that nobody can guess."""

import asyncio
import secrets
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import msgspec
from tornado import httpserver, web

from multivstain.analysis.viewer import requests
from multivstain.analysis.viewer.review import NeedsConsent
from multivstain.analysis.viewer.session import Session
from multivstain.errors import MvsError, in_words

LOOPBACK = "127.0.0.1"

_STATIC = Path(__file__).parent / "static"
_BOKEH_FILES = ("bokeh.min.js", "bokeh-api.min.js")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_MOST_REQUEST_BYTES = 4 * 2**20
_THREADS = 3
_HEADERS = {
    # Bokeh styles its own elements, and its icons and our pictures are addresses that hold their data.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# For each action: what it is asked with, what does it, and the type of its answer if that is not JSON.
_ACTIONS: dict[str, tuple[type, Callable[[Session, Any], Any], str | None]] = {
    "about": (requests.Nothing, Session.about, None),
    "state": (requests.Nothing, Session.state, None),
    "picture": (requests.Look, Session.picture, "image/jpeg"),
    "figure": (requests.Figure, Session.figure, "image/png"),
    "cell": (requests.Point, Session.cell, None),
    "threshold": (requests.Threshold, Session.threshold, None),
    "add-region": (requests.NewRegion, Session.add_region, None),
    "remove-region": (requests.OldRegion, Session.remove_region, None),
    "save": (requests.Saving, Session.save, None),
    "analyse": (requests.Saving, Session.analyse, None),
}


class Slides(Protocol):
    @property
    def names(self) -> list[str]: ...

    def session(self, index: int) -> Session: ...


class Server:
    """A browser is started with the path `ticket`, which serves once: other users can read a command's arguments."""

    def __init__(self, slides: Slides, port: int) -> None:
        self.token = secrets.token_urlsafe(24)
        self.ticket: str | None = secrets.token_urlsafe(24)
        self.slides = slides
        self.files = {path.name: path for path in _STATIC.iterdir()} | _bokeh_files()
        self.threads = ThreadPoolExecutor(_THREADS, "mvs-view")
        try:
            self._socket = socket.create_server((LOOPBACK, port))
        except (OSError, OverflowError) as error:
            raise MvsError(
                f"Cannot listen on port {port}: {error}.\nChoose another --port, or leave it out."
            ) from error
        self._socket.setblocking(False)
        self.address = f"http://{LOOPBACK}:{self._socket.getsockname()[1]}"

    async def serve(self, until: asyncio.Event) -> None:
        # The usual log would hold the token.
        application = web.Application([(r".*", _Handler, {"server": self})], log_function=lambda _: None)
        server = httpserver.HTTPServer(application, max_body_size=_MOST_REQUEST_BYTES)
        server.add_sockets([self._socket])
        await until.wait()
        server.stop()
        await server.close_all_connections()
        self.threads.shutdown(cancel_futures=True)


class _Handler(web.RequestHandler):
    def initialize(self, server: Server) -> None:
        self._server = server

    def set_default_headers(self) -> None:
        self.clear_header("Server")
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        server = self._server
        given, slash, self._path = self.request.path[1:].partition("/")
        if server.ticket and _is_secret(given, server.ticket):
            server.ticket = None
        elif not _is_secret(given, server.token):
            raise web.HTTPError(403)
        elif slash:
            return
        self.redirect(f"/{server.token}/")

    def write_error(self, status_code: int, **_: Any) -> None:
        self.finish()

    def get(self) -> None:
        if self._path == "slides":
            self._answer(self._server.slides.names)
            return
        path = self._server.files.get(self._path or "index.html")
        if path is None:
            raise web.HTTPError(404)
        self.set_header("Content-Type", f"{_TYPES[path.suffix]}; charset=utf-8")
        self.write(path.read_bytes())

    async def post(self) -> None:
        number, _, action = self._path.partition("/")
        slides = self._server.slides
        index = next((each for each in range(len(slides.names)) if str(each) == number), None)
        if index is None or action not in _ACTIONS:
            raise web.HTTPError(404)
        kind, method, content_type = _ACTIONS[action]

        def work() -> Any:
            return method(slides.session(index), msgspec.json.decode(self.request.body, type=kind))

        try:
            result = await asyncio.get_running_loop().run_in_executor(self._server.threads, work)
        except msgspec.DecodeError as error:
            self._answer(f"The request is malformed: {error}.\nReload the page.", 400)
        except Exception as error:  # The page shows any failure, and the other slides stay open.
            self._answer(in_words(error, slides.names[index]), 409 if isinstance(error, NeedsConsent) else 422)
        else:
            self._answer(result, content_type=content_type)

    def _answer(self, result: Any, status: int = 200, content_type: str | None = None) -> None:
        self.set_status(status)
        self.set_header("Content-Type", content_type or "application/json")
        self.write(result if content_type else msgspec.json.encode(result))


def _is_secret(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def _bokeh_files() -> dict[str, Path]:
    """Only Bokeh's JavaScript is needed, so the package is not imported."""
    bokeh = find_spec("bokeh")
    if bokeh is None:
        raise ModuleNotFoundError(name="bokeh")
    return {name: Path(str(bokeh.origin)).parent / "server/static/js" / name for name in _BOKEH_FILES}
