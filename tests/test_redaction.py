"""Known secret shapes never pass, and ordinary code always does: a redacted request is never approved."""

import random
import sysconfig
from pathlib import Path

import pytest

import opencode_tools as tools

MIXED = "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3oR6uX9"
KEYS = [
    *(prefix + MIXED for prefix in "sk- sk-ant-api03- sk-proj- sk_live_ whsec_ ghp_ github_pat_ glpat-".split()),
    *(prefix + MIXED for prefix in "pypi-Ag npm_ hf_ gsk_ xai- xoxb- AIza ya29.".split()),
    "AKIA" + MIXED[:16].upper(),
    f"SG.{MIXED}.{MIXED}",
    f"eyJ{MIXED}.eyJ{MIXED}.{MIXED}",
]
IN_CONTEXT = [
    ("psql postgres://app:{}@db.example.com/app", "hunter-two"),
    ("redis-cli -u redis://:{}@cache:6379", "hunter2"),
    ("curl -H 'Authorization: Bearer {}' https://example.com", MIXED),
    ('curl -H "Authorization: Basic {}"', "dXNlcjpwYXNz"),
    ("curl -H 'x-api-key: {}'", MIXED),
    ("curl -u admin:{} https://example.com", "hunter2"),
    ("curl 'https://example.com/?a=1&access_token={}&b=2'", "abcdefghij"),
    ("curl https://hooks.slack.com/services/{}", "T000/B000/" + MIXED),
    ("docker login --password {}", "hunter2"),
    ("vault login --token {}", MIXED),
    ("deploy --api-key={}", MIXED),
    ("mysql -u root -p{} shop", "hunter2"),
    ("sshpass -p '{}' ssh build", "hunter2"),
    ("PGPASSWORD={} psql", "correcthorse"),
    ("export DB_PASSWORD='{}'", "correcthorse"),
    ("aws_secret_access_key = {}", "wJalrXUtnFEMI/K7MDENG/bPxRfiCY"),
    ("  password: {}", "hunter2222"),
    ('SECRET_KEY = "{}"', "x7(k$2.m&q9!z"),
    ('{{"client_secret": "{}"}}', MIXED),
]
ORDINARY = [
    "git commit -m 'Rotate the token and the password'",
    "Client(access_token=access_token, api_key=api_key, db_password=db_password)",
    "token = oauth2_token",
    "secret = TOTP_SECRET_V2",
    "privateKey: Ed25519PrivateKey,",
    "token: Uint8Array;",
    "token = base64.b64encode(raw)",
    "if token == sha256sum:",
    "max_token = 10000000",
    'password = os.environ["DB_PASSWORD"]',
    'export GITHUB_TOKEN="$(gh auth token)"',
    "API_KEY=$API_KEY make deploy",
    "token: ${{ secrets.GITHUB_TOKEN }}",
    'curl -H "Authorization: Bearer $TOKEN" -u "$USER:$PASS" https://example.com:8443/a@b',
    "curl http://localhost:8080?email=a@example.com",
    "scheme://user:password@host",
    "PRIVATE_KEY=/etc/keys/server2 ./serve",
    "docker run -u 1000:1000 curlimages/curl",
    "docker login --password-stdin",
    "mysql -u root -p shop",
    "git checkout task-1234-add-the-new-settings-page",
    "pip install sk-learn-compatible-estimators",
    "git show 3f786850e387550fdab836ed7e6dc881de23001b",
    "grep -r 'BEGIN RSA PRIVATE KEY' .",
]


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("context", ["{}", "use '{}' here", '{{"value":"{}"}}', "a\nX={}\nb"])
def test_a_vendors_key_is_redacted_wherever_it_stands(key, context):
    assert tools.redact(context.format(key)) == context.format(tools.REDACTED)


@pytest.mark.parametrize(("context", "secret"), IN_CONTEXT)
def test_a_secret_is_known_by_what_surrounds_it(context, secret):
    redacted = context.format(tools.REDACTED)
    assert tools.redact(context.format(secret)) == redacted
    assert tools.redact(redacted) == redacted


@pytest.mark.parametrize("separator", ["\n", "\r\n", "\\n", "\n+", "\n    "])
@pytest.mark.parametrize("closed", [True, False])
def test_a_private_key_is_redacted_and_its_lines_stay(separator, closed):
    lines = ["-----BEGIN RSA PRIVATE KEY-----", MIXED, MIXED[::-1]]
    if closed:
        lines += ["Qw9z==", "-----END RSA PRIVATE KEY-----"]
    text = separator.join(lines)
    expected = [line if line.startswith("-") else tools.REDACTED for line in lines]
    assert tools.redact(text) == separator.join(expected)


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_code_is_left_alone(text):
    assert tools.redact(text) == text


def test_the_standard_library_is_left_alone():
    library = Path(sysconfig.get_path("stdlib"))
    sources = [path for folder in (".", "http", "email", "logging") for path in (library / folder).glob("*.py")]
    texts = {path.name: path.read_text("utf-8") for path in sources}
    assert len(texts) > 100
    assert [name for name, text in texts.items() if tools.redact(text) != text] == []


def test_json_is_redacted_by_key_and_inside_escapes():
    given = {"auth": {"password": "abc", "user": "me"}, "lines": ["a\n" + KEYS[0]], "count": 3, "token": ""}
    expected = {"auth": {"password": "[REDACTED]", "user": "me"}, "lines": ["a\n[REDACTED]"], "count": 3, "token": ""}
    assert tools.redact_json(given) == expected


HINTS = " ".join(hint for hints, _ in tools.SECRET_SHAPES for hint in hints) + " PRIVATE KEY "
PIECES = [
    *'sk- sk-a ghp_ eyJ eyJaaaaaaaa. SG. :// ://a: TOKEN= TOKEN=a. token: token=a_ ?token ?a_ &a password=" 1'.split(),
    *["bearer ", "bearer a", " -u a", "mysql a ", "--token ", "--password ", " ", "a", "\\n", "+", "\n", "@", "'"],
    "-----BEGIN PRIVATE KEY-----",
]


@pytest.mark.parametrize("piece", PIECES)
def test_time_is_linear_on_a_repeated_opening(piece):
    text = HINTS + "-----BEGIN PRIVATE KEY-----" + piece * (300_000 // len(piece)) + f"(\n; {KEYS[0]}"
    assert tools.redact(text).endswith("; " + tools.REDACTED)


def test_random_text_keeps_its_lines_and_never_hides_a_key():
    chance = random.Random(1)
    for _ in range(3000):
        before, after = ("".join(chance.choices(PIECES, k=chance.randrange(8))) for _ in range(2))
        text = f"{before} ; {chance.choice(KEYS)} ; {after}"
        redacted = tools.redact(text)
        assert MIXED[:16].lower() not in redacted.lower(), text
        assert redacted.count("\n") == text.count("\n"), text


@pytest.mark.parametrize(
    ("path", "secret"),
    [
        *((path, True) for path in "/p/.env /p/.ENV.local /p/a.pem /h/.ssh/config /h/.aws/x /p/prod.tfvars".split()),
        *((path, False) for path in "/p/.env.example /p/env.py /p/id_rsa.pub /p/secrets.py /p/keys.ts".split()),
    ],
)
def test_secret_files_are_known_by_name(path, secret):
    assert tools.is_secret_name(path) == secret


def test_a_link_to_a_secret_file_is_one(tmp_path):
    (tmp_path / "notes.txt").symlink_to(tmp_path / ".env")
    assert tools.is_secret_file(str(tmp_path / "notes.txt"))


def test_text_cannot_command_a_terminal_fill_a_placeholder_or_close_its_fence():
    assert tools.plain("a\x1b[2J\rb\u202e\r\n") == "a\\x1b[2J\\rb\\u202e\n"
    assert tools.fill("{{a}} {{b}}", {"a": "{{b}}", "b": "x"}) == "{{b}} x"
    closing = tools.fenced("file", "text").splitlines()[-1]
    assert tools.fenced("file", "text\n" + closing).splitlines()[-1] != closing
