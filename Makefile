VERSION := $(strip $(shell cat .python-version))
PYTHON ?= python$(VERSION)
TESTS = not slow
INSTALL = .venv/bin/python -m pip install -qq

.PHONY: install install-openai demo test test-all lint pytest lock

install: .venv/.installed

install-openai: .venv/.installed-openai

demo: install
	.venv/bin/fmal-train preset=demo

test: lint pytest

test-all: TESTS =
test-all: test

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

pytest: install
	OMP_NUM_THREADS=1 .venv/bin/pytest -m "$(TESTS)" --numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# This replaces an environment of another Python, whose packages would not load.
.venv/bin/python$(VERSION):
	@$(if $(shell $(PYTHON) --version 2>/dev/null),,$(error Python $(VERSION) is missing: run `uv python install $(VERSION)`, or get it from python.org))
	$(PYTHON) -m venv --clear .venv

.venv/.installed: pyproject.toml constraints.txt .python-version | .venv/bin/python$(VERSION)
	$(INSTALL) --constraint constraints.txt --editable '.[dev]'
	@touch $@

.venv/.installed-openai: fmal_torchrl/envs/procgen/openai_package.py | .venv/.installed
	.venv/bin/fmal-install-openai
	@touch $@

# Pins the newest versions that fit pyproject.toml. Needs uv.
lock:
	uv pip compile --quiet pyproject.toml --extra dev --upgrade --universal --python-version $(VERSION) \
		--no-annotate --no-header --output-file constraints.txt
