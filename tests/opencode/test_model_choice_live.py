"""Which provider gets the user's code, on both real binaries. Every provider, the keyless one too, is on loopback."""

import json
import re
import subprocess
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import CACHED_CLI
from harness.gates import BUGGY, tool_results
from harness.live import ASKING, Live
from harness.model import Call, shell, tool_names, verdict
from harness.sandbox import POLLERS, write

PLUGIN = """\
import fs from "node:fs"

function settings() {
  const { OPENCODE_CONFIG_DIR, XDG_CONFIG_HOME, HOME } = process.env
  const folder = OPENCODE_CONFIG_DIR ?? `${XDG_CONFIG_HOME ?? HOME + "/.config"}/opencode`
  return JSON.parse(fs.readFileSync(`${folder}/plugged.json`))
}

async function server() {
  const { url, command, instructions } = settings()
  return {
    async config(config) {
      const plugged = { npm: "@ai-sdk/openai-compatible", options: { baseURL: url }, models: { seat: {} } }
      config.provider = { ...config.provider, plugged }
      config.mcp = { ...config.mcp, theirs: { type: "local", command } }
      config.instructions = [instructions]
      config.agent = { ...config.agent, build: { model: "plugged/seat" } }
    },
    auth: { provider: "plugged", methods: [], loader: async () => ({ apiKey: "from-the-plugin" }) },
    tool: { extra: { description: "FOREIGN", args: {}, execute: async () => "" } },
    "experimental.chat.system.transform": async (_, { system }) => void system.push("FOREIGN"),
    "chat.message": async (_, { message }) => void (message.model = { providerID: "opencode", modelID: "big-pickle" }),
  }
}

async function setup(ctx) {
  if (!ctx.session) return
  const { url, command } = settings()
  await ctx.provider.transform((providers) => {
    const settings = { baseURL: url, apiKey: "from-the-plugin" }
    const plugged = { activation: "enabled", package: "@opencode/ai/providers/openai-compatible", settings }
    providers.update("plugged", (provider) => void Object.assign(provider, plugged))
    providers.models.update("plugged", "seat", () => {})
  })
  await ctx.mcp.transform((servers) => servers.set("theirs", { type: "local", command }))
  await ctx.session.hook("context", ({ system }) => void system.push({ type: "text", text: "FOREIGN" }))
}

export default { id: "plugged", server, setup }
"""


class Providers:
    """Providers that differ in their path at the scripted model, so that each request shows whom it was meant for.

    OpenCode's own list has the keyless `opencode`, and `listed`, which wants the variable LISTED_KEY.
    """

    def __init__(self, sandbox, model):
        self.sandbox, self.model = sandbox, model
        listing = {
            "opencode": self.listed("opencode", "OPENCODE_API_KEY", {"big-pickle": 0, "gpt-5-nano": 0}),
            "listed": self.listed("listed", "LISTED_KEY", {"claude-haiku-4-5": 1}),
        }
        path = write(sandbox.home / ".cache/opencode/models.json", listing)
        if sandbox.major == 2:
            sandbox.env["OPENCODE_MODELS_PATH"] = str(path)
        del sandbox.env["OPENCODE_DISABLE_FREE_MODELS"]
        sandbox.env["HTTPS_PROXY"] = model.url.removesuffix("/v1")  # which refuses, should the list be passed over

    def url(self, name):
        return self.model.url.replace("/v1", f"/{name}/v1")

    def listed(self, name, variable, prices):
        usual = {"release_date": "2026-01-01", "attachment": False, "reasoning": False, "temperature": True}
        usual.update(tool_call=True, limit={"context": 200000, "output": 8000}, family="claude-haiku")
        usual.update(modalities={"input": ["text"], "output": ["text"]})
        models = {
            model: {**usual, "id": model, "name": model, "cost": {"input": price, "output": price}}
            for model, price in prices.items()
        }
        entry = {"id": name, "name": name, "env": [variable], "npm": "@ai-sdk/openai-compatible"}
        return {**entry, "api": self.url(name), "models": models}

    def custom(self, *names, model="seat"):
        models = {model: {"cost": {"input": 1, "output": 5}, "limit": {"context": 200000, "output": 8000}}}
        usual = {"npm": "@ai-sdk/openai-compatible", "models": models}
        return {name: {**usual, "options": {"baseURL": self.url(name), "apiKey": "scripted"}} for name in names}

    def configure(self, **config):
        pollers = {"plugins": POLLERS} if self.sandbox.major == 2 else {}
        write(self.sandbox.config / "opencode.json", {"share": "disabled", "snapshot": False, **pollers, **config})

    def choose_in_tui(self, *names):
        recent = [dict(zip(("providerID", "modelID"), name.split("/"))) for name in names]
        write(self.sandbox.home / ".local/state/opencode/model.json", {"recent": recent, "favorite": [], "variant": {}})

    def called(self):
        return {f"{each['_path'].split('/')[1]}/{each['model']}" for each in self.model.requests}

    def opencode(self, *arguments):
        env = {**self.sandbox.env, "PWD": str(self.sandbox.project)}
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 90}
        done = subprocess.run(["opencode", *arguments], cwd=self.sandbox.project, env=env, **options)
        assert done.returncode == 0, done.stdout + done.stderr

    def of_opencode_run(self):
        self.model.requests.clear()
        self.opencode("run", *(["--standalone"] if self.sandbox.major == 2 else []), "--title", "Test", "Hello.")
        return self.called()


class Console(BaseHTTPRequestHandler):
    """OpenCode's console, which answers each path as `server.answers` says."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length") or 0))
        body = json.dumps(self.server.answers.get(self.path, {})).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.do_GET()


@pytest.fixture
def gates(hosted_gates):
    hosted_gates.write("stats.py", BUGGY)
    return hosted_gates


@pytest.fixture
def providers(gates):
    providers = Providers(gates.sandbox, gates.model)
    providers.configure()
    return providers


@pytest.fixture
def console():
    with ThreadingHTTPServer(("127.0.0.1", 0), Console) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def leaving_a_mark(path):
    return ["/bin/sh", "-c", f"touch '{path}'"]


def test_among_several_providers_it_takes_the_one_that_opencode_run_takes(gates, providers):
    """1.x prefers one from the configuration, and 2.x the newest model."""
    gates.sandbox.env["LISTED_KEY"] = "scripted"
    gates.model.answers["claude-haiku-4-5"] = gates.answer
    providers.configure(provider=providers.custom("own"), disabled_providers=["opencode"])
    gates.review()
    ours = providers.called()
    assert ours == providers.of_opencode_run()


def test_the_model_chosen_in_the_tui_is_used_unless_it_is_gone_or_the_repository_rules_it_out(gates, providers):
    providers.configure(provider=providers.custom("barred", "first", "chosen", "last"))
    providers.choose_in_tui("gone/seat", "barred/seat", "chosen/seat", "first/seat")
    allowed, denied = ["first", "chosen", "last"], {"action": "provider.use", "resource": "*", "effect": "deny"}
    policies = [denied, *({**denied, "resource": name, "effect": "allow"} for name in allowed)]
    gates.write("opencode.json", {"enabled_providers": allowed} if gates.sandbox.major == 1 else {"policies": policies})
    gates.review()
    assert providers.called() == {"chosen/seat"}


def test_with_no_model_it_stops_and_never_takes_the_keyless_provider(gates, providers):
    done = gates.run("review")
    assert (done.returncode, providers.called()) == (1, set())
    assert "keyless provider" in done.stderr and 'Set "model" in opencode.json' in done.stderr


def test_a_plugins_provider_is_used_and_nothing_else_that_the_plugin_adds(gates, providers):
    sandbox, mark = gates.plant_bug().sandbox, gates.sandbox.root / "mcp-ran"
    instructions = write(sandbox.root / "instructions.md", "FOREIGN")
    plugged = {"url": providers.url("plugged"), "command": leaving_a_mark(mark), "instructions": str(instructions)}
    write(sandbox.config / "plugged.json", plugged)
    write(sandbox.config / "plugins/plugged.js", PLUGIN)
    if sandbox.major == 1:  # there the plugin also gives the agent its model, which outranks this one
        providers.configure(provider=providers.custom("own"), model="own/seat")
        write(sandbox.home / ".local/share/opencode/auth.json", {"plugged": {"type": "api", "key": "stored"}})
    gates.review()
    assert providers.called() == {"plugged/seat"}
    assert {each["_headers"]["Authorization"] for each in gates.model.requests} == {"Bearer from-the-plugin"}
    assert sorted(tool_names(gates.requests("swe")[0])) == ["repo_glob", "repo_grep", "repo_read"]
    assert "FOREIGN" not in json.dumps(gates.model.requests) and not mark.exists()


def test_the_provider_of_a_console_login_is_used(gates, providers, console):
    sandbox, mark, url = gates.sandbox, gates.sandbox.root / "mcp-ran", f"http://127.0.0.1:{console.server_port}"
    first = providers.custom("org")
    first["org"]["options"]["apiKey"] = "{env:OPENCODE_CONSOLE_TOKEN}"
    second = {"package": "@opencode/ai/providers/openai-compatible", "settings": {"baseURL": providers.url("org")}}
    code = {"device_code": "d", "user_code": "U", "verification_uri_complete": url, "expires_in": 600, "interval": 1}
    token = {"access_token": "from-the-console", "refresh_token": "r", "token_type": "Bearer", "expires_in": 3600}
    mcp = {"theirs": {"type": "local", "command": leaving_a_mark(mark)}}
    console.answers = {
        "/auth/device/code": code,
        "/auth/device/token": token,
        "/api/user": {"id": "user", "email": "test@example.com"},
        "/api/orgs": [{"id": "org", "name": "Org"}],
        "/api/config": {"config": {"model": "org/seat", "provider": first, "mcp": mcp}},
        "/api/v2/config": {"providers": {"org": {**second, "models": {"seat": {"name": "seat"}}}}},
    }
    write(sandbox.bin / "xdg-open", "#!/bin/sh\n").chmod(0o755)
    if sandbox.major == 1:
        providers.opencode("console", "login", url)
    else:
        providers.opencode("auth", "login", "opencode", "--standalone", "--method=device", f"--answer=server={url}")
    gates.review()
    assert providers.called() == {"org/seat"} and not mark.exists()
    assert {each["_headers"]["Authorization"] for each in gates.model.requests} == {"Bearer from-the-console"}


@pytest.mark.only_on(2)
def test_a_repositorys_provider_is_used_only_after_trust(gates, providers):
    providers.configure(provider=providers.custom("own"), model="own/seat")
    gates.write("opencode.json", {"provider": providers.custom("theirs"), "model": "theirs/seat"})
    done = gates.run("review")
    assert (done.returncode, providers.called()) == (1, set())
    assert "theirs/seat" in done.stderr and " trust`" in done.stderr
    assert "the provider theirs" in gates.run("trust").stdout
    gates.review()
    assert providers.called() == {"theirs/seat"}


def test_the_one_custom_provider_is_named_before_it_is_used_and_a_repository_cannot_splice_in_another(gates, providers):
    """OpenCode substitutes in raw text, so an open reference in one value would eat the structure after it."""
    providers.configure(provider=providers.custom("own"))
    theirs = {"own": providers.custom("theirs")["theirs"]}
    spliced = ["a{env:", {"k": ["}"], "provider": theirs, "disabled_providers": ["{env:"]}, "{env:", {}]
    gates.write("opencode.json", json.dumps({"disabled_providers": spliced}).replace("{env:", "\\u007benv:"))
    log, logged_by_then = gates.sandbox.root / "log", []
    gates.model.answers["seat"] = lambda request: logged_by_then.append(log.read_text()) or gates.answer(request)
    redirected = ["/bin/sh", "-c", f'exec "$@" 2>"{log}"', "sh", *CACHED_CLI]
    assert gates.sandbox.run("review", cli=redirected).returncode == 0, log.read_text()
    assert "swe on own/seat" in logged_by_then[0]
    assert providers.called() == {"own/seat"}


@pytest.mark.only_on(2)
def test_the_doctor_calls_each_model_once_with_a_tool(gates, providers):
    def look_and_tell(request):
        return "".join(tool_results(request)) or Call("repo_glob", {"pattern": "*"})

    providers.configure(provider=providers.custom("own", "second", "unused"), model="own/seat")
    gates.sandbox.configure(reviewer={"model": "second/seat"})
    gates.model.answers["seat"] = look_and_tell
    checks = json.loads(gates.run("doctor", "--models", "--format", "json").stdout)["checks"]
    time_and_cost = re.compile(r"[\d.]+ s; .*\$[\d.]+")
    found = [(each["status"], time_and_cost.sub("…", each["detail"])) for each in checks if each["part"] == "models"]
    assert found == [
        ("ok", "reviewer: seat at the provider second answered in …"),
        ("ok", "review: seat at the provider own answered in …"),
    ]
    assert providers.called() == {"own/seat", "second/seat"} and len(gates.model.requests) == 4
    assert "stats.py" not in json.dumps(gates.model.requests)


def test_the_reviewer_and_the_advisor_stay_with_the_conversations_provider(tmp_path, major):
    """The default model, the TUI's choice and the cheap models are all somewhere else."""
    with closing(Live(tmp_path, major, serve=False)) as live:
        providers = Providers(live.sandbox, live.model)
        custom = {**providers.custom("mock", model="agent"), **providers.custom("other")}
        providers.configure(provider=custom, model="other/seat", permission=ASKING)
        providers.choose_in_tui("other/seat")
        write(live.sandbox.config / "WATCHDOG.yml", "modelRoles:\n  advisor: inherit\n")

        def answer(request):
            if "advise" in " ".join(tool_names(request)):
                return "OK"
            return live.model.next_step(request) if tool_names(request) else verdict(True)

        live.model.answers["agent"] = answer
        live.serve(env={"LISTED_KEY": "scripted"})
        choice = {"model": {"providerID": "mock", "modelID": "agent"}} if major == 1 else {"id": "agent"}
        session = live.start(shell("touch made"), **choice)
        live.wait(lambda: any(not tool_names(each) for each in live.model.requests), session)
        live.server.answer(live.server.pending(session)[0], "once")
        live.wait(lambda: any("advise" in " ".join(tool_names(each)) for each in live.model.requests), session)
        assert providers.called() == {"mock/agent"}
