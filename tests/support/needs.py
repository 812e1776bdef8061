import os

import pytest


def unavailable(reason):
    """Skip a test that cannot run here, or fail it in CI, where everything must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
