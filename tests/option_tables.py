"""Write the option tables of docs/configuration.md from the declarations: `python3 tests/option_tables.py`."""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import opencode_tools as tools  # noqa: E402

PAGE = ROOT / "docs" / "configuration.md"
TABLES = {
    "reviewer": tools.REVIEWER_OPTIONS,
    "todo": tools.TODO_OPTIONS,
    "notify": tools.NOTIFY_OPTIONS,
    "away": tools.AWAY_OPTIONS,
    "checks": tools.CHECK_OPTIONS,
    "sandbox": tools.SANDBOX_OPTIONS,
    "ntfy": tools.NTFY_OPTIONS,
    "review": tools.REVIEW_OPTIONS,
    "watchdog": list(tools.ADVISOR_OPTIONS.values()),
}


def default(option):
    return "none" if option.default in ("", None, [], {}, tools.UNLIMITED) else f"`{json.dumps(option.default)}`"


def for_a_project(option):
    """What a repository's file may do with the option."""
    if option.project == "always":
        return "yes"
    if not option.tighter:
        return "with trust" if option.project == "trust" else "no"
    if option.kind == "boolean":
        free = "switch off" if option.tighter == "lower" else "switch on"
    elif option.kind == "choice":
        free = f"towards `{json.dumps(option.allowed[0 if option.tighter == 'lower' else -1])}`"
    else:
        free = {"lower": "lower", "higher": "raise", "more": "add", "fewer": "remove"}[option.tighter]
    if option.project == "tighter with trust":
        return f"only {free}, with trust"
    return f"{free}; else with trust" if option.project == "trust" else f"only {free}"


COLUMNS = {
    "Option": lambda option: f"`{option.key}`",
    "Type": tools.option_type,
    "Default": default,
    "Meaning": lambda option: option.meaning,
    "Variable": lambda option: f"`{option.variable}`" if option.variable else "",
    "A project may set it": for_a_project,
}


def table(options):
    used = {heading: cell for heading, cell in COLUMNS.items() if any(map(cell, options))}
    rows = [used, ["---"] * len(used), *([cell(option) for cell in used.values()] for option in options)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def refreshed(page):
    return re.sub(
        r"(?s)(<!-- options: (\w+) -->\n).*?(?=<!-- end -->)",
        lambda found: f"{found[1]}\n{table(TABLES[found[2]])}\n",
        page,
    )


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text("utf-8")), "utf-8")
