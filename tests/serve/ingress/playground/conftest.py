import pytest

from dovetail_serve.ingress.playground.routes import _page


@pytest.fixture
def offline_page(browser):
    """A tab that gets the playground from any address. Errors and policy violations fail it."""
    html, policy = _page()
    headers = {"Content-Type": "text/html", "Content-Security-Policy": policy}
    faults = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        page.route("**", lambda route: route.fulfill(body=html, headers=headers))
        yield page
    assert not faults
