// Loads the relay from BENCH_RELAY, and writes to BENCH_TIMES how long OpenCode spends waiting for it.
import { appendFileSync } from "node:fs"

const timed = (name, work) => async (...args) => {
  const began = performance.now()
  const result = await work(...args)
  const seconds = (performance.now() - began) / 1000
  const agent = args[0]?.agent ?? args[1]?.messages?.[0].info.agent
  if (agent !== "opencode-tools") appendFileSync(process.env.BENCH_TIMES, `${name} ${seconds}\n`)
  return result
}
const load = async () => (await import(process.env.BENCH_RELAY)).default
const HOOK = "experimental.chat.messages.transform"

export default {
  id: "stopwatch",
  server: timed("start", async (input) => {
    const hooks = await (await load()).server(input)
    return { ...hooks, config: timed("start", hooks.config), [HOOK]: timed("hook", hooks[HOOK]) }
  }),
  setup: (ctx) =>
    ctx.session &&
    timed("start", async () => {
      const session = { ...ctx.session, hook: (name, work) => ctx.session.hook(name, timed("hook", work)) }
      const permission = { ...ctx.permission, hook: (name, work) => ctx.permission.hook(name, timed("evaluate", work)) }
      return (await load()).setup({ ...ctx, session, permission })
    })(),
}
