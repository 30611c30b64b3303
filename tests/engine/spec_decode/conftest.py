import pytest

from tests import tiny


class NoMatches:
    def propose(self, tokens, limit):
        return []


@pytest.fixture
def no_matches(monkeypatch):
    monkeypatch.setattr("dovetail_engine.spec_decode.speculator.SuffixDrafter", NoMatches)


@pytest.fixture(scope="package")
def with_head(tmp_path_factory):
    return {
        variant: tiny.add_mtp(tiny.save_model(tmp_path_factory.mktemp(variant), variant))
        for variant in tiny.HYBRIDS
    }
