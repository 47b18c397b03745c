"""Runs the body of each test that takes a `group` or a `grid` on every rank of a pool of processes, and each test that
is marked `background` beside the others. docs/testing.md describes the options."""

import inspect
import os

import pytest

from support import DEFAULT_TRANSPORT, DEVICE, GRIDS, OTHER_TRANSPORT, soak
from support.background import Background
from support.pool import Pool

POOL, BACKGROUND = Pool(), Background()
os.environ["FUSEDTP_TUNING"] = "off"  # the developer's own tuning file must not steer the tests


def rank_counts(text):
    fewest, _, most = text.partition("-")
    return range(int(fewest), int(most or fewest) + 1)


def pytest_addoption(parser):
    parser.addoption("--ranks", type=rank_counts, help="only the tests on so many ranks, as in 4 or 0-3 (0: no pool)")
    parser.addoption(
        "--transport",
        action="append",
        choices=["c10d", "peer"],
        help="run every test on ranks over this transport, and over no other; may be repeated",
    )
    parser.addoption("--gpu", action="store_true", help="fail if torch sees no GPU, rather than test the CPU")
    parser.addoption("--seconds", type=float, help="how long a test on ranks may take, unless it says so itself")
    parser.addoption("--report-at-once", action="store_true", help="print each failure as it happens")


class ReportAtOnce:
    """Prints each traceback when its test fails, so that the log of a run that is cut off still holds it."""

    def __init__(self, config):
        self.plugins = config.pluginmanager

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self.plugins.get_plugin("terminalreporter")
            terminal.write_sep("_", report.nodeid)
            terminal.write("\n".join([report.longreprtext, *(text for _, text in report.sections), ""]), flush=True)

    pytest_collectreport = pytest_runtest_logreport


def pytest_configure(config):
    if config.getoption("gpu") and DEVICE != "cuda":
        raise pytest.UsageError("--gpu: expected torch to see a GPU")
    if config.getoption("report_at_once"):
        config.pluginmanager.register(ReportAtOnce(config))


@pytest.fixture(autouse=True)
def transport():
    """Lets a test be parametrized by `transport` although its function has no such argument."""


def pytest_generate_tests(metafunc):
    """Gives a `transport` parameter to each test on ranks that does not list its transports itself."""
    test = metafunc.definition
    if not {"group", "grid"} & set(metafunc.fixturenames):
        return
    if any("transport" in mark.args[0] for mark in test.iter_markers("parametrize")):
        return
    transports = [DEFAULT_TRANSPORT] if _marked(test, "soak") else [DEFAULT_TRANSPORT, soak(OTHER_TRANSPORT)]
    metafunc.parametrize("transport", metafunc.config.getoption("transport") or transports)


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _marked(item, name):
    return item.get_closest_marker(name) is not None


def _ranks(item):
    """How many ranks of the pool the test runs on, or 0 if it runs in pytest's own process."""
    parameters = _parameters(item)
    return GRIDS[parameters["grid"]][0] if "grid" in parameters else parameters.get("group", 0)


def _transport(item):
    return _parameters(item)["transport"] if _ranks(item) else ""


def pytest_collection_modifyitems(config, items):
    for item in items:
        if _marked(item, "gpu") and DEVICE != "cuda":
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    if counts := config.getoption("ranks"):
        items[:] = [item for item in items if _ranks(item) in counts]
    if transports := config.getoption("transport"):
        items[:] = [item for item in items if not _ranks(item) or _transport(item) in transports]
    # In this order the pool makes each process group once, and the background tests have the longest time to finish.
    items.sort(key=lambda item: (_marked(item, "background"), _ranks(item), _transport(item)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if not session.config.getoption("collectonly") and not session.testsfailed:
        for item in session.items:
            if _marked(item, "background"):
                BACKGROUND.start(item.nodeid, item.function, _parameters(item))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Returns True if the test ran in other processes, and None to let pytest call it in this one."""
    if _marked(pyfuncitem, "background"):
        if failure := BACKGROUND.failure(pyfuncitem.nodeid):
            pytest.fail(failure, pytrace=False)
        return True
    if not _ranks(pyfuncitem):
        return None
    function = pyfuncitem.function
    if seconds := pyfuncitem.config.getoption("seconds"):
        function.seconds = getattr(function, "seconds", seconds)
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(function).parameters}
    if failures := POOL.run(_ranks(pyfuncitem), _transport(pyfuncitem), function, arguments):
        rank, failure = next(iter(failures.items()))
        pytest.fail(f"failed on ranks {sorted(failures)}; first on rank {rank}:\n{failure}", pytrace=False)
    return True


def pytest_sessionfinish():
    POOL.stop()
    POOL.folder.cleanup()
    BACKGROUND.stop()
