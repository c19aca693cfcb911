import pytest

from lanework.engine.device.hardware import using_cores


@pytest.fixture(autouse=True)
def one_core(repeatable_kernels):
    """A CPU kernel's rounding depends on its thread count, and Adam magnifies that."""
    with using_cores(1):
        yield
