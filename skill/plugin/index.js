// The relay. It starts one Python process for each project and passes JSON lines: events and hooks one way,
// host calls the other. It holds no policy: what it registers is in relay.json, which Python wrote, and the rest
// arrives as messages. OpenCode carries on as usual whenever Python does not answer.
import { spawn } from "node:child_process"
import { existsSync, readFileSync } from "node:fs"
import { homedir } from "node:os"
import { basename, delimiter, join } from "node:path"
import { createInterface } from "node:readline"
import { fileURLToPath } from "node:url"

const NAME = "opencode-tools"
const PANEL = `${NAME}:1:`
const BASE = fileURLToPath(new URL("../..", import.meta.url))
const BUNDLE = join(BASE, NAME)
const BOOTSTRAP =
  "import sys, importlib.util as u; s = u.spec_from_file_location('opencode_tools', sys.argv.pop(1)); " +
  "m = sys.modules[s.name] = u.module_from_spec(s); s.loader.exec_module(m); m.main()"
const HOOK_MS = 1000
const GATHER_MS = 15
const TOOL_MS = 30000
const SANDBOX_MS = 30000
const RELOAD_MS = 10000
const JUDGED_OUTPUT = 8000
const HUNG_MS = 8000
const RESET_RETRIES = 3
const MAX_BUFFERED = 64 << 20
const MAX_UNRECEIPTED = 5000
const MAX_LIVE_CALLS = 1000
const RPC = {
  id: NAME,
  methods: { send: { input: { type: "string" }, output: { type: "boolean" } } },
  events: { message: { schema: { type: "object", properties: { text: { type: "string" } } } } },
}

const read = (...path) => readFileSync(join(BUNDLE, ...path), "utf8")
const quietly = (work) => Promise.resolve().then(work).catch(() => {})

const userFolder = () => join(process.env.XDG_CONFIG_HOME || join(homedir(), ".config"), "opencode")

// One copy serves a directory, and a user's install comes before a repository's.
function claim(directory) {
  const outranked = /\.opencode\/?$/.test(BASE) && existsSync(join(userFolder(), "plugins", NAME, "index.js"))
  const claims = (globalThis[Symbol.for(NAME)] ??= new Map())
  const holder = claims.get(directory)
  if (outranked || (holder && holder.base !== BASE)) return undefined
  const mine = { base: BASE }
  claims.set(directory, mine)
  return () => claims.get(directory) === mine && claims.delete(directory)
}

function python() {
  const recorded = existsSync(join(BUNDLE, "python")) ? read("python") : ""
  return process.env.OPENCODE_TOOLS_PYTHON || (recorded && existsSync(recorded) ? recorded : "python3")
}

function startPython(words, options) {
  const args = ["-I", "-S", "-c", BOOTSTRAP, join(BUNDLE, "opencode_tools.py"), ...words]
  return spawn(python(), args, { cwd: "/", stdio: ["pipe", "pipe", "ignore"], ...options })
}

// The process that keeps the sandbox. It ends when we do, and answers each line with one of JSON. What it said first is
// `about`: a `folder` if commands are confined, or a `failure`.
class Sandbox {
  waiting = []
  about = {}

  // Only a user whose settings speak of a sandbox waits for that process to start.
  static async open(directory) {
    const sandbox = new Sandbox()
    const files = ["json", "jsonc"].map((ending) => join(userFolder(), `${NAME}.${ending}`)).filter(existsSync)
    await quietly(() => files.some((file) => readFileSync(file, "utf8").includes('"sandbox"')) && sandbox.start(directory))
    return sandbox
  }

  async start(directory) {
    this.keeper = startPython(["confine", directory], { detached: true })
    const ended = () => ((this.hasEnded = true), this.waiting.splice(0).forEach((resolve) => resolve()))
    this.keeper.on("error", ended).on("close", ended).stdin.on("error", () => {})
    createInterface(this.keeper.stdout).on("line", (line) => this.waiting.shift()?.(JSON.parse(line)))
    this.about = (await this.answer()) ?? { failure: "Its process did not start." }
    this.folder = this.about.folder
    delete process.env[this.about.shell] // by which a shell's git is told from OpenCode's own
    if (this.folder) process.env.PATH = join(this.folder, "bin") + delimiter + process.env.PATH // for OpenCode's own git
    else this.keeper.stdin.end()
  }

  answer() {
    if (!this.hasEnded) return new Promise((resolve) => (this.waiting.push(resolve), setTimeout(resolve, SANDBOX_MS).unref?.()))
  }

  // Have the keeper look at the project again. Throwing stops the call, and the agent reads why.
  async refresh() {
    this.keeper.stdin.write("\n")
    const { repositories, failure } = (await this.answer()) ?? { failure: "the sandbox has ended; the user must restart OpenCode" }
    if (failure) throw new Error(`Not run, as it could not be confined: ${failure}`)
    return repositories
  }

  // The wrapper of this kind for a shell, and the variable that tells it which shell that is.
  wrap(kind, shell = "") {
    const isKnown = this.about.shells.includes(basename(shell))
    return { path: join(this.folder, kind, isKnown ? basename(shell) : "bash"), env: { [this.about.shell]: isKnown ? shell : "bash" } }
  }

  async close() {
    if (!this.folder) return
    process.env.PATH = process.env.PATH.replace(join(this.folder, "bin") + delimiter, "")
    this.keeper.stdin.write("unload\n")
    await Promise.race([this.answer(), new Promise((resolve) => setTimeout(resolve, 1500).unref?.())])
    this.hasEnded = true
    // It leaves what a reload may be reading until its input ends, as it does when OpenCode exits.
    setTimeout(() => this.keeper.stdin.end(), RELOAD_MS).unref?.()
  }
}

// The tool calls that have begun and not ended. It holds OpenCode's own objects, and reads them only when Python
// asks, so that it shows what every other plugin has made of them.
class LiveCalls {
  calls = []
  agentsIds = [] // of the latest calls, ended or not

  begin(call) {
    const begun = { ...call, processes: [] }
    this.calls = [...this.calls.slice(-MAX_LIVE_CALLS), begun]
    this.agentsIds = [...this.agentsIds.slice(-MAX_LIVE_CALLS), call.id]
    return begun
  }

  // 2.x does not say for which call it prepares a process.
  prepare(process) {
    for (const call of this.calls) if (!call.asked) call.processes.push(process)
  }

  end(isOver) {
    this.calls = this.calls.filter((call) => !isOver(call))
  }

  // Without an id, all the session's.
  find({ session, id }) {
    return this.calls.filter((call) => call.session === session && (id === undefined || call.id === id))
  }

  describe(wanted) {
    return this.find(wanted).map(({ id, tool, message, input, processes }) => ({
      id,
      tool,
      message,
      input: input(),
      processes: processes.map(({ command, cwd }) => ({ command, cwd })),
    }))
  }
}

class Relay {
  // `host` has the directory and its shell tool's name, and version(), call(message) and toPanel(text).
  constructor(host, sandbox) {
    this.host = host
    this.sandbox = sandbox
    this.failures = 0
    this.count = 0
    this.calls = new LiveCalls()
    this.unreceipted = [] // events, which a new Python process is told again
    this.reset()
    this.timer = setTimeout(() => this.start(), 0)
  }

  reset() {
    for (const waiter of this.waiting?.values() ?? []) waiter.finish()
    clearTimeout(this.hangTimer)
    Object.assign(this, { child: undefined, ready: false, hangTimer: undefined, stalled: false })
    Object.assign(this, { hooks: {}, gists: new Map(), own: new Map(), waiting: new Map(), lines: "" })
  }

  async start() {
    const version = await this.host.version().catch(() => "")
    if (this.stopped) return
    const began = Date.now()
    let child
    const ended = () => {
      if (this.child !== child) return
      this.reset()
      this.host.toPanel(PANEL + JSON.stringify({ to: "panel", reset: true }))
      this.failures = Date.now() - began > 60000 ? 0 : this.failures
      if (!this.stopped) this.timer = setTimeout(() => this.start(), Math.min(250 * 2 ** this.failures++, 60000))
      this.timer.unref?.()
    }
    try {
      this.child = child = startPython(["relay"])
    } catch {
      return ended()
    }
    child.on("error", ended).on("exit", ended).stdin?.on("error", () => {})
    let partial = ""
    child.stdout?.setEncoding("utf8").on("data", (chunk) => {
      const lines = (partial + chunk).split("\n")
      partial = lines.pop()
      for (const line of lines) quietly(() => this.child === child && this.receive(JSON.parse(line)))
    })
    this.write({ type: "hello", version, directory: this.host.directory, argv: process.argv, sandbox: this.sandbox.about })
    for (const message of this.unreceipted) this.write(message)
  }

  // Lines keep their order. One that nobody waits for is held a moment, so that Python wakes once for several.
  write(message, urgent = true) {
    this.lines += JSON.stringify(message) + "\n"
    if (urgent) this.flush()
    else this.gathering ??= setTimeout(() => this.flush(), GATHER_MS)
  }

  // Silence after a line is met with a ping, and silence after that with a restart. An idle relay sets no timer.
  flush() {
    const { child, lines } = this
    clearTimeout(this.gathering)
    Object.assign(this, { lines: "", gathering: undefined })
    if (!child?.stdin || !lines) return
    if (child.stdin.writableLength > MAX_BUFFERED) return child.kill("SIGKILL")
    child.stdin.write(lines)
    this.hangTimer ??= setTimeout(() => {
      child.stdin.write('{"type":"ping"}\n')
      this.hangTimer = setTimeout(() => child.kill("SIGKILL"), HUNG_MS)
    }, 2000)
  }

  receive(message) {
    clearTimeout(this.hangTimer)
    this.hangTimer = undefined
    this.stalled = false
    const { type, id } = message
    if (type === "ready") Object.assign(this, { ready: true, filters: message.events })
    else if (type === "receipt") this.unreceipted = this.unreceipted.filter((each) => each.number > message.number)
    else if (type === "hooks") this.hooks = message.hooks
    else if (type === "hide") this.hidden = message
    else if (type === "confine") for (const call of this.calls.find(message)) call.staysInside = true
    else if (type === "own") message.own ? this.own.set(message.session, message.own) : this.own.delete(message.session)
    else if (type === "answer") this.waiting.get(id)?.finish(message.value)
    else if (type === "wait") this.waiting.get(id)?.extend()
    else if (type === "panel") this.host.toPanel(message.text)
    else if (type === "refused") {
      this.stopped = true
      this.host.toPanel(PANEL + JSON.stringify({ to: "panel", toast: { title: NAME, message: message.text } }))
    } else if (type === "call") {
      const child = this.child
      return Promise.resolve(message)
        .then(message.calls ? () => this.calls.describe(message.calls) : this.host.call)
        .then((value) => ({ value }), (error) => ({ error: String(error?.message || error?._tag || JSON.stringify(error)) }))
        .then((result) => this.child === child && this.write({ type: "result", id, ...result }))
    }
  }

  // Apply Python's filter for this type of event.
  wanted(filter, data) {
    if (!filter) return false
    const at = (path) => path.split(".").reduce((value, key) => value?.[key], data)
    const own = this.own.get(data?.sessionID)
    if (filter.streamed && !own?.streams) return false
    if (filter.unless?.some(([path, value]) => at(path) === value)) return false
    if (!filter.gist) return true
    const [key, gist] = [filter.key + at(filter.key), JSON.stringify(filter.gist.map(at))]
    if (this.gists.size > 2000) this.gists.clear()
    return this.gists.get(key) !== gist && !!this.gists.set(key, gist)
  }

  event(event) {
    const filter = this.filters?.[event.type]
    if (this.filters && !this.wanted(filter, event.properties ?? event.data)) return
    const message = { type: "event", number: ++this.count, at: Date.now(), event }
    if (!filter?.fleeting && this.unreceipted.push(message) > MAX_UNRECEIPTED) this.unreceipted.shift()
    if (this.child) this.write(message, !!filter?.urgent)
  }

  // Resolves to nothing when Python is absent or late.
  ask(name, data, milliseconds = HOOK_MS) {
    if (!this.ready || this.stalled || !(name === "tool" || this.hooks[name])) return undefined
    return new Promise((resolve) => {
      const id = ++this.count
      let timer
      const finish = (value) => (clearTimeout(timer), this.waiting.delete(id), resolve(value))
      const extend = () => (clearTimeout(timer), (timer = setTimeout(() => ((this.stalled = true), finish()), milliseconds)))
      this.waiting.set(id, { finish, extend })
      extend()
      this.write({ type: "hook", id, at: Date.now(), name, data })
    })
  }

  // The call waits for Python's answer, so that a checkpoint can come before it.
  async beginCall(call) {
    const begun = this.calls.begin(call)
    if (!this.own.has(call.session)) await this.ask("call", { session: call.session, tool: call.tool })
    if (!this.sandbox.folder || call.tool !== this.host.shellTool) return
    const refusal = await this.askAboutLine("line", begun, { repositories: await this.sandbox.refresh() })
    if (!refusal && !this.isUnloaded) return
    this.calls.end((each) => each === begun)
    throw new Error(refusal || "Not run, as OpenCode was reloading the sandbox. Try again.") // our successor would take it for the user's
  }

  askAboutLine(name, call, more) {
    const { command, workdir } = call.input()
    return this.ask(name, { session: call.session, command: String(command), workdir, ...more }, SANDBOX_MS)
  }

  // Only Python's word lets a call out of the sandbox, and nothing does once Python has said that it stays inside.
  async letOut(call, more) {
    call.isLetOut = (await this.askAboutLine("way", call, more)) === "outside"
  }

  // Tell Python where a call ran. Resolves to any note for the agent.
  afterRun(call, output) {
    if (!this.sandbox.folder || call?.tool !== this.host.shellTool) return undefined
    return this.askAboutLine("ran", call, { way: call.ranOutside ? "outside" : "inside", output: String(output).slice(-JUDGED_OUTPUT) })
  }

  // Take what Python wants hidden out of a field of a tool's result, or of a message.
  hide(holder, field) {
    if (typeof holder?.[field] !== "string") return
    for (const text of this.hidden?.texts ?? [])
      if (holder[field].includes(text)) holder[field] = holder[field].replaceAll(text, this.hidden.as)
  }

  // Some output reaches a model as no tool's result: a background command's, the user's own, or an attached file.
  hideInMessages(messages, shape) {
    if (!this.hidden) return
    for (const part of messages.flatMap(shape.parts)) for (const [holder, field] of shape.texts(part)) this.hide(holder, field)
  }

  async tool(tool, args, { sessionID }) {
    return (await this.ask("tool", { session: sessionID, tool, arguments: args }, TOOL_MS)) ?? "unavailable"
  }

  async stop() {
    const child = this.child
    this.stopped = this.isUnloaded = true
    clearTimeout(this.timer)
    if (child?.pid) {
      this.write({ type: "stop" })
      await new Promise((resolve) => (child.once("exit", resolve), setTimeout(resolve, 1500).unref?.()))
      child.kill("SIGKILL")
    }
    await this.sandbox.close()
  }
}

// Python's filter for a session's tools: `only` these, or all `except` these.
const passes = (filter, name) => (filter.only ? filter.only.includes(name) : !filter.except.includes(name))

// Replace the tool results from before the last user message, as `rule` says. `shape` knows this major's messages.
function replaceEarlierResults(messages, rule, shape) {
  if (!rule) return
  const lastUser = messages.findLastIndex((message) => shape.role(message) === "user")
  for (const part of messages.slice(0, Math.max(0, lastUser)).flatMap(shape.results))
    if (rule.of.includes(shape.tool(part))) shape.replace(part, rule.become)
}

const MESSAGES_OF_1 = {
  role: (message) => message.info.role,
  parts: (message) => message.parts,
  texts: (part) => [[part, "text"], [part.state, "output"], [part.state?.metadata, "output"]],
  results: (message) => message.parts.filter((part) => part.state?.output),
  tool: (part) => part.tool,
  replace: (part, output) => (part.state = { ...part.state, output }),
}

const MESSAGES_OF_2 = {
  role: (message) => message.role,
  parts: (message) => message.content,
  texts: (part) => [[part, "text"]],
  results: (message) => (message.role === "tool" ? message.content : []),
  tool: (part) => part.name,
  replace: (part, value) => (part.result = { type: "text", value }),
}

const runsOutside = (call) => (call.ranOutside = !!call.isLetOut && !call.staysInside)

// On 1.x every shell is our wrapper, which confines a command if a variable says so. That is settled after the answer.
function confinementOn1(relay, sandbox) {
  let config, wrapper
  return {
    configure(merged) {
      config = merged
      wrapper = sandbox.wrap("either", config.shell || process.env.SHELL)
      config.shell = wrapper.path
    },
    async prepare({ sessionID, callID }, output) {
      Object.assign(output.env, wrapper.env)
      if (!relay.calls.agentsIds.includes(callID)) return // the user's own command, or terminal
      const calls = relay.calls.find({ session: sessionID, id: callID })
      if (calls.length === 1) await relay.letOut(calls[0], { asked: !!calls[0].wasAsked })
      if (calls.length === 1 && runsOutside(calls[0])) return
      if (config.shell !== wrapper.path) throw new Error("Not run, as another plugin has replaced the sandbox's shell.")
      // If OpenCode has fallen back to plain bash, the tripwire ends that before it runs anything.
      Object.assign(output.env, { [sandbox.about.mark]: "1", BASH_ENV: join(sandbox.folder, "tripwire") })
    },
  }
}

// 2.x reads a prepared process again as it starts it, so its shell is ours then, whatever another plugin has set.
// A process is the user's own only if no call of the agent's is waiting for one.
function confineOn2(prepared, relay, sandbox) {
  const waiting = relay.calls.calls.filter((call) => call.tool === relay.host.shellTool && !call.process)
  const same = waiting.filter((call) => call.input().command === prepared.command)
  if (!waiting.length) return void Object.assign(prepared.env, sandbox.wrap("inside", prepared.shell).env)
  const call = same.length === 1 ? same[0] : {}
  call.process = prepared
  let { shell, env } = prepared
  const wrapper = () => sandbox.wrap("inside", shell)
  const isOutside = () => call.judged === prepared.command && runsOutside(call)
  Object.defineProperties(prepared, {
    shell: { enumerable: true, get: () => (isOutside() ? shell : wrapper().path), set: (value) => value.startsWith(sandbox.folder) || (shell = value) },
    env: { enumerable: true, get: () => Object.assign(env, wrapper().env), set: (value) => (env = value) },
  })
}

// If 1.x has a port, it calls itself over HTTP. While it is busy, it can close an idle connection in which a call is
// waiting unread. That call has had no effect, so it is sent again.
const despiteResets = (send, retries = RESET_RETRIES) =>
  send().catch((error) => (retries && error?.code === "ECONNRESET" ? despiteResets(send, retries - 1) : Promise.reject(error)))

// OpenCode 1.x.
async function server(input) {
  const client = input.client?._client
  const release = client?.request && claim(input.directory)
  if (!release) return {}
  const call = async ({ method, url, body }) => {
    const headers = { "Content-Type": "application/json" }
    const { data, error, response } = await despiteResets(() => client.request({ method, url, body: body ?? undefined, headers }))
    if (!response?.ok) throw new Error(`${response?.status} ${JSON.stringify(error)}`)
    return data
  }
  const publish = (command) => ({ method: "POST", url: "/tui/publish", body: { type: "tui.command.execute", properties: { command } } })
  const host = {
    directory: input.directory,
    shellTool: "bash",
    call,
    version: async () => (await call({ method: "GET", url: "/global/health" })).version,
    toPanel: (text) => quietly(() => call(publish(text))),
  }
  const sandbox = await Sandbox.open(input.directory)
  const relay = new Relay(host, sandbox)
  const confinement = sandbox.folder ? confinementOn1(relay, sandbox) : undefined
  const { tools, one: wanted } = JSON.parse(read("relay.json"))
  return {
    event: async ({ event }) => {
      const { command, permission, sessionID, tool } = event.properties ?? {}
      if (event.type === "permission.asked" && permission === host.shellTool)
        for (const call of relay.calls.find({ session: sessionID, id: tool?.callID ?? "" })) call.wasAsked = true
      if (!command?.startsWith?.(PANEL + '{"to":"panel"')) relay.event(event)
    },
    "shell.env": async (input, output) => confinement?.prepare(input, output),
    dispose: async () => (release(), relay.stop()),
    "tool.execute.before": ({ tool, sessionID, callID }, { args }) =>
      relay.beginCall({ session: sessionID, id: callID, tool, input: () => args }),
    "tool.execute.after": async ({ args }, result) => {
      const note = await relay.afterRun(relay.calls.calls.find((call) => call.input() === args), result?.output)
      if (note) result.output += `\n\n${note}`
      relay.calls.end((call) => call.input() === args)
      relay.hide(result, "output")
      for (const field of ["output", "preview"]) relay.hide(result?.metadata, field) // what the TUI draws
    },
    config: async (config) => {
      confinement?.configure(config)
      config.agent ??= {}
      for (const holder of [config, ...Object.values(config.agent)])
        if (holder) holder.permission = { ...holder.permission, ...wanted.lastPermissions }
      Object.assign(config.agent, wanted.agents)
    },
    tool: Object.fromEntries(
      Object.entries(tools).map(([name, { description, parameters }]) => [
        name,
        { description, args: parameters.properties, execute: (args, context) => relay.tool(name, args, context) },
      ]),
    ),
    "experimental.chat.system.transform": async ({ sessionID }, { system }) => {
      const own = relay.own.get(sessionID)
      if (own) system.splice(0, system.length, own.system)
    },
    "experimental.chat.messages.transform": (_, { messages }) =>
      quietly(async () => {
        const last = messages.findLast((each) => each.info.role === "user")
        const { sessionID, id } = last.info
        const own = relay.own.get(sessionID)
        relay.calls.end((call) => call.session === sessionID) // one that failed is not reported, and its id may return
        replaceEarlierResults(messages, own?.earlierResults, MESSAGES_OF_1)
        relay.hideInMessages(messages, MESSAGES_OF_1)
        const text = own ? undefined : await relay.ask("context", { session: sessionID })
        const part = { id: `${id}-aside`, sessionID, messageID: `${id}-aside`, type: "text", text, synthetic: true }
        if (text) messages.push({ info: { ...last.info, id: part.messageID }, parts: [part] })
      }),
  }
}

// OpenCode 2.x.
async function setup(ctx) {
  const directory = ctx.session && ctx.location?.directory // 1.x calls this too, with no session
  const release = directory && claim(directory)
  if (!release) return undefined
  const { tools, two: wanted } = JSON.parse(read("relay.json"))
  let rpc
  const host = {
    directory,
    shellTool: "shell",
    version: async () => ctx.app.version,
    toPanel: (text) => quietly(() => rpc.events.emit("message", { text })),
    call: async ({ member, arguments: args, tail }) => {
      const [domain, method] = member.split(".")
      const value = await ctx[domain][method](args)
      return tail ? value.slice(-tail) : value
    },
  }
  const sandbox = await Sandbox.open(directory)
  const relay = new Relay(host, sandbox)
  const aborter = new AbortController()
  const listen = async () => {
    for await (const event of ctx.event.subscribe({ signal: aborter.signal }))
      if ((event.location?.directory ?? directory) === directory || event.type === "session.moved") relay.event(event)
  }
  // Events are lost if the stream ends, so Python is restarted, and catches up.
  const keepListening = () =>
    quietly(listen).then(() => relay.stopped || (relay.child?.kill("SIGKILL"), setTimeout(keepListening, 200)))
  keepListening()
  const context = async (request) => {
    const own = relay.own.get(request.sessionID)
    const ours = own || request.agent in wanted.agents
    relay.calls.end((call) => call.session === request.sessionID && call.asked)
    const filter = own?.tools ?? wanted.toolsByAgent[request.agent] ?? wanted.toolsOtherwise
    for (const name of Object.keys(request.tools)) if (!passes(filter, name)) delete request.tools[name]
    if (own) request.system.splice(0, request.system.length, { type: "text", text: own.system })
    replaceEarlierResults(request.messages, own?.earlierResults, MESSAGES_OF_2)
    relay.hideInMessages(request.messages, MESSAGES_OF_2)
    const text = ours ? undefined : await relay.ask("context", { session: request.sessionID })
    if (text) request.messages.push({ role: "user", content: [{ type: "text", text }] })
  }
  const evaluate = async (request) => {
    const { sessionID, agent, action, resources, source, effect } = request
    const calls = relay.calls.find({ session: sessionID, id: source?.id ?? "" })
    for (const call of calls) call.asked ||= call.processes.length > 0
    if (action === host.shellTool && calls.length === 1 && calls[0].process) {
      const [call] = calls
      call.judged = call.process.command
      await relay.letOut(call, { command: call.judged, asked: effect === "ask" })
    }
    if (effect === "ask" && (await relay.ask("evaluate", { session: sessionID, agent, action, resources, source })) === "allow") request.effect = "allow"
  }
  ;[rpc] = await Promise.all([
    ctx.rpc.register(RPC, { send: async (text) => (relay.write({ type: "panel", text }), true) }),
    ctx.agent.transform((agents) => {
      for (const [name, fields] of Object.entries(wanted.agents)) agents.update(name, (agent) => Object.assign(agent, fields))
    }),
    ctx.tool.transform((editor) => {
      for (const [name, { description, parameters: input }] of Object.entries(tools)) {
        const execute = async (args, caller) => ({ content: await relay.tool(name, args, caller) })
        editor.add({ name, description, input, execute, options: { codemode: false } })
      }
    }),
    ctx.tool.hook("execute.before", (call) =>
      relay.beginCall({ session: call.sessionID, message: call.messageID, id: call.id, tool: call.tool, input: () => call.input }),
    ),
    ctx.tool.hook("execute.after", async ({ sessionID, id, tool, result }) => {
      const parts = [result?.content].flat()
      const note = result && (await relay.afterRun(relay.calls.find({ session: sessionID, id })[0], parts.map((part) => part?.text ?? part).join("\n")))
      if (note) result.content = Array.isArray(result.content) ? [...parts, { type: "text", text: note }] : `${result.content}\n\n${note}`
      relay.calls.end((call) => call.session === sessionID && call.id === id && call.tool === tool)
      relay.hide(result, "content")
      if (Array.isArray(result?.content)) for (const part of result.content) relay.hide(part, "text")
    }),
    ctx.shell.hook("create.before", (prepared) => {
      relay.calls.prepare(prepared)
      if (sandbox.folder) confineOn2(prepared, relay, sandbox)
    }),
    ctx.session.hook("context", (request) => quietly(() => context(request))),
    ctx.session.hook("compaction", (request) => quietly(() => relay.hideInMessages(request.messages, MESSAGES_OF_2))),
    ctx.permission.hook("evaluate", (request) => quietly(() => evaluate(request))),
  ])
  return async () => (release(), await relay.stop(), aborter.abort())
}

const hash = [...BASE].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) >>> 0, 0).toString(36)

export default { id: `${NAME}-${hash}`, server, setup }
