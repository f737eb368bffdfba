"""Known secret shapes never pass, and ordinary code always does: a redacted request is never approved."""

import base64
import json
import random
import string
import sysconfig
import time
from pathlib import Path

import pytest

import opencode_tools as tools

MIXED = "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3oR6uX9"
KEYS = [
    *(prefix + MIXED for prefix in "sk- sk-ant-api03- sk-proj- sk_live_ whsec_ ghp_ github_pat_ glpat-".split()),
    *(prefix + MIXED for prefix in "pypi-Ag npm_ hf_ gsk_ xai- xoxb- AIza ya29.".split()),
    *(prefix + MIXED for prefix in "hvs. hvb. glrt- GOCSPX- dckr_pat_ ATATT sntrys_ tskey-auth- shpat_ sbp_".split()),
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
# In each of these, @@ stands for the secret. A quoted one may hold spaces.
QUOTED = r"""
password = "@@"
password := "@@"
var password string = "@@"
'password' => '@@',
:password => "@@"
password: str = "@@"
const apiToken: string = '@@';
const PASSWORD: &'static str = "@@";
private static final String DB_PASSWORD = "@@";
char password[] = "@@";
#define PASSWORD "@@"
cfg["password"] = "@@"
connect(user="me", passwd="@@")
if password == "@@":
user.setPassword("@@");
builder().password("@@").build()
os.environ.setdefault("X_TOKEN", "@@")
os.Setenv("X_TOKEN", "@@")
define('DB_PASSWORD', '@@');
const key = process.env.API_KEY || "@@";
  dbPwd: '@@'
  pass: '@@',
requests.get(url, auth=("me", "@@"))
let password = String::from("@@");
PASSWORD_PROD = "@@"
client_secret     = "@@"
ENV DB_PASS="@@"
set -gx API_TOKEN '@@'
$env:API_TOKEN = "@@"
ConvertTo-SecureString "@@" -AsPlainText
<password>@@</password>
<wsse:Password Type="text">@@</wsse:Password>
<string name="api_key">@@</string>
<user name="me" password="@@"/>
<add key="ApiKey" value="@@"/>
{"name": "DB_PASSWORD", "value": "@@"}
CREATE ROLE app WITH LOGIN PASSWORD '@@';
create user app identified by '@@';
{"body": "{\"password\": \"@@\"}"}
""".strip().splitlines()
UNQUOTED = [
    *r"""
DB_PASS=@@
export MYSQL_PWD=@@ && make
docker run -e POSTGRES_PASSWORD=@@ postgres
echo ${DB_PASSWORD:-@@}
  password: @@
  - db_password: @@ # rotated yearly
password = @@
spring.datasource.password=@@
java -Ddb.password=@@ -jar app.jar
ENV API_TOKEN @@
set -x DB_PASSWORD @@
machine example.com login me password @@
Server=db;User Id=sa;Password=@@;Encrypt=true
export db_pass=@@
psql "host=db password=@@ dbname=shop"
kubectl create secret generic db --from-literal=password=@@
sql.Open("mysql", "app:@@@tcp(db:3306)/shop")
Driver=x;Uid=sa;Pwd=@@;
docker login -u me -p @@ registry.example.com
{"output": "A=1\nDB_PASS=@@\nB=2"}
""".strip().splitlines(),
    "- name: DB_PASSWORD\n  value: @@",
    "machine example.com\n  login me\n  password @@",
    "password: |\n  @@",
]
# These names and places often hold something else, so the value must look generated.
GENERATED = r"""
token = "@@"
const token: string = '@@'
auth: @@
"auth": "@@"
credential := "@@"
SENTRY_DSN=@@
STRIPE_KEY=@@
TOKEN_GITHUB=@@
secretForSigning = "@@"
export VAULT_TOKEN=@@
//registry.example.com/:_authToken=@@
git clone https://@@@example.com/a.git
curl -H 'Cookie: theme=dark; sid=@@; lang=en'
Set-Cookie: session=@@; Path=/
""".strip().splitlines()
SYNTAXES = [
    *((context, secret) for context in QUOTED for secret in ("swordfish", "correct horse battery", "p@ss.W0rd!")),
    *((context, secret) for context in UNQUOTED for secret in ("swordfish", "hunter2", f"v1.{MIXED}")),
    *((context, MIXED) for context in GENERATED),
]
LINE_PREFIXES = ["", "+", "-", " ", "src/app.conf:12:", "12: "]
ORDINARY = [
    *r"""
bypass = "always"
passed = "seventeen"
compass: north
max_tokens=100000
token_url = "https://example.com/oauth2/token"
PWD=/home/me OLDPWD=/srv/app make
PASSWORD_FILE=/run/secrets/db
PASSWORD = "password"
ACCESS_TOKEN = "access-token"
API_KEY = "OPENAI_API_KEY"
password: "Enter your password"
password: "Must be at least 8 characters"
password = getpass("Password: ")
password = vault.get_secret("database")
    password: str
    password: string;
    password: SecretStr
    password: Optional[str] = None
    password = answer
    password=answer,
    self.password = password2
    password: the one to log in with
type={hidden ? "password" : "text"}
url = "password=" + quote(word) + "&user=me"
token = "identifier"
fetch(url, {credentials: "same-origin"})
id-token: write
"jsonwebtoken": "9.0.2",
--- PASS: TestLogin2 (0.01s)
grep -rn 'API_KEY=.*live' src
DB_PASSWORD= python3
secrets: inherit
secretName: database
api_key = "<your key>"
API_KEY=your-key-here
password: "{{ vault_database }}"
password = f"{prefix}-{suffix}"
API_TOKEN="app-${SUFFIX}"
<password>${env.DB_PASSWORD}</password>
git clone ssh://git@example.com/a.git
Cookie: theme=dark
""".strip().splitlines(),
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


def prefixed(prefix, text):
    return "\n".join(prefix + line for line in text.split("\n"))


@pytest.mark.parametrize(("context", "secret"), SYNTAXES)
def test_a_secret_is_redacted_in_each_syntax_also_in_a_diff_or_a_search(context, secret):
    for prefix in LINE_PREFIXES:
        text, redacted = (prefixed(prefix, context.replace("@@", each, 1)) for each in (secret, tools.REDACTED))
        assert tools.redact(text) == redacted
        assert tools.redact(redacted) == redacted


def test_a_secret_is_redacted_in_json_inside_json():
    text = json.dumps(json.dumps(json.dumps({"password": "swordfish"})))
    assert tools.redact(text) == text.replace("swordfish", tools.REDACTED)


@pytest.mark.parametrize("syntax", ["$(touch x)", "`touch x`", "; touch x", ";python3", " && touch x", "|sh", " > x"])
@pytest.mark.parametrize(
    "context",
    ["DB_PASS=@@", 'password="@@"', "password: @@", "<password>@@</password>", "Cookie: a=@@", "--password '@@'"],
)
def test_what_a_shell_would_run_is_never_hidden(context, syntax):
    assert syntax in tools.redact(context.replace("@@", MIXED + syntax))
    assert syntax in tools.redact_json({"password": MIXED + syntax})["password"]


def test_a_command_is_not_taken_for_the_rest_of_a_password():
    assert tools.redact("password=hunter2 touch x") == f"password={tools.REDACTED} touch x"
    assert "touch x" in tools.redact("""echo 'password="' ; touch x ; echo '"' done""")


def base64_lines(width):
    text = base64.b64encode(random.Random(width).randbytes(300)).decode().replace("+", "A")
    return [text[start : start + width] for start in range(0, 3 * width, width)]


@pytest.mark.parametrize("prefix", [*LINE_PREFIXES, "+    ", "deploy.txt-3-"])
@pytest.mark.parametrize("width", [64, 70])
def test_a_private_keys_lines_are_redacted_without_its_first_line(prefix, width):
    lines, end = base64_lines(width), "-----END PRIVATE KEY-----"
    for shown in (lines, [*lines, "Qw9z=="], [*lines, "Qw9z", end], [lines[0], end], ["Qw9z==", end]):
        expected = [line if line == end else tools.REDACTED for line in shown]
        assert tools.redact(prefixed(prefix, "\n".join(shown))) == prefixed(prefix, "\n".join(expected))


def test_a_keys_line_in_a_hunk_header_is_redacted():
    template = "@@ -5,2 +5,2 @@ {}\n {}\n-{}\n"
    assert tools.redact(template.format(*base64_lines(64))) == template.format(*[tools.REDACTED] * 3)


def test_certificates_and_digests_are_left_alone():
    certificate = ["-----BEGIN CERTIFICATE-----", *base64_lines(64), "-----END CERTIFICATE-----"]
    digests = [random.Random(seed).randbytes(32).hex() for seed in range(3)]
    for lines in (certificate, certificate[1:], certificate[:-1], digests):
        assert tools.redact("\n".join(lines)) == "\n".join(lines)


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
    *'password= bypass= <password> cookie:a= setPassword( name:token password=\\" key. --key -----END'.split(),
    *["password: a ", "\npassword: ", "A" * 64 + "\n", "aB" * 32 + "\n", "a:1:", "İ", "hunter2", "\t", '"'],
    "-----BEGIN PRIVATE KEY-----",
]


@pytest.mark.slow
@pytest.mark.parametrize("piece", PIECES)
def test_time_is_linear_on_a_repeated_opening(piece):
    text = HINTS + "-----BEGIN PRIVATE KEY-----" + piece * (50_000 // len(piece)) + f"(\n; {KEYS[0]}"
    started = time.process_time()
    assert tools.redact(text).endswith("; " + tools.REDACTED)
    assert time.process_time() - started < 3


@pytest.mark.slow
def test_random_text_keeps_its_lines_and_never_hides_a_key():
    chance = random.Random(1)
    for _ in range(3000):
        before, after = ("".join(chance.choices(PIECES, k=chance.randrange(8))) for _ in range(2))
        text = f"{before} ; {chance.choice(KEYS)} ; {after}"
        redacted = tools.redact(text)
        assert MIXED[:16].lower() not in redacted.lower(), text
        assert redacted.count("\n") == text.count("\n"), text
        assert tools.redact(redacted) == redacted, text


@pytest.mark.parametrize(
    ("path", "secret"),
    [
        *((path, True) for path in "/p/.env /p/.ENV.local /p/a.pem /h/.ssh/config /h/.aws/x /p/prod.tfvars".split()),
        *((path, False) for path in "/p/.env.example /p/env.py /p/id_rsa.pub /p/secrets.py /p/keys.ts".split()),
        *((path, True) for path in "secrets/db_password /run/secrets/x /p/Secrets/prod/db.yaml .pgpass".split()),
        *((path, False) for path in "secrets/store.go secrets/__init__.py secrets/README.md my-secrets/x".split()),
        *((path, True) for path in "prod.env.bak tls/a.key.old a.pem~ .netrc.orig a.key.bak.old".split()),
        *((path, True) for path in "keys/id_work /p/ssh/id_deploy id_github keys/id_work.bak".split()),
        *((path, False) for path in "a.py.bak secrets.py.orig keys/id_work.pub keys/id_map.py bin/id_gen ~".split()),
        *((path, False) for path in ("secrets/db.example", "", "cat", "--force")),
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


@pytest.mark.parametrize(
    "form",
    [
        "const apiKey = `{}`",
        'openai_key = "{}"',
        'stripeKey: "{}"',
        'const KEY = "{}"',
        "STRIPE_KEY_LIVE={}",
        "OPENAI_KEY_2={}",
        "DB_PW={}",
        "client-key-data: {}",
        "DB_PASSWORD='${}'",
        "password: ab&{}",
        "curl -su me:{} localhost",
        'curl "http://localhost/?key={}"',
        'mysql -u "$U" -p{}',
        "redis-cli -a {}",
        "gh secret set API_KEY --body {}",
        "echo {} | docker login --password-stdin",
        'variable "db_password" {{ default = "{}" }}',
    ],
)
def test_a_secret_in_a_usual_syntax_is_redacted(form):
    secret = "Zq8vK3mPx7Lw2Rt9"
    assert secret not in tools.redact(form.format(secret))


@pytest.mark.parametrize(
    ("form", "letters", "length"),
    [
        ("SECRET_KEY = 'django-insecure-{}'", string.ascii_lowercase + string.digits + "!@#$%^&*(-_=+)", 50),
        ("password: {}", string.ascii_letters + string.digits + "!@#$%^&*", 20),
    ],
    ids=["django", "yaml"],
)
def test_a_generated_secret_is_redacted_whole(form, letters, length):
    chance = random.Random(1)
    values = ["".join(chance.choices(letters, k=length)) for _ in range(500)]
    shown = {value: tools.redact(form.format(value)) for value in values}
    assert not [text for value, text in shown.items() if any(value[n : n + 10] in text for n in range(length - 9))]


@pytest.mark.parametrize(
    "text",
    [
        "SECRET_KEY=test pytest",
        "OPENAI_API_KEY=test pytest",
        "existingSecret: my-db",
        "grep -n 'password=\"' src/a.py | grep 'foo\"'",
    ],
)
def test_what_holds_no_secret_is_left_as_it_is(text):
    assert tools.redact(text) == text
