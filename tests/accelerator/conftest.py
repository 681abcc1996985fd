"""The tests of this directory run in one other process, which has the simulated accelerator.

Their arguments are pickled, so a fixture here gives only plain values, such as a path.
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from tests.accelerator import simulator


@pytest.fixture(scope="package", autouse=True)
def accelerator_process():
    with ProcessPoolExecutor(1, get_context("spawn"), simulator.install) as process:
        yield process


def pytest_pyfunc_call(pyfuncitem):
    test, values = pyfuncitem.obj, pyfuncitem.funcargs
    names = test.__code__.co_varnames[: test.__code__.co_argcount]
    values["accelerator_process"].submit(test, *(values[name] for name in names)).result()
    return True
