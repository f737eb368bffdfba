"""Configurations that `setup` must make ask without loosening, and what it may do to any decision."""

ASKED = ("bash", "edit", "webfetch")
PERMISSIONS = (*ASKED, "read", "task", "external_directory")
TEXTS = ("make", "rm -rf x", "git status", "git push origin", "git", "a.md", "src/a.py", ".env", ".opencode/plans/a.md")


def listed(*rules):
    return [dict(zip(("action", "resource", "effect"), rule.split(":"))) for rule in rules]


EITHER_MAJOR = {
    "nothing": {},
    "one word": {"permission": "allow"},
    "all allowed": {"permission": {"*": "allow"}},
    "all denied": {"permission": {"*": "deny"}},
    "all denied but some": {"permission": {"*": "deny", "read": "allow", "bash": {"git *": "allow"}}},
    "all denied but edits": {"permission": {"*": "deny", "edit": "allow"}},
    "denied last": {"permission": {"bash": "allow", "edit": "allow", "*": "deny"}},
    "each allowed": {"permission": dict.fromkeys(ASKED, "allow")},
    "one denied": {"permission": {"webfetch": "deny"}},
    "denials only": {"permission": {"bash": {"rm *": "deny"}, "edit": {".env": "deny"}}},
    "catch-all first": {"permission": {"bash": {"*": "allow", "git *": "allow", "git push *": "deny"}}},
    "catch-all last": {"permission": {"bash": {"rm *": "deny", "*": "allow"}}},
    "denial for any tool": {"permission": {"*": {"*": "allow", "rm *": "deny", ".env": "deny"}}},
    "tools switched off": {"tools": {"bash": False, "write": False}},
    "agents with rules": {
        "agent": {
            "plan": {"permission": {"edit": {"*.md": "allow"}}},
            "docs": {"description": "Writes.", "permission": {"bash": "deny"}},
        }
    },
}
ONLY_2 = {
    "empty list": {"permissions": []},
    "list of denials": {"permissions": listed("shell:rm *:deny", "edit:.env:deny")},
    "list that allows": {"permissions": listed("*:*:allow", "shell:git *:allow", "shell:git push *:deny")},
    "list that denies": {"permissions": listed("*:*:deny", "shell:git *:allow")},
    "list with agents": {
        "permissions": listed("shell:rm *:deny"),
        "agents": {"plan": {"permissions": listed("shell:git push *:deny")}},
    },
    "both forms": {"permission": {"bash": {"rm *": "deny"}}, "permissions": listed("edit:.env:deny")},
}
CONFIGURATIONS = {1: EITHER_MAJOR, 2: {**EITHER_MAJOR, **ONLY_2}}


def decisions(agents, decide):
    return {
        (agent, name, text): decide(agent, name, text) for agent in agents for name in PERMISSIONS for text in TEXTS
    }


def wrong_changes(before, after):
    """No decision may get laxer or become a denial, none of another permission may change, and none be left unasked."""
    changed = {key: (old, after[key]) for key, old in before.items() if old != after[key]}
    tightened = ("allow", "ask")
    wrong = {key: change for key, change in changed.items() if change != tightened or key[1] not in ASKED}
    return {**wrong, **{name: "is not asked about" for name in ASKED if after["build", name, "make"] == "allow"}}
