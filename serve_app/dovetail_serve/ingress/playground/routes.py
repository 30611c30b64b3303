"""The playground, at `/`: the files of `page/` as one response, which needs no API key."""

import base64
import functools
import hashlib
from importlib import resources

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

router = APIRouter()

_SCRIPTS = (
    "api.js",
    "advice.js",
    "models.js",
    "tint.js",
    "inspector.js",
    "reply.js",
    "vault.js",
    "attachment.js",
    "tray.js",
    "storage.js",
    "chat.js",
)
"""These are joined into one module, so each may use what those before it define."""


def _read(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text("utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


@functools.cache
def _page() -> tuple[str, str]:
    """Build the HTML, and a policy that lets it run only its own code and reach only its server."""
    style = _read("style.css")
    script = "\n".join(map(_read, _SCRIPTS))
    html = _read("index.html").replace("<!-- style -->", f"<style>{style}</style>")
    html = html.replace("<!-- script -->", f'<script type="module">{script}</script>')
    policy = [
        "default-src 'none'",
        f"script-src {_digest(script)}",
        f"style-src {_digest(style)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # No string can be assigned as markup.
    ]
    return html, "; ".join(policy)


@router.get("/", include_in_schema=False)
async def playground() -> HTMLResponse:
    html, policy = _page()
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}
    return HTMLResponse(html, headers=headers)
