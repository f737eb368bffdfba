"""OpenCode's matching, written the obvious way, to check the product's against."""

import re


def plain_match(pattern, text):
    source = re.escape(pattern.replace("\\", "/")).replace(r"\*", ".*").replace(r"\?", ".")
    return re.fullmatch(re.sub(r"\\ \.\*$", "( .*)?", source), text.replace("\\", "/"), re.S)


def plain_decision(rules, permission, text):
    for name, pattern, action in reversed(rules):
        if plain_match(name, permission) and plain_match(pattern, text):
            return action
    return "ask"
