// Times `true` bare, in our sandbox and in @anthropic-ai/sandbox-runtime's, in turns, each started by this one process.
import { spawn } from "node:child_process"
import { once } from "node:events"
import { createInterface } from "node:readline"
import { pathToFileURL } from "node:url"

const [library, rounds, ...keeperCommand] = process.argv.slice(2)
const keeper = spawn(keeperCommand[0], keeperCommand.slice(1), { stdio: ["pipe", "pipe", "inherit"] })
const answers = createInterface(keeper.stdout)[Symbol.asyncIterator]()
const { folder } = JSON.parse((await answers.next()).value)

async function run(shell, line) {
  const [status] = await once(spawn(shell, ["-c", line], { stdio: ["ignore", "ignore", "inherit"] }), "exit")
  if (status !== 0) throw new Error(`${shell} ended with ${status}`)
}

const ways = {
  bare: () => run("/bin/bash", "true"),
  launcher: () => run(`${folder}/inside/bash`, "true"),
  async ours() {
    keeper.stdin.write("\n")
    await answers.next()
    await ways.launcher()
  },
}
const theirs = library && (await import(pathToFileURL(`${library}/dist/index.js`))).SandboxManager
if (theirs) {
  await theirs.initialize({
    network: { allowedDomains: [], deniedDomains: [] },
    filesystem: { allowWrite: ["."], denyWrite: [], denyRead: ["~/.ssh", ".env"] },
  })
  ways.theirs = async () => {
    await run("/bin/bash", await theirs.wrapWithSandbox("true"))
    theirs.cleanupAfterCommand()
  }
}
const seconds = {}
for (let round = 0; round < rounds; round++) {
  for (const [name, way] of Object.entries(ways)) {
    const started = performance.now()
    await way()
    ;(seconds[name] ??= []).push((performance.now() - started) / 1000)
  }
}
console.log(JSON.stringify(seconds))
keeper.stdin.end()
await Promise.all([once(keeper, "exit"), theirs && theirs.reset()])
process.exit()
