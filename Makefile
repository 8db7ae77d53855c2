PYTHON ?= python3
PYTHON_310 ?= python3.10

.PHONY: install demo test test-openai lock

install: .venv/.installed

demo: install
	.venv/bin/fmal-train preset=demo

test: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# OpenAI's engine has wheels only up to Python 3.10.
test-openai: .venv-openai/.installed
	.venv-openai/bin/pytest tests/envs tests/cli/test_smoke_run.py

.venv-openai/.installed: override PYTHON = $(PYTHON_310)

.venv/.installed .venv-openai/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[dev]'
	touch $@

# Keeps the pins that still fit pyproject.toml. Needs uv.
lock:
	uv pip compile --quiet pyproject.toml --extra dev --universal --python-version 3.10 \
		--no-annotate --no-header --output-file constraints.txt
