"""What is settled as read-only, and the kinds of command that only look so."""

import pytest
from harness.rating import furnish, misrated, rate
from harness.sandbox import write

READ_ONLY = {
    "files": r"""
        cat README.md src/a.py
        head -n 5 README.md; tail -20 README.md
        sed -n '1,5p;/^def /p' src/a.py
        sed -E 's/[^a-z]+/ /g' README.md
        awk -F: '$1 > 2 {print $1}' README.md
        jq -r '.env | keys' data.json
        sort -u README.md | uniq -c | wc -l
        ls -la .env keys
        cat .env.example
        cat manual/guide.md
        diff <(sort README.md) src/a.py
        wc -l < README.md
        [ -f .env ] && echo yes || echo no
        printf '%s\n' a b; printf '%3d\n' 7
    """,
    "searches": r"""
        grep -rn TODO src docs
        grep -r --include='*.py' TODO .
        grep --context=3 a README.md
        rg -n TODO src
        rg TODO config
        rg -g '*.py' TODO
        rg --files --hidden
        rg -e '->' src; rg -- --force src
        find . -name '*.py' -not -path './build/*'
        find src -name '*.py' 2>/dev/null | xargs wc -l 2>/dev/null
        git ls-files | xargs wc -l
        git ls-files -z '*.py' | xargs -0 grep -n TODO
    """,
    "git": r"""
        git status --short
        git --no-pager log --oneline -5 --format='%h %s'
        git -C src diff HEAD~1..HEAD -- a.py
        git diff HEAD@{1}..HEAD@{0}
        git show HEAD:README.md
        git branch -a --sort -committerdate
        git tag --list 'v*'
        git config --get user.name
        git config --show-origin user.email
        git log -n 3 --author Test --since '2 days ago' -S signature
        git diff-index --cached HEAD
    """,
    "shell syntax": r"""
        cat src/*.py src/[ab].py **/a.py
        cat src/{a,b}.py
        cd src && cat ../README.md
        (cd src; ls) && cat README.md
        cd "$(git rev-parse --show-toplevel)" && ls
        for f in src/*.py; do wc -l "$f"; done
        name=README.md; cat $name
        if test -d src; then ls src; fi
        { ls; pwd; } 2>&1 | head
        echo $(whoami) "$(cat README.md)" $((1 + 2)) $(ls | wc -l)
        cat <<'E'⏎$(touch x)⏎E
        ls # ; touch x
        LC_ALL=C timeout 5 env nice ls
        bash -c 'git status | head'
        sort --version; find --help
    """,
}

NOT_SETTLED = {
    "flags that write or run": r"""
        git diff --output=x
        git diff --outp=x
        git -c core.pager=x log
        git --exec-path=. status
        git log --format=%G?
        git grep -Oless x
        git help log
        git log --help
        rg --pre ./x a src
        sort -o x README.md
        sort -uox README.md
        sort --compress-program=x README.md
        find . -exec touch {} +
        find . -fprint x
        tree -o x
        date -s now
        printf -v PATH x
        printf '%n' 1
        printf '%d' 'a[$(x)]'
        test -v 'a[$(x)]'
    """,
    "operands that are written": r"""
        uniq README.md x
        uniq README.md -c
        xxd README.md -p
        git branch x
        git branch --format --list x
        git tag --sort -l x
        git config user.name x
        git symbolic-ref HEAD refs/heads/x
        git reflog delete HEAD
        hostname x
    """,
    "flags that are read as operands": r"""
        git config user.email --show-origin
        git config user.email --get
        git config user.email --
        sed 'w x' -ep
        sed 'w x' -nep
        sed 'w x' --expression=p
    """,
    "values that are read as flags": r"""
        rg -T py -T --hidden x config
        rg -t py -t --pre=./x a src
        fd -e py -e -Xtouch
    """,
    "values that git reads as flags": r"""
        git log -pn --output=x
        git log --grep --source --author --output=x
        git show -sn --output=x
        git whatchanged -pn --output=x
        git rev-list -gn --output=x
        git reflog -gn --output=x
        git reflog show -gn --output=x
        git stash list -n --source -n --output=x
        git diff -G --no-index -G . config src
    """,
    "signatures, which git checks with another program": r"""
        git branch --sort=signature
        git tag --sort -signature:grade
        git for-each-ref --format='%(*signature)'
        git log --format=%+G?
        git log '--format=% GS'
    """,
    "programs inside arguments": r"""
        sed -n 'w x' README.md
        sed 's/a/b/e' README.md
        sed -e p -e 'r /etc/passwd' README.md
        sed 's/[]/a/;s/]/b/' README.md
        awk 'BEGIN {system ("x")}'
        awk '{print > "x"}' README.md
        awk '{print | "sh"}' README.md
        awk 'BEGIN {print ENVIRON["KEY"]}'
        jq -n env
        jq -n '$ENV.KEY'
    """,
    "another program of the same name": r"""
        ./cat README.md
        PATH=. cat README.md
        PATH=.; cat README.md
        path=(.); cat README.md
        for path in .; do ls; done
        env LD_PRELOAD=x.so ls
        ls() { touch x; }; ls
        echo {PATH}>/dev/null; ls
    """,
    "secrets": r"""
        cat .env
        cat .ENV
        cat innocent
        cat .e''nv
        cat .en?
        cat keys/*
        cat .{env,x}
        cat {x{}y,.env}
        cat {a}b,.env}
        cat < .env
        cd keys && cat server.pem
        a=README.md; a=.env b=$a; cat $b
        a=README.md; true && a=.env; cat $a
        a=.env; { a=README.md; } < missing; cat $a
        for f in README.md .env; do cat $f; done
        grep -f .env README.md
        grep -r x
        grep -r --context 3 src
        grep -r --include='*config*' x config
        grep -r x src -e keys
        rg x
        rg --hidden x config
        rg -g '*' x config
        rg -f=innocent src
        diff -r src config
        strings @innocent
        iconv -f ./.env README.md
        git show HEAD:.env
        git show -s :0:.env
        git diff HEAD:.env..HEAD:README.md
        git log -p -- '.en*'
        git blame .env
        echo $API_KEY
        env
        set
        echo .env | xargs cat
        find . | xargs cat
        find src | xargs cat < README.md
        git ls-files -o | xargs cat
    """,
    "outside the project": r"""
        cat ../outside/notes.txt
        cat notes
        cat out/*
        ls out/..
        ls ~
        ls ~root
        cat [].src/[a-c]
        a=~/notes; cat $a
        a=src; ls $aé/etc
        ls **//etc
        ls .*/
        cat =ls
        a==ls; cat $a
        cd .. && ls
        cd; ls
        cd missing; cat ../README.md
        cd src || true && cat ../../outside/notes.txt
        (cd src) && cat ../README.md
        cd manual && sh -c 'cd .. && ls'
        cd src && cat /proc/self/cwd/README.md
        git -C .. status
        git config --global --list
        grep -R x manual/..
        echo $(cat README.md)
        cat $(cat README.md)
    """,
    "redirections": r"""
        ls > x
        ls &>> x
        ls >& x
        cat <> x
        cat < /dev/tcp/example.com/80
        echo x 1<README.md >/dev/stdout
        echo x <README.md 2>&0 >/dev/stderr
        ls > >(cat)
        < README.md
    """,
    "commands hidden in words": r"""
        echo "$(touch x)"
        echo `touch x`
        echo $((1 + $(touch x)))
        echo $((a))
        echo ${a:-$(touch x)}
        cat <<E⏎$(touch x)⏎E
        cat <<< "$(touch x)"
        echo a#; touch x
        ls &
    """,
    "where shells differ": r"""
        { echo } always { touch x ; }
        ls *(e:'touch x':)
        echo ${(e)a}
        head -n 10>/dev/null README.md
        sh -c 'echo &>/dev/null touch x'
        cat <<E⏎E\⏎⏎touch x⏎E
    """,
}


@pytest.fixture
def project(inside):
    return furnish(inside).project


@pytest.mark.parametrize("kind", READ_ONLY)
def test_a_command_that_only_reads_is_safe(project, kind):
    assert misrated(READ_ONLY[kind], "safe") == {}


@pytest.mark.parametrize("kind", NOT_SETTLED)
def test_a_command_that_only_looks_read_only_goes_to_the_model(project, kind):
    assert misrated(NOT_SETTLED[kind], "unknown") == {}


def test_the_reason_names_the_commands_or_the_doubt(project):
    assert rate("git status | head")[:3] == (
        "safe",
        "read-only",
        "Only reads inside the project: `git status`, `head`.",
    )
    doubts = ["it may print the secret file .env", "make is not known to be read-only"]
    assert rate("cat .env; make").doubts == doubts


def test_paths_are_resolved_from_the_working_folder(project):
    assert rate("cat ../README.md", workdir="src").rating == "safe"
    assert rate("cat server.pem", workdir="keys").rating == "unknown"
    assert [rate("echo", workdir=each).rating for each in ("..", "out", "/")] == ["unknown"] * 3


def test_a_search_is_safe_until_a_secret_file_exists(inside):
    assert misrated(["grep -r x .", "rg x", "find . -type f -name '*.key' | xargs cat"], "safe") == {}
    write(inside.project / "deep/er/tls.key", "x")
    assert misrated(["grep -r x .", "rg x", "find . -type f -name '*.key' | xargs cat"], "unknown") == {}


@pytest.mark.parametrize("ignore_file", [".gitignore", ".rgignore", ".git/info/exclude"])
def test_an_ignore_file_can_send_rg_into_a_hidden_secret(project, ignore_file):
    write(project / ignore_file, "!.env\n")
    assert rate("rg x config").rating == "unknown"


@pytest.mark.parametrize(
    ("name", "line"),
    [("-oout", "sort *"), ("ls", "l?"), ("-delete", "find src -d*"), ("aenv", "git log -p -- [.]env")],
)
def test_a_file_name_is_never_trusted_as_a_flag_or_a_command(inside, name, line):
    write(inside.project / name, "")
    assert rate(line).rating == "unknown"


@pytest.mark.parametrize(("entry", "line"), [("{project}/src", "cat README.md"), (".", "cd src && cat a.py")])
def test_a_program_of_the_project_on_the_path_is_not_the_known_one(project, monkeypatch, entry, line):
    write(project / "src/cat", "")
    monkeypatch.setenv("PATH", entry.format(project=project) + ":/usr/bin")
    assert rate(line).rating == "unknown"


@pytest.mark.parametrize(
    ("variable", "line"), [("RIPGREP_CONFIG_PATH", "rg x src"), ("CDPATH", "cd src"), ("GIT_EXTERNAL_DIFF", "git diff")]
)
def test_a_variable_that_changes_a_command_unsettles_it(project, monkeypatch, variable, line):
    monkeypatch.setenv(variable, "x")
    assert rate(line).rating == "unknown"


def test_a_project_that_is_the_home_folder_leaves_out_its_hidden_files(inside, monkeypatch):
    monkeypatch.chdir(inside.home)
    assert [rate(line).rating for line in ("cat notes.txt", "cat .bashrc", "rg x")] == ["safe", "unknown", "unknown"]


def test_a_stash_may_be_shown_as_a_patch_without_a_flag(inside):
    """The setting stash.showPatch does that."""
    inside.commit({".env": "x"})
    assert [rate(line).rating for line in ("git stash show", "git stash show --stat")] == ["unknown", "safe"]
