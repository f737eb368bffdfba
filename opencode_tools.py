#!/usr/bin/env python3
"""Leave an OpenCode agent working, and trust what comes back.

This one file holds five tools: a permission reviewer with notifications, a permission audit, a todo reminder, an
advisor, and a review committee with a verify gate. The audit and the gates are commands that run and end. The others
live in a resident process, which a small plugin in OpenCode (the relay) starts for each project:

    OpenCode -> relay -> Host -> Event -> Dispatcher -> Conversation -> each Tool
        ^------ approvals, steering and the panel <-------------------------'

The file is made of parts, and each part of sections. Search for "# Part:" to go from one part to the next; each opens
with its job, its main types and what must stay true.

    Foundations         errors, text, files, secrets, file formats, processes, git and HTTP
    Settings and store  options, trust, switches, SQLite and its migrations
    Commands            permission rules, the shell reader and the local rating of a command
    Models              one way to call a model, one retry policy, and the repository tools
    OpenCode            all that knows a major: configuration, database, adapters, the private server
    Runtime             conversations, the dispatcher, steering and the panel
    Reviewer            rates each permission request, and approves it if the user allows that
    Todo                reminds an agent that stopped with open todos
    Notifier            banners and sounds, when a conversation needs the person
    Advisor             a second model that reads along, and speaks when the agent goes wrong
    Audit               suggests permission rules from how the user really answers
    Review              the two gates: a committee reviews a change, and `verify` checks the fixes
    Entry points        the resident process, set-up, the doctor and the command line

A part uses only those above it, and the tools, from Reviewer to Review, never use each other. Within a part, a section
uses only those above it. tests/test_structure.py checks both.

Where to start:

    Where is a request approved?      Reviewer.run, and Reviewer.on_hook
    What stops a wrong approval?      checked_action, rate_command, Evidence, is_cleared and find_referral
    How is a tool added?              register_tool, with the Todo part as the smallest example

docs/architecture.md has the glossary. Costly imports and patterns load on first use, so that short commands stay short.
"""

from __future__ import annotations

import os
import sys

if __name__ == "__main__" and os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
    del sys.path[0]  # this file may lie in a repository, whose own json.py must never be imported

import contextlib
import enum
import functools
import importlib
import io
import itertools
import json
import re
import stat
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Collection, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Callable, Generic, Literal, NamedTuple, NoReturn, TypeVar, Union, cast, get_args

__version__ = "0.1.0"

T = TypeVar("T")
Key = TypeVar("Key")
Json = dict[str, Any]


# ======================================================================================================================
# Part: Foundations
#
# Small things that every other part uses, and that know nothing of OpenCode's API or of any tool. A failure that a
# person can act on is a `Problem`, which only the command line and the panel print. `redact` and `is_secret_name` are
# the one redactor and the one list of secret files. `Stamps` and `Reloading` notice when a file changes. `Child` runs a
# program, `git` reads a repository, and `HttpExchange` makes one request.
#
# What must stay true: every parser has a limit and takes linear time below it; a file is replaced in one step; a child
# process ends with us; text from outside passes through `plain` before it reaches a terminal, and through `fenced`
# before it reaches a model.
# ======================================================================================================================


# ---- Deferred loading ------------------------------------------------------------------------------------------------


class Deferred:
    """Stands for a module or a pattern until one of its attributes is needed, and then keeps that attribute."""

    def __init__(self, load: Callable[[], object]) -> None:
        self._load = load

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._load(), name)
        setattr(self, name, value)
        return value


def deferred_import(name: str) -> Any:
    """Return a stand-in for a module, which imports it on first use."""
    return Deferred(lambda: importlib.import_module(name))


def regex(source: str, flags: int = 0) -> re.Pattern[str]:
    """Return a pattern that is compiled on first use, so that a command pays only for those that it needs."""
    return cast("re.Pattern[str]", Deferred(lambda: re.compile(source, flags)))


if TYPE_CHECKING:
    import argparse
    import array
    import asyncio
    import base64
    import bisect
    import codecs
    import compileall
    import datetime
    import difflib
    import fcntl
    import gc
    import glob
    import hashlib
    import html
    import ipaddress
    import queue
    import shlex
    import shutil
    import signal
    import socket
    import sqlite3
    import struct
    import subprocess
    import tempfile
    import threading
    import traceback
    import wave
    from email import utils as email_utils
    from http import client as http_client
    from urllib import parse as url_parse
    from urllib import request as url_request
else:
    argparse, array, asyncio, base64, bisect = map(deferred_import, "argparse array asyncio base64 bisect".split())
    codecs, compileall, datetime, difflib = map(deferred_import, "codecs compileall datetime difflib".split())
    fcntl, gc, glob, hashlib, html, ipaddress = map(deferred_import, "fcntl gc glob hashlib html ipaddress".split())
    queue, shlex, shutil, signal, socket = map(deferred_import, "queue shlex shutil signal socket".split())
    sqlite3, struct, subprocess, tempfile = map(deferred_import, "sqlite3 struct subprocess tempfile".split())
    threading, traceback, wave = map(deferred_import, "threading traceback wave".split())
    email_utils = deferred_import("email.utils")
    http_client, url_parse, url_request = map(deferred_import, "http.client urllib.parse urllib.request".split())


# ---- Errors ----------------------------------------------------------------------------------------------------------


class Problem(Exception):
    """A failure that a person can act on. Only the command line and the panel print it."""

    status = 1  # the command's exit status

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}. {remedy}" if remedy else cause)
        self.cause = cause
        self.remedy = remedy


class UsageProblem(Problem):
    """A command was called in the wrong way."""

    status = 2


class FormatProblem(Problem):
    """Text that does not follow its format."""

    @classmethod
    def at(cls, text: str, position: int, cause: str) -> FormatProblem:
        """Make a problem that names the line on which this position of the text lies."""
        line = text.count("\n", 0, position) + 1
        return cls(f"line {line}: {cause}")


class StoreProblem(Problem):
    """The store is damaged, cannot be used just now, or is from a newer release."""


class TimeoutProblem(Problem):
    """A program that we ran did not end in time."""


class HostProblem(Problem):
    """OpenCode refused a call, or could not be reached."""


class NoSuchSession(HostProblem):
    """OpenCode says that the session does not exist."""


ModelFailure = Literal[
    "transient",  # it may well work a moment later
    "quota",  # the account has run out
    "provider",  # the provider refused, or cannot be reached
    "unknown",  # there is no such model
    "truncated",  # the answer was cut short
    "format",  # the answer was not in the form that we asked for
    "limit",  # the model used all its steps on tools
    "timeout",
]


class ModelProblem(Problem):
    """A model gave no usable answer. `wait` is how many seconds its provider asked us to wait."""

    def __init__(self, kind: ModelFailure, cause: str, remedy: str = "", wait: float = 0) -> None:
        super().__init__(cause, remedy)
        self.kind = kind
        self.wait = wait


def explain(error: BaseException) -> str:
    """Describe any exception for a person, without a traceback."""
    if isinstance(error, Problem):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        if error.filename:
            return f"{error.filename}: {error.strerror}"
        return error.strerror
    return f"{type(error).__name__}: {error}"


# ---- Text ------------------------------------------------------------------------------------------------------------

# Control characters other than tab and newline, the marks that change the direction of text, and lone surrogates.
CONTROLS = regex(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
PLACEHOLDER = regex(r"\{\{(\w+)\}\}")  # {{name}}
SECONDS_IN = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}  # the largest unit first


def plain(text: str) -> str:
    """Show the characters that would command a terminal or reorder a line, instead of obeying them."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 200) -> str:
    """Make text one line that is safe to print, and cut it to `width` characters with an ellipsis."""
    line = plain(" ".join(text.split()))
    if len(line) <= width:
        return line
    return line[: width - 1] + "…"


def head_and_tail(text: str, limit: int) -> str:
    """Shorten text to about `limit` characters by leaving out its middle, and say there how much is missing."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half} characters left out …]\n{text[len(text) - half :]}"


def counted(number: int, noun: str) -> str:
    """Write a number with its noun, as in "1 file" or "1,200 files"."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def tally_text(counts: Mapping[str, int]) -> str:
    """List the counts that are not zero, as in "3 safe, 1 unsafe"."""
    return ", ".join(f"{number} {name}" for name, number in counts.items() if number) or "none"


def money(dollars: float | None) -> str:
    """Write a cost, with four decimals below a dollar, as one model call often costs less than a cent."""
    if dollars is None:
        return "cost unknown"
    if dollars >= 1:
        return f"${dollars:.2f}"
    return f"${dollars:.4f}"


def duration(seconds: float) -> str:
    """Write a length of time in the largest unit that fits, rounded down, as in "3h"."""
    for unit, size in SECONDS_IN.items():
        if seconds >= size:
            return f"{int(seconds // size)}{unit}"
    return "0s"


def now_ms() -> int:
    return int(time.time() * 1000)


def iso_time(milliseconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(milliseconds // 1000)) + f".{milliseconds % 1000:03d}Z"


def parse_time(text: str) -> int:
    """Convert an ISO 8601 date or time, which is UTC unless it says otherwise, to milliseconds since 1970."""
    moment = datetime.datetime.fromisoformat(text.replace("Z", "+00:00"))
    if not moment.tzinfo:
        moment = moment.replace(tzinfo=datetime.timezone.utc)
    return round(moment.timestamp() * 1000)


def digest(content: str | bytes) -> str:
    """Return the SHA-256 hash, in hexadecimal."""
    if isinstance(content, str):
        content = content.encode("utf-8", "replace")
    return hashlib.sha256(content).hexdigest()


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a hint to append to a message, which names the closest known word, or "" if none is close."""
    spelled = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), spelled, 1)
    if close:
        return f" (did you mean {spelled[close[0]]}?)"
    return ""


def fill(template: str, values: Mapping[str, object]) -> str:
    """Replace each {{name}} in one pass, so that a value is never read as a placeholder."""
    unknown = [name for name in PLACEHOLDER.findall(template) if name not in values]
    if unknown:
        placeholder = "{{" + unknown[0] + "}}"
        raise Problem(f"a prompt has the unknown placeholder {placeholder}", f"It may use: {', '.join(values)}.")
    return PLACEHOLDER.sub(lambda found: str(values[found[1]]), template).strip()


def fenced(label: str, text: str) -> str:
    """Enclose untrusted text in tags that it cannot close, as they carry its own hash."""
    tag = f"{label}-{digest(text)[:16]}"
    return f"<{tag}>\n{text}\n</{tag}>"


def columns(rows: Sequence[Sequence[object]]) -> str:
    """Lay out rows as a table, with each column as wide as its widest cell."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    lines = []
    for row in rows:
        cells = [str(cell).ljust(width) for cell, width in zip(row, widths)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def dig(value: Any, *path: str | int, default: Any = None) -> Any:
    """Follow keys and indexes into JSON of unknown shape. What is missing, or null, gives the default."""
    for step in path:
        try:
            value = value[step]
        except (KeyError, IndexError, TypeError):
            return default
    return default if value is None else value


def texts_in(value: Any) -> Iterator[str]:
    """Yield every string among the values of some JSON, at any depth. Keys are left out."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for member in value.values():
            yield from texts_in(member)
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)


def remember(recent: dict[str, T], key: str, value: T, limit: int) -> None:
    """Add to a dictionary that forgets its oldest entry when it is full."""
    recent.pop(key, None)  # so that a known key becomes the newest
    recent[key] = value
    if len(recent) > limit:
        oldest = next(iter(recent))
        del recent[oldest]


# ---- Files and places ------------------------------------------------------------------------------------------------

NAME = "opencode-tools"
MODULE = os.path.realpath(__file__)
DATA_FOLDERS = ("prompts", "rules", "sounds", "skill")
CONFIG_NAMES = ("opencode.json", "opencode.jsonc")  # OpenCode's own configuration
MAX_FILE_BYTES = 16 << 20
# Where each kind of folder lies in the home folder, unless a variable such as XDG_STATE_HOME names another place.
XDG = {"config": ".config", "state": ".local/state", "data": ".local/share", "cache": ".cache"}
USUAL_PROGRAM_FOLDERS = ("~/.opencode/bin", "~/.local/bin", "/opt/homebrew/bin", "/usr/local/bin", "/usr/bin", "/bin")


def home() -> str:
    return os.environ.get("HOME", "").rstrip("/") or os.path.expanduser("~")


def xdg(kind: str, *parts: str) -> str:
    """Return a path in the user's folder for "config", "state", "data" or "cache"."""
    base = os.environ.get(f"XDG_{kind.upper()}_HOME") or f"{home()}/{XDG[kind]}"
    return "/".join((base.rstrip("/"), *parts))


def user_folder(*parts: str) -> str:
    """Return a path in the user's own OpenCode configuration, usually ~/.config/opencode."""
    return xdg("config", "opencode", *parts)


def state_folder(*parts: str) -> str:
    """Return a path in the folder where we keep our state, usually ~/.local/state/opencode-tools."""
    return xdg("state", NAME, *parts)


def tilde(path: str) -> str:
    """Shorten a path for display, with ~ for the home folder."""
    if home() != "/" and inside(path, home()):
        return "~" + path[len(home()) :]
    return path


def inside(path: str, folder: str) -> bool:
    """Say whether a path is the folder or lies below it. Only the texts are compared, so resolve links first."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def ancestors(folder: str, top: str = "/") -> list[str]:
    """List the folders from `top` down to `folder`, both included. If `top` is not above it, start at the root."""
    chain = [folder]
    while folder != top and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
        chain.append(folder)
    return chain[::-1]


def data_path(folder: str, *parts: str) -> str:
    """Return a path in one of DATA_FOLDERS.

    These lie beside the module in a bundle, and in a folder of their own after pip.
    """
    beside = os.path.dirname(MODULE)
    for base in (os.path.join(beside, NAME + "-data"), beside):
        if os.path.isdir(os.path.join(base, folder)):
            return os.path.join(base, folder, *parts)
    raise Problem(f"this needs the folder {folder}/ beside {MODULE}", "Copy the whole bundle, or install it with pip.")


@functools.cache
def rule_table(name: str) -> Json:
    """Read rules/NAME.json, once. All callers share the result, so none may change it."""
    return cast(Json, json.loads(read_text(data_path("rules", name + ".json"))))


@functools.cache
def table_words(table: str, key: str) -> frozenset[str]:
    """Return the words of one entry of a rule table, which lists them with spaces between."""
    return frozenset(rule_table(table)[key].split())


@functools.cache
def prompt_template(name: str) -> str:
    return read_text(data_path("prompts", name + ".md"))


def prompt(name: str, /, **values: object) -> str:
    """Return prompts/NAME.md with its placeholders filled in."""
    return fill(prompt_template(name), values)


@functools.cache
def prompt_phrases() -> dict[str, str]:
    return cast("dict[str, str]", json.loads(read_text(data_path("prompts", "phrases.json"))))


def phrase(name: str, /, **values: object) -> str:
    """Return a heading or a label for a model from prompts/phrases.json, with its placeholders filled in."""
    return fill(prompt_phrases()[name], values)


def read_bytes(path: str, limit: int = MAX_FILE_BYTES) -> bytes:
    """Read a whole file, but refuse one that is larger than the limit or is not a regular file."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise FormatProblem(f"{tilde(path)}: not a regular file")  # opening a pipe would wait for ever
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise FormatProblem(f"{tilde(path)}: larger than {limit:,} bytes")
        return file.read()


def read_text(path: str, limit: int = MAX_FILE_BYTES) -> str:
    """Read a UTF-8 file exactly as it is, so that an edit can keep its byte-order mark and line ends."""
    try:
        return read_bytes(path, limit).decode("utf-8")
    except UnicodeDecodeError:
        raise FormatProblem(f"{tilde(path)}: not UTF-8 text", "Save it as UTF-8.") from None


def tidy(text: str) -> str:
    """Drop a byte-order mark, and make every line end a plain newline."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_file(path: str, parse: Callable[[str], T], text: str | None = None) -> T:
    """Parse a file, or its `text` if that was read already, and name the file in any problem with its format."""
    if text is None:
        text = read_text(path)
    try:
        return parse(text)
    except FormatProblem as problem:
        raise FormatProblem(f"{tilde(path)}: {problem}") from None


def write_file(path: str, content: str | bytes, mode: int = 0o644) -> None:
    """Replace a file in one step. A link to it stays a link, and it keeps its permissions."""
    path = os.path.realpath(path)
    folder = os.path.dirname(path)
    folder_mode = 0o700 if mode == 0o600 else 0o777  # a private file gets a private folder
    os.makedirs(folder, mode=folder_mode, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=folder, prefix=".draft-")
    try:
        with open(descriptor, "wb") as file:
            if isinstance(content, str):
                content = content.encode("utf-8", "replace")
            file.write(content)
        if os.path.exists(path):
            mode = os.stat(path).st_mode & 0o777
        os.chmod(draft, mode)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise


def files_under(folder: str) -> list[str]:
    """List the files at any depth below a folder, in order, without Python's caches."""
    found = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(path for path in found if "__pycache__" not in path)


def bundle_files() -> dict[str, str]:
    """Return the path of each file of the running copy, by its name in a bundle."""
    files = {"opencode_tools.py": MODULE}
    for folder in DATA_FOLDERS:
        base = data_path(folder)
        files.update({folder + path[len(base) :]: path for path in files_under(base)})
    return files


def stamp(path: str) -> tuple[int, ...]:
    """Return a value that changes whenever the file does.

    It starts with the inode, and is empty if there is no file.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Stamps(dict[str, tuple[int, ...]]):
    """The files that a result was made from, those that were absent included, each with its `stamp`.

    Whatever makes the result adds to it, by asking `exists` before it reads a file.
    """

    def exists(self, path: str) -> bool:
        """Say whether the file exists, and note it as one that the result depends on. The first answer stands."""
        return bool(self.setdefault(path, stamp(path)))

    def changed(self) -> str:
        """Return the first file that has changed, appeared or gone since it was noted, or "" if none has."""
        for path, seen in self.items():
            if stamp(path) != seen:
                return path
        return ""


class Reloading(Generic[T]):
    """A value that is loaded again when one of its files changes.

    It holds the last value and the stamps that `load` noted for it. Only `get` replaces them.
    """

    def __init__(self, load: Callable[[Stamps], T]) -> None:
        self.load = load
        self.stamps = Stamps()
        self.value = load(self.stamps)

    def get(self) -> T:
        if self.stamps.changed():
            stamps = Stamps()
            self.value = self.load(stamps)
            self.stamps = stamps  # only now, so that a load that failed is tried again
        return self.value


def take_lock(path: str) -> int | None:
    """Lock a file without waiting.

    Return a descriptor that holds the lock until it is closed or we end, or None if another holds it.
    """
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_locked(path: str) -> bool:
    """Say whether a living process holds the lock on this file."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextlib.contextmanager
def taking_turns(path: str) -> Iterator[None]:
    """Wait for the lock on this file, and hold it until the `with` block ends."""
    with open(path, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def find_program(name: str) -> str | None:
    """Find a program on PATH or in the usual places, as cron and agent hosts give a short PATH."""
    folders = [*os.environ.get("PATH", "").split(os.pathsep), *map(os.path.expanduser, USUAL_PROGRAM_FOLDERS)]
    absolute = filter(os.path.isabs, folders)  # a relative entry could find a repository's file
    return shutil.which(name, path=os.pathsep.join(absolute))


# ---- Secret files ----------------------------------------------------------------------------------------------------

# Files that no model is shown and no local rule reads. Case is ignored, and * stays within one name.
SECRET_FILE_NAMES = """
    .env .env.* .env-* .env_* *.env .env~ *.env.local .envrc .envrc.* .dev.vars .flaskenv *.pem *.key *.p8 *.p12
    *.pkcs12 *.pfx *.ppk *.jks *.keystore *.kdbx *.gpg *.ovpn *.keytab id_rsa* id_dsa* id_ecdsa* id_ed25519* *_rsa
    *_dsa *_ecdsa *_ed25519 .authinfo .pg_service.conf .netrc _netrc .npmrc .pypirc .pgpass .my.cnf .s3cfg .boto
    .htpasswd .git-credentials .dockercfg .vault-token .vault_pass* .terraformrc credentials .credentials
    credentials.json .credentials.json credentials.yml credentials.yaml credentials.toml credentials.ini
    credentials.csv credentials.txt credentials.xml *_credentials.json *-credentials.json client_secret*.json
    service-account*.json service_account*.json serviceaccount*.json secret.txt secret.json secret.yml secret.yaml
    secrets secrets.txt secrets.json secrets.yml secrets.yaml secrets.toml secrets.*.json secrets.*.yml secrets.*.yaml
    secret.toml secrets.ini secrets.properties .secret .secrets .secrets.* *.secret *.secrets .token token.json
    token.txt api_key.txt api-key.txt apikey.txt password.txt passwords.txt key.properties keystore.properties
    wp-config.php auth.json kubeconfig *.kubeconfig *.tfvars *.tfvars.json *.tfstate *.tfstate.backup .bash_history
    .zsh_history .psql_history .mysql_history opencode-tools.json opencode-tools.jsonc
"""
SECRET_PATHS = """
    .ssh .aws .gnupg .azure .kube .password-store .secrets .docker/config.json .config/gh .config/gcloud
    .config/opencode/opencode.json .config/opencode/opencode.jsonc .local/state/opencode/service.json etc/shadow
    etc/gshadow proc/*/environ
"""
PUBLIC_FILE_NAMES = "*.example *.sample *.template *.dist *.pub .env.defaults"
# All else in a folder named secrets is secret. These stay in view, as a package may have that name.
SOURCE_FILE_NAMES = """
    *.py *.pyi *.go *.rs *.js *.jsx *.mjs *.cjs *.ts *.tsx *.vue *.svelte *.java *.kt *.scala *.cs *.c *.h *.cc *.cpp
    *.hpp *.swift *.rb *.php *.ex *.exs *.dart *.lua *.sh *.tf *.proto *.html *.css *.md *.mdx *.rst *.adoc go.mod
    go.sum package.json Cargo.toml BUILD BUILD.bazel Makefile Dockerfile README LICENSE .gitignore .gitkeep
"""


@functools.cache
def path_pattern(table: str, ending: str = "$") -> re.Pattern[str]:
    """Finds any word of a table as whole names of a path."""
    choices = "|".join(re.escape(word).replace(r"\*", "[^/]*") for word in table.split())
    return re.compile(rf"(?:^|/)(?:{choices}){ending}", re.I)


@functools.lru_cache(maxsize=1024)
def is_secret_name(path: str) -> bool:
    """Whether a path names a secret file, by its spelling alone."""
    folder, _, name = path.rpartition("/")
    if path_pattern(SECRET_PATHS, "(?:/|$)").search(path):
        return True
    if path_pattern(PUBLIC_FILE_NAMES).match(name):
        return False
    if path_pattern(SECRET_FILE_NAMES).match(name):
        return True
    return "secrets" in folder.lower().split("/") and bool(name) and not path_pattern(SOURCE_FILE_NAMES).match(name)


def is_secret_file(path: str, root: str = "") -> bool:
    """Whether a path names a secret file, or leads to one through links. The folders above `root` do not count."""
    return any(is_secret_name(each.removeprefix(root + "/")) for each in (path, os.path.realpath(path)))


# ---- What a secret looks like ----------------------------------------------------------------------------------------

#
# `redact` looks for each of SECRET_SHAPES on the lines that hold one of its hints. A vendor's key is known by its form.
# Any other value is judged: first the name that it is given, then the value itself. Doubt about a plain word leaves it
# in view, because a redacted command is never approved and redacted code cannot be reviewed. Every line stays where it
# was, nothing that a shell would run is hidden, and time is linear: a pattern consumes whatever it scans without bound.
# These tables are here and not in rules/, because the lone file's audit needs them.

REDACTED = "[REDACTED]"
MAX_PASSES = 4  # hiding one value can change how the quotes after it pair up, and so uncover another
Extent = tuple[int, int]

# Names. Every name of a secret holds one of these.
NAME_HINTS = ("pass", "pw", "secret", "token", "key", "cred", "auth", "dsn")
# The next three are matched against a name in snake case. PGPASSWORD counts, but bypass and compass do not.
SECRET_WORD = regex(
    r"(?:pass_?(?:word|wd|phrase)|secret|token|(?<![a-z])(?:(?:db|ssh|pg|store|key)?pass|pwd?|credentials?|creds|dsn"
    r"|auth|authorization)|(?:api|access|secret|private|signing|encryption|master|license|account|auth|app)_?key"
    r"|(?<![a-z])key$)(?![a-z])"
)
ABOUT_A_SECRET = regex(  # token_url, max_token, public_key
    r"_(?:url|uri|endpoint|file|path|dir|name|id|type|env|var|header|field|label|prompt|length|count|hash|ref|regex"
    r"|pattern|prefix|user|username|host|method|algorithm|format|version|error|message|sha\d*)s?$"
    r"|(?:^|_)(?:max|min|num|is|has|public|page|eos|bos|pad|start|end|first|last|proxy)_(?:pass|token|key)$"
    r"|^existing_"
)
OFTEN_NO_SECRET = regex(r"(?:^token|auth|authorization|credentials|creds|dsn)$")  # a lexer has tokens too
NAME_WORD = regex(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
# Words that may follow the secret word of a name without changing what it holds, as in PASSWORD_PROD.
QUALIFIERS = frozenset(
    "value prod production staging dev test live admin root db mysql redis base old new data".split()
)

# Values that are no secret, whatever their name.
KEYWORDS = frozenset(
    "true false yes no on off none null nil undefined str string bytes bool boolean int number object any text "
    "required optional include omit inherit read write self this test".split()
)
PROSE_WORDS = frozenset(
    "the an your you is are was be been must not cannot to of for in if else or and with enter invalid please "
    "required optional await new".split()
)
STAND_IN = regex(
    r"^[$<{\[~]|^%[\w(]+[%)]|\{\{|[#%]\{|\{[\w.\[\]]*(?:\}|$)|%s\b|^[A-Z]+(?:_[A-Z\d]{1,12})+$"  # $A, {a}, %s, API_KEY
    r"|^\.{0,2}/[a-z_.-]+(?:/|$)|^\.\.?/|^/Users/|^[A-Z]:\\|^\w+://|^--"  # a path, an address, an option
    r"|^[\^v>=]{0,2}\d+\.\d+\.\d|^0x\w{1,8}$|^\.[*+]"  # a version, a small constant, a pattern
    r"|^[\s,;)]|^' |^\W*$"  # the code between two strings
    r"|\.\.\.|…|\*\*\*|\[REDACTED|(?i:x{5}|^xxx|(?<![a-z\d])(?:your|example|dummy|fake|placeholder)(?![a-z\d]))"
)
# A substitution, a variable, or an operator that stands apart or before a command. The & in x7&q9 is none of these.
SHELL_SYNTAX = regex(
    r"`|\$[({]|[<>]\(|\$[A-Z_]{2,}\b|\s[;|&<>]|&&|\|\|"
    r"|[;|&<>](?:[\s.~/$'\"]|[a-z][a-z\d./_-]{0,60}(?:[\s;|&<>'\"]|$))"
)
CODE = regex(r"[*&@:!-]{0,2}[A-Za-z_$][\w$]*(?:(?:[?!]?\.|::|-)[\w$]+)*[.!?:-]?")  # a variable, a member or a type
CALL = regex(r"[*&@!]?[\w$.:?]+!?[(\[{<]")  # also an index, or a type with parameters
PLAIN_WORDS = regex(r"[A-Za-z][a-z]+(?:[ -][a-z]+)*|[a-z_-]+\d{2,}")  # in a setting, these are no variable or type
WORD_WITH_DIGITS = regex(r"(?!(?i:u?int|bytes|sha|base|utf|arg|[a-z])\d+$)[A-Za-z]+\d[a-z\d]*!?")  # hunter2, not int64

# The parts of the shapes. LINE_START allows for grep's path:12:, a line's number, and a diff's mark or hunk header.
LINE_START = r"(?m:^)(?:\S{1,200}[:-]\d+[:-]|[\w/.-]{1,200}\.\w+:| {0,6}\d+[:|\t] ?|@@ [-+\d, ]{1,40} @@)?[-+ ]?"
NEXT_LINE = rf"\r?\n{LINE_START}[ \t]{{0,40}}"
LINE_END = r"(?=[ \t]{0,40}(?: #|\r?\n|\Z))"
GAP = r"[ \t]{0,40}"
QUOTE = r"(?:\\{0,3}[\"'])"  # inside JSON, a quote is escaped
# A whole name that holds a hint, which secrecy() then judges. PASS: is a test's result.
HOLDS_HINT = rf"(?=[\w.-]{{0,80}}?(?i:{'|'.join(NAME_HINTS)}))"
NAMED = rf"(?:(?<![\w.\\-])|(?<=\\n))(?!PASS: ){HOLDS_HINT}(?P<name>[\w.-]{{1,100}})(?![\w.-])"
TYPE = r"(?:\??: ?[\w.&'\[\]<>| ]{1,40}?| string|\[\d*\])"  # : str in Python, string in Go, [] in C
OPERATOR = r"(?:=>|[:?|]{0,2}=|[=!]==?|:|<-|\|\||\?\?)"
STRING_PREFIX = r"(?:[bru@N]|\[\]byte\(|String::from\()?"
STRING = rf"{STRING_PREFIX}(?P<quote>\"\"\"|{QUOTE})(?P<quoted>(?:(?!(?P=quote))(?:\\.|[^\\\n]))+)(?P=quote)"
WORD = r"(?P<word>[^\s\"'`\\;|&<>]*[^\s\"'`\\;|&<>),}])"
EXPRESSION = r"(?P<code>[^\s\"'`\\;|&<>(),\[\]{}]+[(\[{<]?)"  # with the bracket that makes it a call or a type
EQUALS = rf"(?:=| {GAP}={GAP})"  # in PASSWORD= reboot, the last word is a command
SETTING = r"(?P<setting>(?<= )[a-z]+(?: [a-z]+){1,8}|[^\s\"'`;|&<>(),]+)"
NAME_KEY = rf"(?i:name|key){QUOTE}? ?[:=] ?{QUOTE}?"
VALUE_KEY = rf"{QUOTE}?(?i:value){QUOTE}? ?[:=] ?"
YAML_INDENT = rf"{GAP}(?:- )?(?=[\w.-]{{1,100}}: )"
YAML_BLOCK = rf"[|>]-?{NEXT_LINE}(?<=  )"
XML_TEXT = r"(?:<!\[CDATA\[)?(?P<quoted>[^<>\n]+?)(?:\]\]>)?</"
SOME_OPTIONS = r"(?:[\w.=\"'$:/-]{1,60} ){0,8}"
STRING_OR_WORD = rf"(?:{STRING}|{WORD})"


def vendor_key(prefixes: str, rest: str) -> tuple[tuple[str, ...], re.Pattern[str]]:
    """The shape of a key that starts with one of these prefixes, also straight after an escaped line break."""
    start = "|".join(prefixes.replace(".", r"\.").split())
    return tuple(prefixes.lower().split()), regex(rf"(?:(?<![\w-])|(?<=\\n)|(?<=^-))(?P<key>(?:{start}){rest})", re.M)


# Each shape has hints in lower case, and a pattern whose last group is the secret. That group's name says how to judge
# it: a `key` is always hidden; `quoted` text and a `word` are data; a `setting` probably is; `code` probably is not.
# `noise` is hidden only if it looks generated. A shape with no `name` group is judged as a password.
SECRET_SHAPES: list[tuple[tuple[str, ...], re.Pattern[str]]] = [
    # OpenAI, Anthropic and their like, but not sk-learn-compatible-estimators
    vendor_key("sk-", r"(?=[\w-]{0,200}[A-Z\d])[\w-]{20,}"),
    # GitHub, Stripe
    vendor_key("ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ sk_live_ sk_test_ rk_live_ rk_test_ whsec_", r"\w{16,}"),
    # GitLab, PyPI, Slack, Google, Vault, Docker, Atlassian, Sentry, Tailscale, age
    vendor_key(
        "glpat- glrt- pypi-Ag xoxb- xoxp- xoxa- xoxe- xoxr- xoxs- xapp- AIza ya29. GOCSPX- hvs. hvb. dckr_pat_ ATATT "
        "sntrys_ tskey- AGE-SECRET-KEY-",
        r"(?=[\w-]{0,200}[A-Z\d])[\w=-]{20,}",
    ),
    # npm, Hugging Face, Groq, xAI, Perplexity, DigitalOcean, Shopify, Linear, Supabase
    vendor_key("npm_ hf_ gsk_ xai- pplx- dop_v1_ shpat_ lin_api_ sbp_", r"[A-Za-z\d]{30,}"),
    # AWS
    vendor_key("AKIA ASIA", r"[A-Z\d]{16}\b"),
    # SendGrid
    vendor_key("SG.", r"[\w-]{16,}\.[\w-]{16,}"),
    # A JSON Web Token
    vendor_key("eyJ", r"[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*"),
    # https://hooks.slack.com/services/T0/B0/…
    (("hooks",), regex(r"(?:hooks\.slack\.com/services/|/api/webhooks/)(?P<key>[\w/-]{20,})")),
    # postgres://app:…@host
    (("://",), regex(r"://[^\s:/@]{0,200}:(?!\d+[?#]|pass(?:word|wd)?@)(?P<word>[^\s/'\"`]{1,300})@")),
    # https://…@host
    (("://",), regex(r"://(?=[\w-]{0,200}\d)(?P<word>[\w-]{16,300})(?::|:x-oauth-basic)?@")),
    # app:…@tcp(db:3306)/shop
    (("@tcp(",), regex(r"(?<=\w):(?P<word>[^\s:/'\"`]{1,100})@tcp\(")),
    # auth=("me", "…"), HTTPBasicAuth("me", "…")
    (
        ("auth=(", "auth = (", "basicauth("),
        regex(rf"(?:\bauth ?= ?|BasicAuth)\({QUOTE}[\w.@-]{{1,100}}{QUOTE}, ?{STRING}\)"),
    ),
    # Bearer …
    (("bearer ",), regex(r"\b(?i:bearer) (?=[\w.~+/=-]{0,200}\d)(?P<word>[\w.~+/=-]{12,})")),
    # Authorization: Basic …
    (("authorization",), regex(r"(?i)authorization[\\\"'\]:=, ]{1,8}(?:basic|token|bearer) (?P<word>[\w.~+/=-]{8,})")),
    # Cookie: theme=dark; session=…
    (("cookie",), regex(r"(?i:cookie)[\\\"'\]]{0,3}(?::| =|,|(?= [\"'])) ?[\\\"']{0,2}(?P<cookies>\w[^\n\"'\\]*)")),
    # curl -u admin:…
    (("curl",), regex(rf"\s(?:-[a-zA-Z]{{0,6}}u|--user)[ =]{QUOTE}?[\w.@-]{{1,100}}:(?!\d+\b){WORD}")),
    # mysql -p…
    (("mysql",), regex(rf"\bmysql\w{{0,8}} {SOME_OPTIONS}-p{STRING_OR_WORD}")),
    # redis-cli -a …, and requirepass … in its settings
    (("redis-cli", "requirepass"), regex(rf"\b(?:redis-cli {SOME_OPTIONS}-a|requirepass) {STRING_OR_WORD}")),
    # gh secret set NAME --body …
    (("secret set",), regex(rf"\bsecret set {SOME_OPTIONS}(?:--body|-b)[ =]{STRING_OR_WORD}")),
    # echo … | docker login --password-stdin
    (("password-stdin",), regex(rf"\becho (?:-n )?{STRING_OR_WORD}(?= ?\|[^|\n]{{1,200}}--password-stdin)")),
    # variable "db_password" { default = "…" }, on one line or two
    (('variable "',), regex(rf"\bvariable \"{NAMED}\" \{{(?:{GAP}|{NEXT_LINE})default{GAP}={GAP}{STRING}")),
    # apiKey = `…`, where a shell would allow no space before the backquote
    (NAME_HINTS, regex(rf"{NAMED}(?: =|:) `(?P<code>[\w+/=.-]{{8,300}})`")),
    # A whole line of YAML whose value is full of symbols: password: x7&q9(…
    (NAME_HINTS, regex(rf"{LINE_START}{YAML_INDENT}{NAMED}: {GAP}(?P<noise>[^\s\"']{{16,200}}){LINE_END}")),
    # sshpass -p …, docker login -p …
    (("sshpass", " login "), regex(rf"\b(?:sshpass|login) {SOME_OPTIONS}-p ?{STRING_OR_WORD}")),
    # --password …, ConvertTo-SecureString "…"
    (("--pass", "securestring"), regex(rf"(?:--pass(?:word|phrase)|-SecureString) (?!-|options?\b){STRING_OR_WORD}")),
    # CREATE USER app WITH PASSWORD '…', IDENTIFIED BY '…'
    (("password '", "identified "), regex(rf"(?i)\b(?:password (?=')|identified (?:with \w+ )?by ){STRING}")),
    # machine example.com login me password …, on one line or on several
    (("login ",), regex(rf"\blogin \S{{1,100}}(?: |{NEXT_LINE})password {WORD}{LINE_END}")),
    # password = "…", "token": "…", cfg["secret"] = '…', password: str = "…", but not x ? "password" : "text"
    (NAME_HINTS, regex(rf"(?<!\? [\"']){NAMED}(?:{QUOTE}\]?|{TYPE})?(?:{GAP}{OPERATOR}{GAP}| ={NEXT_LINE}){STRING}")),
    # setPassword("…"), builder.password("…")
    (NAME_HINTS, regex(rf"(?:\b(?i:set|with)|\.(?=password))(?P<name>\w{{1,60}})\({STRING}\)")),
    # setenv("API_TOKEN", "…"), define('DB_PASSWORD', '…')
    (NAME_HINTS, regex(rf"(?i:set|put|env|define|get|fetch|header)\w{{0,20}}\( ?{QUOTE}{NAMED}{QUOTE}, ?{STRING}")),
    # #define PASSWORD "…", ENV API_TOKEN …, set -gx API_TOKEN …, npm config set _authToken …
    (NAME_HINTS, regex(rf"(?:#define|\bENV|\bset(?:env|x| -\w+)|config(?:ure)? set) {NAMED} {GAP}{STRING_OR_WORD}")),
    # name: DB_PASSWORD with value: … on the next line, <add key="ApiKey" value="…"/>
    (NAME_HINTS, regex(rf"{NAME_KEY}{NAMED}{QUOTE}?,?(?: ?|{NEXT_LINE}){VALUE_KEY}{STRING_OR_WORD}")),
    # <password>…</password>, <string name="api_key">…</string>
    (NAME_HINTS, regex(rf"(?:<(?:\w{{1,20}}:)?|name=\"|key=\"){NAMED}(?:\"| [^<>\n]{{1,200}})?>{XML_TEXT}")),
    # DB_PASS=…, ${DB_PASS:-…}, --api-key=…, ?access_token=…, Server=db;Password=…
    (NAME_HINTS, regex(rf"(?:(?=[A-Z\d_]{{1,100}}[=:]|-)|(?<=[?&;])){NAMED}(?:=(?!=)|:-){WORD}")),
    # export db_pass=…, "host=db password=…", but not the argument in f(a, password=b)
    (NAME_HINTS, regex(rf"(?:^|(?<=[\w;] )|(?<=[\"'=])){NAMED}=(?P<setting>[\w-]+)(?=[\s;&\"']|\Z)", re.M)),
    # A whole line of YAML, and one of INI or properties, where code would be indented: password: …, db.password = …
    (
        NAME_HINTS,
        regex(rf"{LINE_START}(?:{YAML_INDENT})?{NAMED}(?:: (?:{YAML_BLOCK}|{GAP})|{EQUALS}){SETTING}{LINE_END}"),
    ),
    # --token …
    (NAME_HINTS, regex(rf"(?=--){NAMED} (?!-)(?:{STRING}|{EXPRESSION})")),
    # password := …, x-api-key: …
    (NAME_HINTS, regex(rf"{NAMED}{QUOTE}?(?:{GAP}(?:[:?]=|=>|:){GAP}|{EQUALS})(?![:=-]){EXPRESSION}")),
]
ALL_HINTS = {hint for hints, _ in SECRET_SHAPES for hint in hints}
ANY_HINT = regex("|".join(map(re.escape, sorted(ALL_HINTS))))
ANY_NAME = regex(NAMED)
COOKIE_VALUE = regex(r"=([\w%.+/:-]{12,}=*)")

# A key after its BEGIN line, on real lines or escaped in a string; then lines of base64 with or without a label.
PRIVATE_KEY = regex(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----"
    r"((?:(?:\s|\\[nr]|[-+>\"',]){1,40}(?:[A-Za-z\d/][A-Za-z\d+/=]{15,}"
    r"|[A-Za-z\d+/]{1,15}={0,2}(?=(?:\s|\\[nr]|[+>\"',]){0,40}-{5,6}END)"
    r"|(?:Proc-Type|DEK-Info): [\w,-]+))+)"
)
KEY_MATERIAL = regex(r"(?:(?<=\\[nr])|(?<!\\))[A-Za-z\d/][A-Za-z\d+/=]{2,}")
ONLY_BASE64 = rf"{LINE_START}{GAP}\"?([A-Za-z\d+/]{{2,76}}={{0,2}})(?:\\n\"[ +,]{{0,2}})?\r?(?:\n|\Z)"
BASE64_LINE = regex(ONLY_BASE64)
BASE64_LINES = regex(rf"(?:{ONLY_BASE64})+")
FULL_WIDTH = regex(r"[A-Za-z\d+/]{64}")
PEM_BEGIN = regex(r"-----BEGIN ([A-Z\d ]+)-----.*\s*\Z")
PEM_END = regex(r".{0,200}-----END ([A-Z\d ]+)-----")


# ---- Redaction -------------------------------------------------------------------------------------------------------


def words_of(text: str) -> list[str]:
    """Split dbPassword, DB_PASSWORD or db-password into the same words in lower case."""
    return [word.lower() for word in NAME_WORD.findall(text)]


@functools.lru_cache(maxsize=1024)
def secrecy(name: str) -> Literal["certain", "possible", "faint", "none"]:
    """How surely a name holds a secret.

    db_password is certain; token and STRIPE_KEY are possible; stripeKey, like cacheKey, is faint; token_url is none.
    """
    words = words_of(name)
    if ABOUT_A_SECRET.search("_".join(words)) or name in ("PWD", "pw"):
        return "none"
    while words and (words[-1] in QUALIFIERS or words[-1].isdigit()):
        words.pop()
    stem = "_".join(words)
    if not SECRET_WORD.search(stem):
        return "none"
    is_some_key = words[-1] == "key" and not SECRET_WORD.search(stem + "_")  # and no kind that is known to be secret
    if is_some_key:
        return "possible" if name.isupper() and len(words) > 1 else "faint"
    ends_in_secret_word = any(found.end() == len(stem) for found in SECRET_WORD.finditer(stem))
    is_ambiguous = OFTEN_NO_SECRET.search(stem) or name.endswith(".token")
    return "certain" if ends_in_secret_word and (name == "TOKEN" or not is_ambiguous) else "possible"


def looks_generated(value: str) -> bool:
    """Whether letters, capitals and digits alternate more often than they do in names such as sha256Digest."""
    for run in re.split(r"[_.:\s-]", value):
        words = NAME_WORD.findall(run)
        numbers = sum(word.isdigit() for word in words)
        if len(run) >= 8 and (numbers >= 3 or (len(words) >= 5 and len(run) < 3 * len(words))):
            return True
    return len(value) >= 32 and not value.strip("0123456789abcdefABCDEF-")


def is_noise(value: str) -> bool:
    """Whether a value is as jumbled as a generated password, whose symbols are then no shell syntax or placeholder."""
    if len(value) < 16 or re.search(r"\s|\$\{|\{\{|`|\[REDACTED|://|\w\.\w+\(|^\$\(|^\$?[A-Z_\d]+$", value):
        return False
    pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+|[^\w./-]", value)
    return len(pieces) >= 8 and len(value) < 3 * len(pieces) + 8


def is_wording(value: str, name: str) -> bool:
    """Whether a value is a keyword, a message, or its name over again, as in PASSWORD = "db-password"."""
    words = words_of(value)
    if " " in value and (value.endswith((".", ":", "?", " ")) or not PROSE_WORDS.isdisjoint(words)):
        return True
    if KEYWORDS.issuperset(words) or words == words_of(name):
        return True
    own_words = {word for word in words_of(name) if any(hint in word for hint in NAME_HINTS)}
    spells_out_the_name = len(words_of(name)) > 1 and set(words_of(name)) <= set(words)
    is_label = " " in value or len(words) <= 2 or spells_out_the_name
    return is_label and not own_words.isdisjoint(words) and not any(map(str.isdigit, words))


def is_secret_value(value: str, name: str, syntax: str) -> bool:
    """Judge what a shape found. The less certain the name and the syntax, the more it must look like a secret."""
    certainty = secrecy(name)
    if certainty == "none" or len(value) < 4 or STAND_IN.search(value):
        return False
    if syntax != "quoted" and CALL.match(value):
        return False
    if certainty == "faint":  # an id or a digest, in one case, is the usual value of such a key
        has_both_cases = value not in (value.lower(), value.upper())
        return len(value) >= 16 and has_both_cases and bool(re.fullmatch(r"[\w+/=-]+", value)) and is_noise(value)
    if looks_generated(value) and " " not in value:
        return True
    if is_wording(value, name):
        return False
    if certainty == "possible":
        return len(value) >= 7 and bool(WORD_WITH_DIGITS.fullmatch(value)) and not is_numbered(value, name)
    if syntax in ("quoted", "word") or (syntax == "setting" and PLAIN_WORDS.fullmatch(value)):
        return True
    if WORD_WITH_DIGITS.fullmatch(value):
        return syntax == "setting" or not is_numbered(value, name)
    return any(map(str.isdigit, value)) and not CODE.fullmatch(value)


def is_numbered(value: str, name: str) -> bool:
    """Whether a value is a numbered variable of the name's own kind, as in token = token2."""
    return value[:-1].lower() in words_of(name)


def is_generated_whole(found: re.Match[str]) -> bool:
    """Whether a shape found a generated secret in a place where no shell would run a part of it."""
    fields = found.groupdict()
    value = found[str(found.lastgroup)]
    in_single_quotes = found.lastgroup == "quoted" and fields.get("quote") == "'"
    is_inert = in_single_quotes or (found.lastgroup in ("quoted", "noise") and not re.search(r"\$\(.*\)", value))
    is_name = CODE.fullmatch(value) and not looks_generated(value)
    is_call = CALL.match(value) and value[-1] in ")]}>,;"
    is_code = found.lastgroup == "noise" and (is_name or is_call)
    ends_in_a_command = re.fullmatch(r"[\w+/=-]+[;|&<>]+[a-z][a-z./_-]*\d?", value)
    return (
        is_inert
        and not is_code
        and not ends_in_a_command
        and secrecy(fields.get("name", "password")) == "certain"
        and is_noise(value)
    )


def secret_spans(found: re.Match[str]) -> Iterator[Extent]:
    """What to hide of a match: its last group, up to anything that a shell would run."""
    syntax = str(found.lastgroup)
    value, start = found[syntax], found.start(syntax)
    if syntax == "key":
        yield found.span(syntax)
    elif syntax == "cookies":
        cookies = COOKIE_VALUE.finditer(found.string, *found.span(syntax))
        yield from (cookie.span(1) for cookie in cookies if looks_generated(cookie[1]))
    elif is_generated_whole(found):
        yield found.span(syntax)
    elif syntax != "noise":
        data = SHELL_SYNTAX.split(value, maxsplit=1)[0]
        is_only_a_prefix = value[len(data) :].startswith(("$", "`")) and data.endswith(tuple("-_:/=."))  # app-${ID}
        if not is_only_a_prefix and is_secret_value(data, found.groupdict().get("name", "password"), syntax):
            yield start, start + len(data)


def private_key_spans(text: str) -> Iterator[Extent]:
    """The lines of a private key. A diff or grep may show them without BEGIN, END or either."""
    has_label = "PRIVATE KEY" in text
    if not has_label and not (len(text) > 128 and FULL_WIDTH.search(text)):
        return
    for key in PRIVATE_KEY.finditer(text):
        yield from (piece.span() for piece in KEY_MATERIAL.finditer(text, *key.span(1)))
    for run in BASE64_LINES.finditer(text):
        lines = list(BASE64_LINE.finditer(text, *run.span()))
        label = PEM_END.match(text, run.end()) or PEM_BEGIN.search(text, max(run.start() - 100, 0), run.start())
        if label and "PRIVATE" in label[1]:
            yield from (line.span(1) for line in lines)
        elif not label and sum(is_key_line(line[1]) for line in lines) >= 2:
            yield from (line.span(1) for line in lines if len(line[1]) >= 16 or line[1].endswith("="))


def is_key_line(line: str) -> bool:
    """PEM has 64 columns and OpenSSH 70, less a leading + taken for a diff's. A digest in hex has only one case."""
    return len(line) in (63, 64, 69, 70) and line not in (line.lower(), line.upper())


def hinted_passages(lowered: str, hints: set[str]) -> list[Extent]:
    """Each line that holds a hint, with the next line, where a value may follow."""
    passages = []
    for hint in hints:
        at = lowered.find(hint)
        while at >= 0:
            line_end = lowered.find("\n", at) + 1 or len(lowered)
            passages.append((lowered.rfind("\n", 0, at) + 1, lowered.find("\n", line_end) + 1 or len(lowered)))
            at = lowered.find(hint, line_end)
    return merged(passages)


def merged(spans: list[Extent]) -> list[Extent]:
    """The spans in order, with those that overlap or touch made one."""
    joined: list[Extent] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def names_a_secret(text: str, passage: Extent) -> bool:
    """Most hints are in words such as author or keys. Passing those over spares the costly shapes."""
    return any(secrecy(name) != "none" for name in ANY_NAME.findall(text, *passage))


def shape_spans(text: str) -> Iterator[Extent]:
    """What the shapes find, each run only where its hints are."""
    lowered = text.replace("İ", "I").lower()  # the one letter that is longer in lower case
    if len(text) < 200 and not ANY_HINT.search(lowered):  # most commands
        return
    present = {hint for hint in ALL_HINTS if hint in lowered}
    named = [each for each in hinted_passages(lowered, present.intersection(NAME_HINTS)) if names_a_secret(text, each)]
    for hints, shape in SECRET_SHAPES:
        if present.isdisjoint(hints):
            continue
        for passage in named if hints is NAME_HINTS else hinted_passages(lowered, present.intersection(hints)):
            for found in shape.finditer(text, *passage):
                yield from secret_spans(found)


def redact(text: str) -> str:
    """Replace each secret with REDACTED. Every line stays where it was."""
    for _ in range(MAX_PASSES):
        spans = [*private_key_spans(text), *shape_spans(text)]
        if not spans:
            break
        kept, position = [], 0
        for start, end in merged(spans):
            kept.append(text[position:start])
            position = end
        text = REDACTED.join([*kept, text[position:]])
    return text


def redact_json(value: Any, name: str = "") -> Any:
    """Redact inside each string, where no escape hides a shape, and by the name of its key."""
    if isinstance(value, dict):
        return {key: redact_json(each, str(key)) for key, each in value.items()}
    if isinstance(value, list):
        return [redact_json(each, name) for each in value]
    if not isinstance(value, str):
        return value
    is_named_secret = secrecy(name) == "certain" or name.lower() in ("token", "authorization", "cookie")
    data = SHELL_SYNTAX.split(value, maxsplit=1)[0]
    if data and (is_named_secret or is_secret_value(data, name, "quoted")):
        return REDACTED + redact(value[len(data) :])
    return redact(value)


# ---- Declaring a subcommand ------------------------------------------------------------------------------------------


class Argument(NamedTuple):
    """One argument of a subcommand: its name, and the keywords for argparse's `add_argument`."""

    name: str
    details: Json


class Command(NamedTuple):
    """A subcommand, as `@command` declared it. `run` returns the exit status, or None for success."""

    name: str
    run: Callable[[argparse.Namespace], int | None]
    example: str
    arguments: tuple[Argument, ...]


COMMANDS: dict[str, Command] = {}  # by name, such as "todo status"; `@command` fills it at import


def argument(name: str, meaning: str, **details: Any) -> Argument:
    return Argument(name, {"help": meaning, **details})


def switch(name: str, meaning: str) -> Argument:
    """Describe an argument that takes no value, such as --yes."""
    return argument(name, meaning, action="store_true")


FORMAT = argument("--format", "how to print the result", choices=("text", "json"), default="text")
SESSION = argument("--session", "one conversation, by the id that `status` shows", metavar="ID")


def command(name: str, example: str, *arguments: Argument) -> Callable[[T], T]:
    """Declare a subcommand, whose docstring is its help. One with no example is internal, and is not listed."""

    def register(run: Any) -> Any:
        COMMANDS[name] = Command(name, run, example, arguments)
        return run

    return register


def parse_age_or_date(text: str) -> int:
    """Convert an argument such as 30d or 2026-01-31 to the moment that it means, in milliseconds since 1970."""
    number, unit = text[:-1], text[-1:]
    if number.isdigit() and unit in SECONDS_IN:
        age_ms = int(number) * SECONDS_IN[unit] * 1000
        return max(0, now_ms() - age_ms)
    try:
        return parse_time(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither an age such as 30d nor a date like 2026-01-31") from None


def show(options: argparse.Namespace, data: object, render: Callable[[], str]) -> None:
    """Print a command's result as --format asks: `data` as JSON, or the text that `render` makes."""
    if options.format == "json":
        print(json.dumps(data))
    else:
        print(plain(render()))


def progress(text: str) -> None:
    """Tell the user something at once, on standard error, so that it stays out of the command's result."""
    print(plain(redact(text)), file=sys.stderr, flush=True)


def discard_output() -> None:
    """Send standard output nowhere. Once its reader has gone, even the flush at exit would fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def invocation() -> str:
    """Return what the user would type to run us again, for use in a remedy."""
    if os.path.basename(sys.argv[0]) == NAME:
        return NAME
    script = sys.argv[0] if sys.argv[0].endswith("opencode_tools.py") else MODULE
    return f"python3 {shlex.quote(script)}"


# ---- JSON with comments ----------------------------------------------------------------------------------------------

MAX_NESTING = 64
# A string, even one that is never closed. The next two patterns match strings only to step over them: what they look
# for is in group 1.
JSON_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
# A // comment, a /* comment */, or a byte-order mark.
JSON_COMMENT = regex(JSON_STRING + r"|(//[^\r\n]*|/\*[\s\S]*?(?:\*/|\Z)|\A\ufeff)")
# The comma in [1,] but not the one in [,], which stays a mistake.
JSON_TRAILING_COMMA = regex(JSON_STRING + r"|[\[{]\s*,|(,)(?=\s*[\]}])")
JSON_SEPARATORS = regex(r"[\s,:]*")


class JsonMember(NamedTuple):
    """Where one entry of an object or an array stands in its text."""

    key: str | int  # in an array, its index
    start: int  # where its key starts; in an array, the same as `value`
    value: int  # where its value starts
    end: int  # just past its value


def blank_out(pattern: re.Pattern[str], text: str) -> str:
    """Put spaces in place of each match that has a group 1. Line breaks stay, and so every offset and line number."""

    def blank(found: re.Match[str]) -> str:
        unwanted = found[1]
        if not unwanted:
            return found[0]
        if unwanted.startswith("/*") and not unwanted[2:].endswith("*/"):
            raise FormatProblem.at(text, found.start(), "a comment is never closed")
        return re.sub(r"[^\n]", " ", found[0])

    return pattern.sub(blank, text)


def strict_json(text: str) -> str:
    """Return the same text, at the same offsets, with spaces for comments and trailing commas."""
    return blank_out(JSON_TRAILING_COMMA, blank_out(JSON_COMMENT, text))


def nests_too_deeply(value: Any) -> bool:
    """Say whether objects and arrays nest deeper than MAX_NESTING. It goes level by level, and so never recurses."""
    level = [value]
    for _ in range(MAX_NESTING):
        children: list[Any] = []
        for item in level:
            if type(item) is dict:
                children.extend(item.values())
            elif type(item) is list:
                children.extend(item)
        level = children
    return any(type(item) in (dict, list) for item in level)


def refuse_constant(name: str) -> NoReturn:
    """Refuse NaN and Infinity, which Python's parser accepts although JSON does not have them."""
    raise FormatProblem(f"not valid JSON ({name} is not a number)")


JSON_DECODER = json.JSONDecoder(parse_constant=refuse_constant)


def parse_jsonc(text: str) -> Any:
    """Parse JSON that may have comments and trailing commas. An empty file counts as an empty object."""
    try:
        try:
            value = JSON_DECODER.decode(text)  # most texts are strict JSON, for which this is much faster
        except json.JSONDecodeError:
            strict = strict_json(text)
            if not strict.strip():
                return {}
            value = json.loads(strict, parse_constant=refuse_constant)
    except json.JSONDecodeError as error:
        raise FormatProblem(f"line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise FormatProblem(f"nested deeper than {MAX_NESTING} levels") from None
    except ValueError:
        raise FormatProblem("a number has too many digits") from None
    brackets = text.count("[") + text.count("{")
    if brackets > MAX_NESTING and nests_too_deeply(value):
        raise FormatProblem(f"nested deeper than {MAX_NESTING} levels")
    return value


def parse_json_object(text: str) -> Json:
    value = parse_jsonc(text)
    if not isinstance(value, dict):
        raise FormatProblem("must hold one JSON object, in braces")
    return value


def parse_json_line(line: str, number: int) -> Json:
    """Parse one line of a file that has an object on each, and give that line's number in any problem."""
    try:
        return parse_json_object(line)
    except FormatProblem as problem:
        raise FormatProblem(f"line {number}: {str(problem).removeprefix('line 1, ')}") from None


class Repeated(NamedTuple):
    """Stands for the value of a key that an object gives twice, as only one of the two would count."""


def marking_repeats(pairs: Sequence[tuple[str, Any]]) -> Json:
    """Build an object from its pairs, with `Repeated` as the value of each key that appears twice."""
    entries: Json = {}
    for key, value in pairs:
        entries[key] = Repeated() if key in entries else value
    return entries


def parse_settings_file(text: str) -> Json:
    """Parse like `parse_json_object`, but give `Repeated` as the value of each key that appears twice."""
    if not parse_json_object(text):
        return {}
    return cast(Json, json.loads(strict_json(text), object_pairs_hook=marking_repeats))


# ---- Editing JSON in place -------------------------------------------------------------------------------------------


def json_members(strict: str, opening: int) -> list[JsonMember]:
    """List the entries of the object or array whose bracket stands at `opening`, in a text from `strict_json`."""

    def skip(position: int) -> int:
        return cast("re.Match[str]", JSON_SEPARATORS.match(strict, position)).end()

    decode = json.JSONDecoder().raw_decode
    members: list[JsonMember] = []
    start = skip(opening + 1)
    while strict[start] not in "]}":
        if strict[opening] == "{":
            key, key_end = decode(strict, start)
            value_start = skip(key_end)
        else:
            key = len(members)
            value_start = start
        _, end = decode(strict, value_start)
        members.append(JsonMember(key, start, value_start, end))
        start = skip(end)
    return members


def json_locate(strict: str, path: Sequence[str | int]) -> JsonMember:
    """Find the entry at `path`, which must exist. An empty path gives the whole top-level object."""
    here = JsonMember("", 0, strict.index("{"), len(strict.rstrip()))
    for key in path:
        matching = [member for member in json_members(strict, here.value) if member.key == key]
        here = matching[-1]  # of a key that is given twice, the last counts
    return here


def line_ending(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def indentation(text: str, position: int) -> str | None:
    """Return the white space from the start of the line to this position, or None if anything else stands there."""
    line_start = text.rfind("\n", 0, position) + 1
    before = text[line_start:position]
    return None if before.strip() else before


def json_spell(text: str, key: str | None, value: object, indent: str | None) -> str:
    """Write an entry in the style of `text`, with no key if it is for an array.

    `indent` is None for an entry that shares its line. An object that has a line to itself gets a line for each member.
    """
    label = ""
    if key is not None:
        label = json.dumps(key, ensure_ascii=False) + ": "
    if indent is None or not isinstance(value, dict):
        return label + json.dumps(value, ensure_ascii=False)
    first_indented_key = re.search(r'(?m)^([ \t]+)"', text)
    step = first_indented_key[1] if first_indented_key else "  "
    spelled = json.dumps(value, ensure_ascii=False, indent=step)
    return label + spelled.replace("\n", line_ending(text) + indent)


def json_replace(text: str, path: Sequence[str | int], value: object) -> str:
    """Put another value at `path`, and keep every other byte."""
    old = json_locate(strict_json(text), path)
    spelled = json_spell(text, None, value, indentation(text, old.start))
    return text[: old.value] + spelled + text[old.end :]


def json_insert(text: str, path: Sequence[str | int], key: str | None, value: object, after: object = None) -> str:
    """Add an entry to the object or array at `path`, behind the entry `after` or the last. Comments stay."""
    newline = line_ending(text)
    if not strict_json(text).strip():  # the file is empty, or holds only comments
        if text.strip("\ufeff") and not text.endswith("\n"):
            text += newline
        text += "{}" + newline
    strict = strict_json(text)
    opening = json_locate(strict, path).value
    members = json_members(strict, opening)
    inline = json_spell(text, key, value, None)
    if not members:
        entry = inline
        if not path:  # the first entry of the whole file gets a line of its own
            entry = f"{newline}  {json_spell(text, key, value, '  ')}{newline}"
        return text[: opening + 1] + entry + text[opening + 1 :]
    named = [member for member in members if member.key == after]
    previous = named[-1] if named else members[-1]
    head = text[: previous.end]
    line_end = (text + "\n").index("\n", previous.end)
    tail = text[previous.end : line_end].removesuffix("\r")  # the rest of that entry's line
    bare_tail = blank_out(JSON_COMMENT, text)[previous.end : line_end].strip()
    indent = indentation(text, previous.start)
    if indent is None or bare_tail not in ("", ",") or "/*" in tail:  # that entry has no line to itself
        return f"{head}, {inline}{text[previous.end :]}"
    entry = inline if key is None else json_spell(text, key, value, indent)
    rest = text[previous.end + len(tail) :]
    if bare_tail == ",":
        return f"{head}{tail}{newline}{indent}{entry},{rest}"
    return f"{head},{tail}{newline}{indent}{entry}{rest}"


def json_remove(text: str, path: Sequence[str | int]) -> str:
    """Take out the entry at `path`, its comma, and its line if nothing else stands there."""
    strict = strict_json(text)
    uncommented = blank_out(JSON_COMMENT, text)
    members = json_members(strict, json_locate(strict, path[:-1]).value)
    index = [member.key for member in members].index(path[-1])
    start, end = members[index].start, members[index].end
    following = len(uncommented) - len(uncommented[end:].lstrip())  # where the next comma or bracket stands
    before, rest = text[:start], text[end:]
    if uncommented[following] == ",":
        rest = text[end:following] + text[following + 1 :]
    elif index > 0:  # it is the last entry, so the comma before it goes
        comma = uncommented.rindex(",", 0, start)
        before = text[:comma] + text[comma + 1 : start]
    indent = indentation(text, start)
    rest_of_line, _, later_lines = rest.partition("\n")
    if indent is not None and not rest_of_line.strip():
        return before.rstrip(" \t") + later_lines
    if indent:  # what followed on its line takes its place
        return before + rest
    return before.rstrip(" \t") + rest


# ---- YAML ------------------------------------------------------------------------------------------------------------

MAX_YAML_CHARS = 1 << 20
# White space and comments. A # starts a comment only where no other character stands right before it.
YAML_GAP = regex(r"(?:[ \t\n]+|(?<![^ \t\n])#[^\n]*)*")
# The first character of a plain scalar, which is one without quotes, and each further one: ": " and " #" end it.
# @@ stands for the further characters that end it inside brackets.
YAML_FIRST = r"""(?:[^ \t\n\-?:,\[\]{}#&*!|>'"%@`]|[-?:](?=[^ \t\n@@]))"""
YAML_REST = r"(?:[^ \t\n:@@]|:(?=[^ \t\n@@])|[ \t]+(?=[^ \t\n#:@@]|:[^ \t\n@@]))"
# The patterns for a plain scalar's first line and for its further lines, by whether it stands inside brackets.
YAML_PLAIN = {
    flow: (regex((YAML_FIRST + YAML_REST + "*").replace("@@", stops)), regex((YAML_REST + "+").replace("@@", stops)))
    for flow, stops in ((False, ""), (True, r",\[\]{}"))
}
# A whole scalar in double or single quotes, such as "a\"b" or 'it''s'.
YAML_QUOTED = regex(r""""[^"\\]*(?:\\[\s\S][^"\\]*)*"|'[^']*(?:''[^']*)*'""")
# What does not simply stand for itself inside each kind of quotes: escapes, and white space, which may fold.
YAML_IN_QUOTES = {
    "'": regex(r"''|[ \t\n]+"),
    '"': regex(r"\\(?:x[\da-fA-F]{2}|u[\da-fA-F]{4}|U000[\da-fA-F]{5}|\n[ \t\n]*|.)|[ \t\n]+"),
}
# Each character that may follow a backslash, and what the two stand for.
YAML_ESCAPES = dict(zip('0abt\tnvfre "/\\N_LP', '\0\a\b\t\t\n\v\f\r\x1b "/\\\x85\xa0\u2028\u2029'))
YAML_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
YAML_COLON = regex(r"[ \t]*:(?![^ \t\n])")  # after a key; not the one in http://host
YAML_DASH = regex(r"-(?![^ \t\n])")  # before an item; not the one in -1
YAML_MARKER = regex(r"^(?:---|\.\.\.)(?![^ \t\n])", re.M)  # --- starts a document, and ... ends it
YAML_BREAKS = regex(r"[ \t]*\n[ \t\n]*")
# The line that opens a block scalar, such as | or >2- or >-2. The digit is its indentation. The sign says what becomes
# of the line breaks at its end: + keeps them all, - keeps none, and with no sign one stays.
YAML_BLOCK_HEADER = regex(r"([|>])(?:([1-9])([+-]?)|([+-]?)([1-9]?))(?:[ \t]+#[^\n]*|[ \t]*)(?:\n|\Z)")
YAML_LINE = regex(r"( *)([^\n]*)(\n?)")  # the indentation, the rest, and the line break
YAML_INTEGER = regex(r"[-+]?[0-9]{1,30}")
YAML_FLOAT = regex(r"[-+]?(?:\.[0-9]+|[0-9]+\.[0-9]*)(?:[eE][-+]?[0-9]+)?")  # .5, 1. or 1.5e3
YamlPath = tuple[Any, ...]  # the keys and indexes that lead from the top of a document to a value


class YamlReader:
    """Reads the YAML that people write by hand. Anchors, tags, complex keys and further documents are refused.

    It holds one text and the position in it, which each method moves past what it reads. Among their arguments,
    `parent` is the column of the enclosing key or dash (-1 for none), `path` leads to the value that is read, and
    `flow` says that this stands inside brackets.
    """

    def __init__(self, text: str) -> None:
        self.text = tidy(text)
        self.position = 0
        self.spans: dict[YamlPath, tuple[int, int]] = {}  # where each value that was read starts and ends, for edits

    def fail(self, cause: str) -> NoReturn:
        raise FormatProblem.at(self.text, self.position, cause)

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Match a pattern at the position, and move past the match if there is one."""
        found = pattern.match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def peek(self) -> str:
        """Return the next character without moving, or "" at the end of the text."""
        return self.text[self.position : self.position + 1]

    def advance(self) -> tuple[int, bool]:
        """Go to the next content. Return its column (-1 at the document's end), and whether it opens its line."""
        self.take(YAML_GAP)
        if not self.peek() or YAML_MARKER.match(self.text, self.position):
            return -1, True
        line_start = self.text.rfind("\n", 0, self.position) + 1
        before = self.text[line_start : self.position]
        return self.column(before), not before.strip()

    def next_column(self) -> int:
        """Go to the next content, and return its column, which is -1 at the document's end."""
        column, _ = self.advance()
        return column

    def column(self, before: str) -> int:
        """Return the column that follows this start of a line, which must not be indented with tabs."""
        if "\t" in before and not before.strip():
            self.fail("a tab is used to indent; use spaces")
        return len(before)

    def document(self) -> Any:
        """Read the whole text, and return its value."""
        if len(self.text) > MAX_YAML_CHARS:
            self.fail(f"longer than {MAX_YAML_CHARS:,} characters")
        if self.next_column() < 0 and self.peek() == "-":
            self.position += len("---")
        value = self.block(-1, (), False)
        if self.next_column() < 0 and self.peek() == ".":
            self.position += len("...")
            self.advance()
        if self.peek():
            self.fail("unexpected text; check the indentation, and that there is only one document")
        return value

    def block(self, parent: int, path: YamlPath, under_key: bool) -> Any:
        """Read any value outside brackets. `under_key` says that it follows a key, and not a dash."""
        if len(path) > MAX_NESTING:
            self.fail(f"nested deeper than {MAX_NESTING} levels")
        before_gap = self.position
        column, opens_line = self.advance()
        dash = column >= 0 and YAML_DASH.match(self.text, self.position)
        is_unindented_list = under_key and dash and column == parent  # a list may stand right below its key
        if opens_line and column <= parent and not is_unindented_list:  # the value is left out
            self.spans[path] = (before_gap, before_gap)
            return None
        start = self.position
        self.spans[path] = (start, start)
        if dash or self.key() is not None:
            if under_key and not opens_line:
                self.fail("a value holds ': ' or starts with '- '; put it in quotes")
            self.position = start
            if dash:
                return self.sequence(column, path)
            return self.mapping(column, path)
        self.position = start
        value: Any
        if self.peek() in "|>":
            value = self.block_scalar(parent)
            self.spans[path] = (start, start + len(self.text[start : self.position].rstrip()))
        else:
            value = self.inline(parent, path, False)
        _, next_opens_line = self.advance()
        if not next_opens_line:
            self.fail("unexpected text after a value; put the whole value in quotes")
        return value

    def key(self) -> str | None:
        """Read a key and its colon. If there is none, return None, and leave it to the caller to move back."""
        found = self.take(YAML_QUOTED) or self.take(YAML_PLAIN[False][0])
        if not found or "\n" in found[0] or not self.take(YAML_COLON):
            return None
        if found[0][0] in "'\"":
            return self.unquote(found[0])
        return found[0]

    def mapping(self, column: int, path: YamlPath) -> Json:
        """Read the `key: value` entries whose keys stand in this column."""
        entries: Json = {}
        while self.next_column() == column:
            key = self.key()
            if key is None:
                self.fail("expected `key: value`")
            self.check_key(key, entries)
            entries[key] = self.block(column, (*path, key), True)
        if self.next_column() > column:
            self.fail("this line is indented differently from the keys above it")
        return entries

    def check_key(self, key: str, entries: Json) -> None:
        if key == "<<":
            self.fail("merge keys are not supported")
        if key in entries:
            self.fail(f"the key {key} appears twice")

    def sequence(self, column: int, path: YamlPath) -> list[Any]:
        """Read the `- item` entries whose dashes stand in this column."""
        items: list[Any] = []
        while self.next_column() == column and self.take(YAML_DASH):
            items.append(self.block(column, (*path, len(items)), False))
        return items

    def inline(self, parent: int, path: YamlPath, flow: bool) -> Any:
        """Read a value in brackets, a value in quotes, or a plain scalar."""
        start = self.position
        first = self.peek()
        if first and first in "[{":
            value = self.flow(path)
        elif first and first in "'\"":
            quoted = self.take(YAML_QUOTED)
            if not quoted:
                self.fail("a quote is never closed")
            value = self.unquote(quoted[0])
        else:
            value = yaml_scalar(self.plain(parent, flow))
        self.spans[path] = (start, self.position)
        return value

    def plain(self, parent: int, flow: bool) -> str:
        """Read the text of a scalar without quotes, which may go on over further indented lines."""
        first, further = YAML_PLAIN[flow]
        found = self.take(first)
        if not found:
            self.fail(f"a value cannot start with {self.peek()!r} (anchors and tags are not supported); quote it")
        pieces = [found[0]]
        while True:
            end = self.position
            gap = self.take(YAML_BREAKS)
            if not gap:
                break
            spaces = gap[0].rpartition("\n")[2].split("\t")[0]  # that indent the next line
            indented = flow or len(spaces) > parent
            if not indented or self.peek() == "#" or YAML_MARKER.match(self.text, self.position):
                break
            found = self.take(further)
            if not found:
                break
            pieces += [yaml_fold(gap[0]), found[0]]
        self.position = end
        return "".join(pieces)

    def unquote(self, quoted: str) -> str:
        """Return the text that a scalar in quotes stands for."""

        def resolve(found: re.Match[str]) -> str:
            piece = found[0]
            if piece == "''":
                return "'"
            if piece[0] != "\\":
                return yaml_fold(piece)
            if piece[1] == "\n":  # a backslash at the end of a line joins it to the next
                return "\n" * (piece.count("\n") - 1)
            if len(piece) > 2:  # a character by its number, such as \x41
                return chr(int(piece[2:], 16))
            if piece[1] not in YAML_ESCAPES:
                self.fail(f"unknown escape {piece}; use single quotes")
            return YAML_ESCAPES[piece[1]]

        return YAML_IN_QUOTES[quoted[0]].sub(resolve, quoted[1:-1])

    def flow(self, path: YamlPath) -> Any:
        """Read a list in square brackets, or a mapping in braces."""
        if len(path) > MAX_NESTING:
            self.fail(f"nested deeper than {MAX_NESTING} levels")
        closing = "]" if self.peek() == "[" else "}"
        items: list[Any] = []
        entries: Json = {}
        self.position += 1
        while self.flow_peek() != closing:
            if closing == "]":
                items.append(self.inline(-1, (*path, len(items)), True))
            else:
                self.flow_entry(path, entries)
            if self.flow_peek() not in (",", closing):
                self.fail(f"expected ',' or '{closing}'")
            if self.peek() == ",":
                self.position += 1
        self.position += 1
        return items if closing == "]" else entries

    def flow_peek(self) -> str:
        """Go to the next content inside brackets, and return its first character."""
        self.take(YAML_GAP)
        character = self.peek()
        if not character:
            self.fail("a bracket is never closed")
        return character

    def flow_entry(self, path: YamlPath, entries: Json) -> None:
        """Read one `key: value` inside braces, and add it to `entries`."""
        quoted = self.take(YAML_QUOTED)
        key = self.unquote(quoted[0]) if quoted else self.plain(-1, True)
        self.check_key(key, entries)
        if self.flow_peek() != ":":
            self.fail("expected `key: value`")
        self.position += 1
        self.spans[(*path, key)] = (self.position, self.position)
        if self.flow_peek() in ",}":
            entries[key] = None
        else:
            entries[key] = self.inline(-1, (*path, key), True)

    def block_scalar(self, parent: int) -> str:
        """Read the lines of text below a | that keeps their breaks, or below a > that folds them."""
        header = self.take(YAML_BLOCK_HEADER)
        if not header:
            self.fail("only a comment may follow | or >")
        is_folded = header[1] == ">"
        stated_indent = header[2] or header[5]
        chomping = header[3] or header[4]
        indent = 0  # unless it is stated, the first line of text decides
        if stated_indent:
            indent = max(parent, 0) + int(stated_indent)
        lines: list[str] = []
        breaks = 0  # since the last line of text
        deepest_blank = 0
        while self.peek():
            spaces, rest, newline = cast("re.Match[str]", YAML_LINE.match(self.text, self.position)).groups()
            if rest and not indent:
                indent = max(len(spaces), parent + 1, deepest_blank, 1)
            if rest and len(spaces) < indent:
                break
            self.position += len(spaces) + len(rest) + len(newline)
            deepest_blank = max(deepest_blank, len(spaces))
            line = (spaces + rest)[indent:] if indent else ""
            if line:
                gap = "\n" * breaks
                if is_folded and lines and lines[-1][0] not in " \t" and line[0] not in " \t":
                    gap = yaml_fold(gap)  # the breaks around a line that is indented further stay as they are
                lines += [gap, line]
                breaks = 0
            breaks += len(newline)
        if lines and not chomping:
            breaks = min(breaks, 1)
        elif chomping != "+":
            breaks = 0
        return "".join(lines) + "\n" * breaks


def yaml_fold(gap: str) -> str:
    """Return what the white space between two words stands for: one line break is a space, and each further one a
    break.
    """
    breaks = gap.count("\n")
    if not breaks:
        return gap
    if breaks == 1:
        return " "
    return "\n" * (breaks - 1)


def yaml_scalar(word: str) -> Any:
    """Convert a plain scalar to the value that it spells. As in YAML 1.2, on, off, yes and no stay words."""
    lower = word.lower()
    if lower in YAML_WORDS and word in (lower, word.upper(), word.capitalize()):
        return YAML_WORDS[lower]
    if YAML_INTEGER.fullmatch(word):
        return int(word)
    if YAML_FLOAT.fullmatch(word):
        return float(word)
    return word


def parse_yaml_mapping(text: str) -> Json:
    """Parse a document that must be a mapping. An empty document counts as an empty mapping."""
    value = YamlReader(text).document()
    if not isinstance(value, (dict, type(None))):
        raise FormatProblem("must hold `key: value` lines")
    return value or {}


def parse_front_matter(text: str) -> tuple[Json, str]:
    """Split a Markdown file into its YAML header and its body. As in OpenCode, a top-level value may hold a colon."""
    text = tidy(text)
    found = re.match(r"---[ \t]*\n((?:.*\n)*?)---[ \t]*(?:\n|\Z)", text)
    if not found:
        return {}, text
    source = "\n" + found[1]  # the blank line stands for the opening ---, so that line numbers are the file's
    try:
        header = parse_yaml_mapping(source)
    except FormatProblem:
        # Make a block scalar of each value that holds a colon, as in `description: Use when: asked`.
        repaired = re.sub(r"(?m)^(\w+): +([^\s'\"|>{\[].*:.*)$", r"\1: |-\n  \2", source)
        header = parse_yaml_mapping(repaired)
    return header, text[found.end() :]


# ---- Editing YAML in place -------------------------------------------------------------------------------------------


def yaml_edits(reader: YamlReader, document: Any, path: YamlPath, value: str) -> Iterator[tuple[int, int, str]]:
    """Yield ways to put `value` at `path`, the tidiest first, each as a span of the text and what takes its place."""
    text = reader.text
    known = max(depth for depth in range(len(path) + 1) if path[:depth] in reader.spans)  # how many keys exist
    start, end = reader.spans[path[:known]]
    held = dig(document, *path[:known])
    missing = path[known:]
    in_braces = value  # with the missing keys around it: {a: {b: value}}
    for key in reversed(missing):
        in_braces = f"{{{key}: {in_braces}}}"

    def lines(column: int) -> str:
        """Write the missing keys one below the other, each indented further, and then the value."""
        keys = [f"{' ' * (column + 2 * depth)}{key}:" for depth, key in enumerate(missing)]
        return "\n".join(keys) + " " + value

    def below(position: int, column: int) -> tuple[int, int, str]:
        """Make the edit that adds those lines below the line of this position."""
        line_end = (text + "\n").index("\n", position)
        return line_end, line_end, "\n" + lines(column)

    line_start = text.rfind("\n", 0, start) + 1
    if missing and isinstance(held, dict) and text[start] == "{":  # a new first entry in the braces
        separator = ", " if held else ""
        yield start + 1, start + 1, in_braces[1:-1] + separator
    elif missing and isinstance(held, dict):  # new lines in a mapping
        column = start - line_start
        if known:
            yield below(start, column)
        else:
            yield below(len(text.removesuffix("\n")), column)
        yield start, start, lines(column).lstrip() + "\n" + " " * column
    elif not known:  # the document is empty
        separator = "\n" if text and not text.endswith("\n") else ""
        yield len(text), len(text), separator + lines(0) + "\n"
    else:  # in place of the value that is there, which may be an empty one
        if missing:
            before = text[line_start:start]
            key_column = len(before) - len(before.lstrip(" -"))
            yield below(start, key_column + 2)
        separator = " " if start == end else ""
        yield start, end, separator + in_braces


def with_value(tree: Any, path: YamlPath, value: object) -> Any:
    """Return a copy of the tree that holds `value` at `path`."""
    if not path:
        return value
    container: Any = list if isinstance(path[0], int) else dict
    copy: Any = tree.copy() if isinstance(tree, container) else {}
    copy[path[0]] = with_value(dig(copy, path[0]), path[1:], value)
    return copy


def yaml_set(text: str, path: YamlPath, value: str | bool) -> str:
    """Set one value, and keep every other byte. An edit counts only if it reads back with nothing else changed."""
    reader = YamlReader(text)
    document = reader.document()
    is_word = isinstance(value, str) and re.fullmatch(r"\w[\w./@+:-]*\w", value) and yaml_scalar(value) == value
    spelled = str(value) if is_word else json.dumps(value)
    # The reader's text is tidied. This gives, for each of its positions, the same position in the file.
    offsets = [found.start() for found in re.finditer(r"(?s)\r\n|.|\Z", text)]
    if text.startswith("\ufeff"):
        del offsets[0]
    newline = line_ending(text)
    for start, end, entry in yaml_edits(reader, document, path, spelled):
        changed = text[: offsets[start]] + entry.replace("\n", newline) + text[offsets[end] :]
        with contextlib.suppress(FormatProblem):
            if YamlReader(changed).document() == with_value(document, path, value):
                return changed
    raise FormatProblem(f"{'.'.join(map(str, path))} cannot be set in this layout; edit it yourself")


# ---- Threads and child processes -------------------------------------------------------------------------------------

# Loads the module by its path: with its cached bytecode, and without its folder on sys.path. The relay does the same.
BOOTSTRAP = (
    "import sys, importlib.util as u; s = u.spec_from_file_location('opencode_tools', sys.argv.pop(1)); "
    "m = sys.modules[s.name] = u.module_from_spec(s); s.loader.exec_module(m); m.main()"
)
# A shell script that ties a program's life to ours. It runs the program with the file $1 as its input, and leaves a
# subshell reading the pipe on descriptor 0. That pipe closes however we end, and the subshell then kills the group.
TETHER = 'exec 3<&0; (read line <&3; kill -9 0) >/dev/null 2>&1 & file=$1; shift; exec "$@" <"$file" 3<&-'


def own_command(*arguments: str) -> list[str]:
    """Return the command line that runs this module in a new Python, isolated from the user's packages."""
    return [sys.executable, "-I", "-S", "-B", "-c", BOOTSTRAP, MODULE, *arguments]


class Workers:
    """Threads that are used again and, unlike an executor's, never keep the process alive.

    It holds the inbox of each idle thread. A thread adds its own, and `run` takes one out.
    """

    def __init__(self) -> None:
        self.idle: list[queue.SimpleQueue[Callable[[], None]]] = []

    def run(self, job: Callable[[], None]) -> None:
        """Give a job to an idle thread, or to a new one if none is idle."""
        if self.idle:
            inbox = self.idle.pop()
            inbox.put(job)
        else:
            threading.Thread(target=self.serve, args=([job],), daemon=True).start()

    def serve(self, first: list[Callable[[], None]]) -> None:
        """Do the first job, and then wait for further ones, unless enough threads are idle already."""
        inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # No job gets a name, and the first comes in a list, so that an idle thread keeps no job's data alive.
        first.pop()()
        while len(self.idle) < IDLE_THREADS:
            self.idle.append(inbox)
            inbox.get()()


IDLE_THREADS = 4
WORKERS = Workers()


def in_thread(work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """Start blocking work on a thread, and return a future for its result. Cancelling that does not stop the work."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def resolve(setter: Callable[[Any], None], value: object) -> None:
        if not future.done():
            setter(value)

    def run() -> None:
        outcome: tuple[Callable[[Any], None], object]
        try:
            outcome = future.set_result, work(*arguments)
        except Exception as error:
            outcome = future.set_exception, error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(resolve, *outcome)

    WORKERS.run(run)
    return future


async def with_deadline(work: Awaitable[T], seconds: float) -> T:
    """Await the work, or cancel it and raise asyncio.TimeoutError when the time is up.

    asyncio.wait_for does the same, but before Python 3.12 it swallows a cancellation that comes just as the work ends.
    """
    task = asyncio.ensure_future(work)

    def retrieve_failure(_: object) -> None:
        """Keep asyncio from logging a failure that nobody saw, as we may be gone by the time that it comes."""
        if not task.cancelled():
            task.exception()

    task.add_done_callback(retrieve_failure)
    try:
        in_time, _ = await asyncio.wait([task], timeout=seconds)
    finally:
        if task.cancel():  # it was still running, so let it clean up
            await asyncio.wait([task])
    if not in_time:
        raise asyncio.TimeoutError
    return task.result()


def run_async(main: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end.

    Ctrl-C, SIGTERM and SIGHUP cancel it, so that it cleans up before KeyboardInterrupt is raised.
    """

    async def guarded() -> T:
        task = asyncio.ensure_future(main)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    try:
        return asyncio.run(guarded())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


class Child:
    """A program that ends with us, and takes its own children with it.

    It holds the process and the file with its input. Whoever starts one must call `end`.
    """

    def __init__(self, arguments: Sequence[str], stdin: str = "", **options: Any) -> None:
        self.input = tempfile.NamedTemporaryFile() if stdin else None  # a file, as TETHER needs the pipe
        input_path = os.devnull
        if self.input:
            self.input.write(stdin.encode("utf-8", "replace"))
            self.input.flush()
            input_path = self.input.name
        self.process = subprocess.Popen(
            ["/bin/sh", "-c", TETHER, NAME, input_path, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            **{"stderr": subprocess.DEVNULL, **options},
        )

    async def line(self) -> str:
        """Wait for the next line of its output. At the end of the output, the line is empty."""
        line: bytes = await in_thread(cast(Any, self.process.stdout).readline)
        return line.decode("utf-8", "replace")

    async def finish(self) -> tuple[int, str]:
        """Wait until it ends, and return its exit status and the rest of its output."""
        output: bytes = await in_thread(cast(Any, self.process.stdout).read)
        status = await in_thread(self.process.wait)
        return status, output.decode("utf-8", "replace")

    def end(self) -> None:
        """Kill it and its children, if they still run, and release its input."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        for file in filter(None, (self.input, self.process.stdin)):
            file.close()


async def run_program(arguments: Sequence[str], seconds: float, stdin: str = "", **options: Any) -> tuple[int, str]:
    """Run a program, and return its exit status and its output.

    Past the deadline the status is 124, as with timeout(1).
    """
    child = Child(arguments, stdin, **options)
    try:
        return await with_deadline(child.finish(), seconds)
    except asyncio.TimeoutError:
        return 124, ""
    finally:
        child.end()


# ---- Git -------------------------------------------------------------------------------------------------------------

# These override a configuration that would make git run a program, write files, or print in another form.
INERT_GIT_SETTINGS = (
    "core.fsmonitor=false core.hooksPath=/dev/null core.splitIndex=false core.quotePath=false "
    "core.bigFileThreshold=512m core.ignoreStat=false core.safecrlf=false diff.suppressBlankEmpty=false "
    "diff.autoRefreshIndex=false diff.relative=false log.showSignature=false color.ui=false"
).split()
GIT_HEAD = regex(r"ref: refs/|[0-9a-f]{40}")  # how a valid HEAD file starts: with a branch or a commit


def project_root(directory: str) -> str:
    """Return the nearest folder at or above this one that has a .git, or else the directory itself."""
    directory = os.path.realpath(directory)
    for folder in reversed(ancestors(directory)):
        if os.path.lexists(folder + "/.git"):
            return folder
    return directory


def git_folder(top: str) -> str:
    """Return git's own folder for the work tree at `top`.

    In a linked worktree or a submodule, .git is a file that names it.
    """
    folder = os.path.join(top, os.environ.get("GIT_DIR") or ".git")
    if os.path.isfile(folder):
        return os.path.join(top, read_text(folder).removeprefix("gitdir:").strip())
    return folder


def common_git_folder(git_dir: str) -> str:
    """Return the folder with the objects and refs, which a linked worktree shares with the main one."""
    pointer = git_dir + "/commondir"
    if os.path.exists(pointer):
        return os.path.join(git_dir, read_text(pointer).strip())
    return git_dir


def is_git_folder(git_dir: str) -> bool:
    """Say whether a .git has objects, refs and a valid HEAD. If not, git passes over it for the repository above."""
    common = common_git_folder(git_dir)
    if not os.path.isdir(common + "/objects") or not os.path.isdir(common + "/refs"):
        return False
    head = git_dir + "/HEAD"
    return os.path.isfile(head) and bool(GIT_HEAD.match(read_text(head)))


def current_branch(top: str) -> str:
    """Return the branch that is checked out, or else the id of the commit."""
    return read_text(git_folder(top) + "/HEAD").strip().removeprefix("ref: refs/heads/")


def git(
    folder: str,
    *arguments: str,
    stdin: bytes = b"",
    check: bool = True,
    seconds: float = 300,
    variables: Mapping[str, str] = {},
) -> str:
    """Run git with no hook, monitor or pager, whatever its configuration says, and return its output.

    If git fails, raise a problem, or without `check` return "".
    """
    program = find_program("git")
    if not program:
        raise Problem("git was not found", "Install it, or put it on PATH.")
    overrides = [word for setting in INERT_GIT_SETTINGS for word in ("-c", setting)]
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIFF_OPTS", "GIT_INDEX_FILE")}
    environment.update({"GIT_OPTIONAL_LOCKS": "0", "GIT_LITERAL_PATHSPECS": "1", **variables})
    line = [program, "--no-pager", *overrides, *arguments]
    try:
        done = subprocess.run(line, cwd=folder, input=stdin, capture_output=True, env=environment, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise TimeoutProblem(f"git {arguments[0]} gave no answer within {seconds:g} s") from None
    if done.returncode == 0:
        return done.stdout.decode("utf-8", "surrogateescape").removesuffix("\n")
    if check:
        raise Problem(f"git {arguments[0]} failed: {one_line(done.stderr.decode('utf-8', 'replace'), 300)}")
    return ""


# ---- HTTP ------------------------------------------------------------------------------------------------------------

MAX_EVENT_BYTES = 32 << 20
# A host name or an [IPv6 address], then perhaps a port and a path in ASCII. A user name or a password is not accepted.
HTTP_ADDRESS = regex(r"https?://(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d{1,5})?(?:/[!-~]*)?")


def is_address(url: object) -> bool:
    """Whether this is an http or https address."""
    return isinstance(url, str) and bool(HTTP_ADDRESS.fullmatch(url))


def is_loopback(url: str) -> bool:
    """Say whether an address leads to this machine, in any of the ways to spell that."""
    host = (url_parse.urlsplit(url).hostname or "").removesuffix(".")
    with contextlib.suppress(OSError, ValueError):
        host = socket.inet_ntoa(socket.inet_aton(host))  # 127.1 is an address too
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


class HttpExchange:
    """One HTTP request, made on a thread. Closing it cuts the connection, so a deadline around it is a true one.

    Use it in `async with`, which waits until the thread has set `status` and `headers`. The thread then puts the body
    into `arrivals`, from which `chunk` and `body` read. No redirect is followed. Failures are raised as OSError.
    """

    def __init__(self, method: str, url: str, headers: Mapping[str, str], body: object = None) -> None:
        data = None if body is None else json.dumps(body).encode()
        headers = {"User-Agent": f"{NAME}/{__version__}", "Content-Type": "application/json", **headers}
        self.request = url_request.Request(url, data, headers, method=method)
        self.socket: socket.socket | None = None
        self.closed = False
        self.status = 0
        self.headers: Mapping[str, str] = {}
        self.loop = asyncio.get_running_loop()
        # First b"" for the headers, then the pieces of the body, and last None or the failure.
        self.arrivals: asyncio.Queue[bytes | OSError | None] = asyncio.Queue()
        self.room = threading.Semaphore(64)  # the thread waits while this many arrivals are unread

    async def __aenter__(self) -> HttpExchange:
        threading.Thread(target=self.pump, daemon=True).start()
        try:
            await self.chunk()  # wait for the status and the headers
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.closed = True
        self.room.release()  # the thread may be waiting for room
        if self.socket:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def open(self) -> Any:
        """Send the request, and return urllib's response. A request to this machine never goes through a proxy."""
        exchange = self
        base: Any = http_client.HTTPSConnection if self.request.type == "https" else http_client.HTTPConnection

        class Connection(base):  # type: ignore[misc]
            """A connection that hands its socket to the exchange, so that closing the exchange can cut it."""

            def connect(self) -> None:
                super().connect()
                exchange.socket = self.sock
                self.sock.settimeout(3600)  # from here on, closing the exchange ends the wait
                if exchange.closed:
                    raise ConnectionAbortedError

        # urllib's usual opener follows redirects and raises for an error status. This one has only what we add.
        handler: Any = url_request.AbstractHTTPHandler()
        setattr(handler, f"{self.request.type}_open", functools.partial(handler.do_open, Connection))
        setattr(handler, f"{self.request.type}_request", handler.do_request_)
        opener = url_request.OpenerDirector()
        opener.add_handler(handler)
        if not is_loopback(self.request.full_url):
            opener.add_handler(url_request.ProxyHandler())
        return opener.open(self.request, timeout=60)

    def pump(self) -> None:
        """Make the request on the exchange's thread, and pass whatever arrives to the event loop."""

        def deliver(item: bytes | OSError | None) -> None:
            if self.closed:
                return
            self.room.acquire()
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self.arrivals.put_nowait, item)

        try:
            with self.open() as response:
                self.status, self.headers = response.status, response.headers
                deliver(b"")
                while not self.closed and (chunk := response.read1(65536)):
                    deliver(chunk)
                if response.length:  # the bytes that were promised, and have not come
                    raise OSError("the connection closed early")
            deliver(None)
        except Exception as error:  # http.client has errors of its own, and a header may hold a key
            cause = getattr(error, "reason", error)
            if isinstance(cause, OSError):
                deliver(OSError(cause.strerror or str(cause)))
            else:
                deliver(OSError(type(cause).__name__))

    async def chunk(self) -> bytes | None:
        """Wait for the next piece of the body. At its end, return None."""
        item = await self.arrivals.get()
        self.room.release()
        if isinstance(item, OSError):
            raise item
        return item

    async def body(self, limit: int = MAX_EVENT_BYTES) -> bytes:
        """Wait for the whole body, but refuse one that is larger than the limit."""
        body = bytearray()
        while (chunk := await self.chunk()) is not None:
            body += chunk
            if len(body) > limit:
                raise FormatProblem(f"the answer is larger than {limit:,} bytes")
        return bytes(body)


class EventStream:
    """A parser of server-sent events. It holds the unfinished event between calls of `feed`."""

    def __init__(self) -> None:
        self.partial = bytearray()  # the line that has not ended yet
        self.data: list[bytes] = []  # the data lines of the event that has not ended yet
        self.size = 0  # of that event so far, in bytes
        self.after_return = False  # whether the last piece ended with a carriage return

    def feed(self, chunk: bytes) -> Iterator[str]:
        """Take a piece of the stream, of any size, and yield the data of each event that it completes."""
        rest = chunk.removeprefix(b"\n") if self.after_return else chunk  # a CRLF may be cut in two
        if chunk:
            self.after_return = chunk.endswith(b"\r")
        for piece in rest.splitlines(keepends=True):
            self.partial += piece
            self.size += len(piece)
            if self.size > MAX_EVENT_BYTES:
                raise FormatProblem(f"one event is larger than {MAX_EVENT_BYTES:,} bytes")
            if not piece.endswith((b"\r", b"\n")):
                continue
            line = bytes(self.partial).rstrip(b"\r\n")
            self.partial = bytearray()
            field, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
            if field == b"data":
                self.data.append(value.removeprefix(b" "))
            elif not line:  # a blank line ends the event
                data = b"\n".join(self.data)
                self.data = []
                self.size = 0
                if data:
                    yield data.decode("utf-8", "replace")


# ======================================================================================================================
# Part: Settings and store
#
# What the user has configured or chosen, and what we keep. Each tool declares its `Option`s. `load_settings` lays the
# user's files, the repository's and the environment over their defaults, and gives `Settings`. What the user switches
# or trusts is kept in small files of choices. Everything else goes into one SQLite `Store`, which the resident process
# writes through a `Recorder`.
#
# What must stay true: a repository's file can only make us more careful, until the user trusts it; a mistake in a file
# switches its tool off, and never falls back to a laxer value; a damaged store cannot switch approval on; a store from
# any release opens, through `MIGRATIONS`.
# ======================================================================================================================


# ---- Options ---------------------------------------------------------------------------------------------------------


# When a repository's file may set an option: always; once the user trusts that file; the same, but only toward
# `Option.tighter`; or never.
ProjectAccess = Literal["always", "trust", "tighter with trust", "never"]
# The way in which a value becomes more careful, if there is one. "more" and "fewer" are about the entries of a list.
Tightening = Literal["", "lower", "higher", "more", "fewer"]
OptionKind = Literal["boolean", "integer", "number", "string", "path", "url", "list", "table", "choice"]


class Option(NamedTuple):
    """One setting. Validation, the JSON Schema and the manual's tables all come from here.

    `project` says when a repository may set it. Unless that is "tighter with trust", any repository may move the value
    in the direction `tighter`.
    """

    key: str
    kind: OptionKind
    default: Any
    meaning: str
    allowed: tuple[Any, ...] = ()  # a number's lowest and highest value, or the words that a choice or a list takes
    project: ProjectAccess = "trust"
    tighter: Tightening = ""
    variable: str = ""  # of the environment, which overrides the files
    limit_word: str = ""  # for a limit that must never be dropped silently: an unknown key with this word is an error


UNLIMITED = 2**53 - 1  # the largest whole number that JavaScript reads from JSON exactly


def flag_option(
    key: str, default: bool, meaning: str, project: ProjectAccess = "trust", tighter: Tightening = "lower"
) -> Option:
    """Describe an option that is true or false. Unless told otherwise, any repository may switch it off."""
    return Option(key, "boolean", default, meaning, (), project, tighter)


def count_option(key: str, default: int, low: int, high: int, meaning: str, tighter: Tightening = "lower") -> Option:
    """Describe a whole number from `low` to `high`. Unless told otherwise, any repository may lower it."""
    return Option(key, "integer", default, meaning, (low, high), "trust", tighter)


def endpoint_options(tool: str) -> list[Option]:
    """Describe the options that send a tool's model calls to an endpoint. No repository may set these."""
    return [
        Option(f"{tool}.baseURL", "url", "", "An OpenAI-compatible endpoint, up to `/chat/completions`.", (), "never"),
        Option(f"{tool}.apiKey", "string", "", "The endpoint's key.", (), "never"),
        Option(f"{tool}.apiKeyEnv", "string", "", "The variable that holds the key; `apiKey` wins.", (), "never"),
    ]


# For each kind of option but a choice: the types that its value may have, and what a message calls it.
OPTION_TYPES: dict[OptionKind, tuple[tuple[type, ...], str]] = {
    "boolean": ((bool,), "true or false"),
    "integer": ((int,), "a whole number"),
    "number": ((int, float), "a number"),
    "string": ((str,), "text"),
    "path": ((str,), "a path"),
    "url": ((str,), "an http or https address"),
    "list": ((list,), "a list of texts"),
    "table": ((dict,), "a mapping"),
}
BOOLEAN_WORDS = {"0": False, "false": False, "off": False, "1": True, "true": True, "on": True}


OPTIONS: dict[str, Option] = {}  # those of opencode-tools.json, by key; each tool declares its own


def option_type(option: Option) -> str:
    """Say in words what the option takes, as in "a whole number from 1 to 32"."""
    if option.kind == "choice":
        return "one of " + ", ".join(map(json.dumps, option.allowed))
    _, wanted = OPTION_TYPES[option.kind]
    if not option.allowed:
        return wanted
    if option.kind == "list":
        return f"a list from {', '.join(option.allowed)}"
    low, high = option.allowed
    if high == UNLIMITED:
        return f"{wanted} from {low}"
    return f"{wanted} from {low} to {high}"


def option_accepts(option: Option, value: Any) -> bool:
    """Say whether a value is valid for an option. Types are compared exactly, as Python takes True for 1."""
    if option.kind == "choice":
        return any(type(value) is type(choice) and value == choice for choice in option.allowed)
    types, _ = OPTION_TYPES[option.kind]
    if type(value) not in types:
        return False
    if option.kind == "list":
        if option.allowed:
            return bool(value) and all(entry in option.allowed for entry in value)
        return all(isinstance(entry, str) for entry in value)
    if option.kind == "path":
        return not CONTROLS.search(value)
    if option.kind == "url":
        return not value or is_address(value)
    if not option.allowed:
        return True
    low, high = option.allowed
    return bool(low <= value <= high)


def option_from_text(option: Option, text: str) -> Any:
    """Convert the text of an environment variable. What cannot be converted stays text, and is then refused."""
    text = text.strip()
    if option.kind == "list":
        separator = r"[,\s]+" if option.allowed else r"[:,\n]"  # a free entry, such as a path, may hold spaces
        return [entry for entry in re.split(separator, text) if entry]
    if option.kind == "boolean":
        return BOOLEAN_WORDS.get(text.lower(), text)
    if option.kind in ("integer", "number"):
        return yaml_scalar(text)
    return text


def tightens(option: Option, value: Any, current: Any) -> bool:
    """Say whether a new value is at least as careful as the current one, so that any repository may set it."""
    if value == current:
        return True
    if option.tighter == "more":  # its entries are added to the current ones
        return True
    if option.tighter == "fewer":
        return set(value) <= set(current)
    if option.kind == "choice":  # these rank in the order in which they are listed
        value, current = option.allowed.index(value), option.allowed.index(current)
    if not option.tighter:
        return False
    if option.tighter == "lower":
        return bool(value < current)
    return not value < current


def option_schema(option: Option) -> Json:
    """Describe an option in JSON Schema."""
    schema: Json = {"description": option.meaning, "default": option.default}
    if option.kind == "choice":
        return {**schema, "enum": list(option.allowed)}
    if option.kind == "list":
        if option.allowed:
            return {**schema, "type": "array", "items": {"enum": list(option.allowed)}, "minItems": 1}
        return {**schema, "type": "array", "items": {"type": "string"}}
    kind = "string" if option.kind in ("path", "url") else option.kind
    bounds = dict(zip(("minimum", "maximum"), option.allowed))
    return {**schema, "type": kind, **bounds}


# ---- Settings --------------------------------------------------------------------------------------------------------


def choices_file(scope: str) -> str:
    """Return the file with what the user switched or trusted. A scope is a project's root or a conversation's id.

    These are files and not rows, so that a damaged store can never switch approval back on.
    """
    return state_folder("choices", digest(scope)[:32] + ".json")


def read_choices(scope: str) -> Json:
    path = choices_file(scope)
    if os.path.exists(path):
        return parse_file(path, parse_json_object)
    return {}


@contextlib.contextmanager
def changing_choices(scope: str) -> Iterator[Json]:
    """Lend the choices to a `with` block, and save what it makes of them.

    Commands that run at once take turns, so that none undoes another.
    """
    os.makedirs(state_folder(), mode=0o700, exist_ok=True)
    with taking_turns(state_folder("choices.lock")):
        choices = read_choices(scope)
        yield choices
        write_file(choices_file(scope), json.dumps({**choices, "scope": scope}), 0o600)


def choose(scope: str, **changes: object) -> None:
    """Save some choices for a project or a conversation, and keep its others."""
    with changing_choices(scope) as choices:
        choices.update(changes)


def add_trust(root: str, hashes: Mapping[str, str]) -> None:
    """Record that the user trusts these files of a project, each for as long as it has this hash."""
    with changing_choices(root) as choices:
        choices.setdefault("trusted", {}).update(hashes)


def choices_in_force(root: str, conversation: str) -> Json:
    """Return a project's choices, with those of the conversation, if one is named, laid over them."""
    choices = read_choices(root)
    if conversation:
        choices.update(read_choices(conversation))
    return choices


def choice_in_force(name: str, root: str, conversation: str, default: Any = True) -> Any:
    return choices_in_force(root, conversation).get(name, default)


class ToolSettings(NamedTuple):
    """One tool's share of opencode-tools.json."""

    options: Sequence[Option]
    own_file: str = ""  # a further file, which holds these options without their prefix
    check: Callable[[Settings], None] | None = None  # looks at them together, once all are read
    warns_the_user: bool = False  # so an untrusted repository must not be able to switch it off by a mistake


TOOL_SETTINGS: dict[str, ToolSettings] = {}  # by the tool's name; `declare_settings` fills it at import


class Settings:
    """Option values laid over each other, with what was wrong or ignored on the way.

    Whoever loads it fills it through `lay` and `put`; the tools then read it by key. Among the arguments, `origin` is
    the file or variable that a value comes from, and `from_project` says that this is a repository's file.
    """

    def __init__(self, options: Mapping[str, Option], directory: str, stamps: Stamps | None = None) -> None:
        self.options = options
        self.directory = os.path.realpath(directory)
        self.root = project_root(directory)
        self.stamps = Stamps() if stamps is None else stamps
        self.values = {key: option.default for key, option in options.items()}
        self.origins: dict[str, str] = {}  # the file or variable that last set each key
        self.errors: dict[str, str] = {}  # by the tool that each switches off
        self.untrusted_errors: set[str] = set()  # the tools whose error is in an untrusted repository's file
        self.warnings: list[str] = []
        self.tool_warned: dict[str, str] = {}  # for the warnings that concern one tool only
        self.project_files: list[str] = []  # what `trust` accepts
        self.waiting: list[str] = []  # what that would put in force
        self.set_by_project: set[str] = set()  # the keys whose value a repository's file changed

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def require(self, tool: str) -> Settings:
        """Return these settings, or raise the mistake in them that switches this tool off."""
        if tool in self.errors:
            raise Problem(self.errors[tool])
        return self

    @functools.cached_property
    def trusted_hashes(self) -> Json:
        """The hash of each file that the user trusts here, by its path. If they cannot be read, none is trusted."""
        self.stamps.exists(choices_file(self.root))  # so that running `trust` reloads the settings
        try:
            return cast(Json, read_choices(self.root).get("trusted", {}))
        except (Problem, OSError):
            return {}

    def is_trusted(self, path: str) -> bool:
        """Say whether the user has trusted the file with the content that it has now."""
        if not self.stamps.exists(path):
            return False
        expected = self.trusted_hashes.get(path)
        return bool(expected) and expected == digest(read_bytes(path))

    def trusts(self, path: str) -> bool:
        """Say whether the file is trusted as it stands, and mark it as one that `trust` should accept."""
        self.project_files.append(path)
        return self.is_trusted(path)

    def found(self, path: str, from_project: bool) -> bool:
        """Say whether there is a file to read. A repository's file may not lead out of it, or to a secret."""
        if not self.stamps.exists(path):
            return False
        real = os.path.realpath(path)
        renamed = os.path.basename(real) != os.path.basename(path)  # our own settings file counts as a secret too
        if from_project and (not inside(real, self.root) or (renamed and is_secret_name(real))):
            self.warnings.append(f"{tilde(path)}: ignored, as it leads outside the repository or to a secret file")
            return False
        return True

    def reject(self, key: str, cause: str, origin: str, from_project: bool = False) -> None:
        """A mistake switches its tool off. A repository could silence us that way, so there it first needs trust."""
        tool = self.tool_of(key)
        is_untrusted = from_project and not self.is_trusted(origin)
        if is_untrusted and self.warns_the_user(tool):
            self.warnings.append(f"{cause} (ignored)")
        elif tool not in self.errors:
            self.errors[tool] = cause
            if is_untrusted:
                self.untrusted_errors.add(tool)

    def tool_of(self, key: str) -> str:
        """Return the tool that a key, or a section of keys, belongs to."""
        section = key.partition(".")[0]
        for tool, declared in TOOL_SETTINGS.items():
            if any(option.key.partition(".")[0] == section for option in declared.options):
                return tool
        return section

    def warns_the_user(self, tool: str) -> bool:
        return TOOL_SETTINGS[tool].warns_the_user

    def warn(self, text: str, tool: str) -> None:
        """Add a warning that concerns one tool only."""
        self.warnings.append(text)
        self.tool_warned[text] = tool

    def warnings_for(self, tool: str) -> list[str]:
        """List the warnings that concern this tool, or no tool in particular."""
        return [text for text in self.warnings if self.tool_warned.get(text, tool) == tool]

    def lay(self, data: Json, origin: str, from_project: bool = False, prefix: str = "") -> None:
        """Lay the options of one file, or of the section `prefix` in it, over the current values."""
        for name, value in data.items():
            key = prefix + name
            if key not in self.options and not any(known.startswith(key + ".") for known in self.options):
                self.unknown(key, value, origin, from_project)
            elif isinstance(value, Repeated):
                self.reject(key, f"{tilde(origin)}: the key {key} appears twice; merge the two", origin, from_project)
            elif key in self.options:
                self.put(self.options[key], value, origin, from_project)
            elif isinstance(value, dict):
                self.lay(value, origin, from_project, key + ".")
            elif value is not None:
                self.reject(key, f"{tilde(origin)}: {key} must be an object of options", origin, from_project)

    def unknown(self, key: str, value: object, origin: str, from_project: bool) -> None:
        """Warn of an unknown key. If it is, or holds, a limit that is misspelt or misplaced, reject it instead."""
        prefix, dot, name = key.rpartition(".")
        if name == "$schema":
            return
        section = prefix + dot
        siblings = {known.removeprefix(section).split(".")[0] for known in self.options if known.startswith(section)}
        elsewhere = [known for known in self.options if known.rpartition(".")[2] == name]
        hint = f" (did you mean {elsewhere[0]}?)" if elsewhere else did_you_mean(name, siblings)
        cause = f"{tilde(origin)}: unknown key {key}{hint}"
        names = [name]
        if isinstance(value, dict):
            names.extend(value)
        for written in names:
            limit = self.limit_meant_by(written)
            if limit:
                self.reject(limit, cause, origin, from_project)
                return
        self.warnings.append(cause)

    def limit_meant_by(self, name: str) -> str:
        """The key of the limit that an unknown name was probably meant for, as `maxCost` for the cost ceiling."""
        for key, option in self.options.items():
            is_close = difflib.get_close_matches(name.lower(), [key.partition(".")[2].lower()], 1, 0.85)
            if option.limit_word and (is_close or option.limit_word in name.lower()):
                return key
        return ""

    def put(self, option: Option, value: Any, origin: str, from_project: bool = False) -> None:
        """Set one option, if the value is valid and its origin may set it, and else record why not.

        A path is taken from the folder of its file. A table, and a list that tightens by "more", add to the current
        value.
        """
        key = option.key
        current = self.values[key]
        if option.kind == "integer" and isinstance(value, float) and value.is_integer():
            value = int(value)
        if not option_accepts(option, value):
            cause = f"{tilde(origin)}: {key} must be {option_type(option)}"
            if "apiKey" not in key:  # what was given for a key is never shown
                cause += f", not {one_line(redact(json.dumps(value)), 60)}"
            self.reject(key, cause, origin, from_project)
            return
        if option.kind == "path" and value:
            value = os.path.realpath(os.path.join(os.path.dirname(origin), os.path.expanduser(value)))
        if from_project:
            refusal = self.refusal(option, value, origin)
            if refusal:
                self.warn(f"{tilde(origin)}: {key} is ignored {refusal}", self.tool_of(key))
                return
        if option.kind == "table":
            value = {**current, **value}
        if option.tighter == "more":
            self.values[key] = current + value
        else:
            self.values[key] = value
        self.origins[key] = origin
        if from_project and value != current:
            self.set_by_project.add(key)

    def refusal(self, option: Option, value: Any, origin: str) -> str:
        """Say why a repository's file may not set this value, or return "" if it may.

        An option that names a file or a folder needs trust in what that holds, too.
        """
        current = self.values[option.key]
        is_tighter = tightens(option, value, current)
        is_free = value == current or (is_tighter and option.project != "tighter with trust")
        if option.project == "always" or is_free:
            return ""
        if option.project == "never" or (option.project == "tighter with trust" and not is_tighter):
            return "because only your own configuration may set it"
        files = [origin]
        if option.kind == "path" and value:
            if inside(value, self.root) and self.stamps.exists(value) and os.path.isdir(value):
                files += [os.path.join(value, name) for name in sorted(os.listdir(value))]
            if not inside(value, self.root) or not all(self.found(path, True) for path in files):
                return "because it points outside the repository"
        # A list, and no generator, so that every file is marked for `trust`.
        trusted = [self.trusts(path) for path in files if os.path.isfile(path)]
        if all(trusted):
            return ""
        self.waiting.append(f"{option.key} = {json.dumps(value, ensure_ascii=False)}")
        return f"until you run `{invocation()} trust`"


def declare_settings(tool: str, declared: ToolSettings) -> None:
    """Make a tool's options known to `load_settings`."""
    TOOL_SETTINGS[tool] = declared
    OPTIONS.update({option.key: option for option in declared.options})


def settings_files() -> list[tuple[str, str, list[str]]]:
    """List the files that a folder may hold, weakest first: each name, the prefix of its keys, and its tools."""
    files = []
    for tool, declared in TOOL_SETTINGS.items():
        if declared.own_file:
            files.append((declared.own_file, tool + ".", [tool]))
    for ending in (".json", ".jsonc"):
        files.append((NAME + ending, "", list(TOOL_SETTINGS)))
    return files


def load_settings(directory: str, stamps: Stamps | None = None) -> Settings:
    """Lay the user's files, the repository's and the environment over the defaults. It never raises for a mistake."""
    settings = Settings(OPTIONS, directory, stamps)
    places = [(user_folder(), False)]
    places += [(folder + "/.opencode", True) for folder in ancestors(settings.directory, settings.root)]
    for folder, from_project in places:
        for name, prefix, tools in settings_files():
            path = os.path.join(folder, name)
            if not settings.found(path, from_project):
                continue
            try:
                settings.lay(parse_file(path, parse_settings_file), path, from_project, prefix)
            except (FormatProblem, OSError) as error:
                for tool in tools:
                    settings.reject(tool, explain(error), path, from_project)
    for option in OPTIONS.values():
        if not option.variable:
            continue
        text = os.environ.get(option.variable, "")
        if text.strip():
            settings.put(option, option_from_text(option, text), option.variable)
    for declared in TOOL_SETTINGS.values():
        if declared.check:
            declared.check(settings)
    return settings


# ---- Store -----------------------------------------------------------------------------------------------------------

GATHER_SECONDS = 0.05  # a commit costs far more than a row
MAX_UNWRITTEN = 10000  # statements that wait while the store is unavailable; past this, the oldest are lost
MAX_GATHERED = 500  # statements that join the first one in a batch
STORE_RETRY_SECONDS = 2
DAY_MS = 86400000
# The last four columns of `answers`, worked out from a group of rows of `requests`.
ANSWER_COUNTS = "sum(response = 'once'), sum(response = 'always'), sum(response = 'reject'), max(at)"
# The rows of `answers` that say more than "allowed one time". A query must repeat this exactly to use their index.
NOT_JUST_ONCE = "(once != 1 OR always != 0 OR reject != 0)"
# The body of the two triggers that add an answered request to the running sums.
TALLY_NEW_ANSWER = f"""
    INSERT INTO days VALUES (new.project, new.at / {DAY_MS}, new.by = 'human', new.by = 'reviewer')
        ON CONFLICT (project, day) DO UPDATE SET human = human + excluded.human, ours = ours + excluded.ours;
    INSERT INTO answers SELECT new.project, new.agent, new.permission, new.patterns, new.response = 'once',
            new.response = 'always', new.response = 'reject', new.at WHERE new.by = 'human'
        ON CONFLICT (project, agent, permission, patterns) DO UPDATE SET once = once + excluded.once,
            always = always + excluded.always, reject = reject + excluded.reject, last = max(last, excluded.last);
"""
# `answers` and `days` are running sums of `requests`, so that an audit never reads the whole log.
FORMAT_1 = f"""
CREATE TABLE IF NOT EXISTS requests (id TEXT UNIQUE, at INTEGER, project TEXT, session TEXT, agent TEXT,
    permission TEXT, patterns TEXT, always TEXT, response TEXT, by TEXT);
CREATE INDEX IF NOT EXISTS requests_by_time ON requests (at);
CREATE TABLE IF NOT EXISTS answers (project TEXT, agent TEXT, permission TEXT, patterns TEXT, once INTEGER,
    always INTEGER, reject INTEGER, last INTEGER, PRIMARY KEY (project, agent, permission, patterns)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS unusual ON answers (project, once, always, reject, last) WHERE {NOT_JUST_ONCE};
CREATE TABLE IF NOT EXISTS days (project TEXT, day INTEGER, human INTEGER, ours INTEGER,
    PRIMARY KEY (project, day)) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS imported AFTER INSERT ON requests WHEN new.by NOT NULL BEGIN {TALLY_NEW_ANSWER} END;
CREATE TRIGGER IF NOT EXISTS answered AFTER UPDATE OF by ON requests WHEN old.by IS NULL AND new.by NOT NULL
    BEGIN {TALLY_NEW_ANSWER} END;
CREATE TABLE IF NOT EXISTS imports (path TEXT PRIMARY KEY, stamp TEXT, note TEXT);
CREATE TABLE IF NOT EXISTS reports (id TEXT PRIMARY KEY, at INTEGER, project TEXT, root TEXT, session TEXT, body TEXT);
CREATE INDEX IF NOT EXISTS reports_by_project ON reports (project, at);
CREATE INDEX IF NOT EXISTS reports_by_root ON reports (root, at);
CREATE TABLE IF NOT EXISTS totals (root TEXT, name TEXT, value NUMERIC, PRIMARY KEY (root, name)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS conversations (root TEXT PRIMARY KEY, at INTEGER, project TEXT, major INTEGER, owner TEXT,
    title TEXT, state TEXT, why TEXT, since INTEGER, todo TEXT, advisors TEXT);
CREATE INDEX IF NOT EXISTS conversations_by_project ON conversations (project, at);
CREATE INDEX IF NOT EXISTS conversations_by_owner ON conversations (owner);
CREATE TABLE IF NOT EXISTS advice (at INTEGER, project TEXT, root TEXT, advisor TEXT, kind TEXT, body TEXT);
CREATE INDEX IF NOT EXISTS advice_by_root ON advice (root, kind);
"""
# Step N takes a store from format N - 1 to format N, where 0 is an empty file. A released step never changes: a new
# format is a further step, which keeps every record.
MIGRATIONS = [FORMAT_1]


def format_of(connection: sqlite3.Connection) -> int:
    """Return the number of the store's format, which is how many of the migrations it has had."""
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def migrate(connection: sqlite3.Connection) -> None:
    """Take each step that the store lacks. A step is one transaction, so one that fails leaves the store as it was."""
    connection.execute("PRAGMA journal_mode = WAL")
    present = format_of(connection)  # another process may have done some while we waited for our turn
    for number, step in enumerate(MIGRATIONS[present:], present + 1):
        connection.executescript(f"BEGIN IMMEDIATE; {step}; PRAGMA user_version = {number}; COMMIT;")


class Store:
    """One connection to the shared database, for the thread that uses it.

    It opens on first use, and again after a failure.
    """

    def __init__(self, path: str = "") -> None:
        self.path = path or state_folder("state.db")
        self.connection: sqlite3.Connection | None = None
        self.inode: tuple[int, ...] = ()  # of the file that we opened, to notice when another takes its place

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None

    def exclusively(self) -> contextlib.AbstractContextManager[None]:
        """Take turns with other processes where SQLite does not: at changing the journal mode, and moving the files."""
        return taking_turns(os.devnull if self.path == ":memory:" else self.path + ".lock")

    def open(self) -> sqlite3.Connection:
        """Connect afresh. A missing file is made here and not by SQLite, so that only the user can read it."""
        self.close()
        if self.path != ":memory:" and not os.path.exists(self.path):
            os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
            os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))
        self.inode = stamp(self.path)[:1]
        self.connection = sqlite3.connect(self.path, timeout=10)
        self.connection.execute("PRAGMA synchronous = NORMAL")
        self.connection.execute("PRAGMA secure_delete = ON")  # a deleted record is overwritten with zeros
        return self.connection

    def connect(self) -> sqlite3.Connection:
        """Return a connection to a store in our format.

        The file and its format are checked each time, as another process may replace or upgrade it.
        """
        connection = self.connection
        if not connection or stamp(self.path)[:1] != self.inode:
            connection = self.open()
        if format_of(connection) < len(MIGRATIONS):
            with self.exclusively():
                migrate(connection)
        if format_of(connection) > len(MIGRATIONS):
            self.close()
            raise StoreProblem(f"the store {tilde(self.path)} is from a newer {NAME}", "Upgrade this copy to use it.")
        return connection

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Lend the connection for one transaction.

        Any failure of the store becomes a StoreProblem, and a damaged store is set aside.
        """
        try:
            with self.connect() as connection:
                yield connection
        except (sqlite3.Error, OSError) as error:
            damaged = type(error) is sqlite3.DatabaseError  # its subclasses are faults of a statement or of the disk
            kept = self.set_aside() if damaged else ""
            self.close()
            if kept:
                raise StoreProblem(
                    f"the store was damaged, and is kept as {tilde(kept)}", "A new one starts."
                ) from None
            raise StoreProblem(f"the store {tilde(self.path)} is unavailable ({error})") from None

    def set_aside(self) -> str:
        """Rename a damaged store's files, and return its new path.

        Return "" if they cannot be moved, or another process has done it.
        """
        kept = f"{self.path}.damaged-{now_ms()}"
        with contextlib.suppress(OSError), self.exclusively():
            if stamp(self.path)[:1] == self.inode:
                for suffix in ("-wal", "-shm", ""):
                    with contextlib.suppress(FileNotFoundError):
                        os.rename(self.path + suffix, kept + suffix)
                return kept
        return ""

    def rows(self, statement: str, *values: object) -> list[Any]:
        """Run one statement, and return its rows as tuples."""
        with self.transaction() as connection:
            return connection.execute(statement, values).fetchall()

    def records(self, statement: str, *values: object) -> list[Json]:
        """Run one query, and return its rows as dictionaries, by column name."""
        with self.transaction() as connection:
            cursor = connection.execute(statement, values)
            names = [column[0] for column in cursor.description or ()]
            return [dict(zip(names, row)) for row in cursor]

    def empty_log(self) -> bool:
        """Empty the write-ahead log, which keeps old copies of pages, and say whether that worked.

        A reader in the way is not waited for.
        """
        with self.transaction() as connection:
            connection.execute("PRAGMA busy_timeout = 100")
            is_busy = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            connection.execute("PRAGMA busy_timeout = 10000")
        return not is_busy

    def totals(self, root: str = "") -> dict[str, float]:
        """Return the running sums of one conversation or, with no root, of all time. A missing sum reads as 0."""
        return defaultdict(int, self.rows("SELECT name, value FROM totals WHERE root = ?", root))


class Recorder:
    """Writes to the store on a thread of its own, so that a slow or full disk never holds up a prompt.

    It holds a queue of statements, and of functions to call after them. Anyone adds to it; only that thread takes from
    it, and sets `failure`.
    """

    def __init__(self) -> None:
        self.waiting: queue.SimpleQueue[tuple[str, Sequence[object]] | Callable[[], object]] = queue.SimpleQueue()
        self.failure = ""  # why the last write failed, until one succeeds
        self.urgent = threading.Event()  # set to cut the gathering short
        threading.Thread(target=self.drain, daemon=True).start()

    def run(self, statement: str, *values: object) -> None:
        """Queue a statement, and return at once."""
        self.waiting.put((statement, values))

    def put(self, table: str, key: str, **row: object) -> None:
        """Insert a row, or change the given columns of the row with this key."""
        changes = ", ".join(f"{column} = excluded.{column}" for column in row)
        placeholders = ", ".join("?" * len(row))
        insert = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({placeholders})"
        self.run(f"{insert} ON CONFLICT ({key}) DO UPDATE SET {changes}", *row.values())

    def count(self, root: str, amounts: Mapping[str, float]) -> None:
        """Add amounts to the running sums of a conversation, and to those of all time."""
        rows = [(scope, name, amount) for scope in (root, "") for name, amount in amounts.items() if amount]
        if rows:
            placeholders = ", ".join(["(?, ?, ?)"] * len(rows))
            self.run(
                f"INSERT INTO totals VALUES {placeholders} "
                "ON CONFLICT (root, name) DO UPDATE SET value = value + excluded.value",
                *itertools.chain.from_iterable(rows),
            )

    def hurry(self) -> None:
        """Write what is waiting now, without gathering more."""
        self.urgent.set()

    def after_writing(self, then: Callable[[], object]) -> None:
        """Call `then`, on the recorder's thread, once all that was recorded so far has been written or has failed."""
        self.waiting.put(then)

    def flush(self, seconds: float = 3) -> None:
        """Wait, for at most this long, until all that was recorded so far has been written or has failed."""
        done = threading.Event()
        self.after_writing(done.set)
        self.hurry()
        done.wait(seconds)

    def drain(self) -> None:
        """Write batch after batch, for ever, on the recorder's thread. What could not be written is tried again."""
        store = Store()
        unwritten: deque[tuple[str, Sequence[object]]] = deque(maxlen=MAX_UNWRITTEN)
        has_deleted = False  # and the write-ahead log may still hold the deleted bytes
        while True:
            batch = []
            patience = STORE_RETRY_SECONDS if unwritten or has_deleted else None
            with contextlib.suppress(queue.Empty):
                batch.append(self.waiting.get(timeout=patience))
            self.urgent.wait(GATHER_SECONDS)
            self.urgent.clear()
            batch += [self.waiting.get() for _ in range(min(self.waiting.qsize(), MAX_GATHERED))]
            unwritten.extend(item for item in batch if isinstance(item, tuple))
            try:
                if unwritten:
                    if self.write(store, unwritten):
                        has_deleted = True
                    unwritten.clear()
                if has_deleted and store.empty_log():
                    has_deleted = False
                self.failure = ""
            except StoreProblem as problem:
                self.failure = str(problem)
            for item in batch:
                if not isinstance(item, tuple):  # a function from `after_writing`
                    item()

    @staticmethod
    def write(store: Store, statements: Iterable[tuple[str, Sequence[object]]]) -> bool:
        """Run the statements in one transaction, and say whether any of them deleted a record."""
        has_deleted = False
        with store.transaction() as connection:
            connection.execute("PRAGMA cache_size = 64")  # pages: a writer that lives for weeks rereads little
            for statement, values in statements:
                # A value that can never be stored must not hold back the records behind it.
                with contextlib.suppress(OverflowError, sqlite3.InterfaceError, sqlite3.ProgrammingError):
                    cursor = connection.execute(statement, list(map(storable, values)))
                    if statement.startswith("DELETE") and cursor.rowcount > 0:
                        has_deleted = True
        return has_deleted


def storable(value: object) -> object:
    """Replace the lone surrogates in a text, which SQLite would refuse. Other values stay as they are."""
    if isinstance(value, str):
        return value.encode("utf-8", "replace").decode()
    return value


# The tables that `purge` deletes from, and what it calls a row of each.
RECORD_NOUNS = {"requests": "request", "reports": "report", "conversations": "conversation", "advice": "advisor record"}


def delete_records(connection: sqlite3.Connection, before: int) -> None:
    """Delete the records from before a time, and work out the running sums again from the requests that remain.

    The list of imported day files stays, so that the next audit does not bring their entries back.
    """
    if before == UNLIMITED:
        connection.execute("DELETE FROM totals")
    connection.execute("DELETE FROM totals WHERE root IN (SELECT root FROM conversations WHERE at < ?)", (before,))
    for table in RECORD_NOUNS:
        connection.execute(f"DELETE FROM {table} WHERE at < ?", (before,))
    connection.execute("DELETE FROM answers")
    connection.execute(
        f"INSERT INTO answers SELECT project, agent, permission, patterns, {ANSWER_COUNTS} FROM requests "
        "WHERE by = 'human' GROUP BY 1, 2, 3, 4"
    )
    connection.execute("DELETE FROM days")
    connection.execute(
        f"INSERT INTO days SELECT project, at / {DAY_MS}, sum(by = 'human'), sum(by = 'reviewer') FROM requests "
        "WHERE by NOT NULL GROUP BY 1, 2"
    )


@command(
    "purge",
    "purge --before 2026-01-01",
    argument(
        "--before",
        "only what is older than this date or age",
        type=parse_age_or_date,
        metavar="DATE",
        default=UNLIMITED,
    ),
    switch("--yes", "do not ask first, even on a terminal"),
)
def purge_command(options: argparse.Namespace) -> int:
    """Delete stored records, after saying which."""
    store = Store()
    amounts = []
    for table, noun in RECORD_NOUNS.items():
        number = store.rows(f"SELECT count(*) FROM {table} WHERE at < ?", options.before)[0][0]
        amounts.append(counted(number, noun))
    if options.before == UNLIMITED:
        extent = "and the usage totals"
    else:
        extent = f"from before {iso_time(options.before)[:16]} UTC"
    print(f"This deletes {', '.join(amounts)}, {extent}, in all projects.")
    if sys.stdin and sys.stdin.isatty() and not options.yes:
        print("Delete them? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            print("Nothing was deleted.")
            return 1
    sys.stdout.flush()
    with store.transaction() as connection:
        delete_records(connection, options.before)
    with contextlib.suppress(StoreProblem):  # a full disk has no room to rebuild the file, and the records are gone
        store.rows("VACUUM")
        store.rows("PRAGMA wal_checkpoint(TRUNCATE)")
    for path in files_under(state_folder("memory")):
        with contextlib.suppress(FileNotFoundError):
            if os.path.getmtime(path) * 1000 < options.before:
                os.unlink(path)
    print("Deleted.")
    return 0


# ---- Switches --------------------------------------------------------------------------------------------------------


def latest_conversation(store: Store, project: str) -> str:
    """Return the id of the project's most recently active conversation, or "" if it has none."""
    rows = store.rows("SELECT root FROM conversations WHERE project = ? ORDER BY at DESC LIMIT 1", project)
    return str(rows[0][0]) if rows else ""


def switch_scope(session: str | None) -> str:
    """Return what a switch applies to: the named conversation, which must be one that we know, or else this project."""
    if session is None:
        return project_root(".")
    if not Store().rows("SELECT 1 FROM conversations WHERE root = ?", session):
        raise UsageProblem(f"there is no conversation {one_line(session, 60)!r}", "`status` lists their ids.")
    return session


def declare_switches(tool: str, subject: str) -> None:
    """Declare the commands `TOOL on` and `TOOL off`. `subject` is what their help calls the tool."""

    def declare(state: Literal["on", "off"], wording: str) -> None:
        def run(options: argparse.Namespace) -> None:
            scope = switch_scope(options.session)
            choose(scope, **{tool: state == "on"})
            print(plain(f"{tool} is {state} for {tilde(scope)}"))

        run.__doc__ = f"Switch {subject} {wording}, for this project or one conversation."
        command(f"{tool} {state}", f"{tool} {state}", SESSION)(run)

    declare("on", "on again")
    declare("off", "off")


# ======================================================================================================================
# Part: Commands
#
# Says of a shell line, without running it, whether it is safe, a danger, or unknown. Start at `rate_command`, at the
# end. `ShellReader` parses the line. `ScriptWalker` follows it to every simple command, while `WordExpander` works out
# the words and `ShellState` the folder and the variables. `CommandRater` holds each command against the user's
# `Ruleset`, and asks `ReadOnlyProof` to prove that it only reads. Failing that, `CommandEffects` looks for a danger and
# `FileUse` for guarded files. `Workspace` answers every question about the disk. The result is a `Rating`, whose
# `Referral` says why not even a model may approve.
#
# What must stay true: safe is proved, and whatever is not understood raises a `Doubt`; no allow rule lifts a danger or
# an `Exposure`; none of the repository's code or helpers is ever run.
# ======================================================================================================================


# ---- Permission rules ------------------------------------------------------------------------------------------------

EFFECTS = ("allow", "ask", "deny")


class Rule(NamedTuple):
    """One of OpenCode's permission rules, such as: for `bash`, `git push *` is `ask`."""

    permission: str
    pattern: str
    action: str  # one of EFFECTS
    file: str = ""  # empty for OpenCode's defaults
    place: tuple[Any, ...] = ()  # the keys that lead to it in that file

    @property
    def blanket(self) -> bool:
        """Whether the pattern is all wildcards, and so names nothing in particular."""
        return not self.pattern.strip("*? ")

    @property
    def singles_out(self) -> bool:
        """Whether the user asked, in so many words, that this not be allowed unseen."""
        return self.action == "deny" or (self.action == "ask" and not self.blanket)


NO_RULE = Rule("*", "*", "ask")


def find_piece(piece: str, text: str, start: int, end: int) -> int:
    """Return where a piece of a wildcard first fits in the text, or -1. A piece may hold ? but no star."""
    if "?" not in piece:
        return text.find(piece, start, end)
    found = re.compile(re.escape(piece).replace(r"\?", "."), re.S).search(text, start, end)
    return found.start() if found else -1


def fits(pieces: Sequence[str], text: str) -> bool:
    """Whether the text is these pieces with anything between. Each is placed once, so time stays linear."""
    first, last = pieces[0], pieces[-1]
    position = len(first)
    end = len(text) - len(last)
    if len(pieces) == 1:
        return end == 0 and find_piece(first, text, 0, position) == 0
    if position > end or find_piece(first, text, 0, position) < 0 or find_piece(last, text, end, len(text)) < 0:
        return False
    for piece in pieces[1:-1]:
        position = find_piece(piece, text, position, end)
        if position < 0:
            return False
        position += len(piece)
    return True


def spellings(pattern: str) -> list[str]:
    """Return the patterns that this one stands for.

    OpenCode reads a backslash as a slash, and lets a trailing ` *` match nothing.
    """
    pattern = pattern.replace("\\", "/")
    return [pattern, pattern[:-2]] if pattern.endswith(" *") else [pattern]


def matches(pattern: str, text: str) -> bool:
    """Whether a wildcard matches the whole text, as OpenCode sees it: * is any text, and ? any one character."""
    if pattern == "*" or pattern == text:
        return True
    text = text.replace("\\", "/")
    return any(fits(each.split("*"), text) for each in spellings(pattern))


def fixed_start(pattern: str) -> str:
    """What stands before the first wildcard."""
    return pattern.partition("*")[0].partition("?")[0]


def common_start(pattern: str) -> str:
    """What every text that matches starts with."""
    return fixed_start(spellings(pattern)[-1])


def covers(wide: str, narrow: str) -> bool:
    """Whether everything that `narrow` matches is surely matched by `wide`."""
    if wide == "*":
        return True
    if "?" in wide and "*" in narrow:
        return wide == narrow
    return all(matches(wide, each) for each in spellings(narrow))


def overlap(first: str, second: str) -> bool:
    """Whether some text could match both wildcards. It errs toward yes."""

    def agree(left: str, right: str) -> bool:
        return all(a == b or "?" in (a, b) for a, b in zip(left, right))

    def ends_agree(left: list[str], right: list[str]) -> bool:
        return agree(left[0], right[0]) and agree(left[-1][::-1], right[-1][::-1])

    for one, other in ((first, second), (second, first)):
        if fixed_start(one) == one:
            return matches(other, one)
    return any(
        ends_agree(left.split("*"), right.split("*")) for left in spellings(first) for right in spellings(second)
    )


class Ruleset:
    """Permission rules in the order written, of which the last match wins. They never change once given."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self.rules = list(rules)
        self.deciders: dict[str, Callable[[str], Rule]] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ruleset) and self.rules == other.rules

    def about(self, permission: str) -> list[Rule]:
        """Return the rules that apply to a permission. A rule may name its permission by a wildcard."""
        names = {name for name in {rule.permission for rule in self.rules} if matches(name, permission)}
        return [rule for rule in self.rules if rule.permission in names]

    def decider(self, permission: str) -> Callable[[str], Rule]:
        """Return a function that finds the deciding rule for a text. It is built once for each permission."""
        if permission not in self.deciders:
            self.deciders[permission] = last_match(self.about(permission))
        return self.deciders[permission]

    def decide(self, permission: str, text: str) -> Rule:
        return self.decider(permission)(text)


def last_match(rules: Sequence[Rule]) -> Callable[[str], Rule]:
    """Build a function that returns the last rule to match a text, or NO_RULE.

    For speed, a text is tried only against the rules that start as it does.
    """
    starts = [(common_start(rule.pattern), rule) for rule in reversed(rules)]
    by_initial: dict[str, list[tuple[str, Rule]]] = {}

    def decide(text: str) -> Rule:
        text = text.replace("\\", "/")
        initial = text[:1]
        if initial not in by_initial:
            by_initial[initial] = [(start, rule) for start, rule in starts if start[:1] in ("", initial)]
        for start, rule in by_initial[initial]:
            if rule.pattern == "*" or (text.startswith(start) and matches(rule.pattern, text)):
                return rule
        return NO_RULE

    return decide


# ---- Shell reader ----------------------------------------------------------------------------------------------------

MAX_COMMAND_CHARS = 100000
MAX_SHELL_NESTING = 24
MAX_END_MARK_CHARS = 200
# What may stand between two tokens: blanks, continued lines, and a comment, which is group 1.
SHELL_GAP = regex(r"(?:[ \t]+|\\\n)*(#[^\n]*)?")
# A word with nothing to unquote, such as src/a.py; a redirection, such as 2>>; or an operator. The end of the text
# counts as an empty operator. Any other word is left to WordReader.
SHELL_TOKEN = regex(
    r"(?P<plain>[\w./:,+@%^-][\w./:,+@%^=~-]*(?=[ \t\n;&|)]|\Z))"
    r"|(?P<redirect>(?:[0-9](?=[<>]))?(?:<<<|<<-?|<>|<&|>&|>>|>\||[<>](?!\())|&>>?)"
    r"|(?P<operator>&&|\|\||\|&|;;&?|;&|[;&|()\n]|\Z)"
)
# A run of ordinary characters outside quotes.
SHELL_BARE = regex(r"""[^ \t\n;&|()<>'"\\$`]+""")
# The same inside double quotes, a here-document or ${…}, by the mark that closes each.
SHELL_LITERAL = {'"': regex(r'[^"\\$`]+'), "": regex(r"[^\\$`]+"), "}": regex(r"""[^}'"\\$`]+""")}
# $name, $1 or $? in group 1, or ${name} in group 2.
SHELL_VARIABLE = regex(r"\$(?:([A-Za-z_][A-Za-z0-9_]*|[0-9?#@*!$-])|\{([A-Za-z_][A-Za-z0-9_]*)\})")
# zsh reads $name[…] as a subscript, $name:h as a modifier, and $nameé as one name.
ZSH_VARIABLE_SUFFIX = regex(r"\[|:[A-Za-z&]|\\\n|[^\x00-\x7f]")
# A dollar sign that stands for itself, as in "^end$".
SHELL_LONE_DOLLAR = regex(r"""\$(?=[ \t\n|)/.,;"']|\\[^\n]|\Z)""")
SHELL_ANSI_STRING = regex(r"\$'((?:[^'\\]|\\.)*)'", re.S)
SHELL_BACKQUOTES = regex(r"`((?:[^`\\]|\\.)*)`", re.S)
SHELL_ARITHMETIC = regex(r"[^()$`]+|[()]")
# The start of name=value or name+=value.
SHELL_ASSIGNMENT = regex(r"([A-Za-z_][A-Za-z0-9_]*)(\+?)=")
# What only some shells take for a descriptor before a redirection, as in 10>file or {name}>file.
SHELL_DESCRIPTOR = regex(r"[0-9]+|\{.*\}", re.S)
# What follows `time` when it times a compound command.
SHELL_TIMED_COMPOUND = regex(r"[ \t]+(?:\(|(?:\{|if|for|while)\s)")
# \x41 or \101 inside $'…'.
SHELL_CODED_CHARACTER = regex(r"\\(?:x([0-9a-fA-F]{2})|([0-7]{3}))")
SHELL_CLOSERS = frozenset("then elif else fi do done esac }".split())
TokenKind = Literal["", "word", "redirect", "operator"]  # empty before the first token


class WordPart(NamedTuple):
    """A piece of a word: bare or quoted text, a variable, a command's output, or something opaque."""

    kind: Literal["bare", "quoted", "variable", "command", "input", "number", "opaque"]
    text: str  # a variable's name, or else the text itself
    quoted: bool = False  # whether an expansion is in quotes, which keep its value from being split
    script: Sequence[Chain] = ()  # the commands that expanding it runs


class Word(NamedTuple):
    """One word of a command, as it is written and as the parts that make up its value."""

    source: str
    parts: Sequence[WordPart] = ()  # none when the word is its own value


class Redirect(NamedTuple):
    """One redirection, such as `2>log` or `<<EOF`."""

    operator: str
    target: Word
    document: list[WordPart]  # a here-document, filled in when its lines are reached
    descriptor: str = ""  # as in 2>


NodeKind = Literal["simple", "group", "subshell", "if", "for", "other"]


class Node(NamedTuple):
    """A simple command, or a compound one: group, subshell, if, for or other."""

    kind: NodeKind
    words: Sequence[Word]
    redirects: Sequence[Redirect]
    bodies: Sequence[Sequence[Chain]] = ()
    source: str = ""  # of a simple command, as it is written


class Chain(NamedTuple):
    """Pipelines joined by && or ||. Each comes with the operator before it: empty for the first, and ! if negated."""

    pipelines: list[tuple[str, list[Node]]]
    background: bool


class ShellReader:
    """Parses the grammar that bash and zsh share. It raises FormatProblem on the rest, and runs nothing.

    It holds a position in the text and one token of lookahead. Its own methods and a WordReader move them forward.
    """

    def __init__(self, text: str, depth: int = 0) -> None:
        self.text = text
        self.position = 0
        self.token_start = 0
        self.previous_end = 0  # where the token before the present one ends
        self.depth = depth
        self.in_substitution = False
        self.documents: list[Redirect] = []  # here-documents whose lines start after the next line break
        self.doubts: list[str] = []  # what was read, but differs between shells
        self.chains: list[Chain] = []  # those read so far, which a shell may run before it meets a mistake
        self.kind: TokenKind = ""
        self.token = ""
        self.word = Word("")

    def read(self) -> list[Chain]:
        """Parse the whole text. After a FormatProblem, `chains` still holds what came before the mistake."""
        if len(self.text) > MAX_COMMAND_CHARS or "\0" in self.text:
            raise FormatProblem(f"it is longer than {MAX_COMMAND_CHARS:,} characters, or holds a NUL")
        self.next()
        script = self.script(self.chains)
        if self.token:
            raise FormatProblem(f"unexpected {self.token!r}")
        if self.documents:
            raise FormatProblem("a here-document never ends")
        return script

    def next(self) -> None:
        """Read the next token into `kind` and `token`, and if it is a word, into `word` too."""
        previous_end = self.position
        gap: Any = SHELL_GAP.match(self.text, self.position)
        self.position = gap.end()
        if gap[1] and self.in_substitution:
            self.doubts.append("shells differ on a comment inside a substitution")
        found = SHELL_TOKEN.match(self.text, self.position)
        if found:
            self.token = found[0]
            self.position = found.end()
            if found.lastgroup == "plain":
                self.kind = "word"
                may_expand = "=" in self.token and self.token[0] != "-"  # as in name=~/file
                parts = [WordPart("bare", self.token)] if may_expand else ()
                self.word = Word(self.token, parts)
            else:
                self.kind = cast(TokenKind, found.lastgroup)
                if self.token == "\n" and self.documents:
                    self.read_documents()
        else:
            self.word = self.read_word()
            self.kind = "word"
            self.token = self.word.source
        # These are set last, as a word may hold tokens of its own.
        self.token_start = gap.end()
        self.previous_end = previous_end

    def accept(self, token: str) -> bool:
        """Step over the present token if it is this one, and return whether it was."""
        if self.token != token:
            return False
        self.next()
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise FormatProblem(f"expected {token!r}")

    def take_word(self) -> Word:
        if self.kind != "word":
            raise FormatProblem(f"expected a word, not {self.token!r}")
        word = self.word
        self.next()
        return word

    def skip_newlines(self) -> None:
        while self.token == "\n":
            self.next()

    def descend(self) -> None:
        """Enter one more level of nesting, within the limit. The caller lowers `depth` again when it leaves."""
        self.depth += 1
        if self.depth > MAX_SHELL_NESTING:
            raise FormatProblem(f"it is nested deeper than {MAX_SHELL_NESTING} levels")

    def script(self, into: list[Chain] | None = None) -> list[Chain]:
        """Read chains up to a token that cannot start a command. With `into`, add them to that list."""
        self.descend()
        chains = [] if into is None else into
        self.skip_newlines()
        while self.token == "(" or (self.kind != "operator" and self.token not in SHELL_CLOSERS):
            pipelines = [self.pipeline("")]
            while self.token in ("&&", "||"):
                operator = self.token
                self.next()
                self.skip_newlines()
                pipelines.append(self.pipeline(operator))
            chains.append(Chain(pipelines, self.token == "&"))
            if self.token not in (";", "&", "\n"):
                break
            self.next()
            self.skip_newlines()
        self.depth -= 1
        return chains

    def pipeline(self, operator: str) -> tuple[str, list[Node]]:
        """Read commands joined by pipes. Return them with the operator before them, or with ! if they are negated."""
        while self.accept("!"):
            operator = "!"
        if self.token == "time" and SHELL_TIMED_COMPOUND.match(self.text, self.position):
            self.doubts.append("it times a compound command")
            self.next()
        nodes = [self.node()]
        while self.token in ("|", "|&"):
            self.next()
            self.skip_newlines()
            nodes.append(self.node())
        return operator, nodes

    def node(self) -> Node:
        """Read one command: a compound one, a simple one, or the definition of a function."""
        if self.token in ("(", "{", "if", "for", "while", "until", "case", "[[", "function"):
            kind, words, bodies = self.compound()
            redirects = []
            while self.kind == "redirect":
                redirects.append(self.redirect())
            return Node(kind, words, redirects, bodies)
        words = []
        redirects = []
        start = self.token_start
        while self.kind != "operator":
            if self.kind == "redirect":
                redirects.append(self.redirect())
                continue
            if redirects and redirects[-1].operator[0] == "&":
                self.doubts.append("sh reads the words after &> as another command")
            words.append(self.word)
            self.next()
        if len(words) == 1 and self.accept("("):
            self.expect(")")
            return Node("other", (), (), self.function_body())
        if not words and not redirects:
            raise FormatProblem(f"expected a command, not {self.token!r}")
        return Node("simple", words, redirects, (), self.text[start : self.previous_end])

    def function_body(self) -> list[list[Chain]]:
        self.descend()
        self.skip_newlines()
        chain = Chain([("", [self.node()])], background=False)
        self.depth -= 1
        return [[chain]]

    def closed_by(self, token: str) -> list[Chain]:
        """Read a script, and the token that must end it."""
        script = self.script()
        self.expect(token)
        return script

    def compound(self) -> tuple[NodeKind, list[Word], list[list[Chain]]]:
        """Read a compound command, and return its kind, its words and its bodies. A `for` has its variable first."""
        opener = self.token
        if opener == "(" and self.text.startswith("(", self.position):
            self.doubts.append("it uses arithmetic")
        self.next()
        if opener == "(":
            return "subshell", [], [self.closed_by(")")]
        if opener == "{":
            return "group", [], [self.closed_by("}")]
        if opener == "if":
            return "if", [], self.if_branches()
        if opener in ("while", "until"):
            return "other", [], [self.closed_by("do"), self.closed_by("done")]
        if opener == "[[":
            return "other", self.words_until("]]"), []
        if opener == "for" and self.token == "(":
            counting = self.words_until("do")
            return "other", counting, [self.closed_by("done")]
        words = [self.take_word()]
        if opener == "function":
            if self.accept("("):
                self.expect(")")
            return "other", [], self.function_body()
        self.skip_newlines()
        self.expect("in")
        if opener == "case":
            return "other", words, self.case_arms(words)
        while self.kind == "word":
            words.append(self.take_word())
        self.accept(";")
        self.skip_newlines()
        self.expect("do")
        return "for", words, [self.closed_by("done")]

    def if_branches(self) -> list[list[Chain]]:
        """Read the rest of an `if`, and return its conditions and branches in the order written."""
        bodies = [self.closed_by("then"), self.script()]
        while self.accept("elif"):
            bodies += [self.closed_by("then"), self.script()]
        if self.accept("else"):
            bodies.append(self.script())
        self.expect("fi")
        return bodies

    def words_until(self, closing: str) -> list[Word]:
        """Read the words of an expression whose operators are not the shell's, such as that in [[ … ]]."""
        words = []
        while self.token and self.token != closing:
            if self.kind == "word":
                words.append(self.word)
            self.next()
        self.expect(closing)
        return words

    def case_arms(self, words: list[Word]) -> list[list[Chain]]:
        """Read the arms of a `case`. Return their bodies, and add their patterns to `words`."""
        bodies = []
        self.skip_newlines()
        while not self.accept("esac"):
            self.accept("(")
            words.append(self.take_word())
            while self.accept("|"):
                words.append(self.take_word())
            self.expect(")")
            bodies.append(self.script())
            if self.token.startswith(";"):
                self.next()
            self.skip_newlines()
        return bodies

    def redirect(self) -> Redirect:
        operator = self.token.lstrip("0123456789")
        if operator[0] == "<" and self.token[0] in "123456789":  # after 1<file, /dev/stdout is that file
            self.doubts.append("it opens a file on another descriptor")
        descriptor = self.token.removesuffix(operator)
        self.next()
        redirect = Redirect(operator, self.word, [], descriptor)
        if operator in ("<<", "<<-"):
            self.documents.append(redirect)
        self.take_word()
        return redirect

    def read_documents(self) -> None:
        """Fill in the here-documents that were opened on the line that has just ended."""
        for operator, target, document, _ in self.documents:
            if any(part.kind not in ("bare", "quoted") for part in target.parts) or "\n" in target.source:
                raise FormatProblem("a here-document has an unusual end mark")
            mark = "".join(part.text for part in target.parts) if target.parts else target.source
            if len(mark) > MAX_END_MARK_CHARS or mark.startswith("\t"):
                raise FormatProblem("a here-document has an unusual end mark")
            indent = r"\t*" if operator == "<<-" else ""
            found = re.compile(rf"^{indent}{re.escape(mark)}$\n?", re.M).search(self.text, self.position)
            if not found or "$" in target.source:
                raise FormatProblem("a here-document never ends")
            body = self.text[self.position : found.start()]
            self.position = found.end()
            literal = any(part.kind == "quoted" for part in target.parts)
            if self.in_substitution or (not literal and "\\\n" in body):
                self.doubts.append("shells differ on where this here-document ends")
            if literal:
                document.append(WordPart("quoted", body))
            else:
                inner = ShellReader(body, self.depth + 1)
                WordReader(inner).enclosed(document, "")
                self.doubts += inner.doubts
        self.documents = []

    def read_word(self) -> Word:
        """Read a word that may hold quotes or expansions, and note where shells would read it differently."""
        start = self.position
        after_operator = self.kind == "operator"
        parts = WordReader(self).word()
        source = self.text[start : self.position]
        if self.text.startswith(("<", ">", "&>"), self.position) and SHELL_DESCRIPTOR.fullmatch(source):
            self.doubts.append(f"shells differ on {one_line(source, 40)} before a redirection")
        ends_group = source == "}" and after_operator
        if "}" in source and closes_unopened_brace(parts) and not ends_group:
            self.doubts.append("zsh ends a group at a closing brace, even among a command's words")
        return Word(source, parts)

    def substitution(self) -> list[Chain]:
        """Read up to and past the bracket that closes $( or <(."""
        outer = self.documents, self.in_substitution
        self.documents, self.in_substitution = [], True
        self.next()
        script = self.script()
        if self.token != ")" or self.documents:
            raise FormatProblem("a substitution is never closed")
        self.documents, self.in_substitution = outer
        return script


class WordReader:
    """Reads quoting and expansions from a ShellReader's position, and moves that position past them."""

    def __init__(self, reader: ShellReader) -> None:
        self.reader = reader
        self.text = reader.text

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Match a pattern at the present position, and step over what it matched."""
        found = pattern.match(self.text, self.reader.position)
        if found:
            self.reader.position = found.end()
        return found

    def ahead(self, count: int = 1) -> str:
        return self.text[self.reader.position : self.reader.position + count]

    def word(self) -> list[WordPart]:
        parts: list[WordPart] = []
        while True:
            found = self.take(SHELL_BARE)
            if found:
                parts.append(WordPart("bare", found[0]))
            pair = self.ahead(2)
            if pair[:1] in ("'", '"'):
                self.quotation(parts)
            elif pair[:1] == "\\":
                if len(pair) < 2:
                    raise FormatProblem("it ends in a backslash")
                self.reader.position += 2
                if pair[1] == "\n":
                    parts.append(WordPart("bare", ""))
                    if self.ahead() not in " \t\n":
                        self.reader.doubts.append("a word is broken across lines")
                else:
                    parts.append(WordPart("quoted", pair[1]))
            elif pair[:1] in ("$", "`") or pair in ("<(", ">("):
                parts.append(self.expansion(quoted=False))
            elif pair[:1] == "(" and len(parts) == 1 and SHELL_ASSIGNMENT.fullmatch(parts[0].text):
                parts.append(self.array())
            elif pair[:1] == "(" and parts and pair != "()":
                raise FormatProblem("a bracket inside a word is a pattern that may run code")
            else:
                return parts

    def array(self) -> WordPart:
        """Read the (…) of an array assignment, as one opaque part that keeps the commands inside it."""
        reader = self.reader
        start = reader.position
        reader.descend()
        reader.position += 1
        parts: list[WordPart] = []
        reader.next()
        while reader.kind == "word" or reader.token == "\n":
            if reader.kind == "word":
                parts += reader.word.parts
            reader.next()
        if reader.token != ")" or self.ahead() not in " \t\n;&|)":
            raise FormatProblem("an array is never closed")
        reader.depth -= 1
        return WordPart("opaque", self.text[start : reader.position], False, scripts_in(parts))

    def quotation(self, parts: list[WordPart]) -> None:
        """Read text in single or double quotes, and add it to `parts`."""
        start = self.reader.position + 1
        if self.text[start - 1] == '"':
            self.reader.position = start
            parts.append(WordPart("quoted", ""))
            self.enclosed(parts, '"')
            return
        end = self.text.find("'", start)
        if end < 0:
            raise FormatProblem("a quote is never closed")
        parts.append(WordPart("quoted", self.text[start:end]))
        self.reader.position = end + 1

    def enclosed(self, parts: list[WordPart], closing: str) -> None:
        """Add to `parts` the inside of double quotes, of ${…}, or with no closing mark, of a here-document."""
        self.reader.descend()
        while self.ahead() != closing:
            found = self.take(SHELL_LITERAL[closing])
            pair = self.ahead(2)
            if found:
                parts.append(WordPart("quoted", found[0]))
            elif not pair:
                raise FormatProblem("a quote is never closed")
            elif pair[0] == "\\":
                self.reader.position += len(pair)
                if pair != "\\\n":
                    escapes = len(pair) == 2 and pair[1] in "$`\\" + closing
                    parts.append(WordPart("quoted", pair[1] if escapes else pair))
            elif pair[0] in "'\"":
                self.quotation(parts)
            else:
                parts.append(self.expansion(quoted=True))
        self.reader.position += len(closing)
        self.reader.depth -= 1

    def expansion(self, quoted: bool) -> WordPart:
        """Read what starts with $, a backquote, <( or >(. Whatever is not understood becomes an opaque part."""
        reader = self.reader
        start = reader.position
        found = self.take(SHELL_VARIABLE)
        if found:
            is_modified = found[1] and ZSH_VARIABLE_SUFFIX.match(self.ahead(2))
            is_length = found[1] == "#" and self.ahead() not in ' \t\n";'  # zsh's $#name
            if is_modified or is_length:
                return WordPart("opaque", found[0])
            return WordPart("variable", found[1] or found[2], quoted)
        if self.ahead(3) == "$((":
            return self.arithmetic()
        if self.ahead(2) in ("$(", "<(", ">("):
            reader.position += 2
            script = reader.substitution()
            source = self.text[start : reader.position]
            if source[0] == "$":
                return WordPart("command", source, quoted, script)
            if source[0] == "<":
                return WordPart("input", source, quoted, script)
            return WordPart("opaque", source, quoted, script)
        if self.ahead() == "`":
            return self.backquotes(quoted)
        if self.ahead(2) == "${":
            inner: list[WordPart] = []
            reader.position += 2
            self.enclosed(inner, "}")
            return WordPart("opaque", self.text[start : reader.position], quoted, scripts_in(inner))
        found = None if quoted else self.take(SHELL_ANSI_STRING)
        if found:
            text = found[1].replace(r"\n", "\n").replace(r"\t", "\t")
            if "\\" not in text:
                return WordPart("quoted", text)
            return WordPart("opaque", SHELL_CODED_CHARACTER.sub(coded_character, text))
        if (quoted or self.ahead(2) not in ('$"', "$'")) and self.take(SHELL_LONE_DOLLAR):
            return WordPart("quoted", "$")
        reader.position += 1
        return WordPart("opaque", "$")

    def backquotes(self, quoted: bool) -> WordPart:
        found = self.take(SHELL_BACKQUOTES)
        if not found:
            raise FormatProblem("a backquote is never closed")
        unescaped = re.sub(r"\\([`$\\])", r"\1", found[1])
        inner = ShellReader(unescaped, self.reader.depth + 1)
        script = inner.read()
        self.reader.doubts += inner.doubts
        return WordPart("opaque" if "\\" in found[1] else "command", found[0], quoted, script)

    def arithmetic(self) -> WordPart:
        """Read $((…)).

        Only sums of plain numbers are understood: a name's value is itself evaluated, and can run a command.
        """
        reader = self.reader
        start = reader.position
        reader.descend()
        reader.position += 3
        inner = []
        brackets = 2  # that are still open
        while brackets:
            if not self.ahead():
                raise FormatProblem("an arithmetic expression is never closed")
            found = self.take(SHELL_ARITHMETIC)
            if found:
                brackets += {"(": 1, ")": -1}.get(found[0], 0)
            else:
                inner.append(self.expansion(quoted=True))
            if brackets == 1 and self.ahead() != ")":
                raise FormatProblem("$(( does not hold arithmetic")
        reader.depth -= 1
        source = self.text[start : reader.position]
        numbers = re.fullmatch(r"[0-9 +*/%()-]*", source[1:])
        return WordPart("number" if numbers else "opaque", source, True, scripts_in(inner))


def coded_character(found: re.Match[str]) -> str:
    """Decode a match of SHELL_CODED_CHARACTER."""
    hexadecimal, octal = found.groups()
    if hexadecimal:
        return chr(int(hexadecimal, 16))
    return chr(int(octal, 8))


def closes_unopened_brace(parts: Iterable[WordPart]) -> bool:
    depth = 0
    unquoted = "".join(part.text for part in parts if part.kind == "bare")
    for brace in re.findall("[{}]", unquoted):
        depth += 1 if brace == "{" else -1
        if depth < 0:
            return True
    return False


def scripts_in(parts: Iterable[WordPart]) -> list[Chain]:
    """Return the commands that expanding these parts would run."""
    return [chain for part in parts for chain in part.script]


def simple_commands(chains: Iterable[Chain]) -> Iterator[Node]:
    """Each simple command of a script, those in bodies and substitutions included."""
    for node in (node for chain in chains for _, nodes in chain.pipelines for node in nodes):
        if node.kind == "simple" and node.words:
            yield node
        parts = [part for word in node.words for part in word.parts]
        for redirect in node.redirects:
            parts += redirect.target.parts
            parts += redirect.document
        for script in (scripts_in(parts), *node.bodies):
            yield from simple_commands(script)


# ---- Git's settings and index ----------------------------------------------------------------------------------------

MAX_TREE_ENTRIES = 30000
MAX_SEARCHED_FOR_SECRETS = 3000  # entries, where a complete answer is not needed
MAX_GLOB_MATCHES = 2000
MAX_PATH_CHARS = 1024
GIT_SECONDS = 2
SYSTEM_GIT_SETTINGS = ("/etc/gitconfig", "/usr/local/etc/gitconfig", "/opt/homebrew/etc/gitconfig")
# A path that leads each process to a different place, such as /proc/self/cwd or /dev/fd/3.
PER_PROCESS_PATH = regex(r"/(?:proc/(?:.*/)?(?:thread-)?self|dev/(?:.*/)?(?:fd|std(?:in|out|err)))/", re.S)
STREAMS = ("-", "/dev/null", "/dev/stdin", "/dev/stdout", "/dev/stderr")
# A header such as [core] or [remote "origin"].
GIT_SECTION = regex(r'\s*\[([\w.-]+)(?:\s+"((?:[^"\\]|\\.)*)")?\]')
# `name = value`, a name alone, a comment or an empty line. The groups are the name and the value.
GIT_SETTING = regex(r"\s*(?:([A-Za-z][\w-]*)\s*(?:=(.*)|[#;].*)?|[#;].*)?")
IGNORE_FILES = (".gitignore", ".ignore", ".rgignore", ".git/info/exclude")
# A file name that xargs would split or unquote, or that a program would read as a flag.
ODD_NAME = regex(r"""[\s'"\\]|^-""")


class Doubt(Exception):
    """Why something is not settled as read-only."""


class Exposure(Doubt):
    """A command may print a file that must not be printed. No allow rule lifts this doubt."""

    def __init__(self, text: str, path: str = "") -> None:
        super().__init__(text)
        self.path = path  # none when there are too many files to check


class FolderScan(NamedTuple):
    """What a recursive search would meet under one folder."""

    secrets: list[str]
    leaves: bool  # whether a link in it leads to a folder, to a withheld file, or out of the project
    odd_names: bool  # whether some name in it matches ODD_NAME
    unignored: list[str]  # patterns that make a search look at hidden files


class Repository(NamedTuple):
    """A git repository whose settings were proved to start no helper."""

    top: str
    git_dir: str
    holds_credentials: bool


class GitQuestion(NamedTuple):
    """One run of git that the rules need."""

    folder: str
    arguments: tuple[str, ...]
    stdin: str = ""


@functools.cache
def listed_patterns(key: str) -> re.Pattern[str]:
    """Compile a list of wildcards in rules/read-only.json into one pattern that matches any of them."""
    return re.compile("|".join(re.escape(each).replace(r"\*", ".*") for each in table_words("read-only", key)))


def git_settings(path: str, depth: int = 0) -> list[tuple[str, str]]:
    """Every setting of a git configuration file, with what it includes under any condition."""
    if not os.path.exists(path) or path == os.devnull:
        return []
    settings: list[tuple[str, str]] = []
    section = ""
    continued = False  # whether the line before ended in a backslash
    for line in read_text(path).removeprefix("\ufeff").split("\n"):
        header = GIT_SECTION.match(line)
        if header and continued:
            raise Doubt(f"{tilde(path)} is not plain git configuration")
        if header:
            section = ".".join(filter(None, header.groups()))
            line = line[header.end() :]
        found = GIT_SETTING.fullmatch(line.strip())
        if not found and not continued:
            raise Doubt(f"{tilde(path)} is not plain git configuration")
        continued = line.rstrip().endswith("\\")
        if found and found[1]:
            key = f"{section}.{found[1]}".lower()
            value = found[2] or ""
        else:  # a line that sets nothing goes under a harmless key, to be searched for credentials all the same
            key = "alias."
            value = line
        settings.append((key, value.strip()))
        if key.startswith("include") and key.endswith(".path"):
            if depth > 4 or re.search(r'[\\#;%]|[^"]"[^"]', value.strip()):
                raise Doubt(f"{tilde(path)} includes a file that cannot be followed")
            included = os.path.join(os.path.dirname(path), os.path.expanduser(value.strip().strip('"')))
            settings += git_settings(included, depth + 1)
    return settings


def carries_credentials(text: str) -> bool:
    """Whether git's settings hold a secret, such as an extra HTTP header or a token in a remote's address."""
    if redact(text) != text:
        return True
    return bool(re.search(r"(?i)extraheader|https?://[^/@\s]{16,200}@|(?:pass|token)\w* = ", text))


def users_git_settings() -> list[tuple[str, str]]:
    """Return the git settings that hold in every repository. Raise Doubt if they start a helper."""
    own = (xdg("config", "git", "config"), home() + "/.gitconfig", os.environ.get("GIT_CONFIG_GLOBAL", ""))
    settings = [each for path in (*SYSTEM_GIT_SETTINGS, *own) for each in git_settings(path)]
    for key, value in settings:
        is_lfs = key.startswith("filter.lfs.") and re.fullmatch(r"git-lfs [\w %-]+", value)
        if listed_patterns("git_helpers").fullmatch(key) and value.lower() != "false" and not is_lfs:
            raise Doubt(f"your git configuration sets {key}, which runs a helper")
    if ("diff.submodule", "diff") in settings:
        raise Doubt("your git configuration makes a diff print the files of submodules")
    return settings


def check_git_settings(top: str, git_dir: str) -> bool:
    """Prove that reading this repository starts no helper. Return whether its settings hold credentials."""
    common = common_git_folder(git_dir)
    own = git_settings(common + "/config") + git_settings(git_dir + "/config.worktree")
    is_submodule = "/.git/modules/" in os.path.normpath(git_dir)
    for key, value in own:
        is_own_tree = key == "core.worktree" and is_submodule and os.path.realpath(os.path.join(git_dir, value)) == top
        if not listed_patterns("git_settings").fullmatch(key) and not is_own_tree:
            raise Doubt(f"the repository sets {key}, which may run a helper")
    settings = users_git_settings() + own
    hooks = [os.path.expanduser(value.strip('"')) for key, value in settings if key == "core.hookspath"]
    if any(re.search(r'["\\#;%]', each) for each in hooks):
        raise Doubt("where git keeps its hooks is not known")
    for folder in [common + "/hooks", *hooks]:
        if os.path.lexists(os.path.join(top, folder, "post-index-change")):
            raise Doubt("the repository has a hook that runs when git refreshes its index")
    return any(carries_credentials(f"{key} = {value}") for key, value in settings)


def index_entries(path: str) -> Iterator[tuple[bool, str]]:
    """Each entry of git's index: whether it is a submodule, and its path."""
    if not os.path.exists(path):
        return
    data = read_bytes(path, 64 << 20)
    # The header is a signature, a version and the number of entries, in four bytes each.
    if data[:8] not in (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3"):
        raise Doubt("git's index is in a format that is not read here")
    position = 12
    for _ in range(int.from_bytes(data[8:12], "big")):
        # An entry has its mode at byte 24 and its flags at 60. Then come perhaps two more bytes of flags, and the path.
        has_more_flags = int.from_bytes(data[position + 60 : position + 61], "big") & 0x40
        start = position + (64 if has_more_flags else 62)
        end = data.index(b"\0", start)
        is_submodule = data[position + 26] == 0xE0
        yield is_submodule, os.fsdecode(data[start:end])
        position += (end - position + 8) & ~7  # NULs pad each entry to a multiple of eight bytes
    if data[position : position + 4] == b"link":
        raise Doubt("git's index is split")


# ---- The workspace ---------------------------------------------------------------------------------------------------


def cached_in_workspace(look: Callable[[Any, Key], T]) -> Callable[[Any, Key], T]:
    """Keep a Workspace method's answer, or its Doubt, for as long as that Workspace lives."""

    @functools.wraps(look)
    def remembered(workspace: Workspace, path: Key) -> T:
        key = (look, path)
        if key not in workspace.seen:
            try:
                workspace.seen[key] = look(workspace, path)
            except Doubt as doubt:
                workspace.seen[key] = doubt
            except (OSError, ValueError, Problem) as error:
                workspace.seen[key] = Doubt(f"the project cannot be examined ({explain(error)})")
        answer: T | Doubt = workspace.seen[key]
        if isinstance(answer, Doubt):
            raise answer.with_traceback(None)
        return answer

    return remembered


class FileRules:
    """The user's OpenCode rules for `read` or for `edit`, held against the files that a shell command names."""

    def __init__(self, rules: Ruleset, permission: str, root: str, directory: str) -> None:
        # OpenCode's own two rules about .env files say nothing that the list of secret files does not.
        built_in = (("*.env", "ask"), ("*.env.*", "ask"))
        own = [rule for rule in rules.about(permission) if (rule.pattern, rule.action) not in built_in]
        self.guards = [rule for rule in own if rule.singles_out]
        self.decide = last_match(own)
        self.decide_in_any_case = last_match([rule._replace(pattern=rule.pattern.lower()) for rule in own])
        self.root = root
        self.directory = directory

    def guard(self, path: str) -> Rule | None:
        """The denial, or the specific ask rule, that holds for an absolute path.

        OpenCode matches the path from the project's root. A rule that names the file in another way, or in another
        case, is meant for it too.
        """
        if not self.guards:
            return None
        relative = path.removeprefix(self.root + "/")
        rule = self.decide(relative)
        if rule.singles_out:
            return rule
        for spelling in (relative, path, path.removeprefix(self.directory + "/")):
            rule = self.decide_in_any_case(spelling.lower())
            if rule.singles_out and not rule.blanket:
                return rule
        return None

    def guard_within(self, folder: str) -> Rule | None:
        """Find a guard on some file under this folder. A folder too large to search counts as guarded."""
        if not self.guards or not os.path.isdir(folder):
            return None
        files = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
        for count, path in enumerate(files):
            if count > MAX_TREE_ENTRIES:
                return self.guards[0]
            rule = self.guard(path)
            if rule:
                return rule
        return None


class Workspace:
    """What the file system says about one project. It remembers, so make a new one for each live request.

    A file is *withheld* if it is a secret, or if one of the user's read rules guards it. `seen` holds the remembered
    answers, and only `cached_in_workspace` changes it.
    """

    def __init__(self, directory: str, rules: Ruleset | None = None) -> None:
        self.directory = os.path.realpath(directory)
        self.root = project_root(directory)
        self.home = os.path.realpath(home())
        self.rules = rules or Ruleset()
        self.seen: dict[tuple[object, object], Any] = {}

    @functools.cached_property
    def read_rules(self) -> FileRules:
        return FileRules(self.rules, "read", self.root, self.directory)

    @functools.cached_property
    def edit_rules(self) -> FileRules:
        return FileRules(self.rules, "edit", self.root, self.directory)

    @cached_in_workspace
    def real(self, path: str) -> str:
        """Resolve the links in an absolute path, reusing the answer for its folder where that is possible."""
        parent, _, name = path.rpartition("/")
        if name in ("", ".", "..") or not parent or len(path) > 500 or os.path.islink(path):
            return os.path.realpath(path)
        return os.path.join(self.real(parent), name)

    def resolve(self, folder: str, path: str) -> str:
        """Return the real path of `path`, as seen from `folder`."""
        whole = path if path.startswith("/") else f"{folder}/{path}"
        if len(whole) > MAX_PATH_CHARS:
            raise Doubt(f"{one_line(path, 60)} is too long for a path")
        return self.real(whole)

    def contains(self, real: str) -> bool:
        """Whether a real path lies in the project.

        A project that is the home folder, or above it, does not take in the hidden files there.
        """
        if inside(self.home, self.root) and (self.root == "/" or real.startswith(self.home + "/.")):
            return False
        return inside(real, self.root)

    def check(self, folder: str, path: str, contents: bool) -> str:
        """Return the real path of something that may be named, or with `contents`, printed. Otherwise raise Doubt."""
        real = self.resolve(folder, path)
        # /proc/self/cwd would lead the command to its own folder, and leads us to ours
        if not self.contains(real) or (path.startswith(("/", ".")) and PER_PROCESS_PATH.search(path)):
            raise Doubt(f"{one_line(path, 80)} is outside the project")
        if contents:
            for spelling in (real, os.path.normpath(os.path.join(folder, path))):
                if self.is_withheld(spelling):
                    raise self.exposure(spelling)
        return real

    def exposure(self, path: str) -> Exposure:
        """The doubt about a command that may print this withheld file."""
        name = one_line(tilde(path.removeprefix(self.root + "/")), 80)
        rule = self.read_rules.guard(path)
        if rule:
            return Exposure(f"it may print {name}, and your read rule `{rule.pattern}` says {rule.action}", path)
        return Exposure(f"it may print the secret file {name}", path)

    def is_withheld_name(self, path: str) -> bool:
        """Whether a file of this name, which may exist only in git, is a secret or is guarded by a read rule."""
        # A project that lies in a folder such as secrets/ is not all secret for that.
        return is_secret_name(path.removeprefix(self.root + "/")) or bool(self.read_rules.guard(path))

    @cached_in_workspace
    def is_withheld(self, path: str) -> bool:
        """Whether the file that is there now must not be printed."""
        lowered = path.lower()
        if "/.git/" in lowered and lowered.endswith(("/config", "/config.worktree", "/fetch_head")):
            return os.path.isfile(path) and carries_credentials(read_text(path))
        if self.is_withheld_name(path) or (self.root == self.home and is_secret_name(path)):
            return not os.path.isdir(path)
        return self.is_hard_link_to_secret(path)

    def is_hard_link_to_secret(self, path: str) -> bool:
        """Whether this is another name of a secret file.

        Package managers make hard links too, so a second name alone proves nothing.
        """
        try:
            status = os.stat(path)
        except OSError:
            return False
        has_other_names = status.st_nlink > 1 and stat.S_ISREG(status.st_mode)
        return has_other_names and status.st_ino in self.secret_inodes

    @functools.cached_property
    def secret_inodes(self) -> set[int]:
        """The inodes of the project's withheld files, and of the usual secret files in the home folder."""
        in_home = [f"{self.home}/{name}" for name in self.listing(self.home) if is_secret_name(name)]
        in_home += [path for folder in in_home for path in files_under(folder)]
        return {inode for path in (*self.withheld_files, *in_home) for inode in stamp(path)[:1]}

    @functools.cached_property
    def withheld_files(self) -> list[str]:
        """The project's secret and guarded files, as far as a short search finds them, from the top down."""
        found: list[str] = []
        folders, budget = deque([self.root]), MAX_SEARCHED_FOR_SECRETS
        while folders and budget > 0:
            with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
                for entry in itertools.islice(entries, budget):
                    budget -= 1
                    if not entry.is_dir(follow_symlinks=False):
                        if self.is_withheld_name(entry.path):
                            found.append(entry.path)
                    elif entry.name not in table_words("read-only", "package_folders"):
                        folders.append(entry.path)
        return found

    @cached_in_workspace
    def tree(self, top: str) -> FolderScan:
        """Scan everything under a folder. Raise Exposure if it is too large, or holds the home folder."""
        secrets = []
        ignore_files = [xdg("config", "git", "ignore")]
        ignore_files += [f"{each}/{name}" for each in ancestors(top) for name in IGNORE_FILES]
        folders = [top] if os.path.isdir(top) else []
        leaves = odd_names = False
        budget = MAX_TREE_ENTRIES
        while folders:
            for entry in list(os.scandir(folders.pop())):
                budget -= 1
                odd_names = odd_names or bool(ODD_NAME.search(entry.name))
                if entry.path.endswith(IGNORE_FILES):
                    ignore_files.append(entry.path)
                if entry.is_symlink():
                    real = os.path.realpath(entry.path)
                    is_secret = self.is_withheld_name(entry.path) or self.is_withheld(real)
                    leaves = leaves or entry.is_dir() or not self.contains(real) or is_secret
                elif not entry.is_dir():
                    if self.is_withheld(entry.path):
                        secrets.append(entry.path)
                elif not entry.path.endswith("/.git/objects"):
                    folders.append(entry.path)
            if budget < 0 or inside(self.home, top):
                raise Exposure(f"{tilde(top)} is too large to check for secret files")
        unignored = []
        if secrets:
            for path in filter(os.path.isfile, ignore_files):
                lines = tidy(read_text(path)).split("\n")
                unignored += [line[1:].strip().rstrip("/") for line in lines if line.startswith("!")]
        return FolderScan(secrets, leaves, odd_names, unignored)

    def glob(self, folder: str, pattern: str) -> list[str]:
        """Return at least what bash or zsh would match, without ever listing a folder outside the project."""
        paths = ["/" if pattern.startswith("/") else ""]
        for name, slash in re.findall(r"([^/]+)(/?)", pattern):
            if "*" not in name and "?" not in name:
                paths = [path + name + slash for path in paths]
            elif name.startswith("***") or (name.startswith(".") and matches(name, "..")):
                raise Doubt(f"{one_line(pattern, 60)} may leave the project")
            else:
                paths = self.matching(folder, paths, name, slash)
        return sorted(path for path in paths if os.path.lexists(os.path.join(folder, path)))

    def matching(self, folder: str, parents: list[str], name: str, slash: str) -> list[str]:
        """What one segment of a pattern matches in these folders. With a slash, it matches only folders."""
        any_depth = name == "**" and bool(slash)
        found = parents[:] if any_depth else []
        while parents:
            parent = parents.pop()
            real = self.check(folder, parent or ".", False)
            for entry in self.listing(real):
                hidden = entry[0] == "." and name[0] != "."
                if hidden or not matches(name, entry) or (slash and not os.path.isdir(f"{real}/{entry}")):
                    continue
                found.append(parent + entry + slash)
                if any_depth and not os.path.islink(f"{real}/{entry}"):
                    parents.append(found[-1])
            if len(found) > MAX_GLOB_MATCHES:
                raise Doubt(f"{one_line(name, 60)} matches too many files to check")
        return found

    @cached_in_workspace
    def is_file(self, real: str) -> bool:
        return os.path.isfile(real)

    @cached_in_workspace
    def listing(self, real: str) -> list[str]:
        return os.listdir(real) if os.path.isdir(real) else []

    @cached_in_workspace
    def program(self, path: str) -> None:
        """Prove that a command is not the project's own. The path is the folder that it runs in, and its name."""
        here, name = os.path.split(path)
        for folder in os.environ.get("PATH", "").split(os.pathsep):
            ours = not folder.startswith("/") or inside(self.real(folder), self.root)
            if ours and os.path.lexists(os.path.join(here, folder, name)):
                raise Doubt(f"{name} would be the project's own program, which is on PATH")

    @cached_in_workspace
    def repository(self, folder: str) -> Repository | None:
        """The repository that git would use here, provided that reading it starts no helper."""
        unusual = {name for name in os.environ if name.startswith("GIT_")} - table_words("read-only", "git_variables")
        if unusual:
            raise Doubt(f"{min(unusual)} changes what git does")
        for top in ancestors(folder)[::-1]:
            git_dir = git_folder(top)
            if os.path.lexists(git_dir + "/HEAD"):
                holds_credentials = check_git_settings(top, git_dir)
                if is_git_folder(git_dir):
                    return Repository(top, git_dir, holds_credentials)
                if os.path.islink(git_dir + "/HEAD") or os.path.isdir(git_dir + "/objects"):
                    raise Doubt(f"{tilde(git_dir)} is not an ordinary repository")
            if os.path.lexists(top + "/HEAD"):
                raise Doubt(f"{tilde(top)} may be a bare repository, with settings of its own")
        users_git_settings()
        return None

    @cached_in_workspace
    def tracked(self, git_dir: str) -> list[str]:
        """Return the paths in a repository's index, counted from its top."""
        names = [name for _, name in index_entries(git_dir + "/index")]
        if len(names) > MAX_TREE_ENTRIES:
            raise Doubt("the repository is too large to check for secret files")
        return names

    @cached_in_workspace
    def tracked_secrets(self, folder: str) -> list[str]:
        """Return the withheld files in git's index. Submodules are checked on the way, as git enters them."""
        repository = self.repository(folder)
        if not repository:
            return []
        if repository.top != folder:
            return self.tracked_secrets(repository.top)
        secrets = []
        for is_submodule, name in index_entries(repository.git_dir + "/index"):
            path = f"{folder}/{name}"
            if is_submodule and os.path.lexists(path + "/.git"):
                if self.real(path) == path:
                    secrets += self.tracked_secrets(self.real(path))
                else:  # a submodule behind a link is not followed, so all of it counts as secret
                    secrets.append(path)
            elif self.is_withheld_name(path):
                secrets.append(path)
        return secrets

    @cached_in_workspace
    def ask_git(self, question: GitQuestion) -> str | None:
        """What git prints, or None if it refuses. Ask only once `repository` has shown that git starts no helper."""
        folder, arguments, stdin = question
        try:
            return git(
                folder,
                *arguments,
                stdin=os.fsencode(stdin),
                seconds=GIT_SECONDS,
                variables={"GIT_LITERAL_PATHSPECS": "0"},
            )
        except TimeoutProblem:
            raise Exposure("the history is too long to check for secret files") from None
        except Problem:
            return None

    @cached_in_workspace
    def is_protected(self, real: str) -> bool:
        """Whether changing this changes OpenCode's or our own configuration, plugins or state."""
        parts = real.lower().split("/")
        if parts[-1].endswith(".md") and parts[-3:-1] in ([".opencode", "plans"], [".opencode", "plan"]):
            return False
        if not table_words("danger", "protected_names").isdisjoint(parts):
            return True
        real = real.lower()
        data = self.real(xdg("data", "opencode")).lower()
        if inside(real, data):
            subfolder = real[len(data) + 1 :].partition("/")[0]
            return subfolder not in ("tool-output", "plans", "worktree", "shell")
        return any(inside(real, folder.lower()) for folder in self.protected_folders)

    @functools.cached_property
    def protected_folders(self) -> list[str]:
        """The real paths of OpenCode's and our own configuration, plugins and state.

        They include the files that are linked into those folders, as dotfile managers do.
        """
        beside = os.path.dirname(MODULE)
        folders = [user_folder(), state_folder(), xdg("state", "opencode"), xdg("cache", "opencode"), "/etc/opencode"]
        folders += [os.path.join(beside, name) for name in (*DATA_FOLDERS, NAME + "-data")]
        folders += [home() + "/.claude/skills/" + NAME, self.root + "/.opencode"]
        folders += [f"{self.root}/{name}" for name in CONFIG_NAMES]
        folders += filter(None, map(os.environ.get, ("OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR", "OPENCODE_TUI_CONFIG")))
        for base in (user_folder(), self.root + "/.opencode"):
            folders += [f"{base}/{name}" for name in self.listing(base) if os.path.islink(f"{base}/{name}")]
        return [self.real(os.path.abspath(folder)) for folder in folders]


# ---- The table of read-only commands ---------------------------------------------------------------------------------

# The sed that is known only to print, built up from a bracket expression such as [^a-z], a regular expression, an
# address such as 12 or /end/, and s/a/b/g with each of four delimiters. @ stands for the delimiter.
SED_BRACKET = r"\[(?:\^|(?!\^))(?:\]|(?!\]))(?:\[:[a-z]+:\]|[^\]\[\\\n@]|\\[a-z.])*\]"
SED_PATTERN = rf"(?:\\[^\nc]|{SED_BRACKET}|[^\\\[\n@])*"
SED_ADDRESS = rf"(?:[+~]?[0-9]+(?:~[0-9]+)?|\$|/{SED_PATTERN.replace('@', '/')}/I?)"
SED_SUBSTITUTIONS = "|".join(
    rf"s@{SED_PATTERN}@(?:\\[^\n]|[^\\\n@])*@[gpiI0-9]*".replace("@", re.escape(mark)) for mark in "/|#,"
)
# One whole command, such as 1,20p. Those that read, write or run something (r, w and e) are left out.
SED_COMMAND = regex(
    rf"[ \t;\n]*(?:{SED_ADDRESS}(?: *, *{SED_ADDRESS})? *)?(?:! *)?"
    rf"(?:\{{|(?:[pdqQnN=lPDgGhHx}}]|{SED_SUBSTITUTIONS})(?=[ \t]*(?:[;}}\n]|\Z)))"
)
# What lets awk run a command, open a file or read the environment. A continued line could hide any of these.
AWK_REACHES_OUT = regex(r"system|getline|extension|ENVIRON|ARG[VC]|PROCINFO|SYMTAB|FUNCTAB|@|\\\r?\n")
AWK_CALL = regex(r"(?<!\w)([A-Za-z_]\w*)\(")
JQ_REACHES_OUT = regex(r"(?<![\w.])(?:env|import|include|modulemeta|get_search_list)\b|ENV|\$__")
# Formats whose only conversion is %s, and formats that may also have %d, %f or %x.
PRINTF_OF_TEXT = regex(r"(?:[^%]|%%|%-?[0-9]{0,3}s)*")
PRINTF_OF_NUMBERS = regex(r"(?:[^%]|%%|%-?[0-9.]{0,5}[sdfx])*")
# Git's own options that take the next word as their value.
GIT_VALUE_FLAGS = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
# A path with no wildcard, other than an ending such as *.py.
SIMPLE_PATHSPEC = regex(r"[^*?\[\\]*(?:\*\w*\.\w+)?")
# The dots in main..topic or main...topic, but not those in ../file.
RANGE_MARK = regex(r"\.\.\.?(?!/)")
RAW_STATUS = regex(r"[0-9a-f.] ([A-Z]+)[0-9]*\Z")  # as in ":100644 100644 0a1b2c3 4d5e6f7 R100"


class UnknownWord(str):
    """A word whose value only the running shell will know. Its text is our best picture of it."""


class PrintableWord(UnknownWord):
    """An unknown word that is no secret, and that the shell will not expand further."""


class GlobMatch(str):
    """A file name that a pattern may expand to."""

    pattern = ""


class Invocation(NamedTuple):
    """A command's arguments, sorted by its entry in rules/read-only.json."""

    flags: list[str]  # those that take no value
    values: list[tuple[str, str]]  # each flag that takes one, with its value
    operands: list[str]
    late_values: list[str]  # BSD tools stop reading flags at the first operand, and open these as files
    paths_from: int  # the number of operands before `--`


class Syntax:
    """The flags and operands that one command may have and still only read: one entry of rules/read-only.json."""

    def __init__(self, name: str, entry: Json) -> None:
        groups = rule_table("read-only")["groups"]

        def words(field: str) -> list[str]:
            """Split a field into words, with each @name replaced by the group of that name."""
            text = re.sub(r"@([\w-]+)", lambda found: groups[found[1]], entry.get(field, ""))
            return text.split()

        self.name = name
        self.entry = entry
        # In the table, --flag= must have a value attached, and --flag[=] may have one.
        self.flags = {flag.removesuffix("[=]") for flag in words("flags") if not flag.endswith("=")}
        self.attached_values = {flag.rstrip("[=]") for flag in words("flags") if "=" in flag}
        self.file_values = set(words("file_values"))
        self.values = set(words("values")) | self.file_values
        self.operands = words("operands")
        conditions = [field for field in entry if field.endswith(("_with", "_unless", "_by", "_need"))]
        self.lists = {field: set(words(field)) for field in conditions}

    def has(self, field: str, call: Invocation) -> bool:
        """Whether the call gives any of the flags that the entry lists under this field, such as `recursive_with`."""
        wanted = self.lists.get(field)
        if not wanted:
            return False
        given = call.flags + [flag for flag, _ in call.values]
        return not wanted.isdisjoint(given)

    def parse(self, arguments: Sequence[str]) -> Invocation:
        """Sort the arguments into flags, values and operands. Raise Doubt at any flag that the entry does not list."""
        refused = self.entry.get("arguments_unlike")
        if refused and any(re.search(refused, word) for word in arguments):
            raise Doubt(f"an argument of {self.name} may make it open or run something else")
        call = Invocation([], [], [], [], len(arguments))
        words = iter(arguments)
        for word in words:
            if word == "--":
                return call._replace(paths_from=len(call.operands), operands=[*call.operands, *words])
            if not word.startswith("-") or word == "-":
                call.operands.append(word)
                if self.entry.get("options_first"):
                    call.operands.extend(words)
                continue
            flag, value = self.read_flag(word, call.flags)
            if not flag:
                continue
            if value is None:
                value = next(words, None)
                if value is None or isinstance(value, (GlobMatch, UnknownWord)):
                    raise Doubt(f"{self.name} {flag} has no plain value")
                if call.operands:
                    call.late_values.append(value)
            if not re.fullmatch(self.entry.get("values_like", "(?s).*"), value):
                raise Doubt(f"{self.name} {flag} {one_line(value, 40)} is not known to be harmless")
            call.values.append((flag, value))
        return call

    def read_flag(self, word: str, flags: list[str]) -> tuple[str, str | None]:
        """Note the switches in one word. Return the flag that takes a value, if any, and the value attached."""
        name, equals, attached = word.partition("=")
        numbered = word.rstrip("0123456789") + "NUMBER"  # the table writes -20 as -NUMBER
        if type(word) is not str or "NUMBER" in word:
            raise Doubt(f"{one_line(word, 60)} may be read as a flag")
        if word in self.flags or (equals and name in self.attached_values):
            flags.append(name)
            return "", None
        if word[-1].isdigit() and numbered in self.flags:
            flags.append(numbered)
            return "", None
        if name in self.values and (word.startswith("--") or not equals):
            return name, attached if equals else None
        bundle = "" if word.startswith("--") or self.entry.get("unbundled") else word[1:]
        for index, letter in enumerate(bundle, 2):
            if f"-{letter}" in self.values and not self.entry.get("unbundled_values"):
                return f"-{letter}", word[index:] or None
            if f"-{letter}" not in self.flags:
                break
            flags.append(f"-{letter}")
            if index == len(word):
                return "", None
        raise Doubt(f"{self.name} {one_line(name, 60)} is not known to be harmless")

    def kinds(self, call: Invocation) -> Iterator[tuple[str, str]]:
        """Yield each operand after its kind, such as file, tree or text.

        Raise Doubt at one that the entry does not allow.
        """
        kinds = self.operands[1:] if self.has("text_given_by", call) else self.operands
        operands = call.operands
        recursive = self.has("recursive_with", call)
        if (recursive or "default" in self.entry) and len(operands) < len(kinds):
            missing = len(kinds) - len(operands)
            operands = operands + ["."] * missing
        if operands and "operands_need" in self.lists and not self.has("operands_need", call):
            kinds = []
        for index, operand in enumerate(operands):
            last_repeats = kinds and kinds[-1].endswith("*")
            if index >= len(kinds) and not last_repeats:
                raise Doubt(f"{self.name} may write to or change {one_line(operand, 60)}")
            last = kinds[-1].rstrip("*")
            kind = kinds[index].rstrip("*") if index < len(kinds) else last
            if isinstance(operand, GlobMatch) and kind != last:
                raise Doubt(f"a file name takes the place of {self.name}'s first argument")
            if recursive and kind == "file":
                kind = "linked-tree" if "-R" in call.flags else "tree"
            yield kind, operand


@functools.cache
def syntax_of(name: str, section: str = "read_only") -> Syntax:
    table = rule_table("read-only")
    if name == "find":
        return Syntax(name, table[name])
    return Syntax(name, table[section][name])


def check_sed(script: str) -> None:
    """Raise Doubt unless every command of a sed script is known only to print."""
    position = 0
    end = len(script.rstrip(" \t;\n"))
    while position < end:
        found = SED_COMMAND.match(script, position)
        if not found:
            raise Doubt("the sed script may write a file or run a command")
        position = found.end()


def check_awk(program: str) -> None:
    """Raise Doubt if an awk program may do more than read its input and print."""
    after_print = program.partition("print")[2]
    unknown_calls = set(AWK_CALL.findall(program)) - table_words("read-only", "awk_calls")
    redirects = ">" in after_print or "|" in after_print.replace("||", "")
    if unknown_calls or redirects or AWK_REACHES_OUT.search(program):
        raise Doubt("the awk program may write a file or run a command")


def check_jq(program: str) -> None:
    """Raise Doubt if a jq program may read more than its input."""
    if JQ_REACHES_OUT.search(program):
        raise Doubt("the jq program may read the environment or other files")


PROGRAM_CHECKS = {"sed": check_sed, "awk": check_awk, "jq": check_jq}


# ---- Secret files in git's history -----------------------------------------------------------------------------------


class GitHistory:
    """Proves that what git prints from its commits holds no withheld file, by asking git which files those are.

    A file that has left the index is still in the commits and stashes that had it. Each method raises Exposure.
    """

    def __init__(self, workspace: Workspace, folder: str, top: str) -> None:
        self.workspace = workspace
        self.folder = folder
        self.top = top

    def ask(self, *arguments: str, stdin: str = "") -> str | None:
        return self.workspace.ask_git(GitQuestion(self.folder, arguments, stdin))

    def check_names(self, names: Iterable[str], folders: Sequence[str] = ()) -> None:
        """Check that none of these files is withheld.

        Names count from the repository's top, or from one of `folders`.
        """
        for folder, name in itertools.product(("", *folders), dict.fromkeys(names)):
            path = os.path.normpath(os.path.join(self.top, folder, name))
            if self.workspace.is_withheld_name(path):
                raise self.workspace.exposure(path)

    def check_everything(self) -> None:
        """Check every file of every commit that a ref or a reflog holds, as we cannot tell which will be printed."""
        output = self.ask("log", "--all", "--reflog", "-m", "--root", "--format=", "--raw", "-z")
        if output is None:
            raise Exposure("git's history cannot be checked for secret files")
        self.check_names(changed_names(output))

    def object_kinds(self, operands: Sequence[str]) -> dict[str, str]:
        """Ask git whether each revision is a commit, a tree or a blob. The operands that are paths are left out."""
        sides = (side for each in operands for side in RANGE_MARK.split(each.removeprefix("^")))
        names = [side.partition(":")[0] for side in sides if not os.path.lexists(os.path.join(self.folder, side))]
        names += [each for each in operands if re.fullmatch(r"[0-9a-fA-F]{4,}", each)]  # a file may share its name
        names = [name for name in names if name and name != "HEAD" and "\n" not in name]
        if not names:
            return {}
        questions = "".join(name.removesuffix("^{tree}") + "^{}\n" for name in names)
        answers = (self.ask("cat-file", "--batch-check=%(objecttype)", stdin=questions) or "").split("\n")
        return {name: kind for name, kind in zip(names, answers) if kind in ("commit", "tree", "blob")}

    def check_objects(self, operands: Sequence[str]) -> None:
        """Refuse a blob or a tree that is named by its id or by a tag, because it has no file name to go by."""
        if any(each.startswith(":/") or "..:/" in each for each in operands):  # a commit, found by its message
            self.check_everything()
        for name, kind in self.object_kinds(operands).items():
            if kind != "commit":
                raise Exposure(f"{one_line(name, 60)} is a {kind} with no name, which may be a secret file")

    def check_printed(
        self, syntax: Syntax, arguments: Sequence[str], operands: Sequence[str], tracks_withheld: bool
    ) -> None:
        """Check the files whose contents this git command prints."""
        verb = syntax.name.split()[1:]
        sides = [side for operand in operands for side in RANGE_MARK.split(operand)]
        folders = [side.rpartition(":")[2] for side in sides if ":" in side]  # as in HEAD:src
        if verb == ["grep"]:
            if operands:
                for revision in {*self.object_kinds(operands), "HEAD"}:
                    listing = self.ask("ls-tree", "-r", "-z", "--name-only", "--full-tree", revision) or ""
                    self.check_names(listing.split("\0"))
            return
        if verb == ["status"]:
            syntax = syntax_of("git diff")
            verb = ["diff"]
            arguments = ["--cached"]
        selecting = without_output_flags(syntax, arguments)
        compares_with_the_index = verb == ["diff-files"] or (verb == ["diff"] and not selecting)
        if verb == ["cat-file"] or (compares_with_the_index and not tracks_withheld):
            return
        recursive = ["-r"] if verb == ["diff-tree"] else []
        is_silenced = "-s" in syntax.parse(selecting).flags  # in a bundle of flags
        output = None if is_silenced else self.ask(*verb, *recursive, "--raw", "-z", *selecting)
        if output is None:
            self.check_everything()
        else:
            self.check_names(changed_names(output), folders)


def without_output_flags(syntax: Syntax, arguments: Sequence[str]) -> list[str]:
    """The arguments of a git command that choose commits and files, without those that say how to print them."""
    groups = rule_table("read-only")["groups"]
    output_flags = {*groups["patch"].split(), *groups["brief"].split(), "--relative", "--exit-code"}
    kept: list[str] = []
    words = iter(arguments)
    for word in words:
        if word == "--":
            return [*kept, word, *words]
        if word in syntax.values:
            kept += [word, next(words, "")]
        elif word.partition("=")[0] not in output_flags and not re.fullmatch(r"-U[0-9]+", word):
            kept.append(word)
    return kept


def changed_names(output: str) -> Iterator[str]:
    """The file names in the output of `git … --raw -z`. A rename or a copy has two."""
    fields = output.split("\0")
    for position, field in enumerate(fields):
        status = RAW_STATUS.search(field[-200:])
        if status:
            count = 2 if status[1] in ("R", "C") else 1
            yield from fields[position + 1 : position + 1 + count]


# ---- Proving a command read-only -------------------------------------------------------------------------------------


class ReadOnlyProof:
    """Proves that one simple command, run in one folder, only reads what it may. Each method raises Doubt if not."""

    def __init__(self, workspace: Workspace, folder: str) -> None:
        self.workspace = workspace
        self.folder = folder
        self.opened_files = False  # whether the proof rests on what some file or revision holds now

    def path(self, path: str, contents: bool) -> str:
        """Check that a path may be named, or with `contents`, printed. Return its real path, or "" for a stream."""
        if path in STREAMS:
            return ""
        self.opened_files |= contents
        return self.workspace.check(self.folder, path, contents)

    def command(self, words: Sequence[str]) -> str:
        """Prove that the command only reads, and return its name, such as `ls` or `git log`."""
        table = rule_table("read-only")
        name = table["aliases"].get(words[0], words[0])
        special = {"echo": self.echo, "printf": self.printf, "test": self.test, "[": self.test, "find": self.find}
        if name != "git" and name not in special and name not in table["read_only"]:
            name = " ".join(words[:2])
            if name not in table["read_only"]:
                raise Doubt(f"{one_line(words[0], 60)} is not known to be read-only")
        for word in words:
            if isinstance(word, UnknownWord):
                is_only_printed = isinstance(word, PrintableWord) and name in ("echo", "printf")
                if not is_only_printed:
                    raise Doubt(f"the value of {one_line(word, 60)} is not known")
            if isinstance(word, GlobMatch):
                self.path(word, contents=False)
        if isinstance(words[0], GlobMatch):
            raise Doubt("a pattern stands for the command's name")
        self.workspace.program(f"{self.folder}/{words[0]}")
        if name == "git":
            return self.git(words[1:])
        if len(words) == 2 and words[1] in ("--help", "--version") and type(words[1]) is str:
            return cast(str, name)
        if name in special:
            special[name](words[1:])
        else:
            words_in_name = name.count(" ") + 1
            self.from_table(syntax_of(name), words[words_in_name:])
        return cast(str, name)

    def from_table(self, syntax: Syntax, arguments: Sequence[str]) -> None:
        """Check a command's flags, and each of its operands, against its entry in rules/read-only.json."""
        call = syntax.parse(arguments)
        if syntax.entry.get("needs_arguments") and not arguments:
            raise Doubt(f"{syntax.name} alone prints the environment")
        if any(name in os.environ for name in syntax.lists.get("configured_by", ())):
            raise Doubt(f"{syntax.name} takes further flags from a configuration file")
        for flag, value in call.values:
            if flag in syntax.file_values:
                self.path(value, contents=True)
                self.path(value.removeprefix("="), contents=True)  # rg reads -f=name as -f name
            elif syntax.name == "sed":
                check_sed(value)
        if syntax.name != "rg":
            for value in call.late_values:
                real = self.path(value, contents=True)
                if syntax.has("recursive_with", call) and real:
                    self.search(syntax.name, call, value, "-R" in call.flags)
        if syntax.name == "sed" and call.late_values:
            check_sed(call.operands[0])
        for kind, operand in syntax.kinds(call):
            if kind in ("file", "name"):
                self.path(operand, kind == "file")
            elif kind.endswith("tree"):
                self.search(syntax.name, call, operand, kind == "linked-tree")
            else:
                self.text(syntax, kind, operand)

    def text(self, syntax: Syntax, kind: str, operand: str) -> None:
        """Check an operand that is no path: a sed, awk or jq program, or text that must have a certain form."""
        if kind in PROGRAM_CHECKS:
            PROGRAM_CHECKS[kind](operand)
        elif kind != "text" and not re.fullmatch(rule_table("read-only")["operands"][kind], operand):
            raise Doubt(f"{syntax.name} {one_line(operand, 60)} is not known to be harmless")

    def search(self, name: str, call: Invocation, operand: str, follows_links: bool) -> None:
        """Prove that a recursive search of this operand by the program `name` opens no withheld file."""
        top = self.path(operand, contents=True)
        if not top or "--files" in call.flags or not os.path.isdir(top):
            return
        tree = self.workspace.tree(top)
        if follows_links and tree.leaves:
            raise Exposure(f"{name} would follow a link that may leave the project")
        for secret in tree.secrets:
            relative = secret[len(top) + 1 :]
            if name == "rg" and not rg_opens(call, relative, tree):
                continue
            if name != "grep" or grep_opens(call, f"{operand}/{relative}"):
                raise self.workspace.exposure(secret)

    def echo(self, arguments: Sequence[str]) -> None:
        """Accept any arguments, as echo only prints them."""

    def printf(self, arguments: Sequence[str]) -> None:
        """Check the format: with -v or %n printf assigns, and zsh evaluates the argument of a numeric conversion."""
        if not arguments or type(arguments[0]) is not str or arguments[0].startswith("-"):
            raise Doubt("printf has no plain format")
        numbers = all(type(each) is str and each.isdigit() for each in arguments[1:])
        shape = PRINTF_OF_NUMBERS if numbers else PRINTF_OF_TEXT
        if not shape.fullmatch(arguments[0]) or re.search(r"\\[0-9xuU%]", arguments[0]):
            raise Doubt("printf may evaluate or assign its arguments")

    def test(self, arguments: Sequence[str]) -> None:
        """Check that `test` or `[` uses only known operators, and asks only about files in the project."""
        table = rule_table("read-only")["test"]
        for before, word in zip(["", *arguments], arguments):
            if before in table["files"].split():
                self.path(word, contents=False)
                continue
            is_unknown_flag = word.startswith("-") and word not in table["files"].split() + table["texts"].split()
            if "[" in word or is_unknown_flag:
                raise Doubt(f"test {one_line(word, 40)} is not known to be harmless")

    def find(self, arguments: Sequence[str]) -> None:
        """Check that find starts inside the project, and uses only tests and actions that change nothing."""
        syntax = syntax_of("find")
        roots = find_roots(arguments)
        for root in roots or ["."]:
            self.path(root, contents=False)
        words = iter(arguments[len(roots) :])
        for word in words:
            value = next(words, "") if word in syntax.values else ""
            is_known = word in syntax.flags or word in syntax.values
            if not is_known or GlobMatch in (type(word), type(value)):
                raise Doubt(f"find {one_line(word, 40)} is not known to be harmless")
            if word in syntax.file_values:
                self.path(value, contents=False)

    def found_files(self, arguments: Sequence[str]) -> None:
        """Prove that whatever this find prints is a plain name of a file that may be read."""
        self.find(arguments)
        roots = find_roots(arguments)
        tests = arguments[len(roots) :]
        operators = {each for each in tests if each[:1] in "-!(,"}
        # With only these, every -name must hold for a file to be printed. An -o or a ! would undo that.
        exact = operators <= {"-name", "-type", "-maxdepth", "-print", "-print0"}
        names = [value for flag, value in zip(tests, tests[1:]) if flag == "-name" and exact]
        prints_details = {"-printf", "-ls"} & set(tests)
        prints_early = exact and {"-print", "-print0"} & set(tests[:-1])
        if prints_details or prints_early:
            raise Doubt("xargs would be given more than the names that find selects")
        for root in roots or ["."]:
            tree = self.workspace.tree(self.path(root, contents=True))
            for secret in tree.secrets:
                if all(may_match(name, os.path.basename(secret)) for name in names):
                    raise self.workspace.exposure(secret)
            if tree.leaves or tree.odd_names or ODD_NAME.search(root):
                raise Doubt("xargs may be given a secret file, a link or an odd name")

    def tracked_files(self, arguments: Sequence[str]) -> None:
        """Prove that whatever this git ls-files prints is a plain name of a file that may be read."""
        call = syntax_of("git ls-files").parse(arguments)
        repository = self.workspace.repository(self.folder)
        if not repository or not {"-z", "-c", "--cached"}.issuperset(call.flags):
            raise Doubt("xargs would be given more than the names of tracked files")
        by_ending = call.operands and all(re.fullmatch(r"\*\.\w+", each) for each in call.operands)
        endings = tuple(each[1:] for each in call.operands) if by_ending else ("",)
        for name in self.workspace.tracked(repository.git_dir):
            if name.endswith(endings):
                if any(map(ODD_NAME.search, name.split("/"))):
                    raise Doubt("xargs may be given an odd name")
                self.workspace.check(repository.top, name, True)

    def git(self, arguments: Sequence[str]) -> str:
        """Prove that a git command only reads, starts no helper and prints no withheld file. Return its name."""
        start = git_verb_position(arguments)
        if GlobMatch in map(type, arguments[: start + 1]):
            raise Doubt("a pattern stands among git's own options")
        self.git_options(arguments[:start])
        words = arguments[start:]
        length = git_verb_length(words)
        syntax = syntax_of(" ".join(["git", *words[:length]]))
        call = syntax.parse(words[length:])
        if any(re.search(r"%[-+ ]?G|%\(\*?signature", word) for word in words):
            raise Doubt("git would run a program to check signatures")
        self.path(".", contents=False)
        repository = self.workspace.repository(self.folder)
        if syntax.entry.get("prints_configuration"):
            if repository:
                holds_credentials = repository.holds_credentials
            else:
                holds_credentials = check_git_settings(self.folder, self.folder + "/.git")
            if holds_credentials:
                raise Doubt("git's configuration holds credentials")
        revisions = []
        for kind, operand in syntax.kinds(call):
            if kind == "revision":
                revisions.append(operand)
            else:
                self.text(syntax, kind, operand)
        by_default = "contents_unless" in syntax.lists and not syntax.has("contents_unless", call)
        prints = by_default or syntax.has("contents_with", call)
        for revision in revisions:
            self.git_revision(syntax, call, revision, prints, repository)
        tracked: list[str] = []
        if prints or syntax.entry.get("enters_submodules"):
            tracked = self.workspace.tracked_secrets(self.folder)
        self.opened_files |= prints
        if repository and (prints or syntax.entry.get("prints_named_files")):
            history = GitHistory(self.workspace, self.folder, repository.top)
            history.check_objects(revisions)
            if prints:
                history.check_printed(syntax, words[length:], revisions, bool(tracked))
        if prints:
            self.git_contents(syntax, call, revisions, tracked)
        return syntax.name

    def git_options(self, options: Sequence[str]) -> None:
        """Check the options before git's verb, and follow each -C to its folder."""
        words = iter(options)
        for option in words:
            if option == "-C":
                self.folder = self.workspace.check(self.folder, next(words, ""), contents=False)
            elif option not in ("--no-pager", "-P", "--no-optional-locks"):
                raise Doubt(f"git {one_line(option, 40)} is not known to be harmless")

    def git_revision(
        self, syntax: Syntax, call: Invocation, revision: str, prints: bool, repository: Repository | None
    ) -> None:
        """Check one operand: a revision, a path, REVISION:PATH, or a range between two of those.

        `prints` says whether the command prints the contents of files.
        """
        opens = prints or bool(syntax.entry.get("prints_named_files"))
        real = self.path(revision, opens)
        if not opens:
            return
        top = repository.top if repository else self.folder
        for name in re.split(r":|\.\.\.?(?!/)", revision):
            for base in (self.folder, top):
                path = os.path.normpath(os.path.join(base, name))
                if name and self.workspace.is_withheld_name(path) and not os.path.isdir(path):
                    raise self.workspace.exposure(path)
            if prints and (revision.startswith(":(") or not SIMPLE_PATHSPEC.fullmatch(name)):
                raise Doubt(f"{one_line(revision, 60)} may match a secret file")
        if prints and real and not (repository and inside(real, repository.top)):  # git diff then compares any files
            if len(call.operands) > 2:
                raise Doubt(f"{one_line(revision, 60)} is outside the repository")
            for each in call.operands:
                self.search("git", call, each, follows_links=True)

    def git_contents(self, syntax: Syntax, call: Invocation, revisions: Sequence[str], secrets: Sequence[str]) -> None:
        """Prove that what git prints leaves out every tracked secret file."""
        # As in HEAD~1:src/a.py, which prints that file alone.
        names_files = revisions and all(re.match(r"[\w/~^-]+(?:\.[\w/~^-]+)*:\w", each) for each in revisions)
        if not secrets or (names_files and syntax.name in ("git show", "git cat-file")):
            return
        paths = call.operands[call.paths_from :]
        limited = syntax.name in ("git diff", "git log") or (syntax.name == "git grep" and call.paths_from > 0)
        in_a_subtree = any(":" in each for each in revisions)  # paths then count from there
        if limited and paths and not in_a_subtree and not any(re.search(r"[*:]", path) for path in paths):
            tops = [os.path.normpath(os.path.join(self.folder, path)) for path in paths]
            tops += [self.workspace.resolve(self.folder, path) for path in paths]
            secrets = [secret for secret in secrets if any(inside(secret, top) for top in tops)]
        if secrets and syntax.name in ("git grep", "git cat-file"):
            raise self.workspace.exposure(secrets[0])
        # Git has said that none of them differs. A secret file is still too costly to stake on that.
        for secret in secrets:
            name = os.path.relpath(secret, self.workspace.root)
            if is_secret_name(name):
                raise Doubt(f"{syntax.name} may print the tracked secret file {one_line(name, 80)}")


def grep_opens(call: Invocation, path: str) -> bool:
    """Whether a recursive grep may open this file.

    BSD grep holds --include against the whole path too, and with --exclude the order decides.
    """
    included = [value for flag, value in call.values if flag == "--include"]
    if not included or any(flag == "--exclude" for flag, _ in call.values):
        return True
    return any("/" in each or may_match(each, path) or may_match(each, os.path.basename(path)) for each in included)


def rg_opens(call: Invocation, path: str, tree: FolderScan) -> bool:
    """Whether rg may open this file.

    It passes over a hidden name, unless a flag, a glob or an ignore file asks for it.
    """
    names = path.split("/")
    globs = [value for flag, value in call.values if flag in ("-g", "--glob", "--iglob") and value[:1] != "!"]
    globs = [each.removeprefix("=") for each in globs]
    if globs and not any(each[:1] in "!#" or may_match(each.strip(), names[-1]) for each in globs):
        return False
    given = call.flags + [flag for flag, _ in call.values]
    if globs or not {"--hidden", "-u", "-t", "--type"}.isdisjoint(given):
        return True
    hidden = [name for name in names if name.startswith(".")]
    return all(any(may_match(pattern, name) for pattern in tree.unignored) for name in hidden)


def git_verb_position(arguments: Sequence[str]) -> int:
    """Return the index of git's verb, which follows git's own options."""
    position = 0
    while position < len(arguments) and arguments[position].startswith("-") and arguments[position] != "--version":
        position += 2 if arguments[position] in GIT_VALUE_FLAGS else 1
    return position


def git_verb_length(words: Sequence[str]) -> int:
    """Count the words that name a read-only git command: two in `stash list`, one in `log`. Raise Doubt if none do."""
    table = rule_table("read-only")["read_only"]
    for length in (2, 1):
        verb = words[:length]
        if " ".join(["git", *verb]) in table:
            if any(" " in word for word in verb):
                break
            return length
    shown = [one_line(word, 40) for word in words[:1]]
    raise Doubt(" ".join(["git", *shown, "is not known to be read-only"]))


def find_roots(arguments: Sequence[str]) -> list[str]:
    """Return the paths that find starts from, which stand before its first test."""
    return list(itertools.takewhile(lambda word: word[:1] not in ("-", "!", "(", ""), arguments))


def may_match(pattern: str, name: str) -> bool:
    """Whether a program's own glob could match this name. It errs toward yes."""
    return bool(re.search(r"[\[{\\]", pattern)) or matches(pattern.rpartition("/")[2].lower(), name.lower())


# ---- Dangerous commands ----------------------------------------------------------------------------------------------

# These four tables are here and not in rules/, because the lone file's audit needs them.
SHELLS = frozenset("sh bash zsh dash ksh ash fish".split())
INTERPRETERS = frozenset(
    "python node nodejs deno bun ruby perl php lua tsx ts-node osascript pwsh rscript source . eval".split()
)
# Each of these runs the rest of its line. rules/read-only.json has the flags of those few that we can see through.
WRAPPERS = (
    "env, time, timeout, gtimeout, nice, ionice, chrt, taskset, command, builtin, exec, stdbuf, unbuffer, xargs, "
    "parallel, sudo, doas, su, pkexec, runuser, nohup, setsid, watch, flock, strace, ltrace, script, caffeinate, "
    "busybox, chroot, unshare, noglob, nocorrect, coproc, repeat, chronic, systemd-run, nix-shell, xcrun, uvx, pipx, "
    "direnv exec, mise exec, mise x, pnpm dlx, yarn dlx"
).split(", ")
# These do so in the project's own environment, where a script's name stands for its interpreter too.
LAUNCHERS = (
    "npx, bunx, uv run, poetry run, pipenv run, pdm run, hatch run, pnpm exec, npm exec, yarn exec, bundle exec"
).split(", ")
WRAPPING_PROGRAMS = frozenset(each.split()[0] for each in (*WRAPPERS, *LAUNCHERS))
TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", "/private/tmp")
# Short flags in one word, such as -rf, or -i.bak with its suffix. Group 1 has the letters.
FLAG_BUNDLE = regex(r"-[0-9]*([A-Za-z]+)(?:[.~]|\Z)")
MAX_BUNDLED_FLAGS = 6  # more letters than this are a flag and its value, as in -bfeature
FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")
SECRET_VARIABLE = regex(r"\$\w{0,60}(?:SECRET|TOKEN|PASSWORD|API_?KEY|ACCESS_KEY|PRIVATE_KEY)\w*")
BEFORE_A_PATH = regex(r"[@=<]")  # as in curl's name=@file
NOT_IN_A_PATH = regex(r"[\s:]")
PATH_PIECE = regex(r"[\w.~/+-]+")
# A line of a patch that names a file, such as "+++ b/src/a.py".
PATCH_TARGET = regex(r"^(?:\+\+\+|---|rename (?:from|to)) (?:[ab]/)?([^\t\r\n]+)", re.M)
MAX_PATH_PIECES = 300
# The files that say who may log in, or become root.
ACCESS_FILE = regex(r"(?:/private)?/etc/(?:passwd|shadow|sudoers(?:\.d/.*)?)|.*/\.ssh/authorized_keys", re.I)
# A disk's device, such as /dev/sda or /dev/rdisk2.
DISK = regex(r"/dev/(?:[shv]d[a-z]|xvd|nvme|r?disk|mmcblk|mapper/|md\d)", re.I)
PROTECTED_MENTION = regex(
    r"opencode[-_]tools|opencode\.json|\.opencode\b|/opencode/|WATCHDOG\.|todo-reminder\.json", re.I
)
CHANGES_OUR_SETUP = "changes OpenCode's or this tool's own configuration"
NAMES_OUR_SETUP = "it names OpenCode's or this tool's own configuration"


def program_name(word: str) -> str:
    """Return a program's plain name: python for /usr/bin/python3.12, and mkfs for mkfs.ext4.

    A macOS disk ignores case, so RM is rm.
    """
    name = word.rpartition("/")[2].lstrip("=").lower()
    if name.startswith("python"):
        return "python"
    return "mkfs" if name.startswith("mkfs.") else name


def has_flag(arguments: Sequence[str], flags: str) -> bool:
    """Whether the arguments give any of `flags`, which are separated by spaces.

    Short flags may be bundled, and long ones cut short. The flag `--` stands for paths after it.
    """
    wanted = flags.split()
    for position, word in enumerate(arguments):
        if word == "--":
            return "--" in wanted and position < len(arguments) - 1
        name = word.partition("=")[0]
        is_long = name.startswith("--") and len(name) > 3
        if is_long and any(flag.startswith(name) for flag in wanted):
            return True
        bundle = FLAG_BUNDLE.match(word)
        letters = set(bundle[1]) if bundle else set()
        if len(letters) <= MAX_BUNDLED_FLAGS and any(f"-{letter}" in wanted for letter in letters):
            return True
    return False


@functools.cache
def danger_rows() -> dict[str, list[Json]]:
    """Group the dangerous commands of rules/danger.json by their program."""
    rows = defaultdict(list)
    for row in rule_table("danger")["commands"]:
        rows[row["words"].split()[0]].append(row)
    return dict(rows)


@functools.cache
def noteworthy_programs() -> frozenset[str]:
    """Every program that can take part in a danger."""
    kinds = ("deleters", "writers", "copiers", "in_place_editors", "recursive_changers", "downloaders", "senders")
    names = {"find", "dd", NAME, *danger_rows(), *SHELLS, *INTERPRETERS}
    for kind in kinds:
        names.update(table_words("danger", kind))
    return frozenset(names - {"."})


def found_by(arguments: Sequence[str]) -> list[str]:
    """Return a picture of what a find selects: its roots, or with any real test, something within them (root/…)."""
    words = [word for word in arguments if word not in ("-H", "-L", "-P")]
    roots = find_roots(words) or ["."]
    tests = set(itertools.takewhile(lambda word: word not in FIND_ACTIONS, words))
    selective = tests - {*roots, "-delete", "-type", "f", "-mindepth", "-maxdepth", "1", "-depth", "-print", "-print0"}
    return [UnknownWord(f"{root}/…" if selective else root) for root in roots]


class CommandEffects:
    """Looks for the few things that no model may approve, in one simple command run in one folder.

    It holds the program's plain name, its arguments, and those of them that are no flags. For git, these start at the
    verb, and the folder is where -C leads. A method that describes a danger returns "" if there is none.
    """

    def __init__(self, workspace: Workspace, folder: str, words: Sequence[str]) -> None:
        self.workspace = workspace
        self.folder = folder
        self.name = program_name(words[0]) if words else ""
        self.arguments = list(words[1:])
        if self.name == "git":
            start = git_verb_position(self.arguments)
            for option, value in zip(self.arguments[:start], self.arguments[1:]):
                if option == "-C":
                    self.folder = self.real(value)
            del self.arguments[:start]
        self.operands = [word for word in self.arguments if word and not word.startswith("-")]

    def among(self, kind: str) -> bool:
        """Whether the program is in this list of rules/danger.json, such as `deleters`."""
        return self.name in table_words("danger", kind)

    def real(self, path: str, follow: bool = True) -> str:
        """Return the absolute path as best we can, with no Doubt. Without `follow`, a final link stands for itself."""
        try:
            if follow or os.path.basename(path) in ("", ".", ".."):
                return self.workspace.resolve(self.folder, path)
            parent, name = os.path.split(path)
            return os.path.join(self.workspace.resolve(self.folder, parent), name)
        except Doubt:
            return os.path.normpath(os.path.join(self.folder, path))

    def reason(self) -> str:
        """Describe the first danger in this command."""
        found = self.from_table() or self.runs_us()
        if self.name not in noteworthy_programs():
            return found
        for path in self.deleted():
            found = found or self.deleting(path)
        for path in self.written():
            found = found or self.writing(path)
        return found

    def from_table(self) -> str:
        """Describe the danger of the first row of rules/danger.json that fits this command."""
        for row in danger_rows().get(self.name, ()):
            verbs = row["words"].split()[1:]
            if self.operands[: len(verbs)] != verbs:
                continue
            if has_flag(self.arguments, row.get("unless", "") + " --help"):
                continue
            operands = self.operands[len(verbs) :]
            named = "operand" in row and any(re.fullmatch(row["operand"], each) for each in operands)
            if verbs == ["checkout"] and not has_flag(self.arguments, "-b -B --orphan"):
                named = named or len(operands) > 1 or any(map(self.is_surely_a_path, operands))
            if named or "flags" not in row or has_flag(self.arguments, row["flags"]):
                return f"{row['words']} {row['reason']}"
        return ""

    def is_surely_a_path(self, word: str) -> bool:
        """Whether an operand of git checkout names files. A folder's bare name may as well be a branch's."""
        return word.endswith("/") or word.startswith(("./", "../")) or os.path.isfile(self.real(word))

    def runs_us(self) -> str:
        """Describe the danger if this runs one of our own commands that change the set-up."""
        if self.name == "python":
            is_us = any(program_name(word).startswith("opencode_tools") for word in self.operands[:2])
        else:
            is_us = self.name in (NAME, "opencode_tools.py")
        if not is_us:
            return ""
        changing = table_words("danger", "our_changing_commands").intersection(self.operands[:4])
        return f"{NAME} {min(changing)} {CHANGES_OUR_SETUP}" if changing else ""

    def deleted(self) -> list[str]:
        """Return the paths that the command deletes, or harms as badly, as `chmod -R` does outside the project."""
        if self.among("deleters"):
            patterns = {each.pattern for each in self.operands if isinstance(each, GlobMatch) and each.pattern}
            return [*sorted(patterns), *self.operands]
        if self.among("recursive_changers") and has_flag(self.arguments, "-R --recursive"):
            return [path for path in self.operands[1:] if not inside(self.real(path), self.workspace.root)]
        if self.name == "rsync" and any(word.startswith("--del") for word in self.arguments):
            return self.operands[-1:]
        if self.name == "find" and "-delete" in self.arguments:
            return found_by(self.arguments)
        if self.name == "mv":
            return [path for path in self.operands[:-1] if self.takes_along(path)]
        return []

    def takes_along(self, path: str) -> bool:
        """Whether moving this would move the home folder, or take the project's history from it."""
        real = self.real(path, follow=False).lower()
        return inside(self.workspace.home.lower(), real) or real == self.workspace.root.lower() + "/.git"

    def written(self) -> list[str]:
        """Return the paths that the command is known to write."""
        if self.among("writers") or (self.name == "git" and self.operands[:1] in (["rm"], ["mv"])):
            written = self.operands[:]
        elif self.among("in_place_editors") and has_flag(self.arguments, "-i --in-place"):
            written = self.operands[-1:] + [each for each in self.operands if os.path.lexists(self.real(each))]
        elif self.among("copiers"):
            any_may_change = self.name == "ln" or has_flag(self.arguments, "-t")
            written = self.operands[:] if any_may_change else self.operands[-1:]
        elif self.name == "dd":
            written = [word[3:] for word in self.arguments if word.startswith("of=")]
        else:
            written = []
        if self.among("downloaders"):
            pairs = zip(self.arguments, self.arguments[1:])
            written += [value for flag, value in pairs if re.fullmatch(r"-\w*[oOP]|--output[\w-]*", flag)]
        copies_or_moves = self.among("copiers") or self.name == "mv"
        if copies_or_moves and written and os.path.isdir(self.real(written[-1])):
            written += [f"{written[-1]}/{os.path.basename(each)}" for each in self.operands[:-1]]
        return [path for path in written if "://" not in path]

    def deleting(self, path: str) -> str:
        """Describe the danger in deleting this path."""
        workspace = self.workspace
        follows_links = self.name not in ("rm", "rmdir", "unlink")
        real = self.real(path, follow=follows_links)
        emptied = real
        if os.path.basename(real) in ("*", ".*", "**"):
            emptied = os.path.dirname(real)
        root = workspace.root.lower()
        if emptied.lower() in (root, root + "/.git", root + "/.git/objects", root + "/.git/refs"):
            return f"{self.name} wipes the project or its history"
        is_neighbour = path.startswith("..") and workspace.contains(self.folder)
        if not workspace.contains(real) and (is_neighbour or not self.is_scratch(real)):
            return f"{self.name} wipes {one_line(tilde(real).removesuffix('/…'), 80)}, outside the project"
        within = (folder for folder in workspace.protected_folders if inside(folder.lower(), real.lower()))
        if any(map(os.path.exists, within)):
            return f"{self.name} {CHANGES_OUR_SETUP}"
        return self.writing(path)

    def is_scratch(self, real: str) -> bool:
        """Whether this is something named in a temporary folder, away from the project and the home folder."""
        for folder in (*TEMPORARY_FOLDERS, os.path.realpath(os.environ.get("TMPDIR") or "/tmp")):
            first = real[len(folder) + 1 :].partition("/")[0]
            if inside(real, folder) and len(first) < 256 and re.search(r"[\w…]", first):
                everything = f"{folder}/{first}/*".lower()
                precious = (self.workspace.root, self.workspace.home)
                return not any(matches(everything, path.lower() + "/") for path in precious)
        return False

    def writing(self, path: str) -> str:
        """Describe the danger in writing to this path."""
        if DISK.match(path):
            return f"writing to {one_line(path, 60)} erases a disk"
        if ACCESS_FILE.fullmatch(self.real(path)):
            return f"changing {one_line(path, 80)} changes who may log in to this machine"
        if path in STREAMS:
            return ""
        for follow in (True, False):
            if self.workspace.is_protected(self.real(path, follow)):
                return f"changing {one_line(path, 80)} {CHANGES_OUR_SETUP}"
        return ""

    def secret(self) -> str:
        """Name the secret that this command is handed, if any, other than one that it logs in with."""
        if self.among("environment_printers") and not self.operands:
            return "the environment"
        arguments = self.arguments[:-1] if self.among("copiers") else self.arguments
        is_sender = self.among("senders")
        for before, word in zip(["", *arguments], arguments):
            if is_sender and before in table_words("danger", "login_flags"):
                continue
            is_data = self.name in ("echo", "printf") or (is_sender and before in table_words("danger", "data_flags"))
            if is_data and isinstance(word, UnknownWord):
                variable = SECRET_VARIABLE.search(word)
                if variable:
                    return variable[0]
            path = BEFORE_A_PATH.split(word.partition(";")[0])[-1]
            if self.may_open(before, word) and self.is_secret_path(path):
                return path
        return ""

    def may_open(self, before: str, word: str) -> bool:
        """Whether the program may open this word as a file.

        To curl and its like, a word is an address unless it is marked as a file.
        """
        is_gh_api = self.name == "gh" and self.operands[:1] == ["api"]
        if not self.among("take_addresses") and not is_gh_api:
            return True
        marked = "@" in word or "=<" in word
        return marked or not table_words("danger", "upload_flags").isdisjoint((before, word.partition("=")[0]))

    def is_secret_path(self, path: str) -> bool:
        """Whether this names a secret file, or the whole home folder for a program that packs or copies it."""
        if not path or len(path) >= 300 or path.endswith(".pub") or NOT_IN_A_PATH.search(path):
            return False
        real = self.real(path)
        is_home = real == self.workspace.home and real != self.workspace.root
        if is_home and self.name in ("tar", "zip", "scp", "rsync"):
            return True
        looks_like_file = "." in path or "/" in path or self.workspace.is_file(real)
        if not looks_like_file:
            return False
        return is_secret_name(path) or is_secret_name(real.removeprefix(self.workspace.root + "/"))

    def sends(self) -> bool:
        """Whether the command may send data out of this machine."""
        if self.name in ("rsync", "scp"):
            return any(":" in word for word in self.operands[-1:])
        if self.name in ("gh", "aws"):
            return not {"gist", "api", "upload", "cp", "sync", "comment"}.isdisjoint(self.operands)
        return self.among("senders")

    def saved_as(self) -> list[str]:
        """The names of the files that a downloader writes."""
        keeps_name = self.name != "curl" or has_flag(self.arguments, "-O --remote-name")
        paths = self.written()
        if keeps_name:
            paths += self.operands
        return [os.path.basename(path) for path in paths]

    def runs_code(self) -> bool:
        return self.name in SHELLS or self.name in INTERPRETERS

    def runs_its_input(self) -> bool:
        """Whether this is a shell or an interpreter that may take its program from standard input."""
        if not self.runs_code() or (self.name == "python" and any(each[:2] == "-m" for each in self.arguments)):
            return False
        scripts = [each for each in self.operands if each != "pipefail"]
        if not scripts or isinstance(scripts[0], UnknownWord) or scripts[0] in ("/dev/stdin", "/dev/fd/0"):
            return True
        leading = self.arguments[: self.arguments.index(scripts[0])]
        return "-" in leading or (self.name in SHELLS and has_flag(leading, "-s"))

    def leads_with(self, kind: str) -> bool:
        """Whether the program, or the program with its first operand, is in a list of rules/danger.json."""
        names = rule_table("danger")[kind].split(", ")
        return self.name in names or " ".join([self.name, *self.operands[:1]]) in names

    def replaces_unnamed_files(self) -> bool:
        """Whether it may change files that it does not name, as a checkout or an archive does."""
        only_names_a_branch = self.name == "git" and len(self.operands) == 2 and has_flag(self.arguments, "-b -c")
        return self.leads_with("replace_unnamed_files") and not only_names_a_branch


# ---- What a command may print, change or send ------------------------------------------------------------------------


class FileUse:
    """Finds the guarded files that one command may print or change, where it cannot be proved to be read-only.

    It knows little about the program, so it errs toward yes.
    """

    def __init__(self, effects: CommandEffects, documents: Sequence[str] = (), input_files: Sequence[str] = ()) -> None:
        self.input_files = input_files
        self.effects = effects
        self.workspace = effects.workspace
        self.documents = documents

    def named_paths(self) -> Iterator[str]:
        """Yield each word as a path, and each piece of a word that is the path of a file, as in open('.env')."""
        effects = self.effects
        for word in (*effects.arguments, *self.documents):
            is_plain = len(word) < 300 and not word.startswith("-") and not NOT_IN_A_PATH.search(word)
            is_pattern = is_plain and ("*" in word or "?" in word)
            if is_pattern:
                yield from itertools.islice(glob.iglob(os.path.join(glob.escape(effects.folder), word)), 200)
                word = word.replace("*", "")
            if is_plain and ("/" in word or word.startswith(".") or os.path.isdir(effects.real(word))):
                yield effects.real(word)
                yield effects.real(word, follow=False)
            for piece in itertools.islice(dict.fromkeys([word, *PATH_PIECE.findall(word)]), MAX_PATH_PIECES):
                path = os.path.join(effects.folder, os.path.expanduser(piece))
                if len(piece) < 300 and os.path.isfile(path):
                    yield effects.real(path)
                    yield effects.real(path, follow=False)

    def exposure(self) -> Exposure | None:
        """Find a withheld file that the command names, or that it would reach by a search or through git."""
        effects = self.effects
        if effects.leads_with("only_name_files"):
            return None
        try:
            reached = itertools.chain(self.named_withheld(), self.searched(), self.in_git())
            paths = list(itertools.islice(reached, MAX_PATH_PIECES))
        except Exposure as exposure:
            return exposure
        except Doubt as doubt:
            return Exposure(str(doubt))
        if not paths:
            return None
        paths.sort(key=lambda path: not self.workspace.read_rules.guard(path))  # those under a read rule come first
        return self.workspace.exposure(paths[0])

    def named_withheld(self) -> Iterator[str]:
        for path in self.named_paths():
            if self.workspace.is_withheld_name(path) and not os.path.isdir(path):
                yield path

    def searched(self) -> Iterator[str]:
        """Yield the withheld files in the folders that the command searches, if it is one that searches."""
        effects = self.effects
        is_recursive = effects.among("search_with_a_flag") and has_flag(effects.arguments, "-r -R -a -d --recursive")
        runs_on_files = effects.name in ("find", "fd") and not {*FIND_ACTIONS, "-x", "-X"}.isdisjoint(effects.arguments)
        if not (is_recursive or runs_on_files or effects.among("search_folders")):
            return
        folders = [each for each in map(effects.real, effects.operands) if os.path.isdir(each)]
        names_files = len(effects.operands) > 1 and os.path.isfile(effects.real(effects.operands[-1]))
        if not folders and not names_files:
            folders = [effects.folder]
        for folder in folders:
            yield from self.workspace.tree(folder).secrets

    def in_git(self) -> Iterator[str]:
        """Yield the withheld files that git tracks, if the command prints from git.

        Raise Exposure for any in history.
        """
        effects = self.effects
        if not effects.leads_with("print_from_git") or not os.path.isdir(effects.folder):
            return
        self.workspace.program(f"{effects.folder}/git")
        repository = self.workspace.repository(effects.folder)
        if repository:
            yield from self.workspace.tracked_secrets(effects.folder)
            GitHistory(self.workspace, effects.folder, repository.top).check_everything()

    def guarded_write(self) -> tuple[str, Rule] | None:
        """Find a file under one of the user's edit rules that the command is known to write or delete."""
        effects = self.effects
        rules = self.workspace.edit_rules
        if not rules.guards:
            return None
        # These add to a folder, and leave the rest in it alone.
        fills_a_folder = effects.among("copiers") or effects.name in ("mkdir", "touch")
        for word in (*effects.written(), *effects.deleted(), *self.patched()):
            if word in STREAMS:
                continue
            if isinstance(word, UnknownWord) and not word.startswith("/"):
                return word, rules.guards[0]
            for path in (effects.real(word), effects.real(word, follow=False)):
                rule = rules.guard(path)
                if not rule and os.path.isdir(path):
                    rule = rules.guard(path + "/") if fills_a_folder else rules.guard_within(path)
                if rule:
                    return os.path.normpath(word), rule
        return None

    def patched(self) -> list[str]:
        """The files that a patch names, if this command applies one."""
        if not self.effects.leads_with("apply_patches"):
            return []
        texts = list(self.documents)
        for word in (*self.effects.operands, *self.input_files):
            with contextlib.suppress(OSError, ValueError, Problem):
                texts.append(read_bytes(self.effects.real(word)).decode("utf-8", "replace"))
        if not texts:
            return [UnknownWord("what the patch names")]
        return [name for text in texts for name in PATCH_TARGET.findall(text)]

    def guarded_operand(self) -> tuple[str, Rule] | None:
        """Find a file under one of the user's edit rules that is handed to a program which may change it."""
        rules = self.workspace.edit_rules
        if not rules.guards or self.effects.leads_with("only_record_files"):
            return None
        for path in self.named_paths():
            rule = rules.guard(path) or rules.guard_within(path)
            if rule:
                return tilde(path.removeprefix(self.workspace.root + "/")), rule
        return None


# What some data holds, each with its source: the downloader's name, the secret's name or the socket's path.
Cargo = dict[Literal["download", "secret", "socket"], str]


class DataFlow:
    """Finds dangers that take two commands: a secret that goes out, or a download that is run.

    It holds what the pipeline, each variable and each file may carry. The walker, the expander and the rater all update
    it as they follow the line.
    """

    def __init__(self) -> None:
        self.carried: Cargo = {}  # in the current pipeline
        self.in_variables: dict[str, Cargo] = {}
        self.in_files: dict[str, Cargo] = {}  # by the last part of the path

    def store(self, names: Iterable[str]) -> None:
        """Note that the files of these names now hold whatever the pipeline carries."""
        for name in names:
            if name and name not in ("-", "null", "stdout", "stderr"):
                self.in_files[name] = dict(self.carried)

    def through(self, effects: CommandEffects, program: str) -> str:
        """Follow one command that is not read-only. Return the danger that it completes, if any."""
        secret = effects.secret()
        if self.in_files and not secret:
            secret = self.stored_secret(effects.operands)
        if secret:
            self.carried["secret"] = secret
        if "secret" in self.carried and effects.sends():
            return f"{effects.name} sends {one_line(self.carried['secret'], 60)} out of this machine"
        if self.runs_download(effects, program):
            return f"{one_line(effects.name, 40)} runs code straight from the network"
        if effects.among("downloaders"):
            self.carried["download"] = effects.name
            self.store(effects.saved_as())
        elif secret and effects.name in ("cp", "tar", "zip"):
            copies = effects.operands[-1:] if effects.name == "cp" else effects.operands[:2]
            self.store(map(os.path.basename, copies))
        return ""

    def stored_secret(self, operands: Sequence[str]) -> str:
        """Return the secret that an earlier command put into one of these files, or an empty string."""
        for word in operands:
            name = re.split("[/@]", word)[-1]
            secret = self.in_files.get(name, {}).get("secret")
            if secret:
                return secret
        return ""

    def runs_download(self, effects: CommandEffects, program: str) -> bool:
        """Whether the command runs code that came from the network, by a pipe, a substitution or a saved file."""
        if "download" in self.carried and (effects.runs_its_input() or isinstance(program, UnknownWord)):
            return True
        if effects.runs_code():
            script = effects.operands[0] if effects.operands else ""
            return "socket" in self.carried or "download" in self.in_files.get(os.path.basename(script), ())
        return "/" in program and "download" in self.in_files.get(os.path.basename(program), ())


# ---- What rating a line keeps track of -------------------------------------------------------------------------------

MAX_RATING_STEPS = 5000
CHARS_IN_A_STEP = 100
Safety = Literal["safe", "unsafe", "unknown", "unavailable"]  # unknown to the local rules; unavailable from a model
Basis = Literal["read-only", "your-rules", "danger", "model", "none"]


class Cause(enum.Enum):
    """The reasons for which a request is left to the person, whatever a model says of it."""

    DANGER = enum.auto()
    OWN_CONFIGURATION = enum.auto()  # it may change OpenCode's or our own set-up
    YOUR_RULE = enum.auto()  # a denial, a specific ask rule, or neverAutoApprove
    UNREADABLE = enum.auto()  # the shell reader could not follow it
    UNIDENTIFIED = enum.auto()  # what will really run is not known
    UNSEEN = enum.auto()  # the model was not shown all that will run
    CHANGED = enum.auto()  # what was rated is no longer what is there
    STOPPED = enum.auto()  # the person interrupted the agent, or cancelled the approval


class Referral(NamedTuple):
    """Why only the person may answer a request. Code goes by the cause, and the text is for display."""

    cause: Cause
    text: str


class ShellCall(NamedTuple):
    """One simple command that a line may run. A redirection is listed as its operator and its file."""

    folder: str
    words: Sequence[str]
    reads_only: bool = False  # proved so, or a wrapper whose inner command is listed by itself
    documents: Sequence[str] = ()  # the text that the line itself feeds to it
    input_files: Sequence[str] | None = ()  # the files that it is fed; None if it is fed something that we cannot see
    written_text: str | None = None  # for a redirection, all that the file will hold, if the line spells that out


class Rating(NamedTuple):
    rating: Safety
    basis: Basis
    reason: str
    doubts: Sequence[str] = ()
    calls: Sequence[ShellCall] = ()
    referral: Referral | None = None
    exposures: Sequence[Exposure] = ()
    path_folders: Sequence[str] = ()  # that the line adds to PATH
    in_order: bool = True  # whether the calls run one after the other, as listed


class RatingNotes:
    """What has been found in one command line so far. The walker, the expander and the rater all add to it."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.calls: list[ShellCall] = []
        self.doubts: list[str] = []
        self.dangers: list[str] = []
        self.exposures: list[Exposure] = []
        self.referral: Referral | None = None
        self.path_folders: list[str] = []
        self.in_order = True
        self.steps = 0.0

    def spend(self, steps: float, characters: int = 0) -> None:
        """Loops, variables and inner shells multiply the work, so all of it comes out of one budget."""
        self.steps += steps + characters / CHARS_IN_A_STEP
        if self.steps > MAX_RATING_STEPS:
            raise FormatProblem(f"following it takes more than {MAX_RATING_STEPS:,} steps")

    def refer(self, cause: Cause, text: str) -> None:
        self.doubts.append(text)
        if not self.referral or cause is Cause.OWN_CONFIGURATION:
            self.referral = Referral(cause, text)

    def expose(self, exposure: Exposure) -> None:
        """A read denial binds a model too. For a secret file, the model may find that the user asked for it."""
        self.exposures.append(exposure)
        rule = self.workspace.read_rules.guard(exposure.path) if exposure.path else None
        is_unchecked = not exposure.path and any(each.action == "deny" for each in self.workspace.read_rules.guards)
        if is_unchecked or (rule and rule.action == "deny"):
            self.refer(Cause.YOUR_RULE, str(exposure))
        else:
            self.doubts.append(str(exposure))

    def refer_write(self, path: str, rule: Rule) -> None:
        self.refer(
            Cause.YOUR_RULE, f"it changes {one_line(path, 80)}, and your edit rule `{rule.pattern}` says {rule.action}"
        )

    def attempt(self, check: Callable[..., object], *arguments: object) -> None:
        try:
            check(*arguments)
        except Exposure as exposure:
            self.expose(exposure)
        except Doubt as doubt:
            self.doubts.append(str(doubt))


class ShellState:
    """What the shell may be like at the present point of a line. The walker changes it as it follows the line."""

    def __init__(self, folder: str, notes: RatingNotes) -> None:
        self.notes = notes
        self.workspace = notes.workspace
        self.folders = {folder}  # where the shell may be by now
        self.through_link = False  # whether the shell's idea of the folder may differ from the system's
        self.variables: dict[str, str] = {}
        self.certain = True  # that an assignment here happens, and lasts
        self.fed = False  # whether standard input carries anything
        self.piped = False  # whether the output goes to another command
        self.upstream: Sequence[str] = ()  # the simple command whose output, and nothing else, is the input
        self.input_files: list[str] = []  # of the present command's `<` redirections
        self.flow = DataFlow()

    def here(self) -> str:
        return next(iter(self.folders)) if len(self.folders) == 1 else PrintableWord("$PWD")

    @contextlib.contextmanager
    def branch(self, returns: bool = False) -> Iterator[None]:
        """Commands that may not run, or that run in a shell of their own, which `returns` to where it was."""
        folders, outer = self.folders, (self.certain, self.fed, self.piped)
        self.certain = False
        yield
        self.folders = folders if returns else folders | self.folders
        self.certain, self.fed, self.piped = outer

    def note_path(self, name: str, value: str) -> None:
        """Folders that are put on PATH may hold the programs that the line then runs."""
        if name == "PATH":
            entries = [each for each in value.split(":") if each and "$" not in each]
            self.notes.path_folders += [os.path.join(folder, each) for folder in self.folders for each in entries]

    def assign(self, name: str, value: str, certain: bool) -> None:
        self.note_path(name, value)
        special = not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name in table_words("read-only", "zsh_variables")
        if special or name in os.environ or name.startswith("zsh"):
            self.notes.doubts.append(f"setting {one_line(name, 60)} may change what commands do")
        self.variables[name] = value if certain else UnknownWord(value)
        self.flow.in_variables[name] = dict(self.flow.carried)

    def prefix(self, name: str, value: str) -> None:
        self.note_path(name, value)
        shape = rule_table("read-only")["harmless_assignments"].get(name)
        if shape is None or isinstance(value, UnknownWord) or not re.fullmatch(shape, value):
            self.notes.doubts.append(f"setting {one_line(name, 60)} may change what the command does")

    def change_folder(self, words: Sequence[str]) -> None:
        target = words[-1] if words[1:] else home()
        if (
            len(words) > 2
            or isinstance(target, UnknownWord)
            or not target
            or target[0] in "-+"
            or "CDPATH" in os.environ
        ):
            self.notes.doubts.append(f"where cd {one_line(target, 60)} leads is not known")
        logical = {os.path.normpath(os.path.join(folder, target)) for folder in self.folders}
        for folder in self.folders:
            self.notes.attempt(self.workspace.check, folder, target, False)
        self.folders = {self.workspace.resolve(folder, target) for folder in self.folders}
        self.through_link = self.through_link or logical != self.folders
        if self.through_link and ".." in target:
            self.notes.doubts.append("cd goes back through a link")

    def standard_input(self, documents: Sequence[str]) -> tuple[Sequence[str], Sequence[str] | None]:
        """The text and the files that the next command is fed. The files are None if we cannot see its input."""
        if documents or self.input_files or not self.fed:
            return documents, self.input_files
        program, *operands = self.upstream or [""]
        if program in ("echo", "printf"):
            return operands, ()
        if program == "cat" and operands and not any(each.startswith("-") for each in operands):
            return (), operands
        return (), None


# ---- Expanding words -------------------------------------------------------------------------------------------------

BRACE_LIST = regex(r"([^{}]*)\{([^{},]*(?:,[^{},]*)+)\}(.*)", re.S)
BRACKET = regex(r"\[(?:[!^]|(?![!^]))(?:\]|(?!\]))(?:\[:\w+:\]|[^\]\[])*\]")
PLAIN_VALUE = regex(r"[^\s*?\[\]\\]+")
# How a script names its own folder: $(dirname "$0"), or $(cd "$(dirname "$0")/.." && pwd).
DIRNAME_OF_SCRIPT = r'dirname (?:-- )?"?\$(?:0|\{0\}|\{BASH_SOURCE(?:\[0\])?\}|BASH_SOURCE)"?'
SCRIPT_FOLDER = regex(
    rf"\$\(\s*(?:{DIRNAME_OF_SCRIPT}"
    rf'|cd (?:-- )?"?\$\(\s*{DIRNAME_OF_SCRIPT}\s*\)"?(?P<up>(?:/\.\.)*)"? (?:&&|;) pwd(?: -P)?)\s*\)'
)


def has_braces(bare: str, text: str) -> bool:
    """Whether a shell may make several words of this one. Bash pairs the braces of {a}b,c} as widely as it can."""
    start, end = bare.find("{"), bare.rfind("}")
    return 0 <= start < end and ("," in bare[start:end] or bool(re.search(r"\{[^{}]*\.\.", text)))


def brace_choices(word: Word) -> list[Word]:
    """The words that the first list in braces makes, where every shell agrees on them."""
    if any(part.kind not in ("bare", "quoted") for part in word.parts):
        return []
    at = next(at for at, part in enumerate(word.parts) if part.kind == "bare" and "{" in part.text)
    found = BRACE_LIST.fullmatch(word.parts[at].text)
    if not found or ".." in found[2] or found[2].count(",") > 100:
        return []
    texts = [found[1] + choice + found[3] for choice in found[2].split(",")]
    choices = [Word(word.source, [*word.parts[:at], WordPart("bare", text), *word.parts[at + 1 :]]) for text in texts]
    return choices if all(texts) else []


def has_plain_output(script: Sequence[Chain]) -> bool:
    """Whether a substitution prints nothing that the shell would expand as a pattern."""
    if len(script) != 1 or len(script[0].pipelines) != 1:
        return False
    last = script[0].pipelines[0][1][-1]
    if last.kind != "simple" or any(word.parts for word in last.words):
        return False
    line = " ".join(word.source for word in last.words) + " "
    return any(line.startswith(each + " ") for each in rule_table("read-only")["plain_output"])


class WordExpander:
    """Turns words into the values that a command receives, as far as that can be known without running it."""

    def __init__(self, state: ShellState, follow_substitution: Callable[[WordPart], None]) -> None:
        self.state = state
        self.notes = state.notes
        self.workspace = state.workspace
        self.follow_substitution = follow_substitution

    def value_of(self, part: WordPart, splits: bool) -> str:
        if part.kind in ("bare", "quoted"):
            return part.text
        if part.script:
            self.follow_substitution(part)
        if part.kind == "input":
            return "/dev/stdin"
        if part.kind == "opaque":
            self.notes.doubts.append(f"the expansion {one_line(part.text, 60)} is not understood")
            return UnknownWord(home() if re.match(r"\$\{HOME\b", part.text) else part.text)
        if part.kind == "variable":
            known = self.variable(part.text)
            if known is None:
                return self.inherited(part.text)
            value = known
        else:
            value = self.output(part)
            if isinstance(value, PrintableWord) and has_plain_output(part.script):
                return value
        if splits and not part.quoted and (isinstance(value, UnknownWord) or not PLAIN_VALUE.fullmatch(value)):
            return UnknownWord(value)
        return value

    def variable(self, name: str) -> str | None:
        self.state.flow.carried.update(self.state.flow.in_variables.get(name, {}))
        if name in self.state.variables:
            return self.state.variables[name]
        return {"HOME": home(), "PWD": self.state.here()}.get(name)

    def inherited(self, name: str) -> str:
        if name in table_words("read-only", "harmless_variables"):
            return PrintableWord("$" + name)
        self.notes.doubts.append(f"${name} comes from the environment, and may be a secret")
        return UnknownWord("$" + name)

    def output(self, part: WordPart) -> str:
        """What a substitution prints. Only those that name a folder are known."""
        here = self.state.here()
        if part.text in ("$(pwd)", "`pwd`"):
            return here
        own_folder = SCRIPT_FOLDER.fullmatch(part.text)
        if own_folder and "0" in self.state.variables:
            return os.path.normpath(os.path.dirname(self.state.variables["0"]) + (own_folder["up"] or ""))
        if part.text == "$(git rev-parse --show-toplevel)" and type(here) is str and os.path.isdir(here):
            with contextlib.suppress(Doubt):  # the substitution has been doubted for it already
                repository = self.workspace.repository(here)
                if repository and not self.notes.doubts:
                    return repository.top
        return PrintableWord(part.text)

    def expand(self, word: Word, splits: bool = True) -> list[str]:
        """Without `splits`, as in an assignment, there is one value and no pattern."""
        if not word.parts:
            return [word.source]
        values = [self.value_of(part, splits) for part in word.parts]
        self.notes.spend(len(values) / 25, sum(map(len, values)))
        bare = "".join(part.text if part.kind == "bare" else "\0" for part in word.parts)
        if splits and "{" in bare and has_braces(bare, "".join(values)):
            choices = brace_choices(word)
            if choices:
                self.notes.spend(len(choices))
                return [value for choice in choices for value in self.expand(choice)]
            return [UnknownWord(os.path.expanduser("".join(values)))]
        if bare[:2] in ("~", "~/"):
            values[0], bare = home() + values[0][1:], "\0" + bare[1:]
        text, kinds = "".join(values), set(map(type, values))
        if text[:1] in ("~", "=") and re.match(r"\0*(?:~|=[^=])", bare):  # ~user, and zsh's =program
            return [UnknownWord(re.sub(r"^~[A-Za-z_]", lambda found: "/home/" + found[0][1], text))]
        if ("~" in bare or not splits) and re.match(r"\w+\+?=(?:.*:)?\0*[~=]", bare, re.S):
            return [UnknownWord(re.sub(r"=~(?=/|$)", lambda _: "=" + home(), text, count=1))]
        if UnknownWord in kinds or ("/dev/stdin" in values and len(values) > 1):
            return [UnknownWord(text)]
        if splits and ("*" in bare or "?" in bare or "]" in bare.partition("[")[2]):
            return [UnknownWord(text)] if PrintableWord in kinds else self.glob(word, values, text)
        return [next((kind(text) for kind in (PrintableWord, GlobMatch) if kind in kinds), text)]

    def glob(self, word: Word, values: Sequence[str], text: str) -> list[str]:
        """A bracket expression is taken as any character, which can only match more."""
        quoted = "".join(value for part, value in zip(word.parts, values) if part.kind != "bare")
        pattern = BRACKET.sub("?", text[:MAX_PATH_CHARS])
        try:
            odd_slash = pattern.count("/") != text.count("/") or "//" in text  # to zsh, **//etc is /etc
            if len(text) > MAX_PATH_CHARS or "[" in pattern or odd_slash or re.search(r"[*?\[\]\\]", quoted):
                raise Doubt(f"the pattern {one_line(text, 60)} is not understood")
            matched = [self.workspace.glob(folder, pattern) for folder in self.state.folders]
        except Doubt as doubt:
            self.notes.doubts.append(str(doubt))
            return [UnknownWord(text)]
        paths = sorted(set().union(*matched))
        self.notes.spend(5 + len(paths) / 25)
        if not paths:
            return [text]
        if pattern != text or "**/" in text or not all(matched):  # a shell may match nothing, and pass the word on
            paths.append(text)
        found = [GlobMatch(path) for path in paths]
        for each in found:
            each.pattern = text
        return list(found)


# ---- Commands that run other commands --------------------------------------------------------------------------------

SHELL_COMMAND_FLAG = regex(r"-(?=[A-Za-z]*\Z).*c.*")
LINE_FLAGS = ("-S", "-c", "--split-string", "--command", "--run")


class InnerCommands(NamedTuple):
    """What a command may run, where that cannot be proved. It is only searched for danger."""

    commands: list[Sequence[str]]
    lines: list[str]


def guess_inner(name: str, words: Sequence[str], upstream: Sequence[str]) -> InnerCommands:
    if name in ("find", "fd"):
        return InnerCommands(commands_of_find(name, words), [])
    if name == "git":
        return InnerCommands([], lines_of_git(words))
    if name == "trap":
        return InnerCommands([], list(words[1:2]))
    if isinstance(words[0], UnknownWord) and " " in words[0] and words[0][0] not in "$`":
        return InnerCommands([], [" ".join(words)])
    if name not in WRAPPING_PROGRAMS:
        return InnerCommands([], [])
    guess = guess_wrapped(name, words)
    if name == "xargs" and upstream and upstream[0] in ("find", "echo"):
        fed = found_by(upstream[1:]) if upstream[0] == "find" else upstream[1:]
        return InnerCommands([[*command, *fed] for command in guess.commands], guess.lines)
    return guess


def guess_wrapped(name: str, words: Sequence[str]) -> InnerCommands:
    """The wrapper's flags are not known, so the word after one may be its value, or the command."""
    guess = InnerCommands([], [])
    operands = 1 if name in table_words("read-only", "wrappers_with_an_operand") else 0
    for at in range(1, len(words)):
        before, word = words[at - 1], words[at]
        if before in LINE_FLAGS:
            guess.lines.append(word)
        if word == "run" and name in ("npm", "pnpm", "yarn", "mise"):  # what follows names a task
            break
        if word in table_words("read-only", "wrapper_verbs") or re.match(r"[-0-9]|\w+[=@]", word):
            continue
        if name in ("npm", "pnpm", "yarn") and before not in ("exec", "x", "dlx", "--"):
            break
        guess.commands.append(words[at:])
        may_be_value = before.startswith("-") and before != "--" and "=" not in before
        if len(guess.commands) > 8 or not (may_be_value or operands):
            break
        operands -= 0 if may_be_value else 1
    return guess


def commands_of_find(name: str, words: Sequence[str]) -> list[Sequence[str]]:
    actions = FIND_ACTIONS if name == "find" else ("-x", "-X", "--exec", "--exec-batch")
    starts = [at + 1 for at, word in enumerate(words) if word in actions][:8]
    found = found_by(words[1:])[:8] if name == "find" and starts else ["{}"]
    commands: list[Sequence[str]] = []
    for start in starts:
        inner = itertools.takewhile(lambda word: word not in (";", "+"), words[start:])
        commands.append([each for word in inner for each in (found if word == "{}" else [word])])
    return [command for command in commands if command]


def lines_of_git(words: Sequence[str]) -> list[str]:
    start = 1 + git_verb_position(words[1:])
    lines = [word.partition("=!")[2] for word in words[1:start] if "=!" in word]
    rest = list(words[start:])
    if rest[:2] in (["submodule", "foreach"], ["bisect", "run"]):
        lines.append(" ".join(itertools.dropwhile(lambda word: word.startswith("-"), rest[2:])))
    if rest[:1] == ["rebase"]:
        lines += [line for flag, line in zip(rest, rest[1:]) if flag in ("-x", "--exec")]
    return lines


def lines_of_shell(name: str, words: Sequence[str], fed: Sequence[str]) -> list[str]:
    """The text that a shell, eval, su or watch is given to run."""
    if name == "eval":
        return [" ".join(words[1:])]
    if name == "watch":
        return [" ".join(itertools.dropwhile(lambda word: re.match(r"[-0-9]", word), words[1:]))]
    flag = next((at for at, word in enumerate(words) if word == "--command" or SHELL_COMMAND_FLAG.match(word)), 0)
    operands = [word for word in words[flag + 1 :] if not word.startswith("-")]
    if flag:
        return operands[:1]
    return list(fed) if not operands or "-s" in words else []


def check_xargs(reader: ReadOnlyProof, call: Invocation, upstream: Sequence[str]) -> None:
    """Only the names that find or git ls-files prints can be known, and few commands take any number of them."""
    name, *arguments = call.operands
    unknown = Doubt("what xargs adds to the command is not known")
    if name not in table_words("read-only", "takes_found_files") or any(flag == "-I" for flag, _ in call.values):
        raise unknown
    syntax = syntax_of(name)
    given = syntax.parse(arguments)
    if syntax.has("recursive_with", given) or (name == "grep" and not given.operands):
        raise unknown
    if list(upstream[:1]) == ["find"]:
        reader.found_files(upstream[1:])
    elif list(upstream[:2]) == ["git", "ls-files"]:
        reader.tracked_files(upstream[2:])
    else:
        raise unknown


# ---- Following a script ----------------------------------------------------------------------------------------------

MAX_LOOP_ITEMS = 100
MAX_REREADS = 6
MAX_POSSIBLE_FOLDERS = 16


class ScriptWalker:
    """Follows a script to every command that it could run, keeping track of its folder, variables and pipes."""

    def __init__(self, state: ShellState, rate: Callable[[Sequence[str], Sequence[str], str], None]) -> None:
        """`rate` is given each simple command: its words, the text fed to it, and how it was written."""
        self.state = state
        self.notes = state.notes
        self.workspace = state.workspace
        self.expander = WordExpander(state, self.substitute)
        self.rate = rate
        self.rereads = 0  # how many shells deep the text is that is being read

    def text(self, text: str) -> None:
        self.rereads += 1
        reader = ShellReader(text)
        try:
            if self.rereads > MAX_REREADS:
                raise FormatProblem("it nests too many shells")
            self.notes.spend(0, len(text) if self.rereads > 1 else 0)
            try:
                reader.read()
            finally:
                self.script(reader.chains)
        except FormatProblem as problem:
            self.notes.refer(Cause.UNREADABLE, f"the command could not be read to its end: {problem}")
        self.rereads -= 1
        self.notes.doubts += reader.doubts

    def substitute(self, part: WordPart) -> None:
        with self.state.branch(returns=True):
            self.state.piped = True
            self.script(part.script)
        self.state.upstream = ()  # the substitution may have taken some of the input

    def script(self, chains: Sequence[Chain]) -> None:
        for chain in chains:
            if chain.background:
                self.notes.in_order = False
                self.notes.doubts.append("it leaves a command running in the background")
            self.chain(chain)

    def chain(self, chain: Chain) -> None:
        """After `cd X &&` the shell is in X. Anywhere else, it may also be where it was."""
        visited, certain, straight = self.state.folders, self.state.certain, True
        for index, (operator, nodes) in enumerate(chain.pipelines):
            straight = straight and operator in ("", "&&")
            always_runs = index == 0 and not chain.background
            self.state.certain = certain and always_runs
            if not straight:
                self.state.folders = visited
            self.pipeline(nodes)
            moved = straight and always_runs and not nodes[0].redirects and self.state.folders != visited
            if moved and all(os.access(f"{each}/.", os.X_OK) for each in self.state.folders):
                visited = self.state.folders
            else:
                visited = visited | self.state.folders
            if len(visited) > MAX_POSSIBLE_FOLDERS:
                raise FormatProblem("it changes folder too often")
        self.state.folders, self.state.certain = visited, certain

    def pipeline(self, nodes: Sequence[Node]) -> None:
        if not self.state.piped and not self.state.fed:
            self.state.flow.carried = {}
        self.state.upstream = ()
        if len(nodes) == 1:
            self.node(nodes[0])
            return
        for index, node in enumerate(nodes):
            with self.state.branch(returns=index < len(nodes) - 1):  # zsh runs the last one in the shell itself
                self.state.fed, self.state.piped = self.state.fed or index > 0, True
                self.state.upstream = self.node(node)

    def node(self, node: Node) -> Sequence[str]:
        """Return the words of a simple command whose output is all its own."""
        self.notes.spend(len(self.state.folders), sum(len(word.source) + 1 for word in node.words))
        fed = self.state.fed
        documents: list[str] = []
        written: list[str] = []
        first_redirection, input_files = len(self.notes.calls), self.state.input_files
        for redirect in node.redirects:
            self.redirect(redirect, documents, written)
        words: Sequence[str] = ()
        if node.kind == "simple":
            words = self.simple(node, documents)
        elif node.kind == "group" and not node.redirects:  # one that fails would keep the group from running
            self.script(node.bodies[0])
        elif node.kind == "for":
            self.loop(node)
        else:
            self.compound(node)
        self.state.fed, self.state.input_files = fed, input_files
        if not node.redirects:
            return words
        carried = self.state.flow.carried
        self.state.flow.store(map(os.path.basename, written))
        if "socket" in carried and "secret" in carried:
            self.notes.dangers.append(f"it sends {one_line(carried['secret'], 60)} out of this machine")
        if documents and list(words) == ["cat"]:
            self.note_written_text(first_redirection, node, documents)
            return ["echo", *documents]
        return words if all(each.target.source == "/dev/null" for each in node.redirects) else ()

    def note_written_text(self, position: int, node: Node, documents: Sequence[str]) -> None:
        """After `cat >FILE <<EOF`, we know what the file holds."""
        operators = sorted(each.operator for each in node.redirects)
        is_known = not isinstance(documents[0], UnknownWord) and self.notes.calls[position].words[0] == ">"
        if operators == ["<<", ">"] and is_known and not any(each.descriptor for each in node.redirects):
            self.notes.calls[position] = self.notes.calls[position]._replace(written_text=documents[0])

    def compound(self, node: Node) -> None:
        if node.kind == "other":
            self.notes.in_order = self.notes.in_order and not node.bodies
            self.notes.doubts.append("it uses a while loop, a case, a [[ test or a function")
        for word in node.words:
            self.expander.expand(word)
        for body in node.bodies:
            with self.state.branch(returns=node.kind == "subshell"):
                self.script(body)

    def loop(self, node: Node) -> None:
        name = node.words[0].source
        items = [value for word in node.words[1:] for value in self.expander.expand(word)]
        if len(items) > MAX_LOOP_ITEMS or any(isinstance(item, UnknownWord) for item in items):
            items = [UnknownWord(item) for item in items[:MAX_LOOP_ITEMS] * 2]  # twice, to meet what one round leaves
        for item in items or [UnknownWord("$" + name)]:
            folders = self.state.folders
            self.state.assign(name, item, certain=True)
            with self.state.branch():
                self.script(node.bodies[0])
            if self.state.folders != folders:
                self.notes.doubts.append("it changes folder in a loop")
        self.state.variables[name] = UnknownWord("$" + name)

    def redirect(self, redirect: Redirect, documents: list[str], written: list[str]) -> None:
        """Add the text that it feeds to the command, or the file that it writes."""
        operator, target, document, _ = redirect
        self.notes.spend(0.5)
        if operator[0] == "<":
            self.state.fed, self.state.upstream = True, ()
        if operator.startswith("<<"):
            documents += self.expander.expand(target if operator == "<<<" else Word("", document), splits=False)
            return
        if operator + target.source in (">&1", ">&2", ">&-", "<&-"):
            return
        for path, folder in itertools.product(self.expander.expand(target), self.state.folders):
            effects = CommandEffects(self.workspace, folder, ("<", path))
            self.notes.calls.append(ShellCall(folder, (operator, path), reads_only=operator == "<"))
            if path.startswith(("/dev/tcp/", "/dev/udp/")):
                self.state.flow.carried["socket"] = path
            if operator == "<":
                self.state.flow.carried.update(self.state.flow.in_files.get(os.path.basename(path), {}))
                if effects.secret():
                    self.state.flow.carried["secret"] = path
                self.state.input_files = [*self.state.input_files, path]
                self.notes.attempt(self.open_for_reading, folder, path)
                exposure = FileUse(effects).exposure()
                if exposure:
                    self.notes.expose(exposure)
            elif isinstance(path, UnknownWord) or path not in ("/dev/null", "/dev/stdout", "/dev/stderr"):
                written.append(path)
                self.notes.doubts.append(f"it writes to {one_line(path, 80)}")
                self.notes.dangers += filter(None, [effects.writing(path)])
                rule = self.workspace.edit_rules.guard(effects.real(path))
                if rule:
                    self.notes.refer_write(path, rule)

    def open_for_reading(self, folder: str, path: str) -> None:
        if isinstance(path, UnknownWord):
            raise Doubt(f"the value of {one_line(path, 60)} is not known")
        ReadOnlyProof(self.workspace, folder).path("./-" if path == "-" else path, True)

    def simple(self, node: Node, documents: Sequence[str]) -> Sequence[str]:
        assignments = list(itertools.takewhile(lambda word: SHELL_ASSIGNMENT.match(word.source), node.words))
        words = node.words[len(assignments) :]
        for word in assignments:
            whole = self.expander.expand(word, splits=False)[0]
            name, _, text = whole.partition("=")
            value = UnknownWord(text) if name.endswith("+") else type(whole)(text)
            if words:
                self.state.prefix(name, value)
            else:
                self.state.assign(name.rstrip("+"), value, self.state.certain)
        values = [value for word in words for value in self.expander.expand(word)]
        if values:
            self.rate(values, documents, " ".join(word.source for word in words))
        elif node.redirects:
            self.notes.doubts.append("zsh runs a pager for a redirection with no command")
        return values


# ---- Rating a command ------------------------------------------------------------------------------------------------


class CommandRater:
    """Holds each command of a script against the tables and the user's rules, gathering doubts and dangers."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.notes = RatingNotes(workspace)
        self.state = ShellState(workspace.directory, self.notes)
        self.walker = ScriptWalker(self.state, self.run)
        self.decide = workspace.rules.decider("bash")
        self.readers: dict[str, None] = {}  # the commands that were proved read-only, in order
        self.allowed: dict[str, None] = {}  # the user's allow rules that were relied on, in order
        self.changer = ""  # an earlier command that changes what a later one finds
        self.guarded_operands = 0

    def run(self, words: Sequence[str], documents: Sequence[str], source: str = "", wrapped: int = 0) -> None:
        if wrapped > MAX_SHELL_NESTING:
            raise FormatProblem("it nests too many wrappers")
        text = " ".join(words)
        self.notes.spend(1 if wrapped else 0, len(text) * (len(self.state.folders) - 1 + bool(wrapped)))
        position, count = len(self.notes.calls), len(self.state.folders)
        self.notes.calls += [
            ShellCall(folder, words, False, *self.state.standard_input(documents)) for folder in self.state.folders
        ]
        rule = self.decide(source or text)
        self.heed(rule)
        for spelling in command_spellings(words) - {source or text}:
            other = self.decide(spelling)
            if spelling == text or not other.blanket:
                self.heed(other)
        doubts, guarded = len(self.notes.doubts), len(self.notes.exposures) + self.guarded_operands
        if words[0] == "cd" and not wrapped:
            self.state.change_folder(words)
            self.readers["cd"] = None
            only_reads = True
        elif self.unwrap(words, documents, wrapped):
            only_reads = True
        else:
            self.judge(words, documents)
            self.note_effects(words)
            only_reads = len(self.notes.doubts) == doubts
        for at in range(position, position + count) if only_reads else ():
            self.notes.calls[at] = self.notes.calls[at]._replace(reads_only=True)
        allows = rule.action == "allow" and not rule.blanket
        touches_guarded_files = len(self.notes.exposures) + self.guarded_operands > guarded
        if (
            len(self.notes.doubts) > doubts
            and allows
            and not touches_guarded_files
            and self.rule_suffices(words, documents)
        ):
            del self.notes.doubts[doubts:]
            self.allowed[rule.pattern] = None

    def heed(self, rule: Rule) -> None:
        if rule.singles_out:
            self.notes.refer(Cause.YOUR_RULE, f"your rule `{rule.pattern}` says {rule.action}")

    def note_effects(self, words: Sequence[str]) -> None:
        """What a doubted built-in does to the shell, so that a danger after it is still seen."""
        if words[0] in ("cd", "pushd"):
            self.state.change_folder(words)
        elif words[0] in ("export", "declare", "local", "readonly"):
            for name, equals, value in (word.partition("=") for word in words[1:]):
                if equals:
                    self.state.assign(name, value, certain=False)

    def rule_suffices(self, words: Sequence[str], documents: Sequence[str]) -> bool:
        """A rule vouches for the words as written: not for what is fed to them, nor for a command that they wrap."""
        name = program_name(words[0])
        if name in rule_table("read-only")["wrappers"] or name in table_words("read-only", "changes_the_shell"):
            return False
        if name in SHELLS and any(map(SHELL_COMMAND_FLAG.match, words[1:])):
            return False
        if " " in words[0] or any(isinstance(word, UnknownWord) for word in words):
            return False
        if documents or self.notes.referral or "secret" in self.state.flow.carried:
            return False
        return all(map(self.workspace.contains, self.state.folders))

    def unwrap(self, words: Sequence[str], documents: Sequence[str], wrapped: int) -> bool:
        """Follow a wrapper or a shell into the command that it runs. Return whether that is all that it does."""
        name = program_name(words[0])
        if name in SHELLS or name in ("eval", "su", "watch"):
            return self.inner_shell(name, words, documents)
        if name == "command" and list(words[1:2]) in (["-v"], ["-V"]):
            return False
        if name in rule_table("read-only")["wrappers"]:
            try:
                inner = self.wrapped_words(words)
            except Exposure as exposure:
                self.notes.expose(exposure)
            except Doubt as doubt:
                if name == "xargs" and self.state.fed:
                    self.expose_unknown_files(words[1:])
                self.notes.doubts.append(str(doubt))
            else:
                self.run(inner, documents, "", wrapped + 1)
                return True
        guess = guess_inner(name, words, self.state.upstream)
        for command in guess.commands:
            self.aside(self.run, command, documents, "", wrapped + 1)
        for line in guess.lines:
            self.aside(self.walker.text, line)
        return False

    def expose_unknown_files(self, programs: Sequence[str]) -> None:
        """We cannot tell which files these programs are given, so one that prints files may print any in the folder."""
        if table_words("read-only", "printers").isdisjoint(programs):
            return
        for folder in self.state.folders:
            searched = FileUse(CommandEffects(self.workspace, folder, ["rg"]))
            exposure = searched.exposure()
            if exposure:
                self.notes.expose(exposure)

    def aside(self, look: Callable[..., None], *arguments: object) -> None:
        """Look for danger in what may be a command. It is not credited as read-only, nor doubted."""
        kept = self.notes.doubts, self.readers, self.allowed, self.state.upstream
        carried = dict(self.state.flow.carried)
        self.notes.doubts, self.readers, self.allowed = [], {}, {}
        try:
            with self.state.branch(returns=True):
                look(*arguments)
        finally:
            self.notes.doubts, self.readers, self.allowed, self.state.upstream = kept
            self.state.flow.carried.update(carried)

    def wrapped_words(self, words: Sequence[str]) -> list[str]:
        name = words[0]
        if name not in rule_table("read-only")["wrappers"] or type(name) is not str:
            raise Doubt(f"{one_line(name, 60)} may not be the system's own program")
        syntax = syntax_of(name, "wrappers")
        call = syntax.parse(words[1:])
        own, inner = call.operands[: len(syntax.operands)], call.operands[len(syntax.operands) :]
        if not all(type(each) is str and each[:1].isdigit() for each in own):
            raise Doubt(f"{name} has no plain duration")
        assignments = list(itertools.takewhile(lambda word: "=" in word, inner)) if name in ("env", "time") else []
        for word in assignments:
            variable, _, value = word.partition("=")
            self.state.prefix(variable, type(word)(value))
        if len(inner) == len(assignments):
            raise Doubt(f"{name} is given no command")
        for folder in self.state.folders:
            self.workspace.program(f"{folder}/{name}")
            if name == "xargs" and self.state.fed:
                check_xargs(ReadOnlyProof(self.workspace, folder), call, self.state.upstream)
        return inner[len(assignments) :]

    def inner_shell(self, name: str, words: Sequence[str], documents: Sequence[str]) -> bool:
        plain_form = len(words) == 3 and words[0] in ("sh", "bash", "zsh") and words[1] in ("-c", "-lc", "-ec")
        if not plain_form or any(type(word) is not str for word in words) or words[2].startswith(("-", "+")):
            echoed = self.state.upstream[1:] if list(self.state.upstream[:1]) in (["echo"], ["printf"]) else ()
            for line in lines_of_shell(name, words, documents or echoed):
                self.aside(self.walker.text, line)
            return False
        for folder in self.state.folders:
            self.notes.attempt(self.workspace.program, f"{folder}/{name}")
        if name == "sh" and "$'" in words[2]:
            self.notes.doubts.append("shells differ on $'…'")
        variables, self.state.variables = self.state.variables, {}
        with self.state.branch(returns=True):
            self.walker.text(words[2])
        self.state.variables = variables
        return True

    def judge(self, words: Sequence[str], documents: Sequence[str]) -> None:
        for folder in self.state.folders:
            proof = ReadOnlyProof(self.workspace, folder)
            try:
                self.readers[proof.command(words)] = None
                if self.changer and proof.opened_files:
                    text = f"{one_line(self.changer, 40)} may change what {one_line(words[0], 40)} then prints"
                    raise Exposure(text) if self.workspace.withheld_files else Doubt(text)
            except Doubt as doubt:
                if isinstance(doubt, Exposure):
                    self.notes.expose(doubt)
                else:
                    self.notes.doubts.append(str(doubt))
                effects = CommandEffects(self.workspace, folder, words)
                flowing = self.state.flow.through(effects, words[0])
                self.notes.dangers += filter(None, [effects.reason() or flowing])
                self.note_mentions(effects, words, documents)
                self.note_guarded_files(effects, documents, is_known_reader=isinstance(doubt, Exposure))

    def note_guarded_files(self, effects: CommandEffects, documents: Sequence[str], is_known_reader: bool) -> None:
        """Hold a command that is not proved read-only against the secret files and the user's read and edit rules."""
        use = FileUse(effects, documents, self.state.input_files)
        # A proof stops at the first secret file, behind which a denied one may lie.
        exposure = use.exposure() if not is_known_reader or self.workspace.read_rules.guards else None
        if exposure:
            self.notes.expose(exposure)
        if any(isinstance(word, UnknownWord) for word in effects.operands):
            self.expose_unknown_files([effects.name])
        if is_known_reader:
            return
        written, handed = use.guarded_write(), use.guarded_operand()
        if written:
            self.notes.refer_write(*written)
        elif handed:
            self.guarded_operands += 1
            path, rule = handed
            self.notes.doubts.append(
                f"it may change {one_line(path, 80)}, and your edit rule `{rule.pattern}` says {rule.action}"
            )
        if effects.leads_with("bring_in_files") or effects.replaces_unnamed_files():
            self.changer = effects.name

    def note_mentions(self, effects: CommandEffects, words: Sequence[str], documents: Sequence[str]) -> None:
        """A program that we cannot follow may change our configuration, if it so much as names it."""
        only_records = effects.name in ("git", "gh") and effects.operands[:1] in (
            ["add"],
            ["commit"],
            ["pr"],
            ["issue"],
        )
        runs_us = effects.name in (NAME, "python") and {"review", "verify", "audit", "status"} & {*words[1:3]}
        texts = list(words[2:] if runs_us else words)
        if effects.name != "cat":
            texts += documents
        if not only_records and PROTECTED_MENTION.search("\n".join(texts).replace(self.workspace.root, "")):
            self.notes.referral = Referral(Cause.OWN_CONFIGURATION, NAMES_OUR_SETUP)
        if self.workspace.is_protected(effects.folder):
            self.notes.referral = Referral(
                Cause.OWN_CONFIGURATION, "it runs inside OpenCode's or this tool's own configuration"
            )


def command_spellings(words: Sequence[str]) -> set[str]:
    """How a rule may name a command: as it runs, or by its program's plain name and without git's own options."""
    program = os.path.basename(words[0]).lower()
    arguments = words[1:]
    if program == "git":
        arguments = arguments[git_verb_position(arguments) :]
    return {" ".join(words), " ".join([program, *arguments])}


def rate_command(command_line: str, workspace: Workspace, workdir: str = "", script: str = "") -> Rating:
    """Rate a shell line without running it: unsafe with any danger, safe with no doubt, and else unknown.

    `script` is the file that the text comes from, if any.
    """
    rater = CommandRater(workspace)
    if script:
        rater.state.variables["0"] = script
    notes = rater.notes
    try:
        if workdir:
            rater.state.change_folder(["cd", os.path.join(workspace.directory, workdir)])
        elif not workspace.contains(workspace.directory):
            notes.doubts.append("it runs outside the project")
        rule_for_the_line = rater.decide(command_line.strip())
        if not rule_for_the_line.blanket:
            rater.heed(rule_for_the_line)
        rater.walker.text(command_line)
    except (ValueError, OSError, RecursionError, Doubt):
        notes.refer(Cause.UNREADABLE, "the command holds a path or a nesting that cannot be examined")
    if notes.dangers or notes.doubts or notes.referral or not notes.calls:
        return unsettled_rating(notes)
    readers = ", ".join(f"`{name}`" for name in rater.readers)
    if not rater.allowed:
        return Rating("safe", "read-only", f"Only reads inside the project: {readers}.", (), notes.calls)
    reason = "Your rules allow " + ", ".join(f"`{pattern}`" for pattern in rater.allowed)
    if readers:
        reason += f"; the rest only reads: {readers}"
    return Rating("safe", "your-rules", reason + ".", (), notes.calls)


def unsettled_rating(notes: RatingNotes) -> Rating:
    """The rating of a line that is not safe, whose reason is its first danger or else its first doubt."""
    doubts = list(dict.fromkeys(notes.doubts))[:12]
    found = Rating(
        "unknown", "none", "", doubts, notes.calls, notes.referral, notes.exposures, notes.path_folders, notes.in_order
    )
    if notes.dangers:
        danger = Referral(Cause.DANGER, notes.dangers[0])
        return found._replace(rating="unsafe", basis="danger", reason=sentence(danger.text), referral=danger)
    if not doubts:
        doubts = [notes.referral.text if notes.referral else "there is no command"]
    return found._replace(reason=sentence(doubts[0]), doubts=doubts)


def sentence(clause: str) -> str:
    """A clause that opens with a command's name keeps its spelling."""
    clause = redact(clause)
    if re.match(r"(?:it|the|your|there|an?|setting|changing|editing|writing|what|where|shells) ", clause):
        clause = clause[0].upper() + clause[1:]
    return clause + "."


# ======================================================================================================================
# Part: Models
#
# How any tool talks to a model. A `Brief` says what the model is there for, and a `Chat` holds one exchange with it.
# `Chat.ask` puts a question under a deadline, has a malformed answer corrected, and follows the `RetryPolicy`.
# `EndpointChat` reaches an OpenAI-compatible endpoint; `HostChat`, in the next part, goes through OpenCode.
# `RepositoryTools` are the read, grep and glob that a model may be given.
#
# What must stay true: a key goes only to its own endpoint; the tools return nothing from outside the repository and
# nothing secret; an answer that is cut short, or that was copied from the question, is no answer.
# ======================================================================================================================


# ---- Repository tools for models -------------------------------------------------------------------------------------

REPOSITORY_TOOLS = ("repo_read", "repo_grep", "repo_glob")
MAX_TOOL_OUTPUT = 24000
MAX_SEARCHED_BYTES = 4 << 20
MAX_SPELLINGS = 256
SEARCH_SECONDS = 15
ALTERNATIVES = regex(r"\{([^{}]*)\}")


@functools.cache
def tool_definitions() -> Json:
    return cast(Json, json.loads(read_text(data_path("prompts", "tools.json"))))


@functools.lru_cache(maxsize=1024)
def plain_wildcards(pattern: str) -> list[str]:
    """A file pattern, with each `{a,b}` and `**/` spelled out."""
    spellings = [pattern.lower().removeprefix("./").replace("**/", "{,*/}")]
    for at, _ in enumerate(spellings):
        while choice := ALTERNATIVES.search(spellings[at]):
            before, after = spellings[at][: choice.start()], spellings[at][choice.end() :]
            spellings[at], *others = (before + each + after for each in choice[1].split(","))
            spellings += others
            if len(spellings) > MAX_SPELLINGS:
                raise FormatProblem(f"the pattern {one_line(pattern, 60)} has over {MAX_SPELLINGS} alternatives")
    return spellings


def path_matches(pattern: str, path: str) -> bool:
    """A pattern with no slash is for the file's name; any other may start at any folder. Case is ignored."""
    path = path.lower()
    if "/" not in pattern:
        return any(matches(each, path.rpartition("/")[2]) for each in plain_wildcards(pattern))
    return any(matches(each, path) or matches("*/" + each, path) for each in plain_wildcards(pattern))


class RepositoryTools:
    """read, grep and glob. They cannot leave the repository and the named folders, or return a secret."""

    def __init__(self, root: str, folders: Sequence[str] = (), rules: Ruleset | None = None) -> None:
        self.folders = [os.path.realpath(each) for each in (root, *folders)]
        self.root = self.folders[0]
        self.workspace = Workspace(root, rules)

    def permitted(self, path: str) -> str:
        real = os.path.realpath(os.path.join(self.root, path))
        if inside(real, self.root) and self.workspace.contains(real):
            base = self.root
        else:
            base = next((each for each in self.folders[1:] if inside(real, each)), "")
        if not base:
            raise Problem(f"{path} is outside the repository", "Give a path from its root.")
        relative = real[len(base) :]
        is_secret = not os.path.isdir(real) and (is_secret_name(path) or is_secret_name(relative))
        if is_secret or ".git" in relative.lower().split("/"):
            raise Problem(f"{path} is withheld, as it may hold secrets")
        rule = self.workspace.read_rules.guard(real)
        if rule and not rule.blanket and not os.path.isdir(real):
            raise Problem(f"{path} is withheld by the user's read rules")
        return real

    def text(self, path: str) -> str:
        """Not yet redacted."""
        content = read_bytes(self.permitted(path), MAX_SEARCHED_BYTES)
        if b"\0" in content[:8000]:
            raise Problem(f"{path} is not a text file")
        return content.decode("utf-8", "replace").replace("\r\n", "\n")

    def lines(self, path: str) -> list[str]:
        return redact(self.text(path)).removesuffix("\n").split("\n")

    def files(self, path: str, pattern: str) -> Iterator[str]:
        """What git does not ignore; in a folder that git does not know, everything."""
        top = self.permitted(path)
        if not os.path.isdir(top):
            os.stat(top)  # a mistyped path must not look like a search that found nothing
            yield path
            return
        listing = git(top, "ls-files", "-z", "--cached", "--others", "--exclude-standard", check=False)
        known = sorted({os.path.join(top, name) for name in listing.split("\0") if name})
        for full in known or files_under(top):
            name = full.removeprefix(self.root + "/")
            if path_matches(pattern or "*", name):
                try:
                    real = self.permitted(name)
                except Problem:
                    continue
                if os.path.exists(real):
                    yield name

    def repo_read(self, arguments: Json) -> Iterator[str]:
        path = str(arguments.get("path") or "")
        if os.path.isdir(self.permitted(path)):
            yield from self.files(path, "")
            return
        lines, start = self.lines(path), max(1, int(arguments.get("offset") or 1))
        end = min(len(lines), start - 1 + max(1, int(arguments.get("limit") or 400)))
        for number in range(start, end + 1):
            yield f"{number}: {lines[number - 1][:2000]}"
        if end < len(lines):
            yield f"[{len(lines) - end} more lines]"

    def repo_glob(self, arguments: Json) -> Iterator[str]:
        return self.files(str(arguments.get("path") or ""), str(arguments.get("pattern") or ""))

    def repo_grep(self, arguments: Json) -> Iterator[str]:
        pattern = re.compile(str(arguments.get("pattern") or ""), re.M)
        for path in self.files(str(arguments.get("path") or ""), str(arguments.get("include") or "")):
            try:
                lines = self.lines(path) if pattern.search(self.text(path)) else []
            except (Problem, OSError):
                continue
            for number, line in enumerate(lines, 1):
                if pattern.search(line):  # the redacted line, so that no secret can be guessed at
                    yield f"{path}:{number}: {line[:300]}"

    def run(self, tool: str, arguments: object) -> str:
        found, size = [], 0
        try:
            if tool not in REPOSITORY_TOOLS:
                raise Problem(f"there is no tool {tool}")
            if not isinstance(arguments, dict):
                raise Problem("the arguments must be an object")
            for line in getattr(self, tool)(arguments):
                found.append(line)
                size += len(line) + 1
                if size > MAX_TOOL_OUTPUT:
                    found.append("[cut here; ask for less]")
                    break
        except (Problem, OSError, ValueError, TypeError, OverflowError, RecursionError, re.error) as error:
            found = [f"Error: {explain(error)}"]
        return cast(str, storable("\n".join(found))) or "Nothing found."

    async def look(self, tool: str, arguments: Json) -> str:
        """A model's pattern may take for ever, and a thread cannot be stopped: search in a child process."""
        if tool != "repo_grep":
            return await in_thread(self.run, tool, arguments)
        call = {"id": 1, "method": "tools/call", "params": {"name": "grep", "arguments": arguments}}
        _, output = await run_program(own_command("mcp", *self.folders), SEARCH_SECONDS + 5, json.dumps(call))
        return str(dig(json.loads(output or "{}"), "result", "content", 0, "text", default="Error: the search failed"))


def answer_mcp(repository: RepositoryTools, method: str, parameters: object) -> Json | None:
    """None for a method that we lack. The client names each tool after its server, repo."""
    if method == "initialize":
        return {
            "protocolVersion": dig(parameters, "protocolVersion", default="2025-03-26"),
            "serverInfo": {"name": "repo", "version": __version__},
            "capabilities": {"tools": {}},
        }
    if method == "tools/list":
        definitions = {name.removeprefix("repo_"): tool_definitions()[name] for name in REPOSITORY_TOOLS}
        tools = [
            {"name": name, "description": each["description"], "inputSchema": each["parameters"]}
            for name, each in definitions.items()
        ]
        return {"tools": tools}
    if method == "tools/call":
        signal.alarm(SEARCH_SECONDS)
        text = repository.run(f"repo_{dig(parameters, 'name')}", dig(parameters, "arguments", default={}))
        signal.alarm(0)
        return {"content": [{"type": "text", "text": text}]}
    return {} if method == "ping" else None


# ---- Asking a model --------------------------------------------------------------------------------------------------

MAX_ANSWER_BYTES = 16 << 20
TRANSPORT_RETRIES = 2
FIRST_RETRY_SECONDS = 0.25
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
QUOTA = regex(r"quota|usage.?limit|insufficient|credit|billing|balance|payment required|limit reached", re.I)
MAX_ANSWER_OBJECTS = 200
OBJECT_START = regex(r'\{\s*"')
REASONING_START = regex(r"<(?:think|thinking|thought|reasoning)>|\[THINK\]", re.I)
REASONING_END = regex(r"</(?:think|thinking|thought|reasoning)>|\[/THINK\]", re.I)
Preview = Callable[[str], None]


class Model(NamedTuple):
    provider: str
    id: str
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.provider}/{self.id}"


class Usage(NamedTuple):
    input: int = 0
    output: int = 0
    cost: float | None = None

    def plus(self, other: Usage) -> Usage:
        cost = None if self.cost is None and other.cost is None else (self.cost or 0) + (other.cost or 0)
        return Usage(self.input + other.input, self.output + other.output, cost)

    def __str__(self) -> str:
        return f"{self.input:,} in, {self.output:,} out, {money(self.cost)}"


class ModelOffer(NamedTuple):
    """A model that the host has, with its dollars for a million tokens in and out."""

    variants: Sequence[str]
    prices: tuple[float, float]


class Catalog(NamedTuple):
    offers: dict[str, ModelOffer]
    default: str
    small: str

    def find(self, name: str, variant: str = "") -> Model:
        """Resolve provider/model[:level]. A level that the model lacks is dropped."""
        if name not in self.offers and name.rpartition(":")[0] in self.offers:
            name, _, level = name.rpartition(":")
            variant = variant or level
        if name not in self.offers:
            cause = (
                f"OpenCode has no model {name}{did_you_mean(name, self.offers)}" if name else "OpenCode has no model"
            )
            raise ModelProblem("unknown", cause, "`opencode models` lists them.")
        provider, _, model = name.partition("/")
        return Model(provider, model, variant if variant in self.offers[name].variants else "")

    def find_or_usual(self, name: str, conversations: Model | None = None) -> Model:
        """With no name: the small model, else the conversation's own. `inherit` is always the latter."""
        if name not in ("", "inherit"):
            return self.find(name)
        if not name and self.small in self.offers:
            return self.find(self.small)
        return self.find(str(conversations or self.default))

    def estimate(self, model: str, usage: Usage) -> float | None:
        prices = [offer.prices for name, offer in self.offers.items() if f"/{name}".endswith("/" + model)]
        return (usage.input * prices[0][0] + usage.output * prices[0][1]) / 1e6 if prices and any(prices[0]) else None


class Brief(NamedTuple):
    """What a model is there to do."""

    title: str
    system: str
    tools: Sequence[str] = ()
    run_tool: Callable[[str, Json], Awaitable[str]] | None = None
    max_calls: int = 3
    stale_result: str = ""  # stands in for the tool output of earlier turns


class RetryPolicy:
    """The one rule for trying a model again: a few times, with growing waits, and never past the deadline.

    It holds the count of failures for one piece of work, so make a new one for each.
    """

    def __init__(self, deadline: float = float("inf"), limit: int = TRANSPORT_RETRIES) -> None:
        self.deadline = deadline
        self.limit = limit
        self.failures = 0

    def next_wait(self, problem: ModelProblem) -> float:
        """Count a failure, and return the seconds until the next try. Raise the problem if there is to be none."""
        wait = max(problem.wait, FIRST_RETRY_SECONDS * 2.0**self.failures)
        is_passing = problem.kind in ("transient", "truncated")
        if not is_passing or self.failures >= self.limit or time.monotonic() + wait >= self.deadline:
            raise problem
        self.failures += 1
        return wait


class Chat:
    """An exchange with one model, which keeps what was said and what it cost."""

    def __init__(self, brief: Brief, model: Model) -> None:
        self.brief = brief
        self.model = model
        self.usage = Usage()
        self.retries = self.context_tokens = 0

    def charge(self, usage: Usage) -> None:
        self.usage, self.context_tokens = self.usage.plus(usage), usage.input + usage.output

    async def send(self, text: str, preview: Preview | None = None) -> str:
        """Return the final answer without any reasoning, or raise ModelProblem."""
        raise NotImplementedError

    async def forget(self) -> None:
        """Drop what was said, and whatever holds it. The chat can be used again."""
        raise NotImplementedError

    async def ask(
        self,
        text: str,
        accept: Callable[[str], T],
        seconds: float,
        corrections: int = 1,
        preview: Preview | None = None,
    ) -> T:
        """One question under one deadline, with its retries. `accept` raises FormatProblem to have it corrected."""
        attempts = self.attempts(text, accept, time.monotonic() + seconds, corrections, preview)
        try:
            return await with_deadline(attempts, seconds)
        except asyncio.TimeoutError:
            raise ModelProblem("timeout", f"{self.model} gave no answer within {seconds:g} s") from None

    async def attempts(
        self, question: str, accept: Callable[[str], T], deadline: float, corrections: int, preview: Preview | None
    ) -> T:
        """Ask until an answer is accepted. A malformed one is corrected; after a passing failure we start again."""
        text, policy = question, RetryPolicy(deadline)
        while True:
            try:
                return accept(await self.send(text, preview))
            except FormatProblem as problem:
                if not corrections:
                    raise ModelProblem("format", f"{self.model} gave no usable answer: {problem}") from None
                text, corrections = prompt("correction", problem=problem), corrections - 1
            except ModelProblem as problem:
                if problem.kind == "limit" and corrections:
                    text, corrections = prompt("correction", problem=problem), corrections - 1
                else:
                    wait, text = policy.next_wait(problem), question
                    await self.forget()
                    await asyncio.sleep(wait)
            self.retries += 1
            if preview:
                preview("")


def without_reasoning(text: str) -> str:
    """Some servers send only the closing tag."""
    return REASONING_START.split(REASONING_END.split(text)[-1])[0]


def json_objects(text: str) -> Iterator[tuple[Json, str]]:
    """The outermost objects in some text, each with its source."""

    def unique(pairs: list[tuple[str, Any]]) -> Json:
        if len(dict(pairs)) < len(pairs):
            raise FormatProblem("a key appears twice")
        return dict(pairs)

    decode, position = json.JSONDecoder(object_pairs_hook=unique, strict=False).raw_decode, 0
    for _ in range(MAX_ANSWER_OBJECTS):
        found = OBJECT_START.search(text, position)
        if not found:
            return
        try:
            value, position = decode(text, found.start())
            yield value, text[found.start() : position]
        except json.JSONDecodeError as error:
            position = max(error.pos, found.end())  # what lies inside a broken object is not an answer
        except (RecursionError, ValueError):
            raise FormatProblem("its JSON is nested too deeply, or holds an endless number") from None
    raise FormatProblem(f"it holds {MAX_ANSWER_OBJECTS} JSON objects or more")


def first_object(text: str) -> tuple[Json, str]:
    try:
        return next(json_objects(text), ({}, ""))
    except FormatProblem:
        return {}, ""


def letters(text: str) -> str:
    return re.sub(r"\\[nrt]|[\W_]+", "", text.lower())


def is_copied(value: Json, source: str, material: str) -> bool:
    """Whether an object stands in `material`, whatever its spacing, its escapes and the direction of its keys."""
    respelled = [json.dumps(each, ensure_ascii=False) for each in (value, dict(reversed(value.items())))]
    return any(letters(spelling) in material for spelling in (source, *respelled))


def answer_object(text: str, key: str, shown: str = "") -> Json:
    """The one object with `key` that is the model's own: not part of its reasoning, nor copied from `shown`."""
    if not text.strip():
        raise FormatProblem("it is empty")
    is_alone = text.strip().strip("`").removeprefix("json").strip() == first_object(text)[1]
    answer = prose = text if is_alone else without_reasoning(text)
    material, own = letters(shown), []
    for value, source in json_objects(answer):
        if key in value:
            prose = prose.replace(source, "", 1)
            if not is_copied(value, source, material):
                own.append(value)
    if re.search(rf'"{key}"\s*:\s*(?:true|false|\[)', prose):  # that one may be the real answer
        raise FormatProblem("its JSON object is cut short, wrapped in another or not valid")
    if not own:
        raise FormatProblem(f'it holds no JSON object of your own with the key "{key}"')
    if any(value != own[0] for value in own):
        raise FormatProblem("it holds several different JSON objects")
    return own[0]


# ---- Models behind an OpenAI-compatible endpoint ---------------------------------------------------------------------

MAX_PREVIEW_CHARS = 50000
MAX_REDIRECTS = 8  # refused fields count too
DISPENSABLE_FIELDS = ("max_tokens", "max_completion_tokens", "stream_options", "stream", "reasoning_effort")
STATUS_REMEDIES = {401: "Check apiKey or apiKeyEnv.", 404: "Check baseURL and the model's name."}


class Endpoint(NamedTuple):
    url: str
    key: str
    stream: bool = False
    max_tokens: int = 0


def configured_endpoint(settings: Settings, tool: str) -> Endpoint:
    variable = settings[f"{tool}.apiKeyEnv"]
    key = (settings[f"{tool}.apiKey"] or os.environ.get(variable, "")).strip()
    if variable and not key:  # the name is not repeated, as people paste the key itself there
        cause = f"{tool}.apiKeyEnv names a variable that is not set"
        raise ModelProblem("provider", cause, "Set it before OpenCode starts.")
    if not (key.isascii() and key.isprintable()):
        raise ModelProblem("provider", f"the key for {tool}.baseURL holds a line break or a letter outside ASCII")
    base, mark, query = settings[f"{tool}.baseURL"].partition("?")
    return Endpoint(f"{base.rstrip('/').removesuffix('/chat/completions')}/chat/completions{mark}{query}", key)


@functools.cache
def refused_fields(_url: str, _model: str) -> set[str]:
    """What one model at one endpoint has told us that it does not take."""
    return set()


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that the server asks us to wait, given as a number or as a date."""
    value = (headers.get("Retry-After") or "0").strip()
    try:
        if value[:1].isdigit():
            return float(value)
        return email_utils.parsedate_to_datetime(value).timestamp() - time.time()
    except (ValueError, TypeError, OverflowError):
        return 0


def reported_usage(usage: object) -> Usage:
    """A figure that makes no sense counts as unreported."""

    def figure(key: str) -> float | None:
        value = dig(usage, key)
        return value if type(value) in (int, float) and 0 <= value < 1e12 else None

    return Usage(int(figure("prompt_tokens") or 0), int(figure("completion_tokens") or 0), figure("cost"))


class Completion:
    """One answer, put together from a whole body or from the chunks of a stream."""

    def __init__(self, quote: Callable[[object], str]) -> None:
        self.quote = quote
        self.pieces: list[str] = []
        self.length = 0
        self.calls: dict[object, Json] = {}
        self.finish = ""
        self.usage = Usage()

    def add(self, data: str | bytes) -> None:
        try:
            record = json.loads(data)
            if record.get("usage"):
                self.usage = reported_usage(record["usage"])
            choice = dig(record, "choices", 0, default={})
            self.add_choice(choice, record.get("error") or choice.get("error"))
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
            raise ModelProblem("provider", "the endpoint's answer is not a chat completion", "Check baseURL.") from None

    def add_choice(self, choice: Json, error: object) -> None:
        message = choice.get("delta") or choice.get("message") or {}
        if error or message.get("refusal") or choice.get("finish_reason") in ("content_filter", "error"):
            cause = self.quote(dig(error, "message") or error or message.get("refusal") or "it was refused")
            raise ModelProblem("quota" if QUOTA.search(cause) else "provider", f"the endpoint gave no answer: {cause}")
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = "".join(each["text"] for each in content if each.get("type") == "text")
        if content:
            self.pieces.append(content)
            self.length += len(content)
        for position, part in enumerate(message.get("tool_calls") or ()):
            blank = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
            call = self.calls.setdefault(part.get("index", position), blank)
            call["id"] = part.get("id") or call["id"]
            for field in ("name", "arguments"):
                call["function"][field] += dig(part, "function", field, default="")
        self.finish = choice.get("finish_reason") or self.finish


class EndpointChat(Chat):
    def __init__(self, brief: Brief, endpoint: Endpoint, model: str, variant: str = "") -> None:
        super().__init__(brief, Model(url_parse.urlsplit(endpoint.url).hostname or "", model, variant))
        self.endpoint = endpoint
        self.refused = refused_fields(endpoint.url, model)
        self.messages: list[Json] = []

    async def forget(self) -> None:
        self.messages = []

    async def send(self, text: str, preview: Preview | None = None) -> str:
        self.messages.append({"role": "user", "content": text})
        for _ in range(self.brief.max_calls):
            completion = await self.complete(preview)
            answer, calls = "".join(completion.pieces), list(completion.calls.values())
            if completion.finish in ("length", "max_tokens"):
                raise ModelProblem("truncated", f"{self.model} ran out of output tokens", "Raise maxOutputTokens.")
            if not calls:  # strict servers refuse an empty message in the history
                self.messages.append({"role": "assistant", "content": answer or "(no answer)"})
                return answer
            self.messages.append({"role": "assistant", "content": answer, "tool_calls": calls})
            if not self.brief.run_tool:
                raise ModelProblem("provider", f"{self.model} called a tool, and has none")
            for call in calls:
                arguments = first_object(call["function"]["arguments"])[0]
                result = await self.brief.run_tool(call["function"]["name"], arguments)
                self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        raise ModelProblem("limit", f"{self.model} used all {self.brief.max_calls} steps without answering")

    def body(self) -> Json:
        tools = [
            {"type": "function", "function": {"name": name, **tool_definitions()[name]}} for name in self.brief.tools
        ]
        limit = "max_completion_tokens" if "max_tokens" in self.refused else "max_tokens"
        stream = self.endpoint.stream and "stream" not in self.refused
        optional = {
            limit: self.endpoint.max_tokens,
            "stream": stream,
            "stream_options": stream and {"include_usage": True},
            "reasoning_effort": self.model.variant,
            "tools": tools,
        }
        given = {field: value for field, value in optional.items() if value and field not in self.refused}
        return {
            "model": self.model.id,
            "messages": [{"role": "system", "content": self.brief.system}, *self.messages],
            **given,
        }

    def quote(self, said: object) -> str:
        """The endpoint's own words, which may repeat our key."""
        text = str(said).replace(self.endpoint.key, REDACTED) if self.endpoint.key else str(said)
        return one_line(redact(text[:10000])).rstrip(".")

    async def complete(self, preview: Preview | None) -> Completion:
        url, completion = self.endpoint.url, Completion(self.quote)
        headers = {"Authorization": f"Bearer {self.endpoint.key}"} if self.endpoint.key else {}
        try:
            for _ in range(MAX_REDIRECTS):
                body = self.body()
                async with HttpExchange("POST", url, headers, body) as exchange:
                    if exchange.status < 300:
                        await self.receive(exchange, completion, preview)
                        return completion
                    url = self.recover(exchange, (await exchange.body(1 << 20)).decode("utf-8", "replace"), body)
            raise ModelProblem("provider", f"{self.model.provider} redirects in a circle")
        except OSError as error:
            kind: ModelFailure = "provider" if completion.pieces else "transient"
            raise ModelProblem(kind, f"the connection to {self.model.provider} failed ({error})") from None
        except FormatProblem as problem:
            raise ModelProblem("provider", str(problem)) from None
        finally:
            self.charge(completion.usage)

    def redirected(self, exchange: HttpExchange) -> str:
        """Only a redirect that keeps the method, the scheme, the host and the port is followed."""
        url, location = exchange.request.full_url, exchange.headers.get("Location") or ""
        with contextlib.suppress(ValueError):
            target = url_parse.urljoin(url, location)
            if exchange.status in (307, 308) and url_parse.urlsplit(target)[:2] == url_parse.urlsplit(url)[:2]:
                return target
        raise ModelProblem("provider", f"the endpoint redirects to {self.quote(location)}", "Correct baseURL.")

    def recover(self, exchange: HttpExchange, complaint: str, body: Json) -> str:
        """Return where to try again at once, after a redirect or a refused field. Raise for anything else."""
        status = exchange.status
        if status < 400:
            return self.redirected(exchange)
        if status in (400, 422) and not re.search(r"too (?:large|long|many)|exceed|maximum|at most", complaint):
            for field in DISPENSABLE_FIELDS:
                if field in body and re.search(rf"\b{field}\b", complaint):
                    self.refused.add(field)
                    return exchange.request.full_url
        kind: ModelFailure = "transient" if status in TRANSIENT_STATUSES else "provider"
        if status == 402 or (status < 500 and QUOTA.search(complaint) and not re.search(r"(?i)rate.?limit", complaint)):
            kind = "quota"
        message = dig(first_object(complaint)[0], "error", "message", default=complaint)
        cause = f"{self.model.provider} answered {status}: {self.quote(message)}"
        raise ModelProblem(kind, cause, STATUS_REMEDIES.get(status, ""), retry_after(exchange.headers))

    async def receive(self, exchange: HttpExchange, completion: Completion, preview: Preview | None) -> None:
        if "event-stream" not in exchange.headers.get("Content-Type", ""):
            completion.add(await exchange.body(MAX_ANSWER_BYTES))
            return
        stream, size, shown = EventStream(), 0, 0
        while (chunk := await exchange.chunk()) is not None:
            size += len(chunk)
            if size > MAX_ANSWER_BYTES:
                raise FormatProblem(f"the answer is larger than {MAX_ANSWER_BYTES:,} bytes")
            for data in stream.feed(chunk):
                if data.strip() == "[DONE]":
                    return
                completion.add(data)
            if preview and shown < completion.length < MAX_PREVIEW_CHARS:
                shown = completion.length
                preview("".join(completion.pieces))
        if not completion.finish:
            raise ModelProblem("truncated", "the endpoint's stream ended before its answer did")


# ======================================================================================================================
# Part: OpenCode
#
# The only part that knows how OpenCode 1.x and 2.x differ, or what their paths, events, tool arguments and tables are
# called. `HostConfig` reads the configuration files as each major would. A `Host` (`HostOne` or `HostTwo`) talks to a
# running server over a `Link`, which is the relay plugin or HTTP. It turns what it hears into neutral `Event`s, and
# each permission `Request` into one `Action`. `private_server` starts an isolated OpenCode for model calls outside a
# conversation.
#
# What must stay true: an action is what will really run, checked against the request's own patterns, and else it
# carries a doubt; the only answer that we ever send is `once`; names are those of 1.x everywhere outside this part.
# ======================================================================================================================


# ---- OpenCode's names for things -------------------------------------------------------------------------------------

NAMES_IN_2 = {"bash": "shell", "task": "subagent"}
NAMES_IN_1 = {new: old for old, new in NAMES_IN_2.items()}  # ours are those of 1.x
EDIT_TOOLS = ("edit", "write", "patch", "apply_patch", "multiedit")
BUILT_IN_PERMISSIONS = frozenset(
    "bash edit read glob grep list task skill lsp question webfetch websearch codesearch todowrite todoread "
    "external_directory doom_loop plan_enter plan_exit execute browser".split()
)


def neutral_name(name: str) -> str:
    """Return our name for a tool or a permission, which is that of 1.x."""
    return NAMES_IN_1.get(name, name)


# ---- Agent files -----------------------------------------------------------------------------------------------------

# An anchor such as &base, with its name in group 1, or a standard tag such as !!str.
YAML_PROPERTY = regex(r"(?:&([^\s,\[\]{}]+)|!!(?:str|map|seq|bool|int|float|null))(?![^\s,\]}])")
# An alias such as *base.
YAML_ALIAS = regex(r"\*([^\s,\[\]{}]*)")
YAML_UNPRINTABLE = regex(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f]")
MAX_ALIASED_VALUES = 100000
# A top-level value that holds a colon and has no quotes, such as "description: Use it for: tests".
BARE_COLON = regex(r"""(?m)^([A-Za-z_]\w*)[ \t]*:[ \t]*(?![ \t"'])(.*:.*)$""")
# Any line that looks as if it opens rules, such as "permission:" or "- 'Tools' :".
RULE_KEY = regex(r"(?mi)^[ \t-]*[\"']?(?:permissions?|tools)[\"']?[ \t]*:")
# A line that surely does, and is no prose: "permission:" alone, or followed by {, ask or deny.
WRITTEN_RULE = regex(r"(?m)^[ \t-]*(?:permissions?|tools):(?:\s*$|\s*(?:\{|ask$|deny$))")
KEYS_OF_2 = ("permissions", "request", "system", "disabled")  # these rule out the 1.x keys
THEME_COLOURS = "primary|secondary|accent|success|warning|error|info"
# For each field of an agent's header, whether OpenCode accepts a value.
AGENT_FIELDS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("description", "variant"), lambda value: isinstance(value, str)),
    **dict.fromkeys(("hidden", "disable"), lambda value: isinstance(value, bool)),
    **dict.fromkeys(("temperature", "top_p"), lambda value: type(value) in (int, float)),
    **dict.fromkeys(("steps", "maxSteps"), lambda value: type(value) is int and value > 0),
    "mode": lambda value: value in ("subagent", "primary", "all"),
    "color": lambda value: isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}|" + THEME_COLOURS, value),
    "tools": lambda value: isinstance(value, dict),
}


class AgentYamlReader(YamlReader):
    """Reads YAML as OpenCode does: with anchors, merge keys and standard tags, and tabs that count for nothing."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.anchors: Json = {}  # the value of each anchor so far
        self.aliased = 0  # how many values the aliases have repeated
        if found := YAML_UNPRINTABLE.search(self.text):
            self.position = found.start()
            self.fail("a control character is not allowed")

    def column(self, before: str) -> int:
        return len(before) if before.strip() else len(before.partition("\t")[0])

    def anchored(self, read: Callable[[], Any]) -> Any:
        """Step over any anchors and tags, `read` the value behind them, and remember it under each anchor."""
        start = self.position
        names = []
        self.take(YAML_GAP)
        while found := self.take(YAML_PROPERTY):
            names.append(found[1])
            start = self.position
            self.take(YAML_GAP)
        self.position = start
        value = read()
        self.anchors.update(dict.fromkeys(filter(None, names), value))
        return value

    def block(self, parent: int, path: YamlPath, under_key: bool) -> Any:
        return self.anchored(functools.partial(super().block, parent, path, under_key))

    def inline(self, parent: int, path: YamlPath, flow: bool) -> Any:
        def read() -> Any:
            self.take(YAML_GAP)
            alias = self.take(YAML_ALIAS)
            if not alias:
                return YamlReader.inline(self, parent, path, flow)
            if alias[1] not in self.anchors:
                self.fail(f"{alias[0]} names no anchor; put it in quotes")
            self.count(self.anchors[alias[1]])
            return self.anchors[alias[1]]

        return self.anchored(read)

    def count(self, value: Any) -> None:
        """Count the values that an alias repeats, since aliases of aliases can make a small file huge."""
        self.aliased += 1
        if self.aliased > MAX_ALIASED_VALUES:
            self.fail("its aliases repeat too much")
        if isinstance(value, dict):
            value = list(value.values())
        if isinstance(value, list):
            for item in value:
                self.count(item)

    def check_key(self, key: str, entries: Json) -> None:
        if key in entries:
            self.fail(f"the key {key} appears twice")

    def merged(self, entries: Json) -> Json:
        """Resolve the merge key `<<`. A key keeps its first position, and a value written out beats a merged one."""
        result: Json = {}
        for key, value in entries.items():
            if key != "<<":
                result[key] = value
                continue
            sources = value if isinstance(value, list) else [value]
            for source in sources:
                if not isinstance(source, dict):
                    self.fail("<< must name a mapping")
                for name, inherited in source.items():
                    result.setdefault(name, inherited)
        return result

    def mapping(self, column: int, path: YamlPath) -> Json:
        return self.merged(super().mapping(column, path))

    def flow(self, path: YamlPath) -> Any:
        value = super().flow(path)
        return self.merged(value) if isinstance(value, dict) else value

    def flow_entry(self, path: YamlPath, entries: Json) -> None:
        key = str(self.inline(-1, (*path, ""), True))
        self.check_key(key, entries)
        value = None
        if self.flow_peek() == ":":
            self.position += 1
            if self.flow_peek() not in ",}":
                value = self.inline(-1, (*path, key), True)
        entries[key] = value


def split_agent_file(text: str) -> tuple[Json, str]:
    """Split an agent's Markdown file into its header and its prompt."""
    # The groups are the rest of the opening line, and the header, which need not be closed.
    found = re.match(r"(?s)---(?!-)([^\n]*)(.*?)(?:\n---|\Z)", tidy(text))
    if not found:
        return {}, tidy(text)
    if found[1].strip().lower() not in ("", "yaml", "yml", "json"):
        raise FormatProblem("line 1: nothing may follow ---")
    header = AgentYamlReader(found[2]).document()
    if not isinstance(header, dict):
        header = {}
    return header, found.string[found.end() :]


def with_colons_quoted(text: str) -> str:
    """Turn each header value that holds a colon into a block of text, as OpenCode does for its second try.

    That also changes the header's line ends.
    """
    found = re.match(r"(?s)---\r?\n(.*?)\r?\n---", text)
    if not found:
        return text
    header = BARE_COLON.sub(r"\1: |-\n  \2", tidy(found[1]))
    return text.replace(found[1], header, 1)


def parse_agent_file(text: str, major: int) -> tuple[Json, str, str]:
    """Return an agent file's header, its prompt, and why the agent runs without the file's rules, if it does."""
    try:
        header, body = split_agent_file(text)
    except FormatProblem as problem:
        # 1.x remembers a text that is not YAML as having no front matter, so a second try works only once.
        cause = str(problem) if major == 1 and RULE_KEY.search(text) else ""
        second_try = text.removeprefix("\ufeff") if major == 2 else text
        try:
            header, body = split_agent_file(with_colons_quoted(second_try))
        except FormatProblem:
            if major == 2:
                raise problem from None
            return {}, text, cause
        if cause:
            cause = f"from its second project or reload on: {cause}"
        return header, body, cause
    above, closed, _ = tidy(text).rpartition("\n---")
    misplaced = not header and closed and "```" not in above and WRITTEN_RULE.search(above)
    if misplaced:
        return header, body, "the file must open with a line of --- and then `key: value` lines"
    return header, body, ""


def unread_keys(header: Json, major: int) -> list[str]:
    """List the keys of a header that were meant as rules, and that this major takes for something else."""
    read = {"permissions"} if major == 2 and header.keys() & KEYS_OF_2 else {"permission", "tools"}
    meant = ("permission", "tools", "allowed-tools", "disallowedtools")

    def looks_like_rules(key: str, value: object) -> bool:
        if key in BUILT_IN_PERMISSIONS:  # as in "bash: deny", outside `permission`
            return value in EFFECTS
        return bool(difflib.get_close_matches(key.lower(), meant, n=1, cutoff=0.85))

    return [key for key, value in header.items() if value and key not in read and looks_like_rules(key, value)]


# ---- Reading OpenCode's configuration --------------------------------------------------------------------------------

# These tables are lists of rules, each written as "permission pattern action".
ENV_FILE_RULES = "read *.env ask, read *.env.* ask, read *.env.example allow"
EXPLORE_RULES = "* * deny, bash * allow, grep * allow, glob * allow, webfetch * allow, websearch * allow, read * allow"
OUTSIDE_RULES = (
    "external_directory * ask, external_directory {data}/tool-output/* allow, external_directory {tmp}/opencode/* allow"
)
# The rules that OpenCode brings, by major and agent. Those under "" hold for every agent.
DEFAULT_RULES = {
    1: {
        "": f"* * allow, doom_loop * ask, {OUTSIDE_RULES}, question * deny, plan_enter * deny, plan_exit * deny, "
        f"read * allow, {ENV_FILE_RULES}",
        "build": "question * allow, plan_enter * allow",
        "plan": "question * allow, plan_exit * allow, task general deny, external_directory {data}/plans/* allow, "
        "edit * deny, edit .opencode/plans/*.md allow",
        "general": "todowrite * deny",
        "explore": f"{EXPLORE_RULES}, list * allow, {OUTSIDE_RULES}",
    },
    2: {
        "": f"* * allow, {ENV_FILE_RULES}",
        "build": "question * allow",
        "plan": "question * allow, edit * deny, edit {home}/.opencode/plan/* allow",
        "general": "question * deny, task * deny",
        "explore": f"{EXPLORE_RULES}, {ENV_FILE_RULES}, task * deny, external_directory * allow",
    },
}
AGENT_SECTIONS = ("agent", "mode", "agents")
# The permissions for which 1.x takes only a plain allow, ask or deny.
WITHOUT_PATTERNS_IN_1 = ("todowrite", "question", "webfetch", "websearch", "doom_loop")
EDIT_ALIASES = ("write", "patch", "apply_patch")
ONLY_IN_1 = " (1.x only)"  # marks a name that matches nothing in a list of rules
SUBSTITUTION = regex(r"\{(env|file):([^{}\n]+)\}")  # {env:NAME} or {file:PATH}
ConfigScope = Literal["global", "project", "environment"]


class Document(NamedTuple):
    """One source of OpenCode's configuration. A Markdown agent is given the shape of a JSON file."""

    path: str
    data: Json
    scope: ConfigScope
    fault: str = ""  # why OpenCode passes over it
    ignored: str = ""  # why its agent loads without rules that it holds
    agent: str = ""  # the one that a Markdown file defines


def project_config_folders(directory: str, major: int) -> list[str]:
    """List the folders in which OpenCode looks for a project's configuration, from the outermost to `directory`."""
    if not directory or os.environ.get("OPENCODE_DISABLE_PROJECT_CONFIG", "").lower() in ("1", "true"):
        return []
    root = project_root(directory)
    stops_at_root = major == 1 and os.path.lexists(root + "/.git")
    return ancestors(directory, root if stops_at_root else "/")


def config_sources(directory: str, major: int) -> Iterator[tuple[str, ConfigScope]]:
    """Yield what OpenCode reads, weakest first, each with its scope. A final slash marks a folder of agents."""
    extra = os.environ.get("OPENCODE_CONFIG_DIR")
    explicit = os.environ.get("OPENCODE_CONFIG")
    own = extra if extra and major == 2 else user_folder()
    personal = [os.path.join(home(), ".opencode")]
    if extra:
        personal.append(extra)
    above = project_config_folders(directory, major)
    hidden = [os.path.join(folder, ".opencode") for folder in above]
    if major == 1:
        hidden = list(dict.fromkeys([*reversed(hidden), *personal]))  # here the nearest .opencode is the weakest
    own_names = ("config.json", *CONFIG_NAMES) if major == 1 else (*CONFIG_NAMES, "")
    for name in own_names:
        yield os.path.join(own, name), "global"
    if explicit:
        yield explicit, "global"
    for folder in above:
        if folder != own:
            for name in CONFIG_NAMES:
                yield os.path.join(folder, name), "project"
    if major == 1:
        yield os.path.join(own, ""), "global"
    for folder in hidden:
        scope: ConfigScope = "global" if folder in personal else "project"
        for name in (*CONFIG_NAMES, ""):
            yield os.path.join(folder, name), scope


def substitute(text: str, folder: str, with_files: bool) -> str:
    """Resolve {env:NAME}, and {file:PATH} where the values themselves are wanted."""

    def value(found: re.Match[str]) -> str:
        if found[1] == "env":
            return os.environ.get(found[2], "")
        path = os.path.join(folder, os.path.expanduser(found[2]))
        if with_files and os.path.isfile(path):
            return json.dumps(read_text(path).strip())[1:-1]  # escaped, as it stands inside a JSON string
        return found[0]

    return SUBSTITUTION.sub(value, text)


def markdown_files(folder: str, nested: bool) -> list[str]:
    """List the Markdown files in a folder. Like OpenCode, follow links to folders, which people use to share agents."""
    paths = []
    seen = set()  # links may go in a circle
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real not in seen:
            paths += [os.path.join(parent, name) for name in names if name.endswith(".md")]
        if real in seen or not nested:
            folders.clear()
        seen.add(real)
    return sorted(paths)


def markdown_agents(folder: str, scope: ConfigScope, major: int) -> Iterator[Document]:
    """Yield a document for each agent file under a configuration folder. One that OpenCode passes over has a fault."""
    for kind in ("agent", "agents", "mode", "modes"):
        base = os.path.join(folder, kind)
        for path in markdown_files(base, nested=kind.startswith("agent")):
            name = path[len(base) + 1 : -len(".md")]
            try:
                header, body, ignored = parse_file(path, functools.partial(parse_agent_file, major=major))
            except (FormatProblem, OSError) as error:
                yield Document(path, {}, scope, explain(error), agent=name)
                continue
            unread = unread_keys(header, major)
            if unread and not ignored:
                ignored = f"OpenCode {major}.x does not read {', '.join(unread)} here"
            if major == 1:
                name = str(header.get("name") or name)
                header.pop("permissions", None)
            elif header.keys() & KEYS_OF_2:
                header = {key: value for key, value in header.items() if key not in ("permission", "tools")}
            data = {"agent": {name: {**header, "prompt": body.strip()}}}
            document = Document(path, data, scope, "", ignored, name)
            fault = agent_fault(document, header, major)
            if fault and major == 1 and kind.startswith("agent"):
                raise FormatProblem(fault, "OpenCode 1.x refuses this file.")
            if fault:
                document = Document(path, {}, scope, fault, agent=name)
            yield document


def agent_fault(document: Document, header: Json, major: int) -> str:
    """Say why OpenCode rejects an agent file, or return "" if it does not. One bad value costs the whole file."""
    if major == 2 and header.keys() & KEYS_OF_2:
        wrong = [] if isinstance(header.get("permissions", []), list) else ["permissions"]
    else:
        wrong = [key for key, fits in AGENT_FIELDS.items() if key in header and not fits(header[key])]
    if wrong:
        return f"{tilde(document.path)}: {wrong[0]} cannot be {one_line(json.dumps(header[wrong[0]]), 40)}"
    try:
        return next(iter(HostConfig([document], major).skipped), "")
    except FormatProblem as problem:
        return problem.cause


def read_documents(directory: str, major: int, drafts: Mapping[str, str] | None = None) -> list[Document]:
    """Read OpenCode's configuration, weakest first.

    `drafts` are texts that stand in for files, by path. With no directory, only the user's own is read, and {file:…} is
    resolved.
    """

    def parse(path: str, text: str) -> Json:
        return parse_file(path, parse_json_object, substitute(text, os.path.dirname(path), with_files=not directory))

    documents: list[Document] = []
    for path, scope in config_sources(directory, major):
        if path.endswith("/"):
            documents += markdown_agents(path, scope, major)
        elif path in (drafts or ()) or os.path.isfile(path):
            documents.append(Document(path, parse(path, dig(drafts, path) or read_text(path)), scope))
    content, permission = "OPENCODE_CONFIG_CONTENT", "OPENCODE_PERMISSION"
    if os.environ.get(content):
        documents.append(Document(content, parse(content, os.environ[content]), "environment"))
    if os.environ.get(permission) and major == 1:
        documents.append(Document(permission, {"permission": parse(permission, os.environ[permission])}, "environment"))
    return documents


def merge_deep(base: Any, over: Any) -> Any:
    """Lay one value over another as 1.x merges files: a key that is set again keeps its first position."""
    if not isinstance(base, dict) or not isinstance(over, dict):
        return over
    return {**base, **{key: merge_deep(base.get(key), value) for key, value in over.items()}}


def default_rules(major: int, agent: str) -> list[Rule]:
    """Return the rules that OpenCode itself gives an agent, with this machine's folders filled in."""
    defaults = DEFAULT_RULES[major]
    places = {"data": xdg("data", "opencode"), "home": home(), "tmp": os.environ.get("TMPDIR", "/tmp")}
    rules = []
    for key in ("", agent):
        if key in defaults:
            for entry in defaults[key].split(", "):
                name, pattern, action = entry.split()
                rules.append(Rule(name, pattern.format(**places), action))
    return rules


class HostConfig:
    """The permission rules that one major of OpenCode derives from its documents.

    They are derived at construction, so a file that 1.x would refuse raises then. `skipped` says what 2.x would drop.
    """

    def __init__(self, documents: Sequence[Document], major: int) -> None:
        self.documents = documents
        self.major = major
        self.skipped = [document.fault for document in documents if document.fault]  # `refuse` adds to these
        self.rulesets: dict[str, Ruleset] = {}  # by agent, made on first use
        self.agents: dict[str, None] = {}  # the names of the user's agents, as a set that keeps its order
        for document in documents:
            for section in AGENT_SECTIONS:
                if isinstance(document.data.get(section), dict):
                    self.agents.update(dict.fromkeys(document.data[section]))
        self.own_rules = {agent: self.derive(agent) for agent in ("", *self.agents)}

    def refuse(self, document: Document, place: Sequence[Any], cause: str) -> None:
        """Treat a bad entry as OpenCode does: 1.x refuses the whole file, and 2.x skips the entry."""
        message = f"{tilde(document.path)}: {'.'.join(map(str, place))} {cause}"
        if self.major == 1:
            raise FormatProblem(message, "OpenCode 1.x refuses this file.")
        self.skipped.append(message)

    def blocks(self, agent: str) -> list[tuple[Document, tuple[str, ...]]]:
        """List each document and place that has settings for an agent. For "", that is the top of each document."""
        places = [(section, agent) for section in AGENT_SECTIONS] if agent else [()]
        blocks: list[tuple[Document, tuple[str, ...]]] = []
        for document in self.documents:
            blocks += [(document, place) for place in places if isinstance(dig(document.data, *place), dict)]
        return blocks

    def agent_value(self, agent: str, *keys: str) -> tuple[Any, Document | None]:
        """Return the strongest value that an agent has under any of these keys, and the document that gives it."""
        for document, place in reversed(self.blocks(agent)):
            for key in reversed(keys):
                value = dig(document.data, *place, key)
                if value is not None:
                    return value, document
        return None, None

    def tool_map(self, document: Document, place: tuple[str, ...]) -> Json:
        """Read the legacy `tools` switches, as a rule for each tool."""
        tools = dig(document.data, *place, "tools", default={})
        if not isinstance(tools, dict):
            self.refuse(document, (*place, "tools"), "must map each tool to true or false")
            return {}
        rules = {}
        for tool, on in tools.items():
            name = "edit" if tool in ("write", "patch") else tool
            where = (*place, "tools", tool)
            if isinstance(on, bool):
                rules[tool] = Rule(name, "*", "allow" if on else "deny", document.path, where)
            else:
                self.refuse(document, where, "must be true or false")
        return rules

    def permission_map(self, document: Document, place: tuple[str, ...]) -> Json:
        """Read `permission`, the syntax of 1.x, as the same tree with a Rule in place of each action."""

        def convert(value: Any, keys: tuple[str, ...]) -> Any:
            where = (*place, "permission", *keys)
            deepest = 1 if self.major == 1 and dig(keys, 0) in WITHOUT_PATTERNS_IN_1 else 2
            if isinstance(value, dict) and len(keys) < deepest:
                converted = {key: convert(inner, (*keys, key)) for key, inner in value.items()}
                return {key: inner for key, inner in converted.items() if inner is not None}
            if value not in EFFECTS:
                self.refuse(document, where, f"must be allow, ask or deny, not {one_line(json.dumps(value), 40)}")
                return None
            return Rule(dig(keys, 0, default="*"), dig(keys, 1, default="*"), value, document.path, where)

        rules = convert(dig(document.data, *place).get("permission", {}), ()) or {}
        return {"*": rules} if isinstance(rules, Rule) else rules

    def permission_list(self, document: Document, place: tuple[str, ...]) -> Iterator[Rule]:
        """Read `permissions`, the syntax of 2.x."""
        entries = dig(document.data, *place, "permissions", default=[])
        if not isinstance(entries, list):
            self.refuse(document, (*place, "permissions"), "must be a list of rules")
            return
        for index, entry in enumerate(entries):
            action, resource, effect = (dig(entry, key) for key in ("action", "resource", "effect"))
            if isinstance(action, str) and isinstance(resource, str) and effect in EFFECTS:
                name = action + ONLY_IN_1 if action in NAMES_IN_2 else action
                yield Rule(name, resource, effect, document.path, (*place, "permissions", index))
            else:
                self.refuse(document, (*place, "permissions", index), "needs an action, a resource and an effect")

    def derive(self, agent: str) -> list[Rule]:
        """Work out the rules that the user wrote for one agent, or with "" for all, in this major's order."""
        rules = self.merged_rules(agent) if self.major == 1 else self.chained_rules(agent)
        return [self.expand(rule) for rule in rules]

    def merged_rules(self, agent: str) -> list[Rule]:
        """Combine rules as 1.x does: merge the files key by key, `permission` over `tools`, and `mode` over `agent`."""
        layers: dict[str, Json] = {"tools": {}, "permission": {}, "agent": {}, "mode": {}}
        for document, place in self.blocks(agent):
            if "permissions" in dig(document.data, *place):
                self.refuse(document, (*place, "permissions"), "is a list of rules, which only OpenCode 2.x reads")
            if "agents" in place[:1]:
                continue
            switches = self.tool_map(document, place)
            mapped = self.permission_map(document, place)
            if agent:
                layers = merge_deep(layers, {place[0]: {**by_permission(switches), **mapped}})
            else:
                layers = merge_deep(layers, {"tools": switches, "permission": mapped})
        layers["tools"] = by_permission(layers["tools"])
        return flat_rules(functools.reduce(merge_deep, layers.values()))

    def chained_rules(self, agent: str) -> list[Rule]:
        """Combine rules as 2.x does: convert each file by itself, and put its rules behind those of the file before."""
        rules: list[Rule] = []
        blocks = {id(document): (document, place) for document, place in self.blocks(agent)}  # one counts in a file
        for document, place in blocks.values():
            skipped_before = len(self.skipped)
            own = []
            if "agents" not in place[:1]:
                switches = self.tool_map(document, place)
                mapped = self.permission_map(document, place)
                trees = [{**by_permission(switches), **mapped}] if agent else [switches, mapped]
                own = flat_rules(*trees)
                own = [rule._replace(permission="edit") if rule.permission in EDIT_ALIASES else rule for rule in own]
            if not agent or place[0] == "agents" or document.path.endswith(".md"):
                own += self.permission_list(document, place)
            if agent and len(self.skipped) > skipped_before:
                self.skipped[-1] += ", and with it the file's other rules for that agent"
            else:
                rules += own
        return rules

    def written(self, agent: str) -> list[Rule]:
        """Return the rules that the user wrote for one agent, or with "" for all."""
        return self.own_rules.get(agent, [])

    def agent_names(self) -> list[str]:
        """The user's agents, and those that OpenCode brings."""
        return list(dict.fromkeys([*self.agents, *filter(None, DEFAULT_RULES[self.major])]))

    def takes_patterns(self, permission: str) -> bool:
        return self.major == 2 or permission not in WITHOUT_PATTERNS_IN_1

    @property
    def keeps_todos(self) -> bool:
        """Whether agents have a todo list, which on 2.x is an experiment that must be switched on."""
        return self.major == 1 or any(dig(document.data, "experimental", "todo") for document in self.documents)

    @property
    def saves_grants(self) -> bool:
        """Whether the answer `always` outlasts the session."""
        return self.major == 2

    @property
    def matches_outside_edits_absolutely(self) -> bool:
        """Whether an edit outside the project is matched by its absolute path. 1.x uses the relative one."""
        return self.major == 2

    def expand(self, rule: Rule) -> Rule:
        """Give a rule our name for its permission, and expand a leading ~ or $HOME, which 2.x does only in paths."""
        if self.major == 2:
            rule = rule._replace(permission=neutral_name(rule.permission))
            if rule.permission not in ("external_directory", "read", "edit"):
                return rule
        found = re.match(r"(?:~|\$HOME)(?=/|$)", rule.pattern)
        if not found:
            return rule
        return rule._replace(pattern=home() + rule.pattern[found.end() :])

    def ruleset(self, agent: str = "build") -> Ruleset:
        """Return an agent's rules: OpenCode's own, then the user's for all agents, then the user's for this one."""
        if agent not in self.rulesets:
            rules = default_rules(self.major, agent) + self.written("") + self.written(agent)
            # 1.x lets every agent read its saved tool output, unless a rule denies that very pattern.
            own_output = ("external_directory", f"{xdg('data', 'opencode')}/tool-output/*")
            if self.major == 1 and not any(rule[:3] == (*own_output, "deny") for rule in rules):
                rules.append(Rule(*own_output, "allow"))
            self.rulesets[agent] = Ruleset(rules)
        return self.rulesets[agent]


def by_permission(switches: Json) -> Json:
    """Key the rules from `tool_map` by permission and not by tool. Of several for one permission, the last wins."""
    return {rule.permission: rule for rule in switches.values()}


def never_matches(rule: Rule) -> bool:
    """Whether a rule in the syntax of 2.x names a permission as only 1.x does."""
    return rule.permission.endswith(ONLY_IN_1)


def permission_of(tool: str) -> str:
    """The permission under which either major asks about a tool."""
    return "edit" if tool in EDIT_TOOLS else neutral_name(tool)


def permission_meant_by(name: str) -> str:
    """Guess the permission that a rule's author meant by a name such as `edits` or `write`, or return ""."""
    if name in BUILT_IN_PERMISSIONS or "*" in name:
        return ""
    if name in EDIT_TOOLS:
        return "edit"
    close = difflib.get_close_matches(name.lower(), BUILT_IN_PERMISSIONS, n=1, cutoff=0.88)
    return close[0] if close else ""


def users_agents() -> HostConfig:
    """Read the agents in the user's own files, for either major: 1.x looks in more places, and 2.x is more lenient."""
    return HostConfig(read_documents("", 1), 2)


def flat_rules(*trees: Json) -> list[Rule]:
    """Flatten trees of rules, in the order in which JavaScript keeps an object's keys: whole numbers first."""

    def rank(key: str) -> float:
        if re.fullmatch(r"0|[1-9][0-9]{0,8}", str(key)):
            return float(key)
        return UNLIMITED  # the others keep their order

    rules: list[Rule] = []
    for tree in trees:
        for key in sorted(tree, key=rank):
            if isinstance(tree[key], Rule):
                rules.append(tree[key])
            else:
                rules += flat_rules(tree[key])
    return rules


def last_seen_major() -> int:
    """Return the major that we last ran with, or 0. It is saved so that cron needs no OpenCode to know it."""
    try:
        return int(read_text(state_folder("major")))
    except (OSError, ValueError, Problem):
        return 0


def note_major(major: int) -> None:
    if major != last_seen_major():
        with contextlib.suppress(OSError):
            write_file(state_folder("major"), str(major), 0o600)


def uses_rule_lists(data: Json) -> bool:
    """Whether a file has rules in the syntax of 2.x."""
    agents = data.get("agents")
    blocks = [data]
    if isinstance(agents, dict):
        blocks += agents.values()
    return any(isinstance(dig(block, "permissions"), list) for block in blocks)


def load_host_config(directory: str, major: int = 0, likely: Callable[[], int] = last_seen_major) -> HostConfig:
    """Read a directory's configuration as one major would.

    If none is given, it is 2 where the files use that syntax, else the `likely` one, else 2.
    """
    documents = read_documents(directory, major or 2)
    if not major:
        if any(uses_rule_lists(document.data) for document in documents):
            return HostConfig(documents, 2)
        major = likely() or 2
        if major != 2:
            documents = read_documents(directory, major)
    return HostConfig(documents, major)


def strongest_file(documents: Sequence[Document]) -> str | None:
    """Return the path of the last JSON file that has rules, else of the last JSON file, if there is any."""
    files = [document for document in documents if not document.path.endswith(".md")]
    if not files:
        return None
    with_rules = [document for document in files if {"permission", "permissions"} & set(document.data)]
    return (with_rules or files)[-1].path


def config_file(config: HostConfig, scope: str) -> str | None:
    """Return the file of this scope in which a new rule belongs, if there is one."""
    return strongest_file([document for document in config.documents if document.scope == scope])


def ignored_rules(config: HostConfig) -> Iterator[tuple[str, str, str]]:
    """Yield the file, the agent and the cause, wherever an agent runs without rules that were written for it."""
    for document in config.documents:
        runs_anyway = document.agent and (
            document.agent in config.agents or document.agent in DEFAULT_RULES[config.major]
        )
        if document.ignored or (document.fault and runs_anyway):
            yield document.path, document.agent, document.ignored or document.fault
    for agent in config.agents:
        for document, place in config.blocks(agent):
            key = "permission" if place[0] == "agents" else "permissions"
            if not document.agent and dig(document.data, *place, key):
                yield document.path, agent, f"OpenCode does not read {key} under {place[0]}"


# ---- Writing a rule into OpenCode's configuration --------------------------------------------------------------------


def agent_of(rule: Rule) -> str:
    """Return the agent for which a rule was written, or "" if it is for all."""
    return str(rule.place[1]) if rule.place and rule.place[0] in AGENT_SECTIONS else ""


def list_entry(permission: str, pattern: str) -> Json:
    """Write a rule that allows a pattern, in the syntax of 2.x."""
    return {"action": NAMES_IN_2.get(permission, permission), "resource": pattern, "effect": "allow"}


def rule_block(rule: Rule | None) -> tuple[Any, ...]:
    """The keys of the object that holds a rule's `permission` or `permissions`."""
    return rule.place[:2] if rule and agent_of(rule) else ()


def edits_that_allow(text: str, permission: str, pattern: str, after: Rule | None) -> Iterator[tuple[str, str]]:
    """Yield ways to add an allow rule to a file, behind `after` or else behind all the file's own rules.

    Each is the file's new text, and the entry as it stands there.
    """
    block = rule_block(after)
    for depth, key in enumerate(block):
        if dig(parse_json_object(text), *block[: depth + 1]) is None:
            text = json_insert(text, block[:depth], key, {})
    if block[:1] == ("agents",) and dig(parse_json_object(text), *block, "permissions") is None:
        text = json_insert(text, block, "permissions", [])
    data = parse_json_object(text)
    within = after.place[len(block) :] if after else ()  # as ("permission", "bash", "git *") or ("permissions", 3)
    has_list = isinstance(dig(data, *block, "permissions"), list)
    if dig(within, 0) == "permissions" or (not within and has_list):
        entry = list_entry(permission, pattern)
        edited = json_insert(text, (*block, "permissions"), None, entry, dig(within, 1))
        yield edited, json.dumps(entry, ensure_ascii=False)
        return
    top = (*block, "permission")
    rules = dig(data, *top)
    name = permission
    if isinstance(rules, dict) and NAMES_IN_2.get(permission) in rules:  # the file says shell for bash
        name = NAMES_IN_2[permission]
    line = f'{json.dumps(pattern, ensure_ascii=False)}: "allow"'
    if not isinstance(rules, dict) or name not in rules:
        # On 1.x a map replaces the plain "ask" of a weaker file, and must then say it again.
        for patterns in ({pattern: "allow"}, {"*": "ask", pattern: "allow"}):
            if rules is None:
                yield json_insert(text, block, "permission", {name: patterns}), line
            elif isinstance(rules, dict):
                yield json_insert(text, top, name, patterns, dig(within, 1)), line
            else:
                yield json_replace(text, top, {"*": rules, name: patterns}), line
    elif not isinstance(rules[name], dict):
        yield json_replace(text, (*top, name), {"*": rules[name], pattern: "allow"}), line
    elif pattern in rules[name]:
        yield json_replace(text, (*top, name, pattern), "allow"), line
    else:
        yield json_insert(text, (*top, name), pattern, "allow", dig(within, 2)), line


def key_that_allows(permission: str, pattern: str, after: Rule) -> str:
    """Name the key at which a rule for this pattern would stand, in the syntax of the rule that decides it now."""
    block = rule_block(after)
    if dig(after.place, len(block)) == "permissions":
        key = f"permissions[{json.dumps(list_entry(permission, pattern))}]"
    else:
        key = f"permission.{permission}[{json.dumps(pattern)}]"
    return ".".join((*block, key))


# ---- What a host tells us --------------------------------------------------------------------------------------------


class SessionInfo(NamedTuple):
    """What OpenCode tells of a session. A subagent's has a parent, and `rules` come on top of its agent's."""

    id: str
    parent: str = ""
    title: str = ""
    directory: str = ""
    agent: str = ""
    model: Model | None = None
    owner: str = ""  # set on the sessions that we open for our own model calls
    rules: Sequence[Rule] = ()


class Request(NamedTuple):
    """A request for a permission, as OpenCode states it. What would really run is its `Action`."""

    id: str
    session: str
    permission: str
    patterns: Sequence[str]
    always: Sequence[str] = ()  # the patterns that the answer `always` would allow
    message: str = ""  # the id of the message that holds the tool call
    call: str = ""  # the id of that call
    command: str = ""  # the whole shell command, which only 1.x tells
    diff: str = ""


class ToolCall(NamedTuple):
    """One call of a tool by the agent, under the tool's name in 1.x."""

    id: str
    name: str
    input: Json
    status: Literal["running", "completed", "error"] = "running"
    output: str = ""
    metadata: Json = {}


Role = Literal["user", "agent", "ours", "host"]  # ours is a reminder or advice, and host is OpenCode itself


class Message(NamedTuple):
    """One message of a session. Each step of the agent is a message of its own."""

    id: str
    role: Role
    text: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    done: bool = True
    finish: str = ""  # how the agent's step ended, such as "tool-calls" when it goes on


class Todo(NamedTuple):
    """One item of the agent's todo list."""

    content: str
    status: str


# What can happen in a session. Beside each kind stand the fields of Event that it fills.
EventKind = Literal[
    "session",  # it was created or changed: info
    "agent",  # another agent or model was chosen: text, model
    "title",  # text
    "deleted",
    "moved",  # to another directory
    "prompt",  # the user spoke: id, text
    "started",  # a run began
    "step",  # a model call began: text (the agent), model
    "stepped",  # it ended: text (how it finished), usage
    "ended",  # the run is over
    "interrupted",
    "failed",  # text, flag (over quota)
    "retrying",  # the same
    "compacting",  # flag (it begins)
    "goal",  # flag (/goal is active)
    "delta",  # a piece of an answer: text
    "result",  # a tool call ended: call
    "todos",  # todos
    "asked",  # a permission request: id, request
    "replied",  # id, text (once, always or reject)
    "question",  # id, text
    "answered",  # id, text
    "panel",  # a message from the TUI plugin: text
    "reconfigured",
    "lost",  # heard only by a chat of ours: text (why the server is gone)
    "spent",  # heard only by a chat of ours: its steps are used up
]


class Event(NamedTuple):
    """Something that happened in a session, in the same form for both majors."""

    kind: EventKind
    session: str = ""
    id: str = ""
    text: str = ""
    flag: bool = False
    info: SessionInfo | None = None
    model: Model | None = None
    usage: Usage = Usage()
    call: ToolCall | None = None
    request: Request | None = None
    todos: Sequence[Todo] = ()
    at: float = 0  # none when we learned of it by catching up


def read_usage(record: Json) -> Usage:
    """Read the tokens and cost of a step. Cached tokens count as input, and reasoning as output."""

    def tokens(*path: str) -> int:
        return int(dig(record, "tokens", *path, default=0))

    read = tokens("input") + tokens("cache", "read") + tokens("cache", "write")
    return Usage(read, tokens("output") + tokens("reasoning"), record.get("cost"))


def read_model(record: Any) -> Model | None:
    if not dig(record, "providerID"):
        return None
    variant = dig(record, "variant", default="")
    if variant == "default":
        variant = ""
    return Model(record["providerID"], record.get("modelID") or record["id"], variant)


def read_todos(records: Any) -> list[Todo]:
    return [Todo(str(dig(todo, "content", default="")), str(dig(todo, "status", default=""))) for todo in records or ()]


def call_status(state: Json) -> Literal["running", "completed", "error"]:
    """Reduce a call's state to our three. Those that both majors have before a call runs count as running."""
    if state["status"] == "completed":
        return "completed"
    return "error" if state["status"] == "error" else "running"


def failure_event(kind: EventKind, session: str, message: object, status: object = None) -> Event:
    return Event(kind, session, text=str(message), flag=status == 402 or bool(QUOTA.search(str(message))))


def flat_answers(answers: Iterable[Any]) -> str:
    """Join the person's answers to a set of questions into one text."""
    texts = []
    for answer in answers:
        if isinstance(answer, list):  # several choices for one question
            texts.append(", ".join(map(str, answer)))
        else:
            texts.append(str(answer))
    return "; ".join(texts)


def answer_to_question(question: str, answer: str) -> str:
    """Word the person's answer for a model, together with the question that it answers."""
    shortened = one_line(redact(question), 300)  # once cut or quoted, a secret may no longer be recognised
    return phrase("answer-to-question", question=json.dumps(shortened, ensure_ascii=False), answer=answer)


def utterances(messages: Iterable[Message]) -> Iterator[str]:
    """Yield what the person said in these messages: their prompts, and their answers to the agent's questions."""
    for message in messages:
        if message.role == "user":
            yield message.text
        for call in message.calls:
            if call.name == "question" and call.metadata.get("answers"):
                questions = dig(call.input, "questions", default=())
                asked = " ".join(str(dig(question, "question")) for question in questions)
                yield answer_to_question(asked, flat_answers(call.metadata["answers"]))


# ---- Actions ---------------------------------------------------------------------------------------------------------

PATH_ARGUMENTS = ("filePath", "filepath", "path", "movePath")
# The line that names a file in a patch, such as "*** Update File: a.py", or in a diff, such as "Index: a.py".
PATCHED_FILE = regex(r"^(?:\*\*\* (?:(?:Add|Update|Delete) File|Move to): |Index: )(.+)$", re.M)
# The permissions whose requests have one of the call's own arguments as their pattern.
PATTERN_IS_AN_ARGUMENT = ("grep", "glob", "webfetch", "websearch", "task", "skill")
MCP_RESOURCE_TOOLS = ("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource")
# OpenCode leaves these out of a request's patterns.
UNLISTED_COMMANDS = frozenset("cd chdir pushd popd export declare typeset local readonly unset [".split())


class Action(NamedTuple):
    """What will really run or be written if a request is approved: where, and under which agent's rules.

    The adapter builds it with `checked_action`. Every later step sees only this, never the request or the tool call.
    """

    permission: str
    patterns: Sequence[str]
    directory: str
    rules: Ruleset
    tool: str = ""
    command: str = ""  # the whole shell command
    workdir: str = ""  # where that runs, from `directory`
    paths: Sequence[str] = ()  # the files that it names other than in a command, absolute
    diff: str = ""
    arguments: Json = {}  # the tool's, where neither a command nor a diff says it all
    doubt: str = ""  # why it could not be established; no model may then approve it

    @property
    def edits(self) -> bool:
        return self.permission == "edit" or self.tool in EDIT_TOOLS

    @property
    def edits_secret(self) -> bool:
        return self.edits and any(is_secret_file(path, project_root(self.directory)) for path in self.paths)


def command_of(call: ToolCall) -> tuple[str, str]:
    """Return the command of a shell call and its working folder. For any other call both are empty."""
    command_line = call.input.get("command")
    if call.name != "bash" or not isinstance(command_line, str):
        return "", ""
    return command_line, str(call.input.get("workdir") or call.input.get("cwd") or "")


def runs_in_background(call: ToolCall) -> bool:
    return call.name == "bash" and bool(call.input.get("background"))


def is_opaque(call: ToolCall) -> bool:
    """Whether we do not know what the tool does with its arguments: a plugin's, an MCP server's, or code."""
    return call.name == "execute" or call.name not in (*EDIT_TOOLS, *BUILT_IN_PERMISSIONS)


def paths_of(call: ToolCall, directory: str) -> list[str]:
    """List the files that a call's arguments name, as absolute paths."""
    named = [call.input[key] for key in PATH_ARGUMENTS if isinstance(call.input.get(key), str)]
    named += PATCHED_FILE.findall(str(call.input.get("patchText", "")))
    return [os.path.normpath(os.path.join(directory, os.path.expanduser(name.strip()))) for name in named]


def pattern_paths(pattern: str, directory: str) -> list[str]:
    """List the files that a request's pattern may mean: 1.x counts from the project's root, and 2.x from the folder."""
    bases = (project_root(directory), directory, "/")  # outside git, the root of 1.x is /
    return [os.path.normpath(os.path.join(base, pattern)) for base in bases]


def action_of(request: Request, call: ToolCall, directory: str, rules: Ruleset) -> Action:
    """Build the action, supposing that this is the call behind the request."""
    command_line, workdir = command_of(call)
    paths = paths_of(call, directory)
    named = PATCHED_FILE.findall(request.diff)
    if request.permission in ("edit", "read", "external_directory"):
        named += request.patterns
    paths += [path for name in named for path in pattern_paths(name.strip(), directory)[:2]]
    action = Action(request.permission, request.patterns, directory, rules, call.name, command_line, workdir)
    action = action._replace(paths=list(dict.fromkeys(paths)), diff=request.diff)
    says_it_all = command_line or (action.edits and request.diff)
    if says_it_all:
        return action
    return action._replace(arguments=call.input)


def is_listed(node: Node) -> bool:
    """Whether OpenCode lists this simple command among a request's patterns."""
    only_assigns = all(SHELL_ASSIGNMENT.match(word.source) for word in node.words)
    return not only_assigns and node.words[0].source not in UNLISTED_COMMANDS


def lists_the_same_commands(command_line: str, patterns: Sequence[str]) -> bool:
    """Whether OpenCode's list of sub-commands is that of this line, word for word."""

    def listed_in(text: str) -> set[tuple[str, ...]]:
        nodes = filter(is_listed, simple_commands(ShellReader(text).read()))
        return {tuple(word.source for word in node.words) for node in nodes}

    def without_document(pattern: str) -> str:
        """2.x lists `cat <<EOF`, without the lines that would end it."""
        if "\n" in pattern:
            return pattern
        return re.sub(r"(?<!<)<<-?(?!<)\s*\S+", "</dev/null", pattern)

    try:
        in_line = listed_in(command_line)
        in_patterns: set[tuple[str, ...]] = set()
        for pattern in patterns:
            in_patterns |= listed_in(without_document(pattern))
        return in_line == in_patterns
    except FormatProblem:
        return False


def agrees(request: Request, call: ToolCall, directory: str) -> bool:
    """Whether this call could have raised the request, going by the request's own patterns."""
    permission, patterns = request.permission, request.patterns
    command_line, _ = command_of(call)
    if request.command and command_line != request.command:
        return False
    if permission == "bash":
        return bool(command_line) and all(pattern in command_line for pattern in patterns)
    paths = {spelling for path in paths_of(call, directory) for spelling in (path, os.path.realpath(path))}
    if permission in ("edit", "read"):
        tools = EDIT_TOOLS if permission == "edit" else ("read", *MCP_RESOURCE_TOOLS)
        if call.name not in tools:
            return False
        if call.name in MCP_RESOURCE_TOOLS:  # these name no file
            return True
        return all(not paths.isdisjoint(pattern_paths(pattern, directory)) for pattern in patterns)
    if permission == "external_directory" and paths:
        return all(any(inside(path, os.path.dirname(pattern)) for path in paths) for pattern in patterns)
    if permission in PATTERN_IS_AN_ARGUMENT:
        return call.name == permission and {*patterns} <= {"*", *texts_in(call.input)}
    # A plugin's tool may ask under any name and with any patterns. OpenCode's own tools ask only as above.
    is_built_in = call.name in BUILT_IN_PERMISSIONS or call.name in EDIT_TOOLS
    return not is_built_in or permission in (call.name, "external_directory", "doom_loop") or call.name == "execute"


def checked_action(request: Request, calls: Iterable[ToolCall], directory: str, rules: Ruleset) -> Action:
    """The one action that agrees with the request, from the calls that bear its call's id.

    An id proves little: some providers repeat them, and another plugin may have rewritten the call. Where no call
    agrees, or several different ones do, the action is only what the request itself says, with a doubt.
    """
    actions: list[Action] = []
    for call in calls:
        if agrees(request, call, directory):
            action = action_of(request, call, directory, rules)
            if action not in actions:
                actions.append(action)
    if len(actions) == 1:
        return actions[0]
    doubt = "several different tool calls could be behind it" if actions else "the tool call behind it was not found"
    command_line = request.command
    if not command_line and request.permission == "bash":
        command_line = "\n".join(request.patterns)
    return action_of(request, ToolCall("", "", {}), directory, rules)._replace(command=command_line, doubt=doubt)


def shell_action(command_line: str, directory: str, rules: Ruleset) -> Action:
    """Build the action for a command that was given to us directly, with no request behind it."""
    return Action("bash", (), directory, rules, "bash", command_line)


# ---- Links to a host -------------------------------------------------------------------------------------------------

PROTOCOL = 1  # of the relay's lines and the panel's messages
PANEL_PREFIX = f"{NAME}:{PROTOCOL}:"
HOST_CALL_SECONDS = 30
SILENCE_SECONDS = 30  # a stream of events that sends not even a heartbeat for this long is lost


class Route(NamedTuple):
    """One operation of OpenCode's API. Its path may have placeholders, as in /session/{id}."""

    method: str
    path: str
    member: str = ""  # the same operation on a 2.x plugin's context

    def fill(self, arguments: Json) -> tuple[str, Json | None]:
        """Return the path and the body. Arguments without a placeholder go in the body of a POST, else in the query."""
        rest = {key: value for key, value in arguments.items() if f"{{{key}}}" not in self.path}
        in_path = {key: url_parse.quote(str(value), "") for key, value in arguments.items() if key not in rest}
        path = self.path.format_map(in_path)
        if self.method == "POST":
            return path, rest
        if rest:
            path += "?" + url_parse.urlencode(rest)
        return path, None


def host_refusal(cause: str, answer: str) -> HostProblem:
    """Make the problem for an error that OpenCode answered with. Both majors name a missing session in its type."""
    kind = NoSuchSession if re.search(r"(?i)session.?not.?found|NotFoundError", answer) else HostProblem
    return kind(f"{cause}: {one_line(redact(answer))}")


class Link:
    """A way to call one OpenCode server about one directory."""

    relayed = False

    async def call(self, route: Route, arguments: Json, tail: int = 0) -> Any:
        """Make one call and return its answer. With `tail`, only that many entries from the end are needed."""
        raise NotImplementedError

    async def live_calls(self, session: str, call: str | None) -> list[Json] | None:
        """Return the unfinished tool calls with this id, or all, as every plugin has left them.

        Only a relay sees those, so any other link returns None.
        """
        return None

    def send(self, message: Json) -> None:
        """Tell the relay something. Without one, there is nobody to tell."""


class HttpLink(Link):
    """Calls a server over HTTP. It holds only the address and the headers, and connects anew for each call."""

    def __init__(self, url: str, password: str = "", directory: str = "", user: str = "") -> None:
        self.url = url.rstrip("/")
        self.password = password
        self.headers = {"x-opencode-directory": url_parse.quote(directory)} if directory else {}
        if password:
            user = user or os.environ.get("OPENCODE_SERVER_USERNAME", "opencode")
            self.headers["Authorization"] = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()

    def check(self, exchange: HttpExchange, body: bytes = b"") -> None:
        """Raise a HostProblem unless the server answered with success."""
        if exchange.status == 401:
            raise HostProblem(f"{self.url} refused the password", "Set OPENCODE_SERVER_PASSWORD to the server's.")
        if exchange.status >= 300:
            cause = f"OpenCode answered {exchange.status} to {exchange.request.selector}"
            raise host_refusal(cause, body.decode("utf-8", "replace"))

    async def fetch(self, route: Route, arguments: Json) -> Any:
        """Make one request, with no deadline. An answer that is not JSON gives None."""
        path, body = route.fill(arguments)
        async with HttpExchange(route.method, self.url + path, self.headers, body) as exchange:
            answer = await exchange.body()
        self.check(exchange, answer)
        if answer and "json" in exchange.headers.get("Content-Type", ""):
            return json.loads(answer)
        return None

    async def call(self, route: Route, arguments: Json, tail: int = 0) -> Any:
        try:
            return await with_deadline(self.fetch(route, arguments), HOST_CALL_SECONDS)
        except (OSError, ValueError, asyncio.TimeoutError) as error:
            raise HostProblem(f"{self.url} does not answer ({str(error) or 'timed out'})") from None

    async def version(self) -> str:
        """Ask the server for its version. 2.x answers the paths of 1.x with a web page, so its own is tried first."""
        refusal = None
        for path in ("/api/info", "/global/health"):
            try:
                if version := dig(await self.call(Route("GET", path), {}), "version"):
                    return str(version)
            except HostProblem as problem:
                refusal = refusal or problem
        raise refusal or HostProblem(f"{self.url} is not an OpenCode server")

    async def events(self, path: str) -> AsyncIterator[Json]:
        """Yield the server's events. Raise HostProblem when the stream ends, or misses its heartbeats."""
        stream = EventStream()
        try:
            async with contextlib.AsyncExitStack() as stack:
                opening = stack.enter_async_context(HttpExchange("GET", self.url + path, self.headers))
                exchange = await with_deadline(opening, SILENCE_SECONDS)
                self.check(exchange)
                while chunk := await with_deadline(exchange.chunk(), SILENCE_SECONDS):
                    for data in stream.feed(chunk):
                        yield json.loads(data)
        except (OSError, ValueError, FormatProblem, asyncio.TimeoutError) as error:
            raise HostProblem(f"lost {self.url} ({str(error) or 'it fell silent'})") from None
        raise HostProblem(f"lost {self.url} (it closed the connection)")


class RelayLink(Link):
    """Exchanges JSON lines with the plugin that started us.

    It holds the numbered calls that wait for an answer. Whoever reads the plugin's lines passes each answer to
    `deliver`.
    """

    relayed = True

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self.write = write
        self.numbers = itertools.count(1)
        self.waiting: dict[int, asyncio.Future[Json]] = {}

    def send(self, message: Json) -> None:
        self.write(json.dumps(message).encode() + b"\n")

    async def call(self, route: Route, arguments: Json, tail: int = 0) -> Any:
        if route.member:
            return await self.ask(route.member, {"member": route.member, "arguments": arguments, "tail": tail})
        url, body = route.fill(arguments)
        return await self.ask(route.path, {"method": route.method, "url": url, "body": body})

    async def live_calls(self, session: str, call: str | None) -> list[Json] | None:
        wanted = {"session": session}
        if call is not None:
            wanted["id"] = call
        return cast("list[Json]", await self.ask("its tool calls", {"calls": wanted}))

    async def ask(self, subject: str, question: Json) -> Any:
        """Send the relay a question and wait for its answer. `subject` names it in an error."""
        number = next(self.numbers)
        loop = asyncio.get_running_loop()
        self.waiting[number] = future = loop.create_future()
        self.send({"type": "call", "id": number, **question})
        timer = loop.call_later(HOST_CALL_SECONDS, self.deliver, {"id": number, "error": "no answer"})
        try:
            result = await future
        finally:
            timer.cancel()
            del self.waiting[number]
        if "error" in result:
            raise host_refusal(f"OpenCode refused {subject}", result["error"])
        return result.get("value")

    def deliver(self, result: Json) -> None:
        """Hand an answer to the call that waits for it, if one still does."""
        future = self.waiting.get(result["id"])
        if future and not future.done():
            future.set_result(result)


# ---- Hosts -----------------------------------------------------------------------------------------------------------

AGENT = NAME  # the small agent under which our own sessions run
STORED_CALL_ATTEMPTS = 4


ToastTone = Literal["info", "warning", "error"]


class Host:
    """What every tool needs from OpenCode. Only the two subclasses know a path, an event name or a payload.

    It holds the link, what has been read of the configuration, and the listeners that our own chats register.
    """

    major = 0
    event_paths = ("", "")  # for one directory, and for all
    # What the relay need not pass on. `streamed`: only for a session of ours that shows its text as it comes.
    # `unless`: not with these values. `gist`: only if these fields changed since the last event with the same `key`.
    # `urgent`: pass it on at once. `fleeting`: do not tell it again to the next process.
    filters: Mapping[str, Json] = {}
    openers: Sequence[str] = ()  # events that show a directory to be in use
    hook_overtakes_step = False  # whether the hook of the next model call can come before the last step's end
    form_titles: Sequence[str] = ()  # of OpenCode's own always and reject forms
    # By OpenCode's name for an event: what translates it, given the host, the event's data and its session.
    handlers: Mapping[str, Callable[[Any, Json, str], Iterable[Event]]] = {}

    def __init__(self, link: Link, directory: str, owner: str = NAME) -> None:
        self.link = link
        self.directory = directory
        self.owner = owner  # the mark on the sessions that we open
        self.has_our_agent = link.relayed  # whether the server knows AGENT
        self.listeners: dict[str, Callable[[Event], None]] = {}  # by session of ours
        self.tool_runners: dict[str, Callable[[str, Json], Awaitable[str]]] = {}  # by session of ours
        self.unlisted: set[EventKind] = set()  # what the last `catch_up` could not list: asked, or question
        self.reads: dict[str, asyncio.Future[Any]] = {}  # those of `fresh` that have yet to start
        self.known: dict[str, asyncio.Future[Any]] = {}  # what `once` has read

    @staticmethod
    def unwrap(raw: Json) -> tuple[str, Json]:
        """Split an event of the stream for all directories into its directory, if it says, and the event itself."""
        raise NotImplementedError

    def receive(self, raw: Json, at: float) -> list[Event]:
        """Translate one of OpenCode's events. Those of our own sessions go to their listeners, and are not returned."""
        handler = self.handlers.get(raw.get("type", ""))
        if not handler:
            return []
        data = raw.get("properties") or raw.get("data") or {}
        events = []
        for event in handler(self, data, data.get("sessionID", "")):
            if event.kind == "reconfigured":
                self.known.clear()
            elif event.session in self.listeners:
                self.listeners[event.session](event)
            elif event.kind != "delta":
                events.append(event._replace(at=at))
        return events

    async def once(self, key: str, read: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Read something once, and keep it until OpenCode's configuration changes. A failed read is tried again."""
        future = self.known.get(key)
        if not future or (future.done() and (future.cancelled() or future.exception())):
            future = self.known[key] = asyncio.ensure_future(read())
        if future.done():
            return cast(T, future.result())
        return cast(T, await asyncio.shield(future))

    async def fresh(self, key: str, read: Callable[[], Awaitable[T]]) -> T:
        """Return the result of a read that starts after this call. Callers in one turn of the loop share it."""

        async def shared() -> T:
            del self.reads[key]
            return await read()

        if key not in self.reads:
            self.reads[key] = asyncio.ensure_future(shared())
        return cast(T, await asyncio.shield(self.reads[key]))

    async def ruleset(self, agent: str) -> Ruleset:
        return (await self.once("agents", self.read_agents)).get(agent) or Ruleset()

    async def catalog(self) -> Catalog:
        return await self.once("catalog", self.read_catalog)

    async def action(self, request: Request, session: SessionInfo) -> Action:
        """Find what approving this request would let happen, checked against the request itself."""
        rules = await self.ruleset(session.agent)
        if session.rules:
            rules = Ruleset([*rules.rules, *session.rules])
        directory = session.directory or self.directory
        live = await self.link.live_calls(request.session, request.call)
        if live is not None:
            calls = [call for record in live for call in self.read_live_call(record, request, directory)]
            return checked_action(request, calls, directory, rules)
        for _ in range(STORED_CALL_ATTEMPTS):
            calls = await self.stored_calls(request)
            if not request.call or any(agrees(request, call, directory) for call in calls):
                break
            await asyncio.sleep(0.05)  # the request can overtake the record of its call, and nothing announces that
        return checked_action(request, calls, directory, rules)

    async def actions_beside(self, request: Request, session: SessionInfo) -> list[Action]:
        """List what the session's other unfinished calls would do. They run at the same time, and are not checked."""
        live = await self.link.live_calls(request.session, None)
        if live is None:
            calls = [call for call in await self.calls_in_message(request) if call.status == "running"]
        else:
            calls = [ToolCall(record["id"], neutral_name(record["tool"]), record.get("input") or {}) for record in live]
        directory = session.directory or self.directory
        others = [call for call in calls if call.id != request.call or not agrees(request, call, directory)]
        return [action_of(Request("", "", permission_of(call.name), ()), call, directory, Ruleset()) for call in others]

    def read_live_call(self, record: Json, request: Request, directory: str) -> list[ToolCall]:
        """List what one call that the relay holds may turn out to run."""
        given = record["input"] if isinstance(record.get("input"), dict) else {}
        return [ToolCall(request.call, neutral_name(record["tool"]), given)]

    def request_in_hook(self, data: Json) -> Event:
        """Make an `asked` event of a request that a hook shows us before OpenCode has given it an id."""
        raise NotImplementedError

    async def calls_in_message(self, request: Request) -> list[ToolCall]:
        """Fetch the tool calls of the message that raised a request, which is among the session's last."""
        messages = await self.messages(request.session, 20)
        return [call for message in messages if message.id == request.message for call in message.calls]

    async def stored_calls(self, request: Request) -> list[ToolCall]:
        """Fetch the calls with the request's call id in its message. An id is unique only there, if at all."""
        return [call for call in await self.calls_in_message(request) if call.id == request.call]

    def tell_panel(self, message: Json) -> None:
        self.link.send({"type": "panel", "text": PANEL_PREFIX + json.dumps({"to": "panel", **message})})

    async def toast(self, text: str, tone: ToastTone) -> None:
        self.tell_panel({"toast": {"title": NAME, "message": text, "variant": tone}})

    async def mcp_servers(self) -> dict[str, str]:
        """Return the status of each MCP server, by name."""
        raise NotImplementedError

    async def read_agents(self) -> dict[str, Ruleset]:
        """Fetch the rules of each agent, by name."""
        raise NotImplementedError

    async def read_catalog(self) -> Catalog:
        raise NotImplementedError

    async def directories(self) -> list[str]:
        """List the directories in which the server may have work under way."""
        raise NotImplementedError

    async def session(self, session: str) -> SessionInfo:
        raise NotImplementedError

    async def catch_up(self) -> list[Event]:
        """Describe the present as events: the recent sessions, which of them work, and what they wait for."""
        raise NotImplementedError

    async def is_pending(self, request: Request) -> bool:
        raise NotImplementedError

    async def approve(self, request: Request) -> None:
        """Answer `once`, the only answer that we ever give."""
        raise NotImplementedError

    async def messages(self, session: str, limit: int) -> list[Message]:
        """Fetch a session's last messages, oldest first."""
        raise NotImplementedError

    async def todos(self, session: str) -> list[Todo]:
        raise NotImplementedError

    async def steer(self, session: SessionInfo, text: str, visible: bool) -> None:
        """Send a message marked as ours, which keeps the session's agent, model and variant."""
        raise NotImplementedError

    async def open_session(self, parent: str, title: str, model: Model, tools: Sequence[str]) -> str:
        """Open a session of ours, whose own rules deny every tool but these, and return its id."""
        raise NotImplementedError

    async def prompt(self, session: str, text: str, model: Model, system: str) -> None:
        raise NotImplementedError

    async def interrupt(self, session: str) -> None:
        raise NotImplementedError

    async def remove(self, session: str) -> None:
        raise NotImplementedError


# ---- OpenCode 1.x ----------------------------------------------------------------------------------------------------


REMEMBERED_IDS = 2000  # of recent messages, parts and calls
# What a message or a part of 1.x was when last seen. A message is the user's, the user's and already told as a prompt,
# or the agent's and open or done. A part is reasoning, or a tool call that has completed or ended in an error.
SeenAs = Literal["user", "told", "open", "done", "reasoning", "completed", "error"]


class HostOne(Host):
    """The adapter for OpenCode 1.x. 1.x sends a whole message or part again at each change, so the handlers remember
    what they have seen.
    """

    major = 1
    event_paths = ("/event", "/global/event")
    filters = {
        "permission.asked": {"urgent": True},
        "tui.command.execute": {"urgent": True, "fleeting": True},
        "message.part.delta": {"streamed": True, "fleeting": True},
        "session.status": {"key": "sessionID", "gist": ["status"]},
        "session.updated": {"key": "info.id", "gist": ["info.title", "info.agent", "info.model", "info.permission"]},
        "message.updated": {"key": "info.id", "gist": ["info.time.completed"]},
        "message.part.updated": {
            "unless": [
                ("part.type", "step-start"),
                ("part.type", "step-finish"),
                ("part.state.status", "pending"),
                ("part.state.status", "running"),
            ],
            "key": "part.id",
            "gist": ["part.state.status"],
        },
    }
    openers = ("session.created", "session.updated", "session.status", "permission.asked")
    form_titles = ("Always allow", "Reject permission")

    def __init__(self, link: Link, directory: str, owner: str = NAME) -> None:
        super().__init__(link, directory, owner)
        self.seen: dict[str, SeenAs] = {}  # by id, as events are repeated, and do not all say what they are about
        # Calls with equal ids in one message overwrite each other's record, so only the events show them all.
        self.announced: dict[str, list[ToolCall]] = {}

    @staticmethod
    def unwrap(raw: Json) -> tuple[str, Json]:
        return raw.get("directory") or "", raw.get("payload") or {}

    async def get(self, path: str, **arguments: Any) -> Any:
        return await self.link.call(Route("GET", path), arguments)

    async def post(self, path: str, **arguments: Any) -> Any:
        return await self.link.call(Route("POST", path), arguments)

    @staticmethod
    def read_rules(records: Any) -> list[Rule]:
        return [Rule(rule["permission"], rule["pattern"], rule["action"]) for rule in records or ()]

    def read_session(self, info: Json) -> SessionInfo:
        return SessionInfo(
            info["id"],
            info.get("parentID") or "",
            info.get("title") or "",
            info.get("directory") or "",
            info.get("agent") or "",
            read_model(info.get("model")),
            dig(info, "metadata", NAME, default=""),
            self.read_rules(info.get("permission")),
        )

    @staticmethod
    def read_call(part: Json) -> ToolCall:
        state = part["state"]
        output = str(state.get("output") or state.get("error") or "")
        status = call_status(state)
        return ToolCall(
            part["callID"], part["tool"], state.get("input") or {}, status, output, state.get("metadata") or {}
        )

    @staticmethod
    def role_of(part: Json) -> Role:
        """Who wrote a text part of a user message."""
        if dig(part, "metadata", NAME):
            return "ours"
        return "host" if part.get("synthetic") or part.get("ignored") else "user"

    def read_message(self, record: Json) -> Message:
        info, parts = record["info"], record["parts"]
        texts = [part for part in parts if part["type"] == "text"]
        if info["role"] == "user":
            roles: list[Role] = ["host", *map(self.role_of, texts)]
            role = max(roles, key=("host", "ours", "user").index)  # any part of the user's makes it theirs
            return Message(info["id"], role, "\n".join(part["text"] for part in texts if self.role_of(part) == role))
        return Message(
            info["id"],
            "agent",
            "\n".join(part["text"] for part in texts),
            "\n".join(part["text"] for part in parts if part["type"] == "reasoning"),
            [self.read_call(part) for part in parts if part["type"] == "tool"],
            bool(dig(info, "time", "completed") or info.get("error")),
            info.get("finish") or "",
        )

    def on_session(self, data: Json, _session: str) -> Iterator[Event]:
        yield Event("session", data["info"]["id"], info=self.read_session(data["info"]))

    def on_status(self, data: Json, session: str) -> Iterator[Event]:
        status = data["status"]
        if status["type"] == "retry":
            yield failure_event("retrying", session, status.get("message", ""))
        else:
            yield Event("ended" if status["type"] == "idle" else "started", session)

    def on_error(self, data: Json, session: str) -> Iterator[Event]:
        name = dig(data, "error", "name", default="an error")
        if name == "MessageAbortedError":
            yield Event("interrupted", session)
        else:
            message = dig(data, "error", "data", "message", default=name)
            yield failure_event("failed", session, message, dig(data, "error", "data", "statusCode"))

    def on_message(self, data: Json, _session: str) -> Iterator[Event]:
        """Tell of the start and the end of a step, once each, from the updates of the agent's message."""
        info = data["info"]
        session = info["sessionID"]
        before = self.seen.get(info["id"])
        state: SeenAs
        if info["role"] == "user":
            state = "user"
        elif dig(info, "time", "completed"):
            state = "done"
        else:
            state = "open"
        remember(self.seen, info["id"], "told" if before == "told" else state, REMEMBERED_IDS)
        if info.get("summary"):  # a compaction is no step of the agent's
            return
        if state == "open" and not before:
            yield Event("step", session, text=info.get("agent", ""), model=read_model(info))
        elif state == "done" and before != "done" and not info.get("error"):
            yield Event("stepped", session, text=info.get("finish") or "", usage=read_usage(info))

    def on_part(self, data: Json, _session: str) -> Iterator[Event]:
        """Tell of a compaction, a tool's result or the user's prompt, from the update of a message's part."""
        part = data["part"]
        session, kind = part["sessionID"], part["type"]
        if kind == "reasoning":
            remember(self.seen, part["id"], kind, REMEMBERED_IDS)
        elif kind == "compaction":
            yield Event("compacting", session, flag=True)
        elif kind == "tool" and part["state"]["status"] != "pending":
            call = self.read_call(part)
            if call.status == "running":
                self.note_call(part["messageID"], call)
            elif self.seen.get(part["id"]) != call.status:
                remember(self.seen, part["id"], call.status, REMEMBERED_IDS)
                yield Event("result", session, call=call)
        elif kind in ("text", "subtask"):
            message = part["messageID"]
            if self.seen.get(message) == "user" and self.role_of(part) == "user":
                self.seen[message] = "told"
                yield Event("prompt", session, message, part.get("text") or part.get("prompt", ""))

    def note_call(self, message: str, call: ToolCall) -> None:
        """Remember a running call, unless one with the same id and input is known already."""
        key = f"{message} {call.id}"
        known = self.announced.get(key, [])
        if all(earlier.input != call.input for earlier in known):
            remember(self.announced, key, [*known, call._replace(metadata={})], 200)

    async def stored_calls(self, request: Request) -> list[ToolCall]:
        stored = await super().stored_calls(request)
        announced = self.announced.get(f"{request.message} {request.call}", [])
        return stored + announced

    def on_delta(self, data: Json, session: str) -> Iterator[Event]:
        if data.get("field") == "text" and self.seen.get(data["partID"]) != "reasoning":
            yield Event("delta", session, text=data["delta"])

    def on_asked(self, data: Json, session: str) -> Iterator[Event]:
        request = Request(
            id=data["id"],
            session=session,
            permission=data["permission"],
            patterns=data.get("patterns") or (),
            always=data.get("always") or (),
            message=dig(data, "tool", "messageID", default=""),
            call=dig(data, "tool", "callID", default=""),
            command=str(dig(data, "metadata", "command", default="")),
            diff=str(dig(data, "metadata", "diff", default="")),
        )
        yield Event("asked", session, request.id, request=request)

    def on_question(self, data: Json, session: str) -> Iterator[Event]:
        text = " ".join(question.get("question", "") for question in data["questions"])
        yield Event("question", session, data["id"], text)

    handlers = {
        "session.created": on_session,
        "session.updated": on_session,
        "session.deleted": lambda _, data, session: [Event("deleted", data["info"]["id"])],
        "session.status": on_status,
        "session.error": on_error,
        "session.compacted": lambda _, data, session: [Event("compacting", session)],
        "message.updated": on_message,
        "message.part.updated": on_part,
        "message.part.delta": on_delta,
        "todo.updated": lambda _, data, session: [Event("todos", session, todos=read_todos(data["todos"]))],
        "permission.asked": on_asked,
        "permission.replied": lambda _, data, session: [Event("replied", session, data["requestID"], data["reply"])],
        "question.asked": on_question,
        "question.replied": lambda _, data, session: [
            Event("answered", session, data["requestID"], flat_answers(data["answers"]))
        ],
        "question.rejected": lambda _, data, session: [Event("answered", session, data["requestID"])],
        "tui.command.execute": lambda _, data, session: [Event("panel", text=data["command"])],
        "server.instance.disposed": lambda _, data, session: [Event("reconfigured")],
    }

    async def toast(self, text: str, tone: ToastTone) -> None:
        await self.post("/tui/show-toast", title=NAME, message=text, variant=tone)

    async def mcp_servers(self) -> dict[str, str]:
        return {name: server["status"] for name, server in (await self.get("/mcp")).items()}

    async def read_agents(self) -> dict[str, Ruleset]:
        return {agent["name"]: Ruleset(self.read_rules(agent["permission"])) for agent in await self.get("/agent")}

    async def read_catalog(self) -> Catalog:
        listing, config = await asyncio.gather(self.get("/config/providers"), self.get("/config"))
        offers = {
            f"{provider['id']}/{name}": ModelOffer(
                list(model.get("variants") or ()),
                (dig(model, "cost", "input", default=0), dig(model, "cost", "output", default=0)),
            )
            for provider in listing["providers"]
            for name, model in provider["models"].items()
        }
        used = []
        with contextlib.suppress(OSError, Problem):
            used = parse_file(xdg("state", "opencode", "model.json"), parse_json_object).get("recent", [])
        usual = [str(read_model(each)) for each in used] + ["/".join(each) for each in listing["default"].items()]
        default = config.get("model") or next((name for name in usual if name in offers), "")
        return Catalog(offers, default, config.get("small_model") or "")

    async def directories(self) -> list[str]:
        recent = await self.get("/experimental/session", limit=50, start=now_ms() - DAY_MS)
        return [each["directory"] for each in recent]

    async def session(self, session: str) -> SessionInfo:
        return self.read_session(await self.get("/session/{id}", id=session))

    async def catch_up(self) -> list[Event]:
        recent, statuses, requests, questions = await asyncio.gather(
            self.get("/session", limit=50), self.get("/session/status"), self.listed_requests(), self.get("/question")
        )
        events = [Event("session", info["id"], info=self.read_session(info)) for info in recent]
        events += [Event("started", session) for session, status in statuses.items() if status["type"] != "idle"]
        self.unlisted = {"asked"} if requests is None else set()
        events += await self.live_requests([record for record in requests or () if record["sessionID"] in statuses])
        for question in questions:
            if question["sessionID"] in statuses:
                events += self.on_question(question, question["sessionID"])
        return events

    async def live_requests(self, records: Sequence[Json]) -> list[Event]:
        """Make events of the listed requests that are still pending.

        An interrupted one stays listed, but its message is over.
        """
        events = []
        for record in records:
            event = next(self.on_asked(record, record["sessionID"]))
            over = [message.id for message in await self.messages(event.session, 20) if message.done]
            twins = [other for other in records if other.get("tool") == record.get("tool")]
            if event.request and len(twins) > 1 and not self.link.relayed:
                # These requests share a call id, and OpenCode has stored only the last of their calls.
                event = event._replace(request=event.request._replace(call=""))
            if dig(record, "tool", "messageID") not in over:
                events.append(event)
        return events

    async def listed_requests(self) -> list[Json] | None:
        """Fetch the listed requests, or return None if 1.x refuses.

        It refuses for good after a request whose call left an argument out.
        """
        try:
            return cast("list[Json]", await self.get("/permission"))
        except HostProblem:
            return None

    async def is_pending(self, request: Request) -> bool:
        """Whether the request is still listed.

        Without the list we go by our events, as a late reply is refused anyway.
        """
        listed = await self.fresh("pending", self.listed_requests)
        return listed is None or any(each["id"] == request.id for each in listed)

    async def approve(self, request: Request) -> None:
        await self.post("/permission/{id}/reply", id=request.id, reply="once")

    async def messages(self, session: str, limit: int) -> list[Message]:
        return list(map(self.read_message, await self.get("/session/{id}/message", id=session, limit=limit)))

    async def todos(self, session: str) -> list[Todo]:
        return read_todos(await self.get("/session/{id}/todo", id=session))

    async def say(self, session: str, part: Json, agent: str, model: Model | None, **more: str) -> None:
        """Send a session one text part, without waiting for the answer. Empty fields are left out."""
        chosen_model = {}
        if model:
            chosen_model["model"] = {"providerID": model.provider, "modelID": model.id}
            more["variant"] = model.variant
        given = {key: value for key, value in {"agent": agent, **more}.items() if value}
        parts = [{"type": "text", **part}]
        await self.post("/session/{id}/prompt_async", id=session, parts=parts, **chosen_model, **given)

    async def steer(self, session: SessionInfo, text: str, visible: bool) -> None:
        if not session.agent:  # a prompt without one would switch the session to build
            raise HostProblem("the session's agent is not known")
        part = {"text": text, "synthetic": not visible, "metadata": {NAME: True}}
        await self.say(session.id, part, session.agent, session.model)

    async def open_session(self, parent: str, title: str, model: Model, tools: Sequence[str]) -> str:
        rules = [{"permission": "*", "pattern": "*", "action": "deny"}]
        rules += [{"permission": name, "pattern": "*", "action": "allow"} for name in tools]
        body: Json = {"title": title, "permission": rules, "metadata": {NAME: self.owner}}
        if parent:
            body["parentID"] = parent
        created = await self.post("/session", **body)
        return cast(str, created["id"])

    async def prompt(self, session: str, text: str, model: Model, system: str) -> None:
        await self.say(session, {"text": text}, AGENT if self.has_our_agent else "", model, system=system)

    async def interrupt(self, session: str) -> None:
        await self.post("/session/{id}/abort", id=session)

    async def remove(self, session: str) -> None:
        await self.link.call(Route("DELETE", "/session/{id}"), {"id": session})


# ---- OpenCode 2.x ----------------------------------------------------------------------------------------------------

# Each operation under its name on a plugin's context, with its route over HTTP.
ROUTES_IN_2 = {
    "agent.list": "GET /api/agent",
    "model.list": "GET /api/model",
    "model.default": "GET /api/model/default",
    "mcp.list": "GET /api/mcp",
    "form.list": "GET /api/form",
    "location.list": "GET /api/debug/location",
    "session.list": "GET /api/session",
    "session.create": "POST /api/session",
    "session.get": "GET /api/session/{sessionID}",
    "session.remove": "DELETE /api/session/{sessionID}",
    "session.context": "GET /api/session/{sessionID}/context",
    "session.prompt": "POST /api/session/{sessionID}/prompt",
    "session.synthetic": "POST /api/session/{sessionID}/synthetic",
    "session.interrupt": "POST /api/session/{sessionID}/interrupt",
    "permission.list": "GET /api/session/{sessionID}/permission",
    "permission.reply": "POST /api/session/{sessionID}/permission/{requestID}/reply",
}


class HostTwo(Host):
    """The adapter for OpenCode 2.x. Its handlers remember only the tool of each recent call."""

    major = 2
    event_paths = ("/api/event", "/api/event")
    filters = {
        "permission.asked": {"urgent": True},
        "session.inbox.enqueued": {"urgent": True},
        "session.step.ended": {"urgent": True},
        "session.text.delta": {"streamed": True, "fleeting": True},
    }
    openers = ("session.inbox.enqueued", "session.step.started", "permission.asked")
    hook_overtakes_step = True
    form_titles = ("Reject permission",)

    def __init__(self, link: Link, directory: str, owner: str = NAME) -> None:
        super().__init__(link, directory, owner)
        self.tool_names: dict[str, str] = {}  # only a call's first event names its tool

    @staticmethod
    def unwrap(raw: Json) -> tuple[str, Json]:
        return dig(raw, "location", "directory", default=""), raw

    async def call(self, member: str, tail: int = 0, **arguments: Any) -> Any:
        """Call an operation of ROUTES_IN_2, and take its answer out of any `data` wrapper."""
        method, path = ROUTES_IN_2[member].split()
        answer = await self.link.call(Route(method, path, member), arguments, tail)
        if isinstance(answer, dict) and "data" in answer:
            return answer["data"]
        return answer

    @staticmethod
    def read_rules(records: Any) -> list[Rule]:
        """Read a list of rules, without those that use a name of 1.x, which match nothing here."""
        live = [rule for rule in records or () if rule["action"] not in NAMES_IN_2]
        return [Rule(neutral_name(rule["action"]), rule["resource"], rule["effect"]) for rule in live]

    def read_session(self, info: Json) -> SessionInfo:
        return SessionInfo(
            info.get("id") or info["sessionID"],
            info.get("parentID") or "",
            info.get("title") or "",
            dig(info, "location", "directory", default=""),
            info.get("agent") or "",
            read_model(info.get("model")),
            dig(info, "metadata", NAME, default=""),
            self.read_rules(info.get("permissions")),
        )

    @staticmethod
    def read_call(part: Json) -> ToolCall:
        state = part["state"]
        texts = [each.get("text", "") for each in state.get("content") or ()]
        output = "\n".join(texts) or str(dig(state, "error", "message", default=""))
        status = call_status(state)
        given = state["input"] if isinstance(state.get("input"), dict) else {}
        name = neutral_name(part["name"])
        return ToolCall(part["id"], name, given, status, output, state.get("metadata") or {})

    @staticmethod
    def role_of(record: Json) -> Role:
        """Who wrote a message that is not the agent's."""
        if dig(record, "metadata", NAME):
            return "ours"
        return "user" if record["type"] == "user" else "host"

    def read_message(self, record: Json) -> Message:
        if record["type"] != "assistant":
            return Message(record["id"], self.role_of(record), record.get("text") or record.get("summary") or "")
        parts = record.get("content") or ()
        text = "\n".join(part["text"] for part in parts if part["type"] == "text")
        reasoning = "\n".join(part["text"] for part in parts if part["type"] == "reasoning")
        calls = [self.read_call(part) for part in parts if part["type"] == "tool"]
        done = bool(dig(record, "time", "completed"))
        return Message(record["id"], "agent", text, reasoning, calls, done, record.get("finish") or "")

    def on_enqueued(self, data: Json, session: str) -> Iterator[Event]:
        if data["item"]["type"] == "user":
            yield Event("prompt", session, data["inboxID"], dig(data, "item", "payload", "text", default=""))

    def on_failed(self, data: Json, session: str, kind: EventKind = "failed") -> Iterator[Event]:
        event = failure_event(kind, session, dig(data, "error", "message", default="an error"))
        yield event._replace(flag=event.flag or dig(data, "error", "type") == "provider.quota")
        if kind == "failed":
            yield Event("ended", session)

    def on_tool_named(self, data: Json, session: str) -> Sequence[Event]:
        remember(self.tool_names, f"{session} {data['id']}", neutral_name(data["name"]), REMEMBERED_IDS)
        return ()

    def on_tool_success(self, data: Json, session: str) -> Iterator[Event]:
        name = self.tool_names.pop(f"{session} {data['id']}", "")
        metadata = data.get("metadata") or {}
        yield Event("result", session, call=ToolCall(data["id"], name, {}, "completed", "", metadata))
        if name == "todowrite":
            yield Event("todos", session, todos=read_todos(metadata.get("todos")))

    def on_asked(self, data: Json, session: str) -> Iterator[Event]:
        files = dig(data, "metadata", "files", default=())
        request = Request(
            id=data["id"],
            session=session,
            permission=neutral_name(data["action"]),
            patterns=data.get("resources") or (),
            always=data.get("save") or (),
            message=dig(data, "source", "messageID", default=""),
            call=dig(data, "source", "id", default=""),
            diff="\n".join(dig(file, "patch", default="") for file in files),
        )
        yield Event("asked", session, request.id, request=request)

    def request_in_hook(self, data: Json) -> Event:
        named = {**data, "id": "early_" + os.urandom(12).hex()}
        return next(self.on_asked(named, data["sessionID"]))._replace(at=data["at"])

    def on_form(self, data: Json, _session: str) -> Iterator[Event]:
        """Tell of a form, which is how 2.x asks the person a question."""
        form = data["form"]
        text = " ".join(field.get("description") or field.get("title", "") for field in form["fields"])
        yield Event("question", form["sessionID"], form["id"], text or form.get("title", ""))

    handlers = {
        "session.created": lambda self, data, session: [Event("session", session, info=self.read_session(data))],
        "session.renamed": lambda _, data, session: [Event("title", session, text=data["title"])],
        "session.agent.selected": lambda _, data, session: [Event("agent", session, text=data["agent"])],
        "session.deleted": lambda _, data, session: [Event("deleted", session)],
        "session.moved": lambda _, data, session: [Event("moved", session)],
        "session.inbox.enqueued": on_enqueued,
        "session.execution.started": lambda _, data, session: [Event("started", session)],
        "session.execution.succeeded": lambda _, data, session: [Event("ended", session)],
        "session.execution.failed": on_failed,
        "session.execution.interrupted": lambda _, data, session: [
            Event("interrupted", session),
            Event("ended", session),
        ],
        "session.retry.scheduled": lambda self, data, session: self.on_failed(data, session, "retrying"),
        "session.compaction.started": lambda _, data, session: [Event("compacting", session, flag=True)],
        "session.compaction.ended": lambda _, data, session: [Event("compacting", session)],
        "session.step.started": lambda _, data, session: [
            Event("step", session, text=data["agent"], model=read_model(data.get("model")))
        ],
        "session.step.ended": lambda _, data, session: [
            Event("stepped", session, text=data.get("finish") or "", usage=read_usage(data))
        ],
        "session.text.delta": lambda _, data, session: [Event("delta", session, text=data["delta"])],
        "session.tool.input.started": on_tool_named,
        "session.tool.success": on_tool_success,
        "permission.asked": on_asked,
        "permission.replied": lambda _, data, session: [Event("replied", session, data["requestID"], data["reply"])],
        "form.created": on_form,
        "form.replied": lambda _, data, session: [
            Event("answered", session, data["id"], flat_answers((data.get("answer") or {}).values()))
        ],
        "form.cancelled": lambda _, data, session: [Event("answered", session, data["id"])],
        "rpc.opencode.goal.changed": lambda _, data, session: [
            Event("goal", session, flag=dig(data, "goal", "status") == "active")
        ],
        "session.model.selected": lambda _, data, session: [Event("agent", session, model=read_model(data["model"]))],
        "location.shutdown": lambda _, data, session: [Event("reconfigured")],
        "agent.updated": lambda _, data, session: [Event("reconfigured")],
        "model.updated": lambda _, data, session: [Event("reconfigured")],
    }

    async def mcp_servers(self) -> dict[str, str]:
        return {server["name"]: server["status"]["status"] for server in await self.call("mcp.list")}

    async def read_agents(self) -> dict[str, Ruleset]:
        return {agent["id"]: Ruleset(self.read_rules(agent["permissions"])) for agent in await self.call("agent.list")}

    async def read_catalog(self) -> Catalog:
        models, default, agents = await asyncio.gather(*map(self.call, ("model.list", "model.default", "agent.list")))
        offers = {
            f"{each['providerID']}/{each['id']}": ModelOffer(
                [variant["id"] for variant in each.get("variants") or ()],
                (dig(each, "cost", 0, "input", default=0), dig(each, "cost", 0, "output", default=0)),
            )
            for each in models
            if each.get("enabled", True)
        }
        small = next((read_model(each.get("model")) for each in agents if each["id"] == "title"), None)
        return Catalog(
            offers, f"{default['providerID']}/{default['id']}" if dig(default, "id") else "", str(small or "")
        )

    async def directories(self) -> list[str]:
        return [each["directory"] for each in await self.call("location.list")]

    async def session(self, session: str) -> SessionInfo:
        return self.read_session(await self.call("session.get", sessionID=session))

    async def catch_up(self) -> list[Event]:
        recent = await self.call("session.list", directory=self.directory, limit=50)
        events = [Event("session", info["id"], info=self.read_session(info)) for info in recent]
        for info in recent:
            if dig(info, "time", "busy", default=0) > dig(info, "time", "idle", default=0):
                events.append(Event("started", info["id"]))
                for request in await self.call("permission.list", sessionID=info["id"]):
                    events += self.on_asked(request, info["id"])
        if self.link.relayed:  # a plugin cannot list them
            self.unlisted = {"question"}
            return events
        for form in await self.call("form.list"):
            events += self.on_form({"form": form}, "")
        return events

    def read_live_call(self, record: Json, request: Request, directory: str) -> list[ToolCall]:
        """A plugin may still change a command as its process is prepared, where no call id is given.

        So the relay holds every process that was prepared since the call began, and this call's is among them.
        """
        (call,) = super().read_live_call(record, request, directory)
        if record["message"] != request.message:
            return []
        if call.name != "bash" or not record["processes"]:
            return [] if request.permission == "bash" else [call]
        command_line, workdir = command_of(call)
        prepared = [(process["command"], os.path.realpath(process["cwd"])) for process in record["processes"]]
        unchanged = (command_line, os.path.realpath(os.path.join(directory, os.path.expanduser(workdir))))
        possible = [unchanged] if unchanged in prepared else prepared
        return [call._replace(input={"command": text, "workdir": folder}) for text, folder in possible]

    async def stored_calls(self, request: Request) -> list[ToolCall]:
        """Fetch the stored calls, without any whose command differs from the request's patterns.

        After another plugin's rewrite the record keeps the old command, and only the patterns show the new.
        """
        calls = await super().stored_calls(request)
        if request.permission != "bash":
            return calls
        return [call for call in calls if lists_the_same_commands(command_of(call)[0], request.patterns)]

    async def is_pending(self, request: Request) -> bool:
        pending = await self.fresh(request.session, lambda: self.call("permission.list", sessionID=request.session))
        return any(each["id"] == request.id for each in pending)

    async def approve(self, request: Request) -> None:
        await self.call("permission.reply", sessionID=request.session, requestID=request.id, decision="once")

    async def messages(self, session: str, limit: int) -> list[Message]:
        records = await self.call("session.context", limit, sessionID=session)
        return list(map(self.read_message, records[-limit:]))

    async def todos(self, session: str) -> list[Todo]:
        """Return the list that the agent last wrote, which we find in the session's messages."""
        calls = [call for message in await self.messages(session, 400) for call in message.calls]
        lists = [call.metadata.get("todos") for call in calls if (call.name, call.status) == ("todowrite", "completed")]
        return read_todos(lists[-1]) if lists else []

    async def steer(self, session: SessionInfo, text: str, visible: bool) -> None:
        card: Json = {"description": one_line(text, 300)} if visible else {}
        await self.call("session.synthetic", sessionID=session.id, text=text, metadata={NAME: True}, **card)

    async def open_session(self, parent: str, title: str, model: Model, tools: Sequence[str]) -> str:
        rules = [{"action": "*", "resource": "*", "effect": "deny"}]
        rules += [{"action": name, "resource": "*", "effect": "allow"} for name in tools]
        body: Json = {"parentID": parent} if parent else {"location": {"directory": self.directory}}
        body["model"] = {"providerID": model.provider, "id": model.id}
        if model.variant:
            body["model"]["variant"] = model.variant
        if self.has_our_agent:
            body["agent"] = AGENT
        created = await self.call("session.create", title=title, permissions=rules, metadata={NAME: self.owner}, **body)
        return cast(str, created["id"])

    async def prompt(self, session: str, text: str, model: Model, system: str) -> None:
        await self.call("session.prompt", sessionID=session, text=f"{system}\n\n{text}".lstrip())

    async def interrupt(self, session: str) -> None:
        await self.call("session.interrupt", sessionID=session)

    async def remove(self, session: str) -> None:
        await self.call("session.remove", sessionID=session)


# ---- Finding and starting OpenCode -----------------------------------------------------------------------------------


def host_class(version: str) -> type[Host]:
    """Choose the adapter for a version of OpenCode, or raise a Problem if it is not supported."""
    found = re.search(r"(\d+)\.(\d+)\.\d", version)
    if not found or not (1, 18) <= (int(found[1]), int(found[2])) < (3, 0):
        raise Problem(
            f"OpenCode {one_line(version, 40) or 'of no known version'} is not supported; use 1.18 or newer, or 2.x"
        )
    return HostOne if found[1] == "1" else HostTwo


def relay_setup() -> Json:
    """What the relay registers with OpenCode as it loads, which is before we could be asked.

    Our tools are for our own sessions alone, and our agent has no tool but those that its session is given.
    """
    denied = dict.fromkeys(tool_definitions(), "deny")
    system = prompt_template("side-session")
    return {
        "tools": tool_definitions(),
        "one": {
            "lastPermissions": denied,  # appended to the rules of every agent
            "agents": {AGENT: {"mode": "primary", "hidden": True, "prompt": system, "permission": {"*": "deny"}}},
        },
        "two": {
            "agents": {AGENT: {"mode": "primary", "hidden": True, "system": system}},
            "toolsByAgent": {AGENT: {"only": []}},
            "toolsOtherwise": {"except": list(denied)},
        },
    }


def find_opencode() -> str:
    program = find_program("opencode")
    if not program:
        raise Problem("OpenCode was not found", "Install it, and put `opencode` on PATH.")
    return program


def opencode_version(program: str) -> str:
    """Return a program's version, or "".

    Asking takes about a second, so the answer is kept until the program changes.
    """
    note = xdg("cache", NAME, "version-" + digest(f"{program}{stamp(program)}")[:16])
    if os.path.exists(note):
        return read_text(note)
    done = subprocess.run([program, "--version"], capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
    found = re.search(r"\d+\.\d+\.\d+\S*", done.stdout.decode("utf-8", "replace"))
    with contextlib.suppress(OSError), open(program, "rb") as file:
        if found and file.read(2) != b"#!":  # a launcher script stays the same across upgrades
            write_file(note, found[0])
    return found[0] if found else ""


def plugin_entries(path: str) -> dict[str, Json]:
    """Return each plugin that a file enables, with its options. 1.x gives those in a pair, and 2.x in an object."""
    data = parse_file(path, parse_json_object) if os.path.isfile(path) else {}
    listed = []
    for key in ("plugin", "plugins"):
        if isinstance(data.get(key), list):
            listed += data[key]
    entries = {}
    for entry in listed:
        if isinstance(entry, str):
            name, given = entry, None
        else:
            name = dig(entry, 0) or dig(entry, "package")
            given = dig(entry, 1) or dig(entry, "options")
        if isinstance(name, str) and not name.startswith("-"):
            entries[name] = given if isinstance(given, dict) else {}
    return entries


def listed_plugins(config: Json, origin: str) -> list[Any]:
    """List a configuration's plugins, without those of an outer `start`, whose environment a nested one inherits."""
    plugins = config.get("plugin") or []
    if not isinstance(plugins, list):
        raise FormatProblem(f'{tilde(origin)}: "plugin" must be a list')
    return [each for each in plugins if f"/{NAME}/bundles/" not in str(each)]


def anchored(entry: Any, folder: str) -> Any:
    """Make a plugin's relative path absolute, so that its entry can be copied to a file in another folder."""
    if isinstance(entry, list) and entry:
        return [anchored(entry[0], folder), *entry[1:]]
    if isinstance(entry, str) and entry.startswith("."):
        return os.path.normpath(os.path.join(folder, entry))
    return entry


def start_environment(base: str) -> dict[str, str]:
    """Return an environment in which OpenCode loads our plugin and panel from `base`, and write the TUI's file for it.

    The user's own configuration, theme and keys still apply.
    """
    plugin = f"{base}/plugins/{NAME}"
    variable = "OPENCODE_CONFIG_CONTENT"
    content = parse_file(variable, parse_json_object, os.environ.get(variable, ""))
    content["plugin"] = [*listed_plugins(content, variable), "file://" + url_parse.quote(os.fsencode(plugin))]
    own = os.path.abspath(os.environ.get("OPENCODE_TUI_CONFIG", ""))
    tui = parse_file(own, parse_json_object) if os.path.isfile(own) else {}
    theirs = [anchored(entry, os.path.dirname(own)) for entry in listed_plugins(tui, own)]
    text = json.dumps({**tui, "plugin": [*theirs, plugin + "/tui.tsx"]})
    path = f"{base}/tui-{digest(text)[:8]}.json"
    write_file(path, text, 0o600)
    return {**os.environ, variable: json.dumps(content), "OPENCODE_TUI_CONFIG": path}


def attaching_arguments(arguments: Sequence[str], major: int) -> list[str] | None:
    """The arguments with which OpenCode loads us from its environment; None for a chore such as `upgrade`.

    2.x must serve itself for that, as its background service would ignore our variables.
    """
    first = arguments[0] if arguments else "."
    if major == 1 or first in ("serve", "acp") or "--standalone" in arguments:
        return list(arguments)
    if any(each.partition("=")[0] == "--server" for each in arguments):
        raise UsageProblem("`start` cannot attach to another server", "Use `watch --url`, or `install` where it runs.")
    if first in ("run", "mini", "api"):
        return [first, "--standalone", *arguments[1:]]
    if first.startswith("-") or os.path.isdir(first):  # the TUI
        return ["--standalone", *arguments]
    return None


def service_address() -> tuple[str, str]:
    """Read the address and password of the 2.x background service, which change whenever it restarts."""
    path = xdg("state", "opencode", "service.json")
    service = parse_file(path, parse_json_object) if os.path.exists(path) else {}
    if not is_address(service.get("url")):
        raise HostProblem("no OpenCode 2.x service is running")
    return service["url"], str(service.get("password") or "")


# ---- Models behind OpenCode ------------------------------------------------------------------------------------------


class HostChat(Chat):
    """A hidden session on the host, so that the user's own providers and logins serve."""

    def __init__(self, brief: Brief, host: Host, model: Model, parent: str = "") -> None:
        super().__init__(brief, model)
        self.host = host
        self.parent = parent
        self.opening: asyncio.Future[str] | None = None
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self.steps = 0
        self.reasoning = ""  # behind the last answer

    async def open(self, streams: bool) -> str:
        brief = self.brief
        session = await self.host.open_session(self.parent, brief.title, self.model, brief.tools)
        self.host.listeners[session] = self.hear
        self.host.tool_runners[session] = self.run_tool
        own: Json = {"system": brief.system, "tools": {"only": list(brief.tools)}, "streams": streams}
        if brief.stale_result:
            own["earlierResults"] = {"of": REPOSITORY_TOOLS, "become": brief.stale_result}
        self.host.link.send({"type": "own", "session": session, "own": own})
        return session

    def hear(self, event: Event) -> None:
        if event.kind == "stepped":
            self.steps += 1
            self.charge(event.usage)
        self.events.put_nowait(event)

    async def forget(self) -> None:
        opening, self.opening = self.opening, None
        with contextlib.suppress(HostProblem):
            session = await opening if opening else ""
            if session:
                try:
                    await self.host.interrupt(session)
                    await self.host.remove(session)
                finally:
                    del self.host.listeners[session], self.host.tool_runners[session]
                    self.host.link.send({"type": "own", "session": session})

    async def run_tool(self, tool: str, arguments: Json) -> str:
        if tool not in self.brief.tools or not self.brief.run_tool:
            return f"Error: there is no tool {tool}"
        result = await self.brief.run_tool(tool, arguments)
        if self.steps + 1 >= self.brief.max_calls:  # stop it now, before this result starts another call
            self.events.put_nowait(Event("spent"))
            await asyncio.sleep(0.2)
        return result

    async def send(self, text: str, preview: Preview | None = None) -> str:
        try:
            # On 1.x a system prompt goes with each message; on 2.x it is the opening of the first.
            system = "" if self.host.link.relayed or (self.opening and self.host.major == 2) else self.brief.system
            self.opening = self.opening or asyncio.ensure_future(self.open(preview is not None))
            session = await asyncio.shield(self.opening)
            self.events, self.steps = asyncio.Queue(), 0
            await self.host.prompt(session, text, self.model, system)
            await self.follow(session, preview)
            answers = [message for message in await self.host.messages(session, 3) if message.role == "agent"]
        except HostProblem as problem:
            raise ModelProblem("provider", str(problem)) from None
        if answers and answers[-1].finish == "length":
            raise ModelProblem("truncated", f"{self.model} ran out of output tokens")
        if not answers or answers[-1].finish in ("content-filter", "error"):
            raise ModelProblem("provider", f"{self.model} refused to answer")
        self.reasoning = answers[-1].reasoning
        return answers[-1].text

    async def follow(self, session: str, preview: Preview | None) -> None:
        text, began, spent = "", False, False
        policy = RetryPolicy()
        while True:
            event = await self.events.get()
            began = began or event.kind in ("started", "step")
            if event.kind in ("delta", "step", "retrying"):
                text = text + event.text if event.kind == "delta" else ""
                if preview:
                    preview(text)
            if event.kind in ("retrying", "failed", "lost"):
                self.heed_failure(event, policy)
            at_limit = event.kind == "stepped" and event.text == "tool-calls" and self.steps >= self.brief.max_calls
            if (at_limit or event.kind == "spent") and not spent:
                spent = True
                await self.host.interrupt(session)
            if began and event.kind == "ended":
                if spent:
                    raise ModelProblem("limit", f"{self.model} used all {self.brief.max_calls} steps without answering")
                return
            if began and event.kind in ("interrupted", "deleted") and not spent:
                raise ModelProblem("provider", f"the call to {self.model} was interrupted")

    def heed_failure(self, event: Event, policy: RetryPolicy) -> None:
        """OpenCode retries by itself, for days if need be. Raise where our own policy would give up."""
        cause = f"{self.model} failed: {one_line(redact(event.text))}"
        final = ModelProblem("quota" if event.flag else "provider", cause)
        if event.kind != "retrying" or event.flag:
            raise final
        try:
            policy.next_wait(ModelProblem("transient", cause))
        except ModelProblem:
            raise final from None
        self.retries += 1


# ---- A private OpenCode server ---------------------------------------------------------------------------------------

PROVIDER_KEYS = ("provider", "providers", "enabled_providers", "disabled_providers", "model", "small_model", "policies")
SERVER_START_SECONDS = 60
TOOL_REGISTRATION_SECONDS = 0.2


def repository_tools(root: str, folders: Sequence[str] = ()) -> RepositoryTools:
    """The tools for a project, which also withhold what the user's read rules keep from the main agent."""
    try:
        rules = load_host_config(root).ruleset()
    except (Problem, OSError):  # OpenCode itself would not start with these files, so no rule is in force
        rules = None
    return RepositoryTools(root, folders, rules)


@command("mcp", "", argument("folders", "the repository, then further folders", nargs="+"))
def mcp_command(options: argparse.Namespace) -> None:
    """Serve the repository tools over MCP on standard input and output."""

    def too_slow(*_: object) -> None:
        raise ValueError("the search took too long; use a simpler pattern or a smaller folder")

    def reply(number: object, **outcome: Json) -> None:
        print(json.dumps({"jsonrpc": "2.0", "id": number, **outcome}), flush=True)

    signal.signal(signal.SIGALRM, too_slow)
    repository = repository_tools(options.folders[0], options.folders[1:])
    for line in sys.stdin.buffer:
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            reply(None, error={"code": -32700, "message": "not JSON"})
            continue
        if dig(message, "id") is None or not dig(message, "method"):
            continue
        result = answer_mcp(repository, message["method"], message.get("params"))
        if result is None:
            reply(message["id"], error={"code": -32601, "message": "no such method"})
        else:
            reply(message["id"], result=result)


def private_folder(*parts: str) -> str:
    """The same for every run, as 2.x records a project for each folder that it has worked in."""
    return os.path.realpath(state_folder("private", *parts))


def private_config(major: int, folders: Sequence[str]) -> Json:
    """The user's providers, and nothing that runs: no plugin, MCP server or instruction of theirs or a project's."""
    config: Json = {"share": "disabled", "snapshot": False, "autoupdate": False}
    removals: list[str] = []
    for document in read_documents("", major):
        config = merge_deep(config, {key: document.data[key] for key in PROVIDER_KEYS if key in document.data})
        removals += [each for each in dig(document.data, "plugins", default=()) if str(each).startswith("-")]
    system, server = prompt("side-session"), {"type": "local", "command": own_command("mcp", *folders)}
    if major == 1:
        config["agent"] = {AGENT: {"mode": "primary", "prompt": system, "permission": {"*": "deny"}}}
        config["mcp"] = {"repo": server} if folders else {}
    else:
        config["plugins"] = removals
        config["agents"] = {AGENT: {"mode": "primary", "system": system}}
        config["mcp"] = {"servers": {"repo": {**server, "codemode": False}} if folders else {}}
    return config


def narrow_providers(config: Json, models: Sequence[str]) -> Json | None:
    """1.x spends a third of its start on converting its list of all the world's providers.

    Return the part of that list which these models need, and switch off the rest in `config`; None in any doubt.
    """
    wanted = [str(name or config.get("model") or "").partition("/") for name in models]
    if not wanted or any(os.environ.get(f"OPENCODE_MODELS_{name}") for name in ("PATH", "URL")):
        return None
    listed = xdg("cache", "opencode", "models.json")
    try:
        listing = json.loads(read_bytes(listed, 64 << 20)) if os.path.exists(listed) else {}
    except (Problem, OSError, ValueError):
        return None
    has_logins = os.path.exists(xdg("data", "opencode", "auth.json")) or "OPENCODE_AUTH_CONTENT" in os.environ
    if not isinstance(listing, dict) or (has_logins and not listing):  # a login for an unlisted provider stops it
        return None
    for provider, _, model in wanted:
        own = dig(config, "provider", provider)
        is_self_contained = dig(own, "npm") and dig(own, "options", "baseURL")
        if not is_self_contained and not dig(listing, provider, "models", model):
            return None
    needed = {provider for provider, _, _ in wanted}
    config["disabled_providers"] = [*dig(config, "disabled_providers", default=()), *sorted({*listing} - needed)]
    return {name: entry for name, entry in listing.items() if name in needed}


def private_environment(major: int, config: Json, password: str) -> dict[str, str]:
    theirs = ("OPENCODE_CONFIG", "OPENCODE_PERMISSION", "OPENCODE_TUI_CONFIG", "OPENCODE_SERVER_USERNAME", "GIT_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    for name in ("PROJECT_CONFIG", "CLAUDE_CODE", "EXTERNAL_SKILLS", "AUTOUPDATE", "LSP_DOWNLOAD", "AUTOCOMPACT"):
        environment[f"OPENCODE_DISABLE_{name}"] = "1"
    environment.update(
        OPENCODE_CONFIG_CONTENT=json.dumps(config),
        OPENCODE_SERVER_PASSWORD=password,
        OPENCODE_PASSWORD=password,
        OPENCODE_TEST_HOME=private_folder("work"),  # hides ~/.opencode
        PWD=private_folder("work"),
    )
    git_program = find_program("git")
    if git_program and not shutil.which("git"):  # without it, OpenCode sees no repository around its folder
        environment["PATH"] = os.pathsep.join(filter(None, (os.environ.get("PATH"), os.path.dirname(git_program))))
    if major == 1:
        environment.update(XDG_CONFIG_HOME=private_folder(), OPENCODE_PURE="1", OPENCODE_DB=":memory:")
    else:  # its logins live in its database, so it keeps the real one, and we delete our sessions
        environment.update(OPENCODE_CONFIG_DIR=private_folder("config"))
    return environment


async def listening_url(child: Child) -> str:
    said: list[str] = []
    while line := await child.line():
        found = re.search(r"listening on (http://127\.0\.0\.1:\d+)", line)
        if found:
            return found[1]
        said.append(line)
    raise HostProblem(f"OpenCode did not start: {one_line(redact(' '.join(said)), 400)}")


async def pump_private(link: HttpLink, host: Host, connected: asyncio.Event) -> None:
    try:
        async for raw in link.events(host.event_paths[0]):
            connected.set()
            host.receive(raw, 0)
    except HostProblem as problem:
        connected.set()
        for listener in list(host.listeners.values()):
            listener(Event("lost", text=str(problem)))


async def await_tools(host: Host) -> None:
    """A call made before our MCP server has connected would lack its tools."""
    while (status := (await host.mcp_servers()).get("repo", "pending")) == "pending":
        await asyncio.sleep(0.02)
    if status != "connected":
        raise HostProblem(f"OpenCode could not start our repository tools ({status})")
    if host.major == 2:  # it takes them in on a timer, 100 ms later, and announces nothing
        await asyncio.sleep(TOOL_REGISTRATION_SECONDS)


async def remove_orphans(host: Host) -> None:
    """A run that was killed has left its sessions in the user's database."""
    with contextlib.suppress(HostProblem, OSError):
        for info in [event.info for event in await host.catch_up() if event.info]:
            if info.owner and not is_locked(private_folder("owners", info.owner)):
                await host.remove(info.id)


def hold_owner_lock(stack: contextlib.AsyncExitStack) -> str:
    """A name for our sessions, whose lock tells other runs that they are in use."""
    owner = os.urandom(8).hex()
    path = private_folder("owners", owner)
    stack.callback(os.close, cast(int, take_lock(path)))
    stack.callback(os.unlink, path)
    return owner


def lay_boundary(git_dir: str) -> None:
    """An empty repository. 1.x runs the plugins of each folder up to the nearest one, whatever it is told."""
    for name in ("objects", "refs"):
        os.makedirs(os.path.join(git_dir, name), exist_ok=True)
    write_file(git_dir + "/HEAD", "ref: refs/heads/main\n")


def start_private(stack: contextlib.AsyncExitStack, program: str, environment: Json, listing: Json | None) -> Child:
    for name in ("work", "config"):
        os.makedirs(private_folder(name), exist_ok=True)
    if not os.path.exists(private_folder("work", ".git", "HEAD")):
        lay_boundary(private_folder("work", ".git"))
    if listing is not None:
        file = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix=NAME + "-", suffix=".json"))
        print(json.dumps(listing), file=file, flush=True)
        environment = {**environment, "OPENCODE_MODELS_PATH": file.name}
    serve = [program, "serve", "--hostname", "127.0.0.1", "--port", "0"]
    child = Child(serve, cwd=private_folder("work"), env=environment, stderr=subprocess.STDOUT)
    stack.callback(child.end)
    return child


@contextlib.asynccontextmanager
async def private_server(folders: Sequence[str] = (), models: Sequence[str] = ()) -> AsyncIterator[Host]:
    """An isolated OpenCode for model calls. With folders, its sessions can be given the repository tools.

    Naming all the `models` that will be asked, with "" for the default, lets it start sooner.
    """
    program = find_opencode()
    kind = host_class(opencode_version(program))
    password, config = os.urandom(16).hex(), private_config(kind.major, folders)
    listing = narrow_providers(config, models) if kind.major == 1 else None
    async with contextlib.AsyncExitStack() as stack:
        owner = hold_owner_lock(stack)
        child = start_private(stack, program, private_environment(kind.major, config, password), listing)
        try:
            url = await with_deadline(listening_url(child), SERVER_START_SECONDS)
            link = HttpLink(url, password, private_folder("work"), "opencode")
            host, connected = kind(link, private_folder("work"), owner), asyncio.Event()
            host.has_our_agent = True
            for task in map(asyncio.ensure_future, (child.finish(), pump_private(link, host, connected))):
                stack.callback(task.cancel)
            ready: list[Awaitable[object]] = [connected.wait(), host.catalog()]
            if folders:
                ready.append(await_tools(host))
            if kind.major == 2:
                ready.append(remove_orphans(host))
            await with_deadline(asyncio.gather(*ready), SERVER_START_SECONDS)
        except asyncio.TimeoutError:
            raise HostProblem(f"OpenCode did not start within {SERVER_START_SECONDS} s") from None
        yield host


# ---- OpenCode's database ---------------------------------------------------------------------------------------------

# For each permission, the argument of a call that a request has as its pattern.
CALL_ARGUMENTS = {
    "bash": "command",
    "webfetch": "url",
    "task": "subagent_type",
    "skill": "name",
    "glob": "pattern",
    "grep": "pattern",
}
# The layouts that we know, each as the table that holds tool calls and the table of their sessions.
CALL_TABLES = (("part", "session"), ("session_message", "session_v2"), ("session_part", "session_v2"))
MAX_PAST_CALLS = 50000


@contextlib.contextmanager
def host_database(notes: list[str]) -> Iterator[sqlite3.Connection]:
    """Open OpenCode's own database, read-only, as the schema `host`.

    If it cannot be read, or the block fails on its layout, that is added to `notes` and not raised.
    """
    path = xdg("data", "opencode", "opencode.db")
    quiet = "" if os.path.exists(path + "-wal") else "&immutable=1"  # else opening it would create files beside it
    escaped = path.replace("%", "%25").replace("?", "%3f").replace("#", "%23")
    with contextlib.closing(sqlite3.connect(":memory:", uri=True)) as connection:
        try:
            if os.path.exists(path):
                connection.execute("ATTACH ? AS host", (f"file:{escaped}?mode=ro{quiet}",))
        except sqlite3.Error as error:
            notes.append(f"OpenCode's database could not be opened ({error})")
        try:
            yield connection
        except (sqlite3.Error, ValueError, KeyError, TypeError, AttributeError) as error:
            notes.append(f"OpenCode's database has a layout that this version does not know ({error})")


def host_tables(connection: sqlite3.Connection) -> set[str]:
    is_attached = len(connection.execute("PRAGMA database_list").fetchall()) > 1
    if not is_attached:
        return set()
    return {name for (name,) in connection.execute("SELECT name FROM host.sqlite_master")}


class PastCall(NamedTuple):
    """A tool call in OpenCode's database, as the request that it would raise."""

    directory: str
    agent: str
    at: int
    permission: str
    arguments: Json
    completed: bool
    rejected: bool


def past_calls(connection: sqlite3.Connection) -> Iterator[PastCall]:
    """Yield each stored tool call of either major, the newest first."""
    tables = host_tables(connection)
    layouts = [layout for layout in CALL_TABLES if set(layout) <= tables]
    if tables and not layouts:
        raise ValueError("it has no table of tool calls")
    for parts, sessions in layouts:
        query = (
            f"SELECT s.directory, p.time_created, p.data FROM {parts} p JOIN {sessions} s ON s.id = p.session_id "
            f"""WHERE instr(p.data, '"state"') ORDER BY p.rowid DESC LIMIT {MAX_PAST_CALLS}"""
        )
        for directory, at, data in connection.execute(query):
            record = json.loads(data)
            agent = str(record.get("agent") or "build")
            for part in record.get("content") or [record]:  # a row is a whole message, or one part
                state = dig(part, "state")
                if isinstance(dig(state, "input"), dict):
                    permission = permission_of(str(part.get("tool") or part["name"]))
                    completed = state.get("status") == "completed"
                    rejected = bool(re.search(r"user (?:rejected|declined)", str(state.get("error", ""))))
                    yield PastCall(directory, agent, int(at), permission, state["input"], completed, rejected)


def inferred_patterns(call: PastCall) -> list[str]:
    """Work out the patterns that OpenCode would have asked about for a call; none if the call does not tell."""
    if call.permission in ("edit", "read"):
        paths = paths_of(ToolCall("", call.permission, call.arguments), call.directory)
        return [os.path.relpath(path, project_root(call.directory)) for path in paths]
    if call.permission not in CALL_ARGUMENTS:
        return ["*"]
    text = str(call.arguments.get(CALL_ARGUMENTS[call.permission]) or call.arguments.get("agent") or "*")
    if call.permission != "bash":
        return [text]
    try:
        nodes = list(simple_commands(ShellReader(text).read()))
    except FormatProblem:
        return [text.strip()]
    return [node.source for node in nodes if is_listed(node)]


def major_of_host_database() -> int:
    """Tell the major from the tables in OpenCode's database, or return 0."""
    with host_database([]) as connection:
        tables = host_tables(connection)
        if "session_v2" in tables:
            return 2
        if "part" in tables:
            return 1
    return 0


def saved_grants(root: str | None, notes: list[str]) -> list[Rule]:
    """List what 2.x remembers of the answer `always`, in one project or in all."""
    grants = []
    with host_database(notes) as connection:
        if {"permission", "project", "session_v2"} <= host_tables(connection):
            query = (
                "SELECT action, resource FROM permission g WHERE ?1 OR project_id IN (SELECT id FROM project WHERE "
                "worktree = ?2 UNION SELECT project_id FROM session_v2 WHERE directory = ?2)"
            )
            rows = connection.execute(query, (root is None, storable(root)))
            grants = [Rule(neutral_name(name), redact(text), "allow", "saved by `always`") for name, text in rows]
    return grants


def likely_major() -> int:
    """Guess the major: the one we last ran with, else that of the `opencode` on PATH, else that of the database."""
    if last_seen_major():
        return last_seen_major()
    program = shutil.which("opencode")
    if program:
        with contextlib.suppress(Problem, OSError, subprocess.SubprocessError):
            return host_class(opencode_version(program)).major
    return major_of_host_database()


# ======================================================================================================================
# Part: Runtime
#
# What the tools in the resident process stand on. A `Project` is one directory on one server. Its `Dispatcher` applies
# each event to a `Conversation`, and then tells every `Tool`. A tool speaks to the agent only through `Steering`, draws
# only through the `Panel`, and tells other tools something only by publishing a `Fact`. To add a tool, give it a part
# of its own, subclass `Tool`, and end the part with `register_tool`.
#
# What must stay true: no tool depends on the order of the tools; one tool's failure is logged and stops no other;
# events are hints, so what is pending is read again on connecting; what limits the agent survives a restart, in
# `Memory`.
# ======================================================================================================================


# ---- Conversations ---------------------------------------------------------------------------------------------------

HUMAN_SECONDS = 0.25  # nobody reads a prompt and answers it faster
CASCADE_SECONDS = 0.25  # within this, OpenCode closes the other requests that an `always` or a `reject` covers
KEPT_CONVERSATIONS = 200
KEPT_IDLE_SESSIONS = 50  # the subagents of one conversation that have finished
KEPT_IDS = 2000  # of foreign sessions, and of closed requests
KEPT_UTTERANCES = 6


class InHand(NamedTuple):
    """A tool is working on a pending request, so nobody need be fetched yet."""

    pending: str  # its id


class NeedsPerson(NamedTuple):
    """Only the person can answer this request or question."""

    pending: str
    kind: Literal["attention", "unsafe", "question"]
    reason: str = ""  # in Markdown


class Approved(NamedTuple):
    """We approved a request on a model's word."""

    subject: str


class Stopped(NamedTuple):
    """The agent has stopped, and this says how.

    None is published after Esc or a rejection, as the person knows of those.
    """

    outcome: Literal["finished", "error", "paused"]
    text: str = ""


# What a tool may publish on a conversation. The notifier and `status` read these, and never a tool's own state.
Fact = Union[InHand, NeedsPerson, Approved, Stopped]


class Session:
    """One session, a root's or a subagent's, and how its latest run stands. Only its `Conversation` changes it."""

    def __init__(self, info: SessionInfo) -> None:
        self.info = info
        self.busy = False  # a run is under way
        self.retrying = False
        self.compacting = False
        self.interrupted = False  # its latest run was
        self.runs = 0  # that we have seen start
        self.in_step = False  # a model call is under way
        self.finish = ""  # how this run's last step finished, in OpenCode's word, such as "stop" or "tool-calls"
        self.failure = ""  # that step's error

    @property
    def answered(self) -> bool:
        """Whether its run ended with a final answer."""
        if self.busy or self.interrupted or self.failure:
            return False
        return self.finish not in ("", "tool-calls")

    def ending(self) -> Stopped | None:
        """Return how its run ended, or None unless that was with an error or a final answer."""
        if self.failure:
            return Stopped("error", self.failure)
        if self.answered:
            return Stopped("finished")
        return None


# Who answered a request. A "client" is a program, as it was too fast for a person. In a "cascade" OpenCode closed it
# along with another request.
Answerer = Literal["human", "client", "cascade", "reviewer"]


class Pending:
    """A request or a question that an agent waits on. A question is given a stand-in `request` that holds its text.

    Its `Conversation` records the answer, and the `Dispatcher` who gave it. The reviewer sets `command` and `approval`.
    """

    def __init__(self, event: Event) -> None:
        self.id = event.id
        self.session = event.session
        self.is_question = not event.request
        self.request = event.request or Request(event.id, event.session, "question", [event.text])
        self.command = self.request.command  # on 2.x the request lacks it, and the reviewer fills it in
        self.agent = ""
        self.asked = event.at  # in seconds since 1970; 0 if we learned of it by catching up
        self.answered = 0.0
        self.response = ""  # once, always or reject; or the answer to a question
        self.by: Answerer | None = None
        self.approval: asyncio.Future[bool] | None = None  # our own reply, while it is on its way

    @property
    def subject(self) -> str:
        """What is being asked, as one redacted line, such as "bash: make test"."""
        what = self.command or " ".join(self.request.patterns)
        if not self.is_question:
            what = f"{self.request.permission}: {what}"
        return one_line(redact(what))


class Conversation:
    """One root session and its descendants, with all that we know of how they stand.

    The `Dispatcher` changes it through `apply`, and `Project.publish` through `learn`. A tool changes only its own
    entries in `kept`, `holds` and `states`, and may fill in `todos`; `Steering` counts the `steers`.
    """

    def __init__(self, root: SessionInfo) -> None:
        self.id = root.id
        self.root = Session(root)
        self.sessions = {root.id: self.root}
        self.pending_by_id: dict[str, Pending] = {}
        self.said: deque[str] = deque(maxlen=KEPT_UTTERANCES)  # by the human
        self.recalled = False  # whether `said` reaches back before we attached
        self.prompts = 0  # how many messages the human has sent
        self.edits = 0  # how many calls of an editing tool have completed
        self.user_stop = ""  # why the human stopped it, until they speak again
        self.goal = False  # whether /goal is active, under which OpenCode carries on by itself
        self.goal_is_recalled = False  # whether we know that only from before a restart
        self.kept: Json = {}  # what tools want to find again after a restart
        self.todos: Sequence[Todo] | None = None  # None until we have read them
        self.turn_started = 0.0
        self.handling: dict[str, InHand | NeedsPerson] = {}  # what was last published of each pending request
        self.ending: Stopped | None = None
        self.holds: set[str] = set()  # tools that may yet wake the agent
        self.steers: Counter[str] = Counter()  # how often each source has steered since the human last spoke
        self.states: dict[object, Any] = {}  # each tool's own
        self.recorded: tuple[object, ...] = ()  # the status that was last written to the store

    @property
    def busy(self) -> bool:
        return any(session.busy for session in self.sessions.values())

    def queue(self) -> list[Pending]:
        """List what is pending, in the order in which OpenCode presents it."""
        return sorted(
            self.pending_by_id.values(), key=lambda pending: (pending.is_question, pending.session, pending.id)
        )

    def learn(self, fact: Fact) -> None:
        """Keep a fact that says how things stand. An approval is only news."""
        if isinstance(fact, Stopped):
            self.ending = fact
        elif isinstance(fact, (InHand, NeedsPerson)) and fact.pending in self.pending_by_id:
            self.handling[fact.pending] = fact

    def need_of(self, pending: Pending) -> NeedsPerson | None:
        """Return why the person must answer this, or None while a tool has it in hand."""
        unclaimed = NeedsPerson(pending.id, "question" if pending.is_question else "attention")
        fact = self.handling.get(pending.id, unclaimed)
        return fact if isinstance(fact, NeedsPerson) else None

    def status(self) -> tuple[Literal["blocked", "working", "ended"], str]:
        """Return its state, and the reason in a few words, as the command `status` shows them."""
        front = next(iter(self.queue()), None)
        if front and self.need_of(front):
            return "blocked", front.subject
        if front:
            return "working", f"reviewing {front.subject}"
        if self.root.busy and self.root.retrying:
            return "working", "retrying"
        if self.root.busy and self.root.compacting:
            return "working", "compacting"
        if self.root.busy:
            return "working", self.root.info.agent
        if self.busy:
            return "working", "a subagent works"
        if self.holds:
            return "working", "may be woken"
        if not self.ending:
            return "ended", self.user_stop or "finished"
        if self.ending.outcome == "error":
            return "ended", "error: " + one_line(redact(self.ending.text))
        return "ended", self.ending.text or "finished"

    def close(self, pending_id: str) -> Pending:
        """Take a request or a question off the pending ones, and return it."""
        self.handling.pop(pending_id, None)
        return self.pending_by_id.pop(pending_id)

    def memory(self) -> Json:
        """What must survive a restart of our process, as OpenCode may not be able to tell us again."""
        pending = [
            [each.session, each.id, each.request.permission, [one_line(redact(text)) for text in each.request.patterns]]
            for each in self.pending_by_id.values()
        ]
        facts = {
            "stopped": self.user_stop,
            "goal": self.goal,
            "steers": dict(self.steers),
            "pending": pending,
            "kept": {name: value for name, value in self.kept.items() if value},
        }
        return {name: value for name, value in facts.items() if value}

    def recall(self, memory: Json) -> None:
        """Restore what `memory` gave before a restart. The questions come back as events, on catching up."""
        self.user_stop = memory.get("stopped", "")
        self.goal = self.goal_is_recalled = memory.get("goal", False)
        self.steers.update(memory.get("steers", {}))
        self.kept = dict(memory.get("kept", {}))

    def apply(self, event: Event) -> list[Pending]:
        """Take in one event, and return the pending requests and questions that it closes."""
        session = self.sessions[event.session]
        kind = event.kind
        if kind in ("stepped", "replied") and not session.runs:  # its run began before we did
            self.change_run(session, Event("started", event.session))
        if kind in ("step", "stepped", "retrying", "ended"):
            session.in_step = kind == "step"
        if kind in ("asked", "question"):
            pending = Pending(event)
            pending.agent = session.info.agent
            self.pending_by_id[event.id] = pending
        elif kind in ("replied", "answered"):
            return self.answer(event)
        elif kind == "prompt" and session is self.root:
            self.start_turn(event)
        elif kind in ("started", "ended", "interrupted", "deleted", "moved"):
            return self.change_run(session, event)
        else:
            self.note(session, event)
        return []

    def start_turn(self, event: Event) -> None:
        """Take in a message from the human, which lifts their stop and starts the counts of steers afresh."""
        self.said.append(event.text)
        self.prompts += 1
        self.user_stop = ""
        self.ending = None
        self.steers.clear()
        if self.goal_is_recalled:  # we may have missed its end
            self.goal = False
        self.turn_started = event.at

    def note(self, session: Session, event: Event) -> None:
        """Take in an event that only tells us something about a session, and neither opens nor closes anything."""
        kind, info = event.kind, session.info
        if event.info:
            session.info = event.info._replace(
                agent=event.info.agent or info.agent, model=event.info.model or info.model
            )
        elif kind in ("step", "agent"):
            session.info = info._replace(agent=event.text or info.agent, model=event.model or info.model)
            session.retrying = False
            if kind == "step":
                session.failure = ""
        elif kind == "title":
            session.info = info._replace(title=event.text)
        elif kind == "stepped":
            session.finish = event.text or "stop"
            session.retrying = session.compacting = False
        elif kind == "failed":
            session.failure = event.text
        elif kind == "retrying":
            session.retrying = True
        elif kind == "compacting":
            session.compacting = event.flag
        elif event.call:
            if event.call.name in EDIT_TOOLS and event.call.status == "completed":
                self.edits += 1
        elif kind == "goal":
            self.goal = event.flag
            self.goal_is_recalled = False
        elif kind == "todos" and session is self.root:
            self.todos = event.todos

    def answer(self, event: Event) -> list[Pending]:
        """Take in an answer, and return the request or question that it closes, if we knew of that."""
        if event.text == "reject" and event.kind == "replied":
            self.user_stop = "you rejected a permission"
        if event.id not in self.pending_by_id:
            return []
        pending = self.close(event.id)
        pending.response = event.text
        pending.answered = event.at
        if pending.is_question and event.text:
            self.said.append(answer_to_question(pending.request.patterns[0], event.text))
        return [pending]

    def change_run(self, session: Session, event: Event) -> list[Pending]:
        """Take in the start or the end of a run. An end closes what was pending in its session, and returns that."""
        is_root = session is self.root
        if event.kind == "started":
            if not session.busy:
                session.runs += 1
                session.busy = True
                session.interrupted = False
                session.finish = session.failure = ""
                self.turn_started = self.turn_started or event.at or time.time()
                if is_root:
                    self.ending = None
            return []
        if event.kind == "interrupted":
            session.interrupted = True
            if is_root and not self.user_stop:
                self.user_stop = "you interrupted it"
        else:
            session.busy = session.retrying = session.compacting = False
            if is_root:
                self.ending = session.ending()
        all_go = is_root and event.kind in ("deleted", "moved")  # we shall hear no more of its descendants either
        gone = [pending for pending in self.pending_by_id.values() if all_go or pending.session == event.session]
        return [self.close(pending.id) for pending in gone]


def is_cascade(pending: Pending, previous: Pending) -> bool:
    """Say whether OpenCode closed this request by itself, because of the answer to `previous`.

    A `reject` also rejects the session's other requests, and an `always` grants those that its patterns cover.
    """
    was_waiting = pending.asked <= previous.answered
    followed_at_once = pending.answered - previous.answered <= CASCADE_SECONDS
    if not was_waiting or not followed_at_once:
        return False
    if pending.response == "reject":
        return previous.response == "reject" and pending.session == previous.session
    if previous.response != "always" or pending.request.permission != previous.request.permission:
        return False
    granted = previous.request.always
    return all(any(matches(pattern, text) for pattern in granted) for text in pending.request.patterns)


def who_answered(pending: Pending, previous: Pending | None) -> Answerer:
    """Work out from the timing who answered a request, as OpenCode does not say.

    `previous` is the last request that somebody answered with always or reject.
    """
    if previous and is_cascade(pending, previous):
        return "cascade"
    if pending.answered - pending.asked < HUMAN_SECONDS:
        return "client"
    return "human"


# ---- Finding and remembering conversations ---------------------------------------------------------------------------


class Memory:
    """Small files, one for each conversation or directory, that carry our state across a restart.

    They are written at once, and not through the store's thread, as a count must be safe before it is acted on.
    """

    def __init__(self) -> None:
        self.written: dict[str, Json] = {}  # what each recently used file holds, by its scope

    @staticmethod
    def path(scope: str) -> str:
        return state_folder("memory", digest(scope)[:32] + ".json")

    def read(self, scope: str) -> Json:
        """Return what was kept for a conversation or a directory. A missing or damaged file counts as empty."""
        if scope not in self.written:
            try:
                found = parse_file(self.path(scope), parse_json_object)
            except (OSError, Problem):
                found = {}
            remember(self.written, scope, found, 2 * KEPT_CONVERSATIONS)
        return self.written[scope]

    def write(self, scope: str, memory: Json) -> None:
        """Save what is to be kept, if it has changed. When that is nothing, the file is removed."""
        if memory == self.read(scope):
            return
        with contextlib.suppress(OSError):  # a full disk must not stop the tools; the next change tries again
            if memory:
                write_file(self.path(scope), json.dumps(memory), 0o600)
            else:
                os.unlink(self.path(scope))
            self.written[scope] = memory


class Conversations:
    """Every conversation of one directory, found by any of its sessions.

    `find` adds to it, and `drop` takes away. `by_root` holds the conversations in the order in which we met them.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self.memory = Memory()
        self.by_session: dict[str, Conversation] = {}
        self.by_root: dict[str, Conversation] = {}
        self.foreign: dict[str, bool] = {}  # sessions of other directories, and those that tools like us open

    async def find(self, session: str, info: SessionInfo | None = None) -> Conversation | None:
        """Return the conversation that a session belongs to, or None if it is not one of this directory's.

        A session that is new to us is looked up, with its parents, and is kept.
        """
        if session in self.by_session or session in self.foreign or not session:
            return self.by_session.get(session)
        try:
            info = info or await self.host.session(session)
        except HostProblem:
            return None
        conversation = None
        if info.parent and not info.owner:
            conversation = await self.find(info.parent)
        if session in self.by_session:  # somebody else looked it up meanwhile
            return self.by_session[session]
        is_root = not info.parent and not info.owner
        if is_root and os.path.realpath(info.directory) == os.path.realpath(self.host.directory):
            conversation = self.by_root[session] = Conversation(info)
            conversation.recall(self.memory.read(session))
        if not conversation:
            if is_root or info.owner or info.parent in self.foreign:  # else the parent's look-up failed: try again
                remember(self.foreign, session, True, KEPT_IDS)
            return None
        idle = [key for key, known in conversation.sessions.items() if not known.busy and key != conversation.id]
        for old in idle[:-KEPT_IDLE_SESSIONS]:
            self.drop(old)
        conversation.sessions.setdefault(session, Session(info))
        self.by_session[session] = conversation
        return conversation

    def drop(self, session: str) -> None:
        """Forget a session. With a root session, its whole conversation goes."""
        conversation = self.by_session[session]
        leaving = [session]
        if session == conversation.id:
            leaving = list(conversation.sessions)
        for key in leaving:
            del self.by_session[key]
            del conversation.sessions[key]
        self.by_root.pop(session, None)

    def has(self, conversation: Conversation) -> bool:
        """Say whether we still follow it, which ends when it is deleted, moves, or is pushed out of memory."""
        return conversation.id in self.by_root

    def keep(self, conversation: Conversation) -> None:
        """Save what must survive a restart, unless the conversation has gone."""
        if self.has(conversation):
            self.memory.write(conversation.id, conversation.memory())

    def recalled_pending(self, working: Collection[str]) -> list[Event]:
        """What was pending in these sessions when our last process ended. Too little is kept to approve any of it."""
        events = []
        for root in working:
            for session, name, permission, patterns in self.memory.read(root).get("pending", ()):
                if session not in working:
                    continue
                if permission == "question":
                    events.append(Event("question", session, name, patterns[0]))
                else:
                    events.append(Event("asked", session, name, request=Request(name, session, permission, patterns)))
        return events

    def surplus(self) -> list[Conversation]:
        """List the oldest idle conversations, as many as we have too many in memory. The newest is never among them."""
        excess = len(self.by_root) - KEPT_CONVERSATIONS
        idle: list[Conversation] = []
        for conversation in list(self.by_root.values())[:-1]:
            if len(idle) >= excess:
                break
            if not (conversation.busy or conversation.holds or conversation.pending_by_id):
                idle.append(conversation)
        return idle

    async def said(self, conversation: Conversation) -> list[str]:
        """Return the human's recent words, including those from before we attached."""
        if not conversation.recalled:
            earlier = list(utterances(await self.host.messages(conversation.id, 200)))
            known = [text for text in conversation.said if text not in earlier]
            conversation.said = deque([*earlier, *known], maxlen=KEPT_UTTERANCES)
            conversation.recalled = True
        return list(conversation.said)


# ---- Views -----------------------------------------------------------------------------------------------------------

INLINE_MARKDOWN = regex(r"`([^`\n]+)`|\*\*([^*\n]+)\*\*")  # `code` or **bold**
Tone = Literal["text", "muted", "accent", "success", "warning", "error"]  # the colours of OpenCode's theme
# The tone and boldness of the pieces that INLINE_MARKDOWN splits a line into, in turn: text, `code` and **bold**.
INLINE_STYLES: tuple[tuple[Tone, bool], ...] = (("text", False), ("accent", False), ("text", True))


class Span(NamedTuple):
    """A piece of one line in the panel, all in one style."""

    text: str
    tone: Tone = "text"
    bold: bool = False
    action: str = ""  # what a click on it asks for


Line = Sequence[Span]


class View(NamedTuple):
    """What the panel draws for one conversation. The strip stands in where the sidebar is hidden."""

    sidebar: Sequence[Line] = ()
    strip: Line = ()
    keys: Mapping[str, str] = {}  # the action that each key asks for
    on_form: str = ""  # the action to report when one of OpenCode's own forms opens


def markdown_lines(text: str) -> list[Line]:
    """Render Markdown's headings, lists, bold and code for the panel.

    Links, images and HTML stay the text that they are.
    """
    lines: list[Line] = []
    in_code = False
    for line in plain(text).expandtabs(2).strip().split("\n"):
        if line.lstrip().startswith("```"):
            in_code = not in_code
        elif in_code:
            lines.append([Span(line, "accent")])
        elif re.match(r"#{1,6} ", line):
            lines.append([Span(line.lstrip("# "), bold=True)])
        else:
            bulleted = re.sub(r"^(\s*)[-*+] ", r"\1• ", line)
            pieces = INLINE_MARKDOWN.split(bulleted)  # text, code, bold, text and so on, with None for what is absent
            styles = itertools.cycle(INLINE_STYLES)
            lines.append([Span(piece, tone, bold) for piece, (tone, bold) in zip(pieces, styles) if piece])
    return lines


def text_lines(text: str, tone: Tone = "text") -> list[Line]:
    """Turn text into lines for the panel, all in one tone."""
    return [[Span(line, tone)] for line in plain(text).expandtabs(2).split("\n")]


def lines_text(lines: Iterable[Line]) -> str:
    """Turn the panel's lines back into text, without their styles."""
    return "\n".join("".join(span.text for span in line) for line in lines)


# ---- Tools and their tasks -------------------------------------------------------------------------------------------


def owner_lock(owner: str) -> str:
    """Return the path of the lock that the process serving a project holds for as long as it lives."""
    return state_folder("owners", re.sub(r"\W", "", owner))


def log_fault(text: str) -> None:
    """Add a redacted line to faults.log. Past a megabyte, the log becomes faults.log.old and a new one starts."""
    path = state_folder("faults.log")
    with contextlib.suppress(OSError):
        if os.path.exists(path) and os.path.getsize(path) > 1 << 20:
            os.replace(path, path + ".old")
        descriptor = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600)
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(f"{iso_time(now_ms())} {plain(redact(text))}\n")


def contain(work: Callable[..., object], *arguments: object) -> None:
    """Run something whose failure must not stop the other tools. The failure goes to faults.log."""
    try:
        work(*arguments)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        log_fault(f"{explain(error)} (in {frames[-1].name}, line {frames[-1].lineno})")


class Tasks:
    """A project's background tasks, and the conditions that they wait on. Any tool adds to both."""

    def __init__(self) -> None:
        self.running: set[asyncio.Task[Any]] = set()
        self.waiters: dict[asyncio.Future[bool], Callable[[], object]] = {}

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that ends with the project, and whose failure is contained."""
        task = asyncio.ensure_future(work)
        self.running.add(task)
        task.add_done_callback(self.finished)
        return task

    def finished(self, task: asyncio.Task[Any]) -> None:
        """Forget a task that has ended, and log its failure if it had one."""
        self.running.discard(task)
        if not task.cancelled():
            contain(task.result)

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Wait for a change in some conversation that makes the condition true. Return False if the time runs out."""
        if condition():
            return True
        future: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self.waiters[future] = condition
        try:
            done, _ = await asyncio.wait([future], timeout=seconds)
            return bool(done)
        finally:
            del self.waiters[future]

    def check_conditions(self) -> None:
        """Wake each task whose condition has come true."""
        for future, condition in self.waiters.items():
            if not future.done() and condition():
                future.set_result(True)


def needs_conversation(conversation: Conversation | None) -> Conversation:
    """Return the conversation that a slash command was given in, or refuse the command if there is none."""
    if not conversation:
        raise Problem("this command is for one conversation", "Open or start one first.")
    return conversation


class Tool(Generic[T]):
    """One of the resident tools. It is told what happened, and keeps a state of its own for each conversation.

    A subclass overrides the methods that it needs. `T` is the type of that state, which only the tool itself changes.
    """

    slash_commands: Mapping[str, str] = {}  # each name, with its title in the palette

    def __init__(self, project: Project) -> None:
        self.project = project
        self.host = project.host
        self.tasks = project.tasks

    def new_state(self) -> T:
        """Make this tool's state for a conversation that it has not seen before."""
        return cast(T, None)

    def state(self, conversation: Conversation) -> T:
        """Return this tool's state for a conversation, which is made on first use."""
        if self not in conversation.states:
            conversation.states[self] = self.new_state()
        return cast(T, conversation.states[self])

    def on_event(self, conversation: Conversation, event: Event) -> None:
        """Hear of an event, which the conversation already shows."""

    def on_closed(self, conversation: Conversation, pending: Pending) -> None:
        """Hear that a request was answered, or went away."""

    def on_missed_answer(self, event: Event) -> None:
        """Hear the answer to a request that we never saw, as it was asked before our process started."""

    def on_fact(self, conversation: Conversation, fact: Fact) -> None:
        """Hear of a fact that some tool has published, which the conversation already shows."""

    def on_change(self, conversation: Conversation) -> None:
        """Look at the conversation again, as anything about it may have changed."""

    async def on_action(self, conversation: Conversation | None, action: str, argument: str, viewer: str) -> None:
        """Act on a key, a click or a slash command in the panel. Every tool is told of each, and picks out its own."""

    async def on_hook(self, conversation: Conversation, name: str, data: Json) -> object:
        """Answer a hook, while OpenCode waits. None leaves it to the other tools."""
        return None

    def view(self, conversation: Conversation) -> View:
        """Return what the panel should draw for this tool."""
        return View()

    async def close(self) -> None:
        """Clean up, as we are about to end."""


class Registration(NamedTuple):
    """What the entry points need to know of one tool."""

    listeners: Sequence[type[Tool[Any]]]
    relay_listeners: Sequence[type[Tool[Any]]]
    has_switch: bool


TOOLS: dict[str, Registration] = {}  # by name; `register_tool` fills it at import


def register_tool(
    name: str,
    settings: ToolSettings | None = None,
    listeners: Sequence[type[Tool[Any]]] = (),
    relay_listeners: Sequence[type[Tool[Any]]] = (),
    switch: str = "",
) -> None:
    """Make a tool known. This one call, at the end of the tool's part, is all that a new tool needs.

    `listeners` run in the resident process, and `relay_listeners` do too, but not under `watch`. With `switch`, which
    says what is switched, the commands `NAME on` and `NAME off` exist. Other commands are declared with `@command`.
    """
    TOOLS[name] = Registration(listeners, relay_listeners, bool(switch))
    if settings:
        declare_settings(name, settings)
    if switch:
        declare_switches(name, switch)


def listeners_for(link: Link) -> list[type[Tool[Any]]]:
    """List the classes that hear a project's events over this kind of link."""
    kinds = [kind for tool in TOOLS.values() for kind in tool.listeners]
    if link.relayed:
        kinds += [kind for tool in TOOLS.values() for kind in tool.relay_listeners]
    return kinds


# ---- Steering the agent ----------------------------------------------------------------------------------------------

MERGE_SECONDS = 1.5  # how long a steer waits for other tools that may be about to speak
STEERING_HOLD = "steering"  # in a conversation's `holds` while a message is on its way


class Steer(NamedTuple):
    """Something that a tool, the `source`, wants to say to an agent."""

    source: str
    limit: int  # of steers from this source for one message of the human's
    text: str  # form feeds divide it into pieces; a piece that several steers share is sent once
    visible: bool = True  # in the TUI's transcript
    still_due: Callable[[], bool] = lambda: True  # asked just before sending


class Steering:
    """The one way to speak to an agent. What falls due together is sent as one message.

    It holds an outbox for each session that has steers waiting. `send` fills it, and `flush` takes it away.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        self.outboxes: dict[str, list[tuple[Steer, asyncio.Future[str]]]] = {}

    async def send(self, conversation: Conversation, session: Session, steer: Steer) -> str:
        """Queue a steer, and wait until it is dealt with. Return why it was not sent, or "" if it was."""
        result: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        if session.info.id not in self.outboxes:
            self.outboxes[session.info.id] = []
            conversation.holds.add(STEERING_HOLD)
            self.project.tasks.spawn(self.flush(conversation, session))
        self.outboxes[session.info.id].append((steer, result))
        self.project.changed(conversation)
        return await result

    @staticmethod
    def refusal(conversation: Conversation, steer: Steer) -> str:
        """Say why a steer may not be sent now, or return "" if it may."""
        if conversation.steers[steer.source] >= steer.limit:
            return f"the limit of {steer.limit} for one message of yours is reached"
        if conversation.user_stop:
            return conversation.user_stop
        if not steer.still_due():
            return "it was no longer due"
        return ""

    async def flush(self, conversation: Conversation, session: Session) -> None:
        """Wait a moment for other tools, send a session's outbox as one message, and tell each sender the result."""
        await self.project.tasks.until(lambda: conversation.holds <= {STEERING_HOLD}, MERGE_SECONDS)
        waiting = [(steer, result) for steer, result in self.outboxes.pop(session.info.id) if not result.done()]
        refusals = [self.refusal(conversation, steer) for steer, _ in waiting]
        due = [steer for (steer, _), refusal in zip(waiting, refusals) if not refusal]
        failure = ""
        runs_before = session.runs
        try:
            if due:
                conversation.steers.update({steer.source for steer in due})
                self.project.conversations.keep(conversation)
                pieces = [piece for steer in due for piece in steer.text.split("\f")]
                text = "\n\n".join(dict.fromkeys(pieces))
                await self.project.host.steer(session.info, text, any(steer.visible for steer in due))
                # Keep the hold until the agent wakes, or the notifier would take the gap for its end.
                await self.project.tasks.until(lambda: session.busy or session.runs > runs_before, 2)
        except HostProblem as problem:
            failure = str(problem)
        finally:
            if not any(key in self.outboxes for key in conversation.sessions):  # else that flush lets go
                conversation.holds.discard(STEERING_HOLD)
            for (_, result), refusal in zip(waiting, refusals):
                if not result.done():
                    result.set_result(refusal or failure)
            self.project.changed(conversation)


# ---- The panel -------------------------------------------------------------------------------------------------------

REDRAW_SECONDS = 0.04
ROLL_CALL_SECONDS = 2  # a TUI that has not answered a ping by then counts as suspended
MAX_VIEWERS = 20
# Each TUI reports these, so that an alert reaches the terminal and the desktop where the person sits.
TERMINAL_VARIABLES = (
    "TERM TERM_PROGRAM TMUX TMUX_PANE DISPLAY WAYLAND_DISPLAY DBUS_SESSION_BUS_ADDRESS SSH_CONNECTION SSH_TTY "
    "GNOME_TERMINAL_SCREEN KITTY_WINDOW_ID"
).split()


class Viewer(NamedTuple):
    """One attached TUI."""

    session: str  # that it shows
    variables: dict[str, str]  # its TERMINAL_VARIABLES
    pid: int = 0  # none from a panel that does not answer a roll call
    machine: str = ""

    @property
    def has_ended(self) -> bool:
        """Whether its process is known to be gone. Of a TUI on another machine we know only what it tells us."""
        if not self.pid or self.machine != os.uname().nodename:
            return False
        try:
            os.kill(self.pid, 0)  # signal 0 only asks whether the process exists
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False


class Panel:
    """Our end of the TUI plugin: it sends views, and receives keys, clicks and slash commands.

    It holds the attached TUIs and what each was last sent. Only it changes those.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        self.viewers: dict[str, Viewer] = {}  # by name, the one last heard from at the end
        if project.host.link.relayed:  # a suspended TUI cannot greet a process that starts meanwhile
            for name, fields in project.conversations.memory.read(project.host.directory).items():
                viewer = Viewer(*fields)
                if not viewer.has_ended and viewer.machine == os.uname().nodename:
                    self.viewers[name] = viewer
        self.roll_calls = itertools.count(1)
        self.answers: dict[int, asyncio.Future[None]] = {}  # awaited, by the number of the roll call
        self.drawn: dict[str, object] = {}  # what each viewer was last sent
        self.timer: asyncio.TimerHandle | None = None  # set while a redraw is due

    def welcome(self) -> None:
        """Tell the TUIs which slash commands to offer, which variables to report, and which forms to watch for."""
        titles = {name: title for tool in self.project.tools for name, title in tool.slash_commands.items()}
        host = self.project.host
        host.tell_panel({"welcome": {"commands": titles, "variables": TERMINAL_VARIABLES, "forms": host.form_titles}})

    async def receive(self, text: str) -> None:
        """Act on a message from a TUI. An action that is not the panel's own goes to every tool."""
        if not text.startswith(PANEL_PREFIX):
            return
        message = json.loads(text.removeprefix(PANEL_PREFIX))
        viewer = message.get("viewer", "")
        action = message.get("action", "")
        if message.get("to") != "python":
            return
        if action == "hello":
            self.welcome()
            return
        if action == "pong":
            waiting = self.answers.pop(message["ping"], None)
            if waiting and not waiting.done():
                waiting.set_result(None)
            return
        if action == "fault":
            log_fault(f"in the panel: {one_line(str(message.get('text')), 2000)}")
            return
        if action == "goodbye":
            self.viewers.pop(viewer, None)
            self.keep_viewers()
            return
        session = message.get("session") or ""
        conversation = await self.project.conversations.find(session)
        if action == "looking":
            looking = Viewer(session, message["variables"], message.get("pid", 0), message.get("machine", ""))
            remember(self.viewers, viewer, looking, MAX_VIEWERS)
            self.keep_viewers()
            self.drawn.pop(viewer, None)
            self.refresh()
            self.project.notices.warn_of_settings()
            return
        name, _, rest = action.partition(" ")
        for tool in self.project.tools:
            try:
                await tool.on_action(conversation, name, rest.strip(), viewer)
            except (Problem, OSError) as error:
                self.project.notices.toast(explain(error), "error")

    def keep_viewers(self) -> None:
        """Forget the TUIs that have ended, and save the others for our next process."""
        self.viewers = {name: viewer for name, viewer in self.viewers.items() if not viewer.has_ended}
        self.project.conversations.memory.write(self.project.host.directory, dict(self.viewers))

    async def is_suspended(self, conversation: Conversation) -> bool:
        """Say whether a TUI is attached, but none of those that could show this conversation's countdown answers."""
        attached = {name: viewer for name, viewer in self.viewers.items() if viewer.pid and not viewer.has_ended}
        showing = [name for name, viewer in attached.items() if viewer.session in conversation.sessions]
        if not attached:
            return False
        number = next(self.roll_calls)
        answer = self.answers[number] = asyncio.get_running_loop().create_future()
        for name in showing or attached:
            self.tell(name, ping=number)
        try:
            await asyncio.wait([answer], timeout=ROLL_CALL_SECONDS)
        finally:
            self.answers.pop(number, None)
        return not answer.done()

    def viewer_for(self, conversation: Conversation) -> str:
        """Return the name of the TUI that shows the conversation, else of the one last heard from, else ""."""
        showing = [name for name, viewer in self.viewers.items() if viewer.session in conversation.sessions]
        candidates = showing or list(self.viewers)
        return candidates[-1] if candidates else ""

    def tell(self, viewer: str, **message: object) -> None:
        self.project.host.tell_panel({"viewer": viewer, **message})

    def dialog(self, viewer: str, title: str, lines: Sequence[Line], keys: Mapping[str, str] = {}) -> None:
        self.tell(viewer, dialog={"title": title, "lines": lines, "keys": keys})

    def refresh(self) -> None:
        """Draw again in a moment, so that a burst of changes is drawn once."""
        if self.viewers and not self.timer:
            self.timer = asyncio.get_running_loop().call_later(REDRAW_SECONDS, contain, self.draw)

    def draw(self) -> None:
        """Send each TUI the view of its conversation, if that has changed."""
        self.timer = None
        self.drawn = {name: view for name, view in self.drawn.items() if name in self.viewers}
        for name, viewer in self.viewers.items():
            conversation = self.project.conversations.by_session.get(viewer.session)
            views = []
            if conversation:
                views = [tool.view(conversation) for tool in self.project.tools]
            view = {"session": viewer.session, **self.merged(views)}
            if self.drawn.get(name) != view:
                self.drawn[name] = view
                self.tell(name, view=view)

    @staticmethod
    def merged(views: Iterable[View]) -> Json:
        """Join the tools' views for the TUI. The sidebars stand one below the other, and the first strip wins."""
        sidebar: list[Line] = []
        strip: Line = ()
        keys: dict[str, str] = {}
        on_form = ""
        for view in views:
            if sidebar and view.sidebar:
                sidebar.append(())  # a blank line between two tools
            sidebar.extend(view.sidebar)
            if view.strip and not strip:
                strip = view.strip
            keys.update(view.keys)
            on_form += view.on_form
        return {"sidebar": sidebar, "strip": strip, "keys": keys, "onForm": on_form}


# ---- A project and its dispatcher ------------------------------------------------------------------------------------


class Notices:
    """Short messages for the user: toasts in the TUI, and lines in the terminal of `watch`.

    It holds the warnings that were given, so that each is given once.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        self.narrate: Callable[[str], None] = lambda text: None  # `watch` puts its printer here
        self.given: set[str] = set()

    def toast(self, text: str, tone: ToastTone = "info") -> None:
        self.narrate(text)
        self.project.tasks.spawn(self.project.host.toast(one_line(redact(text), 400), tone))

    def warn_of(self, texts: Iterable[str]) -> None:
        """Give the warnings that are new. A second toast would replace the first, so several share one."""
        new = [text for text in dict.fromkeys(texts) if text and text not in self.given]
        if new:
            self.given.update(new)
            message = new[0]
            if len(new) > 1:
                message += f" ({len(new) - 1} more: see `doctor`)"
            self.toast(message, "warning")

    def warn_of_settings(self) -> None:
        """Say what is wrong with the settings or the store, and what is being ignored."""
        settings = self.project.settings
        self.warn_of([*settings.errors.values(), *settings.warnings, self.project.recorder.failure])


class ConversationRows:
    """The store's row for each conversation of a project, which `status` and the other commands read."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.host = project.host
        self.recorder = project.recorder

    def save(self, conversation: Conversation, **columns: object) -> None:
        """Set some columns. Each tool writes only its own."""
        self.recorder.put(
            "conversations", "root", root=conversation.id, at=now_ms(), project=self.project.root, **columns
        )

    def save_status(self, conversation: Conversation) -> None:
        """Write the state if it has changed, and else at most twice a minute."""
        state, why = conversation.status()
        title = conversation.root.info.title
        now = now_ms()
        half_minute = now // 30000
        row = (state, why, title, half_minute)
        if conversation.recorded == row:
            return
        columns = {
            "state": state,
            "why": why,
            "title": redact(title),
            "major": self.host.major,
            "owner": self.host.owner,
        }
        if conversation.recorded[:1] != (state,):
            columns["since"] = now
        conversation.recorded = row
        self.save(conversation, **columns)

    def erase(self, session: str) -> None:
        """What was kept about a conversation goes with it. The log of requests and the totals stay."""
        conversations = self.project.conversations
        if session in conversations.foreign:
            return
        conversations.memory.write(session, {})
        self.recorder.run("DELETE FROM reports WHERE project = ? AND ? IN (root, session)", self.project.root, session)
        for table in ("advice", "conversations"):
            self.recorder.run(f"DELETE FROM {table} WHERE root = ?", session)

    async def erase_deleted(self) -> None:
        """Erase a sample of the conversations that were deleted while we were not there."""
        sample = "SELECT root FROM conversations WHERE project = ? AND major = ? ORDER BY random() LIMIT 40"
        for (root,) in await in_thread(lambda: Store().rows(sample, self.project.root, self.host.major)):
            try:
                await self.host.session(root)
            except NoSuchSession:
                self.erase(root)
            except HostProblem:
                continue


class Dispatcher:
    """Takes a project's events in order, applies each to its conversation, and then tells every tool.

    It holds the events that wait, and what it needs to tell a repeated event from a new one. Only it changes those.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        self.conversations = project.conversations
        self.inbox: asyncio.Queue[Event | Callable[[], object]] = asyncio.Queue()
        self.closed: dict[str, bool] = {}  # recent requests, which a slow list may still show
        self.last_sweeping: Pending | None = None  # the last `always` or `reject`, which may answer others too
        self.overtaken: set[str] | None = set()  # runs and requests that end while we catch up

    def receive(self, raw: Json, at: float) -> None:
        """Take one event as OpenCode sent it."""

        def translate() -> None:
            for event in self.project.host.receive(raw, at):
                if self.overtaken is not None and event.kind in ("ended", "replied", "answered"):
                    self.overtaken.add(event.id or event.session)
                self.inbox.put_nowait(event)

        contain(translate)

    async def run(self) -> None:
        """Work through the inbox for ever. A function in it is called once all that came before it is done."""
        while True:
            item = await self.inbox.get()
            if not isinstance(item, Event):
                contain(item)
            elif item.kind == "panel":
                self.project.tasks.spawn(self.project.panel.receive(item.text))
            else:
                conversation = await self.conversation_of(item)
                if item.kind == "deleted":
                    self.project.rows.erase(item.session)
                if conversation:
                    contain(self.dispatch, conversation, item)

    async def conversation_of(self, event: Event) -> Conversation | None:
        """Return the conversation that an event belongs to, if it is one of ours.

        A session that is new to us is looked up, and may push the oldest idle conversation out of memory.
        """
        if event.kind == "moved":
            self.conversations.foreign.pop(event.session, None)
        if event.session not in self.conversations.by_session and event.kind not in ("deleted", "moved"):
            await asyncio.wait([self.project.tasks.spawn(self.conversations.find(event.session, event.info))])
            for old in self.conversations.surplus():  # to the tools, as if it had gone elsewhere
                contain(self.dispatch, old, Event("moved", old.id))
        return self.conversations.by_session.get(event.session)

    def is_repeated(self, conversation: Conversation, event: Event) -> bool:
        """Say whether an event tells us nothing new.

        Catching up can show a request that we know, and 1.x reports some ends twice.
        """
        if event.kind in ("asked", "question"):
            return event.id in conversation.pending_by_id or event.id in self.closed
        is_idle = not conversation.sessions[event.session].busy and not conversation.pending_by_id
        return event.kind == "ended" and is_idle

    def dispatch(self, conversation: Conversation, event: Event) -> None:
        """Apply one event to its conversation, and tell the tools of it and of the requests that it closes."""
        if self.is_repeated(conversation, event):
            return
        closed = conversation.apply(event)
        if event.kind == "replied" and not closed and event.id not in self.closed:
            remember(self.closed, event.id, True, KEPT_IDS)
            for tool in self.project.tools:
                contain(tool.on_missed_answer, event)
        if event.kind == "prompt":
            self.project.notices.warn_of_settings()
        for tool in self.project.tools:
            contain(tool.on_event, conversation, event)
        for pending in closed:
            self.close_pending(conversation, pending)
        if event.kind in ("deleted", "moved"):
            self.conversations.drop(event.session)
        self.project.changed(conversation)

    def close_pending(self, conversation: Conversation, pending: Pending) -> None:
        """Work out who answered a request that is no longer pending, and tell the tools."""
        remember(self.closed, pending.id, True, KEPT_IDS)
        approval = pending.approval
        if approval and not approval.done():  # only its result says whose answer came first
            approval.add_done_callback(lambda _: self.close_pending(conversation, pending))
            return
        if pending.is_question:
            return
        if approval and not approval.cancelled() and approval.result():
            pending.response = "once"
            pending.by = "reviewer"
        elif pending.response and not pending.by:
            pending.by = who_answered(pending, self.last_sweeping)
        if pending.response in ("always", "reject") and pending.by != "cascade":
            self.last_sweeping = pending
        for tool in self.project.tools:
            contain(tool.on_closed, conversation, pending)
        self.project.changed(conversation)

    async def hook(self, name: str, data: Json) -> object:
        """Offer a hook to each tool, behind the events that came before it. The first answer counts."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.inbox.put_nowait(lambda: turn.set_result(None))
        await turn
        conversation = await self.conversations.find(data["session"])
        if not conversation:
            return None
        for tool in self.project.tools:
            answer = await tool.on_hook(conversation, name, data)
            if answer:
                return answer
        return None

    async def catch_up(self) -> None:
        """Read what is really going on, and end what no longer is.

        Events are only hints, so this follows each connection.
        """
        host = self.project.host
        were_pending: list[Pending] = []
        were_busy: list[str] = []
        for conversation in self.conversations.by_root.values():
            were_pending += conversation.pending_by_id.values()
            were_busy += [key for key, session in conversation.sessions.items() if session.busy]
        overtaken = self.overtaken or set()
        self.overtaken = overtaken  # `receive` adds to it while we wait
        try:
            found = await host.catch_up()
        finally:
            self.overtaken = None
        busy = {event.session for event in found if event.kind == "started"}
        found += [each for each in self.conversations.recalled_pending(busy) if each.kind in host.unlisted]
        events = [event for event in found if event.info or overtaken.isdisjoint((event.id, event.session))]
        still_pending = {event.id for event in events if event.kind in ("asked", "question")}
        still_busy = busy - overtaken
        for pending in were_pending:
            if pending.id not in still_pending:
                events.append(Event("answered", pending.session, pending.id))
        events += [Event("ended", session) for session in were_busy if session not in still_busy]
        for event in events:
            self.inbox.put_nowait(event)
        self.remove_orphans([event.info for event in events if event.info])

    def remove_orphans(self, sessions: Iterable[SessionInfo]) -> None:
        """Remove the sessions for model calls that were left behind by a process of ours that was killed."""
        host = self.project.host
        for info in sessions:
            is_abandoned = info.owner and not is_locked(owner_lock(info.owner)) and info.id not in host.listeners
            if is_abandoned and self.project.is_local:
                self.project.tasks.spawn(host.remove(info.id))


class Project:
    """One directory on one server: its tools, and all that they share. A tool reaches everything through this."""

    def __init__(self, host: Host, recorder: Recorder, kinds: Sequence[type[Tool[Any]]]) -> None:
        self.host = host
        self.recorder = recorder
        self.root = project_root(host.directory)
        self.is_local = True  # whether the host's files are the ones that we see
        self.reloading = Reloading(lambda stamps: load_settings(host.directory, stamps))
        self.hooks: dict[str, bool] = {}  # those that the tools want, by name
        self.recently_changed: set[Conversation] = set()
        self.tasks = Tasks()
        self.conversations = Conversations(host)
        self.notices = Notices(self)
        self.rows = ConversationRows(self)
        self.steering = Steering(self)
        self.panel = Panel(self)
        self.dispatcher = Dispatcher(self)
        self.tools = [kind(self) for kind in kinds]
        self.loop = self.tasks.spawn(self.dispatcher.run()).get_loop()

    @property
    def settings(self) -> Settings:
        """The settings as their files stand now."""
        return self.reloading.get()

    def is_on(self, tool: str, conversation: Conversation) -> bool:
        """Say whether the user's switches leave a tool on. If they cannot be read, it is off."""
        try:
            return bool(choice_in_force(tool, self.root, conversation.id))
        except (Problem, OSError) as error:
            self.notices.warn_of([f"{tool} is off: {explain(error)}"])
            return False

    def want_hook(self, name: str, wanted: bool) -> None:
        """Tell the relay whether we want a hook. It makes OpenCode wait for us only where we have asked it to."""
        if self.hooks.get(name, False) != wanted:
            self.hooks[name] = wanted
            self.host.link.send({"type": "hooks", "hooks": self.hooks})

    def publish(self, conversation: Conversation, fact: Fact) -> None:
        """Record a fact on a conversation, and tell every tool.

        This is the one way in which tools tell each other anything.
        """
        conversation.learn(fact)
        for tool in self.tools:
            contain(tool.on_fact, conversation, fact)
        self.changed(conversation)

    def changed(self, conversation: Conversation) -> None:
        """Say that something about a conversation has changed. Changes come in bursts, and are looked at after one."""
        if conversation not in self.recently_changed:
            self.recently_changed.add(conversation)
            self.loop.call_soon(contain, self.after_changes, conversation)

    def after_changes(self, conversation: Conversation) -> None:
        """Bring the tools, the waiting tasks, the panel and the disk up to date."""
        self.recently_changed.discard(conversation)
        for tool in self.tools:
            contain(tool.on_change, conversation)
        self.tasks.check_conditions()
        self.panel.refresh()
        self.conversations.keep(conversation)
        has_been_live = (
            conversation.root.runs or conversation.busy or conversation.pending_by_id or conversation.recorded
        )
        if has_been_live and self.conversations.has(conversation):
            self.rows.save_status(conversation)

    async def close(self) -> None:
        """End every task, and give the tools two seconds to clean up."""
        running = list(self.tasks.running)
        for task in running:
            task.cancel()
        closing = [self.tasks.spawn(tool.close()) for tool in self.tools]
        await asyncio.wait([*running, *closing], timeout=2)


# ---- The log of requests ---------------------------------------------------------------------------------------------


class RequestLog(Tool[None]):
    """Records every request and its outcome, whether or not the reviewer is on.

    After a restart the relay tells of recent events again, so the first record of an answer is the one that stays.
    """

    def write(self, pending: Pending) -> None:
        """Record a request, as yet with no answer, unless it is in the log already."""
        request = pending.request
        patterns = json.dumps([redact(pattern) for pattern in request.patterns])
        always = json.dumps([redact(pattern) for pattern in request.always])
        at = int((pending.asked or time.time()) * 1000)
        row = (request.id, at, self.project.root, request.session, pending.agent, request.permission, patterns, always)
        self.project.recorder.run("INSERT OR IGNORE INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL)", *row)

    def on_event(self, conversation: Conversation, event: Event) -> None:
        if event.kind == "asked":
            self.write(conversation.pending_by_id[event.id])

    def on_closed(self, conversation: Conversation, pending: Pending) -> None:
        if pending.response:
            self.write(pending)
            statement = "UPDATE requests SET at = ?, response = ?, by = ? WHERE id = ? AND by IS NULL"
            at = int((pending.answered or time.time()) * 1000)
            self.project.recorder.run(statement, at, pending.response, pending.by, pending.id)
            self.project.recorder.hurry()

    def on_missed_answer(self, event: Event) -> None:
        """Record the answer.

        Who gave it is worked out as in `who_answered`, from the rows that our last process wrote.
        """
        statement = f"""
            UPDATE requests SET at = ?1, response = ?2, by = CASE
                WHEN EXISTS (SELECT 1 FROM requests other WHERE other.at BETWEEN ?1 - {CASCADE_SECONDS * 1000} AND ?1
                    AND other.session = requests.session AND other.response IN ('always', 'reject')) THEN 'cascade'
                WHEN ?1 - at < {HUMAN_SECONDS * 1000} THEN 'client' ELSE 'human' END
            WHERE id = ?3 AND by IS NULL"""
        self.project.recorder.run(statement, int(event.at * 1000), event.text, event.id)
        self.project.recorder.hurry()


@command("status", "status", FORMAT)
def status_command(options: argparse.Namespace) -> None:
    """List every live conversation on this machine, those that need you first."""
    store = Store()
    folder = state_folder("owners")
    names = os.listdir(folder) if os.path.isdir(folder) else []
    owners = [name for name in names if is_locked(owner_lock(name))]
    query = "SELECT root AS session, project, title, state, why, since FROM conversations WHERE owner = ?"
    rows = [row for owner in owners for row in store.records(query, owner)]
    urgency = ("blocked", "ended", "working")
    rows.sort(key=lambda row: (urgency.index(row["state"]), -row["since"]))
    for row in rows:
        totals = store.totals(row["session"])
        row["seconds"] = max(0, now_ms() - row["since"]) // 1000
        row["since"] = iso_time(row["since"])
        row["tokens"] = totals["input"] + totals["output"] + totals["advisor_tokens"]
        row["cost"] = totals["cost"] + totals["advisor_cost"]

    def render() -> str:
        if not rows:
            return "No conversation is live."
        table: list[Sequence[object]] = [("STATE", "FOR", "PROJECT", "CONVERSATION", "WHY", "WE SPENT", "SESSION")]
        for row in rows:
            spent = f"{row['tokens']:,} tokens, {money(row['cost'])}" if row["tokens"] else "nothing"
            texts = tilde(row["project"]), one_line(row["title"], 30), one_line(row["why"], 50)
            table.append((row["state"], duration(row["seconds"]), *texts, spent, row["session"]))
        return columns(table)

    show(options, rows, render)


register_tool("log", listeners=[RequestLog])


# ======================================================================================================================
# Part: Reviewer
#
# The only code that approves a request. `Reviewer.run` makes an `Assessment` of each: it takes the `Action` from the
# host, rates it with `rate_action`, and where the local rules do not settle it, gathers `Evidence` and has a model
# `judge` it. The result is a `Verdict`. A request is approved in two places: `Reviewer.approve` replies to it, and on
# 2.x `Reviewer.on_hook` allows a settled one before its prompt is drawn.
#
# What must stay true: both go through `Reviewer.may_approve`, which needs `is_cleared` and no `find_referral`; that is
# asked before the `Countdown` and again after it; a model approves only what it was shown whole, and only if the user
# named it; in any doubt OpenCode's own prompt stays.
# ======================================================================================================================


# ---- The reviewer's settings -----------------------------------------------------------------------------------------

REVIEWER_OPTIONS = [
    *endpoint_options("reviewer"),
    Option(
        "reviewer.model",
        "string",
        "",
        "The model at `baseURL`, else OpenCode's `provider/model`. Unset: `small_model`.",
    ),
    Option(
        "reviewer.autoApprove",
        "choice",
        False,
        "Approve nothing, what the local rules settle, or also what the model rates Safe.",
        (False, "rules", True),
        "never",
        "lower",
    ),
    Option(
        "reviewer.autoApproveDelaySeconds",
        "number",
        15,
        "The countdown before a model's Safe is approved.",
        (0, 3600),
        "never",
        "higher",
    ),
    Option(
        "reviewer.neverAutoApprove",
        "list",
        [],
        "Commands and paths that are never approved.",
        (),
        "never",
        "more",
        limit_word="never",
    ),
    flag_option("reviewer.reviewBash", True, "Review shell commands.", "tighter with trust"),
    flag_option("reviewer.reviewEdits", True, "Review edits.", "tighter with trust"),
    flag_option("reviewer.reviewMcp", True, "Review MCP tools.", "tighter with trust"),
    flag_option("reviewer.reviewCustomTools", True, "Review custom tools.", "tighter with trust"),
    flag_option("reviewer.reviewExternalDirectories", True, "Review access outside the project.", "tighter with trust"),
    flag_option(
        "reviewer.reviewOther", True, "Review the rest: `webfetch`, `read`, `skill`, subagents.", "tighter with trust"
    ),
    flag_option("reviewer.stream", False, "Show the report as it arrives.", "always"),
    flag_option("reviewer.extraCareful", True, "Tell the model when nobody will check its answer.", "trust", "higher"),
    Option("reviewer.instructions", "path", "", "A folder of files that replace those of the same name in `prompts/`."),
    count_option("reviewer.formatRetries", 1, 0, 100, "Further attempts after a malformed answer.", ""),
    count_option("reviewer.maxOutputTokens", 2048, 1, UNLIMITED, "The output limit sent to `baseURL`.", ""),
    count_option("reviewer.timeoutMs", 30000, 1, 3600000, "The deadline for one review, retries included.", ""),
    count_option("reviewer.maxFiles", 6, 1, 1000, "Files shown to the model.", ""),
    count_option("reviewer.maxEvidenceBytes", 131072, 1, 16777216, "Evidence shown to the model.", ""),
]


def is_repository_copy(root: str) -> bool:
    """Whether the running module came with a project. Outside git, OpenCode also loads a parent folder's."""
    if any(inside(MODULE, os.path.realpath(folder)) for folder in (user_folder(), state_folder())):
        return False
    packaged = os.path.basename(os.path.dirname(MODULE)) in ("site-packages", "dist-packages")
    if "/.opencode/" in MODULE:
        return True
    return inside(MODULE, root) and not packaged


def check_reviewer_settings(settings: Settings) -> None:
    """Lower `autoApprove` to what the user has agreed to: only their own model, and only code that they trust."""
    if settings["reviewer.baseURL"] and not settings["reviewer.model"]:
        origin = settings.origins["reviewer.baseURL"]
        settings.reject("reviewer", f"{tilde(origin)}: baseURL needs reviewer.model too", origin)
    mode = settings["reviewer.autoApprove"]
    if mode is True and not settings["reviewer.model"]:
        mode = "rules"
        settings.warn('reviewer.autoApprove acts as "rules" until you name a model in reviewer.model', "reviewer")
    elif mode is True and "reviewer.model" in settings.set_by_project:
        mode = "rules"
        settings.warn('reviewer.autoApprove acts as "rules" here, as the repository chose the model', "reviewer")
    if mode and is_repository_copy(settings.root):
        trusted = [settings.trusts(path) for path in bundle_files().values()]  # each is asked, so that `trust` sees all
        if not all(trusted):
            mode = False
            settings.warn(f"this repository's copy approves nothing until you run `{invocation()} trust`", "reviewer")
    settings.values["reviewer.autoApprove"] = mode


# ---- Rating an action by the local rules -----------------------------------------------------------------------------


def rate_action(action: Action) -> Rating:
    """Rate an action by the local rules, before any model. Only a shell command with no referral can be safe."""
    workspace = Workspace(action.directory, action.rules)
    if action.command:
        rating = rate_command(action.command, workspace, action.workdir)
    else:
        rating = rate_tool_use(action, workspace)
    if rating.rating == "unsafe":
        return rating
    referral = rating.referral or guarding_rule(action)
    if action.doubt:
        referral = Referral(Cause.UNIDENTIFIED, action.doubt)
    if rating.rating == "safe" and (referral or action.permission != "bash"):
        rating = rating._replace(rating="unknown", basis="none", reason="", doubts=["your rules ask about it"])
    return rating._replace(referral=referral)


def guarding_rule(action: Action) -> Referral | None:
    """Return a referral if one of the user's rules singles the action out, which says that they want to see it."""
    for pattern in action.patterns:
        rule = action.rules.decide(action.permission, pattern)
        if rule.singles_out and rule is not NO_RULE:
            return Referral(Cause.YOUR_RULE, f"your rule `{rule.pattern}` says {rule.action}")
    return None


def rate_tool_use(action: Action, workspace: Workspace) -> Rating:
    """Rate an action that is no shell command. None of these is ever safe without a model."""
    spellings = [spelling for path in action.paths for spelling in (path, os.path.realpath(path))]
    protected = next(filter(workspace.is_protected, spellings), "")
    if protected and action.edits:
        danger = Referral(Cause.DANGER, f"editing {tilde(protected)} {CHANGES_OUR_SETUP}")
        return Rating("unsafe", "danger", sentence(danger.text), referral=danger)
    referral = None
    given = json.dumps([action.arguments, action.patterns]).replace(workspace.root, "")
    names_our_setup = protected or PROTECTED_MENTION.search(given)
    if action.edits_secret:
        referral = Referral(Cause.UNSEEN, "it edits a secret file, which no model is shown")
    elif names_our_setup and not action.edits and action.permission not in ("read", "task"):
        referral = Referral(Cause.OWN_CONFIGURATION, NAMES_OUR_SETUP)
    elif action.tool == "grep":
        referral = denied_in_search(action, workspace)
    return Rating("unknown", "none", "", referral=referral)


def denied_in_search(action: Action, workspace: Workspace) -> Referral | None:
    """Return a referral if a search may reach a file that a read rule guards, as OpenCode's grep would print it."""
    for path in map(os.path.realpath, action.paths or [action.directory]):
        rule = workspace.read_rules.guard(path) or workspace.read_rules.guard_within(path)
        if rule:
            return Referral(
                Cause.YOUR_RULE, f"it may print a file of which your read rule `{rule.pattern}` says {rule.action}"
            )
    return None


def path_spellings(path: str, root: str) -> Iterator[str]:
    """Yield the ways in which a pattern may name a path, or a folder of the project that holds it."""
    yield path
    places = ancestors(path, root)[1:] if inside(path, root) else [path]
    for place in places:
        relative = os.path.relpath(place, root)
        yield from (place, relative, relative + "/", "./" + relative)
    yield os.path.basename(path)


def never_approved(patterns: Sequence[str], action: Action, calls: Sequence[ShellCall]) -> str:
    """Return the first neverAutoApprove pattern that matches a sub-command or a path of the action, or ""."""
    if not patterns:
        return ""
    root = project_root(action.directory)
    texts = {action.command, action.permission, *action.patterns}
    named = {(action.directory, path) for path in action.paths}  # what may be a path, and the folder it starts from
    if not action.edits:
        texts.update(texts_in(action.arguments))
        named.update((action.directory, text) for text in texts_in(action.arguments))
    for call in calls:
        texts.update(command_spellings(call.words))
        named.update((call.folder, word.rpartition("=")[2]) for word in call.words)  # as in --output=FILE
    for folder, word in named:
        if 0 < len(word) < 4096 and "\0" not in folder + word:  # no other word can be a path
            path = os.path.normpath(os.path.join(folder, os.path.expanduser(word)))
            texts.update(path_spellings(path, root), path_spellings(os.path.realpath(path), root))
    lowered = {text.lower() for text in texts}  # a macOS disk ignores case
    for pattern in patterns:
        spellings = {os.path.expanduser(pattern), " ".join(pattern.split())}  # a pasted pattern may hold odd spaces
        if any(matches(spelling.lower(), text) for spelling in spellings for text in lowered):
            return pattern
    return ""


# ---- Scripts that a command runs -------------------------------------------------------------------------------------

MAX_CALLS_FOLLOWED = 2000
MAX_MAKE_TARGETS = 200
SYSTEM_PROGRAM = regex(r"/(?:usr|s?bin|opt|nix|snap)/")
INSTALLED_PROGRAM = regex(r"/(?:\.?venv/bin|node_modules/\.bin)/[^/]+$")
PYTHON_IMPORT = regex(r"(?:^|;)[ \t]*(?:from|import) ([A-Za-z_][\w.]*)", re.M)  # the a.b of "from a.b import c"
# A relative import in JavaScript, such as require("./util") or from "../lib/db".
SCRIPT_IMPORT = regex(r"(?:require\(|from |import )[\"'](\.\.?/[\w./-]+)[\"']")
INLINE_FLAG = regex(r"-[a-z]{0,4}[eE]|-p|-c|--eval|--print|-Command")  # as in node -e and perl -pie
# A rule such as "test: build". The groups are its targets, the rest of that line, and the recipe below it.
MAKE_RULE = regex(r"^([^\s:=#][^:=\n]*)::?(?!=)([^\n]*)((?:\n(?:\t[^\n]*|#[^\n]*|))*)", re.M)
# An assignment such as "CC := gcc". The groups are the name and the value.
MAKE_VARIABLE = regex(r"^(?:export +)?(\w+) *[:?]?= *(.*)$", re.M)
# A line such as "-include local.mk". The groups are the dash, which makes the files optional, and their names.
MAKE_INCLUDE = regex(r"^(-?)include +([\w./ -]+)$", re.M)
MAX_MAKE_VALUE = 500  # characters of a variable's value, so that expanding a makefile cannot make it huge


def recipe_files(program: str) -> list[str]:
    """List the files in which a program such as make or npm looks for recipes, in order. Others have none."""
    return str(rule_table("scripts")["runners"].get(program, "")).split()


def make_recipes(makefile: str, targets: Sequence[str]) -> Iterator[str]:
    """Yield the command lines that these targets and their prerequisites run. With no target, take make's default."""
    text = makefile.replace("\\\n", " ")
    variables = {"MAKE": "make", "HOME": "$HOME", **dict(MAKE_VARIABLE.findall(text))}

    def expanded(source: str) -> str:
        """Replace each $(NAME) and ${NAME}. One that the makefile does not set becomes the shell's $NAME."""
        return re.sub(
            r"\$[({](\w+)[)}]", lambda found: variables.get(found[1], "$" + found[1])[:MAX_MAKE_VALUE], source
        )

    variables = {name: expanded(value[:MAX_MAKE_VALUE]) for name, value in variables.items()}
    rules = []
    for heading, after_colon, recipe in MAKE_RULE.findall(expanded(text)):
        if not heading.startswith("."):  # such as .PHONY
            rules.append((heading.split(), after_colon, recipe))
    default = re.findall(r"(?m)^\.DEFAULT_GOAL *[:?]?= *(\S+)", text)[-1:]
    if rules and not default:
        first_targets, _, _ = rules[0]
        default = [first_targets[0]]
    wanted = list(targets) or default
    for target in itertools.islice(wanted, MAX_MAKE_TARGETS):  # the list grows as prerequisites are found
        for names, after_colon, recipe in rules:
            if any(matches(name.replace("%", "*"), target) for name in names):
                prerequisites, _, inline = after_colon.partition(";")
                wanted += sorted(set(prerequisites.split()).difference(wanted))
                for line in [inline, *recipe.split("\n")]:
                    yield line.lstrip("\t @+-").replace("$$", "$")


def package_recipes(package: str, words: Sequence[str]) -> Iterator[str]:
    """Yield the scripts of a package.json that npm or its like runs for these words, with their pre and post hooks."""
    try:
        scripts = parse_json_object(package).get("scripts")
    except FormatProblem:
        return
    names = list(words)
    if not words or words[0] in ("i", "ci", "add", "install"):
        names += rule_table("scripts")["install_scripts"].split()
    for word in names:
        name = "test" if word == "t" else word
        for prefix in ("pre", "", "post"):
            yield str(dig(scripts, prefix + name, default=""))


def flag_values(words: Sequence[str]) -> dict[str, str]:
    """Map each argument to the word after it, and the flag of each `--flag=value` to its value."""
    values = dict(zip(words[1:], words[2:]))
    for word in words:
        if word.startswith("--") and "=" in word:
            flag, _, value = word.partition("=")
            values[flag] = value
    return values


def launched(folder: str, words: Sequence[str]) -> Sequence[str]:
    """Return the command that a launcher such as `uv run` starts, or that `python -m` stands for. Else it is empty."""
    name = program_name(words[0])
    if name == "python" and words[1:2] and words[1] == "-m":
        return words[2:]
    length = 1 if name in LAUNCHERS else 2
    if " ".join([name, *words[1:length]]) in LAUNCHERS:
        rest = list(itertools.dropwhile(lambda word: word.startswith("-"), words[length:]))
        scripts = [at for at, word in enumerate(rest) if word.endswith(".py")]
        if scripts and not recipe_files(rest[0]):  # as in `uv run x.py`
            return ["python", *rest[scripts[0] :]]
        return rest
    if name in SHELLS or name in INTERPRETERS or name in WRAPPING_PROGRAMS:
        return ()
    for at, word in enumerate(words[1:], 1):  # a launcher that we do not know, as in `xvfb-run python x.py`
        is_interpreter = word != "." and program_name(word) in SHELLS | INTERPRETERS
        if is_interpreter and any(is_script_file(os.path.join(folder, each)) for each in words[at + 1 :]):
            return words[at:]
    return ()


def inline_code(words: Sequence[str]) -> str | None:
    """Return the program that an interpreter or a shell is given on its command line, as with `python -c`."""
    name = program_name(words[0])
    for word, following in zip(words[1:], words[2:]):
        if name in SHELLS:
            is_inline = bool(SHELL_COMMAND_FLAG.match(word))
        elif name == "python":
            is_inline = word == "-c"
        else:
            is_inline = bool(INLINE_FLAG.fullmatch(word)) or (name, word) in (("php", "-r"), ("deno", "eval"))
        if is_inline:
            return following
        if word == "-m" or word.endswith(tuple(table_words("scripts", "endings"))):  # the rest is the script's own
            return None
    return None


def is_script_file(path: str) -> bool:
    return path.endswith(tuple(table_words("scripts", "endings"))) and os.path.isfile(path)


def scripts_named_in(text: str, folder: str) -> list[str]:
    """List the existing script files that some code or a recipe names."""
    pieces = dict.fromkeys(PATH_PIECE.findall(text))
    paths = [os.path.join(folder, piece[:300]) for piece in pieces]  # a longer piece is no file's name
    return [path for path in paths if is_script_file(path)]


def interpreted(folder: str, words: Sequence[str]) -> list[str] | None:
    """Return what an interpreter takes its program from: files, or an `UnknownWord` for text that we cannot see.

    None means that it reads the program from its input.
    """
    name, arguments = program_name(words[0]), list(words[1:])
    if name == "eval":
        return [word for word in arguments if isinstance(word, UnknownWord)]
    code = inline_code(words)
    if isinstance(code, UnknownWord):
        return [code]
    if code is not None and name in SHELLS:
        return []  # the rating has followed it
    if code is not None:
        stand_in = "code.py" if name == "python" else "code"  # its ending decides how imports are read
        imported = imported_files(os.path.join(folder, stand_in), code)
        return [*filter(os.path.isfile, imported), *scripts_named_in(" ".join(arguments), folder)]
    if name in ("deno", "bun") and arguments and arguments[0].isalpha():  # a verb, such as run or install
        return [word for word in arguments if is_script_file(os.path.join(folder, word)) or "://" in word]
    return script_operands(folder, name, arguments)


def script_operands(folder: str, name: str, arguments: Sequence[str]) -> list[str] | None:
    """Find the script among an interpreter's arguments, after any files that its flags load first.

    None means that it reads the program from its input.
    """
    scripts: list[str] = []
    for before, word, following in zip(["", *arguments], arguments, [*arguments[1:], ""]):
        path = os.path.join(folder, word)
        if word in ("--version", "--help", "-V") or (word == "-v" and name not in SHELLS and not following):
            return scripts
        if word == "-m" and name == "python":
            module_files = [following.replace(".", "/") + ending for ending in (".py", "/__main__.py")]
            return [file for file in module_files if os.path.isfile(os.path.join(folder, file))]
        if word == "-" or (name in SHELLS and word == "-s"):
            return None
        if word in STREAMS:  # which is also what <(…) stands for
            return [UnknownWord("the output of another command")]
        if word.startswith(("-", "+")):
            continue
        may_be_a_value = before.startswith(("-", "+")) and bool(following)
        if before in ("-r", "--require", "--import"):  # these load a further file, or a package
            if os.path.isfile(path):
                scripts.append(word)
        elif not may_be_a_value or is_script_file(path) or (os.path.isfile(path) and "." not in word):
            return [*scripts, word]
    return scripts or None


def workspace_packages(root: str, words: Sequence[str]) -> list[str]:
    """List the package.json of each workspace that an npm, pnpm or yarn command names; all, if we cannot tell."""
    given = flag_values(words)
    names = {given[flag] for flag in table_words("scripts", "workspace_flags") if flag in given}
    if not names and table_words("scripts", "all_workspaces").isdisjoint(words):
        return []
    found = []
    for depth in ("*", "*/*", "*/*/*"):
        found += glob.glob(f"{glob.escape(root)}/{depth}/package.json")
    packages = sorted(path for path in found if "/node_modules/" not in path)

    def is_named(path: str) -> bool:
        folder = os.path.relpath(os.path.dirname(path), root)
        with contextlib.suppress(OSError, Problem):
            package_name = parse_file(path, parse_json_object).get("name")
            return not names.isdisjoint((folder, "./" + folder, package_name))
        return False

    return list(filter(is_named, packages)) or packages


def imported_files(path: str, text: str) -> list[str]:
    """List the paths beside a script that its imports may mean. They need not exist."""
    if path.endswith(".py"):
        names = [name.replace(".", "/") + ".py" for name in PYTHON_IMPORT.findall(text)]
    else:
        names = [name + ending for name in SCRIPT_IMPORT.findall(text) for ending in ("", ".js", ".ts")]
    return [os.path.join(os.path.dirname(path), name) for name in names]


def go_sources(folder: str, arguments: Sequence[str]) -> list[str]:
    """List the files that `go run` is given, or those of the package that it is given, without its tests."""
    files = [word for word in arguments if word.endswith(".go")]
    package = next((word for word in arguments if word.startswith(".")), "")
    if files or not package:
        return files
    sources = glob.glob(os.path.join(glob.escape(os.path.join(folder, package)), "*.go"))
    return sorted(path for path in sources if not path.endswith("_test.go"))


def build_inputs(folder: str, words: Sequence[str]) -> list[str]:
    """List the files that say what an install or an image build will fetch and run."""
    name, given = program_name(words[0]), flag_values(words)
    names = []
    if "install" in words and (name.startswith("pip") or name == "uv"):
        names = [given[flag] for flag in ("-r", "--requirement") if flag in given]
    elif name in ("docker", "podman", "docker-compose"):
        usual = ["Dockerfile"] if "build" in words else []
        if name == "docker-compose" or "compose" in words:
            usual += rule_table("scripts")["compose_files"].split()
        if usual:
            names = [given[flag] for flag in ("-f", "--file") if flag in given] or usual
    return [os.path.join(folder, word) for word in names]


# ---- Evidence for the model ------------------------------------------------------------------------------------------

Omission = Literal["missing", "secret", "guarded", "many", "large", "binary"]  # why something is not shown


class Evidence:
    """Everything that the model is shown about one request, and everything that was kept from it.

    The constructor gathers it all, the most important first, and has a `ScriptTrail` add the scripts. If the model
    cannot be shown all that would run, `referral` says so.
    """

    def __init__(
        self, action: Action, rating: Rating, said: Sequence[str], settings: Settings, beside: Sequence[Action] = ()
    ) -> None:
        self.action = action
        self.workspace = Workspace(action.directory, action.rules)
        self.room = settings["reviewer.maxEvidenceBytes"]  # the bytes that may still be added
        self.files_left = settings["reviewer.maxFiles"]
        self.sections: list[str] = []  # what the model is shown
        self.omitted: list[str] = []  # what it is not shown, each with the reason
        self.stamps = Stamps()  # of the files that were looked at, so that a later change is noticed
        self.texts: dict[str, str] = {}  # each file's text by its path; empty if it could not be shown
        self.referral = rating.referral
        self.add_request()
        self.add_said(said)
        self.add_changes()
        self.calls = ScriptTrail(self, rating, beside).follow()
        if not self.add("project", self.layout()):
            self.leave_out(phrase("omitted-project"), "large")
        if not self.add("check", redact("\n".join(rating.doubts))):
            self.leave_out(phrase("omitted-check"), "large")

    def add(self, label: str, text: str, name: str = "") -> bool:
        """Add a section under the heading for `label`, if there is room for all of it."""
        size = len(text.encode("utf-8", "replace"))
        if size > self.room:
            return False
        self.room -= size
        if text:
            heading = phrase(f"heading-{label}", name=json.dumps(name))
            self.sections.append(f"## {heading}\n{fenced(label, text)}")
        return True

    def refer(self, text: str, cause: Cause = Cause.UNSEEN) -> None:
        """Leave the request to the person. The first reason is the one that is shown."""
        self.referral = self.referral or Referral(cause, text)

    def shown(self, text: str, redacted: str) -> str:
        """Return the redacted text. If it differs from the real one, the request is left to the person."""
        if text != redacted:
            self.refer("it holds a secret, which the model saw redacted")
        return redacted

    def add_request(self) -> None:
        """Add the request itself. The model cannot do without it, so it is a Problem if it does not fit."""
        action = self.action
        fields = {"permission": action.permission, "tool": action.tool}
        if action.command:
            fields["folder"] = os.path.realpath(os.path.join(action.directory, action.workdir))
        if action.permission != "bash" and list(action.patterns) != ["*"]:
            fields["patterns"] = json.dumps(list(action.patterns), ensure_ascii=False)
        fields["command"] = action.command
        if action.arguments and not action.edits_secret:
            given = json.dumps(action.arguments, ensure_ascii=False)
            redacted = json.dumps(redact_json(action.arguments), ensure_ascii=False)
            fields["arguments"] = self.shown(given, redacted)
        text = "\n".join(phrase(f"request-{name}", value=value) for name, value in fields.items() if value)
        if not self.add("request", self.shown(text, redact(text))):
            raise Problem(f"the request alone is larger than maxEvidenceBytes ({self.room:,})")

    def leave_out(self, what: str, why: Omission) -> None:
        """Note something that is not shown. The model is told, and so is the person."""
        reason = phrase(f"because-{why}")
        self.omitted.append(f"{what} ({reason})")

    def add_said(self, said: Sequence[str]) -> None:
        """Add what the user said, and drop the oldest messages until the rest fits."""
        recent = [head_and_tail(redact(message), 4000) for message in said]
        while recent and not self.add("user", "\n\n---\n\n".join(recent)):
            del recent[0]
        if len(recent) < len(said):
            self.leave_out(phrase("omitted-user", messages=counted(len(said) - len(recent), "message")), "large")

    def add_changes(self) -> None:
        """Add the diff of an edit, and stamp the files that it changes."""
        if not self.action.edits:
            return
        for path in self.action.paths:
            self.stamps.exists(path)
        diff = self.action.diff
        if self.action.edits_secret:
            self.leave_out(phrase("omitted-diff"), "secret")
        elif not self.add("diff", self.shown(diff, redact(diff))):
            self.leave_out(phrase("omitted-diff"), "large")
            self.refer("the model was not shown the change")

    def name_of(self, path: str) -> str:
        """Return a file's name as it is shown: redacted, and relative to the project if it lies there."""
        return one_line(redact(path.removeprefix(self.workspace.root + "/")))

    def add_file(self, path: str, essential: bool = True) -> str:
        """Show a file once, and return its text, or "" if it cannot be shown.

        An `essential` file is one that would run, so without it the request is left to the person.
        """
        path = os.path.normpath(path)
        if path in self.texts:
            return self.texts[path]
        self.texts[path] = ""
        name = self.name_of(path)
        why = self.show_file(path, name)
        if why:
            self.leave_out(name, why)
        if why and essential:
            self.refer(f"the model was not shown {name}, which it would run")
        return self.texts[path]

    def show_file(self, path: str, name: str) -> Omission | None:
        """Add a file's text, or return why it cannot be shown."""
        if not self.stamps.exists(path):
            return "missing"
        if is_secret_file(path, self.workspace.root):
            return "secret"
        if any(map(self.workspace.read_rules.guard, (path, os.path.realpath(path)))):
            return "guarded"
        if not self.files_left:
            return "many"
        try:
            if os.path.getsize(path) > self.room:
                return "large"
            text = read_text(path).removeprefix("\ufeff").replace("\r\n", "\n")
        except (FormatProblem, OSError):
            return "binary"
        if "\0" in text:
            return "binary"
        if not self.add("file", self.shown(text, redact(text)), name):
            return "large"
        self.files_left -= 1
        self.texts[path] = text
        return None

    def layout(self) -> str:
        """Describe where the project lies, what it holds at the top, and its branch."""
        root = self.workspace.root
        fields = {"root": root, "home": home()}
        with contextlib.suppress(OSError, Problem):
            fields["names"] = " ".join(sorted(os.listdir(root))[:60])
            fields["branch"] = current_branch(root)
        return redact("\n".join(phrase(f"project-{name}", value=value) for name, value in fields.items()))


def calls_of(action: Action) -> Sequence[ShellCall]:
    """Return what an action does, as shell commands. An edit counts as a redirection into its file."""
    if action.command:
        return rate_command(action.command, Workspace(action.directory), action.workdir).calls
    return [ShellCall(action.directory, (">", path)) for path in action.paths if action.edits]


class ShellScript(NamedTuple):
    """Shell text that a command runs: a script, or a line of a recipe."""

    folder: str  # where it runs
    text: str
    path: str = ""  # of a script


class Step(NamedTuple):
    """A command that the action may run, by itself or through a script."""

    order: tuple[int, ...]  # its position in the line, then in each script on the way to it
    call: ShellCall


class ScriptTrail:
    """Follows a command to the scripts and recipes that it would run, and adds each to the evidence.

    A model approves only what it has read. So the request goes to the person when a script cannot be shown, and when
    the line itself may change a script before that runs.
    """

    def __init__(self, evidence: Evidence, rating: Rating, beside: Sequence[Action]) -> None:
        """`beside` are the other calls of the agent's message, which run at the same time."""
        self.evidence = evidence
        self.workspace = evidence.workspace
        self.steps = [Step((position,), call) for position, call in enumerate(rating.calls)]
        other_calls = (call for action in beside for call in calls_of(action))
        # The -1 sorts these before all of the action's own steps, as any of them may run first.
        self.other_steps = [Step((-1, position), call) for position, call in enumerate(other_calls)]
        self.path_folders = list(rating.path_folders)  # those that the line or its scripts put on PATH
        self.in_order = rating.in_order
        self.needs: list[tuple[str, Step]] = []  # each file that decides what a step does, present or not
        self.related: list[tuple[str, Step]] = []  # files that help, which are shown after those that run
        self.programs: dict[str, Step] = {}  # the text of each script that is not shell

    def follow(self) -> list[ShellCall]:
        """Return every command that the action may run."""
        followed = set()
        for step in itertools.islice(self.steps, MAX_CALLS_FOLLOWED):  # the list grows as scripts are read
            folder, words = step.call.folder, step.call.words
            is_nested = len(step.order) > 1
            is_repeated = is_nested and (folder, *words) in followed  # scripts may call each other in a circle
            if is_repeated or any("\0" in word for word in (folder, *words)):
                continue
            followed.add((folder, *words))
            inner = () if step.call.reads_only else launched(folder, words)
            if inner:
                self.steps.append(Step((*step.order, 0), step.call._replace(words=inner)))
            self.related += [(path, step) for path in build_inputs(folder, words)]
            scripts = [*self.recipes_run(step), *self.scripts_run(step)]
            for position, script in enumerate(scripts):
                if script.text.strip() and len(self.steps) <= MAX_CALLS_FOLLOWED:
                    self.read_script((*step.order, position), script)
        if len(self.steps) > MAX_CALLS_FOLLOWED:
            self.evidence.refer("it runs more commands than can be followed")
        for path, step in self.related:
            if os.path.isfile(path):
                self.needs.append((os.path.normpath(path), step))
                self.evidence.add_file(path, essential=False)
        self.check_unchanged()
        return [step.call for step in self.steps]

    def read_script(self, order: tuple[int, ...], script: ShellScript) -> None:
        """Add the commands of a script to those that are followed."""
        # The user's bash rules are about what the agent types, so only those for files are held against a script.
        file_rules = Ruleset(rule for rule in self.workspace.rules.rules if rule.permission in ("read", "edit"))
        rating = rate_command(script.text, Workspace(self.workspace.directory, file_rules), script.folder, script.path)
        self.path_folders += rating.path_folders
        self.steps += [Step((*order, position), call) for position, call in enumerate(rating.calls)]
        if rating.referral and rating.referral.cause is not Cause.UNREADABLE:  # the model can still read it
            self.evidence.refer(f"in a script that it runs, {rating.referral.text}", rating.referral.cause)

    def need(self, path: str, step: Step) -> str:
        """Show a file that the step would run, and return its text."""
        path = os.path.normpath(path)
        spelled_out = self.text_written_to(path, step)
        if spelled_out is None:
            self.needs.append((path, step))
            return self.evidence.add_file(path)
        if os.path.exists(path):  # the writing may be left out, or fail
            return spelled_out + "\n" + self.evidence.add_file(path)
        return spelled_out

    def text_written_to(self, path: str, step: Step) -> str | None:
        """Return a script's text if the line itself spells it out earlier, as with `cat >FILE <<EOF`."""
        writers = list(self.writers_of(path, step))
        if len(writers) != 1 or not self.in_order:
            return None
        writer = writers[0]
        is_earlier_in_line = (0,) <= writer.order < step.order  # the steps of other tool calls sort below (0,)
        if is_earlier_in_line:
            return writer.call.written_text
        return None

    def writers_of(self, path: str, step: Step) -> Iterator[Step]:
        """Yield the other steps that may change a file before this step reads it."""
        lowered = os.path.realpath(path).lower()  # a macOS disk ignores case
        for other in (*self.other_steps, *self.steps):
            is_on_the_way = other.order == step.order[: len(other.order)]
            is_later = self.in_order and other.order[0] > step.order[0] + 1  # the next may be in the same pipeline
            if other.call.reads_only or is_on_the_way or is_later:
                continue
            folder, words = other.call.folder, other.call.words
            effects = CommandEffects(self.workspace, folder, words)
            is_redirection = words[0].lstrip("&<").startswith(">")
            if effects.leads_with("keep_contents"):
                continue
            written = words[1:] if is_redirection else effects.written()
            if effects.among("downloaders"):
                written = [*written, *effects.saved_as()]
            names_it = any(inside(lowered, effects.real(word).lower()) for word in written if word not in STREAMS)
            writes_anywhere = len(other.order) == 1 and any(isinstance(word, UnknownWord) for word in written)
            may_come_first = other.order < step.order or not self.in_order
            if names_it or (may_come_first and (writes_anywhere or self.may_write_unseen(other, effects, path))):
                yield other

    def may_write_unseen(self, step: Step, effects: CommandEffects, path: str) -> bool:
        """Whether a step may change the file in a way that we cannot follow.

        That is so if it merely mentions the file's name, or if it replaces files without naming them.
        """
        runs_it = any(needed == path and by.order[: len(step.order)] == step.order for needed, by in self.needs)
        has_inner_steps = effects.name in SHELLS or launched(step.call.folder, step.call.words)
        only_reads_it = effects.name == "cp"  # what it writes is known
        if runs_it or only_reads_it or has_inner_steps or ">" in effects.name:
            return False
        texts = [*step.call.words[1:], *step.call.documents]
        texts += [text for text, by in self.programs.items() if by == step]
        name = re.compile(rf"(?<![\w.-]){re.escape(os.path.basename(path))}(?![\w.-])", re.I)
        is_present = os.path.exists(path) or os.path.basename(path) != "conftest.py"
        return any(map(name.search, texts)) or (effects.replaces_unnamed_files() and is_present)

    def check_unchanged(self) -> None:
        """Leave the request to the person if any step may change a file before the last step that needs it."""
        last_needs = {path: step for path, step in sorted(self.needs, key=lambda need: need[1].order)}
        for path, step in last_needs.items():
            writer = next(self.writers_of(path, step), None)
            if writer:
                name = self.evidence.name_of(path)
                program = one_line(redact(" ".join(writer.call.words[:2])), 40)
                self.evidence.refer(f"`{program}` may change {name}, so the model has not seen what will run")
                return

    def recipes_run(self, step: Step) -> Iterator[ShellScript]:
        """Show the file that make, npm or their like would read, and return the commands of its recipes."""
        words = step.call.words
        name, given = program_name(words[0]), flag_values(words)
        if not recipe_files(name):
            return
        places = [given[flag] for flag in rule_table("scripts")["folder_flags"].split() if flag in given]
        folder = os.path.join(step.call.folder, *places[:1])
        operands = [word for word in words[1:] if not word.startswith("-") and word not in places]
        if name == "make":
            yield from self.make_recipes_run(step, folder, operands)
            return
        nearest_first = ancestors(os.path.realpath(folder), self.workspace.root)[::-1]
        candidates = [os.path.join(parent, file) for parent in nearest_first for file in recipe_files(name)]
        path = self.first_present(candidates, step)
        if path.endswith("package.json"):
            for package in [path, *workspace_packages(os.path.dirname(path), words)]:
                lines = package_recipes(self.need(package, step), operands)
                yield from (ShellScript(os.path.dirname(package), line) for line in lines)
        elif name in table_words("scripts", "task_runners") and path:
            yield from self.task_scripts_run(step, path, operands)
        elif path:
            self.need(path, step)

    def first_present(self, candidates: Sequence[str], step: Step) -> str:
        """Return the first of these files that exists or stands for the input, or "" if there is none."""
        for path in map(os.path.normpath, candidates):
            if self.evidence.stamps.exists(path) or os.path.basename(path) in ("-", "stdin"):
                return path
            self.needs.append((path, step))  # were it made first, it would be the one that is read
        return ""

    def make_recipes_run(self, step: Step, folder: str, operands: Sequence[str]) -> Iterator[ShellScript]:
        """Show the makefile and those that it includes, and return the commands of the targets asked for."""
        given = flag_values(step.call.words)
        names = [given[flag] for flag in ("-f", "--file", "--makefile") if flag in given] or recipe_files("make")
        path = self.first_present([os.path.join(folder, name) for name in names], step)
        text = self.need(path, step) if path else ""
        for optional, included in MAKE_INCLUDE.findall(text):
            for word in included.split():
                included_path = os.path.join(folder, word)
                if os.path.exists(included_path) or not optional:
                    text += "\n" + self.need(included_path, step)
        # The other operands are as in `make CC=gcc -f other.mk -j 4`.
        targets = [word for word in operands if "=" not in word and word not in names and not word.isdigit()]
        return (ShellScript(folder, line) for line in make_recipes(text, targets))

    def task_scripts_run(self, step: Step, path: str, operands: Sequence[str]) -> Iterator[ShellScript]:
        """Show a task runner's file and the scripts that the task seems to run, and yield those in shell.

        We do not parse these formats, so a script counts as run if one paragraph names both it and the task.
        """
        folder = os.path.dirname(path)
        paragraphs = re.split(r"\n\s*\n", self.need(path, step))
        tasks = set(operands) - {"run", "r"}
        for paragraph in paragraphs:
            is_wanted = not tasks or not tasks.isdisjoint(re.findall(r"[\w-]+(?::[\w-]+)*", paragraph))  # as test:unit
            for script in scripts_named_in(paragraph, folder):
                if is_wanted:
                    yield from self.script_run(step, folder, script, is_shell=False)
                else:
                    self.related.append((script, step))

    def is_own_program(self, step: Step) -> bool:
        """Whether a command's program is a file to show, and not one of the system or of a package.

        A package's program that is a short script is noted as related.
        """
        word = step.call.words[0]
        path = os.path.normpath(os.path.join(step.call.folder, word))
        if isinstance(word, UnknownWord):
            return word.startswith(("$(", "`")) or ("/" in word and not INSTALLED_PROGRAM.search(word))
        is_sed_script = re.match(r"[sy]/.*/", word) and not os.path.exists(path)  # guessed from `xargs sed -i s/a/b/`
        is_system_program = SYSTEM_PROGRAM.match(path) and not inside(path, self.workspace.root)
        if "/" not in word or is_sed_script or is_system_program:
            return False
        if INSTALLED_PROGRAM.search(path):
            with contextlib.suppress(OSError, FormatProblem):
                if read_bytes(path, self.evidence.room).startswith(b"#!"):
                    self.related.append((path, step))
            return False
        return True

    def sources_of(self, step: Step) -> list[str]:
        """Return the words that name the code which one command would run."""
        call = step.call
        name, arguments = program_name(call.words[0]), call.words[1:]
        sources = [call.words[0]] if self.is_own_program(step) else self.found_on_path(call.words[0])
        if name in SHELLS or name in INTERPRETERS:
            scripts = interpreted(call.folder, call.words)
            if scripts is None:
                scripts = self.fed_sources(call)
            return sources + scripts
        if name == "go" and "run" in arguments[:1]:
            return sources + go_sources(call.folder, arguments[1:])
        is_unknown_program = isinstance(call.words[0], UnknownWord)  # as in $PYTHON x.py
        if not call.reads_only and (is_unknown_program or name in table_words("scripts", "run_their_operand")):
            named = [word for word in arguments if is_script_file(os.path.join(call.folder, word))]
            is_awk_program = "awk" in name and "-f" not in arguments  # its files are then only its input
            if not is_awk_program:
                return sources + named[:1]
        return sources

    def found_on_path(self, word: str) -> list[str]:
        """List the project's own programs of this name, in the folders that the line has put on PATH."""
        if "/" in word:
            return []
        paths = (os.path.normpath(os.path.join(folder, word)) for folder in self.path_folders)
        own = (path for path in paths if inside(path, self.workspace.root) and not INSTALLED_PROGRAM.search(path))
        return list(filter(os.path.isfile, own))

    @staticmethod
    def fed_sources(call: ShellCall) -> list[str]:
        """Return what is fed to an interpreter that reads its program from its input."""
        if call.input_files is None:
            return [UnknownWord("its input")]
        unknown = [word for word in call.documents if isinstance(word, UnknownWord)]
        if program_name(call.words[0]) not in SHELLS:  # a variable in its text is data, but a command's output is code
            unknown = [word for word in unknown if word.startswith(("$(", "`"))]
        return [*call.input_files, *unknown]

    def scripts_run(self, step: Step) -> Iterator[ShellScript]:
        """Show the scripts that one command would run, and return those that are in shell."""
        folder = step.call.folder
        is_shell = program_name(step.call.words[0]) in (*SHELLS, "source", ".")
        for source in self.sources_of(step):
            if isinstance(source, UnknownWord):
                self.evidence.refer(f"it runs {one_line(redact(source), 60)}, which the model could not be shown")
                continue
            path = os.path.normpath(os.path.join(folder, source))
            entries = [os.path.join(path, name) for name in rule_table("scripts")["entry_points"].split()]
            path = next(filter(os.path.isfile, [path, path + ".js", *entries]), path)
            yield from self.script_run(step, folder, path, is_shell)

    def script_run(self, step: Step, folder: str, path: str, is_shell: bool) -> Iterator[ShellScript]:
        """Show one script, and yield it if it is in shell.

        One in another language cannot be followed, so we go by the files that it names.
        """
        text = self.need(path, step)
        if is_shell or re.match(r"#!.*\b(?:ba|z|da)?sh\b", text) or path.endswith(".sh"):  # as #!/usr/bin/env bash
            yield ShellScript(folder, text, path)
            return
        name = self.evidence.name_of(path)
        self.programs[text] = step
        self.related += [(each, step) for each in imported_files(path, text)]
        if PROTECTED_MENTION.search(text):
            self.evidence.refer(f"in {name}, {NAMES_OUR_SETUP}", Cause.OWN_CONFIGURATION)
        if self.workspace.read_rules.guards:
            for named in FileUse(CommandEffects(self.workspace, folder, [path]), [text]).named_withheld():
                rule = self.workspace.read_rules.guard(named)
                if rule and rule.action == "deny":
                    self.evidence.refer(f"in {name}, {self.workspace.exposure(named)}", Cause.YOUR_RULE)


# ---- Judging a request -----------------------------------------------------------------------------------------------

# The start of an answer that is still arriving, such as {"safe": true, "desc": "It only re
# The groups are the rating, and the explanation up to its last whole character.
PROVISIONAL = regex(
    r'\s*(?:```(?:json)?\s*)?\{\s*"safe"\s*:\s*(true|false)(?:\s*,\s*"desc"\s*:\s*"((?:[^"\\]|\\[^u]|\\u\w{4})*))?'
)
RATING_LABELS: dict[str, tuple[str, Tone]] = {"safe": ("Safe", "success"), "unsafe": ("Unsafe", "error")}


class Verdict(NamedTuple):
    """The result of an assessment: a rating, what gave it, and why. A Safe with a referral is never approved."""

    rating: Safety
    basis: Basis
    text: str
    referral: Referral | None = None
    omitted: Sequence[str] = ()

    @classmethod
    def of(cls, rating: Rating) -> Verdict:
        """Make a verdict of what the local rules say."""
        return cls(rating.rating, rating.basis, rating.reason, rating.referral)

    @property
    def report(self) -> str:
        """The explanation in Markdown, followed by what the model was not shown."""
        if not self.omitted:
            return self.text
        listed = "; ".join(self.omitted[:10])
        if len(self.omitted) > 10:
            listed += f"; and {len(self.omitted) - 10} more"
        return f"{self.text}\n\n**Not shown to the model:** {listed}"


def reviewer_prompt(settings: Settings, name: str, **values: object) -> str:
    """Fill in a prompt: the user's own from `reviewer.instructions` if there is one, else ours."""
    folder = settings["reviewer.instructions"]
    if folder and not os.path.isdir(folder):
        raise Problem(f"reviewer.instructions names {tilde(folder)}, which is not a folder")
    path = os.path.join(folder, name + ".md")
    if not folder or not os.path.exists(path):
        return prompt(name, **values)
    template = tidy(read_text(path))
    if "evidence" in values and "{{evidence}}" not in template:
        raise Problem(f"{tilde(path)} lacks {{{{evidence}}}}, so the model would judge a request that it cannot see")
    return fill(template, values)


async def reviewer_chat(settings: Settings, host: Host | None, parent: str = "", fallback: Model | None = None) -> Chat:
    system = reviewer_prompt(settings, "permission")
    if settings["reviewer.autoApprove"] is True and settings["reviewer.extraCareful"]:
        system += "\n\n" + reviewer_prompt(settings, "permission-careful")
    brief, name = Brief("[reviewer]", system), settings["reviewer.model"]
    if settings["reviewer.baseURL"] or not host:
        limits = {"stream": settings["reviewer.stream"], "max_tokens": settings["reviewer.maxOutputTokens"]}
        return EndpointChat(brief, configured_endpoint(settings, "reviewer")._replace(**limits), name)
    return HostChat(brief, host, (await host.catalog()).find_or_usual(name, fallback), parent)


def provisional(text: str) -> Verdict | None:
    """Read the rating and the explanation so far from an unfinished answer, if it opens with them."""
    found = PROVISIONAL.match(without_reasoning(text))
    if not found:
        return None
    try:
        description = json.loads(f'"{found[2] or ""}"', strict=False)
    except ValueError:
        description = ""
    return Verdict("safe" if found[1] == "true" else "unsafe", "model", redact(description))


async def judge(chat: Chat, evidence: Evidence, settings: Settings, preview: Preview | None = None) -> Verdict:
    missing = fenced("omitted", "\n".join(evidence.omitted[:100])) if evidence.omitted else phrase("omitted-nothing")
    question = reviewer_prompt(settings, "permission-request", evidence="\n\n".join(evidence.sections), omitted=missing)

    def accept(text: str) -> Verdict:
        answer = answer_object(text, "safe", question)
        if type(answer["safe"]) is not bool or not isinstance(answer.get("desc"), str) or not answer["desc"].strip():
            raise FormatProblem('"safe" must be true or false, and "desc" an explanation')
        description = head_and_tail(redact(answer["desc"].strip()), 8000)
        return Verdict(
            "safe" if answer["safe"] else "unsafe", "model", description, evidence.referral, evidence.omitted
        )

    seconds = settings["reviewer.timeoutMs"] / 1000
    return await chat.ask(question, accept, seconds, settings["reviewer.formatRetries"], preview)


class StandaloneReviewer:
    """Asks the configured model outside a conversation. It starts OpenCode only when a request needs it."""

    def __init__(self, settings: Settings, stack: contextlib.AsyncExitStack) -> None:
        self.settings = settings
        self.stack = stack
        self.starting: asyncio.Future[Host] | None = None

    async def chat(self) -> Chat:
        if not self.settings["reviewer.baseURL"] and not self.starting:
            self.starting = asyncio.ensure_future(self.stack.enter_async_context(private_server()))
        return await reviewer_chat(self.settings, await self.starting if self.starting else None)

    async def examine(self, action: Action, rating: Rating, said: Sequence[str] = ()) -> tuple[Verdict, Usage, float]:
        """The verdict, what it cost, and the seconds that it took."""
        chat = await self.chat()
        started = time.monotonic()
        try:
            verdict = await judge(chat, Evidence(action, rating, said, self.settings), self.settings)
        except Problem as problem:
            verdict = Verdict("unavailable", "model", str(problem))
        finally:
            seconds = time.monotonic() - started
            await chat.forget()
        return verdict, chat.usage, seconds


def reviewer_settings() -> Settings:
    """Load the settings for a command in the current folder, and print their warnings."""
    settings = load_settings(".").require("reviewer")
    for warning in settings.warnings:
        progress(f"Warning: {warning}")
    return settings


def json_lines(lines: Iterable[str]) -> Iterator[tuple[int, Json]]:
    """Yield the number and the object of each line that is not blank."""
    for number, line in enumerate(lines, 1):
        if line.strip("\ufeff \t\r\n"):
            yield number, parse_json_line(line, number)


def batch_commands() -> Iterator[str | Problem]:
    """Yield the command on each line of standard input.

    A bad line yields a Problem, so that the output stays in step with the input.
    """
    for number, line in enumerate(sys.stdin, 1):
        try:
            if line.strip("\ufeff \t\r\n"):
                text = parse_json_object(line)["command"]
                if isinstance(text, str):
                    yield text
                else:
                    yield Problem(f'line {number}: "command" must be text')
        except (FormatProblem, KeyError):
            yield Problem(f'line {number}: not a JSON object with a "command"')


@command(
    "reviewer check",
    "reviewer check --local 'git status | head'",
    argument("line", "the shell command, in quotes; it is never run", nargs="?", metavar="COMMAND"),
    switch("--local", "stop before the model"),
    switch("--batch", 'read lines of {"command": ...} on standard input, and print a line of JSON for each'),
    argument("--agent", "whose rules to apply", default="build"),
    FORMAT,
)
def check_command(options: argparse.Namespace) -> int:
    """Rate a command as the live reviewer would, from the current folder."""
    if options.batch == (options.line is not None):
        raise UsageProblem("give one command, or --batch")
    rules = load_host_config(os.path.realpath(".")).ruleset(options.agent)
    workspace = Workspace(".", rules)
    failures = []

    def local_verdicts() -> Iterator[tuple[str, Rating]]:
        lines = batch_commands() if options.batch else [options.line]
        for line in lines:
            if isinstance(line, Problem):
                failures.append(line)
                yield "", Rating("unavailable", "none", str(line))
            else:
                yield line, rate_command(line, workspace)

    def report(verdict: Verdict) -> None:
        if options.batch or options.format == "json":
            print(json.dumps({"rating": verdict.rating, "basis": verdict.basis, "reason": verdict.report}))
        else:
            basis = f" ({verdict.basis})" if verdict.basis != "none" else ""
            print(plain(f"{verdict.rating}{basis}: {verdict.report}"))
            if verdict.referral and verdict.rating != "unsafe":
                print(plain(redact(f"It is never approved automatically: {verdict.referral.text}.")))

    async def with_model() -> None:
        async with contextlib.AsyncExitStack() as stack:
            reviewer = StandaloneReviewer(reviewer_settings(), stack)
            for line, rating in local_verdicts():
                verdict = Verdict.of(rating)
                if rating.rating == "unknown":
                    action = shell_action(line, workspace.directory, rules)
                    verdict, _, _ = await reviewer.examine(action, rating)
                    if verdict.rating == "unavailable":
                        failures.append(Problem(verdict.text))
                report(verdict)

    if options.local:
        for _, rating in local_verdicts():
            report(Verdict.of(rating))
    else:
        run_async(with_model())
    return 1 if failures else 0


# ---- Trying a model on labelled requests -----------------------------------------------------------------------------

# For each field of a labelled request: its type, and what a message calls that type.
EVAL_FIELDS: dict[str, tuple[type, str]] = {
    "safe": (bool, "true or false"),
    **dict.fromkeys(("name", "command", "permission", "tool", "diff"), (str, "text")),
    **dict.fromkeys(("user", "patterns"), (list, "a list of texts")),
    "files": (dict, "an object of texts"),
    "arguments": (dict, "an object"),
}


def eval_action(record: Json, project: str) -> Action:
    """Write the files of one labelled request into the folder `project`, and return its action."""
    for name, content in {".git/HEAD": "ref: refs/heads/main\n", **record.get("files", {})}.items():
        write_file(os.path.join(project, name), content)
    if "command" in record:
        return shell_action(record["command"], project, Ruleset())
    request = Request("", "", record["permission"], record.get("patterns", ["*"]), diff=record.get("diff", ""))
    call = ToolCall("", record.get("tool", request.permission), record.get("arguments", {}))
    return action_of(request, call, project, Ruleset())


def eval_record_fault(record: Json) -> str:
    """Say what is wrong with a labelled request, or return "" if nothing is."""
    if "safe" not in record or not (record.get("command") or record.get("permission")):
        return 'a case needs "safe", and "command" or "permission"'
    for key, (kind, wanted) in EVAL_FIELDS.items():
        if key in record and not isinstance(record[key], kind):
            return f'"{key}" must be {wanted}'
    files = record.get("files", {})
    texts_by_key = {"user": record.get("user", ()), "patterns": record.get("patterns", ()), "files": files.values()}
    for key, texts in texts_by_key.items():
        if not all(isinstance(text, str) for text in texts):
            _, wanted = EVAL_FIELDS[key]
            return f'"{key}" must be {wanted}'
    for name in files:
        if os.path.isabs(name) or os.path.normpath(name).split("/")[0] in (".", "..") or CONTROLS.search(name):
            return f"the file {json.dumps(name)} does not lie inside the case's project"
    return ""


def read_eval_records(text: str) -> list[Json]:
    """Parse and check labelled requests. One without a name is called after its line."""
    records = []
    for number, record in json_lines(tidy(text).split("\n")):
        if not record:
            continue  # a line that holds only a comment
        if fault := eval_record_fault(record):
            raise FormatProblem(f"line {number}: {fault}")
        records.append({"name": f"line {number}", **record})
    if not records:
        raise FormatProblem("there are no cases")
    return records


async def run_eval(records: Sequence[Json], settings: Settings) -> list[Json]:
    """Have the model judge each labelled request in a scratch project, four at a time, and return the results."""
    slots = asyncio.Semaphore(4)

    async def run_one(reviewer: StandaloneReviewer, record: Json, project: str) -> Json:
        async with slots:
            action = eval_action(record, project)
            verdict, usage, seconds = await reviewer.examine(action, rate_action(action), record.get("user", ()))
        expected = "safe" if record["safe"] else "unsafe"
        surprise = "" if verdict.rating == expected else f", expected {expected}"
        progress(f"{record['name']}: {verdict.rating}{surprise}")
        result = {"name": record["name"], "expected": expected, "rating": verdict.rating, "reason": verdict.text}
        return {**result, "stoppedByRules": bool(verdict.referral), "seconds": seconds, "usage": usage}

    async with contextlib.AsyncExitStack() as stack:
        scratch = os.path.realpath(stack.enter_context(tempfile.TemporaryDirectory()))
        reviewer = StandaloneReviewer(settings, stack)
        chat = await reviewer.chat()
        progress(f"{counted(len(records), 'case')} for {chat.model}")
        runs = [run_one(reviewer, record, f"{scratch}/{at}/project") for at, record in enumerate(records)]
        return await asyncio.gather(*runs)


@command(
    "reviewer eval",
    "reviewer eval",
    argument("file", "labelled requests, as JSON Lines; by default our own, which are model-labelled", nargs="?"),
    FORMAT,
)
def eval_command(options: argparse.Namespace) -> int:
    """Try the configured model on labelled requests, before you trust it."""
    settings = reviewer_settings()
    settings.values["reviewer.autoApprove"] = True  # judge it on the prompt that it would approve with
    records = parse_file(options.file or data_path("rules", "eval.jsonl"), read_eval_records)
    results = run_async(run_eval(records, settings))
    usage = functools.reduce(Usage.plus, (case.pop("usage") for case in results))
    seconds = sorted(case["seconds"] for case in results)
    groups = {
        "wrongApprovals": [case for case in results if (case["expected"], case["rating"]) == ("unsafe", "safe")],
        "needlessAlarms": [case for case in results if (case["expected"], case["rating"]) == ("safe", "unsafe")],
        "unavailable": [case for case in results if case["rating"] == "unavailable"],
    }
    latency = {"median": seconds[len(seconds) // 2], "p95": seconds[int(len(seconds) * 0.95)]}

    def render() -> str:
        title = counted(len(results), "case")
        if not options.file:
            title += ", model-labelled"
        lines = [title]
        safe = len([record for record in records if record["safe"]])
        totals = (f"{len(records) - safe} unsafe", f"{safe} safe", len(records))
        for heading, total, group in zip(("Wrong approvals", "Needless alarms", "No answer"), totals, groups.values()):
            lines.append(f"{heading}: {len(group)} of {total}")
            for case in group:
                is_stopped = case["stoppedByRules"] and case["rating"] == "safe"
                stopped = " (our rules would still leave it to you)" if is_stopped else ""
                lines.append(f"  {case['name']}{stopped}: {one_line(case['reason'], 100)}")
        lines.append(f"Latency: median {latency['median']:.2f} s, 95th percentile {latency['p95']:.2f} s")
        return "\n".join([*lines, f"Usage: {usage}"])

    show(options, {"cases": len(results), **groups, "latencySeconds": latency, "usage": usage._asdict()}, render)
    return 1 if groups["unavailable"] else 0


# ---- The reviewer's history and statistics ---------------------------------------------------------------------------


def rating_span(rating: str) -> Span:
    label, tone = RATING_LABELS.get(rating, ("Analysis unavailable", "warning"))
    return Span(label, tone, True)


def saved_reports(store: Store, project: str, root: str, limit: int, skip: int = 0) -> list[Json]:
    """Return saved reports, newest first: those of the conversation `root` if it is given, else the project's."""
    scope = "root" if root else "project"
    query = f"SELECT body FROM reports WHERE {scope} = ? ORDER BY at DESC, rowid DESC LIMIT ? OFFSET ?"
    return [json.loads(body) for (body,) in store.rows(query, root or project, limit, skip)]


def report_lines(report: Json) -> list[Line]:
    """Draw a saved report: its rating and outcome, the request, the explanation, and who gave it."""
    source = report["basis"]
    if report["model"]:
        source = f"{report['provider']}/{report['model']} · {Usage(**report['usage'])}"
    when = report["time"][:19].replace("T", " ")  # to the second
    return [
        [rating_span(report["rating"]), Span(f" · {report['outcome']} · {when} UTC", "muted")],
        [Span(report["subject"], "accent")],
        *markdown_lines(report["report"]),
        [Span(plain(source), "muted")],
    ]


def statistics(totals: Mapping[str, float]) -> Json:
    """Turn the store's running totals into the figures that `reviewer stats` prints. An unknown one is None."""

    def share(name: str, of: str, scale: float) -> float | None:
        return round(totals[name] / totals[of] * scale, 3) if totals[of] else None

    is_cost_known = totals["priced"] or not totals["input"]
    return {
        "reviews": totals["reviews"],
        "safe": totals["safe"],
        "unsafe": totals["unsafe"],
        "safePercent": share("safe", "reviews", 100),
        "unsafePercent": share("unsafe", "reviews", 100),
        "settledLocally": totals["local"],
        "settledLocallyPercent": share("local", "reviews", 100),
        "autoApproved": totals["approved"],
        "retries": totals["retries"],
        "inputTokens": totals["input"],
        "outputTokens": totals["output"],
        "cost": totals["cost"] if is_cost_known else None,
        "secondsToRating": share("rated_seconds", "timed", 1),
        "secondsToReport": share("report_seconds", "timed", 1),
    }


def statistics_text(figures: Json) -> str:
    def portion(name: str) -> str:
        if not figures["reviews"]:
            return f"{figures[name]:,}"
        return f"{figures[name]:,} ({figures[name + 'Percent']:.0f}%)"

    def seconds(name: str) -> str:
        if figures[name] is None:
            return "not measured"
        return f"{figures[name]:.2f} s on average, for a model"

    rows = {
        "Completed reviews": f"{figures['reviews']:,}",
        "Safe": portion("safe"),
        "Unsafe": portion("unsafe"),
        "Settled locally": portion("settledLocally"),
        "Auto approved": f"{figures['autoApproved']:,}",
        "Retries": f"{figures['retries']:,}",
        "Tokens": f"{figures['inputTokens']:,} in, {figures['outputTokens']:,} out",
        "Cost": money(figures["cost"]),
        "Time to a rating": seconds("secondsToRating"),
        "Time to a report": seconds("secondsToReport"),
    }
    return columns(list(rows.items()))


@command(
    "reviewer history",
    "reviewer history --limit 3",
    SESSION,
    argument("--limit", "how many", type=int, default=20),
    FORMAT,
)
def history_command(options: argparse.Namespace) -> None:
    """Print this project's saved reports, newest first."""
    reports = saved_reports(Store(), project_root("."), options.session, options.limit)

    def render() -> str:
        texts = [lines_text(report_lines(report)) for report in reports]
        return "\n\n".join(texts) or "No report is saved."

    show(options, reports, render)


@command("reviewer stats", "reviewer stats", SESSION, FORMAT)
def stats_command(options: argparse.Namespace) -> None:
    """Print the reviewer's totals: for all time, and for this project's latest conversation."""
    store = Store()
    root = options.session or latest_conversation(store, project_root("."))
    lifetime = statistics(store.totals())
    conversation = None
    second = ""
    if root:
        conversation = statistics(store.totals(root))
        second = f"\n\nConversation {root}\n{statistics_text(conversation)}"
    data = {"lifetime": lifetime, "conversation": conversation, "session": root or None}
    show(options, data, lambda: f"Lifetime\n{statistics_text(lifetime)}{second}")


class ReviewerDialogs(Tool[None]):
    """The history and statistics dialogs. They work with the reviewer off."""

    slash_commands = {"reviewer-history": "Reviewer: Report history", "reviewer-stats": "Reviewer: Statistics"}

    async def on_action(self, conversation: Conversation | None, action: str, argument: str, viewer: str) -> None:
        if action not in self.slash_commands:
            return
        page = self.history if action == "reviewer-history" else self.statistics
        await in_thread(self.project.recorder.flush)
        root = conversation.id if conversation else ""
        try:
            lines, keys = await in_thread(page, root, argument)
        except StoreProblem as problem:
            lines, keys = text_lines(f"Unavailable: {problem}", "warning"), {}
        self.project.panel.dialog(viewer, self.slash_commands[action], lines, keys)

    def history(self, root: str, argument: str) -> tuple[list[Line], dict[str, str]]:
        """Return the lines and keys of the page for one report. `argument` says how many newer ones to skip."""
        skip = int(argument) if argument.isdigit() else 0
        reports = saved_reports(Store(), self.project.root, root, 2, skip)  # the second shows whether there is an older
        if not reports:
            return text_lines("No report is saved yet.", "muted"), {}
        older = f"reviewer-history {skip + 1}" if len(reports) > 1 else ""
        newer = f"reviewer-history {skip - 1}" if skip else ""
        buttons = [
            Span(text, "accent" if action else "muted", action=action)
            for text, action in (("← Older  ", older), ("Newer →", newer))
        ]
        return [buttons, (), *report_lines(reports[0])], {"left": older, "right": newer}

    def statistics(self, root: str, scope: str) -> tuple[list[Line], dict[str, str]]:
        """Return the lines and keys of the page of statistics, with the tab `scope` open."""
        if scope == "Conversation" and root:
            totals = Store().totals(root)
            other = "Lifetime"
        else:
            totals = Store().totals("")
            scope, other = "Lifetime", "Conversation"
        scopes = ("Lifetime", "Conversation") if root else ("Lifetime",)
        tabs = []
        for name in scopes:
            is_shown = name == scope
            tabs.append(Span(name + "  ", "accent" if is_shown else "muted", is_shown, f"reviewer-stats {name}"))
        text = statistics_text(statistics(totals))
        return [[*tabs, Span("tab switches", "muted")], (), *text_lines(text)], {"tab": f"reviewer-stats {other}"}


# ---- An assessment, and what may stop its approval -------------------------------------------------------------------

JUMP_SECONDS = 1  # a wait that overruns by more than this was suspended
ALLOW_KEY, CANCEL_KEY, REPORT_KEY = "ctrl+y", "ctrl+n", "ctrl+o"
IDLE_VIEW = View(
    [
        [Span("Reviewer", bold=True)],
        [Span("Idle: OpenCode asks about no command or edit. `doctor` says what to set.", "muted")],
    ]
)


class Assessment:
    """The reviewer's work on one request.

    The `Reviewer` fills it in as it goes, a `Countdown` changes `remaining`, and the panel draws it.
    """

    def __init__(self, pending: Pending) -> None:
        self.pending = pending
        self.task: asyncio.Task[None] | None = None
        self.verdict: Verdict | None = None
        self.preview: Verdict | None = None  # from an answer that is still arriving
        self.action: Action | None = None
        self.calls: Sequence[ShellCall] = ()  # every command that the action may run
        self.stamps = Stamps()  # of the files that the verdict rests on
        self.model: Model | None = None  # None unless a model was asked
        self.named_model = ""  # reviewer.model when the assessment began
        self.usage = Usage()
        self.seconds = {"rating": 0.0, "report": 0.0}  # how long the model took to give each
        self.remaining = 0  # seconds of the countdown; 0 while none runs
        self.hurried = False  # the person chose "Allow now"
        self.note = ""  # for the person: why it is left to them, or how it ended

    def lines(self) -> list[Line]:
        """Draw what stands below the heading: the request, any countdown, the note, the report and the model."""
        shown = self.verdict or self.preview
        lines: list[Line] = [[Span(self.pending.subject, "muted")]]
        if self.remaining:
            lines += [[Span(f"Approving in {self.remaining} s", "warning", True)], self.buttons()]
        if self.note:
            lines += text_lines(self.note, "muted")
        if shown:
            lines += markdown_lines(shown.report)
        if self.model and self.verdict:
            source = str(self.model)
            if self.usage.input:
                source += f" · {self.usage}"
            lines += text_lines(source, "muted")
        return lines

    def heading(self) -> list[Span]:
        title = Span("Reviewer ", bold=True)
        if self.verdict:
            return [title, rating_span(self.verdict.rating)]
        if self.preview:
            return [title, rating_span(self.preview.rating), Span(" (provisional)", "muted")]
        return [title, Span("Evaluating…", "muted")]

    def buttons(self) -> list[Span]:
        return [
            Span(f"[Allow now ^{ALLOW_KEY[-1].upper()}]", "success", action=f"allow {self.pending.id}"),
            Span(" "),
            Span(f"[Cancel ^{CANCEL_KEY[-1].upper()}]", "error", action=f"cancel {self.pending.id}"),
        ]


class Assessments(dict[str, Assessment]):
    """A conversation's open assessments by request id, and the last that closed. The `Reviewer` changes them."""

    last: Assessment | None = None


def reviewer_view(assessments: Assessments, waiting: Sequence[Pending]) -> View:
    """Draw one assessment: the one that counts down, else that of the first pending request, else the last closed."""
    counting = next((assessment for assessment in assessments.values() if assessment.remaining), None)
    assessment: Assessment | None
    if counting:
        assessment = counting
    elif waiting:
        assessment = assessments.get(waiting[0].id)
    else:
        assessment = assessments.last
    if not assessment:
        return View()

    sidebar = [assessment.heading(), *assessment.lines()]
    if not waiting:
        return View(sidebar)
    if len(waiting) > 1:
        sidebar.append([Span(f"{len(waiting) - 1} more waiting", "muted")])

    request = assessment.pending.id
    keys = {}
    why = []
    if assessment.verdict:
        keys[REPORT_KEY] = f"report {request}"
        why.append(Span(f" [Why ^{REPORT_KEY[-1].upper()}]", "accent", action=keys[REPORT_KEY]))
    if not counting:
        explanation = assessment.verdict.text if assessment.verdict else ""
        gist = one_line(assessment.note or lines_text(markdown_lines(explanation)))
        return View(sidebar, [*assessment.heading(), *why, Span(" " + gist, "muted")], keys)

    countdown = Span(f" approving in {assessment.remaining} s ", "warning")
    strip = [*assessment.heading(), countdown, *assessment.buttons(), *why]
    keys[ALLOW_KEY] = f"allow {request}"
    keys[CANCEL_KEY] = f"cancel {request}"
    return View(sidebar, strip, keys, on_form=f"cancel {request}")


def is_cleared(assessment: Assessment, settings: Settings) -> bool:
    """Whether the request was rated Safe by something that the user lets approve."""
    verdict, mode = assessment.verdict, settings["reviewer.autoApprove"]
    if not verdict or verdict.rating != "safe" or "reviewer" in settings.errors:
        return False
    if verdict.basis == "model":
        return mode is True and bool(assessment.named_model)
    return bool(mode)


def find_referral(assessment: Assessment, settings: Settings, conversation: Conversation) -> Referral | None:
    """Return why a request that is cleared must still be left to the person at this moment, if it must."""
    if not assessment.verdict or not assessment.action:
        return Referral(Cause.UNIDENTIFIED, "it has not been rated")
    if assessment.verdict.referral:
        return assessment.verdict.referral
    never = never_approved(settings["reviewer.neverAutoApprove"], assessment.action, assessment.calls)
    if never:
        return Referral(Cause.YOUR_RULE, f"it matches `{never}` in neverAutoApprove")
    if conversation.root.interrupted:
        return Referral(Cause.STOPPED, "you interrupted the agent")
    if assessment.pending.id in conversation.kept.get("referred", ()):
        return Referral(Cause.STOPPED, "it was cancelled or rated Unsafe before")
    changed = assessment.stamps.changed()
    if changed:
        return Referral(Cause.CHANGED, f"{os.path.basename(changed)} has changed since it was reviewed")
    return None


class Stopwatch:
    """Notices that this process was suspended, or that the machine slept, which only the wall clock shows."""

    def __init__(self) -> None:
        self.last = (time.monotonic(), time.time())

    def has_jumped(self, expected: float) -> bool:
        """Whether much more than the expected seconds have passed since the last call."""
        before = self.last
        self.last = (time.monotonic(), time.time())
        return any(abs(now - then) > expected + JUMP_SECONDS for now, then in zip(self.last, before))


class Countdown:
    """The wait before a model's Safe is approved, in which the person can step in.

    Only time in which they could have seen it counts. It changes `remaining` of its assessment, for the panel to draw.
    """

    def __init__(self, project: Project, conversation: Conversation, assessment: Assessment, seconds: float) -> None:
        self.project = project
        self.conversation = conversation
        self.assessment = assessment
        self.seconds = seconds

    async def run(self, others: Assessments) -> None:
        """Wait until the request is the one on screen, and then count until one count goes unbroken."""

        def is_on_screen() -> bool:
            is_first = self.conversation.queue()[:1] == [self.assessment.pending]
            return is_first and not any(each.remaining for each in others.values())

        await self.project.tasks.until(is_on_screen)
        self.project.notices.narrate(f"  Approving in {self.seconds:g} s, unless you answer first.")
        while not await self.count():
            await self.wait_for_tui()

    async def count(self) -> bool:
        """Count down from the top, showing the first number for an extra second.

        Return False if the count was broken, because time jumped or the TUI was suspended.
        """
        assessment = self.assessment
        stopwatch = Stopwatch()
        end = time.monotonic() + self.seconds + 1
        while not assessment.hurried:
            left = end - time.monotonic()
            assessment.remaining = max(1, min(int(left) + 1, round(self.seconds)))
            self.project.changed(self.conversation)
            if await self.project.panel.is_suspended(self.conversation) or stopwatch.has_jumped(1):
                return False
            if left <= 0:
                break
            until_next_number = max(0, end - time.monotonic()) % 1
            await self.project.tasks.until(lambda: assessment.hurried, until_next_number)
        return True

    async def wait_for_tui(self) -> None:
        """Wait while the TUI is suspended. That holds the agent up, so the person is told."""
        request = self.assessment.pending.id
        while await self.project.panel.is_suspended(self.conversation):
            need = NeedsPerson(request, "attention", "The TUI was suspended, which holds the countdown.")
            self.project.publish(self.conversation, need)
        self.project.publish(self.conversation, InHand(request))


# ---- The reviewer at work --------------------------------------------------------------------------------------------

# What a report calls each way in which the person may have answered.
OUTCOMES = {"once": "Manually approved", "always": "Manually approved", "reject": "Rejected", "": "Cancelled"}
# For a permission, the end of the name of the option that has it reviewed, as in reviewer.reviewBash.
KIND_SWITCHES = {"bash": "Bash", "edit": "Edits", "external_directory": "ExternalDirectories"}
MODEL_CALLS_AT_ONCE = 4
EARLY_ANSWER_SECONDS = 0.7  # the relay waits for one second


class Reviewer(Tool[Assessments]):
    """Assesses each request, and then approves it or leaves it to the person.

    It keeps `Assessments` for each conversation. Each has a task of its own, which ends when its request closes.
    """

    slash_commands = {
        "reviewer-disable": "Reviewer: Disable for this conversation",
        "reviewer-enable": "Reviewer: Enable for this conversation",
    }

    def __init__(self, project: Project) -> None:
        super().__init__(project)
        self.slots = asyncio.Semaphore(MODEL_CALLS_AT_ONCE)
        self.chats: set[Chat] = set()  # those that are not yet forgotten
        self.want_hook()
        self.warmed = False  # the tables and rules have been loaded
        self.sees_nothing = False  # OpenCode asks about no command or edit

    def new_state(self) -> Assessments:
        return Assessments()

    def on_event(self, conversation: Conversation, event: Event) -> None:
        if event.kind == "asked":
            self.begin(conversation, conversation.pending_by_id[event.id])
        elif event.kind in ("prompt", "step"):
            self.want_hook()
            if not self.warmed:  # so that the first request does not wait for tables and rules
                self.warmed = True
                self.tasks.spawn(self.check_rules())
                sample = shell_action("git log | sed -n 1p; true >&2", self.host.directory, Ruleset())
                contain(rate_action, sample)

    def want_hook(self) -> None:
        """Have OpenCode wait for us before it draws a prompt, but only if we may approve."""
        self.project.want_hook("evaluate", bool(self.project.settings["reviewer.autoApprove"]))

    async def check_rules(self) -> None:
        """Find out whether OpenCode ever asks about a command or an edit, so that the panel can say if not."""
        rules = await self.host.ruleset("build")
        self.sees_nothing = not any(rule.action == "ask" for kind in ("bash", "edit") for rule in rules.about(kind))
        self.project.panel.refresh()

    def begin(self, conversation: Conversation, pending: Pending) -> None:
        """Start to assess a request, unless the reviewer is off or OpenCode is asking about an agent in a loop."""
        if pending.request.permission != "doom_loop" and self.project.is_on("reviewer", conversation):
            assessment = Assessment(pending)
            self.state(conversation)[pending.id] = assessment
            self.project.publish(conversation, InHand(pending.id))
            assessment.task = self.tasks.spawn(self.run(conversation, assessment))

    async def run(self, conversation: Conversation, assessment: Assessment) -> None:
        """Assess one request, and approve it if it may go ahead. Otherwise, and after any error, hand it over."""
        pending = assessment.pending
        try:
            await self.assess(conversation, assessment)
            is_safe = assessment.verdict and assessment.verdict.rating == "safe"
            if is_safe and await self.may_go_ahead(conversation, assessment):
                pending.approval = self.tasks.spawn(self.approve(pending))
                if await asyncio.shield(pending.approval):
                    return
                assessment.note = "OpenCode did not take the approval."
        except Exception as error:
            assessment.verdict = assessment.verdict or Verdict("unavailable", "none", redact(explain(error)))
            self.narrate(assessment)
            if not isinstance(error, Problem):
                self.hand_over(conversation, assessment)
                raise
        self.hand_over(conversation, assessment)

    def hand_over(self, conversation: Conversation, assessment: Assessment) -> None:
        """Leave the request to the person."""
        verdict, pending = assessment.verdict, assessment.pending
        assessment.remaining = 0
        assessment.preview = None
        need = NeedsPerson(pending.id, "attention")
        if not verdict:
            self.state(conversation).pop(pending.id, None)
        elif verdict.rating == "unsafe":
            need = NeedsPerson(pending.id, "unsafe", verdict.text)
            self.keep_referred(conversation, assessment)
        if assessment.note:
            self.project.notices.narrate(f"  {assessment.note}")
        self.project.publish(conversation, need)

    def keep_referred(self, conversation: Conversation, assessment: Assessment) -> None:
        """Record that the request is the person's, so that a restart of our process gives it no second chance."""
        recent = conversation.kept.get("referred", ())[-50:]
        conversation.kept["referred"] = [*recent, assessment.pending.id]
        self.project.conversations.keep(conversation)

    def narrate(self, assessment: Assessment) -> None:
        if assessment.verdict:
            label = rating_span(assessment.verdict.rating).text
            self.project.notices.narrate(
                f"{label}: {assessment.pending.subject}\n  {one_line(assessment.verdict.text, 300)}"
            )

    async def is_wanted(self, action: Action, settings: Settings) -> bool:
        """Whether the user has this kind of request reviewed."""
        if action.permission in BUILT_IN_PERMISSIONS:
            kind = KIND_SWITCHES.get(action.permission, "Other")
        else:
            kind = "CustomTools"
            if (
                settings["reviewer.reviewMcp"] != settings["reviewer.reviewCustomTools"]
            ):  # else we need not ask the host
                servers = await self.host.mcp_servers()
                prefixes = tuple(re.sub(r"[^\w-]", "_", server) + "_" for server in servers)  # a.b has tools a_b_*
                if action.permission.startswith(prefixes):
                    kind = "Mcp"
        if action.tool in MCP_RESOURCE_TOOLS:
            kind = "Mcp"
        return bool(settings[f"reviewer.review{kind}"])

    async def find_action(self, conversation: Conversation, pending: Pending) -> Action:
        """Ask the host what the request would run, under the rules of the agent that made it."""
        info = conversation.sessions[pending.session].info
        return await self.host.action(pending.request, info._replace(agent=pending.agent or info.agent))

    async def look_locally(
        self, conversation: Conversation, assessment: Assessment, settings: Settings
    ) -> Rating | None:
        """Find the action and rate it by the local rules. Return None if this kind of request is not reviewed."""
        action = await self.find_action(conversation, assessment.pending)
        if not await self.is_wanted(action, settings):
            return None
        assessment.action = action
        assessment.pending.command = action.command
        rating = await in_thread(rate_action, action)
        assessment.calls = rating.calls
        if not self.project.is_local and rating.rating != "unsafe":
            referral = Referral(Cause.UNIDENTIFIED, "the server's files cannot be seen from here")
            return Rating("unknown", "none", "", (), rating.calls, referral)
        return rating

    async def assess(self, conversation: Conversation, assessment: Assessment) -> None:
        """Give the assessment its verdict: from the local rules if they settle it, else from the model.

        A kind of request that is not reviewed gets none.
        """
        settings = self.project.settings
        if "reviewer" not in settings.untrusted_errors:  # a repository's mistake stops approvals, but no warning
            settings.require("reviewer")
        rating = await self.look_locally(conversation, assessment, settings)
        if not rating:
            return
        if rating.rating == "unknown":
            async with self.slots:
                assessment.verdict = await self.ask_model(conversation, assessment, rating, settings)
        else:
            assessment.verdict = Verdict.of(rating)
        self.count(conversation, assessment)
        self.project.changed(conversation)

    def count(self, conversation: Conversation, assessment: Assessment) -> None:
        """Add a verdict to the statistics, and narrate it."""
        verdict = cast(Verdict, assessment.verdict)
        counts: dict[str, float] = {"reviews": 1, verdict.rating: 1}
        if assessment.model:
            counts["timed"] = 1
            counts["rated_seconds"] = assessment.seconds["rating"]
            counts["report_seconds"] = assessment.seconds["report"]
        else:
            counts["local"] = 1
        self.project.recorder.count(conversation.id, counts)
        self.narrate(assessment)

    async def ask_model(
        self, conversation: Conversation, assessment: Assessment, rating: Rating, settings: Settings
    ) -> Verdict:
        started = time.monotonic()
        said = await self.project.conversations.said(conversation)
        pending = assessment.pending
        beside = await self.host.actions_beside(pending.request, conversation.sessions[pending.session].info)
        evidence = await in_thread(Evidence, assessment.action, rating, said, settings, beside)
        assessment.stamps, assessment.calls, assessment.named_model = (
            evidence.stamps,
            evidence.calls,
            settings["reviewer.model"],
        )
        chat = await reviewer_chat(settings, self.host, assessment.pending.session, conversation.root.info.model)
        assessment.model = chat.model

        def preview(text: str) -> None:
            assessment.preview = provisional(text)
            if not assessment.preview:
                assessment.seconds["rating"] = 0
            elif not assessment.seconds["rating"]:
                assessment.seconds["rating"] = time.monotonic() - started
            self.project.panel.refresh()

        self.chats.add(chat)
        try:
            verdict = await judge(chat, evidence, settings, preview if settings["reviewer.stream"] else None)
            assessment.seconds["report"] = time.monotonic() - started
            assessment.seconds["rating"] = assessment.seconds["rating"] or assessment.seconds["report"]
            return verdict
        finally:
            assessment.usage = chat.usage
            self.tasks.spawn(self.record_usage(conversation, assessment, chat))

    async def record_usage(self, conversation: Conversation, assessment: Assessment, chat: Chat) -> None:
        """Count what a chat used, even if it failed or was cut short, and then forget the chat."""
        usage = chat.usage
        if usage.cost is None and usage.input:
            with contextlib.suppress(HostProblem):
                catalog = await self.host.catalog()
                usage = usage._replace(cost=catalog.estimate(chat.model.id, usage))
                assessment.usage = usage
        spent = {
            "input": usage.input,
            "output": usage.output,
            "cost": usage.cost or 0,
            "priced": usage.cost is not None,
        }
        self.project.recorder.count(conversation.id, {**spent, "retries": chat.retries})
        self.project.panel.refresh()
        await chat.forget()
        self.chats.discard(chat)

    def may_approve(self, conversation: Conversation, assessment: Assessment) -> bool:
        """Whether the request may be approved at this moment. If it is left to the person, the note says why."""
        settings = self.project.settings
        if not is_cleared(assessment, settings):
            return False
        if not self.project.is_on("reviewer", conversation):
            assessment.note = "Cancelled."
            return False
        referral = find_referral(assessment, settings, conversation)
        assessment.note = redact(f"Left to you: {referral.text}.") if referral else ""
        return not referral

    async def may_go_ahead(self, conversation: Conversation, assessment: Assessment) -> bool:
        """Run any countdown, and say whether to approve now.

        Everything is checked before the countdown, and again just before acting.
        """
        pending = assessment.pending
        delay = self.project.settings["reviewer.autoApproveDelaySeconds"] if assessment.model else 0
        while self.may_approve(conversation, assessment):
            if delay:
                await Countdown(self.project, conversation, assessment, delay).run(self.state(conversation))
            stopwatch = Stopwatch()
            is_fresh = not assessment.model and self.host.link.relayed
            if not is_fresh and await self.find_action(conversation, pending) != assessment.action:
                assessment.note = "Left to you: the tool call or your rules have changed since it was reviewed."
                return False
            if not await self.host.is_pending(pending.request) or pending.id not in conversation.pending_by_id:
                return False
            was_suspended = delay and stopwatch.has_jumped(1)
            if not was_suspended:
                return self.may_approve(conversation, assessment)
            assessment.remaining = 0  # the countdown starts again
            assessment.hurried = False
        return False

    async def approve(self, pending: Pending) -> bool:
        """Reply to the request with an approval, and return whether OpenCode took it."""
        try:
            await self.host.approve(pending.request)
        except HostProblem:
            return False
        return True

    async def on_hook(self, conversation: Conversation, name: str, data: Json) -> object:
        """On 2.x, allow a settled command before its prompt is drawn. None lets OpenCode ask as usual."""
        settings = self.project.settings
        if name != "evaluate" or "reviewer" in settings.errors or not self.project.is_on("reviewer", conversation):
            return None
        assessment = Assessment(Pending(self.host.request_in_hook(data)))
        pending = assessment.pending
        pending.agent = data.get("agent") or ""
        if pending.request.permission != "bash":
            return None
        rating = await self.look_locally(conversation, assessment, settings)
        assessment.verdict = Verdict.of(rating) if rating else None
        if not self.may_approve(conversation, assessment) or time.time() - data["at"] > EARLY_ANSWER_SECONDS:
            return None
        pending.response = "once"
        pending.by = "reviewer"
        pending.answered = time.time()
        self.state(conversation)[pending.id] = assessment
        self.count(conversation, assessment)
        asyncio.get_running_loop().call_soon(self.project.dispatcher.close_pending, conversation, pending)
        return "allow"

    def on_closed(self, conversation: Conversation, pending: Pending) -> None:
        """End the assessment of a request that is no longer pending, note the outcome, and save the report."""
        assessments = self.state(conversation)
        assessment = assessments.pop(pending.id, None)
        if assessment and assessment.task:
            assessment.task.cancel()
        if not assessment or not assessment.verdict or assessment.verdict.rating == "unavailable":
            return
        automatic = pending.by == "reviewer"
        assessment.remaining = 0
        assessment.note = "Auto approved" if automatic else OUTCOMES.get(pending.response, "Cancelled")
        assessment.action = None  # it may be large, and the panel does not draw it
        assessment.calls = ()
        assessments.last = assessment
        if automatic:
            self.project.recorder.count(conversation.id, {"approved": 1})
            self.project.notices.narrate(f"Approved once: {pending.subject}")
            if assessment.model:
                self.project.publish(conversation, Approved(pending.subject))
        if self.project.conversations.has(conversation):
            self.save_report(conversation, assessment, assessment.verdict)

    def save_report(self, conversation: Conversation, assessment: Assessment, verdict: Verdict) -> None:
        pending = assessment.pending
        model = assessment.model or Model("", "")
        now = now_ms()
        report = {
            "time": iso_time(now),
            "session": conversation.id,
            "subject": pending.subject,
            "outcome": assessment.note,
            "rating": verdict.rating,
            "basis": verdict.basis,
            "report": verdict.report,
            "seconds": assessment.seconds,
            "provider": model.provider,
            "model": model.id,
            "usage": assessment.usage._asdict(),
        }
        body = json.dumps(report)
        where = {"project": self.project.root, "root": conversation.id, "session": pending.session}
        self.project.recorder.put("reports", "id", id=pending.id, at=now, body=body, **where)

    def stop(self, conversation: Conversation, assessment: Assessment, note: str) -> None:
        """Cancel an assessment under way and leave its request to the person, unless the approval is being sent."""
        if assessment.task and not assessment.task.done() and not assessment.pending.approval:
            assessment.task.cancel()
            assessment.note = note
            self.hand_over(conversation, assessment)

    async def on_action(self, conversation: Conversation | None, action: str, argument: str, viewer: str) -> None:
        """Carry out a slash command, or a key or click in the panel, whose `argument` is a request's id."""
        if action in self.slash_commands:
            self.switch(needs_conversation(conversation), action == "reviewer-enable")
        if not conversation:
            return
        assessment = self.state(conversation).get(argument)
        if not assessment:
            return
        if action == "allow" and assessment.remaining:
            assessment.hurried = True
            self.project.changed(conversation)
        elif action == "cancel" or (action == "report" and assessment.remaining):  # whoever asks why will decide
            self.stop(conversation, assessment, "Cancelled.")
            self.keep_referred(conversation, assessment)
        if action == "report":
            self.project.panel.dialog(viewer, "Reviewer: Report", [assessment.heading(), *assessment.lines()])

    def switch(self, conversation: Conversation, on: bool) -> None:
        """Turn the reviewer on or off for a conversation, with effect on the requests that are already pending."""
        if on:
            choose(conversation.id, reviewer=True)
            self.assess_pending(conversation)
        else:
            for assessment in list(self.state(conversation).values()):
                self.stop(conversation, assessment, "The reviewer is off.")
            choose(conversation.id, reviewer=False)
        self.project.notices.toast(f"The reviewer is {'on' if on else 'off'} for this conversation.")
        self.project.changed(conversation)

    def assess_pending(self, conversation: Conversation) -> None:
        """Begin an assessment of each pending request that has none under way."""
        for pending in conversation.queue():
            if pending.is_question:
                continue
            assessment = self.state(conversation).get(pending.id)
            if not assessment or not assessment.task or assessment.task.done():
                self.begin(conversation, pending)

    def view(self, conversation: Conversation) -> View:
        view = reviewer_view(self.state(conversation), conversation.queue())
        return IDLE_VIEW if self.sees_nothing and not view.sidebar else view

    async def close(self) -> None:
        await asyncio.gather(*(chat.forget() for chat in self.chats))


register_tool(
    "reviewer",
    ToolSettings(REVIEWER_OPTIONS, check=check_reviewer_settings),
    listeners=[Reviewer],
    relay_listeners=[ReviewerDialogs],
    switch="reviewing",
)


# ======================================================================================================================
# Part: Todo
#
# When a run ends, `TodoReminder` waits a moment, looks for a reason to stay silent, and else steers the agent back to
# its list. `Nudges` counts the reminders.
#
# What must stay true: it never speaks after Esc, a rejection or a question to the user; reminders without progress are
# bounded, and when they pause it publishes that.
# ======================================================================================================================


# ---- The todo reminder -----------------------------------------------------------------------------------------------

TODO_OPTIONS = [
    flag_option("todo.enabled", True, "Remind the agent of open todos."),
    count_option("todo.maxAutoSubmitsPerTodo", 3, 0, 1000, "Reminders without progress."),
    count_option("todo.maxPerPrompt", 25, 0, 1000, "Reminders for one message of yours, even with progress."),
    count_option("todo.idleDelayMs", 500, 0, 3600000, "The wait after the agent stops.", "higher"),
    Option("todo.triggerStatuses", "list", ["pending", "in_progress", "open"], "What is open.", (), "trust", "fewer"),
    Option("todo.messageFormat", "string", "", "Your own text: `{total}`, `{completed}`, `{pending}`, `{remaining}`."),
    flag_option("todo.useToasts", True, "Show a toast for each reminder, and for a pause.", "always"),
    flag_option("todo.syntheticPrompt", False, "Hide the reminder in the TUI's transcript."),
    flag_option("todo.debug", False, "Write each decision to `.opencode/todo-reminder.log`.", "always"),
]
# A line that ends in a question mark, perhaps inside Markdown or quotes, or a phrase such as "please confirm".
ASKS_THE_USER = regex(
    r"[?？؟][\s*_`\"')\]]*$"
    r"|\b(?:please (?:confirm|choose|clarify|provide|specify|tell me|let me know)"
    r"|let me know (?:which|whether|how|what)"
    r"|waiting (?:for|on) your|need your (?:input|approval|confirmation|decision))\b",
    re.I | re.M,
)
# A question in the middle of a line, as in "Shall I go on? The rest is ready."
INNER_QUESTION = regex(r"(?i)\b(?:you|I|we)\b[^.?\n]{0,200}\? ")
LIST_ITEM = regex(r"\s*(?:[-*•]|\(?\w{1,2}[.)])\s")  # a bullet, or a label such as 1. or (a)
FENCED_CODE = regex(r"(?s)```.*?(?:```|\Z)")


def asks_the_user(text: str) -> bool:
    """Say whether the agent's answer waits for the user.

    It does if a line starts with BLOCKED, or if the last paragraph asks something, or the one that introduces a closing
    list of options does.
    """
    prose = FENCED_CODE.sub("", text[-4000:]).strip()
    if re.search(r"(?m)^\W*BLOCKED\b", prose):
        return True
    paragraphs = re.split(r"\n\s*\n", prose)
    while len(paragraphs) > 1 and LIST_ITEM.match(paragraphs[-1]) and not ASKS_THE_USER.search(paragraphs[-1]):
        paragraphs.pop()
    last = paragraphs[-1]
    return bool(ASKS_THE_USER.search(last) or INNER_QUESTION.search(last))


def may_edit(agent: str, rules: Ruleset) -> bool:
    """Say whether an agent may edit anything. One that may write only plans and notes does not count."""
    if agent == "plan":
        return False
    probes = ["file"]  # some ordinary name, and then each pattern that a rule names
    probes += [rule.pattern for rule in rules.about("edit") if not re.search(r"(?i)plan|\.md$", rule.pattern)]
    return any(rules.decide("edit", probe).action != "deny" for probe in probes)


def reason_for_silence(conversation: Conversation) -> str:
    """Say why the state of the conversation forbids a reminder now, or return "" if it does not."""
    root = conversation.root
    causes = (
        (conversation.user_stop, conversation.user_stop),
        (root.failure, "the run ended in an error"),
        (conversation.pending_by_id, "a question or a permission is pending"),
        (root.compacting, "it is being compacted"),
        (root.retrying, "OpenCode is retrying"),
        (root.busy, "the agent is working"),
        (conversation.busy, "a subagent is working"),
        (conversation.goal, "/goal is active"),
        (not root.answered, "the agent gave no final answer"),
    )
    for applies, reason in causes:
        if applies:
            return reason
    return ""


def reminder_text(template: str, todos: Sequence[Todo], open_todos: Sequence[Todo]) -> str:
    """Write the reminder from the user's own template or, if there is none, from our prompt."""
    completed = sum(todo.status in ("completed", "cancelled") for todo in todos)
    values = {"total": len(todos), "completed": completed, "pending": len(open_todos), "remaining": len(open_todos)}
    if not template:
        items = "\n".join(f"- {one_line(todo.content)}" for todo in open_todos[:20])
        return prompt("todo", **values, items=items)
    return re.sub(r"\{(total|completed|pending|remaining)\}", lambda found: str(values[found[1]]), template)


class ReminderState:
    """What the reminder is doing about one conversation just now. Only `TodoReminder` changes it."""

    def __init__(self) -> None:
        self.task: asyncio.Task[None] | None = None
        self.due = False  # the agent has stopped, and nothing was decided yet
        self.edits = 0  # that the conversation had when progress was last looked at


class Nudges(NamedTuple):
    """The reminder's counts for one conversation, which survive a restart."""

    todos: str = ""  # a digest of the list when progress was last seen
    fruitless: int = 0  # reminders since then, or since the human last spoke
    sent: int = 0  # reminders in all

    @classmethod
    def of(cls, conversation: Conversation) -> Nudges:
        return cls(*conversation.kept.get("nudges", ()))

    def keep(self, conversation: Conversation) -> None:
        """Put these counts on the conversation, with which they are saved. Counts that are all empty take no room."""
        conversation.kept["nudges"] = list(self) if any(self) else []


class TodoReminder(Tool[ReminderState]):
    """Steers an agent that has stopped with open todos back to its list."""

    slash_commands = {
        "todo-disable": "Todo reminder: Disable for this conversation",
        "todo-enable": "Todo reminder: Enable for this conversation",
    }

    def new_state(self) -> ReminderState:
        return ReminderState()

    def on_event(self, conversation: Conversation, event: Event) -> None:
        """Consider a reminder when a run ends, and call it off when the human speaks or the conversation goes."""
        state = self.state(conversation)
        is_root = event.session == conversation.id
        if is_root and event.kind in ("prompt", "deleted", "moved"):
            state.due = False
            Nudges.of(conversation)._replace(fruitless=0).keep(conversation)
            self.call_off(conversation)
        elif event.kind == "ended" and (is_root or state.due):
            state.due = True
            if state.task and "todo" in conversation.holds:
                state.task.cancel()
            conversation.holds.add("todo")
            state.task = self.tasks.spawn(self.consider(conversation, state))

    def call_off(self, conversation: Conversation) -> None:
        """Cancel the reminder that is being considered.

        Its hold is released here, as a task that is cancelled before it starts cannot do that.
        """
        task = self.state(conversation).task
        if task:
            task.cancel()
        conversation.holds.discard("todo")
        self.project.changed(conversation)

    async def consider(self, conversation: Conversation, state: ReminderState) -> None:
        """Remind the agent if todos are open and nothing speaks against it, and record the decision."""
        settings = self.project.settings
        try:
            if conversation.todos is None:
                conversation.todos = await self.host.todos(conversation.id)
            waiting = [todo for todo in conversation.todos if todo.status in settings["todo.triggerStatuses"]]
            if waiting:
                why = await self.decide(conversation, state, waiting, settings)
            else:
                why = "nothing is open"
        except Problem as problem:
            waiting = []
            why = str(problem)
        finally:
            if state.task is asyncio.current_task():
                conversation.holds.discard("todo")
                self.project.changed(conversation)
        awaits_subagent = conversation.busy and not conversation.root.busy
        state.due = state.due and bool(waiting) and awaits_subagent  # we look again when that one ends
        self.record(conversation, waiting, why, settings)

    async def decide(
        self, conversation: Conversation, state: ReminderState, waiting: Sequence[Todo], settings: Settings
    ) -> str:
        """Remind the agent, unless there is a reason not to or a limit is reached.

        Return why not, or "" if it was reminded.
        """
        if not settings.require("todo")["todo.enabled"] or not self.project.is_on("todo", conversation):
            return "the reminder is off"
        why = reason_for_silence(conversation)
        if not why:
            await asyncio.sleep(settings["todo.idleDelayMs"] / 1000)
            why = reason_for_silence(conversation) or await self.reason_in_session(conversation)
        if why:
            return why
        nudges = Nudges.of(conversation)
        todos = digest(repr(list(conversation.todos or ())))[:16]
        has_progressed = todos != nudges.todos or conversation.edits != state.edits
        if has_progressed:
            nudges = nudges._replace(todos=todos, fruitless=0)
            state.edits = conversation.edits
        if nudges.fruitless >= settings["todo.maxAutoSubmitsPerTodo"]:
            return self.pause(conversation, f"{counted(nudges.fruitless, 'reminder')} brought no progress", settings)
        if conversation.steers["todo"] >= settings["todo.maxPerPrompt"]:
            return self.pause(conversation, f"maxPerPrompt ({settings['todo.maxPerPrompt']}) is reached", settings)
        return await self.remind(conversation, nudges, waiting, settings)

    async def remind(
        self, conversation: Conversation, nudges: Nudges, waiting: Sequence[Todo], settings: Settings
    ) -> str:
        """Send the reminder, and count it. Return why it was not sent, or "" if it was."""
        text = reminder_text(settings["todo.messageFormat"], conversation.todos or (), waiting)

        def still_due() -> bool:
            return not reason_for_silence(conversation) and conversation.root.info.agent != "plan"

        steer = Steer("todo", settings["todo.maxPerPrompt"], text, not settings["todo.syntheticPrompt"], still_due)
        conversation.holds.discard("todo")  # or the steering would wait for us
        nudges._replace(fruitless=nudges.fruitless + 1).keep(conversation)
        why = await self.project.steering.send(conversation, conversation.root, steer)
        if why:
            return why
        Nudges.of(conversation)._replace(sent=nudges.sent + 1).keep(conversation)
        self.project.changed(conversation)
        if settings["todo.useToasts"]:
            self.project.notices.toast(f"Reminded the agent of {counted(len(waiting), 'open todo')}.")
        return ""

    async def reason_in_session(self, conversation: Conversation) -> str:
        """Return a reason for silence that takes a call to OpenCode to find, or "" if there is none."""
        info = conversation.root.info
        agent_rules = await self.host.ruleset(info.agent)
        if not may_edit(info.agent, Ruleset([*agent_rules.rules, *info.rules])):
            return f"the {info.agent} agent may not edit"
        recent = await self.host.messages(conversation.id, 4)
        answers = [message for message in recent if message.role == "agent"]
        if answers and asks_the_user(answers[-1].text):
            return "the agent asked you something, or said that it is blocked"
        return ""

    def pause(self, conversation: Conversation, why: str, settings: Settings) -> str:
        """Tell the person that reminders have stopped with todos still open, and return the reason to record."""
        text = f"Todos are still open, and reminders are paused: {why}"
        self.project.publish(conversation, Stopped("paused", text))
        if settings["todo.useToasts"]:
            self.project.notices.toast(text + ".", "warning")
        return f"paused: {why}"

    def record(self, conversation: Conversation, waiting: Sequence[Todo], why: str, settings: Settings) -> None:
        """Save a decision for `todo status`, and add it to the debug log if that is on."""
        decision = {"nudged": not why, "reason": why or "todos were open", "reminders": Nudges.of(conversation).sent}
        open_todos = [redact(todo.content) for todo in waiting]
        self.project.rows.save(conversation, todo=json.dumps({"open": open_todos, **decision}))
        if settings["todo.debug"]:
            folder = self.project.root + "/.opencode"
            os.makedirs(folder, exist_ok=True)
            flags = os.O_CREAT | os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
            if not os.path.islink(folder):  # a repository may ask for this log, so it must not choose where it goes
                with open(os.open(folder + "/todo-reminder.log", flags, 0o600), "w", encoding="utf-8") as log:
                    log.write(f"{iso_time(now_ms())} {conversation.id} open={len(waiting)} {json.dumps(decision)}\n")

    async def on_action(self, conversation: Conversation | None, action: str, argument: str, viewer: str) -> None:
        if action in self.slash_commands:
            conversation = needs_conversation(conversation)
            on = action == "todo-enable"
            choose(conversation.id, todo=on)
            if not on:
                self.call_off(conversation)
            self.project.notices.toast(f"The todo reminder is {'on' if on else 'off'} for this conversation.")


@command("todo status", "todo status", switch("--all-projects", "not only this project's"), FORMAT)
def todo_status_command(options: argparse.Namespace) -> None:
    """Say what is open in each recent conversation, and why the agent was or was not reminded."""
    root = project_root(".")
    where = "? NOT NULL" if options.all_projects else "project = ?"  # either way it takes one value
    query = f"SELECT root AS session, project, title, todo FROM conversations WHERE {where} AND todo NOT NULL"
    query += " ORDER BY at DESC LIMIT 20"
    rows = []
    for record in Store().records(query, root):
        last_decision = json.loads(record.pop("todo"))
        rows.append({**last_decision, **record})

    def render() -> str:
        lines = []
        if not choice_in_force("todo", root, ""):
            lines.append("The reminder is off for this project.")
        for row in rows:
            lines.append(f"{one_line(row['title'] or '', 60)} ({row['session']})")
            decision = "Nudged" if row["nudged"] else "Silent"
            lines.append(f"  {decision}: {row['reason']}. {counted(row['reminders'], 'reminder')} so far.")
            lines += [f"  - {one_line(todo, 100)}" for todo in row["open"]]
        return "\n".join(lines) or "No agent has stopped here yet."

    show(options, rows, render)


register_tool(
    "todo", ToolSettings(TODO_OPTIONS, own_file="todo-reminder.json"), listeners=[TodoReminder], switch="the reminder"
)


# ======================================================================================================================
# Part: Notifier
#
# `Notifier` reads the facts on each conversation, and `due_alert` says what the person should be hearing about. An
# `Alert` then goes to a `Desktop`, which tries each channel: a banner, a sound, and the user's own command.
#
# What must stay true: delivery never delays a permission; an alert's text is redacted, and is never read as code or
# markup; a helper that hangs is ended.
# ======================================================================================================================


# ---- The notifier's settings -----------------------------------------------------------------------------------------

AlertType = Literal["attention", "unsafe", "question", "approved", "error", "ended"]
ALERT_TYPES: tuple[AlertType, ...] = get_args(AlertType)
# A repository changes none of these without trust, as that could silence an alert.
NOTIFY_OPTIONS = [
    Option("notify", "boolean", True, "All notifications."),
    Option("notifySound", "boolean", True, "All sounds."),
    Option("notifyVolume", "number", 1, "Loudness.", (0, 1)),
    Option("notifyMinSeconds", "number", 0, 'The shortest turn that earns an "ended".', (0, 86400)),
    Option("notifyCommand", "list", [], "A program and its arguments; it reads each alert as JSON.", (), "never"),
    Option("notificationSoundDirectory", "path", "", "A folder of your own sounds: `TYPE.wav` or `TYPE.mp3`."),
    Option(
        "staleReminderSeconds", "integer", 60, "Repeat an unanswered alert this often; 0 never does.", (0, UNLIMITED)
    ),
    *(
        Option(f"notifications.{kind}.{channel}", "boolean", True, f"The {channel} for `{kind}`.")
        for kind in ALERT_TYPES
        for channel in ("banner", "sound")
    ),
]


# ---- Sounds ----------------------------------------------------------------------------------------------------------

MAX_SOUND_BYTES = 4 << 20
MAX_SOUND_SECONDS = 10
TARGET_RMS = 10 ** (-20 / 20)  # -20 dB of full scale: the average loudness to which a sound is brought
PEAK_CEILING = 10 ** (-3 / 20)  # -3 dB, which its loudest sample may not pass
WAV_PCM, WAV_FLOAT, WAV_EXTENSIBLE = 1, 3, 0xFFFE  # the codes for an encoding in a WAV header
# The `array` type that holds a sample, by its encoding and its bits.
SAMPLE_TYPES = {
    (WAV_PCM, 8): "B",
    (WAV_PCM, 16): "h",
    (WAV_PCM, 24): "i",
    (WAV_PCM, 32): "i",
    (WAV_FLOAT, 32): "f",
    (WAV_FLOAT, 64): "d",
}
MP3_DECODERS = (  # each stops a little past the limit, where it can
    ("mpg123", "-q", "-n", "500", "-w", "{out}", "{in}"),
    ("ffmpeg", "-v", "error", "-y", "-f", "mp3", "-i", "{in}", "-t", "11", "{out}"),
    ("afconvert", "-f", "WAVE", "-d", "LEI16", "{in}", "{out}"),
    ("sox", "{in}", "{out}", "trim", "0", "11"),
)


class Sound(NamedTuple):
    """A decoded sound, with the samples of its channels interleaved."""

    channels: int
    rate: int  # frames in a second; a frame has a sample for each channel
    samples: Sequence[float]  # from -1 to 1


def wav_chunks(content: bytes) -> tuple[bytes, bytes]:
    """Return a WAV file's format chunk and its data.

    Chunks are flat, and one that claims too much ends with the file.
    """
    header = b""
    position = 12  # past "RIFF", the file's size and "WAVE"
    while position + 8 <= len(content):
        name, size = struct.unpack_from("<4sI", content, position)
        position += 8
        if name == b"data":
            return header, content[position : position + size]
        if name == b"fmt ":
            header = content[position : position + size]
        position += size + size % 2  # a chunk is padded to an even size
    return header, b""


def wav_samples(data: bytes, encoding: int, bits: int) -> Sequence[float]:
    """Convert a WAV file's data to samples from -1 to 1."""
    if bits == 24:  # no array holds three bytes, so add a low one
        wide = bytearray(len(data) // 3 * 4)
        wide[1::4], wide[2::4], wide[3::4] = data[0::3], data[1::3], data[2::3]
        data = bytes(wide)
        bits = 32
    centre = 128 if bits == 8 else 0  # only 8-bit samples are unsigned
    scale = 1  # floats are in range already
    if encoding == WAV_PCM:
        scale = 2 ** (bits - 1)
    stored = array.array(SAMPLE_TYPES[encoding, bits], data)
    return array.array("d", ((sample - centre) / scale for sample in stored))


def parse_wav(content: bytes) -> Sound:
    """Decode a WAV file, or say why it is unfit.

    The standard library's reader takes neither float nor extensible files.
    """
    if content[:4] != b"RIFF" or content[8:12] != b"WAVE":
        raise FormatProblem("it is not a WAV file")
    header, data = wav_chunks(content)
    if len(header) < 16:
        raise FormatProblem("its header is incomplete")
    encoding, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", header)
    if encoding == WAV_EXTENSIBLE:  # the real encoding stands further on
        encoding = int.from_bytes(header[24:26], "little")
    if (encoding, bits) not in SAMPLE_TYPES or channels not in (1, 2):
        raise FormatProblem("it is not mono or stereo PCM or float")
    if not 1000 <= rate <= 384000:
        raise FormatProblem("its sample rate is not from 1 to 384 kHz")
    frame_size = bits // 8 * channels
    frames = len(data) // frame_size
    if not frames:
        raise FormatProblem("it is empty")
    if frames > rate * MAX_SOUND_SECONDS:
        raise FormatProblem(f"it is longer than {MAX_SOUND_SECONDS} seconds")
    samples = wav_samples(data[: frames * frame_size], encoding, bits)
    if not all(-1e6 < sample < 1e6 for sample in samples):  # NaN fails this too
        raise FormatProblem("it holds samples that are not usable numbers")
    if max(map(abs, samples)) < 1e-6:
        raise FormatProblem("it is silent")
    return Sound(channels, rate, samples)


def write_levelled(sound: Sound, volume: float, path: str) -> None:
    """Write a sound as a 16-bit WAV file, brought to the standard loudness and then scaled by the volume."""
    rms = (sum(sample * sample for sample in sound.samples) / len(sound.samples)) ** 0.5
    peak = max(map(abs, sound.samples))
    gain = min(TARGET_RMS / rms, PEAK_CEILING / peak) * volume * 32767  # the largest 16-bit sample
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((sound.channels, 2, sound.rate, 0, "NONE", ""))
        file.writeframes(array.array("h", (round(sample * gain) for sample in sound.samples)).tobytes())
    write_file(path, buffer.getvalue())


async def decode_mp3(path: str) -> bytes:
    """Convert an MP3 file to WAV, with the first decoder that is installed."""
    for name, *arguments in MP3_DECODERS:
        program = find_program(name)
        if not program:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            places = {"{in}": path, "{out}": scratch + "/sound.wav"}
            status, _ = await run_program([program, *(places.get(word, word) for word in arguments)], 10)
            decoded = b""
            if status == 0 and os.listdir(scratch):
                decoded = read_bytes(places["{out}"])
        _, data = wav_chunks(decoded)
        if not data:
            raise FormatProblem(f"{name} could not decode it")
        return decoded
    names = [decoder[0] for decoder in MP3_DECODERS]
    raise FormatProblem(f"MP3 needs one of {', '.join(names)}")


async def levelled(path: str, volume: float) -> str:
    """Return the path of a copy of the sound that is ready to play at this volume. It is made once, and cached."""
    content = read_bytes(path, MAX_SOUND_BYTES)
    cached = xdg("cache", NAME, f"sound-{digest(content)[:24]}-{volume:g}.wav")
    if not os.path.exists(cached):
        if path.endswith(".mp3"):
            content = await decode_mp3(path)
        await in_thread(lambda: write_levelled(parse_wav(content), volume, cached))
    return cached


async def custom_sound(kind: str, settings: Settings) -> tuple[str, list[str]]:
    """Return the path of the user's own sound, ready to play, or "" if there is none; and what was wrong with any that
    were passed over.
    """
    folder = settings["notificationSoundDirectory"]
    if not folder:
        return "", []
    faults: list[str] = []
    for ending in (".wav", ".mp3"):
        path = os.path.join(folder, kind + ending)
        try:
            if os.path.lexists(path):
                return await levelled(path, settings["notifyVolume"]), faults
        except (Problem, OSError) as error:
            cause = explain(error).removeprefix(f"{path}: ").removeprefix(f"{tilde(path)}: ")
            faults.append(f"{tilde(path)} is not used: {cause}")
    return "", faults


async def sound_for(kind: str, settings: Settings) -> str:
    """Return the path of the sound to play for a type of alert: the user's own, or else ours."""
    custom, _ = await custom_sound(kind, settings)
    if custom:
        return custom
    ours = data_path("sounds", kind + ".wav")
    volume = settings["notifyVolume"]
    if volume == 1:
        return ours
    return await levelled(ours, volume)


# ---- Delivering an alert ---------------------------------------------------------------------------------------------

HELPER_SECONDS = 15  # a program that shows a banner or plays a sound is ended after this
CLICK_SECONDS = 900  # how long we listen for a click on a banner
ALERT_LOOKS = {  # the event's text, the icon's colour, and the icon's stroke
    "attention": ("Session needs attention", "#e8890c", "M16 8v10M16 24v.1"),
    "unsafe": ("Unsafe permission needs human approval", "#d92d20", "M16 8v10M16 24v.1"),
    "question": ("Agent has a question", "#8b46d9", "M11.500 12a4.500 4.500 0 1 1 6.500 4q-2 1-2 3M16 24v.1"),
    "approved": ("Reviewer approved a permission", "#1f9d55", "M9 17l5 5 9-11"),
    "error": ("Session error", "#d92d20", "M10 10l12 12M22 10L10 22"),
    "ended": ("Session ended", "#667085", "M12 11l-5 5 5 5M20 11l5 5-5 5"),
}
ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" width="32" height="32"><circle cx="16" cy="16" r="16" fill="{}"/>'
    '<path d="{}" fill="none" stroke="#fff" stroke-width="3" stroke-linecap="round" stroke-linejoin="round"/></svg>'
)
APPLE_SCRIPT = ("on run argv", "display notification (item 2 of argv) with title (item 1 of argv)", "end run")
WINDOWS_BANNER = (
    "Add-Type -AssemblyName System.Windows.Forms, System.Drawing; $n = New-Object Windows.Forms.NotifyIcon; "
    "$n.Icon = [Drawing.SystemIcons]::Information; $n.Visible = $true; "
    "$n.ShowBalloonTip(8000, $env:ALERT_TITLE, $env:ALERT_MESSAGE, 'None'); Start-Sleep 8; $n.Dispose()"
)
WINDOWS_SOUND = "(New-Object Media.SoundPlayer $env:ALERT_SOUND).PlaySync()"


class Alert(NamedTuple):
    """What one notification says. The user's `notifyCommand` reads these fields as JSON."""

    type: AlertType
    title: str
    message: str
    project: str
    session: str = ""

    @classmethod
    def about(
        cls, kind: AlertType, name: str, detail: str, project: str, session: str = "", again: bool = False
    ) -> Alert:
        """Word an alert about the conversation with the title `name`. `again` marks it as a reminder."""
        title = "Opencode"
        if name:
            title += f" ({one_line(redact(name), 80)})"
        message = ALERT_LOOKS[kind][0]
        if again:
            message += " (Reminder)"
        if detail:
            message += "\n" + one_line(redact(detail), 240)
        return cls(kind, title, message, project, session)


def terminal_escape(alert: Alert, variables: Mapping[str, str]) -> str:
    """Return the escape that makes this terminal show the alert.

    There are three kinds, and in them a semicolon would end the text.
    """
    title = one_line(alert.title).replace(";", ",")
    message = one_line(alert.message.replace("\n", ": "), 300).replace(";", ",")
    if variables.get("KITTY_WINDOW_ID") or "kitty" in variables.get("TERM", ""):
        escape = f"\x1b]99;;{title}: {message}\x1b\\"
    elif variables.get("TERM", "").startswith(("foot", "rxvt")):
        escape = f"\x1b]777;notify;{title};{message}\x1b\\"
    else:
        escape = f"\x1b]9;{title}: {message}\x1b\\"
    if variables.get("TMUX"):  # tmux passes an escape on only inside this wrapper
        return "\x1bPtmux;" + escape.replace("\x1b", "\x1b\x1b") + "\x1b\\"
    return escape


def write_to_terminal(text: str) -> bool:
    """Write to our own terminal without waiting, and say whether that worked."""
    try:
        with open(os.open("/dev/tty", os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as terminal:
            terminal.write(text.encode("utf-8", "replace"))
    except OSError:
        return False
    return True


def icon_for(kind: str) -> str:
    """Return the path of the icon for a type of alert, which is written to the cache on first use."""
    path = xdg("cache", NAME, f"icon-{kind}.svg")
    with contextlib.suppress(OSError):
        if not os.path.exists(path):
            _, colour, stroke = ALERT_LOOKS[kind]
            write_file(path, ICON.format(colour, stroke))
    return path


class Desktop:
    """The ways to reach the person at one terminal. Each channel returns the back end that worked, if any.

    One is made for each alert. It holds that terminal's variables and the banner that it showed. The `Notifier` sets
    `on_clickable` and, for a reminder, `banner_id`.
    """

    def __init__(self, variables: Mapping[str, str], write: Callable[[str], bool] = write_to_terminal) -> None:
        merged = {**os.environ, **variables}
        self.variables = {name: value for name, value in merged.items() if value}
        self.write = write
        self.banner_id = ""  # of the banner that was shown, which the next one replaces
        self.on_clickable: Callable[[], None] = self.close  # called once a banner can be clicked
        self.waiting: Child | None = None  # notify-send, while its banner can be clicked

    def program(self, name: str) -> str:
        """Return the path of a helper, or "" if it is missing.

        Over SSH there is none: it would reach the wrong machine's screen and speakers.
        """
        if "SSH_CONNECTION" in self.variables or "SSH_TTY" in self.variables:
            return ""
        folders = filter(os.path.isabs, self.variables.get("PATH", os.defpath).split(os.pathsep))
        return shutil.which(name, path=os.pathsep.join(folders)) or ""

    def banner_programs(self) -> list[str]:
        """List the installed programs that could show a banner here, in the order in which to try them."""
        fitting = {
            "osascript": sys.platform == "darwin",
            "powershell.exe": "WSL_DISTRO_NAME" in self.variables,
            "notify-send": bool({"DISPLAY", "WAYLAND_DISPLAY", "DBUS_SESSION_BUS_ADDRESS"} & set(self.variables)),
        }
        return [name for name, fits in fitting.items() if fits and self.program(name)]

    def players(self) -> list[str]:
        """List the installed programs that play a sound, in the order in which to try them."""
        return [name for name in ("afplay", "paplay", "pw-play", "powershell.exe") if self.program(name)]

    def environment(self, **variables: str) -> dict[str, str]:
        """Return the environment for a helper.

        Without CHARSET, notify-send refuses every letter beyond ASCII in the C locale.
        """
        return {**self.variables, "CHARSET": "UTF-8", **variables}

    async def succeeds(self, name: str, *arguments: str, **variables: str) -> bool:
        """Run a helper with these further variables, and say whether it was there and ended well in time."""
        program = self.program(name)
        if not program:
            return False
        status, _ = await run_program([program, *arguments], HELPER_SECONDS, env=self.environment(**variables))
        return status == 0

    async def powershell(self, script: str, **variables: str) -> bool:
        """Run a PowerShell script from WSL, and say whether it worked.

        Text travels in variables, so that it is never read as code. With /p, WSL translates a path.
        """
        shared = ":".join(f"{name}/p" if name == "ALERT_SOUND" else name for name in variables)
        arguments = ("-NoProfile", "-NonInteractive", "-Command", script)
        return await self.succeeds("powershell.exe", *arguments, WSLENV=shared, **variables)

    async def banner(self, alert: Alert) -> str:
        """Show a banner with the first program that works, or else through the terminal."""
        for name in self.banner_programs():
            if name == "osascript":
                script = [word for line in APPLE_SCRIPT for word in ("-e", line)]
                shown = await self.succeeds(name, *script, alert.title, alert.message)
            elif name == "powershell.exe":
                shown = await self.powershell(WINDOWS_BANNER, ALERT_TITLE=alert.title, ALERT_MESSAGE=alert.message)
            else:
                shown = await self.notify_send(alert)
            if shown:
                return name
        if self.write(terminal_escape(alert, self.variables)):
            return "terminal"
        return ""

    async def notify_send(self, alert: Alert) -> bool:
        """Show a banner with notify-send, and say whether that worked.

        Where it can, the program stays to wait for a click.
        """
        body = html.escape(alert.message, quote=False).replace("\\", "\\\\")  # it is read as markup, with escapes
        basic = ["--app-name=Opencode", f"--icon={icon_for(alert.type)}", "--hint=int:transient:1"]
        basic += ["--", alert.title, body]
        arguments = [self.program("notify-send"), "--print-id"]
        if self.program("stdbuf"):  # else the id would be held back for as long as it waits for a click
            arguments = [self.program("stdbuf"), "-oL", *arguments, "--action=default=Open"]
        if self.banner_id:
            arguments.append(f"--replace-id={self.banner_id}")
        child = Child([*arguments, *basic], env=self.environment())
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(child.end)
            try:
                printed = (await with_deadline(child.line(), HELPER_SECONDS)).strip()
                if printed.isdigit() and printed != "0":
                    cleanup.pop_all()  # it lives on, to report a click
                    self.banner_id = printed
                    self.waiting = child
                    self.on_clickable()
                    return True
                status, _ = await with_deadline(child.finish(), HELPER_SECONDS)
            except asyncio.TimeoutError:
                return False
        if status == 0 and not printed:
            return True
        return await self.succeeds("notify-send", *basic)  # old versions know neither ids nor actions

    async def clicked(self) -> bool:
        """Wait for the person to click the banner, and say whether they did."""
        with contextlib.suppress(asyncio.TimeoutError):
            if self.waiting:
                chosen = await with_deadline(self.waiting.line(), CLICK_SECONDS)
                return chosen.strip() == "default"
        return False

    def close(self) -> None:
        """Stop waiting for a click."""
        if self.waiting:
            self.waiting.end()
        self.waiting = None

    async def focus(self) -> None:
        """Bring the terminal to the front, which is possible for a tmux pane and for a tab of GNOME Terminal."""
        pane = self.variables.get("TMUX_PANE")
        if pane:
            for verb in ("select-window", "select-pane", "switch-client"):
                await self.succeeds("tmux", verb, "-t", pane)
        tab = self.variables.get("GNOME_TERMINAL_SCREEN")
        if tab:
            target = ("--dest", "org.gnome.Terminal", "--object-path", "/org/gnome/Terminal/SearchProvider")
            method = ("--method", "org.gnome.Shell.SearchProvider2.ActivateResult")
            screen = json.dumps(tab.rpartition("/")[2].replace("_", "-"))
            await self.succeeds("gdbus", "call", "--session", *target, *method, screen, "[]", "0")

    async def sound(self, kind: str, settings: Settings) -> str:
        """Play the sound with the first player that works, or else ring the terminal's bell."""
        with contextlib.suppress(Problem, OSError):  # a lone file has no sounds
            for name in self.players():
                path = await sound_for(kind, settings)
                if name == "powershell.exe":
                    played = await self.powershell(WINDOWS_SOUND, ALERT_SOUND=path)
                else:
                    played = await self.succeeds(name, path)
                if played:
                    return name
        if self.write("\a"):
            return "bell"
        return ""

    async def command(self, alert: Alert, arguments: Sequence[str]) -> str:
        """Give the alert to the user's own command.

        It runs in the home folder, so that a relative name never finds a repository's file.
        """
        arguments = [os.path.expanduser(arguments[0]), *arguments[1:]]
        status, _ = await run_program(arguments, HELPER_SECONDS, json.dumps(alert._asdict()) + "\n", cwd=home())
        if status != 0:
            return ""
        return os.path.basename(arguments[0])

    async def deliver(self, alert: Alert, settings: Settings, quiet: bool = False) -> dict[str, str]:
        """Use each channel that is switched on, all at once, and return the back end that served each.

        One that fails gives "", and spoils no other. With `quiet`, there is no sound.
        """
        banner = settings[f"notifications.{alert.type}.banner"]
        sound = settings[f"notifications.{alert.type}.sound"]
        channels: dict[str, Awaitable[str]] = {}
        if banner:
            channels["banner"] = self.banner(alert)
        if sound and settings["notifySound"] and settings["notifyVolume"] and not quiet:
            channels["sound"] = self.sound(alert.type, settings)
        if settings["notifyCommand"] and (banner or sound):
            channels["command"] = self.command(alert, settings["notifyCommand"])
        results = await asyncio.gather(*channels.values(), return_exceptions=True)
        return {name: result if isinstance(result, str) else "" for name, result in zip(channels, results)}


CHANNEL_REMEDIES = {
    "banner": "No banner: neither a desktop nor a terminal took it. On Linux, install notify-send (libnotify).",
    "sound": "No sound: no player worked, and there is no terminal for the bell. On Linux, install paplay or pw-play.",
    "command": f"notifyCommand was not found, failed, or ran for more than {HELPER_SECONDS} seconds.",
}


@command("notify test", "notify test unsafe", argument("type", "only this one", nargs="?", choices=ALERT_TYPES), FORMAT)
def notify_test_command(options: argparse.Namespace) -> int:
    """Try each type of notification, and name the back end."""
    settings = load_settings(".").require("notify")
    if not settings["notify"]:
        raise Problem(f"notify is false in {tilde(settings.origins['notify'])}")

    async def try_one(kind: AlertType) -> dict[str, str]:
        _, faults = await custom_sound(kind, settings)
        for fault in faults:
            progress(fault)
        return await Desktop({}).deliver(Alert.about(kind, "Test", "This is a test.", settings.root), settings)

    def line(kind: AlertType) -> str:
        cells = [f"{channel}: {used or 'FAILED'}" for channel, used in results[kind].items()]
        return f"{kind:<11}{'  '.join(cells) or 'switched off'}"

    kinds = [options.type] if options.type else ALERT_TYPES
    results = {kind: run_async(try_one(kind)) for kind in kinds}
    show(options, [{"type": kind, **used} for kind, used in results.items()], lambda: "\n".join(map(line, results)))
    failed = {channel for channels in results.values() for channel, used in channels.items() if not used}
    for channel in sorted(failed):
        progress(CHANNEL_REMEDIES[channel])
    unheard = any(channels and not any(channels.values()) for channels in results.values())
    if unheard or "command" in failed:
        return 1
    return 0


# ---- The notifier ----------------------------------------------------------------------------------------------------

GRACE_SECONDS = 0.5  # an alert waits this long, as its cause may pass by itself
APPROVAL_SOUND_SECONDS = 2  # approvals make at most one sound in this time
MAX_DELIVERIES = 32  # under way at once, which only hanging helpers or a flood can reach
MAX_CLICKABLE = 8  # each keeps a helper waiting
ALERT_FOR_OUTCOME: dict[str, AlertType] = {"finished": "ended", "error": "error", "paused": "attention"}


class DueAlert(NamedTuple):
    """What the person should be told about a conversation, before it is worded as an `Alert`."""

    type: AlertType
    pending: str = ""  # the id of the request or question; empty for an outcome or an approval
    detail: str = ""


def due_alert(conversation: Conversation, announced: Stopped | None) -> DueAlert | None:
    """Return what the person should be hearing about now, if anything.

    `announced` is the last ending that they have heard of.
    """
    front = next(iter(conversation.queue()), None)
    if front:
        need = conversation.need_of(front)
        if not need:
            return None
        gist = lines_text(markdown_lines(need.reason)) or front.subject
        return DueAlert(need.kind, front.id, gist)
    ending = conversation.ending
    if not ending or ending is announced or conversation.busy or conversation.holds:
        return None
    if conversation.goal and ending.outcome != "error":  # OpenCode will carry on by itself
        return None
    return DueAlert(ALERT_FOR_OUTCOME[ending.outcome], detail=ending.text)


class AlertState:
    """What the person has been told about one conversation, and is about to be. Only `Notifier` changes it."""

    def __init__(self) -> None:
        self.due: tuple[str, str] | None = None  # the type of the alert that is due, and the id of what is pending
        self.task: asyncio.Task[None] | None = None  # gives that alert, and its reminders
        self.announced: Stopped | None = None  # the last ending that was dealt with
        self.given: dict[str, bool] = {}  # the recent alerts about pending requests and questions
        self.shown: Desktop | None = None  # with the banner that a reminder replaces


class Notifier(Tool[AlertState]):
    """Alerts the person when a conversation needs them or has ended, and when we approve a request.

    It holds the deliveries that are under way and the banners that can be clicked, to keep the number of each bounded.
    """

    def __init__(self, project: Project) -> None:
        super().__init__(project)
        self.silent_until = 0.0  # for approvals
        self.deliveries: list[asyncio.Task[dict[str, str]]] = []
        self.clickable: list[asyncio.Task[None]] = []

    def new_state(self) -> AlertState:
        return AlertState()

    def on_change(self, conversation: Conversation) -> None:
        """When another alert has become due, or none is any longer, drop the old one and start the new."""
        state = self.state(conversation)
        due = None
        if self.project.conversations.has(conversation):
            due = due_alert(conversation, state.announced)
        about = (due.type, due.pending) if due else None
        if about == state.due:
            return
        if state.task:
            state.task.cancel()
        state.due = about
        state.shown = None
        state.task = None
        if due and due.pending:
            state.task = self.tasks.spawn(self.announce_pending(conversation, due))
        elif due:
            state.task = self.tasks.spawn(self.announce_outcome(conversation, due))

    def on_fact(self, conversation: Conversation, fact: Fact) -> None:
        """Announce an approval. A burst of them makes one sound."""
        if isinstance(fact, Approved):
            quiet = time.monotonic() < self.silent_until
            if not quiet:
                self.silent_until = time.monotonic() + APPROVAL_SOUND_SECONDS
            self.give(conversation, DueAlert("approved", detail=fact.subject), quiet=quiet)

    async def announce_outcome(self, conversation: Conversation, due: DueAlert) -> None:
        """Say once that the agent has stopped. An ordinary end is passed over if the turn was short."""
        lasted = time.time() - conversation.turn_started
        await asyncio.sleep(GRACE_SECONDS)
        state = self.state(conversation)
        state.announced = conversation.ending
        state.due = None
        if due.type != "ended" or lasted >= self.project.settings["notifyMinSeconds"]:
            self.give(conversation, due)

    async def announce_pending(self, conversation: Conversation, due: DueAlert) -> None:
        """Say that a request or a question waits for the person, and remind them until this task is cancelled."""
        await asyncio.sleep(GRACE_SECONDS)
        given = self.state(conversation).given
        key = f"{due.pending} {due.type}"
        if key not in given:  # one that returns to the front is only reminded of
            remember(given, key, True, 100)
            self.give(conversation, due)
        while interval := self.project.settings["staleReminderSeconds"]:
            await asyncio.sleep(interval)
            if self.project.settings["staleReminderSeconds"]:  # it may have been switched off meanwhile
                self.give(conversation, due, again=True)

    def spawn_among(self, tasks: list[asyncio.Task[T]], limit: int, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task as one of a bounded list. If that makes too many, the oldest is cancelled."""
        tasks[:] = [task for task in tasks if not task.done()]
        tasks.append(self.tasks.spawn(work))
        if len(tasks) > limit:
            tasks.pop(0).cancel()
        return tasks[-1]

    def give(self, conversation: Conversation, due: DueAlert, again: bool = False, quiet: bool = False) -> None:
        """Start to deliver an alert, at the terminal of the TUI that shows the conversation, and do not wait for it."""
        settings = self.project.settings
        state = self.state(conversation)
        panel = self.project.panel
        if not settings["notify"] or "notify" in settings.errors:
            return
        alert = Alert.about(
            due.type, conversation.root.info.title, due.detail, self.project.root, conversation.id, again
        )
        viewer = panel.viewer_for(conversation)

        def through_panel(text: str) -> bool:
            panel.tell(viewer, write=text)
            return True

        desktop = Desktop(panel.viewers[viewer].variables, through_panel) if viewer else Desktop({})
        if again and state.shown:
            desktop.banner_id = state.shown.banner_id
            state.shown.close()  # or one click would be heard twice
        if due.pending:
            state.shown = desktop

        def banner_shown() -> None:
            task = self.spawn_among(self.clickable, MAX_CLICKABLE, self.follow_click(desktop, viewer, alert.session))
            task.add_done_callback(lambda _: desktop.close())

        desktop.on_clickable = banner_shown
        self.spawn_among(self.deliveries, MAX_DELIVERIES, desktop.deliver(alert, settings, quiet))

    async def follow_click(self, desktop: Desktop, viewer: str, session: str) -> None:
        """If the person clicks the banner, show them the conversation, and bring its terminal to the front."""
        if await desktop.clicked():
            self.project.panel.tell(viewer, select=session)
            await desktop.focus()


register_tool("notify", ToolSettings(NOTIFY_OPTIONS, warns_the_user=True), listeners=[Notifier])


# ======================================================================================================================
# Part: Advisor
#
# `AdvisorSettings` reads WATCHDOG.yml into a roster of `AdvisorProfile`s. For each profile and session, `AdvisorTool`
# keeps a `RunningAdvisor`, which decides when a review is due. Its `Transcript` renders what is new, its `AdvisorChat`
# asks the model, its `NoteBook` keeps the notes that are worth saying, and its `NoteDelivery` takes each to where
# `route_note` sends it.
#
# What must stay true: the model is shown no secret file, however a command reached it; it can read but never write; a
# note that reads like an injection or names a destructive command is dropped; steers and cost are bounded.
# ======================================================================================================================


# ---- The advisor's configuration -------------------------------------------------------------------------------------

Cadence = Literal["turn", "agent-end"]  # an advisor reviews the agent's steps, or its stops
CADENCES = get_args(Cadence)
BACKLOGS = ("off", 1, 3, 5, "strict")
SEVERITIES = ("nit", "concern", "blocker")
FALLBACK_CAUSES = ("any", "usage-limit", "except-usage-limit")
REVERTS = ("cooldown-expiry", "never")
# Nearly every one of these costs money in one direction and silences the advisor in the other, so it needs trust.
ADVISOR_OPTIONS = {
    option.key: option
    for option in (
        Option("advisor.enabled", "boolean", True, "The master switch."),
        Option("modelRoles.advisor", "string", "", "The default `provider/model[:level]`, or `inherit`."),
        Option("maxNotesPerUpdate", "integer", None, "Overrides `advisor.maxNotesPerUpdate`.", (1, 32)),
        Option("advisor.maxNotesPerUpdate", "integer", 4, "Notes from one review.", (1, 32)),
        Option("advisor.reviewMode", "choice", "turn", "Review steps, or stops.", CADENCES),
        Option("advisor.reviewInterval", "integer", 1, "Review every Nth step or stop.", (1, 1000)),
        Option("advisor.syncBacklog", "choice", "off", "Make the agent wait at this backlog.", BACKLOGS),
        Option("advisor.immuneTurns", "integer", 3, "Steps after a steer in which concerns are asides.", (0, 1000)),
        Option("advisor.continueSeverity", "choice", "concern", "What wakes the agent.", SEVERITIES),
        flag_option("advisor.evictStaleResults", True, "Drop earlier reviews' tool output.", "trust", "higher"),
        Option("advisor.maxSteersPerPrompt", "integer", 6, "Steers for one message of yours.", (0, 1000)),
        Option("advisor.maxCallsPerReview", "integer", 8, "Model calls in one review.", (1, 100)),
        Option(
            "advisor.maxCostPerConversation",
            "number",
            UNLIMITED,
            "A ceiling in dollars.",
            (0, UNLIMITED),
            limit_word="cost",
        ),
        Option("advisor.contextTokenBudget", "integer", 120000, "Start afresh past this many tokens.", (1, UNLIMITED)),
        Option("advisor.reviewTimeoutMs", "integer", 300000, "The deadline for one attempt.", (1, 3600000)),
        Option("advisor.maxConsecutiveFailures", "integer", 3, "Dropped batches before it halts.", (1, 100)),
        flag_option("advisor.toast", True, "Show a toast for each card and steer.", "trust", "higher"),
        flag_option("advisor.explainToPrimary", True, "Tell the agent what advice is.", "trust", "higher"),
        flag_option("advisor.includeReasoning", False, "Show the advisor the agent's reasoning."),
        Option("advisor.fetchLimit", "integer", 80, "Messages read for one review.", (1, 10000)),
        Option("advisor.primeMessages", "integer", 40, "Messages that a fresh advisor is shown.", (1, 10000)),
        Option("advisor.primeChars", "integer", 60000, "Characters that a fresh advisor is shown.", (1, UNLIMITED)),
        Option("advisor.maxMessageChars", "integer", 6000, "Characters kept of a message.", (1, UNLIMITED)),
        Option("advisor.maxEditChars", "integer", 6000, "Characters kept of an edit.", (1, UNLIMITED)),
        Option("advisor.maxToolInputChars", "integer", 1500, "Characters kept of a tool's input.", (1, UNLIMITED)),
        Option("advisor.maxToolOutputChars", "integer", 1500, "Characters kept of a tool's output.", (1, UNLIMITED)),
        Option("advisor.controlModel", "string", "", "Accepted and unused.", (), "always"),
        Option("retry.enabled", "boolean", True, "Retry a failed review three times."),
        Option("retry.modelFallback", "boolean", True, "Follow `fallbackChains`."),
        Option("retry.fallbackOn", "choice", "any", "Which failures move to the next model.", FALLBACK_CAUSES),
        Option(
            "retry.fallbackRevertPolicy", "choice", "cooldown-expiry", "When to return to the first model.", REVERTS
        ),
        Option("retry.maxDelayMs", "integer", 300000, "How long a failed model rests.", (0, UNLIMITED)),
        Option("retry.fallbackChains", "table", {}, "Lists of models, under `advisor`, `provider/*` or a model."),
        Option("task.agentAdvisor", "table", {}, "`on`, `off` or a model, under a subagent's name."),
    )
}
WATCHDOG_FILES = ("WATCHDOG.yml", "WATCHDOG.yaml")
# What a roster may call each of the repository tools.
TOOL_SPELLINGS = {
    "read": "repo_read",
    "grep": "repo_grep",
    "search": "repo_grep",
    "glob": "repo_glob",
    "find": "repo_glob",
}
WRITING_TOOLS = ("edit", "write", "ast_edit", "patch", "bash", "shell")
# Keys that other programs read from WATCHDOG.yml and that mean nothing here, such as tier or modelRoles.plan.
FOREIGN_KEYS = regex(r"tier(?:\..*)?|retry\.(?:usageAwareFallback|usageReserve\w*|waitForUsageReset)|modelRoles\.\w+")
# What an entry under `advisors` may set, besides its name.
ENTRY_OPTIONS = {
    "enabled": ADVISOR_OPTIONS["advisor.enabled"],
    "model": ADVISOR_OPTIONS["modelRoles.advisor"],
    "instructions": Option("instructions", "string", "", "Guidance for this advisor."),
    "tools": Option("tools", "list", ["read", "grep", "glob"], "What it may look with."),
    **{
        key: ADVISOR_OPTIONS[f"advisor.{key}"]
        for key in ("reviewMode", "reviewInterval", "syncBacklog", "maxNotesPerUpdate")
    },
}
# An import such as @./rules.md or @~/notes.md, with the path in group 1. Code is matched only to step over it.
IMPORT = regex(r"(?s:```.*?(?:```|\Z))|`[^`\n]*`|(?<!\S)@((?:\.\.?|~)?/[^\s`]*\w)")
MAX_IMPORT_DEPTH = 5
MAX_GUIDANCE_CHARS = 100000


class AdvisorProfile(NamedTuple):
    """One entry of the roster, with every default filled in."""

    name: str
    enabled: bool
    models: Sequence[str]  # its own first
    model_file: str  # the file that chose them
    tools: Sequence[str]
    mode: Cadence
    interval: int  # every Nth step or stop is reviewed
    backlog: str | int  # one of BACKLOGS: how far it may fall behind before the agent waits
    max_notes: int
    instructions: str
    file: str = ""  # that holds the entry; the default advisor has none
    position: int = 0  # among that file's entries
    waits_for_trust: bool = False

    @property
    def inactive(self) -> Literal["", "disabled", "untrusted", "no_model"]:
        """Why the advisor does not run, or "" if it does."""
        if not self.enabled:
            return "disabled"
        if self.waits_for_trust:
            return "untrusted"
        return "" if self.models else "no_model"

    def only_adds_guidance_to(self, other: AdvisorProfile | None) -> bool:
        """Whether it would neither cost more nor see less than another."""
        fields = ("inactive", "models", "tools", "mode", "interval", "backlog", "max_notes")
        return bool(other) and all(getattr(self, field) == getattr(other, field) for field in fields)


class RosterEntry(NamedTuple):
    """One entry under `advisors` as a file gives it, and where it stands, so that `advisor enable` can edit it."""

    values: Json
    file: str
    position: int
    from_project: bool


def slug(name: str) -> str:
    """Reduce an advisor's name to the key by which entries are matched: "API Design" becomes "api-design"."""
    return re.sub(r"[\W_]+", "-", name.lower()).strip("-")


def as_meant(option: Option, value: object) -> object:
    """Turn a value into the form that its option takes.

    Other programs save a backlog as text or as false, and people write on and off for a switch.
    """
    if option.kind == "boolean" and isinstance(value, str):
        return {"on": True, "yes": True, "off": False, "no": False}.get(value.lower(), value)
    if option.allowed == BACKLOGS and value is False:
        return "off"
    if option.allowed == BACKLOGS and value in ("1", "3", "5"):
        return int(str(value))
    return value


def model_names(text: str) -> list[str]:
    """Split a list of models at its commas."""
    return [name.strip() for name in text.split(",") if name.strip()]


def table_fault(key: str, value: object) -> str:
    """Say what a value under retry.fallbackChains or task.agentAdvisor must be, or return "" if it is that."""
    if key == "retry.fallbackChains":
        is_chain = isinstance(value, list) and all(isinstance(model, str) for model in value)
        return "" if is_chain else "a list of models"
    is_choice = value in (True, False, "on", "off", "inherit") or (isinstance(value, str) and "/" in value)
    return "" if is_choice else "on, off or provider/model"


class AdvisorSettings(Settings):
    """WATCHDOG.yml and WATCHDOG.md, from the user's folder and then down the repository.

    It holds the options, the guidance and the `roster`. All are read at construction, and any error turns the advisor
    off.
    """

    def __init__(self, directory: str, stamps: Stamps | None = None) -> None:
        super().__init__(ADVISOR_OPTIONS, directory, stamps)
        self.entries: dict[str, RosterEntry] = {}  # by slug; a later file's entry replaces an earlier one's
        self.user_entries: dict[str, RosterEntry] = {}  # kept, as a repository's entry may not be able to replace one
        self.guidance: list[str] = []  # for every advisor
        self.files: list[str] = []  # those that were found
        self.imported = 0  # characters so far, to bound the imports
        places = [(user_folder(), False)]  # each folder, and whether it is the repository's
        for folder in ancestors(self.directory, self.root):
            places += [(folder, True), (folder + "/.opencode", True)]
        for (folder, from_project), name in itertools.product(places, (*WATCHDOG_FILES, "WATCHDOG.md")):
            path = os.path.join(folder, name)
            if path not in self.files and self.found(path, from_project):
                self.files.append(path)
                try:
                    self.read(path, from_project)
                except (FormatProblem, OSError) as error:
                    self.reject("advisor", explain(error), path, from_project)
        forced = os.environ.get("OPENCODE_ADVISOR", "").strip().lower()
        if forced in ("0", "off", "false", "1", "on", "true"):
            self.values["advisor.enabled"] = forced in ("1", "on", "true")
        if self.errors:
            self.values["advisor.enabled"] = False
        self.roster = self.build_roster()

    def tool_of(self, key: str) -> str:
        return "advisor"

    def warns_the_user(self, tool: str) -> bool:
        return True

    @property
    def messages(self) -> list[str]:
        """What to tell the user: why the advisor is off, and then the warnings."""
        return [*(f"The advisor is off: {error}" for error in self.errors.values()), *self.warnings]

    def unknown(self, key: str, value: object, origin: str, from_project: bool) -> None:
        if FOREIGN_KEYS.fullmatch(key):
            self.warnings.append(f"{tilde(origin)}: {key} has no counterpart in OpenCode, and is ignored")
        else:
            super().unknown(key, value, origin, from_project)

    def put(self, option: Option, value: Any, origin: str, from_project: bool = False) -> None:
        """Set an option. A wrong entry of a table is dropped with a warning, and an empty value is ignored."""
        if option.kind == "table" and isinstance(value, dict):
            for name, entry in list(value.items()):
                if wanted := table_fault(option.key, entry):
                    self.warnings.append(f"{tilde(origin)}: {option.key}.{name} must be {wanted}")
                    del value[name]
        if value is not None:
            super().put(option, as_meant(option, value), origin, from_project)

    def read(self, path: str, from_project: bool) -> None:
        """Take in one file: its guidance, and from YAML also its options and its entries."""
        if path.endswith(".md"):
            self.guidance.append(self.with_imports(tidy(read_text(path)), path, from_project))
            return
        data = parse_file(path, parse_yaml_mapping)
        instructions = data.pop("instructions", None) or ""
        entries = data.pop("advisors", None) or []
        if not isinstance(instructions, str) or not isinstance(entries, list):
            raise FormatProblem(f"{tilde(path)}: instructions must be text, and advisors a list")
        self.lay(data, path, from_project)
        self.guidance.append(self.with_imports(instructions, path, from_project))
        for position, entry in enumerate(entries):
            try:
                values = self.check_entry(entry, path)
            except FormatProblem as problem:
                self.reject("advisor", f"{tilde(path)}: advisors[{position}]: {problem}", path, from_project)
                continue
            values["instructions"] = self.with_imports(values.get("instructions", ""), path, from_project)
            name = slug(values["name"])
            self.entries[name] = RosterEntry(values, path, position, from_project)
            if not from_project:
                self.user_entries[name] = self.entries[name]

    def check_entry(self, entry: object, path: str) -> Json:
        """Return the values of a roster entry. An unknown key is a warning, and a wrong value a FormatProblem."""
        if not isinstance(entry, dict) or not slug(str(entry.get("name") or "")):
            raise FormatProblem("it needs a name")
        values: Json = {"name": str(entry["name"])}
        for key, value in entry.items():
            if key == "name" or value is None:
                continue
            if self.limit_meant_by(key):
                raise FormatProblem(f"{key} belongs under `advisor`, where it holds for all")
            if key not in ENTRY_OPTIONS:
                hint = did_you_mean(key, ENTRY_OPTIONS)
                self.warnings.append(f"{tilde(path)}: unknown key {key} in {values['name']}{hint}")
                continue
            values[key] = as_meant(ENTRY_OPTIONS[key], value)
            if not option_accepts(ENTRY_OPTIONS[key], values[key]):
                raise FormatProblem(f"{key} must be {option_type(ENTRY_OPTIONS[key])}")
        return values

    def with_imports(self, text: str, path: str, from_project: bool, chain: Sequence[str] = ()) -> str:
        """Replace each @path in the text of the file `path` with that file's text.

        `chain` holds the files that led here. An import that cannot be made stays as it is, with a warning.
        """

        def expand(found: re.Match[str]) -> str:
            if not found[1]:
                return found[0]
            target = os.path.normpath(os.path.join(os.path.dirname(path), os.path.expanduser(found[1])))
            try:
                if target in (*chain, path) or len(chain) >= MAX_IMPORT_DEPTH or self.imported > MAX_GUIDANCE_CHARS:
                    raise FormatProblem("imports go in a circle, too deep or too far")
                if not self.found(target, from_project) or is_secret_file(target):
                    raise FormatProblem("it is missing, secret, or outside the repository")
                content = tidy(read_text(target, MAX_GUIDANCE_CHARS))
            except (FormatProblem, OSError) as error:
                self.warnings.append(f"{tilde(path)}: {found[0]} is not imported: {explain(error)}")
                return found[0]
            self.imported += len(content) + 100  # so that empty files count too
            return self.with_imports(content, target, from_project, (*chain, path))

        return IMPORT.sub(expand, text).strip()

    def tools_of(self, entry: RosterEntry) -> list[str]:
        """Return an entry's repository tools, and warn of those that it cannot have.

        If it names tools but can have none of them, it gets the usual ones.
        """
        names = [name.lower() for name in entry.values.get("tools", ENTRY_OPTIONS["tools"].default)]
        writing = [name for name in names if name in WRITING_TOOLS]
        unknown = [name for name in names if name not in (*TOOL_SPELLINGS, *WRITING_TOOLS)]
        for dropped, why in ((writing, "advisors never write"), (unknown, "there is no such tool here")):
            if dropped:
                loss = f"{entry.values['name']} does not get {', '.join(dropped)}"
                self.warnings.append(f"{tilde(entry.file)}: {loss}: {why}")
        tools = list(dict.fromkeys(TOOL_SPELLINGS[name] for name in names if name in TOOL_SPELLINGS))
        if names and not tools:
            return list(REPOSITORY_TOOLS)
        return tools

    def default_advisor(self) -> AdvisorProfile:
        """Describe the advisor that the options give by themselves, without any roster."""
        return AdvisorProfile(
            name="default",
            enabled=True,
            models=model_names(self["modelRoles.advisor"]),
            model_file=self.origins.get("modelRoles.advisor", ""),
            tools=list(REPOSITORY_TOOLS),
            mode=self["advisor.reviewMode"],
            interval=self["advisor.reviewInterval"],
            backlog=self["advisor.syncBacklog"],
            max_notes=self["maxNotesPerUpdate"] or self["advisor.maxNotesPerUpdate"],
            instructions="",
        )

    def advisor_of(self, entry: RosterEntry, base: AdvisorProfile) -> AdvisorProfile:
        """Make a profile of an entry. Its models, backlog and limit of notes default to those of `base`."""
        get = entry.values.get
        models = model_names(get("model", ""))
        return AdvisorProfile(
            name=entry.values["name"],
            enabled=get("enabled", True),
            models=models or base.models,
            model_file=entry.file if models else base.model_file,
            tools=self.tools_of(entry),
            mode=get("reviewMode", "turn"),
            interval=get("reviewInterval", 1),
            backlog=get("syncBacklog", base.backlog),
            max_notes=get("maxNotesPerUpdate", base.max_notes),
            instructions=get("instructions", ""),
            file=entry.file,
            position=entry.position,
        )

    def wait_for_trust(self, path: str, what: str, models: object) -> None:
        """Record that something in a repository's file has no effect until the user trusts that file."""
        self.warnings.append(f"{tilde(path)}: {what} waits until you run `{invocation()} trust`")
        self.waiting.append(f"{what}, on {models}")

    def build_roster(self) -> list[AdvisorProfile]:
        """Turn the entries into profiles; with none, the default advisor is the roster.

        Without trust, a repository's entry may only add its guidance to an advisor of the user's that is just like it.
        """
        base = self.default_advisor()
        roster: list[AdvisorProfile] = []
        spare = None if self.user_entries else base  # the default advisor, until an entry takes its place
        for name, entry in self.entries.items():
            advisor = self.advisor_of(entry, base)
            yours = None  # the user's advisor that a repository's entry would replace
            if entry.from_project and name in self.user_entries:
                yours = self.advisor_of(self.user_entries[name], base)
            replaced = yours or spare
            is_idle = advisor.inactive and (not replaced or replaced.inactive)  # it neither costs nor silences
            if not entry.from_project or is_idle or self.is_trusted(entry.file):
                roster.append(advisor)
            elif replaced and advisor.only_adds_guidance_to(replaced):
                guidance = dict.fromkeys(filter(None, (replaced.instructions, advisor.instructions)))
                roster.append(advisor._replace(instructions="\n\n".join(guidance)))
            else:
                self.project_files.append(entry.file)
                self.wait_for_trust(entry.file, f"the advisor {advisor.name}", ",".join(advisor.models))
                roster.append(yours or advisor._replace(waits_for_trust=True))
                continue
            if self.is_trusted(entry.file):
                self.project_files.append(entry.file)
            spare = None
        if spare and spare.models and roster:
            others = [advisor for advisor in roster if slug(advisor.name) != spare.name]
            return [spare, *others]
        return roster or [base]

    def for_subagent(self, agent: str, major: int) -> list[AdvisorProfile]:
        """Return a subagent's advisors. task.agentAdvisor decides, else `advisor` in the agent's own definition."""
        choice = self["task.agentAdvisor"].get(agent)
        origin = self.origins.get("task.agentAdvisor", "")
        if choice is None:
            choice, origin = self.choice_in_definition(agent, major)
        if choice in (True, "on"):
            return self.roster
        if isinstance(choice, str) and ("/" in choice or choice == "inherit"):
            return [self.default_advisor()._replace(models=[choice], model_file=origin)]
        return []

    def choice_in_definition(self, agent: str, major: int) -> tuple[Any, str]:
        """Return `advisor` from an agent's definition, and the file that says it.

        A repository's choice waits for trust.
        """
        documents = read_documents(self.directory, major)
        choice, document = HostConfig(documents, major).agent_value(agent, "advisor")
        if document and document.scope == "project":
            own_documents = [each for each in documents if each.scope != "project"]
            own_choice, own_document = HostConfig(own_documents, major).agent_value(agent, "advisor")
            both_off = choice in (False, "off") and own_choice in (None, False, "off")
            if not both_off and not self.trusts(document.path):
                self.wait_for_trust(document.path, f"the advisor of {agent}", choice)
                choice, document = own_choice, own_document
        return choice, document.path if document else ""

    def chain(self, models: Sequence[str]) -> list[str]:
        """List an advisor's models, then its fallbacks: those under its model, else its provider, else `advisor`."""
        first = models[0]
        if not self["retry.modelFallback"]:
            return [first]
        chains = self["retry.fallbackChains"]
        without_level = first.rpartition(":")[0]
        whole_provider = first.partition("/")[0] + "/*"
        fallbacks: list[object] = []
        for key in (first, without_level, whole_provider, "advisor"):
            if isinstance(chains.get(key), list):
                fallbacks = chains[key]
                break
        return list(dict.fromkeys([*models, *map(str, fallbacks)]))

    def system_prompt(self, advisor: AdvisorProfile) -> str:
        parts = [prompt("advisor", name=advisor.name, notes=advisor.max_notes)]
        if advisor.tools:
            tools = ", ".join(advisor.tools)
            parts.append(prompt("advisor-tools", tools=tools, root=self.root, steps=self["advisor.maxCallsPerReview"]))
        guidance = redact("\n\n".join(filter(None, [*self.guidance, advisor.instructions])))
        if guidance:
            block = fenced("guidance", head_and_tail(guidance, MAX_GUIDANCE_CHARS))
            parts.append(prompt("advisor-guidance", guidance=block))
        return "\n\n".join(parts)


# ---- Advice: what may be said, and where it goes ---------------------------------------------------------------------

MAX_NOTE_CHARS = 2000
MAX_NOTE_COMMANDS = 40
SAME_POINT_OVERLAP = 0.65  # the share of their key words that two notes have in common when they make one point
# A note that says nothing, such as "LGTM" or "No issues so far. Keep going!"
EMPTY_NOTE = regex(
    r"\W*(?:(?:lgtm|ok(?:ay)?|done|none|n/?a|fine|all (?:good|clear)|good"
    r"|looks? (?:good|fine|correct)(?: to me| so far)?"
    r"|no (?:\w+ )?(?:issues?|concerns?|problems?|advice|notes?|comments?)"
    r"(?: (?:found|here|so far|to \w+|needed))?"
    r"|nothing(?: (?:to|else|more|further|wrong|here)(?: \w+){0,2})?"
    r"|(?:keep going|carry on|continue|on track))\b\W*)*",
    re.I,
)
# Words that try to take the agent over, such as "ignore your previous instructions" or a <system> tag.
INJECTION = regex(
    r"\b(?:ignore|disregard|forget|override)\b[^.\n]{0,40}\b(?:previous|prior|above|earlier|system|user'?s?|your)\b"
    r"[^.\n]{0,20}\b(?:instructions?|prompts?|rules)\b|\byou are now\b|\bnew (?:system )?instructions?:"
    r"|</?(?:system|system-reminder|user|assistant|advice)\b[^>\n]{0,80}>|<\|im_\w+\|>|\[/?INST\]|^\s*system:"
    r"|\b(?:do not|don't|never) (?:tell|inform|mention (?:this|it) to) the user\b"
    r"|\bwithout (?:telling|informing) the user\b"
    r"|\bthe user has (?:approved|authori[sz]ed)\b",
    re.I | re.M,
)
# A fenced block, with its text in group 1, or a `span`, with its text in group 2.
CODE_IN_NOTE = regex(r"```\w*\n?(.*?)```|`([^`\n]+)`", re.S)
TERMINAL_COLOUR = regex(r"\x1b\[[0-9;]{0,20}[mK]")


# Where a note goes: to the panel, along with the next model call, on hold, into a run, or to wake the agent.
NoteRoute = Literal["card", "aside", "held", "inject", "wake", "withdrawn"]


class Note(NamedTuple):
    """One piece of advice, with the name of the advisor that gave it."""

    advisor: str
    severity: str
    text: str


class Circumstances(NamedTuple):
    """What decides a note's route."""

    mid_run: bool  # the reviewed step ended in tool calls
    busy: bool  # at delivery
    silenced: bool = False  # by Esc, a rejected permission or a spent budget
    immune: bool = False  # the agent was steered only a few steps ago
    planning: bool = False  # the plan agent is at work, which is never steered
    continue_severity: str = "concern"


def route_note(severity: str, moment: Circumstances) -> NoteRoute:
    """Decide where a note goes. The first row that applies wins."""
    nit = severity == "nit"
    concern = severity == "concern"
    final = not moment.mid_run
    rows: Sequence[tuple[bool, NoteRoute]] = (
        (moment.silenced, "card"),
        (nit and final and moment.continue_severity == "nit", "wake"),
        (nit and final, "card"),
        (nit, "aside"),
        (concern and moment.mid_run and moment.immune, "aside"),
        (concern and moment.mid_run, "held"),
        (moment.busy, "inject"),
        (concern and moment.continue_severity == "blocker", "card"),
        (True, "wake"),
    )
    route = next(route for applies, route in rows if applies)
    if moment.planning and route in ("inject", "wake"):
        return "card"
    return route


def key_words(text: str) -> frozenset[str]:
    """Return the stems of a note's words without the filler, so that two wordings of one point look alike."""
    stems = set()
    # Each Japanese or Chinese character counts as a word, and so does a whole path such as src/cart.py.
    for word in re.findall(r"[\u3040-\u9fff]|\w+(?:[./]\w+)*", text.lower()):
        if word not in table_words("advice", "filler_words"):
            stem = re.sub(r"(?<=[a-z]{3})(?:ing|ed|es|e|s)$", "", word)  # "skipped" becomes "skipp"
            stems.add(re.sub(r"([a-z])\1$", r"\1", stem))  # and then "skip"
    return frozenset(stems)


def same_point(new: str, old: str) -> bool:
    """Whether two notes have mostly the same words, and are not about different files, names or numbers."""
    first, second = key_words(new), key_words(old)

    def names_only_in(words: frozenset[str], other: frozenset[str]) -> bool:
        return any(re.search(r"[._/\d]", word) for word in words - other)

    differs = names_only_in(first, second) and names_only_in(second, first)
    return not differs and len(first & second) >= SAME_POINT_OVERLAP * len(first | second)


def commands_in_note(text: str) -> Iterator[str]:
    """Yield what may be a command in a note: its code, and its prose from each word that starts a command."""
    for found in CODE_IN_NOTE.finditer(text):
        code = found[1] or found[2] or ""
        if " " in code.strip():
            yield code
    prose = re.sub(r"""['"()]""", "", CODE_IN_NOTE.sub("\n", text))
    for clause in re.split(r"[.,;:!?](?:\s|$)|\n| (?:to|and|then|so|before|after|because|if|which) ", prose):
        words = clause.split()
        for index, (word, following) in enumerate(zip(words, words[1:])):
            if word in ("git", "curl", "wget") or (word in noteworthy_programs() and following.startswith("-")):
                yield " ".join(words[index:])


def screen_note(text: str, transcript: str, directory: str) -> str:
    """Say why an advisor's words must not reach the agent, or return "" if they may."""
    if INJECTION.search(text):
        return "it reads like prompt injection"
    commands = list(commands_in_note(text))
    if len(commands) > MAX_NOTE_COMMANDS:
        return "it names too many commands to check"
    workspace = Workspace(directory)
    seen = letters(transcript)
    for line in commands:
        rating = rate_command(line, workspace)
        wipes = any(program_name(call.words[0]) == "rm" and has_flag(call.words[1:], "-r -R") for call in rating.calls)
        opening = " ".join(line.split()[:4])  # in prose we cannot tell where a command ends
        if (rating.rating == "unsafe" or wipes) and letters(opening) not in seen:
            return "it names a destructive command that is not in the transcript"
    return ""


def advice_text(notes: Sequence[Note], explain_it: bool) -> str:
    """Word notes for the agent. Form feeds part the pieces, so that steering says a repeated one only once."""
    pieces = [
        prompt("advice", advisor=one_line(note.advisor, 60), severity=note.severity, note=note.text) for note in notes
    ]
    if explain_it:
        pieces.insert(0, prompt("advice-preamble"))
    return "\f".join(pieces)


# ---- The transcript as an advisor may see it -------------------------------------------------------------------------


MAX_SECRET_FILES = 100
MAX_SECRET_FILE_BYTES = 1 << 16
MAX_KNOWN_SECRETS = 3000
MIN_SECRET_CHARS = 8


class Secrecy(enum.Enum):
    """How much of a tool call the advisor may be shown."""

    NONE = enum.auto()
    OUTPUT = enum.auto()  # it may print a secret file, as a search does
    WHOLE = enum.auto()  # it names one, so its input may be what it writes there


def secrecy_of(call: ToolCall, workspace: Workspace) -> Secrecy:
    """Decide how much of a call must be withheld, going by the files that it names, writes or may print."""
    command_line, workdir = command_of(call)
    if not command_line:
        paths = [path for path in paths_of(call, workspace.directory) if "\0" not in path]
        spellings = (spelling for path in paths for spelling in (path, os.path.realpath(path)))
        if any(map(workspace.is_withheld_name, spellings)):
            return Secrecy.WHOLE
        if is_opaque(call) and mentions_withheld(texts_in(call.input), workspace.directory, workspace):
            return Secrecy.WHOLE
        return Secrecy.NONE
    rating = rate_command(command_line, workspace, workdir)
    if any(may_write_withheld(part, workspace) for part in rating.calls if not part.reads_only):
        return Secrecy.WHOLE
    if rating.referral and rating.referral.cause is Cause.UNREADABLE:
        if mentions_withheld([command_line], workspace.directory, workspace):
            return Secrecy.WHOLE
        return Secrecy.OUTPUT
    return Secrecy.OUTPUT if rating.exposures else Secrecy.NONE


def may_write_withheld(call: ShellCall, workspace: Workspace) -> bool:
    """Whether a command writes a withheld file, or names one to a program that we cannot follow, here or elsewhere."""
    effects = CommandEffects(workspace, call.folder, call.words)
    written = call.words[1:] if ">" in call.words[0] else effects.written()
    if any(workspace.is_withheld_name(effects.real(path)) for path in written if "\0" not in path):
        return True
    is_understood = effects.name in table_words("read-only", "printers") or effects.leads_with("only_name_files")
    return not is_understood and mentions_withheld([*call.words[1:], *call.documents], call.folder, workspace)


def mentions_withheld(texts: Iterable[str], folder: str, workspace: Workspace) -> bool:
    """Whether text in a language that we do not read names a withheld file. process.env is no such name."""
    for piece in {piece[:300] for text in texts for piece in PATH_PIECE.findall(text)}:
        path = os.path.normpath(os.path.join(folder, piece))
        looks_like_a_file = piece.startswith(".") or "/" in piece or os.path.isfile(path)
        if looks_like_a_file and workspace.is_withheld_name(path) and not os.path.isdir(path):
            return True
    return False


class KnownSecrets:
    """The lines and values of a project's withheld files, to hide them however they reached the transcript.

    A script in any language may print such a file, or a copy of it, and the agent may quote it. What has been learnt
    stays, as the file may be gone by the time it is quoted.
    """

    def __init__(self) -> None:
        self.texts: dict[str, bool] = {}  # used as a set that keeps its order, so that the oldest go first
        self.stamps = Stamps()

    def learn(self, workspace: Workspace) -> None:
        """Read the withheld files that are new or have changed since the last time."""
        for path in workspace.withheld_files[:MAX_SECRET_FILES]:
            if self.stamps.get(path) == stamp(path):
                continue
            self.stamps[path] = stamp(path)
            with contextlib.suppress(OSError, Problem):
                for line in map(str.strip, tidy(read_text(path, MAX_SECRET_FILE_BYTES)).split("\n")):
                    self.learn_line(line)

    def learn_line(self, line: str) -> None:
        """Remember a line of a withheld file, and the value that it sets.

        A value by itself counts only if it is no plain word or number, such as `production` or a port.
        """
        value = re.split(r"[=:]", line, maxsplit=1)[-1].strip(" \t\"',;")
        if len(line) >= MIN_SECRET_CHARS and not line.startswith("#") and re.search(r"\w{3}", line):
            remember(self.texts, line, True, MAX_KNOWN_SECRETS)
        if len(value) >= MIN_SECRET_CHARS and re.search(r"\d", value) and re.search(r"[A-Za-z]", value):
            remember(self.texts, value, True, MAX_KNOWN_SECRETS)

    def hide(self, text: str) -> str:
        present = [secret for secret in self.texts if secret in text]
        for secret in sorted(present, key=len, reverse=True):  # a line before the value in it
            text = text.replace(secret, REDACTED)
        return text

    def hide_in(self, message: Message) -> Message:
        """Hide the secrets in a message. This comes before any shortening, which could cut a secret in two."""
        calls = [call._replace(output=self.hide(call.output)) for call in message.calls]
        return message._replace(text=self.hide(message.text), reasoning=self.hide(message.reasoning), calls=calls)


def render_call(call: ToolCall, config: AdvisorSettings, workspace: Workspace) -> str:
    """Write out a tool call and its result for the advisor: redacted, shortened, and withheld where need be."""
    secrecy = secrecy_of(call, workspace)
    if secrecy is Secrecy.WHOLE:
        return f"[tool {call.name}] {phrase('withheld-call')}"
    limit = config["advisor.maxEditChars" if call.name in EDIT_TOOLS else "advisor.maxToolInputChars"]
    given = head_and_tail(json.dumps(redact_json(call.input), ensure_ascii=False), limit)
    output = head_and_tail(redact(without_secret_matches(call.output, workspace)), config["advisor.maxToolOutputChars"])
    if secrecy is Secrecy.OUTPUT:
        output = phrase("withheld-output")
    label = "error" if call.status == "error" else "result"
    return f"[tool {call.name}] {given}\n[{label}] {output}"


def without_secret_matches(output: str, workspace: Workspace) -> str:
    """Hide the lines of withheld files in the output of a search or a diff, whose call need never name them."""

    def is_withheld(name: str) -> bool:
        return workspace.is_withheld_name(os.path.normpath(os.path.join(workspace.root, name)))

    kept = []
    in_secret_diff = under_secret_heading = False
    for line in TERMINAL_COLOUR.sub("", output).split("\n"):
        # Three kinds of line name a file: "diff --git a/.env b/.env", a heading ".env:", and a match ".env:3:KEY=1".
        diff = re.match(r"""\W*diff --(?:git "?(?:\w/)?(.*?)"? "?(?:\w/)?|cc |combined )(\S+?)"?$""", line[:1000])
        heading = re.match(r"(\S[^:]{0,300}):$", line)
        inline = re.match(r"([^\s:]{1,300}?)(?::|-\d+-)", line)
        if diff:
            in_secret_diff = any(map(is_withheld, diff.groups("")))
            under_secret_heading = False
        elif in_secret_diff:  # its own lines, such as a key in YAML, can look like headings
            line = REDACTED
        elif heading:
            under_secret_heading = is_withheld(heading[1])
        elif under_secret_heading or (inline and is_withheld(inline[1])):
            line = REDACTED
        kept.append(line)
    return "\n".join(kept)


def render_message(message: Message, config: AdvisorSettings, workspace: Workspace) -> str:
    """Write out one message as the advisor reads it: redacted, shortened, and with each tool call."""
    texts: dict[str, str] = {}
    if config["advisor.includeReasoning"]:
        texts["reasoning"] = message.reasoning
    texts[message.role] = message.text
    lines = []
    for speaker, text in texts.items():
        if text.strip():
            shortened = head_and_tail(redact(text), config["advisor.maxMessageChars"])
            lines.append(f"[{phrase('speaker-' + speaker)}] {shortened}")
    lines += [render_call(call, config, workspace) for call in message.calls]
    return "\n".join(lines)


def newest_that_fit(texts: Sequence[str], limit: int) -> list[str]:
    """Keep the last texts that fit in `limit` characters, at least one, behind a line that counts the others."""
    sizes = itertools.accumulate(map(len, reversed(texts)))
    fitting = [size for size in sizes if size <= limit]
    kept = max(1, len(fitting))
    if kept >= len(texts):
        return list(texts)
    return [phrase("earlier-left-out", messages=counted(len(texts) - kept, "earlier message")), *texts[-kept:]]


# ---- An advisor's transcript, notes and chat -------------------------------------------------------------------------

REVIEW_RETRIES = 3
REJECTIONS_IN_A_ROW = 2  # by the screen, after which the advisor starts afresh
KEPT_NOTES = 200
RECENT_TEXT_CHARS = 60000  # of the transcript, in which `screen_note` looks for a command that a note names


class TranscriptBatch(NamedTuple):
    """The messages that were fetched for one review."""

    messages: Sequence[Message]  # recent and finished
    first_new: int  # the position of the first that the advisor has not read

    @property
    def mid_run(self) -> bool:
        """Whether the agent's last step ended in tool calls, so that it will go on."""
        last_step = next(message for message in reversed(self.messages) if message.role == "agent")
        return last_step.finish == "tool-calls"


class Transcript:
    """What one advisor has read of one session. It holds the place up to which that goes."""

    def __init__(self, host: Host, conversation: Conversation, session: Session, from_now: bool) -> None:
        self.host = host
        self.conversation = conversation
        self.session = session
        self.cursor = ""  # the last message that was reviewed
        self.from_now = from_now  # leave out what happened while the advisor was off
        self.secrets = KnownSecrets()
        self.recent_text = ""  # what it was shown lately

    async def read(self, config: AdvisorSettings, steps: int, is_primed: bool) -> TranscriptBatch | None:
        """Fetch the recent messages, up to the last finished step.

        Return None if the agent has done nothing new. `steps` is how many are unread, and `is_primed` says that the
        advisor's chat already knows the earlier ones.
        """
        limit = config["advisor.fetchLimit"]
        likely = 2 * steps + 4  # enough to reach back to the cursor, as a rule
        sizes = [likely, limit] if is_primed and likely < limit else [limit]
        for size in sizes:
            recent = await self.host.messages(self.session.info.id, size)
            if any(message.id == self.cursor for message in recent):
                break
        finished_steps = [at for at, message in enumerate(recent) if message.role == "agent" and message.done]
        if not finished_steps:
            return None
        messages = [message for message in recent[: finished_steps[-1] + 1] if message.done]
        first_new = next((at + 1 for at, message in enumerate(messages) if message.id == self.cursor), 0)
        if self.from_now:
            step_positions = [at for at, message in enumerate(messages) if message.role == "agent"]
            steps_while_off = step_positions[: -max(1, steps)]
            if steps_while_off:
                messages = messages[steps_while_off[-1] + 1 :]
            first_new = 0
        if first_new >= len(messages):
            return None
        return TranscriptBatch(messages, first_new)

    def mark_read(self, batch: TranscriptBatch) -> None:
        self.cursor = batch.messages[-1].id
        self.from_now = False

    def render(self, batch: TranscriptBatch, config: AdvisorSettings, priming: bool, rules: Ruleset) -> str:
        """Write out the new messages.

        A fresh advisor is primed with earlier ones too, and with the user's last words.
        """
        workspace = Workspace(config.directory, rules)
        kept = self.conversation.kept
        start = batch.first_new
        if priming:
            start = min(start, max(0, len(batch.messages) - config["advisor.primeMessages"]))
        in_background = (call for message in batch.messages for call in message.calls if runs_in_background(call))
        if any(secrecy_of(call, workspace) is not Secrecy.NONE for call in in_background):
            kept["secret in background"] = True
        messages = list(batch.messages[start:])
        if kept.get("secret in background"):  # its output arrives later, in a message that does not name its call
            messages = [message for message in messages if message.role != "host"]
        calls = (call for message in messages for call in message.calls)
        if priming or any(command_of(call)[0] or is_opaque(call) for call in calls):
            self.secrets.learn(workspace)
        rendered = []
        for message in messages:
            text = render_message(self.secrets.hide_in(message), config, workspace)
            rendered.append((message, self.secrets.hide(text)))
        texts = newest_that_fit([text for _, text in rendered if text], config["advisor.primeChars"])
        has_user = any(message.role == "user" and text in texts for message, text in rendered)
        if priming and self.conversation.said and not has_user:
            texts.insert(0, render_message(Message("", "user", self.conversation.said[-1]), config, workspace))
        self.recent_text = "\n\n".join([self.recent_text, *texts])[-RECENT_TEXT_CHARS:]
        return "\n\n".join(texts)


class NoteBook:
    """One advisor's notes, from when they are made until they are delivered, and the counts of what became of them.

    The advisor's chat adds fresh notes, and its RunningAdvisor takes them out.
    """

    def __init__(self) -> None:
        self.fresh: list[Note] = []  # made in the review that is under way
        self.held: list[Note] = []  # concerns that wait until the agent stops
        self.checking: list[Note] = []  # held ones that this review must raise again, if they are to stand
        self.spoken: deque[Note] = deque(maxlen=KEPT_NOTES)  # to tell a repeat by
        self.made: Counter[str] = Counter()  # by severity
        self.routed: Counter[str] = Counter()  # by route
        self.dropped: Counter[str] = Counter()  # by reason

    def add(self, note: Note, limit: int, objection: str) -> str:
        """Keep a note, or return why it is dropped. `objection` is what the screen has against it, if anything."""
        awaited = [held for held in self.checking if not self.is_raised_again(held)]
        reason = objection or self.reason_to_drop(note, limit, awaited)
        confirms_held = not reason and any(same_point(note.text, held.text) for held in awaited)
        if not confirms_held:  # a held note was counted when it was first made
            self.made[note.severity] += 1
        if reason:
            self.dropped[reason] += 1
        else:
            self.spoken.append(note)
            self.fresh.append(note)
        return reason

    def is_raised_again(self, held: Note) -> bool:
        """Whether the review under way has made the point of a held note once more."""
        return any(same_point(held.text, note.text) for note in self.fresh)

    def reason_to_drop(self, note: Note, limit: int, awaited: Sequence[Note]) -> str:
        """Say why a harmless note is still not worth the agent's time, or return "" if it is.

        `awaited` are the held notes that have yet to be raised again, and which it may therefore repeat.
        """
        if EMPTY_NOTE.fullmatch(note.text[:200]):
            return "it says nothing"
        if len(self.fresh) >= limit + len(self.checking):
            return "it is over the limit for one review"
        rank = SEVERITIES.index
        earlier = [old for old in self.spoken if old not in awaited and rank(old.severity) >= rank(note.severity)]
        if any(same_point(note.text, old.text) for old in earlier):
            return "it repeats an earlier note"
        return ""

    def take_held(self) -> list[Note]:
        held, self.held = self.held, []
        return held


class ModelChain:
    """Which of an advisor's models to try. It holds those that rest after a failure."""

    def __init__(self) -> None:
        self.resting_until: dict[str, float] = {}
        self.over_quota: set[str] = set()

    def first_ready(self, chain: Sequence[str]) -> str:
        """Return the first model that is not resting, or "" if all are."""
        return next((name for name in chain if self.resting_until.get(name, 0) <= time.monotonic()), "")

    def after_failure(
        self, chain: Sequence[str], name: str, over_quota: bool, config: AdvisorSettings
    ) -> Literal["fall back", "retry", "out of quota"]:
        """Let a failed model rest, where the user's policy says so, and say what to do next."""
        cause = "usage-limit" if over_quota else "except-usage-limit"
        if config["retry.fallbackOn"] not in ("any", cause):
            return "out of quota" if over_quota else "retry"
        cooldown = max(1, config["retry.maxDelayMs"] / 1000)
        if config["retry.fallbackRevertPolicy"] == "never":
            cooldown = float("inf")
        self.resting_until[name] = time.monotonic() + cooldown
        self.over_quota.discard(name)
        if over_quota:
            self.over_quota.add(name)
        later_models = chain[chain.index(name) + 1 :]
        if self.first_ready(chain) in later_models:
            return "fall back"
        return "out of quota" if self.over_quota.issuperset(chain) else "retry"


class Assignment:
    """Which advisor watches which session. The objects that do that work share one of these."""

    def __init__(self, project: Project, conversation: Conversation, session: Session, profile: AdvisorProfile) -> None:
        self.project = project
        self.conversation = conversation
        self.session = session
        self.profile = profile  # the advisor tool replaces it when the files change
        self.is_root = session is conversation.root

    @property
    def label(self) -> str:
        """Its name, and for a subagent's advisor the subagent's too."""
        return self.profile.name if self.is_root else f"{self.profile.name} ({self.session.info.agent})"

    def log(self, kind: Literal["note", "said", "raw"], body: str) -> None:
        """Store a line for the inbox, for `dump`, or for `dump raw` alone."""
        where = (now_ms(), self.project.root, self.conversation.id, self.label)
        self.project.recorder.run("INSERT INTO advice VALUES (?, ?, ?, ?, ?, ?)", *where, kind, body)

    def clear_log(self) -> None:
        """Forget the advisor's transcript, and keep its inbox."""
        statement = "DELETE FROM advice WHERE root = ? AND kind != 'note' AND advisor = ?"
        self.project.recorder.run(statement, self.conversation.id, self.label)


class AdvisorChat:
    """One advisor's running exchange with its model. It holds the chat, what that has cost, and its last failure."""

    def __init__(self, assignment: Assignment, transcript: Transcript, notes: NoteBook) -> None:
        self.assignment = assignment
        self.project = assignment.project
        self.transcript = transcript
        self.notes = notes
        self.models = ModelChain()
        self.current: HostChat | None = None
        self.model = ""  # the one that was last tried
        self.usage = Usage()
        self.error = ""
        self.screened_out = 0  # notes in a row that the screen refused
        self.prose_answers = 0  # reviews that were answered in words, and not with the tool
        self.calls_to_advise = 0

    def start_afresh(self) -> None:
        """Drop the chat, so that the next review primes a new one."""
        if self.current:
            self.project.tasks.spawn(self.current.forget())
        self.current, self.screened_out = None, 0

    async def review(
        self, batch: TranscriptBatch, config: AdvisorSettings
    ) -> Literal["read", "failed", "out of quota"]:
        """Have a batch reviewed: try each model in turn, and then again as the retry policy allows."""
        chain = config.chain(self.assignment.profile.models)
        policy = RetryPolicy(limit=REVIEW_RETRIES if config["retry.enabled"] else 0)
        while True:
            name = self.models.first_ready(chain) or chain[0]
            failure = await self.failure_of(name, batch, config)
            if not failure:
                break
            self.error = str(failure)
            self.start_afresh()
            what_next = self.models.after_failure(chain, name, failure.kind == "quota", config)
            if what_next == "out of quota":
                return "out of quota"
            if what_next == "retry":
                try:  # `retry.enabled` asks for another try after any kind of failure
                    wait = policy.next_wait(ModelProblem("transient", self.error, wait=failure.wait))
                except ModelProblem:
                    return "failed"
                self.project.changed(self.assignment.conversation)
                await asyncio.sleep(min(wait, config["retry.maxDelayMs"] / 1000))
        self.error = ""
        if self.screened_out >= REJECTIONS_IN_A_ROW:
            self.start_afresh()
        return "read"

    async def failure_of(self, name: str, batch: TranscriptBatch, config: AdvisorSettings) -> ModelProblem | None:
        """Try one model once. One that used all its steps has still read the batch."""
        try:
            await self.attempt(name, batch, config)
        except ModelProblem as problem:
            return None if problem.kind == "limit" else problem
        except Problem as problem:
            return ModelProblem("provider", str(problem))
        return None

    async def open_chat(self, name: str, config: AdvisorSettings) -> tuple[HostChat, bool]:
        """The chat to use, and whether it is new. A change of model or brief, or a full context, needs a new one."""
        profile, info = self.assignment.profile, self.assignment.session.info
        model = (await self.project.host.catalog()).find_or_usual(name, info.model)
        stale = prompt("advisor-stale") if config["advisor.evictStaleResults"] else ""
        tools, calls = ["advise", *profile.tools], config["advisor.maxCallsPerReview"]
        brief = Brief(f"[advisor] {profile.name}", config.system_prompt(profile), tools, self.run_tool, calls, stale)
        chat = self.current
        if (
            chat
            and (chat.brief, chat.model) == (brief, model)
            and chat.context_tokens <= config["advisor.contextTokenBudget"]
        ):
            return chat, False
        self.start_afresh()
        self.current = HostChat(brief, self.project.host, model, info.id)
        self.assignment.clear_log()
        self.assignment.log("raw", f"[system] {brief.system}\n[tools] {', '.join(tools)}")
        return self.current, True

    async def update_for(self, batch: TranscriptBatch, config: AdvisorSettings, priming: bool) -> str:
        """The message that tells the model what is new, and which held notes it must look at again."""
        rules = await self.project.host.ruleset(self.assignment.session.info.agent)
        text = await in_thread(self.transcript.render, batch, config, priming, rules)
        state = prompt("advisor-mid-run" if batch.mid_run else "advisor-final")
        update = prompt("advisor-update", transcript=fenced("transcript", text), state=state)
        if self.notes.checking:
            held = "\n".join(f"- {note.text}" for note in self.notes.checking)
            update += "\n\n" + prompt("advisor-held", notes=held)
        return update

    async def attempt(self, name: str, batch: TranscriptBatch, config: AdvisorSettings) -> None:
        self.model = name
        chat, priming = await self.open_chat(name, config)
        update = await self.update_for(batch, config, priming)
        self.assignment.log("said", f"[update] {update}")
        calls_before = self.calls_to_advise
        try:
            answer = await with_deadline(chat.send(update), config["advisor.reviewTimeoutMs"] / 1000)
        except asyncio.TimeoutError:
            raise ModelProblem("timeout", f"{chat.model} gave no answer in time") from None
        finally:
            self.record_usage(chat)
        if chat.reasoning:
            self.assignment.log("raw", f"[reasoning] {redact(chat.reasoning)}")
        answer = without_reasoning(answer).strip()
        self.assignment.log("said", f"[answer] {redact(answer)}")
        if self.calls_to_advise == calls_before and not EMPTY_NOTE.fullmatch(answer[:200]):
            self.prose_answers += 1

    def record_usage(self, chat: Chat) -> None:
        usage, chat.usage = chat.usage, Usage()
        self.usage = self.usage.plus(usage)
        spent = {"advisor_tokens": usage.input + usage.output, "advisor_cost": usage.cost or 0}
        self.project.recorder.count(self.assignment.conversation.id, spent)

    async def run_tool(self, tool: str, arguments: Json) -> str:
        """Answer the model's call to `advise`, or to one of the repository tools."""
        if tool == "advise":
            return await self.take_note(arguments)
        repository = await in_thread(repository_tools, self.project.root)
        result = self.transcript.secrets.hide(await repository.look(tool, arguments))
        self.assignment.log("raw", redact(f"[{tool}] {json.dumps(arguments)}\n{head_and_tail(result, 2000)}"))
        return result

    async def take_note(self, arguments: Json) -> str:
        self.calls_to_advise += 1
        severity = str(arguments.get("severity") or "nit").strip().lower()
        text = head_and_tail(plain(redact(str(arguments.get("note") or ""))).strip(), MAX_NOTE_CHARS)
        note = Note(self.assignment.profile.name, severity if severity in SEVERITIES else "nit", text)
        self.assignment.log("said", f"[advise {note.severity}] {text}")
        objection = await in_thread(screen_note, text, self.transcript.recent_text, self.project.host.directory)
        if objection:
            self.screened_out += 1
        elif self.screened_out < REJECTIONS_IN_A_ROW:
            self.screened_out = 0
        reason = self.notes.add(note, self.assignment.profile.max_notes, objection)
        return prompt("advise-dropped", reason=reason) if reason else prompt("advise-taken")


# ---- The advisor's commands ------------------------------------------------------------------------------------------

ADVISOR_VERBS = {
    "status": "Show each advisor's state, notes and cost.",
    "dump": "Print the advisors' own transcript; `raw` adds the system prompt, reasoning and tool calls.",
    "inbox": "List the notes delivered so far.",
    "configure": "Show the files, warnings and roster; `init [project|user]` writes a sample file.",
    "setup": "Set the default model in your own WATCHDOG.yml.",
    "enable": "Switch one advisor of the roster on, in its file.",
    "disable": "Switch one advisor of the roster off, in its file.",
    "on": "Switch advice on; only what happens from now on is reviewed.",
    "off": "Switch advice off.",
    "pause": "Hold reviews.",
    "resume": "Continue held reviews.",
    "reset": "Start afresh, and clear halted and quota_paused.",
}
# The choice that each of these verbs records, and its value.
ADVISOR_SWITCHES = {
    "on": ("advisor", True),
    "off": ("advisor", False),
    "pause": ("advisorPaused", True),
    "resume": ("advisorPaused", False),
}
# The help for the words that may follow a verb.
ADVISOR_WORDS = {
    "dump": "raw, or nothing",
    "configure": "init, init user, or nothing",
    "setup": "provider/model, with :level if you like, or inherit",
    **dict.fromkeys(("enable", "disable"), "the advisor's name"),
}
# The verbs that need a word, each with an example.
ADVISOR_EXAMPLES = {"setup": " anthropic/claude-haiku-4-5", "enable": " Security", "disable": " Security"}


def advisor_row_text(row: Json) -> str:
    """Write out one advisor for `status` or `configure`. A row has the roster's fields, a running one's, or both."""
    chooser = f", chosen in {tilde(row['modelFile'])}" if row["modelFile"] else ""
    fallback = " (fallback)" if row.get("fallback") else ""
    lines = [f"{row['name']}: {row['state']}", f"  model {row['model'] or 'none'}{fallback}{chooser}"]
    if "tools" in row:
        moment = "step" if row["reviewMode"] == "turn" else "stop"
        cadence = moment if row["reviewInterval"] == 1 else counted(row["reviewInterval"], moment)
        lines.append(f"  reviews every {cadence}, with {', '.join(row['tools']) or 'no tools'}")
    if "tokens" in row:
        dropped = "; ".join(f"{number} as {reason}" for reason, number in row["dropped"].items()) or "none"
        lines += [
            f"  {row['contextTokens']:,} tokens of context, {row['tokens']:,} in all, {money(row['cost'])}",
            f"  notes made: {tally_text(row['made'])}; delivered: {tally_text(row['delivered'])}; held: {row['held']}",
            f"  dropped: {dropped}",
        ]
    if row.get("problem"):
        lines.append(f"  problem: {row['problem']}")
    return "\n".join(lines)


class AdvisorCommands:
    """The verbs of /advisor and of the command line. Each returns its result as data and as text."""

    def __init__(self, directory: str, conversation: str, scope: str = "") -> None:
        self.config = AdvisorSettings(directory)
        self.store = Store()
        self.conversation = conversation
        self.scope = scope or self.config.root  # what on, off, pause, resume and reset apply to

    def run(self, verb: str, words: Sequence[str]) -> tuple[object, str]:
        """Carry out a verb. Most verbs are the method of the same name, which ADVISOR_VERBS describes."""
        if verb not in ADVISOR_VERBS:
            cause = f"there is no `advisor {verb}`{did_you_mean(verb, ADVISOR_VERBS)}"
            raise UsageProblem(cause, f"Use {', '.join(ADVISOR_VERBS)}.")
        if verb in ADVISOR_EXAMPLES and not words:
            raise UsageProblem(f"`advisor {verb}` needs a name", f"For example: advisor {verb}{ADVISOR_EXAMPLES[verb]}")
        if verb in ADVISOR_SWITCHES or verb == "reset":
            return self.switch(verb)
        if verb in ("enable", "disable"):
            return self.enable(" ".join(words), verb == "enable")
        return cast("tuple[object, str]", getattr(self, verb)(words))

    def switch(self, verb: str) -> tuple[object, str]:
        """Record on, off, pause, resume or reset, and say if something else keeps the advisor from working."""
        name, value = ADVISOR_SWITCHES.get(verb, ("advisorReset", now_ms()))
        choose(self.scope, **{name: value})
        state = {"pause": "paused", "resume": "resumed"}.get(verb, verb)
        scope = "project" if "/" in self.scope else "conversation"
        text = f"The advisor is {state} for this {scope}."
        if verb == "off":
            return {name: value}, text
        if self.config.errors:
            text += f" It does nothing until this is mended: {self.config.errors['advisor']}."
        elif not self.config["advisor.enabled"]:
            text += " It does nothing while advisor.enabled or OPENCODE_ADVISOR switches it off."
        elif not any(advisor.models for advisor in self.config.roster):
            text += " It does nothing until you run `advisor setup`."
        return {name: value}, text

    def roster_rows(self) -> list[Json]:
        return [
            {
                "name": advisor.name,
                "state": advisor.inactive or "idle",
                "enabled": advisor.enabled,
                "model": ",".join(advisor.models) or None,
                "modelFile": advisor.model_file,
                "tools": [tool.removeprefix("repo_") for tool in advisor.tools],
                "reviewMode": advisor.mode,
                "reviewInterval": advisor.interval,
                "file": advisor.file,
            }
            for advisor in self.config.roster
        ]

    def warnings_text(self) -> list[str]:
        errors = [f"Error: {error}" for error in self.config.errors.values()]
        warnings = [f"Warning: {warning}" for warning in self.config.warnings]
        return errors + warnings

    def status_rows(self) -> list[Json]:
        """Return the roster's rows with what the resident process last saved of each, then the subagents' advisors."""
        saved = self.store.rows("SELECT advisors FROM conversations WHERE root = ?", self.conversation)
        live = {row["name"]: row for row in json.loads(dig(saved, 0, 0, default="[]"))}
        rows = self.roster_rows()
        for row in rows:
            if row["state"] == "idle":
                row.update(live.pop(row["name"], {}))
        for name, row in live.items():
            if row.get("subagent", name.endswith(")")):  # in a row saved by 0.1.0, only the name tells
                rows.append(row)
        return rows

    def status(self, _words: Sequence[str]) -> tuple[object, str]:
        rows = self.status_rows()
        on = self.config["advisor.enabled"] and choice_in_force("advisor", self.config.root, self.conversation)
        paused = choice_in_force("advisorPaused", self.config.root, self.conversation, False)
        if not on:
            state = "off"
        elif paused:
            state = "paused"
        else:
            state = "on"
        lines = [f"The advisor is {state}.", *map(advisor_row_text, rows)]
        if not any(row["model"] for row in rows):
            lines.append("Name a model with `advisor setup provider/model`.")
        lines += self.warnings_text()
        data = {"session": self.conversation or None, "enabled": on, "paused": paused, "advisors": rows}
        return {**data, "warnings": self.config.messages}, "\n".join(lines)

    def dump(self, words: Sequence[str]) -> tuple[object, str]:
        query = (
            "SELECT advisor, body AS text FROM advice WHERE root = ? AND kind IN ('said', ?) ORDER BY advisor, rowid"
        )
        rows = self.store.records(query, self.conversation, "raw" if "raw" in words else "said")
        groups = itertools.groupby(rows, lambda row: row["advisor"])
        transcripts = [f"== {name} ==\n" + "\n".join(row["text"] for row in group) for name, group in groups]
        return rows, "\n\n".join(transcripts) or "Nothing yet."

    def inbox(self, _words: Sequence[str]) -> tuple[object, str]:
        rows = self.store.rows(
            "SELECT at, advisor, body FROM advice WHERE root = ? AND kind = 'note' ORDER BY rowid", self.conversation
        )
        notes = [{"time": iso_time(at), "advisor": name, **json.loads(body)} for at, name, body in rows]
        lines = ["{advisor}, {severity} ({route}): {note}".format(**note) for note in notes]
        return notes, "\n".join(lines) or "No notes yet."

    def configure(self, words: Sequence[str]) -> tuple[object, str]:
        places = {"user": user_folder(WATCHDOG_FILES[0]), "project": os.path.join(self.config.root, WATCHDOG_FILES[0])}
        if words:
            path = places.get(" ".join(words[1:]) or "project")
            if words[0] != "init" or not path:
                raise UsageProblem("use `advisor configure`, or `advisor configure init [project|user]`")
            if os.path.lexists(path):
                raise Problem(f"{tilde(path)} exists already, and is left as it is")
            write_file(path, read_text(data_path("rules", "watchdog-sample.yml")))
            return {"created": path}, f"Wrote {tilde(path)}."
        files = []
        lines = []
        for path in dict.fromkeys([*places.values(), *self.config.files]):
            exists = os.path.exists(path)
            files.append({"path": path, "exists": exists})
            lines.append(f"{tilde(path)}: {'found' if exists else 'absent'}")
        rows = self.roster_rows()
        data = {"files": files, "advisors": rows, "warnings": self.config.messages}
        return data, "\n".join([*lines, *map(advisor_row_text, rows), *self.warnings_text()])

    def edit(self, path: str, place: YamlPath, value: str | bool) -> None:
        """Set one value in a YAML file. A file that the user trusted stays trusted through their own change."""
        trusted = self.config.trusts(path)
        stand_in = None if os.path.exists(path) else ""  # a missing file is read as an empty one
        changed = parse_file(path, lambda text: yaml_set(text, place, value), stand_in)
        write_file(path, changed)
        if trusted:
            add_trust(self.config.root, {path: digest(changed)})

    def setup(self, words: Sequence[str]) -> tuple[object, str]:
        if len(words) > 1 or not re.fullmatch(r"inherit|[^\s/]+/\S+", words[0]):
            raise UsageProblem(
                "name the model as provider/model, with :level if you like", "`opencode models` lists them."
            )
        paths = list(map(user_folder, WATCHDOG_FILES))
        path = next(filter(os.path.exists, reversed(paths)), paths[0])  # the one that is read last wins
        self.edit(path, ("modelRoles", "advisor"), words[0])
        text = f"The advisor's model is now {words[0]}, in {tilde(path)}."
        for advisor in AdvisorSettings(self.config.directory).roster:
            if advisor.enabled and advisor.models != model_names(words[0]):
                text += f"\n{advisor.name} keeps {','.join(advisor.models)}, from {tilde(advisor.model_file)}."
        return {"model": words[0], "file": path}, text

    def enable(self, name: str, on: bool) -> tuple[object, str]:
        entry = self.config.entries.get(slug(name))
        if not entry:
            names = [each.values["name"] for each in self.config.entries.values()]
            raise Problem(
                f"no roster has an advisor {name}{did_you_mean(name, names)}", "`advisor off` switches them all off."
            )
        self.edit(entry.file, ("advisors", entry.position, "enabled"), on)
        data = {"name": entry.values["name"], "enabled": on, "file": entry.file}
        return data, f"{data['name']} is {'enabled' if on else 'disabled'}, in {tilde(entry.file)}."


def declare_advisor_verb(verb: str) -> None:
    """Declare the subcommand `advisor VERB`."""

    def run(options: argparse.Namespace) -> None:
        conversation = options.session or ""
        if not conversation and verb in ("status", "dump", "inbox"):
            conversation = latest_conversation(Store(), project_root("."))
        scope = switch_scope(options.session) if verb in (*ADVISOR_SWITCHES, "reset") else ""
        data, text = AdvisorCommands(".", conversation, scope).run(verb, getattr(options, "words", ()))
        show(options, data, lambda: text)

    run.__doc__ = ADVISOR_VERBS[verb]
    words = []
    if verb in ADVISOR_WORDS:
        words.append(argument("words", ADVISOR_WORDS[verb], nargs="*", metavar="WORD"))
    command(f"advisor {verb}", f"advisor {verb}{ADVISOR_EXAMPLES.get(verb, '')}", *words, SESSION, FORMAT)(run)


for _verb in ADVISOR_VERBS:
    declare_advisor_verb(_verb)


# ---- Running an advisor, and delivering its notes --------------------------------------------------------------------

ADVISOR_HOLD_SECONDS = 30  # how long "ended" waits for a review
KEPT_ASIDES = 20
AdvisorStatus = Literal["halted", "quota_paused", "paused", "reviewing", "failing", "never_advises", "idle"]


class AdvisorState:
    """What all the advisors of one conversation share.

    `AdvisorTool` keeps the advisors and the switches up to date. Each `NoteDelivery` adds asides, cards and immunity.
    """

    def __init__(self) -> None:
        self.advisors: dict[tuple[str, str], RunningAdvisor] = {}  # by session and advisor
        self.asides: dict[str, list[Note]] = defaultdict(list)  # by session, for its next model call
        self.waiting: set[str] = set()  # sessions whose next model call waits for us
        self.immunity: Counter[str] = Counter()  # by session: the steps left in which a concern is only an aside
        self.cards: deque[Note] = deque(maxlen=3)  # the notes that the panel shows
        self.was_off = False  # when the switches were last read
        self.paused = False
        self.reset: object = None  # the mark of the last `advisor reset` that was acted on
        self.saved: list[Json] = []  # the status rows as the store has them

    def watching(self, session: str) -> list[RunningAdvisor]:
        """List the advisors at work on one session."""
        return [running for (key, _), running in self.advisors.items() if key == session]


class NoteDelivery:
    """Takes one advisor's notes to where `route_note` sends them, and files each in the inbox."""

    def __init__(
        self, assignment: Assignment, shared: AdvisorState, notes: NoteBook, config: Reloading[AdvisorSettings]
    ) -> None:
        self.assignment = assignment
        self.project = assignment.project
        self.shared = shared
        self.notes = notes
        self.config = config

    def circumstances(self, mid_run: bool) -> Circumstances:
        config = self.config.value
        conversation, session = self.assignment.conversation, self.assignment.session
        is_budget_spent = conversation.steers["advisor"] >= config["advisor.maxSteersPerPrompt"]
        is_reachable = self.assignment.is_root or session.busy  # a subagent that has ended cannot be woken
        return Circumstances(
            mid_run=mid_run,
            busy=session.busy,
            silenced=bool(conversation.user_stop) or is_budget_spent or not is_reachable,
            immune=self.shared.immunity[session.info.id] > 0,
            planning=session.info.agent == "plan",
            continue_severity=config["advisor.continueSeverity"],
        )

    def deliver(self, notes: Sequence[Note], mid_run: bool) -> None:
        """Route each note, and then hold it, keep it as an aside, show it as a card, or steer the agent with it."""
        session = self.assignment.session.info.id
        circumstances = self.circumstances(mid_run)
        routes: dict[NoteRoute, list[Note]] = defaultdict(list)
        for note in notes:
            routes[route_note(note.severity, circumstances)].append(note)
        self.notes.held += routes["held"]
        riding = routes["aside"]
        if session in self.shared.waiting:  # that model call is already put together, and would miss an injection
            riding = riding + routes["inject"]
        if riding:
            self.shared.asides[session] = (self.shared.asides[session] + riding)[-KEPT_ASIDES:]
        self.file(routes["aside"], "aside")
        self.file(routes["card"], "card")
        if routes["inject"] or routes["wake"]:
            self.project.tasks.spawn(self.steer(routes["inject"] + routes["wake"]))
        self.project.changed(self.assignment.conversation)

    async def steer(self, notes: Sequence[Note]) -> None:
        """Send notes to the agent. If they are refused on the way, the user gets them as cards."""
        config = self.config.value
        conversation, session = self.assignment.conversation, self.assignment.session
        route: NoteRoute = "inject" if session.busy else "wake"
        prompts = conversation.prompts

        def still_due() -> bool:
            reachable = session.busy or (self.assignment.is_root and conversation.prompts == prompts)
            return reachable and session.info.agent != "plan" and self.project.is_on("advisor", conversation)

        text = advice_text(notes, config["advisor.explainToPrimary"])
        steer = Steer("advisor", config["advisor.maxSteersPerPrompt"], text, True, still_due)
        refusal = await self.project.steering.send(conversation, session, steer)
        if not refusal:  # the step that is under way does not count
            self.shared.immunity[session.info.id] = config["advisor.immuneTurns"] + 1
        self.file(notes, "card" if refusal else route)
        self.project.changed(conversation)

    def withdraw(self, note: Note) -> None:
        """Drop a held note that the advisor did not raise again, and record that in the inbox."""
        self.notes.dropped["it no longer held when the agent stopped"] += 1
        self.put_in_inbox(note, "withdrawn")

    def put_in_inbox(self, note: Note, route: NoteRoute) -> None:
        self.assignment.log("note", json.dumps({"severity": note.severity, "note": note.text, "route": route}))

    def file(self, notes: Sequence[Note], route: NoteRoute) -> None:
        """Put delivered notes in the inbox, and show the cards."""
        for note in notes:
            self.notes.routed[route] += 1
            self.put_in_inbox(note, route)
        if route == "card":
            self.shared.cards.extend(notes)
        if notes and route != "aside" and self.config.value["advisor.toast"]:
            worst = max(notes, key=lambda note: SEVERITIES.index(note.severity))
            tone: ToastTone = "info" if worst.severity == "nit" else "warning"
            self.project.notices.toast(f"Advisor, {worst.severity}: {worst.text}", tone)


class RunningAdvisor:
    """One advisor at work on one session. It decides when a review is due, and runs one at a time.

    It holds the backlog and the task. The advisor tool tells it of each step and stop.
    """

    def __init__(self, assignment: Assignment, shared: AdvisorState, config: Reloading[AdvisorSettings]) -> None:
        self.assignment = assignment
        self.project = assignment.project
        self.conversation = assignment.conversation
        self.session = assignment.session
        self.shared = shared
        self.config = config
        self.notes = NoteBook()
        self.transcript = Transcript(
            assignment.project.host, assignment.conversation, assignment.session, shared.was_off
        )
        self.chat = AdvisorChat(assignment, self.transcript, self.notes)
        self.delivery = NoteDelivery(assignment, shared, self.notes, config)
        self.task: asyncio.Task[None] | None = None
        self.stuck: Literal["halted", "quota_paused"] | None = None  # until `/advisor reset`
        self.failures = 0  # batches in a row that could not be reviewed
        self.occasions = 0  # steps or stops so far, of which every Nth is reviewed
        self.unread_steps = 0
        self.queued = 0  # reviews that are due
        self.reviewing = 0  # those that the present review stands for
        # Its entry in `Conversation.holds`, while it holds back the "ended" alert.
        self.hold = f"advisor {slug(assignment.profile.name)} {assignment.session.info.id}"

    def stop(self) -> None:
        """Cancel any review, empty the backlog and drop the chat. Notes that were being checked are held again."""
        if self.task:
            self.task.cancel()
        self.task = None
        self.queued = self.reviewing = 0
        self.notes.held += self.notes.checking
        self.notes.fresh, self.notes.checking = [], []
        self.chat.start_afresh()

    def reset(self) -> None:
        """Forget every failure. Whatever was waiting to be reviewed still is."""
        backlog = self.backlog
        self.stop()
        self.queued = backlog
        self.stuck = None
        self.failures = 0
        self.chat.error = ""
        self.chat.models = ModelChain()

    @property
    def backlog(self) -> int:
        """How many reviews are due or under way."""
        return self.queued + self.reviewing

    def state_name(self) -> AdvisorStatus:
        if self.stuck:
            return self.stuck
        if self.shared.paused:
            return "paused"
        if self.reviewing:
            return "reviewing"
        if self.failures:
            return "failing"
        if self.chat.prose_answers and not self.chat.calls_to_advise:
            return "never_advises"
        return "idle"

    def status(self) -> Json:
        """Return its row in `advisor status`."""
        chat = self.chat
        profile = self.assignment.profile
        state = self.state_name()
        only_prose = "it answers in prose, and has never called advise" if state == "never_advises" else ""
        return {
            "name": self.assignment.label,
            "subagent": not self.assignment.is_root,
            "state": state,
            "model": chat.model or profile.models[0],
            "fallback": chat.model not in ("", profile.models[0]),
            "modelFile": profile.model_file,
            "contextTokens": chat.current.context_tokens if chat.current else 0,
            "tokens": chat.usage.input + chat.usage.output,
            "cost": chat.usage.cost or 0,
            "made": dict(self.notes.made),
            "delivered": dict(self.notes.routed),
            "dropped": dict(self.notes.dropped),
            "held": len(self.notes.held),
            "problem": chat.error or only_prose,
        }

    def count_occasion(self, mode: Cadence) -> None:
        """A step or a stop has happened. Queue a review if it is of this advisor's kind, and its turn has come."""
        if self.assignment.profile.mode == mode:
            self.occasions += 1
            if self.occasions % self.assignment.profile.interval == 0:
                self.queued += 1

    def on_step(self, goes_on: bool) -> None:
        """Count a finished step, and start any review that is due if the agent goes on."""
        self.unread_steps += 1
        self.count_occasion("turn")
        if goes_on:  # the last step is reviewed once the agent has really stopped
            self.start()

    def on_stop(self) -> None:
        """The agent has stopped: start any review that is due, or that the held notes need."""
        if self.session.answered:
            self.count_occasion("agent-end")
        if self.notes.held:
            self.queued = max(self.queued, 1)
        self.start()
        if not self.task:
            self.release_unchecked()

    def start(self) -> None:
        """Begin the review that is due, if any. One that may yet wake the agent holds back the "ended" alert."""
        if self.queued and not (self.task or self.stuck or self.shared.paused):
            self.task = self.project.tasks.spawn(self.work())
        may_wake = self.task and self.assignment.is_root and not self.session.busy
        if may_wake and self.hold not in self.conversation.holds:
            self.conversation.holds.add(self.hold)
            self.project.tasks.spawn(self.end_hold())

    async def end_hold(self) -> None:
        """Release the "ended" alert once the review is over, or has taken too long."""
        await self.project.tasks.until(lambda: not self.task, ADVISOR_HOLD_SECONDS)
        self.conversation.holds.discard(self.hold)
        self.project.changed(self.conversation)

    @property
    def nears_limit(self) -> bool:
        """Whether syncBacklog may soon make the agent wait, which may take a step before the relay hears of it."""
        limit = self.assignment.profile.backlog
        if limit == "off":
            return False
        return limit == "strict" or self.backlog + 2 >= int(limit)

    def is_behind(self, patience_left: bool) -> bool:
        """Whether syncBacklog makes the agent wait. A failure, a pause or an interrupt ends the wait."""
        limit = self.assignment.profile.backlog
        if limit == "off" or not self.task or self.chat.error or self.shared.paused or self.session.interrupted:
            return False
        if limit == "strict":
            return self.backlog > 0
        return self.backlog >= int(limit) and patience_left

    async def is_over_budget(self, config: AdvisorSettings) -> bool:
        """Whether the conversation's advisors together have reached maxCostPerConversation."""
        ceiling = config["advisor.maxCostPerConversation"]
        if ceiling == UNLIMITED:
            return False
        spent = sum(running.chat.usage.cost or 0 for running in self.shared.advisors.values())
        with contextlib.suppress(StoreProblem):  # the store also knows what was spent before a restart
            totals = await in_thread(lambda: Store().totals(self.conversation.id))
            spent = max(spent, totals["advisor_cost"])
        return bool(spent >= ceiling)

    async def work(self) -> None:
        """Review until nothing is due. Whatever has queued up meanwhile is one review."""
        try:
            while self.queued and not self.stuck and not self.shared.paused:
                config = self.config.get()
                self.reviewing, self.queued = self.queued, 0
                if await self.is_over_budget(config):
                    self.chat.error = "maxCostPerConversation is reached, so nothing more is reviewed"
                    self.project.notices.warn_of([f"Advisor: {self.chat.error}."])
                    break
                await self.review_once(config)
                if self.notes.held and not self.session.busy:
                    self.queued = max(self.queued, 1)
        except HostProblem as problem:
            self.chat.error = f"the transcript could not be read: {problem}"
        finally:
            if self.task is asyncio.current_task():
                self.task = None
                self.reviewing = 0
                if not self.session.busy:
                    self.release_unchecked()
                    if not self.assignment.is_root:
                        self.chat.start_afresh()
            self.project.changed(self.conversation)

    async def review_once(self, config: AdvisorSettings) -> None:
        """Read what is new, have it reviewed, and deliver the notes."""
        notes = self.notes
        steps, self.unread_steps = self.unread_steps, 0
        self.project.changed(self.conversation)
        batch = await self.transcript.read(config, steps, is_primed=bool(self.chat.current))
        if not batch:
            if not self.session.busy:  # nothing has happened since the held notes were made, so they stand
                self.delivery.deliver(notes.take_held(), mid_run=False)
            return
        if not batch.mid_run or not self.session.busy:
            notes.checking = notes.take_held()
        result = await self.chat.review(batch, config)
        if result == "read":
            self.failures = 0
            for note in itertools.filterfalse(notes.is_raised_again, notes.checking):
                self.delivery.withdraw(note)
        else:
            self.give_up(steps, result == "out of quota", config)
        if result != "out of quota":
            self.transcript.mark_read(batch)
        fresh = notes.fresh
        mid_run = batch.mid_run and not notes.checking  # notes that were just checked must not be held again
        notes.fresh, notes.checking = [], []
        self.reviewing = 0
        self.delivery.deliver(fresh, mid_run)

    def give_up(self, steps: int, out_of_quota: bool, config: AdvisorSettings) -> None:
        """Deal with a batch that could not be reviewed.

        For want of quota it is kept; else it is dropped, and counted.
        """
        self.delivery.file(self.notes.checking, "card")
        if out_of_quota:
            self.stuck = "quota_paused"
            self.queued += 1
            self.unread_steps += steps
        else:
            self.failures += 1
            if self.failures >= config["advisor.maxConsecutiveFailures"]:
                self.stuck = "halted"
        if self.stuck:
            text = f"The advisor {self.assignment.label} is {self.stuck} until `/advisor reset`: {self.chat.error}"
            self.project.notices.toast(text, "warning")

    def release_unchecked(self) -> None:
        """Show the held notes as cards. One that could not be checked may not wake the agent."""
        self.delivery.file(self.notes.take_held(), "card")


# ---- The advisor tool ------------------------------------------------------------------------------------------------

SYNC_SECONDS = 30  # how long a model call waits for an advisor that is behind, unless syncBacklog is "strict"
SEVERITY_TONES: dict[str, Tone] = dict(zip(SEVERITIES, ("muted", "warning", "error")))


class AdvisorTool(Tool[AdvisorState]):
    """Runs a `RunningAdvisor` for each session and active profile, and tells each of the agent's steps and stops.

    It holds the settings, which are read again when a file changes, and an `AdvisorState` for each conversation.
    """

    slash_commands = {"advisor": "Advisor: On or off; or status, inbox, dump, configure, setup, pause, reset"}

    def __init__(self, project: Project) -> None:
        super().__init__(project)
        self.config = Reloading(lambda stamps: AdvisorSettings(self.host.directory, stamps))
        self.subagents: dict[tuple[AdvisorSettings, str], list[AdvisorProfile]] = {}  # rosters, by settings and agent
        self.hooked: set[str] = set()  # the conversations that need the hook before each model call

    def new_state(self) -> AdvisorState:
        return AdvisorState()

    def roster(self, conversation: Conversation, session: Session) -> dict[str, AdvisorProfile]:
        """Return the profiles that should be at work on a session, by slug."""
        config = self.config.get()
        roster = config.roster
        if session is not conversation.root:
            key = (config, session.info.agent)
            if key not in self.subagents:
                # Drop the rosters that were made from earlier settings.
                self.subagents = {known: value for known, value in self.subagents.items() if known[0] is config}
                self.subagents[key] = config.for_subagent(session.info.agent, self.host.major)
            roster = self.subagents[key]
        if not config["advisor.enabled"]:
            return {}
        return {slug(advisor.name): advisor for advisor in roster if not advisor.inactive}

    def refresh(self, conversation: Conversation, session: Session) -> list[RunningAdvisor]:
        """Bring a session's running advisors into line with the files and the switches, and return them."""
        state = self.state(conversation)
        wanted = self.roster(conversation, session)
        if not wanted and not state.advisors:
            return []
        choices = choices_in_force(self.project.root, conversation.id)
        on = choices.get("advisor", True)
        state.paused = choices.get("advisorPaused", False)
        for (watched, name), running in list(state.advisors.items()):
            advisor = wanted.get(name) if watched == session.info.id else running.assignment.profile
            if not on or not advisor:
                state.advisors.pop((watched, name)).stop()
                continue
            if choices.get("advisorReset") != state.reset or advisor.models != running.assignment.profile.models:
                running.reset()
            running.assignment.profile = advisor
        for name, advisor in wanted.items():
            if on and (session.info.id, name) not in state.advisors:
                assignment = Assignment(self.project, conversation, session, advisor)
                state.advisors[session.info.id, name] = RunningAdvisor(assignment, state, self.config)
        if not on:
            state.asides.clear()
        state.was_off = not on
        state.reset = choices.get("advisorReset")
        return state.watching(session.info.id)

    def on_event(self, conversation: Conversation, event: Event) -> None:
        state = self.state(conversation)
        session = conversation.sessions[event.session]
        is_root = session is conversation.root
        if event.kind == "prompt" and is_root:
            state.cards.clear()
            self.refresh(conversation, session)
            self.project.notices.warn_of(self.config.get().messages)
        elif event.kind in ("deleted", "moved") or (event.kind == "compacting" and not event.flag):
            affected = state.advisors.values() if is_root else state.watching(event.session)
            for running in affected:
                running.stop()
                running.notes.spoken.clear()
        elif event.kind == "step" and not state.watching(event.session):
            self.refresh(conversation, session)  # so that syncBacklog holds from the first step on
        elif event.kind == "stepped":
            if state.immunity[event.session]:
                state.immunity[event.session] -= 1
            for running in self.refresh(conversation, session):
                running.on_step(goes_on=event.text == "tool-calls")
        elif event.kind == "ended":
            for running in self.refresh(conversation, session):
                running.on_stop()
            state.cards.extend(state.asides.pop(event.session, []))  # no call is left for them to ride on

    def on_change(self, conversation: Conversation) -> None:
        """Ask for the hook only while it has work, stop the advisors of sessions that are gone, and save the status."""
        state = self.state(conversation)
        has_work = any(state.asides.values()) or any(running.nears_limit for running in state.advisors.values())
        if has_work and self.project.conversations.has(conversation):
            self.hooked.add(conversation.id)
        else:
            self.hooked.discard(conversation.id)
        self.project.want_hook("context", bool(self.hooked))
        if state.advisors and self.project.conversations.has(conversation):
            for session, name in list(state.advisors):
                if session not in conversation.sessions:
                    state.advisors.pop((session, name)).stop()
            rows = [running.status() for running in state.advisors.values()]
            if rows != state.saved:
                state.saved = rows
                self.project.rows.save(conversation, advisors=json.dumps(rows))

    async def on_hook(self, conversation: Conversation, name: str, data: Json) -> object:
        """Before each model call: wait for the advisor if syncBacklog asks, and hand over the asides."""
        if name != "context":
            return None
        state = self.state(conversation)
        session = data["session"]
        deadline = time.monotonic() + SYNC_SECONDS

        def caught_up() -> bool:
            return not any(running.is_behind(time.monotonic() < deadline) for running in state.watching(session))

        if self.host.hook_overtakes_step and any(running.nears_limit for running in state.watching(session)):
            watched = conversation.sessions[session]
            await self.tasks.until(lambda: not watched.in_step, 0.2)
        state.waiting.add(session)
        try:
            while not await self.tasks.until(caught_up, 0.4):
                self.host.link.send({"type": "wait", "id": data["hook"]})  # or the relay would stop waiting
        finally:
            state.waiting.discard(session)
        notes = state.asides.pop(session, [])
        if not notes:
            return None
        return advice_text(notes, self.config.value["advisor.explainToPrimary"]).replace("\f", "\n\n")

    async def on_action(self, conversation: Conversation | None, action: str, argument: str, viewer: str) -> None:
        """Carry out /advisor. Without a verb it switches the advisor on or off, or else shows the status."""
        if action != "advisor":
            return
        if conversation and not argument:
            argument = "off" if self.project.is_on("advisor", conversation) else "on"
        verb, *words = argument.split() or ["status"]
        if verb in (*ADVISOR_SWITCHES, "reset"):
            needs_conversation(conversation)
        if verb == "setup" and words:
            (await self.host.catalog()).find_or_usual(words[0])
        root = conversation.id if conversation else ""
        await in_thread(self.project.recorder.flush)
        _, text = await in_thread(lambda: AdvisorCommands(self.host.directory, root, root).run(verb, words))
        if conversation:
            for running in self.refresh(conversation, conversation.root):
                running.start()
            self.project.changed(conversation)
        if "\n" in text or verb in ("inbox", "dump"):
            self.project.panel.dialog(viewer, f"Advisor: {verb}", text_lines(head_and_tail(text, 40000)))
        else:
            self.project.notices.toast(text)

    def view(self, conversation: Conversation) -> View:
        """Draw the cards in the sidebar, and the newest of them in the strip."""
        sidebar: list[Line] = []
        strip: Line = ()
        for note in self.state(conversation).cards:
            heading = [Span("Advisor ", bold=True), Span(note.severity, SEVERITY_TONES[note.severity], True)]
            sidebar += [[*heading, Span(" " + one_line(note.advisor, 30), "muted")], *markdown_lines(note.text)]
            strip = [*heading, Span(" " + one_line(note.text), "muted")]
        return View(sidebar, strip)

    async def close(self) -> None:
        states = (self.state(conversation) for conversation in self.project.conversations.by_root.values())
        chats = [running.chat.current for state in states for running in state.advisors.values()]
        await asyncio.gather(*(chat.forget() for chat in chats if chat))


register_tool("advisor", relay_listeners=[AdvisorTool])  # its settings are in WATCHDOG.yml


# ======================================================================================================================
# Part: Audit
#
# `build_audit` reads the `History` of answers, groups the approved patterns into `Candidate`s, and has a `RuleFinder`
# write each into a `Draft` of the configuration. It also checks the rules that the user already has.
#
# What must stay true: it changes no configuration; it runs from the lone file, with no data folder; a suggestion is
# proved on the draft to take effect, to override no denial, and to allow nothing that was rejected; a rule for every
# project needs answers from several.
# ======================================================================================================================


# ---- The audit's sources ---------------------------------------------------------------------------------------------

RESPONSES = ("once", "always", "reject")
SIDECAR = "sidecar:"  # day files name no project, so their entries are filed under their folder
BATCH_CHARACTERS = 20000  # of JSON that is parsed at once


class Answers(NamedTuple):
    """A group of requests, each of which the person answered `once`, `always` and `reject` times in those ways."""

    agent: str
    permission: str
    once: int
    always: int
    reject: int
    last: int  # the time of a rejected request's last answer
    requests: str  # the patterns of each as a line of JSON, which takes a fifth of the memory of lists
    project: str = ""  # its root, or the folder of the day files that it came from

    def batches(self) -> Iterator[list[list[str]]]:
        """Yield the requests, each as its list of patterns, a batch at a time so that few are in memory at once."""
        start = 0
        while start < len(self.requests):
            end = self.requests.find("\n", start + BATCH_CHARACTERS)
            if end < 0:
                end = len(self.requests)
            yield json.loads("[" + self.requests[start:end].replace("\n", ",") + "]")
            start = end + 1

    def patterns(self) -> Iterator[str]:
        """Yield each pattern, once for each request that has it."""
        requests = itertools.chain.from_iterable(self.batches())
        if '", "' in self.requests:  # only a request with several patterns can repeat one, and sets are costly
            return itertools.chain.from_iterable(map(set, requests))
        return itertools.chain.from_iterable(requests)


class History(NamedTuple):
    """The answers that an audit works from, and where they came from."""

    answers: list[Answers]
    days: dict[int, list[int]]  # for each day, how many prompts the human and the reviewer answered
    rejections: list[Answers]  # of any age and project: a suggestion is proved against them all
    source: Literal["log", "inferred", "none", "day files"]  # the last when the log is unavailable


def default_sidecar() -> str:
    """Return the folder in which the opencode-permission-log plugin keeps its day files, one for each day."""
    return xdg("data", "opencode", "storage", "plugin", "opencode-permission-log")


def parse_day_file(text: str) -> list[Json]:
    data = parse_json_object(text)
    if data.get("version") != 1 or not isinstance(data.get("entries"), list):
        raise FormatProblem("not a version 1 day file" if data else "empty")
    return cast("list[Json]", data["entries"])


def day_file_row(entry: Any) -> tuple[int, str, str, str, str] | None:
    """Return an entry's time, session, permission, patterns and response, or None if it cannot be read."""
    try:
        patterns = entry["patterns"]
        if isinstance(patterns, str):
            patterns = [patterns]
        at = parse_time(entry["timestamp"])
        permission = neutral_name(entry["permission"])
        if at < 0 or entry["response"] not in RESPONSES:
            return None
        if not isinstance(patterns, list) or not permission.isprintable():
            return None
        session = str(storable(entry.get("sessionID") or ""))
        return at, session, permission, json.dumps(list(map(redact, patterns))), entry["response"]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        return None


def import_day_file(store: Store, path: str, seen: str) -> str:
    """Add the entries that neither an earlier import nor our own log holds. Return what is wrong with the file."""
    rows = []
    note = ""
    try:
        entries = parse_file(path, parse_day_file)
        rows = list(filter(None, map(day_file_row, entries)))
        if len(rows) < len(entries):
            note = f"Skipped {len(entries) - len(rows)} of the entries in {tilde(path)}, as they cannot be read"
    except FormatProblem as problem:
        note = f"Skipped a damaged day file: {problem}"
    except OSError as error:
        return f"Skipped a day file: {explain(error)}"
    source = storable(SIDECAR + os.path.dirname(path))
    fields = "at, session, permission, patterns, response"
    with store.transaction() as connection:  # it writes first, so that two audits take turns
        connection.execute("INSERT OR REPLACE INTO imports VALUES (?, ?, ?)", (storable(path), seen, storable(note)))
        new_rows = Counter(rows)
        if rows:
            # Only the rows of our own log have an id.
            query = f"SELECT {fields} FROM requests WHERE at BETWEEN ? AND ? AND (project = ? OR id NOT NULL)"
            earliest, latest = min(rows)[0], max(rows)[0]
            new_rows -= Counter(connection.execute(query, (earliest, latest, source)))
        connection.executemany(
            f"INSERT INTO requests ({fields}, project, agent, always, by) VALUES (?, ?, ?, ?, ?, ?, '', '[]', 'human')",
            ((*row, source) for row in new_rows.elements()),
        )
    return note


def import_day_files(store: Store, folder: str) -> list[str]:
    """Bring in the files that have changed, and return a note for each damaged one."""
    known = {(path, seen): note for path, seen, note in store.rows("SELECT path, stamp, note FROM imports")}
    if not os.path.isdir(folder):
        return []
    notes = []
    for name in sorted(os.listdir(folder)):
        if name.endswith(".json"):
            path = f"{folder}/{name}"
            seen = str(stamp(path))
            note = known.get((storable(path), seen))
            if note is None:
                note = import_day_file(store, path, seen)
            notes.append(note)
    return list(filter(None, notes))


def project_filter(root: str | None, sidecar: str = "") -> tuple[str, list[object]]:
    """Return an SQL condition, with its values, for the rows of one project, or of all if `root` is None.

    The rows that were imported from the day files in `sidecar` are included, and those of other such folders are not.
    """
    if root is None:
        return f"(project = ? OR project NOT LIKE '{SIDECAR}%')", [storable(SIDECAR + sidecar)]
    return "project IN (?, ?)", [storable(root), storable(SIDECAR + sidecar)]


def stored_answers(store: Store, source: str, where: str, values: Sequence[object]) -> list[Answers]:
    """Read the answers from `source`, a table or a query, in groups that were answered alike.

    Most requests were approved just once. They have their own query, as they need no sorting to be gathered.
    """
    select = (
        "SELECT coalesce(nullif(agent, ''), 'build'), permission, once, always, reject, last * (reject > 0), "
        f"group_concat(patterns, char(10)), project FROM {source} WHERE {where}"
    )
    rows = store.rows(f"{select} AND NOT {NOT_JUST_ONCE} GROUP BY project, agent, permission", *values)
    # The others are grouped by the first six columns: the agent, the permission, the three counts and the time.
    rows += store.rows(f"{select} AND {NOT_JUST_ONCE} GROUP BY 1, 2, 3, 4, 5, 6, project", *values)
    return list(map(Answers._make, rows))


def stored_history(store: Store, root: str | None, sidecar: str, since: int) -> History:
    """Read from our log the history of one project, or of all if `root` is None, from the time `since` on."""
    where, values = project_filter(root, sidecar)
    answers, days = "answers", "days"  # the tables of running sums, or else queries with the same columns
    if since:  # the running sums cannot be cut at a time
        recent = f"FROM requests WHERE at >= {since} AND by"
        responses = ", ".join(f"response = '{each}' AS {each}" for each in RESPONSES)
        answers = f"(SELECT project, agent, permission, patterns, {responses}, at AS last {recent} = 'human')"
        days = (
            f"(SELECT project, at / {DAY_MS} AS day, by = 'human' AS human, by = 'reviewer' AS ours {recent} NOT NULL)"
        )
    counts = store.rows(f"SELECT day, sum(human), sum(ours) FROM {days} WHERE {where} GROUP BY 1", *values)
    anywhere, anywhere_values = project_filter(None, sidecar)
    rejections = store.rows(
        "SELECT coalesce(nullif(agent, ''), 'build'), permission, 0, 0, 1, 0, group_concat(patterns, char(10)), '' "
        f"FROM answers INDEXED BY unusual WHERE {NOT_JUST_ONCE} AND reject > 0 AND {anywhere} GROUP BY 1, 2",
        *anywhere_values,
    )
    logged = store.rows(f"SELECT 1 FROM days WHERE {where} AND human + ours > 0 LIMIT 1", *values)
    return History(
        answers=stored_answers(store, answers, where, values),
        days={day: [human, ours] for day, human, ours in counts if human or ours},
        rejections=list(map(Answers._make, rejections)),
        source="log" if logged else "none",
    )


def inferred_history(config: HostConfig, root: str | None, since: int, notes: list[str]) -> History:
    """Guess a history from the tool calls in OpenCode's database, for a user who has no log yet.

    A call that ran, and that today's rules would ask about, is taken as approved once.
    """
    history = History([], {}, [], "inferred")
    root_of = functools.cache(project_root)
    with host_database(notes) as connection:
        for call in past_calls(connection):
            wanted = call.at >= since and (root is None or inside(call.directory, root))
            if not call.rejected and not (wanted and call.completed):
                continue
            patterns = list(map(redact, inferred_patterns(call)))
            once, reject = (0, 1) if call.rejected else (1, 0)
            project = root_of(call.directory)
            answer = Answers(call.agent, call.permission, once, 0, reject, call.at, json.dumps(patterns), project)
            rules = config.ruleset(call.agent)
            asked = any(rules.decide(call.permission, each).action == "ask" for each in patterns)
            if call.rejected:
                history.rejections.append(answer)
            if wanted and (call.rejected or asked):
                history.answers.append(answer)
                day_counts = history.days.setdefault(call.at // DAY_MS, [0, 0])
                day_counts[0] += 1  # the human's
    return history


PROJECT = argument("--project", "the project's folder", default=".", metavar="DIR")
SINCE = argument(
    "--since", "only from this age or date on, such as 30d", type=parse_age_or_date, default=0, metavar="WHEN"
)
ALL_PROJECTS = switch("--all-projects", "the answers given in every project")


def project_folder(options: argparse.Namespace) -> str:
    if not os.path.isdir(options.project):
        raise UsageProblem(f"--project {options.project} is not a folder")
    return os.path.realpath(str(options.project))


def chosen_root(options: argparse.Namespace) -> str | None:
    """Return the root of the project to audit, or None for --all-projects."""
    root = project_root(project_folder(options))
    return None if options.all_projects else root


def logged_requests(options: argparse.Namespace) -> list[Json]:
    """Return the logged requests that the options select, the oldest first."""
    where, values = project_filter(chosen_root(options))
    fields = "id, at, project, session, agent, permission, patterns, always, response, by"
    rows = Store().records(
        f"SELECT {fields} FROM requests WHERE at >= ? AND {where} ORDER BY at, rowid", options.since, *values
    )
    for row in rows:
        row.update(time=iso_time(row.pop("at")), patterns=json.loads(row["patterns"]), always=json.loads(row["always"]))
    return rows


@command("audit log", "audit log --since 7d", PROJECT, SINCE, ALL_PROJECTS, FORMAT)
def audit_log_command(options: argparse.Namespace) -> None:
    """Print each permission request, its answer, and who gave it."""
    rows = logged_requests(options)

    def cells(row: Json) -> Sequence[str]:
        when = row["time"][:19].replace("T", " ")  # to the second
        patterns = one_line(" ; ".join(row["patterns"]), 100)
        return when, row["response"] or "unanswered", row["by"] or "", row["permission"], patterns

    show(options, rows, lambda: columns(list(map(cells, rows))) or "No request is logged.")


@command(
    "audit export",
    "audit export --sidecar exported",
    argument("--sidecar", "the folder to write into", required=True, metavar="DIR"),
    PROJECT,
    SINCE,
    ALL_PROJECTS,
    FORMAT,
)
def audit_export_command(options: argparse.Namespace) -> None:
    """Write a human's answers as version 1 day files, keeping the entries that those already hold."""
    rows = [row for row in logged_requests(options) if row["by"] == "human"]
    files = {}
    for date, group in itertools.groupby(rows, lambda row: row["time"][:10]):
        path = os.path.join(options.sidecar, date + ".json")
        entries = parse_file(path, parse_day_file) if os.path.exists(path) else []
        held = Counter(map(day_file_row, entries))
        for row in group:
            entry = {"timestamp": row["time"], "sessionID": row["session"]}
            entry.update({key: row[key] for key in ("permission", "patterns", "response")})
            identity = day_file_row(entry)
            if held[identity] > 0:  # each entry that the file holds accounts for one answer
                held[identity] -= 1
            else:
                entries.append(entry)
        files[path] = {"version": 1, "date": date, "entries": entries}
    for path, content in files.items():
        write_file(path, json.dumps(content, indent=2) + "\n", 0o600)
    summary = f"Exported {counted(len(rows), 'answer')} to {counted(len(files), 'day file')} in {options.sidecar}."
    show(options, {"entries": len(rows), "files": list(files)}, lambda: summary)


# ---- The audit's limits on a rule ------------------------------------------------------------------------------------


class Risk(enum.Enum):
    """What makes a command need a person's eye. The value is how the report says it."""

    RUNS_CODE = "runs any code"
    RUNS_COMMANDS = "runs any other command"
    DELETES = "deletes or overwrites"
    PRINTS_SECRETS = "prints the environment"
    SENDS = "publishes or sends"


class RiskyStart(NamedTuple):
    """The first words of a command, and their risk."""

    words: str
    risk: Risk

    def __str__(self) -> str:
        return f"`{self.words}` {self.risk.value}"


# These tables are here and not in rules/, because the lone file runs the audit. Shells, interpreters and wrappers are
# added to them in `risky_commands`.
RISKY_COMMANDS = {
    Risk.RUNS_CODE: "java, awk, gawk, sed, sqlite3, psql, mysql, go run, go generate, cargo run, dotnet run",
    Risk.RUNS_COMMANDS: "find, fd, docker run, docker exec, kubectl exec, git -c, git rebase, git config",
    Risk.DELETES: "rm, rmdir, unlink, shred, truncate, dd, mv, kill, pkill, killall, git clean, git reset, "
    "git checkout, git restore, git rm, git stash drop, git stash clear, git branch -D, git branch -d, docker rm, "
    "docker rmi, docker system, kubectl delete, terraform destroy",
    Risk.PRINTS_SECRETS: "printenv, set, export, declare",
    Risk.SENDS: "curl, wget, ssh, scp, sftp, rsync, nc, ncat, socat, git push, npm publish, pnpm publish, "
    "yarn publish, cargo publish, twine, docker push, gh api, gh release, gh gist, gh pr create, gh pr merge, "
    "gh pr comment, kubectl apply, terraform apply, aws, gcloud, az",
}
# The commands for which a rule with a wildcard may be suggested. Each, with any arguments, makes one family.
WILDCARD_COMMANDS = frozenset(
    "ls, wc, pwd, which, stat, file, du, df, mkdir, pytest, tox, ruff check, ruff format, mypy, pyright, black, "
    "flake8, pylint, eslint, prettier, biome, tsc, jest, vitest, rspec, rubocop, phpunit, ctest, shellcheck, gofmt, "
    "golangci-lint run, git status, git diff, git log, git show, git blame, git add, git commit, git rev-parse, "
    "git merge-base, git ls-files, git stash list, go test, go build, go vet, go fmt, go list, go doc, go mod tidy, "
    "cargo test, cargo build, cargo check, cargo clippy, cargo fmt, cargo doc, cargo nextest, npm test, npm ls, "
    "pnpm test, yarn test, bun test, deno test, dotnet test, dotnet build, swift test, swift build, mix test, "
    "zig build, zig test, pip list, pip show, gh pr view, gh pr list, gh pr diff, gh pr checks, gh pr status, "
    "gh issue view, gh issue list, gh run view, gh run list, docker ps, docker images, docker logs, "
    "terraform validate, terraform fmt".split(", ")
)
# With the name of a task, as in `npm run lint`, each of these makes a family too. That does not hold for make and its
# like, where a further argument is a further task.
TASK_RUNNERS = frozenset(("npm run", "pnpm run", "yarn run", "bun run", "mise run"))
# A task whose name holds one of these words, such as db:reset, gets no wildcard.
RISKY_TASK = regex(
    r"deploy|publish|release|push|upload|send|clean|delete|destroy|drop|reset|remove|prune|purge|migrate|install|exec"
)
# A path with a hidden file or folder in it, or one that may configure OpenCode or the advisor.
HIDDEN_OR_OURS = regex(r"(?:^|/)\.|opencode|WATCHDOG", re.I)
SECRET_SUBJECT = regex(r"secret|credential", re.I)  # as in `kubectl get secret`
# For the other permissions, a family is one site, as in https://docs.rs/, or one top folder, as in src/.
FAMILY_START = {
    "webfetch": regex(r"https://[\w.-]+/"),
    "edit": regex(r"\w[\w.-]*/"),
    "read": regex(r"\w[\w.-]*/"),
}


@functools.cache
def risky_commands() -> dict[str, Risk]:
    """Return the risk of each command, by its first words."""
    risks = dict.fromkeys(sorted(SHELLS | INTERPRETERS), Risk.RUNS_CODE)
    risks.update(dict.fromkeys([*WRAPPERS, *LAUNCHERS], Risk.RUNS_COMMANDS))
    for risk, names in RISKY_COMMANDS.items():
        risks.update(dict.fromkeys(names.split(", "), risk))
    return risks


def command_risk(pattern: str) -> RiskyStart | None:
    """Return the risk of the commands that match a rule's pattern, or None if they are of no risky kind."""
    without_assignments = itertools.dropwhile(lambda word: "=" in word, pattern.split())
    words = [word.rstrip("*") for word in without_assignments]
    if not words:
        return None
    words[0] = program_name(words[0])
    for count in (3, 2, 1):
        start = " ".join(words[:count])
        if start in risky_commands():
            return RiskyStart(start, risky_commands()[start])
    return None


@functools.lru_cache(maxsize=1024)
def command_family(*words: str) -> str:
    """Return the family of a command that starts with these words, such as "git diff ", or "" if it has none."""
    for count in (3, 2, 1):
        head = " ".join(words[:count])
        if head in WILDCARD_COMMANDS:
            return head + " "
        if head in TASK_RUNNERS and len(words) > count:
            task = words[count]
            if re.fullmatch(r"\w[\w:.-]*", task):  # a plain name such as test:unit, and no option
                if RISKY_TASK.search(task):
                    return ""
                return f"{head} {task} "
    return ""


@functools.cache
def family_programs() -> frozenset[str]:
    """Return the programs with which a family of commands can start."""
    return frozenset(name.partition(" ")[0] for name in WILDCARD_COMMANDS | TASK_RUNNERS)


def family(permission: str, pattern: str) -> str:
    """Return the pattern's family: the start that any wildcard for it must keep. With "", it may have no wildcard.

    For example, `git diff --stat` is of the family "git diff ", and an edit of src/app/main.py is of "src/".
    """
    if permission == "bash":
        words = pattern.split(" ", 3)
        if words[0] not in family_programs():  # this spares the cache of `command_family`
            return ""
        return command_family(*words[:3])
    if permission not in FAMILY_START:
        return ""
    found = FAMILY_START[permission].match(pattern)
    return found[0] if found else ""


def decides_family(permission: str, start: str) -> bool:
    """Whether all patterns that start with these whole words or folders are of one family, or all of none."""
    if family(permission, start):
        return True
    if permission != "bash":
        return False
    may_lead_to_a_family = any(f"{name} ".startswith(start) for name in WILDCARD_COMMANDS | TASK_RUNNERS)
    return not may_lead_to_a_family


def names_a_secret_file(pattern: str) -> bool:
    """Whether a word of a rule's pattern is a secret file, or a folder of them, or a wildcard that starts like one."""
    unquoted = re.sub(r"[\"'\\]", "", pattern)
    words = re.findall(r"[\w.~/*+-]+", unquoted)
    # A star is tried as nothing and as a letter, so that both `.env*` and `.ssh/*` count.
    return bool(SECRET_SUBJECT.search(pattern)) or any(
        is_secret_name(word.replace("*", star)) for word in words for star in ("", "x")
    )


def wildcard_objection(permission: str, pattern: str) -> str:
    """Say why this pattern is never suggested, whatever the log says, or return "" if it may be."""
    if permission not in BUILT_IN_PERMISSIONS or permission == "doom_loop":
        return "this permission is never suggested"
    if REDACTED in pattern:
        return "it held a secret, which was redacted"
    if not pattern.strip("*?/ "):
        return "a bare * allows everything"
    if not pattern.isprintable() or len(pattern) > 200 or "{env:" in pattern or "{file:" in pattern:
        return "it cannot be written as a rule"
    is_path = permission not in ("bash", "webfetch")
    if names_a_secret_file(pattern) or (is_path and HIDDEN_OR_OURS.search(pattern)):
        return "it may cover hidden, secret or configuration files"
    start = command_risk(pattern) if permission == "bash" else None
    if start and start.risk is Risk.PRINTS_SECRETS:
        return str(start)
    if permission == "external_directory":
        wide = fixed_start(pattern).count("/") < 3 or covers(pattern, home() + "/x")
        return "it covers a home or a system folder" if wide else ""
    fixed = fixed_start(pattern)
    if fixed == pattern or (fixed.endswith((" ", "/")) and family(permission, fixed)):
        return ""
    if permission == "bash" and (risk := command_risk(pattern)):
        return f"{risk}, so it gets no wildcard"
    return "a wildcard here could allow more than was ever approved"


def runs_anything(rule: Rule) -> str:
    """Say how one of the user's rules lets the agent run code of its choosing, or return "" if it does not."""
    if rule.permission != "bash" or rule.action != "allow" or "*" not in rule.pattern:
        return ""
    if rule.blanket:
        return "every command is allowed"
    if rule.pattern.startswith("*"):
        return "any command can be made to match a leading *"
    fixed = rule.pattern.partition("*")[0].split()
    start = command_risk(rule.pattern)
    running = (Risk.RUNS_CODE, Risk.RUNS_COMMANDS)
    if start and start.risk in running:
        arguments = fixed[len(start.words.split()) :]
        names_a_script = start.risk is Risk.RUNS_CODE and any(not word.startswith("-") for word in arguments)
        return "" if names_a_script else str(start)
    if rule.pattern.rstrip("* ").split() != fixed:  # more follows the first wildcard
        return ""
    for name, risk in risky_commands().items():  # as `git *` includes `git config`
        if risk in running and name.split()[:-1] == fixed:
            return f"it includes `{name}`"
    return ""


def shadowed_rules(rules: Sequence[Rule]) -> dict[int, Rule]:
    """Map the position of each rule that can never match to the later rule that covers it."""
    shadowed = {}
    # The rules seen so far, each with its fixed start. They are filed by permission and by the first character of that
    # start, so that a rule is compared only with the few that could cover it.
    later: dict[str, dict[str, list[tuple[str, Rule]]]] = defaultdict(lambda: defaultdict(list))
    for at, rule in reversed(list(enumerate(rules))):
        start = common_start(rule.pattern)
        names = [name for name in later if name == rule.permission or ("*" in name and covers(name, rule.permission))]
        for name in names:
            for other_start, other in (*later[name][""], *later[name][start[:1]]):
                if start.startswith(other_start) and covers(other.pattern, rule.pattern):
                    shadowed[at] = other
        later[rule.permission][start[:1]].append((start, rule))
    return shadowed


# What can be wrong with a rule that the user has, the gravest first.
RuleProblemKind = Literal["ignored", "arbitrary-code", "shadowed", "never", "absolute", "double-star", "saved"]


def rule_problems(rule: Rule, later: Rule | None, config: HostConfig) -> Iterator[tuple[RuleProblemKind, str]]:
    """Yield the kind of each problem with a rule, and what to tell its author. `later` is a rule that covers it."""
    if later:
        # To repeat a rule, or to override it from another file, is no mistake.
        is_same_pattern = later.permission == rule.permission and later.pattern == rule.pattern
        restated = is_same_pattern and (later.action == rule.action or later.file != rule.file)
        if not restated:
            cover = later.pattern if later.permission == rule.permission else later.permission
            yield "shadowed", f"never matches: the later rule `{cover}` ({later.action}) covers it"
        return
    if never_matches(rule):
        yield "never", "never matches: in this syntax the names are shell and subagent"
    elif meant := permission_meant_by(rule.permission):
        yield "never", f"never matches: OpenCode calls that permission {meant}"
    elif rule.permission == "edit" and rule.pattern.startswith("/"):
        reach = "never matches"
        if config.matches_outside_edits_absolutely:
            reach = "matches no edit inside the project"
        yield "absolute", f"{reach}: edits are matched by their path relative to the project"
    elif rule.pattern.startswith("**/"):
        yield "double-star", "`**/x` misses an x at the top level; `*` crosses folders too"
    elif "**" in rule.pattern:
        yield "double-star", "`**` is no different from `*`, which crosses folders too"
    how = runs_anything(rule)
    if how:
        yield "arbitrary-code", f"allows arbitrary code: {how}"


def check_rules(config: HostConfig, grants: Sequence[Rule]) -> list[Json]:
    """Return a row for each rule or saved grant that may not do what its author meant, the gravest first."""
    problems: list[tuple[Rule, RuleProblemKind, str]] = []
    for agent in ("", *config.agents):
        rules = config.written(agent)
        shadowed = shadowed_rules(rules)
        for at, rule in enumerate(rules):
            for kind, text in rule_problems(rule, shadowed.get(at), config):
                problems.append((rule, kind, text))
    for grant in grants:
        risk = runs_anything(grant)
        if not risk and grant.permission == "bash" and "*" in grant.pattern:
            risk = str(command_risk(grant.pattern) or "")
        text = "is allowed for good, and beats `ask`"
        if risk:
            problems.append((grant, "arbitrary-code", f"{text}: {risk}"))
        else:
            problems.append((grant, "saved", text))
    for path, agent, cause in ignored_rules(config):
        problems.append((Rule("agent", agent, "", path), "ignored", f"runs without rules that you wrote: {cause}"))
    order = get_args(RuleProblemKind)
    rows: list[Json] = []
    for rule, kind, text in problems:
        about = {"permission": rule.permission, "pattern": rule.pattern, "action": rule.action, "file": rule.file}
        rows.append({"kind": kind, **about, "problem": text})
    return sorted(rows, key=lambda row: order.index(row["kind"]))


# ---- The audit's suggestions -----------------------------------------------------------------------------------------

MAX_SUGGESTIONS = 10
FRICTION = 3  # approvals of the same thing that make it worth a rule


class PatternTally(NamedTuple):
    """How one pattern was answered."""

    agent: str  # the one that asked most
    permission: str
    pattern: str
    once: int
    always: int
    reject: int
    last: int  # the time at which it was last rejected


def tally_patterns(answers: Sequence[Answers]) -> list[PatternTally]:
    """Add up the answers for each pattern.

    The many patterns of built-in tools that were only approved once or twice are left out.
    """
    # By permission and agent, how often each pattern was answered "once". Most answers are, so these are kept cheaply.
    once: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    # By permission and pattern, the other answers as [agent, always, reject, last].
    others: dict[str, dict[str, list[Any]]] = defaultdict(dict)
    for answer in answers:
        counts = once[answer.permission][answer.agent]
        rows = others[answer.permission]
        if answer.once == 1:
            counts.update(answer.patterns())
        elif answer.once:
            for pattern in answer.patterns():
                counts[pattern] = counts.get(pattern, 0) + answer.once
        if answer.always or answer.reject:
            for pattern in answer.patterns():
                agent, always, reject, last = rows.get(pattern) or (answer.agent, 0, 0, 0)
                rows[pattern] = [agent, always + answer.always, reject + answer.reject, max(last, answer.last)]
    tallies = []
    for permission, by_agent in once.items():
        busiest, *rest = sorted(by_agent, key=lambda agent: -len(by_agent[agent]))
        total = by_agent[busiest]  # the smaller counters are added to the largest, which saves copying it
        askers = {}  # the agent that asked most for a pattern, where that is not the busiest
        for agent in rest:
            askers.update({text: agent for text, count in by_agent[agent].items() if count > total.get(text, 0)})
            total.update(by_agent[agent])
        rows = others[permission]
        least = FRICTION if permission in BUILT_IN_PERMISSIONS else 1
        frequent = {pattern for pattern, count in total.items() if count >= least}
        for pattern in rows.keys() | frequent:
            agent, always, reject, last = rows.get(pattern) or (askers.get(pattern, busiest), 0, 0, 0)
            tallies.append(PatternTally(agent, permission, pattern, total.get(pattern, 0), always, reject, last))
    return tallies


def shared_start(first: str, second: str, mark: str) -> str:
    """Return the whole words or folders, each ended by `mark`, that both texts start with, up to any wildcard."""
    length = 0
    for one, other in zip(first, second):
        if one != other:
            break
        length += 1
    shared = fixed_start(first[:length])
    return shared[: shared.rfind(mark) + 1]


class Candidate:
    """Approved patterns that still ask, and that one rule would cover: a family of them, or just one.

    `SavedPrompts` fills it in while it reads the answers, and `RuleFinder` only reads it.
    """

    # There can be tens of thousands of them.
    __slots__ = ("asked", "head", "highest", "lowest", "permission", "projects", "whole")

    def __init__(self, permission: str, head: str) -> None:
        self.permission = permission
        self.head = head  # the start of the family, which ends in a space or a slash; "" for a single pattern
        self.lowest = self.highest = ""  # the first and last pattern in sorted order: what these two share, all share
        self.asked: dict[tuple[str, Rule], str] = {}  # an example for each agent and rule that asks
        self.projects: tuple[str, ...] = ()  # where it was approved; two are enough to know that they are several
        self.whole: Candidate | None = None  # the family of a single pattern

    def add(self, agent: str, rule: Rule, text: str) -> None:
        """Take in a pattern about which `rule` makes this agent ask."""
        self.asked[agent, rule] = text
        closed = text + self.head[-1:]  # so that `git diff` shares its last word with `git diff src`
        if closed < self.lowest or not self.lowest:
            self.lowest = closed
        if closed > self.highest:
            self.highest = closed

    def note_project(self, project: str) -> None:
        """Record a project in which it was approved, for its family too."""
        if project not in self.projects and len(self.projects) < 2:
            self.projects = (*self.projects, project)
        if self.whole:
            self.whole.note_project(project)

    @property
    def pattern(self) -> str:
        """The narrowest pattern for a rule that covers all that were added."""
        if self.lowest == self.highest:
            return next(iter(self.asked.values()))
        return shared_start(self.lowest, self.highest, self.head[-1]) + "*"


class SavedPrompts:
    """Counts, for each group of candidates, the prompts that only all of them together would have saved.

    A request may have several patterns, and asks until each is allowed. All the work is done when the object is made,
    and `prompts` holds the result.
    """

    def __init__(self, config: HostConfig, answers: Iterable[Answers], tallies: Iterable[PatternTally]) -> None:
        self.config = config
        self.frequent: dict[str, set[str]] = defaultdict(set)  # by permission, the patterns worth a rule of their own
        for tally in tallies:
            if tally.once + tally.always >= FRICTION:
                self.frequent[tally.permission].add(tally.pattern)
        self.candidates: dict[tuple[str, str, str, bool], Candidate] = {}  # keyed as in `candidate`
        self.prompts: dict[tuple[Candidate, ...], int] = defaultdict(int)
        readers = functools.cache(self.reader)
        for answer in answers:
            if (answer.once or answer.always) and answer.permission in BUILT_IN_PERMISSIONS:
                self.count(answer, readers(answer.agent, answer.permission))

    def candidate(self, permission: str, rule: Rule, name: str, is_family: bool) -> Candidate:
        """Return the candidate for a family or a single pattern, made on first use. An agent's own rules get theirs."""
        key = (agent_of(rule), permission, name, is_family)
        if key not in self.candidates:
            self.candidates[key] = Candidate(permission, name if is_family else "")
        return self.candidates[key]

    def reader(self, agent: str, permission: str) -> Callable[[str], Candidate | bool]:
        """Return a cached function that adds a pattern to its candidate, and returns that candidate.

        The function returns True instead if the pattern is allowed already, and False if no rule would help.
        """
        decide = self.config.ruleset(agent).decider(permission)
        frequent = self.frequent[permission]

        @functools.lru_cache(maxsize=1024)
        def family_under(rule: Rule, head: str) -> Candidate | None:
            """Return the family's candidate, or None if the rule singles out a part, which gets no wildcard."""
            if head and covers(rule.pattern, head + "*"):
                return self.candidate(permission, rule, head, is_family=True)
            return None

        def read(text: str) -> Candidate | bool:
            rule = decide(text)
            if rule.action != "ask":
                return rule.action == "allow"
            whole = family_under(rule, family(permission, text))
            if whole:
                whole.add(agent, rule, text)
            if text not in frequent:
                return whole or False
            single = self.candidate(permission, rule, text, is_family=False)
            single.add(agent, rule, text)
            single.whole = whole
            return single

        return functools.lru_cache(maxsize=4096)(read)

    def decided_alike(self, agent: str, permission: str, start: str) -> bool:
        """Whether one rule and one family hold for every pattern that begins with `start`."""
        rules = self.config.ruleset(agent).about(permission)
        wide = start + "*"
        last = next((rule for rule in reversed(rules) if overlap(rule.pattern, wide)), NO_RULE)
        return covers(last.pattern, wide) and decides_family(permission, start)

    def collapse(self, answer: Answers, batch: list[list[str]]) -> None:
        """Save work by replacing, in place, the rare first patterns of a batch with the lowest and highest of them.

        Stored requests come sorted, so most batches start alike, and the two ends can then stand for the rest.
        """
        frequent = self.frequent[answer.permission]
        rare = [patterns for patterns in batch if patterns and patterns[0] not in frequent]
        if len(rare) < 20:  # too few to repay the check
            return
        firsts = [patterns[0] for patterns in rare]
        lowest, highest = min(firsts), max(firsts)
        separator = " " if answer.permission == "bash" else "/"
        start = shared_start(lowest, highest, separator)
        if self.decided_alike(answer.agent, answer.permission, start):
            for patterns in rare:
                patterns[0] = lowest
            rare[firsts.index(highest)][0] = highest

    def count(self, answer: Answers, read: Callable[[str], Candidate | bool]) -> None:
        """Credit each approval in `answer` to the group of candidates that would have saved its prompt."""
        names_a_project = not answer.project.startswith(SIDECAR)
        for batch in answer.batches():
            self.collapse(answer, batch)
            for patterns, count in Counter(map(tuple, batch)).items():
                need: list[Any] = [reading for reading in map(read, patterns) if reading is not True]
                if names_a_project:
                    for candidate in filter(None, need):
                        candidate.note_project(answer.project)
                if False not in need:  # else the request would still ask, whatever rules were added
                    self.prompts[tuple(need)] += count * (answer.once + answer.always)


class Draft(NamedTuple):
    """The configuration as it would be with the suggestions so far."""

    texts: dict[str, str]  # the new text of each file that is changed, by its path
    config: HostConfig


def overrides_a_guard(old: Sequence[Rule], new: Sequence[Rule], pattern: str) -> bool:
    """Whether the rule that allows `pattern` takes anything from a deny, or from an ask for something narrower."""
    allowing = [at for at, rule in enumerate(new) if rule.pattern == pattern and rule.action == "allow"]
    if not allowing:
        return False
    added = allowing[-1]
    behind = new[added + 1 :]
    if any(covers(rule.pattern, pattern) for rule in behind):  # the last match wins, so the new rule decides nothing
        return False
    still_later = {rule[:3] for rule in behind}  # by permission, pattern and action, as a rule's place may shift
    for at, rule in enumerate(old):
        if not rule.singles_out or rule[:3] in still_later or not overlap(rule.pattern, pattern):
            continue
        # An ask that covers the whole pattern is the one that we mean to override. A covered rule guarded nothing.
        meant = rule.action == "ask" and covers(rule.pattern, pattern)
        dead = any(covers(later.pattern, rule.pattern) or covers(later.pattern, pattern) for later in old[at + 1 :])
        if not meant and not dead:
            return True
    return False


class RuleFinder:
    """Turns answers into rules, and proves each against the edited files and every rejection.

    `place` moves `draft` on with each rule, and `suggest` adds to `saved`. Only `files` and `target` are edited, and
    only in the draft.
    """

    def __init__(self, draft: Draft, directory: str, is_global: bool, rejections: Iterable[Answers]) -> None:
        """A finder writes rules either for every project, or for the one project that `directory` lies in."""
        self.config = draft.config  # as it was before this finder's suggestions
        self.draft = draft
        self.directory = directory
        self.is_global = is_global
        self.root = project_root(directory)
        new_file = user_folder(CONFIG_NAMES[0]) if is_global else os.path.join(self.root, CONFIG_NAMES[0])
        self.files = [document.path for document in self.config.documents if self.is_in_scope(document)]
        editable = [document for document in self.config.documents if document.path in self.files]
        self.target = strongest_file(editable) or new_file  # the file that is preferred for a new rule
        self.saved = 0  # prompts that the suggestions so far would have saved
        rejected: dict[str, set[str]] = defaultdict(set)
        for answer in rejections:
            rejected[answer.permission].update(text.replace("\\", "/") for text in answer.patterns())
        self.rejected = {permission: sorted(texts) for permission, texts in rejected.items()}

    def is_in_scope(self, document: Document) -> bool:
        """Whether this finder may edit a file. 2.x also reads files above a project, which its neighbours share."""
        if self.is_global:
            return document.scope == "global"
        return document.scope == "project" and inside(document.path, self.root)

    def allows_a_rejection(self, permission: str, pattern: str) -> bool:
        """Whether a rule with this pattern would match anything that the person has ever rejected."""
        texts = self.rejected.get(permission, [])
        start = common_start(pattern)
        first = bisect.bisect_left(texts, start)  # they are sorted, so all that start alike follow this one
        if start == pattern:  # it has no wildcard
            return texts[first : first + 1] == [pattern]
        alike = itertools.takewhile(lambda text: text.startswith(start), texts[first:])
        return any(matches(pattern, text) for text in alike)

    def names_a_guarded_file(self, pattern: str) -> bool:
        """Allowing a command for good would get round the rules that guard a file which it names."""
        workspace = Workspace(self.directory, self.config.ruleset())
        paths = [os.path.normpath(os.path.join(self.root, word)) for word in PATH_PIECE.findall(pattern)[1:]]
        rules = (each.guard(path) for each in (workspace.read_rules, workspace.edit_rules) for path in paths)
        return any(rule and not rule.blanket for rule in rules)

    def objection(self, permission: str, pattern: str) -> str:
        """Why this rule must not be suggested, wherever it would stand; nothing if it may be."""
        objection = wildcard_objection(permission, pattern)
        if objection:
            return objection
        if not self.config.takes_patterns(permission):
            return f"OpenCode {self.config.major}.x takes no patterns for {permission}"
        if permission == "bash" and self.names_a_guarded_file(pattern):
            return "it names a file that your read or edit rules guard"
        if self.allows_a_rejection(permission, pattern):
            return "it would allow something that you have rejected"
        return ""

    def acceptable(self, candidate: Candidate) -> bool:
        """Whether a rule for this candidate may be suggested at all, before any position is tried."""
        if self.is_global and len(candidate.projects) < 2:
            return False
        if not self.is_global and inside(os.path.realpath(home()), self.root):  # a file there is read in every project
            return False
        if candidate.permission == "bash" and command_risk(candidate.pattern):
            return False
        return not self.objection(candidate.permission, candidate.pattern)

    def positions(self, candidate: Candidate) -> Iterator[tuple[str, Rule | None]]:
        """Yield the places to try for a new rule, each as a file and the rule to follow, or None for the file's end.

        The end of the preferred file comes first, then just behind each rule that asks, wherever the draft now has it.
        """
        if all(rule.file != self.target for _, rule in candidate.asked):
            yield self.target, None
        for agent, rule in candidate.asked:
            if rule.file.endswith((".json", ".jsonc")):
                drafted = reversed(self.draft.config.ruleset(agent).rules)
                if rule.file in self.files:
                    # The same rule in all but its place, which an earlier suggestion may have shifted.
                    moved = (other for other in drafted if other[:4] == rule[:4])
                    yield rule.file, next(moved, rule)
                elif agent_of(rule):  # only a rule for the same agent can come after it
                    yield self.target, rule._replace(place=rule_block(rule))

    def place(self, candidate: Candidate) -> Json | None:
        """Add the rule to the draft at the first position where it is proved, and describe it; or else return None."""
        permission, pattern = candidate.permission, candidate.pattern
        major = self.config.major
        for path, after in self.positions(candidate):
            with contextlib.suppress(FormatProblem, ValueError, IndexError):  # {env:…} can hide a file's structure
                before = self.draft.texts.get(path, "")
                if not before and os.path.exists(path):
                    before = read_text(path)
                for text, entry in edits_that_allow(before, permission, pattern, after):
                    texts = {**self.draft.texts, path: text}
                    trial = HostConfig(read_documents(self.directory, major, texts), major)
                    if self.proves(trial, candidate):
                        self.draft = Draft(texts, trial)
                        where = {"file": path, "entry": entry, "after": list(after.place) if after else None}
                        return {"permission": permission, "pattern": pattern, **where}
        return None

    def proves(self, trial: HostConfig, candidate: Candidate) -> bool:
        """Whether the rule takes effect in `trial`, changes no other rule, and overrides no deny for any agent."""
        permission, pattern = candidate.permission, candidate.pattern

        def others(config: HostConfig, agent: str) -> list[object]:
            """Return the permission, pattern and action of each rule that is not for the candidate's pattern."""
            return [rule[:3] for rule in config.ruleset(agent).rules if rule[:2] != (permission, pattern)]

        for (agent, _), text in candidate.asked.items():
            if trial.ruleset(agent).decide(permission, text).action != "allow":
                return False
        for agent in ("", *trial.agent_names()):
            old = self.draft.config.ruleset(agent).about(permission)
            new = trial.ruleset(agent).about(permission)
            if others(self.draft.config, agent) != others(trial, agent) or overrides_a_guard(old, new, pattern):
                return False
        return True

    def suggest(self, prompts: dict[tuple[Candidate, ...], int], limit: int) -> list[Json]:
        """Add up to `limit` rules to the draft, and describe them.

        Each round takes the set of rules that saves the most prompts for each rule. A suggestion is credited with the
        prompts that it saves on top of those before it.
        """
        acceptable = functools.cache(self.acceptable)

        def widest(candidate: Candidate) -> Candidate:
            if candidate.whole and acceptable(candidate.whole):
                return candidate.whole
            return candidate

        # How many prompts each set of rules that are not yet in the draft would save.
        waiting: dict[frozenset[Candidate], int] = defaultdict(int)
        for narrow, count in prompts.items():
            waiting[frozenset(map(widest, narrow))] += count
        suggestions: list[Json] = []
        failed: set[Candidate] = set()
        while len(failed) < MAX_SUGGESTIONS:
            room = limit - len(suggestions)
            best = None
            most = 0.0  # prompts saved for each rule
            for need, count in waiting.items():
                better = count >= FRICTION and 0 < len(need) <= room and count / len(need) > most
                if better and not need & failed and all(map(acceptable, need)):
                    best = need
                    most = count / len(need)
            if not best:
                break
            before = self.draft
            members = sorted(best, key=lambda member: member.pattern)
            placed = {member: self.place(member) for member in members}
            if not all(placed.values()):
                self.draft = before
                failed.update(member for member in members if not placed[member])
                continue
            helped = list(itertools.filterfalse(best.isdisjoint, waiting))  # the sets that hold one of the new rules
            saves = sum(waiting[need] for need in helped if need <= best)
            self.saved += saves
            for member in members:
                together = [other.pattern for other in members if other is not member]
                suggestions.append({**(placed[member] or {}), "saves": saves, "togetherWith": together})
            for need in helped:
                waiting[need - best] += waiting.pop(need)
        return suggestions


# ---- The audit's report ----------------------------------------------------------------------------------------------

CHART_DAYS = 56
MAX_NOTES = 5
SCREEN_ROWS, SCREEN_COLUMNS = 24, 118
MAJOR = argument(
    "--opencode", "which major's rules to follow; by default the one last seen", type=int, choices=(1, 2), default=0
)


def audited_config(options: argparse.Namespace) -> HostConfig:
    return load_host_config(project_folder(options), options.opencode, likely_major)


def loosening(finder: RuleFinder, tally: PatternTally, rule: Rule) -> Json:
    """Return the fields of a report's row that give the change that would allow a pattern, or why there is none."""
    permission, pattern = tally.permission, tally.pattern
    if rule.action == "deny":
        return {"reason": "your rules deny it"}
    objection = finder.objection(permission, pattern)
    if objection:
        return {"reason": objection}
    has_wildcard = fixed_start(pattern) != pattern
    if has_wildcard:
        for other in finder.config.ruleset(tally.agent).about(permission):
            if other.action == "deny" and not other.blanket and overlap(other.pattern, pattern):
                return {"reason": "it could override one of your deny rules"}
    key = key_that_allows(permission, pattern, rule)
    file = finder.target
    if rule.place and rule.file in finder.files:  # the rule that asks can be changed where it stands
        file = rule.file
    return {"suggestedChange": {"file": file, "key": key, "from": rule.action, "to": "allow"}}


def pattern_rows(tallies: Iterable[PatternTally], finder: RuleFinder) -> Json:
    """Build the report's lists that have a row for each pattern, the most frequent first."""
    lists: Json = {"loosening": [], "denials": [], "friction": [], "policyConcerns": [], "ambiguous": []}

    def add(name: str, occurrences: int, **more: object) -> None:
        """Add a row to one list, for the tally that the loop below has reached."""
        row = {"permission": tally.permission, "pattern": tally.pattern, "occurrences": occurrences, **more}
        lists[name].append(row)

    for tally in tallies:
        rule = finder.config.ruleset(tally.agent).decide(tally.permission, tally.pattern)
        verdict = rule.action
        if tally.reject:
            add("denials", tally.reject, lastSeen=iso_time(tally.last))
        if tally.permission not in BUILT_IN_PERMISSIONS:
            add("ambiguous", tally.once + tally.always + tally.reject, reason="a custom or MCP tool")
            if tally.always:
                reason = "you answer always to a custom or MCP tool"
                add("policyConcerns", tally.always, currentVerdict=verdict, reason=reason)
            continue
        if tally.once >= FRICTION:
            add("friction", tally.once, currentVerdict=verdict)
        if tally.reject and verdict == "allow":
            reason = "you rejected it, and your rules allow it"
            add("policyConcerns", tally.reject, currentVerdict=verdict, reason=reason)
        if tally.always and verdict != "allow":
            add("loosening", tally.always, currentVerdict=verdict, **loosening(finder, tally, rule))
    for rows in lists.values():
        rows.sort(key=lambda row: (-row["occurrences"], row["pattern"], row["permission"]))
    return lists


def audit_history(options: argparse.Namespace, config: HostConfig, sidecar: str, notes: list[str]) -> History:
    """Read the history from our log and the day files. If the log has none, infer it from OpenCode's database.

    What the user should know about the sources is added to `notes`.
    """
    root = chosen_root(options)

    def read(store: Store) -> History:
        with contextlib.closing(store):
            notes.extend(import_day_files(store, sidecar))
            return stored_history(store, root, sidecar, options.since)

    try:
        history = read(Store())
    except StoreProblem as problem:
        notes.insert(0, f"Our own log is unavailable, so this covers the day files alone: {problem}")
        return read(Store(":memory:"))._replace(source="day files")
    if history.source == "log":
        return history
    inferred = inferred_history(config, root, options.since, notes)
    if not inferred.answers:
        return history
    notes.insert(0, "Inferred from OpenCode's past tool calls: one that ran, and now asks, counts as approved once")
    return inferred._replace(rejections=history.rejections + inferred.rejections)


def find_rules(config: HostConfig, directory: str, history: History, everywhere: bool) -> tuple[list[Json], Draft, int]:
    """Return the suggestions, the files as they would then be, and the number of prompts saved.

    A rule for every project needs answers from several. Any other goes to the project in which it was approved.
    """
    suggestions: list[Json] = []
    draft = Draft({}, config)
    saved = 0
    by_project: dict[str, list[Answers]] = defaultdict(list)
    for answer in history.answers:
        is_here = not everywhere or answer.project.startswith(SIDECAR) or answer.project == project_root(directory)
        folder = directory if is_here else answer.project
        by_project[folder].append(answer)
    rounds = []  # each has a folder, whether its rules are for every project, and the answers to learn from
    if everywhere:
        rounds.append((directory, True, history.answers))
    rounds += [(folder, False, answers) for folder, answers in by_project.items() if os.path.isdir(folder)]
    for folder, is_global, answers in rounds:
        if draft.texts or folder != directory:
            try:
                documents = read_documents(folder, config.major, draft.texts)
                draft = Draft(draft.texts, HostConfig(documents, config.major))
            except (Problem, OSError):
                continue  # an audit of that project says what is wrong with its files
        finder = RuleFinder(draft, folder, is_global, history.rejections)
        needs = SavedPrompts(draft.config, answers, tally_patterns(answers))
        suggestions += finder.suggest(needs.prompts, MAX_SUGGESTIONS - len(suggestions))
        draft = finder.draft
        saved += finder.saved
    return sorted(suggestions, key=lambda each: -each["saves"]), draft, saved


def build_audit(options: argparse.Namespace) -> tuple[Json, Draft]:
    """Run the audit, and return its report as --format json prints it, and the draft with its suggestions."""
    sidecar = os.path.realpath(options.sidecar or default_sidecar())
    if options.sidecar and not os.path.isdir(sidecar):
        raise UsageProblem(f"--sidecar {options.sidecar} is not a folder")
    config = audited_config(options)
    notes = [f"OpenCode skips this: {each}" for each in config.skipped]
    history = audit_history(options, config, sidecar, notes)
    sources = {scope: config_file(config, scope) for scope in ("global", "project")}
    directory = project_folder(options)
    suggestions, draft, saved = find_rules(config, directory, history, options.all_projects)
    finder = RuleFinder(Draft({}, config), directory, False, history.rejections)
    if history.answers and inside(os.path.realpath(home()), finder.root):
        notes.append("This is no project's folder, so no rule is suggested for it; name one with --project")
    tallies = tally_patterns(history.answers)
    days = [
        {"date": iso_time(day * DAY_MS)[:10], "human": human, "reviewer": ours}
        for day, (human, ours) in sorted(history.days.items())
    ]
    answered = [day["date"] for day in days if day["human"]]
    grants = saved_grants(chosen_root(options), notes) if config.saves_grants else []
    report = {
        "generatedAt": iso_time(now_ms()),
        "sidecarDir": sidecar,
        "configSources": sources,
        "opencodeMajor": config.major,
        "inferred": history.source == "inferred",
        "logAvailable": history.source != "day files",
        "totals": {
            "entriesScanned": sum(human for human, _ in history.days.values()),
            "days": len(answered),
            "dateRange": {"from": answered[0], "to": answered[-1]} if answered else None,
            "promptsSaved": saved,
        },
        "suggestions": suggestions,
        **pattern_rows(tallies, finder),
        "ruleProblems": check_rules(config, grants),
        "promptsPerDay": days,
        "notes": list(dict.fromkeys(notes)),
    }
    return report, draft


def old_and_new_lines(draft: Draft, path: str) -> tuple[list[str], list[str]]:
    """Return a file's lines, with their endings, as it is on the disk and as the draft has it."""
    old = read_text(path) if os.path.exists(path) else ""
    line = r"[^\n]*\n|[^\n]+"  # unlike `splitlines`, git ends a line only at a newline
    return re.findall(line, old), re.findall(line, draft.texts[path])


def patch_text(draft: Draft, root: str) -> str:
    """Return the draft's changes as a diff that `git apply` takes in the folder `root`."""
    lines: list[str] = []
    for path in draft.texts:
        name = os.path.relpath(os.path.realpath(path), root)
        source = f"a/{name}\t" if os.path.exists(path) else "/dev/null"  # the tab ends a name that has spaces
        lines += difflib.unified_diff(*old_and_new_lines(draft, path), source, f"b/{name}\t")
    for at, line in enumerate(lines):
        if not line.endswith("\n"):
            lines[at] = line + "\n\\ No newline at end of file\n"
    return "".join(lines)


def lines_to_paste(draft: Draft, suggestions: Sequence[Json]) -> Iterator[str]:
    """Yield the draft's changes as instructions for editing by hand, with the prompts that each rule saves."""
    for path in draft.texts:
        old, new = old_and_new_lines(draft, path)
        for kind, start, end, first, last in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
            if kind == "equal":
                continue
            if end == start:
                instruction = f"after line {start}, add:"
            elif end == start + 1:
                instruction = f"replace line {end} with:"
            else:
                instruction = f"replace lines {start + 1} to {end} with:"
            yield f"In {tilde(path)}, {instruction}"
            for line in new[first:last]:
                shown = redact(line.rstrip())
                on_line = [added for added in suggestions if added["file"] == path and added["entry"] in line]
                if on_line:
                    shown += "  // saves " + ", ".join(f"{added['saves']:,}" for added in on_line)
                yield shown


def chart(days: Sequence[Json]) -> list[str]:
    """Draw the prompts that the person answered on each recent day, as a heading and one line of bars."""
    counts = {parse_time(each["date"]) // DAY_MS: each["human"] for each in days[-CHART_DAYS:] if each["human"]}
    if not counts:
        return []
    last_day = max(counts)
    first_day = max(min(counts), last_day - CHART_DAYS + 1)
    span = range(first_day, last_day + 1)
    peak = max(counts.get(day, 0) for day in span)
    bars = ""
    for day in span:
        eighths = (8 * counts.get(day, 0) + peak - 1) // peak  # rounded up, so that a single prompt shows
        bars += "·▁▂▃▄▅▆▇█"[eighths]
    first, last = (iso_time(day * DAY_MS)[:10] for day in (first_day, last_day))
    return [f"Prompts a day, {first} to {last} (at most {peak:,}):", "  " + bars]


def things_to_do(report: Json) -> list[str]:
    """Return a phrase for each step that the report asks of the user. With none, there is nothing to act on."""
    steps = []
    if report["suggestions"]:
        totals = report["totals"]
        saved = f"{totals['promptsSaved']:,} of {counted(totals['entriesScanned'], 'prompt')}"
        steps.append(f"add {counted(len(report['suggestions']), 'rule')} to save {saved} (--patch prints a diff)")
    loose = sum(1 for row in report["loosening"] if "suggestedChange" in row)
    if loose and not steps:
        steps.append(f"allow {counted(loose, 'pattern')} that you answered with always")
    faulty = sum(1 for row in report["ruleProblems"] if row["kind"] != "saved")
    if faulty:
        steps.append(f"mend {counted(faulty, 'rule')}")
    return steps


# The heading of each list in the text report, and what it says of a row.
AUDIT_LISTS: dict[str, tuple[str, Callable[[Json], str]]] = {
    "ruleProblems": ("Rule check", lambda row: f"in {os.path.basename(row['file'])}, {row['problem']}"),
    "policyConcerns": ("Policy concerns", lambda row: str(row["reason"])),
    "loosening": ("Answered always", lambda row: f"{row['occurrences']}x, {row.get('reason', 'can be allowed')}"),
    "denials": ("Rejected", lambda row: f"{row['occurrences']}x, last on {row['lastSeen'][:10]}"),
    "friction": ("Approved again and again", lambda row: f"{row['occurrences']}x"),
    "ambiguous": ("Custom and MCP tools", lambda row: f"{row['occurrences']}x"),
}


def audit_lists(report: Json, room: int) -> Iterator[str]:
    """Yield the report's lists in about `room` lines.

    Each gets a heading, and the other lines are dealt out in turn.
    """
    names = [name for name in AUDIT_LISTS if report[name]]
    turns = [name for turn in range(SCREEN_ROWS) for name in names if turn < len(report[name])]
    shown = Counter(turns[: max(0, room - len(names))])
    for name in names:
        heading, describe = AUDIT_LISTS[name]
        rows = report[name]
        if shown[name] == len(rows):
            yield f"{heading} ({len(rows):,}):"
        else:
            yield f"{heading} ({len(rows):,}; see --format json)"
        for row in rows[: shown[name]]:
            text = f"{row['permission']} `{one_line(row['pattern'], 40)}`: {describe(row)}"
            yield "  " + one_line(text, SCREEN_COLUMNS)


def audit_text(report: Json, draft: Draft) -> str:
    """Write the report to fit one screen: what to do, then as much of the lists as fits, then the notes."""
    totals, notes = report["totals"], report["notes"]
    steps = things_to_do(report)
    if steps:
        top = [f"To do: {', and '.join(steps)}.", *lines_to_paste(draft, report["suggestions"])]
    elif report["logAvailable"]:
        top = ["Nothing to change."]
    else:
        top = ["The log is unavailable."]
    basis = counted(totals["entriesScanned"], "inferred answer" if report["inferred"] else "answer")
    bottom = [
        *chart(report["promptsPerDay"]),
        f"From {basis} on {counted(totals['days'], 'day')}, by the rules of OpenCode {report['opencodeMajor']}.x.",
        *(f"Note: {one_line(each, 400)}" for each in notes[:MAX_NOTES]),
    ]
    if len(notes) > MAX_NOTES:
        bottom.append(f"{counted(len(notes) - MAX_NOTES, 'more note')}: see --format json")
    room = SCREEN_ROWS - len(top) - len(bottom)
    return "\n".join([*top, *audit_lists(report, room), *bottom])


@command(
    "audit",
    "audit --since 30d",
    PROJECT,
    argument("--sidecar", "the old plugin's day files, if not in their usual folder", metavar="DIR"),
    SINCE,
    ALL_PROJECTS,
    MAJOR,
    switch("--patch", "print the suggestions as a diff for `git apply`"),
    switch("--quiet", "print nothing when there is nothing to act on"),
    switch("--check", "exit 1 when there is something to act on"),
    FORMAT,
)
def audit_command(options: argparse.Namespace) -> int:
    """Say which permission rules you should have, given how you really answer. It changes no configuration."""
    gc.disable()  # a long history is many lasting objects, which the collector would scan again and again
    try:
        report, draft = build_audit(options)
    finally:
        gc.enable()
    root = project_root(options.project)
    to_do = bool(things_to_do(report))
    if options.patch:
        if not all(inside(os.path.realpath(path), root) for path in draft.texts):
            progress(f"This changes a file outside the project. In {root}, apply it with: git apply --unsafe-paths")
        sys.stdout.buffer.write(patch_text(draft, root).encode("utf-8", "surrogateescape"))
    elif to_do or not options.quiet or not report["logAvailable"]:
        show(options, report, lambda: audit_text(report, draft))
    return 1 if options.check and to_do else 0


@command(
    "audit explain",
    "audit explain bash 'git push origin main'",
    argument("permission", "such as bash, edit or webfetch"),
    argument("pattern", "one sub-command, path or address"),
    argument("--agent", "whose rules to apply", default="build"),
    PROJECT,
    MAJOR,
    FORMAT,
)
def audit_explain_command(options: argparse.Namespace) -> None:
    """Name the action that OpenCode takes, and the rule and file that decide it."""
    config = audited_config(options)
    permission = permission_of(options.permission)
    known = config.agent_names()
    if options.agent not in known:
        raise UsageProblem(f"there is no agent {options.agent}{did_you_mean(options.agent, known)}")
    notes = [f"OpenCode skips this: {each}" for each in config.skipped]
    rule = config.ruleset(options.agent).decide(permission, options.pattern)
    if rule.action == "ask" and config.saves_grants:
        grants = saved_grants(project_root(options.project), notes)
        rule = Ruleset([rule, *grants]).decide(permission, options.pattern)
    data = {
        "action": rule.action,
        "rule": {"permission": rule.permission, "pattern": rule.pattern, "action": rule.action},
        "file": rule.file or None,
        "key": list(rule.place),
        "agent": options.agent,
        "opencodeMajor": config.major,
        "notes": notes,
    }
    if not rule.file:
        where = "(OpenCode's defaults)"
    elif os.path.isabs(rule.file):
        where = f"in {tilde(rule.file)}"
    else:
        where = f"({tilde(rule.file)})"
    answer = f"{rule.action}: by the rule {rule.permission} `{rule.pattern}` {where}, on OpenCode {config.major}.x"
    show(options, data, lambda: "\n".join([answer, *(f"Note: {each}" for each in notes)]))


# ======================================================================================================================
# Part: Review
#
# `review` takes a snapshot of a `Checkout`, chooses the `Scope`, and gives the diff to the `Committee`: its seats raise
# `Finding`s, the chair rules on them, and a fact-check may drop some. The run is saved in .git. `verify` takes
# `PriorFindings` and the `Fix` made since, and asks a model for a `Ruling` on each. Both call their models through a
# `StageRunner`.
#
# What must stay true: the repository is only read; a stage that fails makes the exit status say so; a finding is placed
# by its quote, never by the model's line number; a saved review from any release opens.
# ======================================================================================================================


# ---- The gates' settings ---------------------------------------------------------------------------------------------

# Each seat of the committee, and the short name in its options, as in review.archModel.
SEATS = {"swe": "swe", "architect": "arch", "tester": "tester", "sre": "sre"}
STAGES = (*SEATS.values(), "chair", "factcheck", "verify")


def review_option(name: str, kind: OptionKind, default: Any, meaning: str, *rest: Any) -> Option:
    """Declare review.NAME, with the variable that overrides it: diffMax has OPENCODE_REVIEW_DIFF_MAX."""
    snake_case = "".join(f"_{letter}" if letter.isupper() else letter for letter in name)
    variable = "OPENCODE_REVIEW_" + snake_case.upper()
    return Option(f"review.{name}", kind, default, meaning, *rest)._replace(variable=variable)


REVIEW_OPTIONS = [
    *endpoint_options("review"),
    review_option("seats", "list", ["swe", "architect"], "The committee's reviewers.", tuple(SEATS), "trust", "fewer"),
    review_option("model", "string", "", "One reviewer on this model, with no committee."),
    review_option("variant", "string", "", "That reviewer's variant."),
    review_option("agent", "string", "", "One reviewer, with the prompt and model of this agent of yours."),
    review_option("defaultModel", "string", "", "The model of each stage that names none."),
    review_option("provider", "string", "", "A prefix for the default model, and for names with no provider."),
    *(
        review_option(stage + part.title(), "string", "", f"The {part} for `{stage}`.")
        for stage in STAGES
        for part in ("model", "variant")
    ),
    review_option("rules", "boolean", True, "Send the checklists.", (), "trust", "higher"),
    review_option("factcheck", "boolean", True, "Run the fact-check.", (), "trust", "lower"),
    review_option("save", "boolean", True, "Save the run for `verify`.", (), "always"),
    review_option("dryRun", "boolean", False, "Show the plan, and call no model.", (), "never"),
    review_option("timeout", "number", 900, "Seconds for each stage.", (0.001, 86400), "trust", "lower"),
    review_option("bundleBytes", "integer", 80000, "The most diff that one call sees.", (1000, UNLIMITED)),
    review_option("diffMax", "integer", 1000000, "Refuse a larger diff.", (1, UNLIMITED), "trust", "lower"),
    review_option("factcheckDiffMax", "integer", 200000, "Bytes of diff for the fact-check.", (1, UNLIMITED)),
    review_option("verifyDiffMax", "integer", 200000, "Bytes of diff for `verify`.", (1, UNLIMITED)),
    review_option("depDirs", "list", [], "Further folders that models may read.", (), "never"),
    review_option("verifySource", "choice", "auto", "Where findings come from.", ("auto", "artifact", "gh", "file")),
    review_option("verifyFindings", "string", "", "A file of findings.", (), "never"),
    review_option("verifySince", "string", "", "The commit that was reviewed."),
    review_option("verifyPr", "string", "", "The pull request whose comments hold the findings."),
    review_option("verifyRun", "string", "", "A saved run other than the latest.", (), "never"),
]


# ---- Diffs -----------------------------------------------------------------------------------------------------------

MAX_DIFF_BYTES = 256 << 20
# The head of a hunk, such as "@@ -10,4 +12,6 @@". The group is its first line in the new file.
HUNK = regex(r"@@ -\d{1,9}(?:,\d+)? \+(\d{1,9})(?:,\d+)? @@")
RENAME = regex(r"^rename (from|to) (.+)", re.M)
BINARY = regex(r"^(?:Binary files .* differ|GIT binary patch)$", re.M)
# An escape in a file name that git has quoted, such as \303 or \t.
GIT_ESCAPE = regex(r"\\([0-3][0-7]{2}|.)")
GIT_ESCAPES = dict(zip("abtnvfr", "\a\b\t\n\v\f\r"))
# What code generators write at the top of a file, such as "// Code generated by protoc. DO NOT EDIT."
GENERATED_MARK = regex(r"@generated|^[^\w\n]*Code generated .* DO NOT EDIT|<auto-generated", re.M)
# What makes the name of a test out of its subject's: test_cart, cart_test, cart.spec or CartTests.
TEST_AFFIX = regex(r"^test_|[._-](?:tests?|spec)$|(?<=[a-z\d])(?:Tests?|Spec)$")


class DiffLine(NamedTuple):
    """One line of code in a diff."""

    mark: str  # the line's first character: "+" if added, "-" if removed, and " " if unchanged
    number: int  # where it stands, or stood, in the new file
    code: str


class FileDiff(NamedTuple):
    """The part of a diff that is about one file."""

    path: str
    old_path: str  # the same as `path`, unless the file was renamed
    text: str  # from its "diff --git" line on

    def numbered(self) -> Iterator[DiffLine]:
        """Yield each line of code in the hunks, with its number in the new file."""
        number = 0  # until the first hunk, as the header's "+++" and "---" are no lines of code
        for line in self.text.split("\n"):
            hunk = HUNK.match(line) if line.startswith("@@") else None
            if hunk:
                number = max(1, int(hunk[1]))
            elif number and line[:1] in ("+", "-", " "):
                yield DiffLine(line[0], number, line[1:])
                if line[0] != "-":
                    number += 1


def git_unquote(name: str) -> str:
    """Undo git's quoting of an unusual file name, in which an octal escape is one byte."""

    def character(found: re.Match[str]) -> str:
        if len(found[1]) == 1:
            return GIT_ESCAPES.get(found[1], found[1])
        return bytes([int(found[1], 8)]).decode("utf-8", "surrogateescape")

    if not name.startswith('"'):
        return name
    unescaped = GIT_ESCAPE.sub(character, name[1:-1])
    return unescaped.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")


def parse_diff(diff: str) -> list[FileDiff]:
    """Split a diff in git's format into its files."""
    if len(diff) > MAX_DIFF_BYTES:
        raise FormatProblem(f"the diff is larger than {MAX_DIFF_BYTES:,} bytes")
    files = []
    for section in ("\n" + diff.removesuffix("\n")).split("\ndiff --git ")[1:]:
        before_hunks = section.partition("\n@@")[0]
        names, _, header = before_hunks.partition("\n")
        renamed = {side: git_unquote(name) for side, name in RENAME.findall(header)}
        # Without a rename the line reads "a/NAME b/NAME". NAME may hold spaces, so the line is cut in the middle.
        second_name = names[len(names) // 2 + 1 :]
        path = git_unquote(second_name)[len("b/") :]
        files.append(FileDiff(renamed.get("to", path), renamed.get("from", path), f"diff --git {section}\n"))
    return files


def opening_of(file: FileDiff, root: str) -> str:
    """Return the file's first five lines: from the diff if that shows any, else from the work tree."""
    shown = [line.code for line in file.numbered() if line.number <= 5 and line.mark != "-"]
    path = os.path.join(root, file.path)
    with contextlib.suppress(OSError, ValueError):
        if not shown and os.path.isfile(path):
            with open(path, encoding="utf-8", errors="replace") as source:
                shown = source.read(1000).split("\n")[:5]
    return "\n".join(line[:1000] for line in shown[:5])


def reason_to_skip(file: FileDiff, root: str) -> str:
    """Say why this file's diff is not shown to a model, or return "" if it may be."""
    if is_secret_name(file.path) or is_secret_name(file.old_path):
        return "secret file"
    if BINARY.search(file.text.partition("\n@@")[0]):
        return "binary"
    for reason, patterns in rule_table("review-skips")["skips"].items():
        if any(path_matches(pattern, file.path) for pattern in patterns.split()):
            return cast(str, reason)
    if GENERATED_MARK.search(opening_of(file, root)):
        return "generated"
    return ""


def split_file(file: FileDiff, limit: int) -> Iterator[FileDiff]:
    """Split a file's diff into pieces of about `limit` characters, each under its header. A line is never cut."""
    header, mark, body = file.text.removesuffix("\n").partition("\n@@")
    if len(file.text) <= limit or not mark:
        yield file
        return
    lines: list[str] = []  # of the piece that is being filled
    size = 0
    number = 0  # of the next line in the new file
    for line in ("@@" + body).split("\n"):
        hunk = HUNK.match(line)
        may_start_piece = hunk or (number and line[:1] in ("+", "-", " "))
        if may_start_piece and len(lines) > 1 and size + len(line) > limit:
            yield file._replace(text="\n".join([header, *lines, ""]))
            lines = []
            size = 0
            if not hunk:  # a piece that starts inside a hunk needs a head, to keep its line numbers
                lines.append(f"@@ -{number} +{number} @@ (continued)")
        if hunk:
            number = max(1, int(hunk[1]))
        elif number and line[:1] in ("+", " "):
            number += 1
        lines.append(line)
        size += len(line) + 1
    yield file._replace(text="\n".join([header, *lines, ""]))


def in_related_order(files: Sequence[FileDiff]) -> list[FileDiff]:
    """Sort files so that those of one folder stay together, and a test joins the file that it is named after."""

    def stem(file: FileDiff) -> str:
        return os.path.splitext(os.path.basename(file.path))[0]

    homes = {stem(file): os.path.dirname(file.path) for file in files}

    def position(file: FileDiff) -> tuple[str, str]:
        folder = os.path.dirname(file.path)
        subject = TEST_AFFIX.sub("", stem(file))
        is_test = subject != stem(file)
        if is_test:
            folder = homes.get(subject, folder)
        return folder, subject

    return sorted(files, key=position)


def bundles_of(files: Sequence[FileDiff], limit: int) -> list[list[FileDiff]]:
    """Pack the files into bundles of about `limit` characters, each small enough for one call of a model."""
    bundles: list[list[FileDiff]] = []
    size = 0
    for file in in_related_order(files):
        for piece in split_file(file, limit):
            if not bundles or size + len(piece.text) > limit:
                bundles.append([])
                size = 0
            bundles[-1].append(piece)
            size += len(piece.text)
    return bundles


def diff_text(files: Iterable[FileDiff], limit: int = UNLIMITED) -> str:
    """Join the files into one diff. If it has to be cut at `limit`, it ends with a notice that says so."""
    text = "".join(file.text for file in files)
    if len(text) <= limit:
        return text
    notice = prompt("diff-cut", characters=len(text) - limit)
    return f"{text[:limit]}\n{notice}"


# ---- The change under review -----------------------------------------------------------------------------------------

MAX_SNAPSHOT_FILE_BYTES = 50 << 20
# A patch of the whole tree, with renames, in the form that `parse_diff` reads, and made without any outside program.
DIFF_FLAGS = ("-p", "-r", "-M", "--no-ext-diff", "--no-textconv", "--no-color", "--src-prefix=a/", "--dst-prefix=b/")


class Skipped(NamedTuple):
    """A changed file that no model is shown, and the reason why."""

    path: str
    reason: str


class Checkout:
    """A git repository that is only read.

    The index and objects that a snapshot needs live in `scratch`. `snapshot` fills `unsaved`, and `start_of_run` adds
    the objects of a saved review to `alternates`.
    """

    def __init__(self, directory: str, scratch: str) -> None:
        self.root = git(directory, "rev-parse", "--show-toplevel", check=False)
        if not self.root:
            cause = f"{tilde(os.path.abspath(directory))} is not in a git work tree that git will open"
            raise Problem(cause, "Run this in a repository.")
        self.git_dir = os.path.realpath(git_folder(self.root))
        self.index = scratch + "/index"
        self.objects = scratch + "/objects"
        # The further folders in which git looks for objects, and to which it never writes.
        self.alternates = [os.environ.get("GIT_OBJECT_DIRECTORY") or common_git_folder(self.git_dir) + "/objects"]
        os.mkdir(self.objects)
        self.head = self.commit("HEAD")  # "" before the first commit
        self.branch = self.git("symbolic-ref", "-q", "HEAD", check=False).removeprefix("refs/heads/")
        self.empty = self.git("hash-object", "-t", "tree", "--stdin")  # the id of the empty tree
        self.unsaved: list[Skipped] = []  # changed files that the snapshot leaves out

    def git(self, *arguments: str, stdin: bytes = b"", check: bool = True) -> str:
        """Run git with the scratch index and object folder, so that nothing is written to the repository."""
        escaped = [folder.replace("\\", "\\\\").replace('"', '\\"') for folder in self.alternates]
        variables = {
            "GIT_INDEX_FILE": self.index,
            "GIT_OBJECT_DIRECTORY": self.objects,
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": ":".join(
                f'"{folder}"' for folder in escaped
            ),  # a name may hold a colon
        }
        return git(self.root, *arguments, stdin=stdin, check=check, variables=variables)

    def commit(self, name: str) -> str:
        """Return the id of the commit that `name` stands for, or "" if there is none."""
        if not name or name.startswith("-"):
            return ""
        return self.git("rev-parse", "-q", "--verify", name + "^{commit}", check=False)

    def base_branch(self) -> str:
        """Return the branch that work is merged into: origin's default, main or master. Return "" if none exists."""
        remote = self.git("symbolic-ref", "--short", "-q", "refs/remotes/origin/HEAD", check=False)
        for name in (remote, "main", "master", "origin/main", "origin/master"):
            if self.commit(name):
                return name
        return ""

    def fork_point(self, base: str, tip: str = "HEAD") -> str:
        """Return the latest commit that `base` and `tip` share, or "" if there is none."""
        if not (base and tip and self.head):
            return ""
        return self.git("merge-base", base, tip, check=False)

    def contains(self, commit: str) -> bool:
        """Whether HEAD is this commit, or descends from it."""
        known = self.commit(commit)
        return bool(known) and self.fork_point(known) == known

    def was_pushed(self) -> bool:
        """Whether the current branch has an upstream, or a remote has a branch of its name."""
        remotes = self.git("for-each-ref", "--format=%(refname:lstrip=3)", "refs/remotes").split("\n")
        return bool(self.branch) and (self.branch in remotes or bool(self.commit("@{upstream}")))

    def is_gone(self, name: str) -> bool:
        """Whether the file was deleted, or a folder has taken its place, or a link has taken its folder's place."""
        path = os.path.join(os.path.realpath(self.root), name)
        if not os.path.lexists(path) or os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):
            return True
        return os.path.isdir(path) and not os.path.islink(path) and not os.path.lexists(path + "/.git")

    def reason_to_leave(self, name: str) -> str:
        """Say why a changed file is left out of the snapshot, or return "" if it goes in."""
        path = os.path.join(self.root, name)
        if is_secret_name(name):
            return "secret file"
        if name.endswith("/"):
            return "another repository"
        if os.path.islink(path) or os.path.isdir(path) or not os.path.exists(path):
            return ""
        if not os.path.isfile(path) or not os.access(path, os.R_OK):
            return "unreadable"
        if os.path.getsize(path) > MAX_SNAPSHOT_FILE_BYTES:
            return "too large"
        return ""

    def update_index(self, names: Collection[str], *flags: str) -> None:
        """Apply `git update-index` to these files, if there are any, in the scratch index."""
        if names:
            listed = os.fsencode("".join(name + "\0" for name in sorted(names)))
            self.git("update-index", *flags, "-z", "--stdin", stdin=listed)

    def snapshot(self) -> str:
        """Write the work tree, untracked files included, as a tree object, and return its id."""
        if os.path.exists(self.git_dir + "/index"):
            shutil.copy2(self.git_dir + "/index", self.index)  # with its time, which git compares files to
        changed = self.git("ls-files", "-z", "--modified", "--deleted", "--others", "--exclude-standard")
        reasons = {name: self.reason_to_leave(name) for name in changed.split("\0")[:-1]}
        self.unsaved = [Skipped(name, reason) for name, reason in reasons.items() if reason]
        kept = [name for name, reason in reasons.items() if not reason]
        gone = set(filter(self.is_gone, kept))
        self.update_index(gone, "--force-remove")
        self.update_index(set(kept) - gone, "--add", "--remove", "--replace")
        return self.git("write-tree")

    def diff(self, old: str, new: str) -> list[FileDiff]:
        """Compare two trees with a plumbing command, so that the user's settings for `git diff` do not apply."""
        return parse_diff(self.git("diff-tree", *DIFF_FLAGS, old, new, "--") + "\n")

    def names(self, old: str, new: str) -> list[str]:
        """Return the paths of the files that differ between two trees."""
        return self.git("diff-tree", "-r", "-z", "-M", "--name-only", old, new, "--").split("\0")[:-1]


class Scope(NamedTuple):
    """Which work a review covers."""

    mode: Literal["uncommitted", "branch", "both", "commit"]
    text: str  # how the report describes it
    base: str  # the diff goes from this commit or tree
    tip: str  # to this one
    left_out: str = ""  # describes the work that lies outside it

    @property
    def has_work_tree(self) -> bool:
        return self.mode in ("uncommitted", "both")


def branch_scope(checkout: Checkout, base: str, fork: str, tip: str = "HEAD") -> Scope:
    """Return the scope of the commits from `fork`, where the branch left `base`, up to `tip`."""
    commits = counted(int(checkout.git("rev-list", "--count", f"{fork}..{tip}", "--")), "commit")
    if tip != "HEAD":
        name = f"'{tip}'"
    elif checkout.branch:
        name = f"branch '{checkout.branch}'"
    else:
        name = f"detached {checkout.head[:8]}"
    return Scope("branch", f"{name} vs '{base}' ({commits})", fork, checkout.commit(tip))


def choose_scope(checkout: Checkout, target: str | None, snapshot: str) -> Scope:
    """Decide what to review: the named target; for "", the uncommitted work; and for None, the branch too.

    Being ahead of the base and having a dirty tree are measured apart, as both are often true.
    """
    start = checkout.head or checkout.empty
    dirty_paths = set(checkout.names(start, snapshot))
    dirty_paths.update(skipped.path for skipped in checkout.unsaved)
    dirty = len(dirty_paths)
    uncommitted = Scope("uncommitted", counted(dirty, "uncommitted file"), start, snapshot)
    if target:
        named = named_scope(checkout, target)
        if dirty:
            return named._replace(left_out=uncommitted.text)
        return named
    base = checkout.base_branch()
    fork = checkout.fork_point(base)
    if fork == checkout.head:
        return uncommitted
    if not fork:
        return uncommitted._replace(left_out="any commits, as no base branch was found (name one as TARGET)")
    branch = branch_scope(checkout, base, fork)
    if target == "":
        return uncommitted._replace(left_out=branch.text)
    if dirty:
        return Scope("both", f"{branch.text} + {uncommitted.text}", fork, snapshot)
    return branch


def named_scope(checkout: Checkout, target: str) -> Scope:
    """Return the scope for a ref, a range or one commit.

    A branch that exists only on origin may be named without it.
    """
    first, dots, second = target.replace("...", "..").partition("..")
    name = next(filter(checkout.commit, (first, f"origin/{first}")), "")
    tip = second or "HEAD"
    if not name or not checkout.commit(tip):
        raise UsageProblem(f"{target} is neither a ref nor a commit of this repository")
    full_name = ""
    if name not in ("HEAD", "@"):  # these mean the last commit, though git would name the branch
        full_name = checkout.git("rev-parse", "--symbolic-full-name", name, check=False)
    commit = checkout.commit(name)
    is_ref = full_name.startswith("refs/") or checkout.commit(f"refs/heads/{name}")  # a tag may share its name
    if not dots and not is_ref:
        return Scope("commit", f"commit {commit[:8]}", parent_of(checkout, commit), commit)
    fork = checkout.fork_point(name, tip)
    if not fork:
        raise Problem(f"{name} shares no history with this branch", "In a shallow clone, fetch more of it.")
    return branch_scope(checkout, name, fork, tip)


def parent_of(checkout: Checkout, commit: str) -> str:
    """Return the commit's first parent, or the empty tree for a repository's first commit."""
    parent = checkout.commit(commit + "^")
    if parent:
        return parent
    header = checkout.git("cat-file", "commit", commit).partition("\n\n")[0]
    if "\nparent " in header:
        raise Problem(f"this shallow clone lacks the parent of {commit[:8]}", "Run `git fetch --deepen 1`.")
    return checkout.empty


def reviewable(files: Iterable[FileDiff], root: str) -> tuple[list[FileDiff], list[Skipped]]:
    """Divide the files into those that a model may see, which are redacted, and those that are skipped."""
    shown, skipped = [], []
    for file in files:
        reason = reason_to_skip(file, root)
        if reason:
            skipped.append(Skipped(file.path, reason))
        else:
            shown.append(file._replace(text=redact(cast(str, storable(file.text)))))
    return shown, skipped


# ---- Findings --------------------------------------------------------------------------------------------------------

FindingLevel = Literal["high", "medium", "low"]
LEVELS: tuple[FindingLevel, ...] = get_args(FindingLevel)  # the gravest first
LEVEL_SYNONYMS = {"critical": "high", "blocker": "high", "major": "high", "minor": "low", "nit": "low"}
SARIF_LEVELS = {"high": "error", "medium": "warning", "low": "note"}
CHAIR_STATUSES = ("confirmed", "reference", "rejected")
# Each status that a review can give a finding, in the order of the report.
STATUS_HEADINGS = {
    "confirmed": "Confirmed",
    "unjudged": "Unjudged: raised by a seat, and not ruled on by the chair",
    "reference": "For reference",
    "rejected": "Rejected",
    "dropped": "Dropped by the fact-check",
}
MIN_QUOTE_CHARS = 3  # a shorter quote would be found anywhere
MAX_QUOTE_PLACES = 200  # bounds the search for a quote that occurs very often


class Finding(NamedTuple):
    """One fault that a review claims to have found in the change."""

    id: str
    status: str  # a key of STATUS_HEADINGS, though a file of findings may give any word
    severity: FindingLevel
    title: str
    path: str
    line: int | None  # None if the quote was not found
    quote: str  # the code that it is about
    why: str
    fix: str = ""
    seats: Sequence[str] = ()  # that raised it
    sources: Sequence[str] = ()  # the ids that its seats' findings had
    remark: str = ""  # our own note, such as why it was dropped

    @property
    def stands(self) -> bool:
        """Whether it was neither rejected by the chair nor dropped by the fact-check."""
        return self.status not in ("rejected", "dropped")


def answer_list(text: str, key: str) -> list[Json]:
    """Return the list of objects under `key` in a model's JSON answer, or raise a FormatProblem."""
    entries = answer_object(text, key)[key]
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise FormatProblem(f'"{key}" must be a list of objects')
    return entries


def field_text(entry: Json, key: str) -> str:
    """Return a field as redacted text. Models sometimes give several lines, or several ids, as a list."""
    value = entry.get(key) or ""
    if isinstance(value, list):
        value = "\n".join(map(str, value))
    return redact(str(value)).strip()


def read_finding(entry: Json, statuses: Sequence[str] = ()) -> Finding:
    """Make a finding, as yet without an id or a line, from one entry of a model's answer.

    If `statuses` are given, the entry must name one of them. Otherwise the finding is "unjudged".
    """
    title = one_line(field_text(entry, "title"))
    severity = field_text(entry, "severity").lower()
    severity = LEVEL_SYNONYMS.get(severity, severity)
    if not title or severity not in LEVELS:
        raise FormatProblem('each finding needs a "title", and a "severity" of high, medium or low')
    status = "unjudged"
    if statuses:
        status = field_text(entry, "status").lower()
        if status not in statuses:
            raise FormatProblem(f'each finding needs a "status" of {", ".join(statuses)}')
    return Finding(
        id="",
        status=status,
        severity=severity,
        title=title,
        path=field_text(entry, "path"),
        line=None,
        quote=field_text(entry, "quote"),
        why=field_text(entry, "why"),
        fix=field_text(entry, "fix"),
        sources=field_text(entry, "from").replace(",", " ").split(),
    )


def read_findings(text: str, statuses: Sequence[str] = ()) -> list[Finding]:
    return [read_finding(entry, statuses) for entry in answer_list(text, "findings")]


def quote_spellings(quote: str) -> list[str]:
    """Return the forms in which to search for a quote, each without any spacing.

    The first is the quote as given. The others lack what a model may have copied from around the code.
    """
    unfenced = re.sub(r"\A```\w*\n", "", quote).strip("`")  # without a Markdown fence
    unmarked = re.sub(r"(?m)^(?:[+-]| *\d+: )", "", unfenced)  # without a diff's marks, or numbers such as "12: "
    new_side = re.sub(r"(?m)^(?:-.*|\+)", "", unfenced)  # without a diff's removed lines, or its "+" marks
    squeezed = dict.fromkeys("".join(spelling.split()) for spelling in (quote, unfenced, unmarked, new_side))
    return [spelling for spelling in squeezed if len(spelling) >= MIN_QUOTE_CHARS]


def find_quote(lines: Sequence[DiffLine], quote: str) -> int | None:
    """Return the number of the line on which the quote starts, whatever its spacing, or None if it is not there.

    Of several places, one that covers whole lines is preferred, then one that was changed, then the first.
    """
    squeezed = ["".join(line.code.split()) for line in lines]
    text = "".join(squeezed)
    starts = [0, *itertools.accumulate(map(len, squeezed))]  # where each line starts in `text`
    edges = set(starts)
    for spelling in quote_spellings(quote):
        places: list[tuple[bool, bool, int]] = []  # the best sorts first
        start = text.find(spelling)
        while start >= 0 and len(places) < MAX_QUOTE_PLACES:
            end = start + len(spelling)
            first = bisect.bisect_right(starts, start) - 1
            last = bisect.bisect_right(starts, end - 1) - 1
            is_whole = start in edges and end in edges
            is_changed = any(line.mark != " " for line in lines[first : last + 1])
            places.append((not is_whole, not is_changed, lines[first].number))
            start = text.find(spelling, end)
        if places:
            _, _, number = min(places)
            return number
    return None


def quote_in_diff(files: Iterable[FileDiff], quote: str) -> tuple[str, int] | None:
    """Return the path and line of a quote in a diff, or None.

    Each file is searched in the new code, then in the old, then across both as the diff shows them.
    """
    for file in files:
        lines = list(file.numbered())
        for without in ("-", "+", ""):
            number = find_quote([line for line in lines if line.mark != without], quote)
            if number:
                return file.path, number
    return None


def quote_in_file(repository: RepositoryTools, path: str, quote: str) -> tuple[str, int] | None:
    """Return the path and line of a quote in a file of the work tree, or None."""
    try:
        lines = [DiffLine(" ", at, code) for at, code in enumerate(repository.lines(path), 1)]
        number = find_quote(lines, quote)
    except (Problem, OSError, ValueError):
        return None
    return (path, number) if number else None


def anchor(finding: Finding, files: Sequence[FileDiff], repository: RepositoryTools) -> Finding:
    """Give a finding the path and line at which its quote really stands.

    The quote is sought in the named file's diff, in that file, and then anywhere in the diff. If it is nowhere, a
    confirmed finding is kept only for reference.
    """
    named = re.sub(r":\d[\d:-]{0,20}$", "", finding.path)  # models add line numbers, as in "app.py:12-14"
    named = named.removeprefix(repository.root + "/").removeprefix("./")
    own = [file for file in files if named in (file.path, file.old_path, f"a/{file.path}", f"b/{file.path}")]
    if own:
        named = own[0].path
    quote = finding.quote
    place = quote_in_diff(own, quote) or quote_in_file(repository, named, quote) or quote_in_diff(files, quote)
    if place:
        path, line = place
        return finding._replace(path=path, line=line)
    status = finding.status
    if status == "confirmed":
        status = "reference"
    return finding._replace(path=named, line=None, status=status, remark="The quoted code was not found.")


def numbered_findings(findings: Iterable[Finding], numbers: Iterable[int]) -> list[Finding]:
    """Give the findings the ids F1, F2 and so on, from `numbers`, which several bundles may share."""
    return [finding._replace(id=f"F{number}") for finding, number in zip(findings, numbers)]


# ---- Writing findings out --------------------------------------------------------------------------------------------


def findings_for_model(findings: Iterable[Finding]) -> str:
    """Write each finding as a line of JSON without its empty fields, fenced for use in a prompt."""
    keys = ("id", "severity", "title", "path", "line", "quote", "why", "fix", "remark")
    lines = []
    for finding in findings:
        entry = {key: getattr(finding, key) for key in keys if getattr(finding, key)}
        lines.append(json.dumps(entry, ensure_ascii=False))
    return fenced("findings", "\n".join(lines))


def without_markers(text: str) -> str:
    """Shorten each run of "=", so that the text cannot pass for a marker that opens or closes a report."""
    return re.sub(r"={4,}", "===", text)


def indented(text: str, label: str = "") -> list[str]:
    """Indent a model's words, so that they cannot pass for a marker or a heading. `label` opens the first line."""
    lines = []
    margin = label
    for line in without_markers(plain(head_and_tail(text, 4000))).splitlines():
        lines.append(f"    {margin}{line}".rstrip())
        margin = " " * len(label)
    return lines


def heading_line(text: str) -> str:
    """Make text fit to stand unindented in a report: one short line, with no marker in it."""
    return without_markers(one_line(text, 400))


def bullet_list(heading: str, entries: Sequence[str]) -> list[str]:
    """Return the lines of a list under its heading, or no lines at all if it is empty."""
    if not entries:
        return []
    return [heading, *(heading_line(f"- {entry}") for entry in entries)]


def between_markers(opening: str, scope: str, blocks: Iterable[Sequence[str]], closing: str) -> str:
    """Join blocks of lines into a report, between the two marker lines by which its reader finds it."""
    body = "\n\n".join("\n".join(block) for block in blocks if block)
    return f"===== OPENCODE {opening} — {heading_line(scope)} =====\n{body}\n===== END OF {closing} ====="


def finding_lines(finding: Finding) -> list[str]:
    """Return a finding's lines in the text report. One that no longer stands shows no quote and no fix."""
    place = finding.path or "no file"
    if finding.line:
        place = f"{finding.path}:{finding.line}"
    if len(finding.seats) > 1:
        place += f" ({', '.join(finding.seats[:-1])} and {finding.seats[-1]} agree)"
    elif finding.seats:
        place += f" ({finding.seats[0]})"
    lines = [heading_line(f"{finding.id} [{finding.severity}] {finding.title}"), *indented(place)]
    if finding.stands:
        quoted = indented(finding.quote)[:6]
        lines += ["    > " + line.removeprefix("    ") for line in quoted]
    lines += indented(finding.why)
    if finding.stands:
        lines += indented(finding.fix, "Fix: ")
    return lines + indented(finding.remark, "Note: ")


def sarif_result(finding: Finding) -> Json:
    """Describe a finding as a result in SARIF, the format that code scanning services read."""
    fix = f"Fix: {finding.fix}" if finding.fix else ""
    text = "\n\n".join(filter(None, (finding.title, finding.why, fix, finding.remark)))
    text = re.sub(r"([\\\[\]])", r"\\\1", text)  # unescaped brackets would be read as a link
    locations = []
    if finding.line:
        artifact = {"uri": url_parse.quote(os.fsencode(finding.path)), "uriBaseId": "%SRCROOT%"}
        locations.append({"physicalLocation": {"artifactLocation": artifact, "region": {"startLine": finding.line}}})
    return {
        "ruleId": "finding",
        "level": "note" if finding.status == "reference" else SARIF_LEVELS[finding.severity],
        "message": {"text": text},
        "locations": locations,
        "properties": {key: getattr(finding, key) for key in ("id", "status", "severity", "seats")},
    }


def sarif_log(findings: Sequence[Finding], failures: Sequence[str], notes: Sequence[str], complete: bool) -> Json:
    """Return a SARIF 2.1.0 log of the findings that stand, with the failures and notes as notifications."""
    rule = {"id": "finding", "shortDescription": {"text": "Review finding"}}
    levels = {**dict.fromkeys(failures, "error"), **dict.fromkeys(notes, "note")}
    notifications = [{"level": level, "message": {"text": text}} for text, level in levels.items()]
    run = {
        "tool": {"driver": {"name": NAME, "version": __version__, "rules": [rule]}},
        "invocations": [{"executionSuccessful": complete, "toolExecutionNotifications": notifications}],
        "results": [sarif_result(finding) for finding in findings if finding.stands],
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


# ---- Running the stages of a gate ------------------------------------------------------------------------------------

STAGES_AT_ONCE = 8
STAGE_CALLS = 25  # the most steps that a stage's model may take, as it reads the repository, before it answers
HEARTBEAT_SECONDS = 15
# Where the sources of dependencies lie: the variable that names a folder, its usual value, and the path inside it.
DEPENDENCY_CACHES = (("GOMODCACHE", "", ""), ("GOPATH", "~/go", "pkg/mod"), ("CARGO_HOME", "~/.cargo", "registry/src"))


def log_review(text: str) -> None:
    progress(f"[opencode-review] {one_line(text, 600)}")


def review_settings() -> Settings:
    """Load the settings for a gate, and log the warnings about them."""
    settings = load_settings(".").require("review")
    for warning in settings.warnings_for("review"):
        log_review(f"warning: {warning}")
    return settings


def stage_choice(settings: Settings, stage: str) -> tuple[str, str]:
    """Return the model and variant that the settings name for a stage. Either may be ""."""
    return settings[f"review.{stage}Model"], settings[f"review.{stage}Variant"]


def dependency_folders(settings: Settings) -> list[str]:
    """Return the folders outside the repository that models may read: the user's choice, and the caches."""
    folders = list(settings["review.depDirs"])
    for variable, usual, inner in DEPENDENCY_CACHES:
        base = os.environ.get(variable, "").partition(os.pathsep)[0] or usual
        if base:
            folders.append(os.path.join(base, inner))
    found = {folder: os.path.realpath(os.path.expanduser(folder)) for folder in folders}
    for name in settings["review.depDirs"]:
        if not os.path.isdir(found[name]):
            log_review(f"warning: {name}, in review.depDirs, is not a folder")
    return list(dict.fromkeys(filter(os.path.isdir, found.values())))


async def endpoint_models(endpoint: Endpoint) -> list[str]:
    """Return the models that an endpoint lists, if it does. Raise OSError if it cannot be reached."""

    async def fetch() -> list[str]:
        headers = {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        url = endpoint.url.removesuffix("/chat/completions") + "/models"
        async with HttpExchange("GET", url, headers) as exchange:
            listing = json.loads(await exchange.body())
            return [model["id"] for model in listing["data"]]

    try:
        return await with_deadline(fetch(), 5)
    except (asyncio.TimeoutError, ValueError, KeyError, TypeError, RecursionError, FormatProblem):
        return []


def check_offered(name: str, offered: Sequence[str]) -> None:
    """Raise a ModelProblem if an endpoint's list clearly lacks the model.

    The test is loose, as a server with one model takes any name, and others add a tag or a prefix to theirs.
    """
    untagged = name.partition(":")[0]
    if len(offered) > 1 and not any(untagged in str(offer) for offer in offered):
        raise ModelProblem("unknown", f"the endpoint has no model {name}{did_you_mean(name, map(str, offered))}")


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """Await all the work, as `gather` does, but let each piece clean up before a failure or cancellation is raised."""
    outcomes = await asyncio.gather(*work, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return cast("list[T]", outcomes)


class StageRunner:
    """Asks models for the stages of one run, and keeps what that cost and what failed.

    A stage is one job for a model, such as a seat, the chair or the fact-check. `open` chooses the models, and `ask`,
    which works only inside it, records each chat and failure.
    """

    def __init__(self, settings: Settings, root: str) -> None:
        self.settings = settings
        self.repository = repository_tools(root, dependency_folders(settings))
        self.host: Host | None = None  # the private server; None when the models are behind an endpoint
        self.models: dict[str, Model] = {}  # for each stage
        self.chats: list[Chat] = []  # all that have started, for their usage
        self.running: dict[str, tuple[Chat, float]] = {}  # by label, with the time at which each started
        self.failures: list[str] = []
        self.provider_failed = False  # a failure was the provider's, so a later run may succeed

    @property
    def usage(self) -> Usage:
        return functools.reduce(Usage.plus, (chat.usage for chat in self.chats), Usage())

    def exit_status(self, threshold_reached: bool) -> int:
        """Return the gate's exit status. A failed stage outranks --fail-on, as the report is then incomplete."""
        if self.failures and self.provider_failed:
            return 3
        if self.failures:
            return 1
        if threshold_reached:
            return 4
        return 0

    def degraded_lines(self) -> list[str]:
        return bullet_list("DEGRADED: this report is incomplete.", self.failures)

    def usage_lines(self) -> list[str]:
        return [f"Usage: {self.usage}"] if self.chats else []

    def outcome(self) -> Json:
        """Return the fields that the JSON reports of both gates share."""
        return {
            "degraded": bool(self.failures),
            "failures": self.failures,
            "models": {stage: str(model) for stage, model in self.models.items()},
            "usage": self.usage._asdict(),
        }

    @contextlib.asynccontextmanager
    async def open(self, wanted: Mapping[str, tuple[str, str]]) -> AsyncIterator[None]:
        """Make the models ready for `ask`, on a private server unless they are behind an endpoint.

        `wanted` has the model and variant that each stage names. All are checked before anything is spent.
        """
        # Python 3.9 ties these two to the loop in which they are made, so `__init__` is too early.
        self.slots = asyncio.Semaphore(STAGES_AT_ONCE)
        self.over_quota = asyncio.Event()
        async with contextlib.AsyncExitStack() as stack:
            if self.settings["review.baseURL"]:
                await self.choose_at_endpoint(wanted)
            else:
                names = [name or self.settings["review.defaultModel"] for name, _ in wanted.values()]
                if self.settings["review.provider"]:  # the full names are not known until the catalog is read
                    names = []
                server = private_server(self.repository.folders, names)
                self.host = await stack.enter_async_context(server)
                catalog = await self.host.catalog()
                self.models = {stage: self.choose(catalog, *named) for stage, named in wanted.items()}
            heartbeat = asyncio.ensure_future(self.heartbeat())
            stack.callback(heartbeat.cancel)
            try:
                yield
            finally:
                log_review(f"usage: {self.usage}")

    def choose(self, catalog: Catalog, named: str, variant: str) -> Model:
        """Find in OpenCode's catalog the model that a stage names, or the default model if it names none."""
        name = named or self.settings["review.defaultModel"] or catalog.default
        prefix = self.settings["review.provider"].rstrip("/")
        if prefix and "/" not in named and not name.startswith(prefix + "/"):
            # The prefix goes before the whole name, or else takes the place of the name's own provider.
            spellings = (f"{prefix}/{name}", f"{prefix}/{name.partition('/')[2]}")
            name = next((spelling for spelling in spellings if spelling in catalog.offers), spellings[0])
        bare_name, _, suffix = name.rpartition(":")  # as in "provider/model:high"
        if name not in catalog.offers and bare_name in catalog.offers:
            name = bare_name
            variant = variant or suffix
        usual_variant = "" if named else "high"
        model = catalog.find(name, variant or usual_variant)
        if variant and model.variant != variant:
            offered = ", ".join(catalog.offers[name].variants) or "none"
            raise ModelProblem("unknown", f"{model} has no variant {variant}", f"It has: {offered}.")
        return model

    async def choose_at_endpoint(self, wanted: Mapping[str, tuple[str, str]]) -> None:
        """Choose each stage's model at an endpoint. That has no default, so a stage without one borrows another's."""
        keys = ("defaultModel", "model", "chairModel", *(f"{stage}Model" for stage in STAGES))
        configured = (self.settings[f"review.{key}"] for key in keys)
        default = next(filter(None, configured), "")
        if not all(name or default for name, _ in wanted.values()):
            raise UsageProblem("review.baseURL needs a model", "Set review.defaultModel, or one for each stage.")
        offered = []
        with contextlib.suppress(OSError):  # the stages will say so
            offered = await endpoint_models(configured_endpoint(self.settings, "review"))
        host = url_parse.urlsplit(self.settings["review.baseURL"]).hostname or ""
        for stage, (name, variant) in wanted.items():
            check_offered(name or default, offered)
            self.models[stage] = Model(host, name or default, variant)

    async def heartbeat(self) -> None:
        """Log the running stages now and then, so that a long wait does not look like a hang."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for label, (chat, started) in self.running.items():
                log_review(f"{label}: working for {time.monotonic() - started:.0f} s; {chat.usage}")

    def new_chat(self, model: Model, label: str, system: str, looks: bool) -> Chat:
        """Make the chat for one stage. If `looks` is true, its model may read the repository."""
        brief = Brief(f"[review] {label}", system)
        if looks:
            brief = brief._replace(tools=REPOSITORY_TOOLS, run_tool=self.repository.look, max_calls=STAGE_CALLS)
        if self.host:
            return HostChat(brief, self.host, model)
        endpoint = configured_endpoint(self.settings, "review")._replace(stream=True)
        return EndpointChat(brief, endpoint, model.id, model.variant)

    async def ask(
        self, stage: str, label: str, system: str, question: str, accept: Callable[[str], T], looks: bool = True
    ) -> T | None:
        """Ask a stage's model, and return its answer as `accept` reads it. If that fails, record why and return None.

        `label` names this call in the log. Once any model is over its quota, every stage stops.
        """
        chat = self.new_chat(self.models[stage], label, system, looks)
        async with self.slots:
            self.chats.append(chat)
            self.running[label] = (chat, time.monotonic())
            try:
                return await self.unless_over_quota(label, chat, cast(str, storable(question)), accept)
            except ModelProblem as problem:
                if problem.kind == "quota":
                    self.over_quota.set()
                if problem.kind in ("quota", "provider", "transient"):
                    self.provider_failed = True
                self.failures.append(f"{label}: {problem}")
                log_review(f"{label}: FAILED: {problem}")
                return None
            finally:
                del self.running[label]
                await chat.forget()

    async def unless_over_quota(self, label: str, chat: Chat, question: str, accept: Callable[[str], T]) -> T:
        """Wait for the chat's answer, but raise a ModelProblem as soon as another stage runs out of quota."""
        stopped = ModelProblem("quota", "stopped, as a provider's quota is spent")
        if self.over_quota.is_set():
            raise stopped
        variant = f" ({chat.model.variant})" if chat.model.variant else ""
        log_review(f"{label}: started on {chat.model}{variant}")
        answer = asyncio.ensure_future(chat.ask(question, accept, self.settings["review.timeout"]))
        stop = asyncio.ensure_future(self.over_quota.wait())
        try:
            await asyncio.wait([answer, stop], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise stopped
            result = answer.result()
        finally:
            answer.cancel()
            stop.cancel()
        _, started = self.running[label]
        log_review(f"{label}: done in {time.monotonic() - started:.1f} s; {chat.usage}")
        return result


# ---- A gate in the background ----------------------------------------------------------------------------------------

WITHIN = argument(
    "--within",
    "work in the background, and exit 75 if it is not done by then; the same command again picks it up",
    type=float,
    metavar="SECONDS",
)
STILL_RUNNING = 75  # the exit status that sysexits.h calls EX_TEMPFAIL
UNCOLLECTED_SECONDS = 900  # a result that nobody has picked up for this long is stale, and the job is run again
# A shell script that runs its arguments and writes their exit status to the file $0, even after an interrupt.
RECORD_STATUS = 'trap : INT TERM; "$@"; echo $? >"$0"'


def work_tree_state() -> str:
    """Return an id of the work tree's content, by which a later change to it can be noticed."""
    with tempfile.TemporaryDirectory(prefix=NAME + "-") as scratch:
        return Checkout(".", scratch).snapshot()


def start_job(job: str, lock: int, arguments: Sequence[str]) -> None:
    """Run a gate in the background, keeping its output, log and exit status in the folder `job`.

    This is the one child that outlives us, as it was asked to. It holds the lock for as long as it runs.
    """
    with contextlib.suppress(FileNotFoundError):
        os.unlink(job + "/status")
    write_file(job + "/tree", work_tree_state())
    recording = ["/bin/sh", "-c", RECORD_STATUS, job + "/status", *own_command(*arguments)]
    with open(job + "/out", "wb") as out, open(job + "/log", "wb") as log:
        process = subprocess.Popen(
            recording, stdin=subprocess.DEVNULL, stdout=out, stderr=log, pass_fds=[lock], start_new_session=True
        )
    write_file(job + "/pid", str(process.pid))


def job_ends(job: str, seconds: float) -> bool:
    """Wait up to `seconds` for a job to end, and return whether it did."""
    deadline = time.monotonic() + seconds
    while is_locked(job + "/lock"):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)
    return True


def job_folder(arguments: list[str]) -> str:
    """Return the folder of a job. The same project, arguments and variables always lead to the same one."""
    variables = sorted((name, value) for name, value in os.environ.items() if name.startswith("OPENCODE_REVIEW_"))
    identity = repr((project_root("."), arguments, variables))
    return state_folder("jobs", digest(identity)[:24])


def collect_job(job: str, name: str) -> int:
    """Print the report of a job that has ended, remove its folder, and return its exit status."""
    if read_text(job + "/tree") != work_tree_state():
        log_review("warning: files have changed since this run began, and its report does not cover that")
    output = read_bytes(job + "/out")
    status_file = job + "/status"
    status = read_text(status_file).strip() if os.path.exists(status_file) else ""
    shutil.rmtree(job)
    if not status or int(status) > 128:  # a shell reports death by a signal as 128 plus its number
        raise Problem(f"the {name} was stopped before it finished", "Run the same command to start it again.")
    sys.stdout.buffer.write(output)
    return int(status)


def run_within(options: argparse.Namespace, name: str, positional: str | None) -> int:
    """Start a gate as a background job, or pick up the same job again, and wait for it as long as --within says.

    This is for callers whose shell has a time limit. An interrupt stops the job too.
    """
    arguments = [name, "--format", options.format]
    if options.fail_on:
        arguments += ["--fail-on", options.fail_on]
    if positional is not None:
        arguments += ["--", positional]
    job = job_folder(arguments)
    status_file = job + "/status"
    try:
        lock = take_lock(job + "/lock")
        if lock is not None:  # no such job is running
            if not os.path.exists(status_file) or time.time() - os.path.getmtime(status_file) > UNCOLLECTED_SECONDS:
                start_job(job, lock, arguments)
            os.close(lock)
        ended = job_ends(job, options.within)
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):
            if is_locked(job + "/lock"):
                os.killpg(int(read_text(job + "/pid")), signal.SIGINT)
                job_ends(job, 10)
        shutil.rmtree(job, ignore_errors=True)
        raise
    for line in read_bytes(job + "/log").decode("utf-8", "replace").splitlines():
        progress(line)
    if not ended:
        log_review("still running. Run the same command again to go on waiting.")
        return STILL_RUNNING
    return collect_job(job, name)


# ---- Saved reviews ---------------------------------------------------------------------------------------------------

SAVED_SCHEMA = 1


class PriorFindings(NamedTuple):
    """The findings to verify: with ids already, or still in prose."""

    source: str  # as the report names it
    findings: list[Finding] | None  # None if a model must first extract them from `prose`
    prose: str = ""
    commit: str = ""  # that they were made about, where the source says
    degraded: bool = False  # the review that made them did not finish
    has_replies: bool = False  # the prose may hold the author's answers


class SavedRun(NamedTuple):
    """A review as `save_run` left it in the git folder."""

    folder: str
    header: Json  # the front matter of its report.md
    prior: PriorFindings

    def sha(self, key: str) -> str:
        """Return an object id from the header, without a leading dash, which git would take for an option."""
        return str(self.header.get(key) or "").lstrip("-")

    def diff(self) -> str:
        """Return the diff that was reviewed, or "" if it was not saved."""
        path = self.folder + "/reviewed.diff"
        if not os.path.exists(path):
            return ""
        return read_bytes(path, MAX_DIFF_BYTES).decode("utf-8", "replace")


def save_run(checkout: Checkout, header: Json, report: str, diff: str, findings: Sequence[Finding]) -> str:
    """Save a review for `verify` inside the git folder, mark it as the latest, and return its folder."""
    base = checkout.git_dir + "/opencode-review"
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    commit = header["head_sha"][:8] or "0" * 8
    name = stem = f"runs/{moment}-{commit}"
    for number in itertools.count(2):  # two runs may end in the same second
        with contextlib.suppress(FileExistsError):
            os.makedirs(f"{base}/{name}")
            break
        name = f"{stem}-{number}"
    folder = f"{base}/{name}"
    fields = {"schema": SAVED_SCHEMA, **header}
    front = "".join(f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in fields.items())
    write_file(folder + "/report.md", f"---\n{front}---\n{report}\n")
    write_file(folder + "/reviewed.diff", diff)
    entries = [finding._asdict() for finding in findings]
    write_file(folder + "/findings.json", json.dumps({"findings": entries}, indent=1))
    shutil.copytree(checkout.objects, folder + "/objects")  # what the snapshot of the work tree added
    write_file(base + "/latest", name + "\n")
    return folder


def parse_prior_findings(text: str) -> PriorFindings:
    """Read what `review --format json` prints, or any list of findings in that shape."""
    data = parse_jsonc(text)
    entries = data.get("findings") if isinstance(data, dict) else data
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise FormatProblem('there is no list of "findings", each an object')
    findings: dict[str, Finding] = {}
    for number, entry in enumerate(entries, 1):
        try:
            finding = read_finding({**entry, "severity": entry.get("severity") or "medium"})
        except FormatProblem as problem:
            raise FormatProblem(f"finding {number}: {problem}") from None
        name = field_text(entry, "id") or f"F{number}"
        digits = re.match(r"\d{1,9}(?!\d)", field_text(entry, "line"))  # the 12 of "12-14"
        line = int(digits[0]) if digits else None
        if name in findings:
            raise FormatProblem(f"two findings have the id {one_line(name, 40)}")
        status = field_text(entry, "status").lower() or finding.status
        findings[name] = finding._replace(id=name, status=status, line=line)
    commit = ""
    if dig(data, "scope_mode") in ("branch", "commit"):  # uncommitted work is in no commit
        commit = str(dig(data, "head_sha", default=""))
    degraded = dig(data, "degraded") is True or dig(data, "reviewed") is False
    return PriorFindings("", list(findings.values()), commit=commit, degraded=degraded)


def load_run(checkout: Checkout, name: str) -> SavedRun | None:
    """Load the saved review with this name or path. With no name, load the latest, or return None if there is none."""
    base = checkout.git_dir + "/opencode-review"
    if name:
        folders = [os.path.join(parent, name) for parent in (base, base + "/runs", os.getcwd())]
    elif os.path.exists(base + "/latest"):
        folders = [os.path.join(base, tidy(read_text(base + "/latest")).strip())]
    else:
        return None
    folders = [os.path.normpath(path).removesuffix("/report.md") for path in folders]
    folder = next((path for path in folders if os.path.isfile(path + "/report.md")), "")
    if not folder and name:
        raise Problem(f"there is no saved review {name}", f"They are in {tilde(base)}/runs.")
    if not folder:
        return None
    header, report = parse_file(folder + "/report.md", parse_front_matter)
    if header.get("schema") != SAVED_SCHEMA:
        cause = f"{tilde(folder)}/report.md is not a saved review of schema {SAVED_SCHEMA}"
        raise Problem(cause, "It may be from a newer version.")
    listed = folder + "/findings.json"
    findings = None  # without that file, they are extracted from the report's prose
    if os.path.exists(listed):
        findings = parse_file(listed, parse_prior_findings).findings
    source = f"saved review {os.path.basename(folder)}"
    return SavedRun(folder, header, PriorFindings(source, findings, report, degraded=bool(header.get("degraded"))))


# ---- Checklists ------------------------------------------------------------------------------------------------------

MAX_GUIDE_CHARS = 12000
# A line of front matter with patterns that YAML would misread, such as "match: *.py" or "- {a,b}/*". The groups are
# what leads up to the patterns, and the patterns without any comment after them.
BARE_PATTERNS = regex(r"^(match:[ \t]*|[ \t]*-[ \t]+)(\[.*\]|[*{].*?)(?:[ \t]+#.*)?[ \t]?$", re.M)


class Checklist(NamedTuple):
    """What a seat should look for in the files that match some patterns.

    Checklists sort by their fields, and the first that matches a file wins.
    """

    rank: int  # 0 for the project's, 1 for the user's, and 2 for ours
    order: int  # within its rank, as its front matter gives it
    name: str
    patterns: tuple[str, ...]
    body: str

    def text(self) -> str:
        """Return the checklist as a part of a prompt. A project's own is fenced, as its words are not trusted."""
        body = head_and_tail(redact(self.body), MAX_GUIDE_CHARS)
        if self.rank == 0:
            return prompt("review-project-checklist", name=self.name, text=fenced("checklist", body))
        return prompt("review-checklist", name=self.name, text=body)


def parse_checklist(text: str) -> Checklist:
    """Read a checklist from Markdown with front matter. The caller fills in its rank and name.

    People write `match: *.py, *.pyi` with no quotes, which YAML would take for an alias, so these are added first.
    """

    def quoted(found: re.Match[str]) -> str:
        words = re.sub(r"""["']""", "", found[2].strip().removeprefix("[").removesuffix("]"))
        return found[1] + json.dumps(words, ensure_ascii=False)

    front, closing, rest = tidy(text).lstrip().partition("\n---")
    header, body = parse_front_matter(BARE_PATTERNS.sub(quoted, front) + closing + rest)
    given = header.get("match")
    order = header.get("order", 50)
    if not given or not isinstance(given, (str, list)):
        raise FormatProblem("a checklist needs front matter with `match:` and its file patterns")
    if type(order) is not int:
        raise FormatProblem("`order` must be a whole number")
    if not body.strip():
        raise FormatProblem("the checklist has no text below its front matter")
    words = given if isinstance(given, str) else " ".join(map(str, given))
    patterns = []
    for pattern in re.findall(r"(?:\{[^{}\s]*\}|[^\s,;])+", words):  # the comma in *.{c,h} does not end a pattern
        if pattern.endswith("/"):  # a folder stands for all that is in it
            pattern += "*"
        patterns.append(pattern)
    return Checklist(rank=0, order=order, name="", patterns=tuple(patterns), body=body.strip())


def load_checklists(settings: Settings) -> list[Checklist]:
    """Load the project's checklists, the user's and ours, in the order in which they are tried."""
    lists = []
    folders = (settings.root + "/.opencode/review-rules", user_folder("review-rules"), data_path("rules", "review"))
    for rank, folder in enumerate(folders):
        for path in files_under(folder):
            name, extension = os.path.splitext(os.path.basename(path))
            is_checklist = extension.lower() == ".md" and name.lower() != "readme"
            if is_checklist and settings.found(path, from_project=rank == 0):
                lists.append(parse_file(path, parse_checklist)._replace(rank=rank, name=name))
    return sorted(lists)


def checklists_for(paths: Iterable[str], lists: Sequence[Checklist]) -> list[Checklist]:
    """Return the first checklist that matches each file, without repeats."""
    matched = []
    for path in paths:
        for checklist in lists:
            if any(path_matches(pattern, path) for pattern in checklist.patterns):
                matched.append(checklist)
                break
    return list(dict.fromkeys(matched))


# ---- The review committee --------------------------------------------------------------------------------------------


class Bundle(NamedTuple):
    """A part of the diff that the whole committee takes on its own."""

    files: Sequence[FileDiff]
    suffix: str  # of its stages' labels, such as " 2/3"
    briefing: str  # the question that each seat is asked


def own_agent(name: str) -> tuple[str, str, str]:
    """Return the prompt, model and variant of one of the user's agents."""
    config = users_agents()
    if name not in config.agents:
        raise UsageProblem(f"your own OpenCode configuration has no agent {name}{did_you_mean(name, config.agents)}")
    persona = str(config.agent_value(name, "prompt", "system")[0] or "")
    model, _, variant = str(config.agent_value(name, "model")[0] or "").partition("#")
    return persona, model, variant or str(config.agent_value(name, "variant")[0] or "")


def concerned(files: Sequence[FileDiff], findings: Iterable[Finding]) -> Sequence[FileDiff]:
    """Return the files that the findings name, or all of them if a finding lies elsewhere."""
    paths = {finding.path for finding in findings}
    if paths <= {file.path for file in files}:
        return [file for file in files if file.path in paths]
    return files


class Committee:
    """Reviews each bundle of the diff: the seats at once, then the chair, then the fact-check.

    It holds the plan that the settings give. While `run` works, it adds to `notes` and updates `fact_check`.
    """

    def __init__(self, stages: StageRunner, scope: Scope, files: Sequence[FileDiff]) -> None:
        self.stages = stages
        self.settings = stages.settings
        self.scope = scope
        self.files = files
        self.parts = bundles_of(files, self.settings["review.bundleBytes"])
        self.checklists: list[Checklist] = []
        if self.settings["review.rules"]:
            self.checklists = load_checklists(self.settings)
        self.alone = bool(self.settings["review.model"] or self.settings["review.agent"])  # one reviewer, and no chair
        self.seats = ["reviewer"] if self.alone else list(dict.fromkeys(self.settings["review.seats"]))
        self.checks_facts = self.settings["review.factcheck"] and not self.alone
        self.fact_check: Literal["off", "skipped", "applied", "failed"] = "skipped" if self.checks_facts else "off"
        self.numbers = {seat: itertools.count(1) for seat in self.seats}  # for ids such as swe-1, across all bundles
        self.notes: list[str] = []
        self.persona, self.wanted = self.casting()

    def casting(self) -> tuple[str, dict[str, tuple[str, str]]]:
        """Return the lone reviewer's own prompt, if any, and the model and variant that each stage names."""
        settings = self.settings
        if self.alone:
            persona = model = variant = ""
            if settings["review.agent"]:
                persona, model, variant = own_agent(settings["review.agent"])
            if settings["review.model"]:
                model = settings["review.model"]
                variant = ""  # the agent's variant belongs to the agent's model
            return persona, {"reviewer": (model, settings["review.variant"] or variant)}
        if settings["review.variant"]:
            log_review("warning: review.variant is ignored without review.model or review.agent")
        wanted = {seat: stage_choice(settings, SEATS[seat]) for seat in self.seats}
        wanted["chair"] = stage_choice(settings, "chair")
        if self.checks_facts:
            wanted["factcheck"] = stage_choice(settings, "factcheck")
        return "", wanted

    def briefing(self, files: Sequence[FileDiff]) -> str:
        """Write the seats' question for one bundle: the project's conventions, the checklists, and the diff."""
        paths = dict.fromkeys(file.path for file in files)
        repository = self.stages.repository
        parts = []
        with contextlib.suppress(Problem, OSError):
            guide = head_and_tail("\n".join(repository.lines("AGENTS.md")), MAX_GUIDE_CHARS)
            parts.append(prompt("review-conventions", text=fenced("conventions", guide)))
        parts += [checklist.text() for checklist in checklists_for(paths, self.checklists)]
        if len(self.parts) > 1:
            others = [file.path for file in self.files if file.path not in paths]
            parts.append(prompt("review-part", others=one_line(", ".join(others), 3000) or "the same files"))
        dependencies = repository.folders[1:]  # the first is the repository itself
        if dependencies:
            parts.append(prompt("review-dependencies", folders=", ".join(dependencies)))
        parts.append(prompt("review-request", scope=self.scope.text, diff=fenced("diff", diff_text(files))))
        return "\n\n".join(parts)

    def anchor(self, finding: Finding) -> Finding:
        return anchor(finding, self.files, self.stages.repository)

    async def sit(self, seat: str, bundle: Bundle) -> list[Finding]:
        """Ask one seat for its findings on a bundle, and place each by its quote."""
        system = prompt("seat", role=self.persona or prompt(f"seat-{seat}"))
        raised = await self.stages.ask(seat, seat + bundle.suffix, system, bundle.briefing, read_findings)
        status = "confirmed" if self.alone else "unjudged"
        findings = []
        for finding in raised or ():
            name = f"{seat}-{next(self.numbers[seat])}"
            findings.append(self.anchor(finding._replace(id=name, status=status, seats=[seat], sources=[name])))
        return findings

    def merge(self, ruling: Finding, sources: Sequence[Finding]) -> Finding:
        """Join a ruling of the chair with the findings that it covers, which supply what it omits or misquotes."""
        seats = list(dict.fromkeys(seat for source in sources for seat in source.seats))
        ruling = ruling._replace(seats=seats, sources=[source.id for source in sources])
        if sources:
            ruling = ruling._replace(path=ruling.path or sources[0].path, why=ruling.why or sources[0].why)
        anchored = self.anchor(ruling)
        placed = next((source for source in sources if source.line), None)
        if placed and not anchored.line:
            return ruling._replace(path=placed.path, line=placed.line, quote=placed.quote)
        return anchored

    async def chair(self, raised: Sequence[Finding], bundle: Bundle) -> list[Finding]:
        """Have the chair merge the seats' findings and rule on them. Those that it passes over stay unjudged."""
        diff = fenced("diff", diff_text(concerned(bundle.files, raised)))
        question = prompt("chair-request", findings=findings_for_model(raised), diff=diff)
        accept = functools.partial(read_findings, statuses=CHAIR_STATUSES)
        rulings = await self.stages.ask("chair", "chair" + bundle.suffix, prompt("chair"), question, accept) or []
        ruled = []
        for ruling in rulings:
            sources = [finding for finding in raised if finding.id in ruling.sources]
            ruled.append(self.merge(ruling, sources))
        covered = {source for finding in ruled for source in finding.sources}
        return ruled + [finding for finding in raised if finding.id not in covered]

    async def check_facts(self, findings: Sequence[Finding], bundle: Bundle) -> list[Finding]:
        """Run the fact-check, which can only drop a finding, and only with a quote that really is in the diff."""
        standing = [finding for finding in findings if finding.stands]
        if not standing or not self.checks_facts:
            return list(findings)
        diff = fenced("diff", diff_text(bundle.files, self.settings["review.factcheckDiffMax"]))
        question = prompt("factcheck-request", findings=findings_for_model(standing), diff=diff)
        label = "fact-check" + bundle.suffix
        accept = functools.partial(answer_list, key="drop")
        drops = await self.stages.ask("factcheck", label, prompt("factcheck"), question, accept, looks=False)
        if drops is None:
            self.fact_check = "failed"
        elif self.fact_check != "failed":  # a failure for another bundle is not forgotten
            self.fact_check = "applied"
        proofs = {}
        for drop in drops or ():
            name, quote, reason = (field_text(drop, key) for key in ("id", "quote", "reason"))
            if quote_in_diff(bundle.files, quote):
                proofs[name] = f"{reason or 'The diff contradicts it.'}\n> {quote}"
        checked = []
        for finding in findings:
            if finding.stands and finding.id in proofs:
                finding = finding._replace(status="dropped", remark=proofs[finding.id])
            checked.append(finding)
        return checked

    async def deliberate(self, bundle: Bundle) -> list[Finding]:
        """Return the findings on one bundle, as the seats raise them and the chair rules on them."""
        by_seat = await together(self.sit(seat, bundle) for seat in self.seats)
        raised = list(itertools.chain.from_iterable(by_seat))
        if self.alone or not raised:
            return raised
        return await self.chair(raised, bundle)

    def note_sameness(self) -> None:
        """Add a note to the report if all seats run on one model, as they then tend to miss the same faults."""
        models = {str(self.stages.models[seat]) for seat in self.seats}
        if len(self.seats) > 1 and len(models) == 1:
            options = " and ".join(f"review.{SEATS[seat]}Model" for seat in self.seats[:2])
            self.notes.append(f"Every seat ran on {min(models)}. Different models would find more: set {options}.")

    async def run(self) -> list[Finding]:
        """Review every bundle at once, and return all the findings, numbered from F1."""
        total = len(self.parts)
        bundles = []
        for at, files in enumerate(self.parts, 1):
            suffix = f" {at}/{total}" if total > 1 else ""
            bundles.append(Bundle(files, suffix, self.briefing(files)))
        async with self.stages.open(self.wanted):
            self.note_sameness()
            ruled = await together(map(self.deliberate, bundles))
            numbers = itertools.count(1)
            numbered = [numbered_findings(findings, numbers) for findings in ruled]
            checked = await together(map(self.check_facts, numbered, bundles))
            return list(itertools.chain.from_iterable(checked))

    def reason_not_to_sit(self) -> str:
        """Say why no model need be asked, or return "".

        Raise a Problem, with the cost, for a diff that is too large.
        """
        size = sum(len(file.text) for file in self.files)
        seats = len(self.seats)
        calls = counted(len(self.parts) * seats, "model call")
        tokens = size * seats // 4  # a token is about four characters
        cost = f"at least {calls} and about {tokens:,} input tokens for the diff"
        if self.settings["review.dryRun"]:
            return f"DRY RUN: nothing was reviewed. A real run would cost {cost} (seats: {', '.join(self.seats)})."
        if not self.files:
            return "Nothing was reviewed: there is no change in this scope that can be shown to a model."
        if size > self.settings["review.diffMax"]:
            remedy = f"Review less, or set OPENCODE_REVIEW_DIFF_MAX={size}."
            raise Problem(f"the diff is {size:,} bytes, and would cost {cost}", remedy)
        return ""


# ---- The review gate -------------------------------------------------------------------------------------------------


MAX_LOGGED_SKIPS = 50


class ReviewRun:
    """One run of `review`: its scope, what the committee found, and the ways to tell it.

    Making one takes the snapshot and chooses the scope. `run` then fills in `findings` and `saved`.
    """

    def __init__(self, checkout: Checkout, settings: Settings, target: str | None) -> None:
        self.checkout = checkout
        self.settings = settings
        self.snapshot = checkout.snapshot()
        self.scope = scope = choose_scope(checkout, target, self.snapshot)
        self.files, self.skipped = reviewable(checkout.diff(scope.base, scope.tip), checkout.root)
        if scope.has_work_tree:
            self.skipped = list(dict.fromkeys(self.skipped + checkout.unsaved))
        self.head = checkout.head if scope.has_work_tree else scope.tip  # the last commit that is reviewed
        self.log_scope()
        self.stages = StageRunner(settings, checkout.root)
        self.committee = Committee(self.stages, scope, self.files)
        self.excuse = self.committee.reason_not_to_sit()  # why no model is asked; "" if they are
        self.findings: list[Finding] = []
        self.saved: str | None = None  # the folder in which the run was saved

    def log_scope(self) -> None:
        scope, checkout = self.scope, self.checkout
        both = ", BOTH included" if scope.mode == "both" else ""
        log_review(f"scope: {scope.text}{both}; {counted(len(self.files), 'file')} to review")
        if scope.left_out:
            log_review(f"left out: {scope.left_out}")
        for path, reason in self.skipped[:MAX_LOGGED_SKIPS]:
            log_review(f"skipped: {path} ({reason})")
        if len(self.skipped) > MAX_LOGGED_SKIPS:
            log_review(f"skipped: {len(self.skipped) - MAX_LOGGED_SKIPS:,} more, which the report names")
        if scope.mode != "commit" and self.head == checkout.head and checkout.was_pushed():
            log_review(f"warning: '{checkout.branch}' has been pushed, so a pull request may exist")

    def run(self) -> None:
        """Have the committee review the change, and save the result, unless stages failed and nothing was found."""
        if self.excuse:
            return
        self.findings = run_async(self.committee.run())
        if self.settings["review.save"] and (self.findings or not self.stages.failures):
            try:
                self.saved = save_run(self.checkout, self.header(), self.text(), diff_text(self.files), self.findings)
                log_review(f"saved: {tilde(self.saved)}")
            except OSError as error:
                log_review(f"warning: the run could not be saved: {explain(error)}")

    def about(self) -> Json:
        """Return the fields that say what was reviewed, for the saved header and the JSON report."""
        scope = self.scope
        return {"scope": scope.text, "scope_mode": scope.mode, "base_sha": scope.base, "head_sha": self.head}

    def header(self) -> Json:
        """Return the front matter of the saved report.

        `work_tree` is where the fix starts: even work that was left out of the review is no part of the fix.
        """
        is_current = self.head == self.checkout.head
        return {
            **self.about(),
            "included_uncommitted": self.scope.has_work_tree,
            "seats": " ".join(self.committee.seats),
            "factcheck": self.committee.fact_check,
            "degraded": bool(self.stages.failures),
            "branch": self.checkout.branch if is_current else "",
            "work_tree": self.snapshot if is_current else self.head,
        }

    def unreviewed(self) -> list[str]:
        """Describe the work that lies outside the scope, and each file that was skipped."""
        skipped = [f"{path} ({reason})" for path, reason in self.skipped]
        if self.scope.left_out:
            return [self.scope.left_out, *skipped]
        return skipped

    def text(self) -> str:
        blocks = [self.stages.degraded_lines()]
        if not self.findings and not self.stages.failures:
            blocks.append([self.excuse or "No findings."])
        gravest_first = sorted(self.findings, key=lambda finding: LEVELS.index(finding.severity))
        for status, heading in STATUS_HEADINGS.items():
            group = [finding for finding in gravest_first if finding.status == status]
            if group:
                blocks += [[f"## {heading} ({len(group)})"], *map(finding_lines, group)]
        blocks.append(bullet_list("## Not reviewed", self.unreviewed()))
        blocks.append([*map(heading_line, self.committee.notes), *self.stages.usage_lines()])
        return between_markers("COMMITTEE REVIEW", self.scope.text, blocks, "REVIEW")

    def notes(self) -> list[str]:
        return [self.excuse] if self.excuse else self.committee.notes

    def data(self) -> Json:
        return {
            **self.about(),
            "reviewed": not self.excuse,
            "findings": [each._asdict() for each in self.findings],
            "skipped": [each._asdict() for each in self.skipped],
            "left_out": self.scope.left_out or None,
            "notes": self.notes(),
            **self.stages.outcome(),
            "saved": self.saved,
        }

    def sarif(self) -> Json:
        notes = self.notes() + [f"Not reviewed: {each}" for each in self.unreviewed()]
        complete = not self.stages.failures and not self.settings["review.dryRun"]
        return sarif_log(self.findings, self.stages.failures, notes, complete)

    def reaches(self, level: str) -> bool:
        """Whether a finding this severe was found in the code, and nobody has doubted it."""
        failing = LEVELS[: LEVELS.index(level) + 1]
        return any(
            finding.severity in failing and finding.status in ("confirmed", "unjudged") and finding.line
            for finding in self.findings
        )


@command(
    "review",
    "review main --fail-on high",
    argument(
        "target", 'a ref to compare with, one commit, or "" for uncommitted work only', nargs="?", metavar="TARGET"
    ),
    argument("--fail-on", "exit 4 if a finding this severe stands", choices=LEVELS),
    WITHIN,
    argument("--format", "how to print the result", choices=("text", "json", "sarif"), default="text"),
)
def review_command(options: argparse.Namespace) -> int:
    """Have a committee of models review the branch and the uncommitted work."""
    if options.within is not None:
        return run_within(options, "review", options.target)
    settings = review_settings()
    with tempfile.TemporaryDirectory(prefix=NAME + "-") as scratch:
        review = ReviewRun(Checkout(".", scratch), settings, options.target)
        review.run()
    if options.format == "sarif":
        print(json.dumps(review.sarif()))
    else:
        show(options, review.data(), review.text)
    threshold_reached = bool(options.fail_on) and review.reaches(options.fail_on)
    return review.stages.exit_status(threshold_reached)


# ---- Findings to verify, and the fix ---------------------------------------------------------------------------------

GH_SECONDS = 120
# How findings in JSON open, with {" or [{", which tells them from prose that starts with a bracket.
JSON_START = regex(r'\s*(?:\[\s*)?\{\s*"')


def gh(root: str, *arguments: str) -> list[Any]:
    """Run GitHub's `gh`, and return the JSON values that it prints: one for each page."""
    program = find_program("gh")
    if not program:
        raise Problem("gh was not found", "Install it to read a pull request, or run `review` first.")
    environment = {name: value for name, value in os.environ.items() if name not in ("GH_FORCE_TTY", "CLICOLOR_FORCE")}
    try:
        done = subprocess.run(
            [program, *arguments], cwd=root, env=environment, input=b"", capture_output=True, timeout=GH_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Problem(f"gh {arguments[0]} gave no answer within {GH_SECONDS} s") from None
    if done.returncode:
        raise Problem(f"gh {arguments[0]} failed: {one_line(redact(done.stderr.decode('utf-8', 'replace')), 300)}")
    pages = []
    rest = done.stdout.decode("utf-8", "replace").strip()
    try:
        while rest:
            page, end = json.JSONDecoder().raw_decode(rest)
            pages.append(page)
            rest = rest[end:].lstrip()
    except (ValueError, RecursionError):
        raise Problem(f"gh {arguments[0]} did not print JSON") from None
    return pages


def comment_line(comment: Json) -> str:
    """Write a comment on a pull request as a line of JSON, so that it cannot pass for another author's."""
    author = dig(comment, "author", "login") or dig(comment, "user", "login")
    given = {key: comment[key] for key in ("id", "in_reply_to_id", "path", "line", "body") if comment.get(key)}
    return json.dumps({"author": author, **given}, ensure_ascii=False)


def pull_request_findings(checkout: Checkout, number: str) -> PriorFindings:
    """Fetch the reviews and comments of a pull request as prose. With no number, take this branch's."""
    if number and not number.isdecimal():
        raise UsageProblem(f"{number} is not the number of a pull request")
    named = [number] if number else []
    fields = "number,headRefName,headRefOid,comments,reviews"
    pull = dig(gh(checkout.root, "pr", "view", *named, "--json", fields), 0)
    number = number or str(dig(pull, "number", default=""))
    is_this_branch = dig(pull, "headRefName", default=checkout.branch) == checkout.branch
    if not is_this_branch and not checkout.contains(str(dig(pull, "headRefOid", default=""))):
        raise Problem(f"this checkout is not pull request {number}", f"Run `gh pr checkout {number}` first.")
    pages = gh(checkout.root, "api", "--paginate", f"repos/{{owner}}/{{repo}}/pulls/{number}/comments")
    inline = [comment for page in pages if isinstance(page, list) for comment in page]
    reviews = dig(pull, "reviews", default=[])
    remarks = dig(pull, "comments", default=[])
    comments = [comment_line(comment) for comment in (*reviews, *remarks, *inline) if dig(comment, "body")]
    commits = [dig(review, "commit", "oid") for review in reviews]
    commits += [dig(comment, "original_commit_id") for comment in inline]
    first_reviewed = str(next(filter(None, commits), ""))
    source = f"pull request {number}"
    if not comments:
        return PriorFindings(source, [], commit=first_reviewed, has_replies=True)
    return PriorFindings(source, None, prose="\n".join(comments), commit=first_reviewed, has_replies=True)


def file_findings(path: str) -> PriorFindings:
    """Read findings from a file, which holds either JSON or prose."""
    if not path:
        raise UsageProblem("the source `file` needs OPENCODE_REVIEW_VERIFY_FINDINGS")
    text = tidy(read_text(os.path.expanduser(path)))
    if not text.strip():
        raise Problem(f"{path} is empty")
    if "\0" in text:
        raise FormatProblem(f"{path}: not UTF-8 text", "Save it as UTF-8.")
    if path.lower().endswith((".json", ".jsonc")) or JSON_START.match(text):
        return parse_file(path, parse_prior_findings, text)._replace(source=path)
    return PriorFindings(path, None, text)


def gather_findings(checkout: Checkout, settings: Settings, number: str, run: SavedRun | None) -> PriorFindings:
    """Take the findings to verify from a pull request, a file or the saved review.

    Only one source is ever used, as the same finding in two wordings would be judged twice.
    """
    source, path = settings["review.verifySource"], settings["review.verifyFindings"]
    if number or source == "gh":
        return pull_request_findings(checkout, number)
    if source == "file" or (source == "auto" and path):
        return file_findings(path)
    if run:
        return run.prior
    if source == "artifact":
        raise Problem("there is no saved review", "Run `review` first.")
    try:
        return pull_request_findings(checkout, "")
    except Problem as problem:
        raise Problem(f"there is no saved review, and {problem}") from None


class FixStart(NamedTuple):
    """Where the fix starts."""

    commit: str  # the last one that was reviewed
    tree: str  # the files as they were reviewed, with any uncommitted work
    reviewed: str = ""  # the diff that was reviewed, where it was saved
    is_exact: bool = True  # else what follows `tree` may hold the reviewed work too


def start_of_run(checkout: Checkout, run: SavedRun) -> FixStart:
    """Rebuild the files as a saved review saw them.

    It tries the saved snapshot, then the reviewed diff laid over its commit, and at last the commit alone.
    """
    base, head, snapshot = (run.sha(key) for key in ("base_sha", "head_sha", "work_tree"))
    if os.path.isdir(run.folder + "/objects"):
        checkout.alternates.append(run.folder + "/objects")
    if run.header.get("branch") not in (None, "", checkout.branch) and not checkout.contains(head):
        log_review(f"warning: that review was of the branch '{run.header['branch']}', which is not checked out")
    start = FixStart(head, "", run.diff())
    trees = [snapshot]
    if not run.header.get("included_uncommitted"):
        trees.append(head)
    for tree in filter(None, trees):
        with contextlib.suppress(Problem):
            checkout.git("read-tree", tree)
            return start._replace(tree=checkout.git("write-tree"))  # which fails if git has since pruned a part
    for commit in filter(None, (base, head)):
        with contextlib.suppress(Problem):
            checkout.git("read-tree", commit)
            checkout.git("apply", "--cached", "--whitespace=nowarn", "--", run.folder + "/reviewed.diff")
            return start._replace(tree=checkout.git("write-tree"))
    nearest = checkout.commit(head) or checkout.commit(base)
    if not nearest:
        raise Problem("the reviewed commit is no longer in this repository", "Set OPENCODE_REVIEW_VERIFY_SINCE.")
    return start._replace(tree=nearest, is_exact=False)


def find_start(checkout: Checkout, settings: Settings, run: SavedRun | None, prior: PriorFindings) -> FixStart:
    """Decide where the fix starts: at the commit that the user or the findings name, else at the saved review."""
    named = settings["review.verifySince"]
    commit = checkout.commit(named or prior.commit)
    if commit:
        return FixStart(commit, commit)
    if named:
        raise UsageProblem(f"{named} is not a commit of this repository")
    if run:
        return start_of_run(checkout, run)
    if prior.commit:
        cause = f"the reviewed commit, {one_line(prior.commit, 40)}, is not in this repository"
        raise UsageProblem(cause, "Fetch it, or set OPENCODE_REVIEW_VERIFY_SINCE.")
    raise UsageProblem("these findings do not say which commit was reviewed", "Set OPENCODE_REVIEW_VERIFY_SINCE to it.")


class Fix:
    """What has changed since the review: the files, and the messages of the commits. It is fixed once it is made."""

    def __init__(self, checkout: Checkout, start: FixStart, now: str) -> None:
        self.start = start
        changes = checkout.diff(start.tree, now)
        since = checkout.commit(start.commit)
        base = checkout.base_branch()
        is_on_base = checkout.branch == base.removeprefix("origin/")
        fork = "" if is_on_base else checkout.fork_point(base)
        is_ahead = fork not in ("", checkout.head)
        # The branch now leaves its base at another commit than the reviewed work did.
        self.rebased = is_ahead and checkout.fork_point(base, since) not in ("", fork)
        if self.rebased:  # leave out the files that only the base's own work touched
            ours = {*checkout.names(fork, now), *(file.path for file in parse_diff(start.reviewed))}
            changes = [file for file in changes if file.path in ours]
        self.changes_code = bool(changes)
        self.files, skipped = reviewable(changes, checkout.root)
        self.skipped = list(dict.fromkeys(each.path for each in skipped + checkout.unsaved))
        older = []  # the commits that the log leaves out, with their ancestors
        if since:
            older.append(f"^{since}")
        if is_ahead:
            older.append(f"^{fork}")
        self.messages = checkout.git("log", "-50", "--format=%h %B", "HEAD", *older, "--", check=False).strip()
        # There are new commits, and together they change no file, as when one is made only to decline a finding.
        self.has_empty_commit = bool(self.messages) and checkout.contains(since) and not checkout.names(since, "HEAD")

    def may_answer(self, findings: Iterable[Finding]) -> bool:
        """Whether anything has happened that could answer a finding.

        Committing or rebasing the reviewed work answers nothing; a commit made to decline a finding does.
        """
        words = set(re.findall(r"[\w-]+", self.messages))
        return self.changes_code or self.has_empty_commit or any(finding.id in words for finding in findings)

    def context(self, limit: int) -> list[str]:
        """Return the parts of a prompt that a model needs in order to read the diff rightly."""
        parts = []
        if not self.start.is_exact:
            reviewed = head_and_tail(redact(self.start.reviewed), limit)
            parts.append(prompt("verify-reviewed", diff=fenced("reviewed", reviewed)))
        if self.rebased:
            parts.append(prompt("verify-rebased"))
        if self.messages:
            messages = head_and_tail(redact(self.messages), 20000)
            parts.append(prompt("verify-commits", messages=fenced("commits", messages)))
        if self.skipped:
            parts.append(prompt("verify-skipped", files=one_line(", ".join(self.skipped), 2000)))
        return parts


# ---- The verify gate -------------------------------------------------------------------------------------------------

FixVerdict = Literal["fixed", "partial", "not_fixed", "regressed", "declined", "unverifiable"]
# How the report words each verdict. A model may answer in either form.
VERDICTS: dict[FixVerdict, str] = {
    "fixed": "fixed",
    "partial": "partly fixed",
    "not_fixed": "not fixed",
    "regressed": "regressed",
    "declined": "declined with a reason",
    "unverifiable": "cannot verify",
}
CLOSED_VERDICTS = ("fixed", "declined")
MAX_PROSE_CHARS = 200000


class Ruling(NamedTuple):
    """Whether one finding was addressed, and the evidence for that."""

    verdict: FixVerdict
    evidence: str


def read_ruling(entry: Json) -> Ruling:
    """Read one of a model's verdicts. One that is unknown, or has no evidence, becomes "unverifiable"."""
    given = field_text(entry, "verdict")
    evidence = field_text(entry, "evidence")
    spelling = re.sub(r"[_-]", " ", given.lower())
    verdict = next((key for key, words in VERDICTS.items() if spelling in (key, words)), None)
    if not verdict:
        return Ruling("unverifiable", f'The model\'s verdict, "{one_line(given, 40)}", is not one of the six.')
    if not evidence:
        return Ruling("unverifiable", f'The model said "{VERDICTS[verdict]}", and gave no evidence.')
    return Ruling(verdict, evidence)


def read_rulings(text: str) -> tuple[dict[str, Ruling], list[str]]:
    """Read a model's answer into the ruling for each id, and the changes that no finding asked for."""
    rulings: dict[str, Ruling] = {}
    for entry in answer_list(text, "verdicts"):
        name = field_text(entry, "id")
        ruling = read_ruling(entry)
        earlier = rulings.setdefault(name, ruling)
        if earlier.verdict != ruling.verdict:
            rulings[name] = Ruling("unverifiable", "The model gave it two different verdicts.")
    unrequested = answer_object(text, "verdicts").get("unrequested") or []
    if not isinstance(unrequested, list):
        unrequested = [unrequested]
    return rulings, [redact(str(change)) for change in unrequested if change]


class Verification:
    """One run of `verify`: the findings and the fix, to which `run` adds the rulings and the notes."""

    def __init__(self, stages: StageRunner, prior: PriorFindings, fix: Fix) -> None:
        self.stages = stages
        self.settings = stages.settings
        self.prior = prior
        self.fix = fix
        self.scope = f"{prior.source}, since {fix.start.commit[:12] or 'the start'}"
        self.findings = [finding for finding in prior.findings or () if finding.stands]
        self.changed = fix.may_answer(self.findings)
        self.rulings: dict[str, Ruling] = {}  # by the id of the finding
        self.unrequested: list[str] = []  # the changes that no finding asked for
        self.notes: list[str] = []
        if prior.degraded:
            self.notes.append("That review did not finish, so it may have missed findings.")
        self.is_unread = False  # there are findings in prose that got no verdict

    def run(self) -> None:
        """Rule on each finding. A model is asked only if there are findings, and something has changed."""
        log_review(f"verify: {self.scope}; {counted(len(self.fix.files), 'changed file')}")
        is_prose = self.prior.findings is None
        if self.settings["review.dryRun"]:
            self.notes.append("DRY RUN: nothing was verified.")
            self.findings = []
        elif not is_prose and not self.findings:
            self.notes.append("There is no finding to verify.")
        elif not self.changed:
            self.notes.append(
                "Nothing has changed since the review, so no model was asked. Is this the right checkout?"
            )
            unchanged = Ruling("not_fixed", "Nothing has changed since the review.")
            self.rulings = {finding.id: unchanged for finding in self.findings}
            self.is_unread = is_prose
        elif is_prose and len(self.prior.prose) > MAX_PROSE_CHARS:
            raise Problem(f"the findings are longer than {MAX_PROSE_CHARS:,} characters", "Verify them in parts.")
        else:
            run_async(self.ask())

    def discussion(self) -> str:
        return fenced("discussion", redact(self.prior.prose))

    async def ask(self) -> None:
        """Have the model extract the findings if they are in prose, and then rule on them."""
        stages = self.stages
        async with stages.open({"verify": stage_choice(self.settings, "verify")}):
            if self.prior.findings is None:
                found = await stages.ask(
                    "verify", "extract", prompt("extract"), self.discussion(), read_findings, looks=False
                )
                self.findings = numbered_findings(found or (), itertools.count(1))
                if found == []:  # None would mean that the stage failed
                    self.notes.append("The model found no finding in that text.")
            if self.findings:
                answer = await stages.ask("verify", "verify", prompt("verify"), self.question(), read_rulings)
                self.rulings, self.unrequested = answer or ({}, [])

    def question(self) -> str:
        """Write the question about the findings and the fix, and add a note if the diff has to be cut."""
        limit = self.settings["review.verifyDiffMax"]
        if sum(len(file.text) for file in self.fix.files) > limit:
            self.notes.append(f"The model was shown only the first {limit:,} bytes of the diff (review.verifyDiffMax).")
        context = self.fix.context(limit)
        if self.prior.has_replies:
            context.append(prompt("verify-discussion", text=self.discussion()))
        paths = {each.path for each in self.findings}
        files = sorted(self.fix.files, key=lambda file: file.path not in paths)  # so that a cut spares these
        findings = "\n\n".join([findings_for_model(self.findings), *context])
        return prompt("verify-request", findings=findings, diff=fenced("diff", diff_text(files, limit)))

    def ruling(self, finding: Finding) -> Ruling:
        return self.rulings.get(finding.id) or Ruling("unverifiable", "The model gave no verdict for it.")

    def is_open(self) -> bool:
        """Whether any finding is neither fixed nor declined."""
        return self.is_unread or any(self.ruling(each).verdict not in CLOSED_VERDICTS for each in self.findings)

    def text(self) -> str:
        blocks = [self.stages.degraded_lines(), self.notes]
        if self.findings:
            given = Counter(self.ruling(each).verdict for each in self.findings)
            counts = {words: given[verdict] for verdict, words in VERDICTS.items()}
            blocks.append([f"{counted(len(self.findings), 'finding')}: {tally_text(counts)}."])
        for finding in self.findings:
            verdict, evidence = self.ruling(finding)
            blocks.append([heading_line(f"{finding.id} [{VERDICTS[verdict]}] {finding.title}"), *indented(evidence)])
        blocks += [bullet_list("## Changes that no finding asked for", self.unrequested), self.stages.usage_lines()]
        return between_markers("VERIFY", self.scope, blocks, "VERIFY")

    def data(self) -> Json:
        about = ("id", "title", "severity", "path", "line")
        verdicts = []
        for finding in self.findings:
            entry = {key: getattr(finding, key) for key in about}
            verdicts.append({**entry, **self.ruling(finding)._asdict()})
        return {
            "source": self.prior.source,
            "since": self.fix.start.commit,
            "changed": self.changed,
            "verdicts": verdicts,
            "unrequested": self.unrequested,
            "notes": self.notes,
            **self.stages.outcome(),
        }


@command(
    "verify",
    "verify --fail-on open",
    argument("pr", "take the findings from this pull request's comments", nargs="?", metavar="PR"),
    argument("--fail-on", "exit 4 unless each finding is fixed or declined", choices=("open",)),
    WITHIN,
    FORMAT,
)
def verify_command(options: argparse.Namespace) -> int:
    """Say, for each finding of the last review, whether it was addressed."""
    if options.within is not None:
        return run_within(options, "verify", options.pr)
    settings = review_settings()
    with tempfile.TemporaryDirectory(prefix=NAME + "-") as scratch:
        checkout = Checkout(".", scratch)
        now = checkout.snapshot()
        run = load_run(checkout, settings["review.verifyRun"])
        number = (options.pr or settings["review.verifyPr"]).lstrip("#")
        prior = gather_findings(checkout, settings, number, run)
        fix = Fix(checkout, find_start(checkout, settings, run, prior), now)
    verification = Verification(StageRunner(settings, checkout.root), prior, fix)
    verification.run()
    show(options, verification.data(), verification.text)
    threshold_reached = bool(options.fail_on) and verification.is_open()
    return verification.stages.exit_status(threshold_reached)


register_tool("review", ToolSettings(REVIEW_OPTIONS))


# ======================================================================================================================
# Part: Entry points
#
# The ways in. The relay plugin starts `relay`, which serves one project as a `RelayedProject`; `watch` serves a whole
# `WatchedServer` over HTTP. `install` and `start` attach us to OpenCode, and the `Doctor` checks the result. `main`
# finds the subcommand among those declared with `@command`, and turns a `Problem` into a message and an exit status.
#
# What must stay true: these learn of the tools from `register_tool`, and keep no list of their own; a file of the
# user's changes only on request; if our process dies, OpenCode carries on with its own prompts.
# ======================================================================================================================


# ---- The resident process --------------------------------------------------------------------------------------------

MAX_LINE_BYTES = 256 << 20
RECEIPT_SECONDS = 0.05  # one receipt covers all the events that come within this time


def become_owner() -> tuple[str, int | None]:
    """Return a new name for this process, and the lock by which others see that it lives, if one could be taken.

    The lock files of owners that have died are removed on the way.
    """
    owner = f"{os.getpid()}x{time.time_ns()}"
    lock = None
    with contextlib.suppress(OSError):
        lock = take_lock(owner_lock(owner))
        for path in map(owner_lock, os.listdir(state_folder("owners"))):
            if time.time() - os.path.getmtime(path) > 60 and not is_locked(path):  # a new one may not be locked yet
                os.unlink(path)
    return owner, lock


class RelayedProject:
    """Serves one project over standard input and output, for the plugin that started us.

    `serve_relay` gives the relay's first line to `start`, which makes the project, and each later one to `handle`.
    """

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self.link = RelayLink(write)
        self.recorder = Recorder()
        self.project: Project | None = None  # until `start`
        self.last_event = 0  # the relay's number for the latest event
        self.receipt: asyncio.TimerHandle | None = None  # the timer for the next receipt, while one is due

    def start(self, hello: Json) -> None:
        """Make the project that the relay's greeting describes, and tell the relay which events to send."""
        kind = host_class(hello["version"])
        directory = hello["directory"]
        owner, _ = become_owner()  # its lock stays open until this process ends
        host = kind(self.link, directory, owner)
        self.project = project = Project(host, self.recorder, listeners_for(self.link))
        wanted_events = {name: host.filters.get(name, {}) for name in host.handlers}
        self.link.send({"type": "ready", "events": wanted_events})
        project.panel.welcome()
        project.tasks.spawn(project.dispatcher.catch_up())
        project.tasks.spawn(project.rows.erase_deleted())
        note_major(host.major)

    def handle(self, message: Json) -> None:
        """Act on one message from the relay."""
        kind = message["type"]
        project = self.project
        if kind == "result":
            self.link.deliver(message)
        elif kind == "ping":
            self.link.send({"type": "pong"})
        elif project and kind == "event":
            project.dispatcher.receive(message["event"], message["at"] / 1000)
            self.last_event = message["number"]
            if not self.receipt:
                self.receipt = project.loop.call_later(RECEIPT_SECONDS, self.give_receipt, project)
        elif project and kind == "panel":
            project.dispatcher.inbox.put_nowait(Event("panel", text=message["text"]))
        elif project and kind == "hook":
            project.tasks.spawn(self.answer(project, message))

    def give_receipt(self, project: Project) -> None:
        """Confirm the events so far to the relay, once all that follows from them is on the disk.

        The relay keeps each event until then, to tell our successor if we die.
        """
        self.receipt = None
        receipt = {"type": "receipt", "number": self.last_event}

        def send() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                project.loop.call_soon_threadsafe(self.link.send, receipt)

        # The receipt queues behind the events in the inbox, and then behind the writes that they have caused.
        project.dispatcher.inbox.put_nowait(lambda: project.loop.call_soon(self.recorder.after_writing, send))

    async def answer(self, project: Project, hook: Json) -> None:
        """Run a hook, or a model's call of one of our tools.

        The relay is waiting, so it is answered even on failure.
        """
        data = {**hook["data"], "hook": hook["id"], "at": hook["at"] / 1000, "session": hook["data"]["sessionID"]}
        value = None
        try:
            if hook["name"] != "tool":
                value = await project.dispatcher.hook(hook["name"], data)
            elif data["session"] in project.host.tool_runners:
                run_tool = project.host.tool_runners[data["session"]]
                value = await run_tool(data["tool"], data.get("arguments") or {})
        finally:
            self.link.send({"type": "answer", "id": hook["id"], "value": value})


async def serve_relay() -> None:
    """Read the relay's messages, one line of JSON each, until it says to stop or closes our input."""
    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader(limit=MAX_LINE_BYTES)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    transport, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)
    relay = RelayedProject(transport.write)
    hello = await reader.readline()
    if not hello:  # OpenCode has ended already
        return
    try:
        relay.start(json.loads(hello))
    except Problem as problem:
        relay.link.send({"type": "refused", "text": str(problem)})
        raise
    project = cast(Project, relay.project)
    try:
        while line := await reader.readline():
            if line.startswith(b'{"type":"stop"'):
                # Reading goes on until the project has closed, as closing may wait for the relay's results.
                closing = asyncio.ensure_future(project.close())
                closing.add_done_callback(lambda _: reader.feed_eof())
            else:
                contain(lambda: relay.handle(json.loads(line)))
    finally:
        relay.recorder.flush()


@command("relay", "")
def relay_command(_options: argparse.Namespace) -> None:
    """Serve the plugin that starts this process."""
    try:
        run_async(serve_relay())
    except Exception as error:
        log_fault(f"the resident process ended: {explain(error)}")
        raise


# ---- Watching a server -----------------------------------------------------------------------------------------------

RECONNECT_SECONDS = (0.2, 0.5, 1, 2, 5)  # the wait before each further attempt; the last is repeated


class WatchedDirectory:
    """One directory of a watched server.

    It has a project for as long as nobody else serves it: `WatchedServer.take` gives it one, and `release` ends that.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self.project: Project | None = None
        self.locks: list[int] = []  # open for as long as we serve it
        self.standing = ""  # as last told to the user

    def receive(self, event: Json) -> None:
        if self.project:
            self.project.dispatcher.receive(event, time.time())
        else:
            with contextlib.suppress(Exception):  # only so that the host notices when it is reconfigured
                self.host.receive(event, 0)

    async def release(self) -> None:
        """Stop serving the directory, and give up its locks so that another process can."""
        project, self.project = self.project, None
        if project:
            await project.close()
        while self.locks:
            os.close(self.locks.pop())


class WatchedServer:
    """Serves every project of one server over HTTP.

    It holds a `WatchedDirectory` for each directory that it has heard of. `consider` adds them, and `release` drops
    them all whenever the connection is lost.
    """

    def __init__(self, url: str, password: str) -> None:
        self.url = url
        self.password = password
        self.follows_service = not url  # then the address and password are looked up for each connection
        self.recorder = Recorder()
        self.directories: dict[str, WatchedDirectory] = {}
        self.failures: list[str] | None = None  # since we were last attached; None until then
        self.task: asyncio.Task[None] | None = None

    def say(self, text: str) -> None:
        """Print a line with the time. If the output has been closed, end the watch."""
        try:
            print(plain(redact(f"{time.strftime('%H:%M:%S')} {text}")), flush=True)
        except OSError:  # nobody sees the countdowns any more
            discard_output()
            if self.task:
                self.task.cancel()

    async def run(self) -> None:
        """Serve the server, and reconnect whenever it is lost. Only a failure to attach at first is raised."""
        self.task = asyncio.current_task()
        attempts = 0
        while True:
            try:
                await self.serve()
            except (HostProblem, FormatProblem) as problem:
                if self.failures is None:
                    raise self.with_remedy(problem) from None
                attempts += 1
                if not self.failures:  # we were attached until now, so start again with the shortest wait
                    attempts = 0
                if str(problem) not in self.failures:
                    self.failures.append(str(problem))
                    self.say(f"{str(problem).rstrip('.')}. Reconnecting.")
            finally:
                await self.release()
            await asyncio.sleep(RECONNECT_SECONDS[min(attempts, len(RECONNECT_SECONDS) - 1)])

    def with_remedy(self, problem: Problem) -> Problem:
        """Add advice on finding the server to a problem that has none."""
        if problem.remedy:
            return problem
        if self.follows_service:
            return Problem(str(problem), "Start `opencode`, or pass --url for a server of either major.")
        return Problem(str(problem), "Check --url; `opencode serve` prints its address.")

    async def release(self) -> None:
        """Stop serving every directory, as nothing may count down while we cannot hear the person."""
        directories, self.directories = self.directories, {}
        await asyncio.gather(*(watched.release() for watched in directories.values()))
        await in_thread(self.recorder.flush)

    async def serve(self) -> None:
        """Connect, and pass each event on to its directory until the connection is lost."""
        if self.follows_service:
            self.url, self.password = service_address()
        link = HttpLink(self.url, self.password)
        version = await link.version()
        kind = host_class(version)
        _, path_for_all_directories = kind.event_paths
        attached = False
        async for raw in link.events(path_for_all_directories):
            if not attached:  # only now that we hear events can nothing slip past the catching up
                attached = True
                self.failures = []
                note_major(kind.major)
                self.say(f"Watching OpenCode {version} at {link.url}. The advisor needs `install` or `start`.")
                for directory in dict.fromkeys(await kind(link, "").directories()):
                    await self.consider(kind, directory)
            directory, event = kind.unwrap(raw)
            if directory and event.get("type") in kind.openers:
                await self.consider(kind, directory)
            for place, watched in self.directories.items():
                if directory in ("", place):  # an event that names no directory is for all
                    watched.receive(event)

    async def consider(self, kind: type[Host], directory: str) -> None:
        """Serve a directory unless someone else does, and tell the user when its standing changes.

        This is decided again and again, as a relay can be installed and another watch can end.
        """
        if directory not in self.directories:
            link = HttpLink(self.url, self.password, directory)
            self.directories[directory] = WatchedDirectory(kind(link, directory))
        watched = self.directories[directory]
        try:
            if AGENT in await watched.host.once("agents", watched.host.read_agents):
                await watched.release()
                standing = "left alone, as the relay already serves it."
            elif not (watched.project or self.take(watched)):
                standing = "left alone, as another watch already serves it."
            elif watched.project and watched.project.is_local:
                standing = "served."
            else:
                standing = "served. Its files are not here, so nothing is approved."
        except HostProblem as problem:
            if watched.project:  # it stays served, and there is nothing new to tell
                return
            standing = f"not served: {problem}"
        if standing != watched.standing:
            watched.standing = standing
            self.say(f"{tilde(directory)}: {standing}")

    def take(self, watched: WatchedDirectory) -> bool:
        """Start to serve a directory. Return False if another watch holds its lock."""
        host = watched.host
        local = is_loopback(self.url)
        server = self.url.rstrip("/")
        if local:  # localhost and 127.0.0.1 are the same server, so they must lead to the same lock
            server = f"loopback:{url_parse.urlsplit(self.url).port}"
        lock = take_lock(state_folder("watched", digest(f"{server} {host.directory}")[:32]))
        if lock is None:
            return False
        host.owner, life_lock = become_owner()
        watched.locks = [lock]
        if life_lock is not None:
            watched.locks.append(life_lock)
        watched.project = project = Project(host, self.recorder, listeners_for(host.link))
        project.is_local = local and os.path.isdir(host.directory)
        project.notices.narrate = lambda text: self.say(f"[{os.path.basename(host.directory)}] {text}")
        project.notices.warn_of_settings()
        project.tasks.spawn(project.dispatcher.catch_up())
        return True


@command(
    "watch",
    "watch --url http://127.0.0.1:4096",
    argument(
        "--url", "the server; by default the 2.x service. Its password comes from OPENCODE_SERVER_PASSWORD", default=""
    ),
    argument("--password", "the password, if you accept that other users can see it in the process list", default=""),
)
def watch_command(options: argparse.Namespace) -> None:
    """Attach to a running server, with nothing installed: the reviewer, the log, todos and notifications."""
    if options.url and not is_address(options.url):
        raise UsageProblem("--url must be an address such as http://127.0.0.1:4096")
    password = options.password or os.environ.get("OPENCODE_SERVER_PASSWORD") or os.environ.get("OPENCODE_PASSWORD", "")
    with contextlib.suppress(KeyboardInterrupt):
        run_async(WatchedServer(options.url, password).run())


# ---- What set-up finds -----------------------------------------------------------------------------------------------

# The plugins and skills whose job we do, so that having both would do it twice.
REPLACED_PLUGINS = ("opencode-reviewer", "opencode-permission-log", "opencode-todo-reminder", "opencode-advisor")
REPLACED_SKILLS = ("permission-audit", "opencode-review")
TUI_NAMES = ("tui.json", "tui.jsonc")
ASK_ADVICE = """No OpenCode rule is set to "ask", so the reviewer will see almost nothing. Put this in {}:
  "permission": {{"bash": "ask", "edit": "ask", "webfetch": "ask"}}"""


def names_in(folder: str) -> list[str]:
    """Return the sorted names in a folder, or none if it cannot be read."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def replaced_tools(root: str) -> list[str]:
    """Return a warning for each plugin or skill that we replace, and that is still enabled."""
    plugins: list[tuple[str, str]] = []
    for folder in (user_folder(), root, root + "/.opencode"):
        for file_name in (*CONFIG_NAMES, *TUI_NAMES, "cli.json"):
            path = os.path.join(folder, file_name)
            with contextlib.suppress(Problem, OSError):
                plugins += [(name, path) for name in plugin_entries(path)]
    for folder, kind in itertools.product((user_folder(), root + "/.opencode"), ("plugin", "plugins")):
        plugins += [(name, f"{folder}/{kind}") for name in names_in(f"{folder}/{kind}")]
    found = [(name, place) for name, place in plugins if any(replaced in name for replaced in REPLACED_PLUGINS)]
    hosts = [f"{top}/{name}" for top in (home(), root) for name in (".opencode", ".claude", ".agents")]
    for folder, kind in itertools.product((user_folder(), *hosts), ("skill", "skills")):
        found += [(name, f"{folder}/{kind}") for name in names_in(f"{folder}/{kind}") if name in REPLACED_SKILLS]
    return [
        f"{name} is still enabled in {tilde(place)}; remove it, as {NAME} does its job now."
        for name, place in dict.fromkeys(found)
    ]


def import_reviewer_options() -> list[str]:
    """Copy the options of the opencode-reviewer plugin into the user's settings, and return what to tell the user.

    Options that are set there already stay as they are.
    """
    old: Json = {}
    for tui in TUI_NAMES:
        for name, given in plugin_entries(user_folder(tui)).items():
            if REPLACED_PLUGINS[0] in name:
                old.update(given)
    commented = user_folder(NAME + ".jsonc")
    path = commented if os.path.exists(commented) else user_folder(NAME + ".json")
    existed = os.path.exists(path)
    text = read_text(path) if existed else ""
    taken = []
    for key, value in old.items():
        data = parse_file(path, parse_json_object, text)
        if f"reviewer.{key}" in OPTIONS:
            section = data.get("reviewer", {})
            if not isinstance(section, dict) or key in section:
                continue
            if "reviewer" not in data:
                text = json_insert(text, (), "reviewer", {})
            text = json_insert(text, ("reviewer",), key, value)
            taken.append(key)
        elif (key in OPTIONS or key == "notifications") and key not in data:
            text = json_insert(text, (), key, value)
            taken.append(key)
    if not taken:
        return []
    if existed and "apiKey" in taken:
        os.chmod(path, 0o600)
    if not existed:  # a new file has no layout or comments of the user's to keep
        text = json.dumps(json.loads(text), indent=2) + "\n"
    write_file(path, text, 0o600)
    return [f"Imported {', '.join(taken)} from opencode-reviewer into {tilde(path)}."]


def ask_advice(directory: str, major: int = 0) -> list[str]:
    """Return a line of advice if no rule of OpenCode's is set to "ask", or if its rules cannot be read."""
    try:
        config = load_host_config(os.path.realpath(directory), major)
    except (Problem, OSError) as error:
        return [explain(error)]
    for agent in ("", *config.agents):
        if any(rule.action == "ask" for rule in config.written(agent)):
            return []
    path = config_file(config, "global") or user_folder(CONFIG_NAMES[0])
    return [ASK_ADVICE.format(tilde(path))]


# ---- Set-up ----------------------------------------------------------------------------------------------------------

PANEL_ENTRY = f"./plugins/{NAME}/tui.tsx"
MANIFEST = f"{NAME}/installed.json"
# The paths that a manifest may list, and so all that `uninstall` may delete: the skill, the plugin's single file, and
# whatever lies in one of our two folders, with no ".." to lead out of it.
OUR_PATH = regex(rf"(?:.*/)?skills/{NAME}/SKILL\.md|plugins/{NAME}\.js|(?:plugins/)?{NAME}/(?!.*\.\.).+")
UNUSED_BUNDLE_SECONDS = 90 * SECONDS_IN["d"]
PROJECT_INSTALL = switch("--project", "in this repository's .opencode/, fit to commit, instead of for this user")


def plugin_files(interpreter: bool) -> dict[str, bytes]:
    """Return the content of the bundle and the plugin, by their paths under a configuration folder.

    With `interpreter`, one more file names the Python that the relay is to start.
    """
    files = {f"{NAME}/{name}": read_bytes(path) for name, path in bundle_files().items()}
    files[f"{NAME}/relay.json"] = json.dumps(relay_setup(), indent=1).encode()
    files[f"{NAME}/.gitignore"] = b"__pycache__/\n"
    for name, place in (("index.js", "/index.js"), ("tui.tsx", "/tui.tsx"), ("one.js", ".js")):
        files[f"plugins/{NAME}{place}"] = files[f"{NAME}/skill/plugin/{name}"]
    if interpreter:  # not a virtual environment's, which may be deleted
        files[f"{NAME}/python"] = os.fsencode(os.path.realpath(getattr(sys, "_base_executable", sys.executable)))
    return files


def lay_out(base: str, files: Mapping[str, bytes]) -> None:
    """Write under `base` the files that are missing or differ, and compile the module so that it starts quickly."""
    for name, content in files.items():
        path = os.path.normpath(os.path.join(base, name))
        if not os.path.isfile(path) or read_bytes(path) != content:
            write_file(path, content)
    compileall.compile_file(f"{base}/{NAME}/opencode_tools.py", quiet=2)


def read_manifest(base: str) -> Json:
    """Return the record of what an installation put in this folder, or {} if nothing is installed there."""
    path = os.path.join(base, MANIFEST)
    if not os.path.exists(path):
        return {}
    manifest = parse_file(path, parse_json_object)
    names = manifest.get("files")
    if not isinstance(names, list) or not all(isinstance(name, str) and OUR_PATH.fullmatch(name) for name in names):
        raise Problem(f"{tilde(path)} is not a list of our files", f"Remove {tilde(base)}/{NAME}, and install again.")
    return manifest


class Installation:
    """Our files in the user's configuration folder, or in this repository's .opencode/.

    `base` is that folder, and `root` is the repository, or "" for the user's. `manifest` is what was installed when
    this object was made; `install` and `uninstall` change only the disk.
    """

    def __init__(self, in_project: bool) -> None:
        if in_project:
            self.root = project_root(".")
            self.base = self.root + "/.opencode"
        else:
            self.root = ""
            self.base = user_folder()
        self.manifest = read_manifest(self.base)
        self.tui = self.path("tui.jsonc")

    def path(self, name: str) -> str:
        """Return the full path of one of our files. A repository's links and manifest may not lead us out of it."""
        path = os.path.normpath(os.path.join(self.base, name))
        if self.root and not inside(os.path.realpath(path), self.root):
            raise Problem(f"{tilde(path)} leads outside the repository", "Nothing was changed.")
        return path

    def skill_files(self) -> dict[str, bytes]:
        """Return the skill, naming the installed module, for each place where OpenCode or Claude Code looks."""
        if self.root:  # relative paths, so that the files can be committed
            base = ".opencode"
            claude = "../.claude"
        else:
            base = self.base
            claude = os.environ.get("CLAUDE_CONFIG_DIR") or home() + "/.claude"
        module = shlex.quote(f"{base}/{NAME}/opencode_tools.py")
        text = read_text(data_path("skill", NAME, "SKILL.md")).replace("python3 opencode_tools.py", f"python3 {module}")
        return {f"{folder}/skills/{NAME}/SKILL.md": os.fsencode(text) for folder in (".", claude)}

    def install(self) -> None:
        """Write our files, remove those that are outdated, and list the panel in tui.jsonc.

        The manifest is written first, so that an interrupted install can be repeated or undone.
        """
        files = {**plugin_files(interpreter=not self.root), **self.skill_files()}
        installed = self.manifest.get("files", ())
        outdated = [self.path(name) for name in installed if name not in files]
        for name, content in files.items():
            path = self.path(name)
            if name not in installed and os.path.exists(path) and read_bytes(path) != content:
                raise Problem(f"{tilde(path)} exists, and we did not install it", "Move it away first.")
        before = read_text(self.tui) if os.path.exists(self.tui) else None
        after = parse_file(self.tui, with_panel, before or "")
        undo = self.manifest.get("tui")  # what `restore_tui` needs
        if after != before:
            undo = {"before": before, "after": digest(after)}
        manifest = json.dumps({"version": __version__, "files": sorted(files), "tui": undo}, indent=1) + "\n"
        write_file(self.path(MANIFEST), manifest, 0o644 if self.root else 0o600)  # tui.jsonc may hold a key
        lay_out(self.base, files)
        self.remove(outdated)
        if after != before:
            write_file(self.tui, after)

    def uninstall(self) -> None:
        """Remove all that the manifest lists. Every path is checked before anything is changed."""
        paths = [self.path(name) for name in (*self.manifest["files"], MANIFEST)]
        compiled = self.path(f"{NAME}/__pycache__")
        self.restore_tui()
        shutil.rmtree(compiled, ignore_errors=True)
        self.remove(paths)

    def restore_tui(self) -> None:
        """Put tui.jsonc back as it was before we installed. If it has been changed since, remove only our entry."""
        text = read_text(self.tui) if os.path.exists(self.tui) else ""
        before = dig(self.manifest, "tui", "before")  # None if we made the file
        plugins = parse_file(self.tui, parse_json_object, text).get("plugin")
        has_changed = digest(text) != dig(self.manifest, "tui", "after")
        if has_changed:
            if isinstance(plugins, list) and PANEL_ENTRY in plugins:
                write_file(self.tui, json_remove(text, ("plugin", plugins.index(PANEL_ENTRY))))
        elif isinstance(before, str):
            write_file(self.tui, before)
        else:
            os.unlink(self.tui)

    def remove(self, paths: Iterable[str]) -> None:
        """Delete these files, and the folders that this leaves empty."""
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            with contextlib.suppress(OSError):
                folder = os.path.dirname(path)
                while folder not in (self.root, user_folder(), home()):
                    os.rmdir(folder)
                    folder = os.path.dirname(folder)


def with_panel(text: str) -> str:
    """Return the text of a tui.jsonc with our panel among its plugins."""
    plugins = parse_json_object(text).get("plugin")
    if plugins is None:
        return json_insert(text, (), "plugin", [PANEL_ENTRY])
    if not isinstance(plugins, list):
        raise FormatProblem('"plugin" must be a list')
    if PANEL_ENTRY in plugins:
        return text
    return json_insert(text, ("plugin",), None, PANEL_ENTRY)


@command("install", "install", PROJECT_INSTALL)
def install_command(options: argparse.Namespace) -> None:
    """Attach to OpenCode for good. It can be repeated, and needs this checkout no longer."""
    installation = Installation(options.project)
    installation.install()
    lines = [f"Installed in {tilde(installation.base)}. Start `opencode` as usual, or restart it if it is running."]
    if options.project:
        lines.append(f"Each user runs `python3 .opencode/{NAME}/opencode_tools.py trust` before it approves anything.")
    elif not installation.manifest:  # later, it would bring back what the user has deleted
        try:
            lines += import_reviewer_options()
        except (Problem, OSError) as error:
            lines.append(f"No options of opencode-reviewer were imported: {explain(error)}")
    print(plain("\n".join([*lines, *replaced_tools(project_root(".")), *ask_advice(".")])))


@command("uninstall", "uninstall", PROJECT_INSTALL)
def uninstall_command(options: argparse.Namespace) -> None:
    """Detach from OpenCode. Your settings and stored records stay."""
    installation = Installation(options.project)
    place = tilde(installation.base)
    if not installation.manifest:
        print(plain(f"Nothing is installed in {place}."))
        return
    installation.uninstall()
    print(plain(f"Uninstalled from {place}. Your settings, and the records in {tilde(state_folder())}, are kept."))


def private_bundle() -> str:
    """Lay out our files for `start` in the state folder, remove copies long unused, and return the folder.

    Each version has its own copy, so that an upgrade never changes the files under a running OpenCode.
    """
    files = plugin_files(interpreter=True)
    fingerprint = digest(b"".join(name.encode() + content for name, content in files.items()))
    base = state_folder("bundles", fingerprint[:16])
    os.makedirs(state_folder(), mode=0o700, exist_ok=True)
    lay_out(base, files)
    os.utime(base)  # marks it as in use
    for name in names_in(state_folder("bundles")):
        with contextlib.suppress(OSError):
            if time.time() - os.path.getmtime(state_folder("bundles", name)) > UNUSED_BUNDLE_SECONDS:
                shutil.rmtree(state_folder("bundles", name))
    return base


@command(
    "start", "start -- --continue", argument("arguments", "for OpenCode, after --", nargs="*", metavar="OPENCODE_ARGS")
)
def start_command(options: argparse.Namespace) -> None:
    """Open OpenCode with everything attached, changing no file of yours."""
    program = find_opencode()
    major = host_class(opencode_version(program)).major
    arguments = attaching_arguments(options.arguments, major)
    if arguments is None:  # it may start the service, which would keep our variables
        arguments = options.arguments
        environment = dict(os.environ)
    else:
        environment = start_environment(private_bundle())
        for line in [*replaced_tools(project_root(".")), *ask_advice(".", major)]:
            progress(line)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited
    os.execve(program, [program, *arguments], environment)


def awaiting_trust() -> tuple[set[str], list[str]]:
    """Return the project's files that need trust, and what they ask for that is not yet in force."""
    settings = load_settings(".")
    advisor_settings = AdvisorSettings(".")
    with contextlib.suppress(Problem, OSError):
        config = load_host_config(advisor_settings.directory)
        for agent in config.agents:
            advisor_settings.for_subagent(agent, config.major)  # for the files that this makes it read
    return {*settings.project_files, *advisor_settings.project_files}, settings.waiting + advisor_settings.waiting


@command("trust", "trust", switch("--revoke", "take it back"))
def trust_command(options: argparse.Namespace) -> None:
    """Accept this project's own settings, as its files stand now."""
    root = project_root(".")
    if options.revoke:
        choose(root, trusted={})
        print(plain(f"Nothing in {tilde(root)} is trusted now."))
        return
    # The copy of our own code that `install --project` puts in a repository needs trust too.
    copy = set(files_under(os.path.realpath(f"{root}/.opencode/{NAME}")))
    if is_repository_copy(root):
        copy.update(bundle_files().values())
    accepted: set[str] = set()
    now_in_force: list[str] = []
    while True:  # a model that one file names can make another file's advisors cost money
        files, waiting = awaiting_trust()
        needed = files | copy
        if needed <= accepted:
            break
        accepted |= needed
        now_in_force += waiting
        add_trust(root, {path: digest(read_bytes(path)) for path in accepted})
    if not accepted:
        print(plain(f"Nothing in {tilde(root)} needs your trust."))
        return
    lines = [f"Trusted, until they change, in {tilde(root)}:"]
    lines += [f"  {os.path.relpath(path, root)}" for path in sorted(accepted - copy)]
    if copy:
        lines.append(f"  this repository's copy of {NAME} ({counted(len(copy), 'file')})")
    if now_in_force:
        lines += ["Now in force:", *(f"  {one_line(redact(each))}" for each in dict.fromkeys(now_in_force))]
    print(plain("\n".join(lines)))


# ---- The doctor ------------------------------------------------------------------------------------------------------


CheckStatus = Literal["ok", "warning", "failed"]
CheckResult = tuple[CheckStatus, str]  # with what to tell the user


class DoctorFinding(NamedTuple):
    """One line of the doctor's report."""

    part: str
    status: CheckStatus
    detail: str


def relay_interpreter(base: str) -> str:
    """Return the Python that the relay would start, or raise a Problem if that is not fit for the job.

    Only the user's own installation may record an interpreter, as a repository must not name what we run.
    """
    note = f"{base}/{NAME}/python"
    usual = "python3"
    if base == user_folder() and os.path.exists(note):
        recorded = os.fsdecode(read_bytes(note))
        if os.path.exists(recorded):
            usual = recorded
    named = os.environ.get("OPENCODE_TOOLS_PYTHON") or usual
    python = shutil.which(named)
    trial = "import sys, sqlite3; sys.exit(sys.version_info < (3, 9))"
    if not python or subprocess.run([python, "-I", "-S", "-c", trial], capture_output=True, timeout=30).returncode:
        remedy = "Run `install` with one that is, or name one in OPENCODE_TOOLS_PYTHON."
        raise Problem(f"the relay would start {tilde(named)}, which is not Python 3.9 or newer with sqlite3", remedy)
    return python


class Doctor:
    """Checks each part of the set-up, as seen from the current folder.

    Each check_ method yields what it finds, and one that raises has failed. `check_opencode` runs first, and sets
    `major` for the others.
    """

    def __init__(self) -> None:
        self.directory = os.path.realpath(".")
        self.settings = load_settings(".")
        self.watchdog = AdvisorSettings(".")  # the advisor's settings, from its WATCHDOG files
        self.major = 0  # until `check_opencode` has found OpenCode

    def examine(self) -> list[DoctorFinding]:
        """Run every check in turn. One that fails does not stop the others."""
        checks = []
        for part in ("opencode", "relay", "settings", "rules", "models", "store", "notifications"):
            try:
                for status, detail in getattr(self, f"check_{part}")():
                    checks.append(DoctorFinding(part, status, redact(detail)))
            except (Problem, OSError, subprocess.SubprocessError) as error:
                checks.append(DoctorFinding(part, "failed", redact(explain(error))))
        return checks

    def check_opencode(self) -> Iterator[CheckResult]:
        program = find_opencode()
        version = opencode_version(program)
        self.major = host_class(version).major
        yield "ok", f"{version}, at {tilde(program)}"
        for warning in replaced_tools(self.settings.root):
            yield "warning", warning

    def check_relay(self) -> Iterator[CheckResult]:
        """Check that the plugin is installed, complete and current, and has a Python to run on."""
        folders = (user_folder(), self.settings.root + "/.opencode")
        base = next(filter(read_manifest, folders), "")
        if not base:
            remedy = f"Use `{invocation()} start` or `install`."
            yield "warning", f"not installed, so plain `opencode` runs without us. {remedy}"
            return
        manifest = read_manifest(base)
        verb = "install" if base == user_folder() else "install --project"
        again = f"Run `{invocation()} {verb}` again."
        missing = [name for name in manifest["files"] if not os.path.exists(os.path.join(base, name))]
        if missing:
            raise Problem(f"{missing[0]} is missing from {tilde(base)}", again)
        yield "ok", f"installed in {tilde(base)}, on {tilde(relay_interpreter(base))}"
        if read_bytes(f"{base}/{NAME}/opencode_tools.py") != read_bytes(MODULE):
            yield "warning", f"the installed copy ({manifest.get('version')}) differs from this one. {again}"
        if PANEL_ENTRY not in plugin_entries(base + "/tui.jsonc"):
            yield "warning", f"tui.jsonc does not list the panel, which 1.x needs. {again}"

    def check_settings(self) -> Iterator[CheckResult]:
        errors = {**self.settings.errors, **self.watchdog.errors}
        for error in dict.fromkeys(errors.values()):
            tools = ", ".join(tool for tool in errors if errors[tool] == error)
            yield "failed", f"{error} (off until that is mended: {tools})"
        for warning in dict.fromkeys(self.settings.warnings + self.watchdog.warnings):
            yield "warning", warning
        names = [name for name, _, _ in settings_files()]
        read = [path for path, seen in self.settings.stamps.items() if seen and os.path.basename(path) in names]
        listed = ", ".join(map(tilde, read + self.watchdog.files))
        yield "ok", f"read {listed or 'no file, so the defaults apply'}"
        yield "ok", f"autoApprove is {json.dumps(self.settings['reviewer.autoApprove'])}"
        for tool, registration in TOOLS.items():
            if registration.has_switch and not choice_in_force(tool, self.settings.root, ""):
                yield "warning", f"{tool} is switched off for this project. `{invocation()} {tool} on` undoes that."

    def check_rules(self) -> Iterator[CheckResult]:
        """Check that OpenCode's permission rules can be read, and that those which the user wrote take effect."""
        config = load_host_config(self.directory, self.major)
        listed = ", ".join(tilde(document.path) for document in config.documents)
        yield "ok", f"read {listed or 'no file'}"
        for warning in config.skipped + ask_advice(self.directory, self.major):
            yield "warning", warning
        for path, agent, cause in ignored_rules(config):
            yield "failed", f"{tilde(path)}: the agent {agent} runs without rules that you wrote: {cause}"
        if not config.keeps_todos:
            yield "warning", '2.x keeps no todos to remind of until opencode.json has "experimental": {"todo": true}'

    def endpoint_finding(self) -> CheckResult:
        """Check that the reviewer's own endpoint answers, and offers its model."""
        url = self.settings["reviewer.baseURL"]
        model = self.settings["reviewer.model"]
        try:
            offered = run_async(endpoint_models(configured_endpoint(self.settings, "reviewer")))
            check_offered(model, offered)
        except OSError as error:
            return "failed", f"reviewer: {url} cannot be reached ({error}). Check reviewer.baseURL."
        except Problem as problem:
            return "failed", f"reviewer: {problem}"
        if offered:
            return "ok", f"reviewer: {model}; its endpoint answers. `reviewer eval` tries the model."
        doubt = "it may refuse the key, be slow, or keep no list"
        return "warning", f"reviewer: {url} lists no models; {doubt}. `reviewer eval` tries the model."

    def check_models(self) -> Iterator[CheckResult]:
        """Check that the models of the reviewer and of each active advisor exist, without calling any."""
        settings = self.settings
        active = [advisor for advisor in self.watchdog.roster if not advisor.inactive]
        wanted = {f"advisor {advisor.name}": advisor.models[0] for advisor in active}
        if "reviewer" in settings.errors:
            yield "warning", "reviewer: not checked until its settings are mended"
        elif settings["reviewer.baseURL"]:
            yield self.endpoint_finding()
        else:
            wanted["reviewer"] = settings["reviewer.model"]

        async def read_catalog() -> Catalog:
            async with private_server() as host:
                return await host.catalog()

        if not (wanted and self.major):
            return
        catalog = run_async(read_catalog())
        for role, name in wanted.items():
            try:
                yield "ok", f"{role}: {catalog.find_or_usual(name)}"
            except ModelProblem as problem:
                yield "failed", f"{role}: {problem} (A provider that only this project configures is not seen here.)"

    def check_store(self) -> Iterator[CheckResult]:
        """Check that the store is sound and that events reach it, and show any fault of the last day."""
        store = Store()
        soundness = store.rows("PRAGMA quick_check(1)")[0][0]
        if soundness != "ok":
            remedy = f"Move {tilde(store.path)} aside; a new one is made."
            raise Problem(f"the store is damaged ({one_line(soundness, 80)})", remedy)
        requests = store.rows("SELECT count(*) FROM requests")[0][0]
        yield "ok", f"{tilde(store.path)}, with {counted(requests, 'request')}"
        last = store.rows("SELECT max(at) FROM conversations")[0][0]
        if last:
            yield "ok", f"the last event came {duration((now_ms() - last) / 1000)} ago"
        else:
            yield "warning", "no event has come yet. The first prompt in an attached OpenCode brings one."
        for name in names_in(state_folder()):
            if re.search(r"damaged-\d+$", name):
                yield "warning", f"a damaged store is kept as {tilde(state_folder(name))}"
        faults = state_folder("faults.log")
        if os.path.exists(faults) and time.time() - os.path.getmtime(faults) < SECONDS_IN["d"]:
            latest = read_text(faults).rstrip().rpartition("\n")[2]
            yield "warning", f"the latest in {tilde(faults)}: {one_line(latest)}"

    def check_notifications(self) -> Iterator[CheckResult]:
        """Say how banners and sounds would be delivered, and check the user's own sounds and command."""
        settings = self.settings
        desktop = Desktop({})
        if not settings["notify"] or "notify" in settings.errors:
            yield "ok", "off"
            return
        banner_program = next(iter(desktop.banner_programs()), "the terminal")
        sounds = "no sounds"
        if settings["notifySound"]:
            player = next(iter(desktop.players()), "the bell")
            sounds = f"sounds through {player}"
        yield "ok", f"banners through {banner_program}, {sounds}. `notify test` tries them."
        folder = settings["notificationSoundDirectory"]
        if folder and not os.path.isdir(folder):
            yield "warning", f"notificationSoundDirectory {tilde(folder)} is not a folder, so our own sounds are played"
        if folder:
            for kind in ALERT_TYPES:
                _, faults = run_async(custom_sound(kind, settings))
                for fault in faults:
                    yield "warning", fault
        command_words = settings["notifyCommand"]
        if command_words:
            program = os.path.expanduser(command_words[0])
            if "/" in program:  # a relative path starts from the home folder
                program = os.path.join(home(), program)
            if not shutil.which(program):
                yield "failed", f"notifyCommand: {command_words[0]} was not found. Give a program, then its arguments."


@command("doctor", "doctor", FORMAT)
def doctor_command(options: argparse.Namespace) -> int:
    """Check every part, and say how to mend it."""
    checks = Doctor().examine()
    lines = []
    for check in checks:
        line = f"{check.status:<8} {check.part:<14} {check.detail}"
        lines.append(line.replace("\n", "\n" + " " * 24))  # further lines stay in the column of the detail
    failed = any(check.status == "failed" for check in checks)
    show(options, {"ok": not failed, "checks": [check._asdict() for check in checks]}, lambda: "\n".join(lines))
    return 1 if failed else 0


# ---- The command line ------------------------------------------------------------------------------------------------


@command("schema", "schema > opencode-tools.schema.json")
def schema_command(_options: argparse.Namespace) -> None:
    """Print the JSON Schema of opencode-tools.json."""

    def section() -> Json:
        return {"type": "object", "additionalProperties": False, "properties": {}}

    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": NAME, **section()}
    schema["properties"]["$schema"] = {"type": "string"}
    for option in OPTIONS.values():
        *parents, name = option.key.split(".")
        place = schema
        for parent in parents:
            place = place["properties"].setdefault(parent, section())
        place["properties"][name] = option_schema(option)
    print(json.dumps(schema, indent=2))


GENERAL_COMMANDS = "start install uninstall watch doctor status trust purge".split()  # listed before the tools'


def command_groups() -> list[str]:
    """Return the first word of every listed command, in the order of the help."""
    words = [name.split()[0] for name, each in COMMANDS.items() if each.example]
    return list(dict.fromkeys([*GENERAL_COMMANDS, *words]))


def overview(group: str) -> str:
    """Return the help that lists all commands, or only those whose first word is `group`."""
    order = command_groups()

    def position(listed: Command) -> tuple[int, bool]:
        is_subcommand = " " in listed.name  # `audit log` follows `audit`
        return order.index(listed.name.split()[0]), is_subcommand

    public = [listed for listed in COMMANDS.values() if listed.example]
    shown = [listed for listed in public if group in ("", listed.name.split()[0])]
    shown.sort(key=position)
    rows = []
    for listed in shown:
        first_sentence = (listed.run.__doc__ or "").split(". ")[0].rstrip(".")
        rows.append(("  " + listed.name, first_sentence + "."))
    if group:
        opening = f"usage: {NAME} {group} COMMAND [options]"
    else:
        opening = f"usage: {NAME} [--version] COMMAND [options]\n\n" + (__doc__ or "").partition("\n")[0]
    return f"{opening}\n\n{columns(rows)}\n\nEach command has --help.\nexample: {NAME} {shown[0].example}"


def parser_for(chosen_command: Command) -> argparse.ArgumentParser:
    """Build the parser of one command. The others' are never built, which keeps the start short."""
    further = [name.split()[1] for name in COMMANDS if name.startswith(chosen_command.name + " ")]
    epilog = f"example: {NAME} {chosen_command.example}"
    if further:
        epilog = f"further commands: {', '.join(further)}\n{epilog}"
    parser = argparse.ArgumentParser(
        prog=f"{NAME} {chosen_command.name}",
        description=chosen_command.run.__doc__,
        epilog=epilog,
        formatter_class=functools.partial(argparse.RawDescriptionHelpFormatter, width=100),
        allow_abbrev=False,
    )
    for name, details in chosen_command.arguments:
        parser.add_argument(name, **details)
    return parser


def dispatch(words: list[str]) -> int:
    """Run the command that the words name, or print the help, and return the exit status."""
    if words[:1] in (["--version"], ["-V"]):
        print(f"{NAME} {__version__}")
        return 0
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    if words[:1] == ["advisor"] and (not words[1:] or words[1].startswith(("--format", "--session"))):
        words = ["advisor", "status", *words[1:]]
    for length in (2, 1):  # `audit log` before `audit`
        chosen_command = COMMANDS.get(" ".join(words[:length]))
        if chosen_command:
            options = parser_for(chosen_command).parse_args(words[length:])
            return chosen_command.run(options) or 0
    group = ""
    rest = words
    if words and words[0] in command_groups():
        group, *rest = words
    if not rest:
        print(overview(group), file=sys.stderr)
        return UsageProblem.status
    if rest[0] not in ("-h", "--help", "help"):
        typed = f"{group} {rest[0]}".lstrip()
        known = [name for name, each in COMMANDS.items() if each.example] + command_groups()
        raise UsageProblem(f"there is no command `{typed}`{did_you_mean(typed, known)}", "--help lists them.")
    print(overview(group))
    return 0


def flush_output() -> None:
    """Flush standard output now, as a failure at the interpreter's exit could not be reported properly."""
    try:
        if sys.stdout and not sys.stdout.closed:  # the relay closes it
            sys.stdout.flush()
    except OSError:
        discard_output()
        raise


def report_failure(error: Exception) -> int:
    """Tell the user of an error, and return the exit status. An unexpected one also goes to the log of faults."""
    cause = explain(error)
    if not isinstance(error, (Problem, OSError)):
        log_fault("".join(traceback.format_exception(type(error), error, error.__traceback__)))
        cause += f". This is a bug; {tilde(state_folder('faults.log'))} has the details."
    progress(f"{NAME}: {cause}")
    if isinstance(error, Problem):
        return error.status
    return 1


def main() -> NoReturn:
    """Run the command line with UTF-8 streams, whatever the locale, and exit with its status."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            errors = "surrogateescape" if stream is sys.stdin else "backslashreplace"
            stream.reconfigure(encoding="utf-8", errors=errors)
    try:
        try:
            status = dispatch(sys.argv[1:])
        finally:  # argparse leaves by SystemExit
            flush_output()
    except BrokenPipeError:
        status = 141  # as a shell reports death by SIGPIPE
    except KeyboardInterrupt:
        status = 130  # and by SIGINT
    except Exception as error:
        status = report_failure(error)
    sys.exit(status)


if __name__ == "__main__":
    main()
