from hypothesis import HealthCheck, settings

settings.register_profile(
    "dovetail",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("dovetail")
