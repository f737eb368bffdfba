# The advisor does nothing until it has a model. `opencode models` lists them; "inherit" is the agent's own.
# modelRoles:
#   advisor: provider/model

# Guidance for every advisor. @./file.md pulls in a file.
# instructions: |
#   Prefer small, concrete findings.

advisor:
  reviewMode: turn            # turn: after each step; agent-end: when the agent stops
  reviewInterval: 1
  continueSeverity: concern   # what wakes the agent after its final answer
  # maxCostPerConversation: 0.50

# retry:
#   fallbackChains:
#     advisor: [other-provider/model]

# A roster takes the place of the one default advisor.
# advisors:
#   - name: Security
#     model: provider/model:high
#     tools: [read, grep]
#     reviewMode: agent-end
#     instructions: Watch for leaked secrets and for injection.
