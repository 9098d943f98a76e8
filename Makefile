PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: demo test bench gpu-check docker-check slurm-check kill-check install-check

demo: .venv/installed
	$(BIN)/reproduce table 1 --profile demo

test: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

# On an idle machine. BENCH_OPTIONS is added to each, such as --data DIR or --json.
bench: .venv/installed-for-tests
	for name in step evaluate autoattack data commands; do $(BIN)/python -m benchmarks $$name $(BENCH_OPTIONS) || exit; done

gpu-check: .venv/installed-for-tests
	$(BIN)/python -m tests.checks.gpu

# Slower checks with the real programs. docs/clusters.md and docs/docker.md say what each needs.
docker-check:
	tests/checks/docker.sh

slurm-check: .venv/installed-for-tests
	tests/checks/slurm.sh

kill-check: .venv/installed-for-tests
	$(BIN)/python -m tests.checks.kills

install-check: .venv/installed
	tests/checks/install.sh

# Created once: running venv again with another Python would leave a mix of both.
$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

# torchattacks is only an oracle for the tests, and its own pins would downgrade requests.
.venv/installed-for-tests: .venv/installed
	$(INSTALL) --editable '.[test]'
	$(INSTALL) --no-deps torchattacks
	touch $@
