/** @jsxImportSource @opentui/solid */
// The panel. It draws the view that Python sends, and reports keys, clicks and slash commands.
//
// Nothing here may throw into OpenCode: 2.x then loses events, and can show an answered prompt in front of the real
// one. So whatever the host calls is wrapped in `guarded`, and whatever it draws in `Boundary`. Both tell Python.
import { hostname } from "node:os"
import { createEffect, createSignal, ErrorBoundary, For, on, onCleanup } from "solid-js"

const NAME = "opencode-tools"
const PREFIX = `${NAME}:1:`
const RPC = {
  id: NAME,
  methods: { send: { input: { type: "string" }, output: { type: "boolean" } } },
  events: { message: { schema: { type: "object", properties: { text: { type: "string" } } } } },
}
const CLAIM = Symbol.for(`${NAME}.panel`)
const SCROLL = { up: -1, down: 1, pageup: -10, pagedown: 10 }
const TONES = ["text", "muted", "accent", "success", "warning", "error"]
const TOAST_VARIANTS = ["info", "success", "warning", "error"]
const SLASH_WITH_ARGUMENTS = /^\/([\w-]+) +(\S.*)$/
const FORM_DRAWN_MS = 30
const GOODBYE_MS = 300
const RESET_RETRIES = 3
const MAX_FAULTS = 50
const MAX_FAULT_LENGTH = 2000

const isText = (value) => typeof value === "string"
const isTexts = (value) => Array.isArray(value) && value.every(isText)
const isTextMap = (value) => value instanceof Object && isTexts(Object.values(value))
const isSpans = (value) => Array.isArray(value) && value.every((span) => Array.isArray(span) && isText(span[0]))
const isLines = (value) => Array.isArray(value) && value.every(isSpans)

// The parts that a message may have, in the order in which they are obeyed. Each is checked on arrival, as the host
// draws some of them itself, outside our boundaries.
const SHAPES = {
  ping: (ping) => typeof ping === "number",
  reset: (reset) => reset === true,
  welcome: (welcome) => isTextMap(welcome?.commands) && isTexts(welcome.variables) && isTexts(welcome.forms),
  view: (view) => isLines(view?.sidebar) && isSpans(view.strip) && isTextMap(view.keys),
  toast: (toast) => isText(toast?.title) && isText(toast.message),
  write: isText,
  select: isText,
  form: (form) => ["reply", "cancel"].includes(form?.verb) && form.arguments instanceof Object,
  dialog: (dialog) => isText(dialog?.title) && isLines(dialog.lines) && isTextMap(dialog.keys),
}

// The way to Python, for actions and for faults.
function createLink(host) {
  const viewer = Math.random().toString(36).slice(2)
  const reported = new Set()
  const unheard = []
  let listening = false

  // Never rejects. Delivery fails whenever the server is starting or gone, and then there is nobody to tell. But a busy
  // server may also close a connection in which our message waits unread, and a Cancel must not be lost so.
  async function send(action, more = {}, retries = RESET_RETRIES) {
    try {
      await host.send(PREFIX + JSON.stringify({ to: "python", viewer, session: host.session(), action, ...more }))
    } catch (error) {
      if (retries && error?.code === "ECONNRESET") await send(action, more, retries - 1)
    }
  }

  // Each fault is told once, and only so many, lest Python's answer to one cause the next.
  function fault(place, error) {
    const summary = `${place}: ${error?.message ?? error}`
    if (reported.has(summary) || reported.size >= MAX_FAULTS) return
    reported.add(summary)
    const text = `${summary}\n${error?.stack ?? ""}`.trim().slice(0, MAX_FAULT_LENGTH)
    send("fault", { text })
    if (!listening) unheard.push(text)
  }

  function setListening(value) {
    listening = value
    if (listening) for (const text of unheard.splice(0)) send("fault", { text })
  }

  function guarded(place, work) {
    return (...values) => {
      try {
        const result = work(...values)
        return result instanceof Promise ? result.catch((error) => fault(place, error)) : result
      } catch (error) {
        return fault(place, error)
      }
    }
  }

  return { viewer, send, fault, setListening, guarded }
}

// Through the renderer's own queue, so that the bytes never land inside a frame.
async function writeToTerminal(renderer, text) {
  if (renderer.writeOut) return renderer.writeOut(text) // 1.x
  const output = renderer.nativeSession // 2.x
  if (!output?.write) return process.stdout.write(text)
  const bytes = new TextEncoder().encode(text)
  if (output.write(bytes)) return
  await output.idle()
  if (!output.write(bytes)) throw new Error("the terminal's queue is full")
}

function showsAny(node, titles) {
  return titles.includes(node.plainText) || node.getChildren().some((child) => showsAny(child, titles))
}

// A line is a list of spans, and a span is [text, tone, bold, action].
function createText(host, link) {
  const actionOf = (span) => span[3]

  function color(tone) {
    if (TONES.includes(tone)) return host.color(tone)
    link.fault("drawing", `unknown tone ${JSON.stringify(tone)}`)
    return host.color("text")
  }

  const click = link.guarded("click", (span) => actionOf(span) && link.send(actionOf(span)))
  const Piece = ({ span: [text, tone = "text", bold] }) => <span style={{ fg: color(tone), bold: !!bold }}>{text}</span>
  const Row = (props) => (
    <box flexDirection="row" height={1} overflow="hidden" flexShrink={0}>
      <For each={props.spans}>
        {(span) => (
          <text flexShrink={0} wrapMode="none" selectable={false} onMouseUp={() => click(span)}>
            <Piece span={span} />
          </text>
        )}
      </For>
    </box>
  )
  const Paragraph = (props) => (
    <text flexShrink={0} wrapMode="word">
      <For each={props.spans}>{(span) => <Piece span={span} />}</For>
    </text>
  )
  const isRow = (spans) => !spans.length || spans.some(actionOf)
  const Lines = (props) => (
    <For each={props.lines}>{(spans) => (isRow(spans) ? <Row spans={spans} /> : <Paragraph spans={spans} />)}</For>
  )
  return { Row, Lines }
}

// `host` hides the differences between the two majors.
function createPanel(host, link) {
  const { send, guarded } = link
  const { Row, Lines } = createText(host, link)
  const [welcome, setWelcome] = createSignal({ commands: {}, variables: [], forms: [] })
  const [latest, setLatest] = createSignal()
  const [dialog, setDialog] = createSignal()
  const [sidebars, setSidebars] = createSignal(0)
  const view = () => (latest()?.session === host.session() ? latest() : undefined)
  let scroller
  let disposed = false

  const lookForForms = guarded("looking for forms", () => {
    const action = !disposed && view()?.onForm
    if (action && showsAny(host.renderer.root, welcome().forms)) send(action)
  })

  // What Python says

  const obey = {
    ping: (ping) => send("pong", { ping }),
    reset() {
      link.setListening(false)
      setLatest(undefined)
    },
    welcome(value) {
      link.setListening(true)
      setWelcome(value)
    },
    view(value) {
      setLatest(value)
      lookForForms()
    },
    toast({ title, message, variant }) {
      return host.toast({ title, message, variant: TOAST_VARIANTS.includes(variant) ? variant : "info" })
    },
    write: (text) => writeToTerminal(host.renderer, text),
    select: (session) => host.covered() || host.select(session),
    form: (form) => host.settleForm(form),
    dialog(value) {
      const wasOpen = dialog()
      setDialog(value)
      if (wasOpen) return scroller?.scrollTo(0)
      const closed = guarded("closing the dialog", () => setDialog(undefined))
      return host.dialog(() => <Dialog />, closed)
    },
  }

  function receivePart(part, value) {
    if (SHAPES[part](value)) return obey[part](value)
    if (part === "view") setLatest(undefined) // the last one's keys may no longer mean what it shows
    return link.fault(part, "malformed")
  }

  function receive(text) {
    if (disposed || !isText(text) || !text.startsWith(PREFIX)) return
    const message = JSON.parse(text.slice(PREFIX.length))
    const addressee = message.viewer ?? link.viewer
    if (message.to !== "panel" || addressee !== link.viewer) return
    for (const part of Object.keys(SHAPES)) {
      if (part in message) guarded(part, receivePart)(part, message[part])
    }
  }

  // What the person does. Each of these returns whether it took the key.

  function pressInDialog(name) {
    const action = dialog().keys[name]
    if (action) send(action)
    else if (name in SCROLL) scroller?.scrollBy(SCROLL[name])
    return !!action || name in SCROLL
  }

  function pressInView(name) {
    const action = view()?.keys[name]
    if (action) send(action)
    return !!action
  }

  // 1.x passes no arguments to a slash command, so they are read from the prompt.
  function submitSlashCommand() {
    const input = host.renderer.currentFocusedRenderable
    const [, command, words] = input?.plainText?.match(SLASH_WITH_ARGUMENTS) ?? []
    if (!Object.hasOwn(welcome().commands, command)) return false
    input.setText("")
    send(`${command} ${words}`)
    return true
  }

  function press(key) {
    const name = (key.ctrl ? "ctrl+" : "") + key.name
    if (dialog()) return pressInDialog(name)
    if (host.covered()) return false
    if (pressInView(name)) return true
    return name === "return" && !key.shift && submitSlashCommand()
  }

  const onKey = guarded("key", (key) => {
    setTimeout(lookForForms, FORM_DRAWN_MS)
    if (!press(key)) return
    key.preventDefault()
    key.stopPropagation()
  })

  const runCommand = guarded("command", (name) => {
    host.closeDialog()
    send(name)
  })

  // What is drawn

  // After a failure it says so, and tries again when there is something new to draw. The outer box must stay:
  // 1.x renders a slot afresh when its top element changes, which would fail again, for ever.
  function Boundary(props) {
    const visible = guarded(props.place, () => props.visible)
    function fallback(error, retry) {
      link.fault(props.place, error)
      createEffect(on([latest, dialog], guarded(props.place, retry), { defer: true }))
      return <text>{NAME} failed: see faults.log</text>
    }
    return (
      <box flexShrink={0} visible={!!visible()}>
        <ErrorBoundary fallback={fallback}>{props.children}</ErrorBoundary>
      </box>
    )
  }

  const dialogHeight = () => Math.max(6, Math.floor(host.renderer.height * 0.75) - 6)
  const Dialog = () => (
    <Boundary place="drawing the dialog" visible>
      <box paddingLeft={2} paddingRight={2} paddingBottom={1} gap={1}>
        <Row spans={[[dialog()?.title ?? "", "text", true], ["  esc", "muted"]]} />
        <scrollbox ref={(element) => (scroller = element)} height={dialogHeight()}>
          <Lines lines={dialog()?.lines ?? []} />
        </scrollbox>
      </box>
    </Boundary>
  )

  function Sidebar() {
    const count = guarded("counting sidebars", (change) => setSidebars((before) => before + change))
    count(1)
    onCleanup(() => count(-1))
    return (
      <Boundary place="drawing the sidebar" visible={view()?.sidebar.length}>
        <Lines lines={view()?.sidebar ?? []} />
      </Boundary>
    )
  }

  const Strip = () => (
    <Boundary place="drawing the strip" visible={!sidebars() && view()?.strip.length}>
      <box paddingLeft={2}>
        <Row spans={view()?.strip ?? []} />
      </box>
    </Boundary>
  )

  // `send` reads the session, so as an effect this runs when another comes on screen, and when Python restarts.
  function introduce() {
    const names = welcome().variables
    const variables = Object.fromEntries(names.map((name) => [name, process.env[name] ?? ""]))
    if (disposed) return
    if (names.length) send("looking", { variables, pid: process.pid, machine: hostname() })
    else send("hello", { variables })
  }

  // It draws nothing. Effects and key layers need a component to live in.
  function Wiring() {
    const commands = () =>
      Object.entries(welcome().commands).map(([name, title]) => ({ name, title, run: () => void runCommand(name) }))
    createEffect(guarded("introducing", introduce))
    guarded("offering commands", host.offerCommands)(commands)
    return <box visible={false} />
  }

  host.renderer.keyInput.prependListener("keypress", onKey)
  const stopListening = host.listen(guarded("message", receive))

  const dispose = guarded("disposing", async () => {
    disposed = true
    delete globalThis[CLAIM]
    const goodbye = send("goodbye")
    host.renderer.keyInput.off("keypress", onKey)
    stopListening()
    await Promise.race([goodbye, new Promise((resolve) => setTimeout(resolve, GOODBYE_MS).unref?.())])
  })

  return { Sidebar, Strip, Wiring, dispose }
}

// 1.x
async function tui(api) {
  if (globalThis[CLAIM]) return
  globalThis[CLAIM] = true
  const themeNames = { muted: "textMuted", accent: "primary" }
  const host = {
    renderer: api.renderer,
    session: () => api.route.current.params?.sessionID ?? "",
    send: (command) => api.client.tui.publish({ body: { type: "tui.command.execute", properties: { command } } }, { throwOnError: true }),
    listen: (receive) => api.event.on("tui.command.execute", (event) => receive(event?.properties?.command)),
    color: (tone) => api.theme.current[themeNames[tone] ?? tone],
    toast: (toast) => api.ui.toast(toast),
    covered: () => api.ui.dialog.open,
    select: (sessionID) => api.route.navigate("session", { sessionID }),
    closeDialog: () => api.ui.dialog.clear(),
    dialog(render, closed) {
      api.ui.dialog.replace(render, closed)
      api.ui.dialog.setSize("large")
    },
    offerCommands(commands) {
      const entry = ({ name, title, run }) => ({
        name: `${NAME}.${name}`, title, category: NAME, namespace: "palette", slashName: name, run,
      })
      function register() {
        const unregister = api.keymap.registerLayer({ commands: commands().map(entry) })
        onCleanup(link.guarded("withdrawing commands", unregister))
      }
      createEffect(link.guarded("offering commands", register))
    },
  }
  const link = createLink(host)

  function attach() {
    const { Sidebar, Strip, Wiring, dispose } = createPanel(host, link)
    const Bottom = () => (
      <box flexShrink={0}>
        <Wiring />
        <Strip />
      </box>
    )
    api.lifecycle.onDispose(dispose)
    api.slots.register({ order: 50, slots: { sidebar_content: () => <Sidebar />, app_bottom: () => <Bottom /> } })
  }
  link.guarded("attaching", attach)()
}

// 2.x
function setup(ctx) {
  if (!ctx.ui?.slot || globalThis[CLAIM]) return undefined
  globalThis[CLAIM] = true
  const session = () => ctx.ui.router.current().sessionID ?? ""
  const location = () => ctx.data.session.get(session())?.location ?? ctx.location ?? ctx.data.location.default()
  const isOurs = (event) => event.type === `rpc.${NAME}.message` && event.location?.directory === location().directory
  const host = {
    renderer: ctx.renderer,
    session,
    send: (text) => ctx.client.rpc(RPC).send(text, { location: { directory: location().directory } }),
    listen(receive) {
      const onEvent = ({ details: event }) => isOurs(event) && receive(event.data.text)
      return ctx.data.listen(link.guarded("event", onEvent))
    },
    color(tone) {
      const { base, muted, feedback } = ctx.theme.text
      const plain = { text: base, muted }
      return plain[tone] ?? feedback[tone === "accent" ? "info" : tone].base
    },
    toast: (toast) => ctx.ui.toast.show(toast),
    covered: () => ctx.keymap.mode.current() === "modal",
    select: (sessionID) => ctx.ui.router.navigate({ type: "session", sessionID }),
    // A server plugin cannot answer a question. With two TUIs attached, the second is told that it is too late.
    settleForm: (form) => ctx.client.session.form[form.verb](form.arguments).catch(() => {}),
    closeDialog: () => ctx.ui.dialog.clear(),
    dialog(render, closed) {
      ctx.ui.dialog.show(render, closed)
      ctx.ui.dialog.set({ size: "large" })
    },
    offerCommands(commands) {
      const entry = ({ name, title, run }) => ({
        id: `${NAME}.${name}`, title, group: NAME, palette: true, slash: { name }, run,
      })
      const entries = link.guarded("offering commands", () => commands().map(entry))
      ctx.keymap.layer(() => ({ mode: "global", commands: entries() ?? [] }))
    },
  }
  const link = createLink(host)

  function attach() {
    const { Sidebar, Strip, Wiring, dispose } = createPanel(host, link)
    ctx.ui.slot({ append: "app", render: () => <Wiring /> })
    ctx.ui.slot({ prepend: "sidebar.content", render: () => <Sidebar /> })
    ctx.ui.slot({ append: "session.composer.top", render: () => <Strip /> })
    return dispose
  }
  return link.guarded("attaching", attach)()
}

const path = import.meta.url.split("?")[0]
const hash = [...path].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) >>> 0, 0).toString(36)

export default { id: `${NAME}-panel-${hash}`, tui, setup }
