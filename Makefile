PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test test-faults test-cluster test-slow test-gpu lint bench bench-gpu

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

# VIDEOS is passed through the environment, which preserves spaces and quotes in its value.
export VIDEOS
demo: install
	@$(BIN)/kinoray demo $${VIDEOS:+"$$VIDEOS"}
	@echo 'To use the `kinoray` command in this shell: source $(BIN)/activate'

# Much of the time goes to starting processes, which keeps only one core busy.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-faults: install
	$(BIN)/pytest -m faults --numprocesses 2 --dist worksteal

# Needs root. The simulated nodes run in their own namespaces, so they reach no network and exit with the tests.
test-cluster: install
	unshare --net --pid --fork --mount-proc --kill-child $(BIN)/pytest -m cluster

test-slow: install
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# VIDEOS holds train/<class> and val/<class>. docs/speed.md has the commands for other sizes.
bench: install
	$(BIN)/python -m benchmarks.whole "$${VIDEOS:?set VIDEOS to a directory of real videos}"
	$(BIN)/python -m benchmarks.preprocess "$$VIDEOS" 1000
	$(BIN)/python -m benchmarks.preprocess "$$VIDEOS" 100 1080 2
	$(BIN)/python -m benchmarks.preprocess "$$VIDEOS" 8 240 600
	$(BIN)/python -m benchmarks.loader "$$VIDEOS"
	$(BIN)/python -m benchmarks.commands "$$VIDEOS"
	$(BIN)/python -m benchmarks.step
	$(BIN)/python -m benchmarks.saliency
	$(BIN)/python -m benchmarks.fusion
	$(BIN)/python -m benchmarks.grouping
	$(BIN)/python -m venv .venv/peers && .venv/peers/bin/pip install --quiet opencv-contrib-python-headless
	$(BIN)/python -m benchmarks.flow "$$VIDEOS" .venv/peers/bin/python

# These two targets run on a GPU node that has torch, but neither Ray nor .venv. The other tests hide the GPU.
test-gpu bench-gpu: PYTHON = python3

test-gpu:
	$(PYTHON) -m pytest --noconftest tests/test_devices.py

bench-gpu: test-gpu
	for name in step saliency fusion flow_rate; do $(PYTHON) -m benchmarks.$$name || exit; done
