PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test docs benchmark

demo: .venv/ready
	$(BIN)/coview demo

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/mkdocs build --strict --quiet
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

docs: .venv/ready
	$(BIN)/mkdocs build --strict

benchmark: .venv/ready
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable ".[benchmark]"
	$(BIN)/python -m benchmarks $(ARGS)

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
