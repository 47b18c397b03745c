"""Sends each test that takes a `group` or a `grid` to the pool of ranks, where its body runs on all of them, and
leaves to `make soak` the cases that repeat another."""

import inspect
import os
import re

import pytest

from harness import DEVICE, GRIDS, STAND_INS
from harness.background import Background
from harness.pool import Pool

POOL, BACKGROUND = Pool(), Background()
MANY_RANKS = 6
DEFAULT_TRANSPORT = "c10d" if DEVICE == "cuda" else "peer"
os.environ["FUSEDTP_TUNING"] = "off"  # the developer's own file must not steer the tests


# Slow cases that are left to `make soak`, as patterns of a test's name and parameters.
SLOW = (
    r"training_equals_dense.*(2\.5d-2x2x2-llama|3d-1x2x2-(gpt2|vit))",
    r"recomputation_with_dropout_and_changing_batches.*(3d|wrapper-2d)",
    r"test_lora\[.*(3d-1x2x2|vit-2d-4)",
    r"(test_generation|loss_on_sharded_logits|other_ways_in_and_out|random_mixtures_of_shards\w+)\[.*3d-1x2x2",
    r"test_other_grids\[.*(gpt_neox|olmo2-3d)",
    r"test_fully_shard\[.*8-2d",
    r"fully_shard_gets_every_gradient.*-linears-",
    r"compile_with_no_graph_break.*aot_eager",
    r"random_networks_equal_dense\[c10d-10-[23]d",
    r"(examples_train_with_the_dense_losses|from_safetensors_onto\w+)\[.*3d-2x3x1",
    r"(positions_of_batch_one_broadcast|stock_embedding_calls_under_intercept).*2x2x2",
    r"trainer_logs_what_one_dense_process_does.*2d-4",
    r"ctrl_c_leaves_no_process\w+\[c10d",
    r"two_nodes_under_torchrun|benchmarks_on_the_emulated_link",
)


def rank_counts(text):
    fewest, _, most = text.partition("-")
    return range(int(fewest), int(most or fewest) + 1)


def pytest_addoption(parser):
    parser.addoption("--ranks", type=rank_counts, help="only the tests on so many ranks, as in 4 or 0-3 (0: no pool)")
    parser.addoption(
        "--transport", action="append", help="for the tests on ranks; may be repeated (default: FUSEDTP_TRANSPORT)"
    )
    parser.addoption("--gpu", action="store_true", help="fail if torch sees no GPU, rather than test the CPU")
    parser.addoption("--seconds", type=float, help="how long a test on ranks may take, unless it says so itself")
    parser.addoption("--report-at-once", action="store_true", help="print each failure as it happens")


class ReportAtOnce:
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
def transport(request):
    return getattr(request, "param", os.environ.get("FUSEDTP_TRANSPORT", "auto"))


def pytest_generate_tests(metafunc):
    if (transports := metafunc.config.getoption("transport")) and {"group", "grid"} & set(metafunc.fixturenames):
        metafunc.parametrize("transport", transports, indirect=True)


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _marked(item, name):
    return item.get_closest_marker(name) is not None


def _ranks(item):
    parameters = _parameters(item)
    return GRIDS[parameters["grid"]][0] if "grid" in parameters else parameters.get("group", 0)


def _world(item):
    return _ranks(item), _parameters(item).get("transport", "") if _ranks(item) else ""


def _on_a_second_transport(item):
    return DEFAULT_TRANSPORT in (item.config.getoption("transport") or ()) and _world(item)[1] not in (
        "",
        DEFAULT_TRANSPORT,
    )


def _case(item, **changes):
    return item.function, repr(_parameters(item) | changes)


def _repeats(item, cases):
    """Whether others among `cases` take the same paths: on the default transport, or on smaller grids."""
    smoke = _marked(item, "smoke")
    if _on_a_second_transport(item) and (_ranks(item) >= MANY_RANKS or (_marked(item, "once") and not smoke)):
        return True
    smaller = STAND_INS.get(_parameters(item).get("grid"), ())
    return bool(smaller) and not smoke and all(_case(item, grid=name) in cases for name in smaller)


@pytest.hookimpl(tryfirst=True)  # before -m looks at the markers
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if not (_marked(item, "soak") and _on_a_second_transport(item))]
    cases = {_case(item) for item in items if _ranks(item) and not _marked(item, "soak")}
    for item in items:
        if _repeats(item, cases) or re.search("|".join(SLOW), item.name):
            item.add_marker(pytest.mark.soak)
        if _marked(item, "gpu") and DEVICE != "cuda":
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    if counts := config.getoption("ranks"):
        items[:] = [item for item in items if _ranks(item) in counts]
    items.sort(key=lambda item: (_marked(item, "background"), _world(item)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if not session.config.getoption("collectonly") and not session.testsfailed:
        for item in session.items:
            if _marked(item, "background"):
                BACKGROUND.start(item.nodeid, item.function, _parameters(item))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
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
    if failures := POOL.run(_ranks(pyfuncitem), pyfuncitem.funcargs["transport"], function, arguments):
        rank, failure = next(iter(failures.items()))
        pytest.fail(f"failed on ranks {sorted(failures)}; first on rank {rank}:\n{failure}", pytrace=False)
    return True


def pytest_sessionfinish():
    POOL.stop()
    POOL.folder.cleanup()
    BACKGROUND.stop()
