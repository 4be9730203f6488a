PYTHON ?= python3
BIN := .venv/bin

.PHONY: .venv models quickstart test lint docs bench

.venv: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("rlsys needs Python 3.11 or later: make PYTHON=..." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,bench]'
	touch $@

models: .venv
	$(BIN)/python -c 'from rlsys.model_files import locate_model; locate_model("HuggingFaceTB/SmolLM2-135M-Instruct")'

quickstart: models
	$(BIN)/rlsys train quickstart

test: models
	$(BIN)/pytest

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv
	$(BIN)/python docs/make_config_page.py

bench: models
	$(BIN)/python -m benchmarks.step_time
