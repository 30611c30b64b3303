"""A server with no key is not opened to others unless its user asks for that."""

import re
from unittest.mock import Mock

import pytest
import yaml
from pydantic import SecretStr

from dovetail_serve import app as build_app
from dovetail_serve.cluster import joining, ray_compat
from dovetail_serve.settings import SettingsError
from tests.serve.running import ROOT


@pytest.fixture
def built(monkeypatch):
    """Gives the settings that the builder ends with, where Serve listens on all interfaces."""

    def built(yaml_file=False, heads_key=None, **args):
        monkeypatch.setattr(joining, "connect", Mock())
        monkeypatch.setattr(joining, "listen_on", Mock())
        monkeypatch.setattr(joining, "key_of_the_head", lambda: heads_key)
        monkeypatch.setattr(ray_compat, "in_worker", lambda: yaml_file)
        monkeypatch.setattr(ray_compat, "application_configs", list)
        monkeypatch.setattr(ray_compat, "http_address", lambda: ("0.0.0.0", 8000))
        monkeypatch.setitem(build_app.__globals__, "build", lambda settings, **_: settings)
        return build_app({"model": "m"} | args)

    return built


def test_a_keyless_server_does_not_join_a_serve_that_listens_beyond_loopback(built):
    with pytest.raises(SettingsError, match=r"listens on 0\.0\.0\.0.*DOVETAIL_API_KEY"):
        built()
    assert built(api_key="k").api_key.get_secret_value() == "k"
    assert built(host="0.0.0.0").api_key is None


def test_a_serve_yaml_cannot_outrank_a_variable_that_asks_for_loopback(built, monkeypatch):
    assert built(yaml_file=True).api_key is None
    monkeypatch.setenv("DOVETAIL_HOST", "127.0.0.1")
    with pytest.raises(SettingsError, match=r"not on 127\.0\.0\.1"):
        built(yaml_file=True)


def test_a_serve_yaml_that_is_built_on_a_node_with_no_key_gets_the_heads(built):
    assert built(yaml_file=True, heads_key=SecretStr("k")).api_key.get_secret_value() == "k"


def test_no_command_in_the_docs_or_examples_opens_a_port_without_a_key():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    blocks = [b for page in pages for b in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)]
    blocks += [file.read_text() for file in ROOT.glob("examples/*.yaml")]
    keyless = "\n".join(block for block in blocks if not re.search("(?i)api[-_]key", block))
    assert not re.findall(r".*(?:HA_PROXY|0\.0\.0\.0).*", keyless)
    files = re.findall(r"serve (?:run|deploy) (\S+\.yaml)", keyless)
    assert files
    for file in files:
        assert yaml.safe_load((ROOT / file).read_text())["http_options"]["host"] == "127.0.0.1"
