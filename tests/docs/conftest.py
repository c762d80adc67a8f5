from tests.run.conftest import exact_unless_marked  # noqa: F401
