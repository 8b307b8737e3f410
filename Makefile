PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist loadscope

.PHONY: quickstart test test-slow docs benchmarks lint pytest gpu-check install system-libraries browser

quickstart: install
	$(BIN)/python scripts/fit.py --config configs/quickstart.yaml

test: install
	$(MAKE) --no-print-directory --jobs 2 lint pytest

# What is slow by nature: Inductor, the wheel, DDP, the browser, the manual's examples, the benchmarks, and learning.
test-slow: install browser .venv/.benchmarks
	$(PYTEST) -m slow

# The manual, as a site in site/. A broken link or an unreadable docstring fails it.
docs: .venv/.docs
	$(BIN)/mkdocs build --quiet

lint:
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

pytest:
	$(PYTEST) -m "not slow"

# The speeds and sizes in docs/benchmarks.md. It needs a machine that is doing nothing else.
benchmarks: install .venv/.benchmarks
	for name in learning training steps behaviour behaviour_frames replay history recording gymnasium_tasks field \
		eigen_spectra eigen_ablations probes report start_up; do $(BIN)/python benchmarks/$$name.py || exit; done

# Without a GPU, the tests are skipped and say so, and the benchmark does not run.
gpu-check: install .venv/.benchmarks
	$(BIN)/python -m pytest -q -rs -n 6 -m cuda tests/test_cuda.py
	@if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		$(BIN)/python benchmarks/training.py --config bimpala_maze --iterations 40; fi

install: .venv/.installed system-libraries

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 10) <= sys.version_info[:2] <= (3, 14) else \
		"bimpala needs Python 3.10 to 3.14: choose one with make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[test]'
	touch $@

.venv/.benchmarks: .venv/.installed
	$(BIN)/pip install --constraint constraints.txt --editable '.[benchmarks]'
	touch $@

.venv/.docs: .venv/.installed
	$(BIN)/pip install --constraint constraints.txt --editable '.[docs]'
	touch $@

# ProcGen needs these, on Linux. It has no build for ARM.
system-libraries:
ifeq ($(shell uname -sm),Linux x86_64)
	@$(PYTHON) -c 'import ctypes; [ctypes.CDLL(name) for name in ("libGL.so.1", "libglib-2.0.so.0")]' 2>/dev/null \
		|| sh scripts/apt_install.sh libgl1 libglib2.0-0
endif

# Without a browser, the tests that need one are skipped.
browser: .venv/.installed
	@command -v chromium >/dev/null || sh scripts/apt_install.sh chromium || true
	@command -v firefox >/dev/null || sh scripts/apt_install.sh firefox-esr || true
	@if command -v firefox >/dev/null; then $(BIN)/pip install --quiet --constraint constraints.txt --editable '.[firefox]'; fi
