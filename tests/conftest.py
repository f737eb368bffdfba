import gc
import json
import os
import shutil

import pytest
from harness import binaries, bytecode, head_start
from harness.faults import Faults
from harness.gates import Gates
from harness.live import Live
from harness.model import ScriptedModel
from harness.sandbox import Sandbox

import opencode_tools as tools


def need(*programs):
    """Skip a test that lacks a system program, and name it."""
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")


def only_on(major, *values, **options):
    """A case of a parametrized test that one major is enough for."""
    return pytest.param(*values, marks=pytest.mark.only_on(major), **options)


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(major): tests our own logic, where other tests cover each host's part")
    Sandbox.head_start = head_start.give
    bytecode.reuse(tools)


def is_on_its_major(item):
    return all(mark.args == (item.callspec.params["major"],) for mark in item.iter_markers("only_on"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files that start OpenCode go first, so that the short ones can keep every worker busy to the end."""
    items[:] = filter(is_on_its_major, items)
    hosted = {item.path for item in items if item.get_closest_marker("host")}
    items.sort(key=lambda item: item.path not in hosted)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all the tests


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("FAIL_ON_SKIP") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def fail_on_faults():
    found = [f"{faults.home}: {each}" for faults in Faults.watched for each in faults.take_unexpected()]
    if found:
        advice = "If the test provokes this on purpose, say so with sandbox.faults.expect(pattern)."
        pytest.fail("\n".join([*found, advice]), pytrace=False)


@pytest.fixture(autouse=True)
def no_faults():
    """Being automatic, it is set up before the test's own fixtures, and so checks after they have closed."""
    yield
    fail_on_faults()


@pytest.fixture
def tmp_path(tmp_path):
    """The folder of a test that passed is deleted, so the logs in it are checked first."""
    yield tmp_path
    fail_on_faults()


@pytest.fixture(autouse=True, scope="module")
def no_faults_as_shared_fixtures_close():
    yield
    try:
        fail_on_faults()
    finally:
        Faults.watched.clear()


@pytest.fixture(scope="module", params=[pytest.param(n, id=f"{n}.x", marks=pytest.mark.host) for n in (1, 2)])
def major(request):
    need("rg")
    if not binaries.location(request.param).exists():
        pytest.skip(f"needs OpenCode {request.param}.x, which `make test` fetches")
    return request.param


@pytest.fixture
def first_run(monkeypatch):
    """OpenCode as just installed, with its own list of models. It acts on the sandboxes that are made after it."""
    monkeypatch.setattr(Sandbox, "head_start", head_start.tune)


@pytest.fixture
def model():
    scripted = ScriptedModel()
    yield scripted
    scripted.close()


@pytest.fixture
def sandbox(tmp_path):
    """A home and a git project for running the command line, with no OpenCode."""
    return Sandbox(tmp_path)


@pytest.fixture
def inside(sandbox, monkeypatch):
    """The same sandbox, as this process's own environment and folder, for calling the module directly."""
    for name in set(os.environ) - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, value in sandbox.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(sandbox.project)
    return sandbox


@pytest.fixture
def gates(sandbox, model):
    """A project for `review` and `verify`, whose models are behind an endpoint."""
    return Gates(sandbox, model)


@pytest.fixture
def hosted_gates(tmp_path, major, model):
    """The same, with the models behind a real OpenCode."""
    sandbox = Sandbox(tmp_path, major)
    if major == 1 and Sandbox.head_start is head_start.give:
        head_start.spare_npm(sandbox.state / "private/opencode")
    return Gates(sandbox, model)


@pytest.fixture
def audit(inside, capsys):
    """Run `audit` in this process, and return its JSON."""

    def run(*arguments):
        assert tools.dispatch(["audit", *map(str, arguments), "--format", "json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="module")
def shared_live(request, major, tmp_path_factory):
    """A test file may set OPENCODE to further arguments for Live."""
    live = Live(tmp_path_factory.mktemp("live"), major, **getattr(request.module, "OPENCODE", {}))
    try:
        yield live.warm_up()
    finally:
        live.close()


@pytest.fixture
def live(shared_live):
    shared_live.reset()
    return shared_live
