PYTHON ?= python3
BIN := .venv/bin
LINKS := sglscope/collectors sglscope/dashboard

# The tests start dozens of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run lab test test-fast test-real drills drills-deployments lint wheel bench screenshots releases

# The page of the simulated fleet, or with TARGET="gpu-a:30000 gpu-b:30000", of real servers.
run: .venv/has-base
	$(BIN)/sglscope $(if $(TARGET),serve $(TARGET),demo) --open $(FLAGS)

lab: .venv/has-notebook
	$(BIN)/jupyter lab notebooks $(FLAGS)

# Four workers even on two cores, since many of the tests wait on a server or a browser.
# The storm checks that polling keeps its pace, so it gets the machine to itself.
test: .venv/has-browser
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder --ignore tests/faults/test_storm.py
	$(BIN)/pytest tests/faults/test_storm.py

# The tests that start no other process and take a fraction of a second each.
test-fast: .venv/has-dev
	$(BIN)/pytest -n 3 --dist loadfile -m 'not (outside or slow or real or install)' $(FLAGS)

test-real: .venv/has-browser
	$(BIN)/pytest -m real tests/real $(FLAGS)

# More than an hour on real SGLang. FLAGS="slots pool" runs some of the sessions on single servers.
drills: .venv/has-dev
	$(BIN)/python -m tests.drills $(FLAGS)
	$(if $(FLAGS),,$(MAKE) drills-deployments)

# About 17 minutes of that, behind a real router.
drills-deployments: .venv/has-dev
	$(BIN)/python -m tests.drills.deployments $(FLAGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the wheel, installs it outside the checkout, and tries it there.
wheel: .venv/has-browser
	$(BIN)/pytest -m install tests/install $(FLAGS)

# ONLY="tick snapshot" runs some; FLAGS=--full adds those that take 15 minutes or more.
bench: .venv/has-browser
	$(BIN)/python -m benchmarks $(ONLY) $(FLAGS)

screenshots: .venv/has-browser
	$(BIN)/python -m benchmarks.screenshots

# Reads SGLang's releases again, for the upgrade gate. NEW=1.0.2 adds one.
releases: .venv/has-base
	$(BIN)/python -m scripts.releases $(NEW)

.venv/has-browser: .venv/has-dev
	$(BIN)/python -m tests.support.browser
	touch $@

.venv/has-base .venv/has-notebook .venv/has-dev: .venv/has-%: pyproject.toml | $(BIN)/python $(LINKS)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.$(if $(filter base,$*),,[$*])'
	touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("sglscope needs Python 3.11 or later; name one with PYTHON=" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

# mypy and import-linter do not follow the package-dir mapping of pyproject.toml.
$(LINKS):
	ln -s ../$(@F) $@
