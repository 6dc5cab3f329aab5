# Each target makes the virtual environment that it needs. To use one of your own: make test VENV=path
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: run test lint clean

run: $(VENV)/.base
	"$(BIN)/python" samples/quickstart.py

test: $(VENV)/.test
	PATH="$(BIN):$$PATH" "$(BIN)/python" -m pytest -n auto --dist worksteal $(PYTEST_ARGS)

# mypy cannot follow the mapping of five folders into one package, so it checks a copy laid out as it is installed.
lint: $(VENV)/.test $(VENV)/.lint
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && cp -R dynfuse "$$tree" && \
	cp -R backends codegen fusion ir "$$tree/dynfuse" && cd "$$tree" && \
	"$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" -p dynfuse

clean:
	rm -rf .venv build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv "$(VENV)"

$(VENV)/.base: pyproject.toml | $(VENV)/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check -e .
	touch "$@"

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(VENV)/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check -e ".[$*]"
	touch "$@"
