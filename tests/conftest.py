import functools

import pytest

from tests import tiny

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

try:
    from hypothesis import HealthCheck, settings
except ImportError:  # The GPU tests run without it.
    pass
else:
    slow = [HealthCheck.too_slow, HealthCheck.function_scoped_fixture]
    settings.register_profile(
        "dovetail", derandomize=True, deadline=None, database=None, suppress_health_check=slow
    )
    settings.load_profile("dovetail")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in `tiny.VARIANTS`."""
    return functools.cache(
        lambda variant="llama": tiny.save_model(tmp_path_factory.mktemp(variant), variant)
    )


@pytest.fixture(scope="session")
def smollm2():
    """The folder of the real model."""
    from dovetail_engine.model.files import ModelFiles

    return ModelFiles(SMOLLM2).fetch_weights()
