/** @jsxImportSource @opentui/solid */
// The panel. It draws the view that Python sends, and reports keys, clicks and slash commands.
import { createEffect, createSignal, For, onCleanup } from "solid-js"

const NAME = "opencode-tools"
const PREFIX = `${NAME}:1:`
const RPC = {
  id: NAME,
  methods: { send: { input: { type: "string" }, output: { type: "boolean" } } },
  events: { message: { schema: { type: "object", properties: { text: { type: "string" } } } } },
}
const CLAIM = Symbol.for(`${NAME}.panel`)
const SCROLL = { up: -1, down: 1, pageup: -10, pagedown: 10 }

// `host` hides the differences between the two majors.
function createPanel(host) {
  const viewer = Math.random().toString(36).slice(2)
  const [welcome, setWelcome] = createSignal({ commands: {}, variables: [], forms: [] })
  const [latest, setLatest] = createSignal()
  const [dialog, setDialog] = createSignal()
  const [sidebars, setSidebars] = createSignal(0)
  const view = () => (latest()?.session === host.session() ? latest() : undefined)
  let scroller

  const send = (action, more = {}) => {
    const text = PREFIX + JSON.stringify({ to: "python", viewer, session: host.session(), action, ...more })
    Promise.resolve().then(() => host.send(text)).catch(() => {})
  }
  const shows = (node, titles) => titles.includes(node.plainText) || node.getChildren().some((each) => shows(each, titles))
  const lookForForms = () => view()?.onForm && shows(host.renderer.root, welcome().forms) && send(view().onForm)

  function receive(text) {
    const message = text.startsWith(PREFIX) ? JSON.parse(text.slice(PREFIX.length)) : {}
    if (message.to !== "panel" || (message.viewer ?? viewer) !== viewer) return
    if (message.reset) setLatest(undefined)
    if (message.welcome) setWelcome(message.welcome)
    if (message.view) setLatest(message.view), lookForForms()
    if (message.toast) host.toast(message.toast)
    if (message.write) host.renderer.writeOut(message.write)
    if (message.select && !host.covered()) host.select(message.select)
    if (message.dialog) {
      const open = dialog()
      setDialog(message.dialog)
      if (open) scroller?.scrollTo(0)
      else host.dialog(() => <Dialog />, () => setDialog(undefined))
    }
  }

  function onKey(key) {
    const name = (key.ctrl ? "ctrl+" : "") + key.name
    const input = host.renderer.currentFocusedRenderable
    const typed = name === "return" && !key.shift && !host.covered() && input?.plainText?.match(/^\/([\w-]+) +(\S.*)$/)
    const action = dialog() ? dialog().keys[name] : host.covered() ? undefined : view()?.keys[name]
    setTimeout(lookForForms, 30)
    if (action) send(action)
    else if (dialog() && name in SCROLL) scroller?.scrollBy(SCROLL[name])
    else if (typed && typed[1] in welcome().commands) input.setText(""), send(`${typed[1]} ${typed[2]}`) // 1.x passes no arguments
    else return
    key.preventDefault()
    key.stopPropagation()
  }
  host.renderer.keyInput.prependListener("keypress", onKey)

  const Piece = ({ span: [text, tone, bold] }) => <span style={{ fg: host.color(tone), bold }}>{text}</span>
  const Row = (props) => (
    <box flexDirection="row" height={1} overflow="hidden" flexShrink={0}>
      <For each={props.spans}>
        {(span) => (
          <text flexShrink={0} wrapMode="none" selectable={false} onMouseUp={() => span[3] && send(span[3])}>
            <Piece span={span} />
          </text>
        )}
      </For>
    </box>
  )
  const Lines = (props) => (
    <For each={props.lines}>
      {(spans) =>
        spans.some((span) => span[3]) || !spans.length ? (
          <Row spans={spans} />
        ) : (
          <text flexShrink={0} wrapMode="word">
            <For each={spans}>{(span) => <Piece span={span} />}</For>
          </text>
        )
      }
    </For>
  )
  const Dialog = () => (
    <box paddingLeft={2} paddingRight={2} paddingBottom={1} gap={1}>
      <Row spans={[[dialog()?.title ?? "", "text", true], ["  esc", "muted"]]} />
      <scrollbox ref={(element) => (scroller = element)} height={Math.max(6, Math.floor(host.renderer.height * 0.75) - 6)}>
        <Lines lines={dialog()?.lines ?? []} />
      </scrollbox>
    </box>
  )
  function Sidebar() {
    setSidebars((count) => count + 1)
    onCleanup(() => setSidebars((count) => count - 1))
    return (
      <box visible={!!view()?.sidebar.length}>
        <Lines lines={view()?.sidebar ?? []} />
      </box>
    )
  }
  const Strip = () => (
    <box paddingLeft={2} flexShrink={0} visible={!sidebars() && !!view()?.strip.length}>
      <Row spans={view()?.strip ?? []} />
    </box>
  )
  // Call it inside a reactive scope: it tells Python which session is on screen, and again when Python restarts.
  const follow = () =>
    createEffect(() => {
      const variables = Object.fromEntries(welcome().variables.map((name) => [name, process.env[name] ?? ""]))
      send(welcome().variables.length ? "looking" : "hello", { variables })
    })
  const commands = () => Object.entries(welcome().commands)
  const dispose = () => (host.renderer.keyInput.off("keypress", onKey), delete globalThis[CLAIM])
  return { receive, send, follow, commands, dispose, Sidebar, Strip }
}

async function tui(api) {
  if (globalThis[CLAIM]) return
  globalThis[CLAIM] = true
  const panel = createPanel({
    renderer: api.renderer,
    session: () => api.route.current.params?.sessionID ?? "",
    send: (command) => api.client.tui.publish({ body: { type: "tui.command.execute", properties: { command } } }),
    color: (tone) => api.theme.current[{ muted: "textMuted", accent: "primary" }[tone] ?? tone],
    toast: api.ui.toast,
    covered: () => api.ui.dialog.open,
    select: (sessionID) => api.route.navigate("session", { sessionID }),
    dialog: (render, closed) => (api.ui.dialog.replace(render, closed), api.ui.dialog.setSize("large")),
  })
  api.event.on("tui.command.execute", (event) => panel.receive(event.properties.command))
  api.lifecycle.onDispose(panel.dispose)
  function Wiring() {
    panel.follow()
    createEffect(() => {
      const commands = panel.commands().map(([name, title]) => ({
        name: `${NAME}.${name}`, title, category: NAME, namespace: "palette", slashName: name,
        run: () => (api.ui.dialog.clear(), panel.send(name)),
      }))
      onCleanup(api.keymap.registerLayer({ commands }))
    })
    return <panel.Strip />
  }
  api.slots.register({ order: 50, slots: { sidebar_content: () => <panel.Sidebar />, app_bottom: () => <Wiring /> } })
}

function setup(ctx) {
  if (!ctx.ui?.slot || globalThis[CLAIM]) return undefined
  globalThis[CLAIM] = true
  const session = () => ctx.ui.router.current().sessionID ?? ""
  const location = () => ctx.data.session.get(session())?.location ?? ctx.location ?? ctx.data.location.default()
  const colors = () => ctx.theme.text
  const panel = createPanel({
    renderer: ctx.renderer,
    session,
    send: (text) => ctx.client.rpc(RPC).send(text, { location: { directory: location().directory } }),
    color: (tone) => ({ text: colors().base, muted: colors().muted })[tone] ?? colors().feedback[tone === "accent" ? "info" : tone].base,
    toast: (toast) => ctx.ui.toast.show(toast),
    covered: () => ctx.keymap.mode.current() === "modal",
    select: (sessionID) => ctx.ui.router.navigate({ type: "session", sessionID }),
    dialog: (render, closed) => (ctx.ui.dialog.show(render, closed), ctx.ui.dialog.set({ size: "large" })),
  })
  const stop = ctx.data.listen(({ details: event }) => {
    if (event.type === `rpc.${NAME}.message` && event.location?.directory === location().directory) panel.receive(event.data.text)
  })
  function Wiring() {
    panel.follow()
    ctx.keymap.layer(() => ({
      mode: "global",
      commands: panel.commands().map(([name, title]) => ({
        id: `${NAME}.${name}`, title, group: NAME, palette: true, slash: { name },
        run: () => (ctx.ui.dialog.clear(), panel.send(name)),
      })),
    }))
    return <box visible={false} />
  }
  ctx.ui.slot({ append: "app", render: () => <Wiring /> })
  ctx.ui.slot({ prepend: "sidebar.content", render: () => <panel.Sidebar /> })
  ctx.ui.slot({ append: "session.composer.top", render: () => <panel.Strip /> })
  return () => (stop(), panel.dispose())
}

const hash = [...import.meta.url.split("?")[0]].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) >>> 0, 0).toString(36)

export default { id: `${NAME}-panel-${hash}`, tui, setup }
