"""`/openapi.json`, and Swagger UI at `/docs`, which loads nothing from elsewhere."""

import asyncio
from importlib import resources

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.responses import FileResponse, HTMLResponse, JSONResponse

from dovetail_serve.ingress.http.examples import with_examples

router = APIRouter()

_ASSETS = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png")

PATHS = ("/openapi.json", "/docs", *(f"/docs/{name}" for name in _ASSETS))


@router.get("/openapi.json")
async def description(http: Request) -> Response:
    described = await asyncio.to_thread(http.app.state.describe)
    fitted = await with_examples(described, http.app.state.catalog)
    return await asyncio.to_thread(JSONResponse, fitted)


@router.get("/docs")
async def page() -> Response:
    return HTMLResponse((resources.files(__package__) / "docs.html").read_text("utf-8"))


@router.get("/docs/{name}")
async def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    return FileResponse(str(resources.files("fastapi_swagger.resources") / name))
