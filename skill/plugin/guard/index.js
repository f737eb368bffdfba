// Loaded last in our private OpenCode, after the user's provider plugins. Those may also add MCP servers, instructions
// and rules, or change a message's model, so this puts back what Python asked for.
const wanted = () => JSON.parse(process.env.OPENCODE_CONFIG_CONTENT)

async function server() {
  return {
    config: async (config) => {
      const { mcp, agent } = wanted()
      Object.assign(config, { mcp, instructions: [], agent: { ...config.agent, ...agent } })
    },
    "chat.message": async ({ agent, model }, { message }) => {
      Object.assign(message, { agent: agent ?? message.agent, model: { ...message.model, ...model } })
    },
    "experimental.chat.system.transform": async (_, { system }) => {
      // What a plugin puts before our prompt stays, as its provider may insist on it.
      const ours = system.findIndex((text) => Object.values(wanted().agent).some(({ prompt }) => text.includes(prompt)))
      if (ours >= 0) system.splice(ours + 1)
    },
  }
}

async function setup(ctx) {
  if (!ctx.session) return // 1.x calls this too
  await ctx.mcp.transform((servers) => {
    for (const [name] of servers.list()) if (!(name in wanted().mcp.servers)) servers.remove(name)
  })
  await ctx.session.hook("context", (request) => void request.system.splice(1))
}

export default { id: "opencode-tools-guard", server, setup }
