PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
FETCH := $(PYTHON) tests/harness/binaries.py
MAJOR ?= 2
PROJECT ?= .
# Without cached bytecode, each worker would compile the module and all the tests again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest

.PHONY: run demo test quick lint bench sounds opencode

run: FOLDER = $(subst ~/,$(HOME)/,$(PROJECT))
run: ## Open OpenCode in the folder PROJECT, with everything attached and asking; ARGS go to OpenCode
	@test -d "$(FOLDER)" || { echo "There is no folder $(FOLDER). Name your project with PROJECT=." >&2; exit 2; }
	@command -v opencode >/dev/null || { program=$$($(FETCH) $(MAJOR)) && PATH="$${program%/*}:$$PATH" && \
	echo "Using $$program. Before \`setup\`, install OpenCode, or put that folder on PATH." >&2; } && \
	cd "$(FOLDER)" && \
	$(PYTHON) "$(CURDIR)/opencode_tools.py" start --ask -- $(ARGS)

demo: ## The real TUI on a scripted model, with no account; MAJOR=1 for OpenCode 1.x
	@$(FETCH) $(MAJOR) >/dev/null
	@$(PYTHON) tests/demo.py $(MAJOR)

test: $(VENV)/ready opencode ## Every test, with both OpenCode majors
	$(PYTEST) -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

quick: $(VENV)/ready ## The tests that need no OpenCode and are not marked slow
	$(PYTEST) -n 3 --dist worksteal -m "not host and not slow" $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict opencode_tools.py

bench: $(VENV)/ready opencode ## ARGS="--corpus DIR" adds the corpus checks
	PYTHONPATH=tests $(BIN)/python -m bench $(ARGS)

sounds:
	$(PYTHON) tests/synthesize_sounds.py

opencode:
	@$(FETCH) >/dev/null

$(VENV)/ready: tests/requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r tests/requirements.txt
	@touch $@
