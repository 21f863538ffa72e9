import asyncio
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from asyncgert import compiling

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    if sys.platform == "win32":
        return {"asyncio": asyncio.new_event_loop}
    import uvloop

    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`make test` runs the suite compiled, and then `-m "interpreted or both_ways"` on the source."""
    folders = {Path(__file__).parent / name.split(".")[1] for name in compiling.modules()}
    for item in items:
        if item.path.parent in folders:
            item.add_marker("both_ways")
    if compiling.is_compiled():
        config.hook.pytest_deselected(
            items=[item for item in items if item.get_closest_marker("interpreted")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("interpreted")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") == "true" and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"Under CI=true only a missing GPU may skip a test: {report.longrepr}"
    return report


@pytest.fixture(scope="module")
def dask_client():
    from distributed import Client, LocalCluster

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    scheduler = {"dashboard_address": "127.0.0.1:0"}  # it serves HTTP even without a dashboard
    with LocalCluster(**options, scheduler_kwargs=scheduler) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def dask_pool(dask_client):
    return dask_client.get_executor()
