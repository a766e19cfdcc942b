"""The live page: static files that poll the router's own reports."""

from collections.abc import Iterator
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

_FILES = {
    "/": ("index.html", "text/html"),
    "/live/page.js": ("page.js", "text/javascript"),
    "/live/page.css": ("page.css", "text/css"),
}
PATHS = frozenset(_FILES)
# Workers' messages are shown on the page, so it may run nothing but its own script.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:",
    "Cache-Control": "no-cache",
}


def routes() -> Iterator[web.RouteDef]:
    return (web.get(path, _serving(*file)) for path, file in _FILES.items())


def _serving(name: str, content_type: str) -> Handler:
    text = files(__name__).joinpath(name).read_text(encoding="utf-8")

    async def serve(_: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type, headers=_HEADERS)

    return serve
