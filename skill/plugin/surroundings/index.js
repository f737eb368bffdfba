// Loaded first in our private OpenCode, which was started with a configuration folder of its own and has read it by
// now. This puts back the variables that Python changed for that, so that the user's plugins find their own files.
for (const [name, value] of Object.entries(JSON.parse(process.env.OPENCODE_TOOLS_USERS_VARIABLES))) {
  if (value === null) delete process.env[name]
  else process.env[name] = value
}

export default { id: "opencode-tools-surroundings", server: async () => ({}), setup() {} }
