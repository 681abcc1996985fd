PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
UV := .venv-uv/bin/uv
# Where Python caches no bytecode, as in many containers, every command would compile torch again.
INSTALL := $(UV) pip install --quiet $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode)
PYTEST := pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test lint docs bench gpu-check lock

demo: $(INSTALLED)
	$(BIN)/python train.py model=item2vec

# Set RECFRAME_TEST_DATA to a directory of the public data sets to test on those too.
test: $(INSTALLED)-dev .venv-peers/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m $(PYTEST)

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Builds the manual and the API reference in site/, and fails on a broken link.
docs: $(INSTALLED)-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# Needs the public data sets in RECFRAME_DATA, and an otherwise idle machine.
bench: $(INSTALLED)-bench .venv-peers/installed .venv-frameworks/installed
	for name in item2vec models baselines sequence_models long_histories loading growth ranking ranking_commands reading interfaces serving waiting sweep tune kills distributed scale new_items new_users baskets audience rules; do \
	    $(BIN)/python -m benchmarks.$$name; \
	done
	$(BIN)/python -m benchmarks.update accuracy $(RECFRAME_DATA)/online-retail-year.csv.gz
	$(BIN)/python -m benchmarks.update speed
	$(BIN)/python -m benchmarks.store kills
	$(BIN)/python -m benchmarks.store replay
	$(BIN)/python -m benchmarks.ab_tests verdicts
	$(BIN)/python -m benchmarks.ab_tests speed

gpu-check: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_check

# Moves every library to its latest release. Unlike uv.lock, this format names no package index,
# so it also works behind a mirror.
lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --all-extras --generate-hashes --no-annotate \
	    --custom-compile-command 'make lock' --output-file requirements.lock pyproject.toml

$(UV):
	@$(PYTHON) -m venv .venv-uv
	@.venv-uv/bin/python -m pip install --quiet --quiet --disable-pip-version-check $(shell grep -o '^uv==[0-9.]*' requirements.lock)

# uv finds the Python that .python-version names, or downloads it.
.venv/pyvenv.cfg: .python-version | $(UV)
	@$(UV) venv --quiet --clear --seed .venv

$(INSTALLED): pyproject.toml requirements.lock .venv/pyvenv.cfg
	@echo "Installing recframe in .venv. The first time, this downloads about 3 GB."
	@$(INSTALL) --python .venv --constraints requirements.lock --editable .
	@touch $@

$(INSTALLED)-%: pyproject.toml requirements.lock .venv/pyvenv.cfg
	@echo "Installing recframe[$*] in .venv."
	@$(INSTALL) --python .venv --constraints requirements.lock --editable '.[$*]'
	@touch $(INSTALLED) $@

# Libraries that recframe is only compared with. None of them installs on Python 3.15.
.venv-peers/installed: PEER_PYTHON := >=3.11,<3.14
.venv-frameworks/installed: PEER_PYTHON := 3.11
.venv-%/installed: benchmarks/peers/%.txt | $(UV)
	@echo "Installing $< in $(@D)."
	@$(UV) venv --quiet --clear --python '$(PEER_PYTHON)' $(@D)
	@$(INSTALL) --python $(@D) --requirements $<
	@touch $@
