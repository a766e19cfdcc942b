from e2e.suite.conftest import release

__all__ = ["release"]
