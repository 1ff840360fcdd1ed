"""Runs this folder's `hosts` tests side by side, since they mostly wait. They take no fixtures."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

_AT_ONCE = 6
_outcomes = {}


def _is_ours(item):
    is_quick = item.get_closest_marker("hosts") and not item.get_closest_marker("slow")
    return is_quick and item.path.parent == Path(__file__).parent


def _call(item):
    item.function(**(item.callspec.params if hasattr(item, "callspec") else {}))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not _is_ours(pyfuncitem):
        return None
    if not _outcomes:
        pool = ThreadPoolExecutor(_AT_ONCE)
        items = filter(_is_ours, pyfuncitem.session.items)
        _outcomes.update({item: pool.submit(_call, item) for item in items})
    _outcomes[pyfuncitem].result()
    return True


def pytest_sessionfinish():
    for outcome in _outcomes.values():
        outcome.cancel()
