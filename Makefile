PYTHON ?= python3
DATA ?= ../shared/data
BIN := .venv/bin
MEASURE := PYTHONPATH=.:tests $(BIN)/python
READY := .venv/.ready

.PHONY: demo test lint bench accuracy soak model

demo: $(READY)
	$(BIN)/sctnode demo

# Three processes fill two cores, as tests wait for their peers.
test: $(READY)
	OMP_NUM_THREADS=1 ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS=1 \
	$(BIN)/pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder $(PYTEST_OPTIONS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(MEASURE) benchmarks/targets.py $(DATA)
	$(MEASURE) benchmarks/commands.py $(DATA)
	$(MEASURE) benchmarks/page.py $(DATA)

accuracy: $(READY)
	$(MEASURE) benchmarks/accuracy.py $(DATA)
	$(MEASURE) benchmarks/robustness.py $(DATA)
	$(MEASURE) benchmarks/bone.py $(DATA)
	$(MEASURE) benchmarks/surgery.py $(DATA)
	$(MEASURE) benchmarks/checks.py $(DATA)
	$(MEASURE) benchmarks/lookup.py $(DATA)

soak: $(READY)
	$(BIN)/python tests/soak.py
	$(MEASURE) benchmarks/load.py

model: $(READY)
	$(BIN)/python -m tools.rebuild_model $(DATA) build/model
	$(BIN)/python -m tools.rebuild_lookup atlas $(DATA) build/lookup
	$(BIN)/python -m tools.rebuild_lookup library $(DATA) build/lookup

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,dose]'
	$(BIN)/python -m compileall -q sctnode
	touch $@
