"""The viewer's web server. Every address starts with the token, and names slides and layers by number, never by path.

The token is not kept in a cookie, since a browser would send that to other users' ports on the same machine.
"""

import math
import secrets
import socket
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from pathlib import Path

import cv2
import orjson
import simplejpeg
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from xstatic.pkg import leaflet

from lobule.errors import UserError
from lobule.frame import Window
from lobule.viewer.slides import Collection, SlideView

HOST, TILE = "127.0.0.1", 256
# At zoom 0 a level-0 pixel fills a pixel of the screen, and each step doubles it.
NEAREST_ZOOM = 3
OPEN_SLIDES = 3
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    # Patients' tissue stays out of the browser's files.
    "Cache-Control": "no-store",
}


class Viewer:
    """A collection's server, which listens from the moment it is made, and answers once it is `run`.

    Args:
        port: On this machine's loopback address. With 0, any free one.
    """

    def __init__(self, collection: Collection, port: int) -> None:
        try:
            self._socket = socket.create_server((HOST, port))
        except OSError as error:
            raise UserError(f"port={port} is taken or not allowed. Give another, or leave it out.") from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port, token = self._socket.getsockname()[1], secrets.token_urlsafe(24)
        self.address = f"http://{HOST}:{self.port}/{token}/"
        # No log of requests, which would hold the token.
        self._server = uvicorn.Server(
            uvicorn.Config(_app(collection, token), log_config=None, access_log=False)
        )

    def run(self) -> None:
        """Answer requests until `stop` or Ctrl+C."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True


def _app(collection: Collection, token: str) -> Starlette:
    opened = lru_cache(OPEN_SLIDES)(lambda number: SlideView(collection, collection.rows[number]))

    def slide_of(request: Request) -> SlideView:
        if (number := request.path_params["slide"]) >= len(collection.rows):
            raise HTTPException(404)
        return opened(number)

    def cohort(_: Request) -> Response:
        columns = list(
            dict.fromkeys(name for row in collection.rows for name, cell in row.cells.items() if cell)
        )
        rows = [[row.cells.get(name, "") for name in columns] for row in collection.rows]
        return _json(title=collection.title, note=collection.note, columns=columns, rows=rows)

    def slide(request: Request) -> Response:
        view = slide_of(request)
        zooms = _farthest_zoom(view), NEAREST_ZOOM
        return _json(**view.case.extent._asdict(), mpp=view.case.slide.mpp, tile=TILE, zooms=zooms)

    def layers(request: Request) -> Response:
        view = slide_of(request)
        legends = [{"name": name, **layer.legend()} for name, layer in view.layers.items()]
        return _json(layers=legends, notes=view.notes)

    def pixels(request: Request) -> Response:
        view = slide_of(request)
        rgb = view.pixels(_window(view, request))
        return Response(simplejpeg.encode_jpeg(rgb, 88, colorsubsampling="444"), media_type="image/jpeg")

    def overlay(request: Request) -> Response:
        view = slide_of(request)
        if (layer := request.path_params["layer"]) >= len(view.layers):
            raise HTTPException(404)
        hidden = {int(place) for place in request.query_params.getlist("hide") if place.isdecimal()}
        bgra = cv2.cvtColor(view.overlay(layer, _window(view, request), hidden), cv2.COLOR_RGBA2BGRA)
        return Response(cv2.imencode(".png", bgra)[1].tobytes(), media_type="image/png")

    tile = "{closer:int}/{column:int}/{row:int}"
    routes = [
        Route("/cohort", cohort),
        Route("/slides/{slide:int}", slide),
        Route("/slides/{slide:int}/layers", layers),
        Route(f"/slides/{{slide:int}}/pixels/{tile}", pixels),
        Route(f"/slides/{{slide:int}}/layers/{{layer:int}}/{tile}", overlay),
        Mount("/leaflet", StaticFiles(directory=leaflet.BASE_DIR)),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ]
    return Starlette(
        routes=[Mount(f"/{token}", routes=routes)],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=partial(_guard, token))],
        exception_handlers=dict.fromkeys(
            (UserError, OSError), lambda _, error: PlainTextResponse(str(error), 422)
        ),
    )


async def _guard(token: str, request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
    given = request.scope["path"].removeprefix("/").partition("/")[0]
    if not secrets.compare_digest(given.encode(errors="replace"), token.encode()):
        return PlainTextResponse(
            "Open the whole address that `lobule view` printed. It is new at each start.", 403
        )
    response = await answer(request)
    response.headers.update(HEADERS)
    return response


def _json(**content: object) -> Response:
    return Response(orjson.dumps(content), media_type="application/json")


def _farthest_zoom(view: SlideView) -> int:
    """The zoom at which the whole slide fits in one tile."""
    return -max(0, math.ceil(math.log2(max(*view.case.extent[2:], 1) / TILE)))


def _window(view: SlideView, request: Request) -> Window:
    """The tile that an address names. `closer` counts the steps of zoom from the farthest."""
    closer, column, row = (request.path_params[name] for name in ("closer", "column", "row"))
    if (zoom := _farthest_zoom(view) + closer) > NEAREST_ZOOM:
        raise HTTPException(404)
    whole = view.case.extent.window(2.0**-zoom)
    if column * TILE >= whole.width or row * TILE >= whole.height:
        raise HTTPException(404)
    return whole.part(column * TILE, row * TILE, TILE, TILE)
