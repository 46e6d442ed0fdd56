PYTHON ?= python3
DATA ?= ../shared/data
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint bench soak model

demo: $(READY)
	$(BIN)/sctnode demo

test: $(READY)
	OMP_NUM_THREADS=1 ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS=1 \
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(PYTEST_OPTIONS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/accuracy.py $(DATA)
	$(BIN)/python benchmarks/robustness.py $(DATA)
	$(BIN)/python benchmarks/checks.py $(DATA)
	$(BIN)/python benchmarks/speed.py $(DATA)
	$(BIN)/python benchmarks/training_speed.py $(DATA)

soak: $(READY)
	$(BIN)/python tests/soak.py --kills 100
	$(BIN)/python benchmarks/load.py

model: $(READY)
	$(BIN)/python -m sctnode.training $(DATA) build/model

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,dose]'
	touch $@
