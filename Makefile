PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
DEMO := build/demo
LOWEST := build/lowest
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest test-live test-agents test-long fuzz bench bench-scale support-table stack-table lint format pins

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(LOWEST)/installed: pyproject.toml constraints-lowest.txt
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet --constraint constraints-lowest.txt --editable '.[dev]'
	touch $@

# Only what the demo runs. uv is much quicker, and is used if it is on the PATH.
$(DEMO)/installed: pyproject.toml constraints.txt
	rm -rf $(DEMO)
ifneq ($(shell command -v uv),)
	uv venv --quiet --python $(PYTHON) $(DEMO)
	uv pip install --quiet --python $(DEMO) --constraint constraints.txt --editable .
else
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--constraint constraints.txt --editable .
endif
	touch $@

# `make demo KEEP=1` leaves the viewer up.
demo: $(DEMO)/installed
	$(DEMO)/bin/tokentape demo $(if $(KEEP),--keep)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

# At the lower bounds, on Python 3.11. TESTS=tests runs all, though a feature may need more.
TESTS = tests/client tests/formats tests/tokenization/test_loader.py \
	tests/app/test_commands.py tests/app/test_operation.py
test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest --numprocesses auto --maxprocesses 4 $(TESTS)

# Starts the lab's engines, and leaves most of them up for the next run. `lab/lab down` stops them.
test-live: $(INSTALLED)
	$(BIN)/pytest -m live --timeout 1800

test-agents: $(INSTALLED)
	$(BIN)/pytest -m agents --timeout 1800

test-long: $(INSTALLED)
	$(BIN)/pytest -m long --timeout 3600

fuzz: $(INSTALLED)
	$(BIN)/python -m pip install --quiet atheris
	$(BIN)/python -m tests.fuzz.run

# A benchmark fails if it misses a target. The others still run.
benchmarks = @failed=; for one in $(1); do echo "== $$one"; \
	eval "$(BIN)/python -m benchmarks.$$one" || failed="$$failed $${one%% *}"; done; \
	test -z "$$failed" || { echo "Missed a target, or broke:$$failed"; exit 1; }
CLEANED := export_memory --clean --format trl-sft 2000 16000

# Needs nginx. The peers get an environment of their own.
bench: $(INSTALLED)
	test -x .venv/peer/bin/smg || { $(PYTHON) -m venv .venv/peer && \
		.venv/peer/bin/python -m pip install --quiet --requirement benchmarks/peer.txt; }
	$(call benchmarks,"peers --peers .venv/peer/bin" stalls journal batches images worker preserve \
		token_route export_memory "$(CLEANED)" "$(CLEANED) --postgresql" detection reads)

# Needs PostgreSQL. With KEEP=FOLDER the million exchanges are kept there for the next run,
# and the searched stores in FOLDER-search.
bench-scale: $(INSTALLED)
	$(call benchmarks,streams "scale $(if $(KEEP),--keep '$(KEEP)')" cluster \
		"search $(if $(KEEP),--keep '$(KEEP)-search')")

# Rewrites the tables in docs/attribution.md.
support-table: $(INSTALLED)
	$(BIN)/python -m tests.support.support_table

# Rewrites the table in docs/token-route.md. Starts every stack of the lab.
stack-table: $(INSTALLED)
	$(BIN)/python -m tests.live.stacks

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Needs uv. Versions that are pinned already stay as they are.
COMPILE := uv pip compile --quiet --no-header --no-annotate --python-version 3.11 \
	--extra dev --extra sensitive --extra images
pins:
	$(COMPILE) --output-file constraints.txt pyproject.toml
	sed -nE 's/^    "([a-z0-9-]+)[^>"]*>=([0-9.]+).*/\1==\2/p' pyproject.toml | \
		$(COMPILE) --constraints - --output-file constraints-lowest.txt pyproject.toml
