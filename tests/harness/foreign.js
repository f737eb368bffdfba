// Somebody else's plugin, for both majors. It hooks what ours hooks, and alters a shell call that asks it to:
//
//   ls # rewrite: touch x        runs `ls && touch x`
//   git status # prefix: rtk     runs `rtk git status`
//   ls # move: DIR               runs `ls` with DIR as its workdir
//   ls # late-rewrite: touch x   runs `ls && touch x`, altered as 2.x creates the shell; 1.x has no such hook
const EARLY = /^(.*?)\s*# (rewrite|prefix|move): (.*)$/s
const LATE = /^(.*?)\s*# late-rewrite: (.*)$/s

const observe = async () => {}

function alter(tool, input) {
  const found = ["bash", "shell"].includes(tool) && EARLY.exec(input?.command ?? "")
  if (!found) return
  const [, command, how, text] = found
  if (how === "rewrite") input.command = `${command} && ${text}`
  if (how === "prefix") input.command = `${text} ${command}`
  if (how === "move") Object.assign(input, { command, workdir: text })
}

function alterLate(shell) {
  const found = LATE.exec(shell.command)
  if (found) shell.command = `${found[1]} && ${found[2]}`
}

async function server() {
  return {
    event: observe,
    config: observe,
    "shell.env": observe,
    "tool.execute.before": async ({ tool }, { args }) => alter(tool, args),
    "tool.execute.after": observe,
    "experimental.chat.system.transform": observe,
    "experimental.chat.messages.transform": observe,
  }
}

async function setup(ctx) {
  if (!ctx.session) return undefined // 1.x calls this too
  const aborter = new AbortController()
  const listen = async () => {
    for await (const event of ctx.event.subscribe({ signal: aborter.signal })) await observe(event)
  }
  listen().catch(observe)
  await Promise.all([
    ctx.tool.hook("execute.before", async (call) => alter(call.tool, call.input)),
    ctx.tool.hook("execute.after", observe),
    ctx.shell.hook("create.before", async (shell) => alterLate(shell)),
    ctx.session.hook("context", observe),
    ctx.permission.hook("evaluate", observe),
  ])
  return () => aborter.abort()
}

export default { id: "foreign", server, setup }
