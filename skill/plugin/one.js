// OpenCode 1.x loads plugins/NAME.js and 2.x loads plugins/NAME/index.js. 2.x sees this file too, so it has
// an id of its own and an empty setup.
import plugin from "./opencode-tools/index.js"

export default { id: `${plugin.id}-1`, server: plugin.server, setup() {} }
