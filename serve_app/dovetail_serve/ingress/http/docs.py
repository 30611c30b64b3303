"""`/openapi.json`, and Swagger UI at `/docs`, which loads nothing from elsewhere."""

from importlib import resources

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.responses import FileResponse, JSONResponse

router = APIRouter()

_ASSETS = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png")

PATHS = ("/openapi.json", "/docs", *(f"/docs/{name}" for name in _ASSETS))


@router.get("/openapi.json")
def description(http: Request) -> Response:
    return JSONResponse(http.app.state.describe())


@router.get("/docs")
async def page() -> Response:
    # Relative addresses, so that the page also works behind a proxy's prefix.
    script, style, icon = (f"docs/{name}" for name in _ASSETS)
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Dovetail API",
        swagger_js_url=script,
        swagger_css_url=style,
        swagger_favicon_url=icon,
        swagger_ui_parameters={"validatorUrl": None, "defaultModelsExpandDepth": 0},
    )


@router.get("/docs/{name}")
async def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    return FileResponse(str(resources.files("fastapi_swagger.resources") / name))
