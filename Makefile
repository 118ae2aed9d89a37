PYTHON ?= python3
OLDEST_PYTHON ?= python3.12
BIN := .venv/bin
# The tests start many processes, and without cached bytecode each would compile lexp again.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist worksteal
export MLFLOW_DISABLE_TELEMETRY ?= true

.PHONY: install demo test quick exhaustive oldest stress lint docs bench gpu

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python -m lexp -m method=lora,qlora,full batch=1,2,4

test: install
	$(PYTEST) -m 'not exhaustive'

quick: install
	$(PYTEST) -m 'not (exhaustive or slow or hub)'

exhaustive: install
	$(PYTEST) -m exhaustive

# The oldest torch and Transformers that pyproject.toml allows, as the usual GPU image has them. That Transformers
# needs an older huggingface_hub. All else is as in constraints.txt.
.venv-oldest/.installed: pyproject.toml constraints.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	grep -vE '^(torch|transformers|huggingface_hub)==' constraints.txt >.venv-oldest/constraints.txt
	DS_BUILD_OPS=0 .venv-oldest/bin/python -m pip install --quiet --constraint .venv-oldest/constraints.txt \
		'torch==2.11.*' 'transformers==5.17.*' --editable '.[dev]'
	touch $@

oldest: BIN := .venv-oldest/bin
oldest: .venv-oldest/.installed
	$(PYTEST) -m 'not (exhaustive or slow or hub)'
	rm -rf .venv-oldest/sweep && mkdir .venv-oldest/sweep
	cd .venv-oldest/sweep && ../bin/python -m lexp -m model=tiny hardware=cpu batch=2 steps=4 \
		method=lora,qlora,full devices=1,2 strategy=auto,fsdp

stress: install
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/stress.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/stress_race.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/write_keys.py
	$(BIN)/python docs/write_support.py

# LitGPT's own pins would hold back the libraries that all the contenders share.
.venv-peers/.installed: benchmarks/peers/requirements.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	.venv-peers/bin/python -m pip install --quiet --no-deps litgpt==0.5.13
	touch $@

bench: install .venv-peers/.installed
	$(BIN)/python benchmarks/train_speed.py
	$(BIN)/python benchmarks/preference_speed.py
	$(BIN)/python benchmarks/operator_count.py
	$(BIN)/python benchmarks/lora_rounding.py
	$(BIN)/python benchmarks/parallel.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/data_scale.py
	$(BIN)/python benchmarks/plan_accuracy.py
	$(BIN)/python benchmarks/plan_large.py
	$(BIN)/python benchmarks/host_memory.py
	$(BIN)/python benchmarks/tune_grid.py
	$(BIN)/python benchmarks/race_replay.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/race_time.py

gpu:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu.py
