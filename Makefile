# TensorFlow, h5py and NumKong have no builds for a later one.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint soak bench docs

demo: .venv/demo.stamp
	$(BIN)/ckpt demo

test: .venv/dev.stamp
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/dev.stamp
	CKPT_SOAK=1 $(BIN)/pytest -q tests/durability

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks $(JOBS)

docs: .venv/dev.stamp
	$(BIN)/python -m tests.docs.reference > docs/commands.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[tensorflow]'
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/demo.stamp
