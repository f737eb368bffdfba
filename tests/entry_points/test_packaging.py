"""Every way in works, outside the checkout."""

import ast
import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from contextlib import closing

import pytest
from conftest import only_on
from harness import CACHED_CLI, MODULE, pythons
from harness.bundle import BUNDLE, copy_bundle
from harness.live import Live
from harness.model import shell, verdict
from harness.programs import stand_in
from harness.sandbox import Sandbox, write

import opencode_tools as tools

pytestmark = pytest.mark.slow

SOURCE = (*BUNDLE, "pyproject.toml", "README.md", "LICENSE")


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path / "a b ü")


@pytest.fixture(params=["oldest", "newest"])
def python(request):
    return getattr(pythons, request.param)() or pytest.skip(f"needs the {request.param} Python, which .ci/run fetches")


def tool(*command, **variables):
    """pip and pipx keep this machine's own settings, which say where packages come from."""
    done = subprocess.run(list(map(str, command)), env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def exercise(sandbox, cli):
    """Use the module and each data folder."""

    def output(*arguments):
        done = sandbox.run(*arguments, cli=cli)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    sounds = stand_in(sandbox, "afplay")
    sandbox.configure(notify=True, notifications={"ended": {"banner": False}})
    assert output("--version") == f"opencode-tools {tools.__version__}\n"
    assert "example: " in output("audit", "--help")
    assert json.loads(output("reviewer", "check", "--local", "--format", "json", "git status"))["rating"] == "safe"
    assert json.loads(output("audit", "--format", "json"))
    assert "afplay" in output("notify", "test", "ended")
    assert os.path.isfile(sounds()[0]["arguments"][0])
    output("install")
    assert all((sandbox.config / "opencode-tools" / name).is_file() for name in tools.bundle_files())
    output("uninstall")


def test_the_module_imports_only_the_standard_library():
    names = set()
    for node in ast.walk(ast.parse(MODULE.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
    deferred = [each._load() for each in vars(tools).values() if isinstance(each, tools.Deferred)]
    names.update(each.__name__ for each in deferred if isinstance(each, type(sys)))
    assert {"json", "asyncio", "urllib.request"} <= names
    for name in names:
        origin = importlib.util.find_spec(name).origin
        standard = tools.inside(origin, sysconfig.get_path("stdlib")) and "-packages" not in origin
        assert standard or origin in ("built-in", "frozen"), name


def test_a_read_only_bundle_works_on_each_python_without_warnings_and_is_left_as_it_is(sandbox, python):
    folder = sandbox.root / "bundle é"
    _, module = copy_bundle(folder)
    paths = [folder, *folder.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = list(map(tools.stamp, paths))  # root could write all the same
    try:
        exercise(sandbox, [python, "-S", "-W", "error::DeprecationWarning", "-W", "error::SyntaxWarning", module])
        assert list(map(tools.stamp, paths)) == before
    finally:
        for path in paths:
            path.chmod(0o755)


def test_the_lone_file_audits_names_what_it_lacks_and_imports_nothing_beside_it(sandbox, python):
    cli = copy_bundle(sandbox.project / "tools", ["opencode_tools.py"], python)
    for name in ("json", "argparse", "sqlite3"):
        write(sandbox.project / "tools" / f"{name}.py", "raise SystemExit(9)")
    write(sandbox.project / "opencode.json", {"permission": {"bash": {"ls *": "ask", "*": "allow"}}})
    lone, whole = ({**sandbox.json("audit", cli=each), "generatedAt": None} for each in (cli, None))
    assert lone == whole
    for words, folder in (("install", "prompts/"), ("reviewer check --local ls", "rules/")):
        done = sandbox.run(*words.split(), cli=cli)
        assert done.returncode == 1
        assert f"this needs the folder {folder} beside" in done.stderr


@pytest.mark.parametrize("python", ["oldest", only_on(2, "newest")], indirect=True)
def test_a_conversation_is_served_on_each_python(tmp_path, major, python):
    with closing(Live(tmp_path, major, install=False, serve=False)) as live:
        live.sandbox.run("install", cli=[python, *CACHED_CLI[1:]])
        live.configure(reviewer={"model": "mock/judge", "autoApprove": True, "autoApproveDelaySeconds": 0.1})
        live.model.answers["judge"] = verdict(True)
        live.serve()
        session = live.start(shell("touch made"))
        live.wait(lambda: [each["type"] for each in live.alerts(session)] == ["approved", "ended"], session, 60)
        assert os.readlink(f"/proc/{live.resident(session)}/exe") == os.path.realpath(python)
        assert not live.faults()


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """A wheel, built by way of the source archive, and a git URL."""
    builder = Sandbox(tmp_path_factory.mktemp("packages"))
    source = builder.root / "source"
    copy_bundle(source, SOURCE)
    for step in (["init"], ["add", "-A"], ["commit", "-m", "All"]):
        builder.git(*step, cwd=source)
    tool(sys.executable, "-m", "build", "--outdir", builder.root / "dist", source)
    return {"wheel": next((builder.root / "dist").glob("*.whl")), "git": "git+" + source.as_uri()}


def test_the_wheel_holds_the_one_module_and_its_data_and_needs_nothing(packages):
    with zipfile.ZipFile(packages["wheel"]) as wheel:
        names = {name.removeprefix("opencode-tools-data/") for name in wheel.namelist() if ".dist-info/" not in name}
        metadata = wheel.read(f"opencode_tools-{tools.__version__}.dist-info/METADATA").decode()
    assert names == set(tools.bundle_files())
    assert "Requires-Dist" not in metadata
    assert "Requires-Python: >=3.9" in metadata


def test_pip_gives_the_command_from_a_wheel(sandbox, packages):
    environment = sandbox.root / "environment"
    tool(sys.executable, "-m", "venv", "--without-pip", environment)
    tool(sys.executable, "-m", "pip", "--python", environment / "bin" / "python", "install", packages["wheel"])
    exercise(sandbox, [environment / "bin" / "opencode-tools"])


def test_pipx_gives_the_command_from_git_and_an_install_outlives_it(sandbox, packages, tmp_path_factory):
    """It hands the source to pip, so each kind of source needs only one of the two."""
    home = tmp_path_factory.getbasetemp() / "pipx"  # pipx does not support spaces here
    places = {"PIPX_HOME": str(home), "PIPX_BIN_DIR": str(sandbox.bin), "PIPX_MAN_DIR": str(home / "man")}
    tool(sys.executable, "-m", "pipx", "install", packages["git"], **places)
    exercise(sandbox, ["opencode-tools"])
    sandbox.run("install", cli=["opencode-tools"])
    tool(sys.executable, "-m", "pipx", "uninstall", "opencode-tools", **places)
    installed = sandbox.config / "opencode-tools"
    assert sandbox.json("status", cli=[(installed / "python").read_text(), installed / "opencode_tools.py"]) == []
