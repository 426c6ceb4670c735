# Every target makes the environment that it needs.
# A Python of your own: make test PYTHON=python3.12 VENV=.venv-mine
# More arguments: make test ARGS="-k shuffle", make bench ARGS="tiny io --quick"

PYTHON ?= python3
VENV ?= .venv
VENV_ALL ?= .venv-all
TORCH ?= torch==2.13.0
ARGS ?=

LIGHT_EXTRAS := fsspec,otel,parquet,redis,zstd
ALL_EXTRAS := $(LIGHT_EXTRAS),azure,gcs,kafka,nats,postgres,ray,s3,torch
LIGHT_TESTS := -m "not heavy" --ignore=tests/compat --numprocesses=auto --maxprocesses=4
BOUND_TESTS := tests/integrations/test_torch*.py tests/integrations/test_ray*.py
INSTALL = $(@D)/bin/uv pip install --quiet --python $(@D)/bin/python
FROM_CONDA_FORGE = @command -v micromamba >/dev/null || { echo "Install micromamba: it fetches $@." >&2; exit 1; }; \
	micromamba create --yes --quiet --channel conda-forge
WITH_TOOLS := PATH="$(abspath $(VENV_ALL))/bin:$(CURDIR)/.tools/bin:$$PATH"
HEAVY_ON_BOUNDS := PATH="$(CURDIR)/.venv-bounds/bin:$(CURDIR)/.tools/bin:$$PATH" \
	.ci/loopback-only python -m pytest -m heavy --timeout=600

# uv installs no bytecode, so with this set every process would compile its imports afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test compat test-all test-bounds docs lint format bench wheel system-packages

help:
	@echo "make demo      train a small classifier on sharded TFRecords"
	@echo "make test      the tests that need no heavy extra or server"
	@echo "make test-3.15 the same on that Python, from conda-forge; 3.14t is free-threaded"
	@echo "make compat    the release's programs still run, and what it stored still opens"
	@echo "make test-all  every test: torch, Ray, TensorFlow, the stores, brokers and PostgreSQL too (Debian)"
	@echo "make test-bounds  the tests of torch, Ray and S3, on their oldest supported versions"
	@echo "make docs      build the manual into build/docs; a warning fails it"
	@echo "make lint      ruff, mypy --strict and the direction of imports"
	@echo "make format    let ruff fix and format"
	@echo "make bench     race aiodata against baselines and peers (Debian)"
	@echo "make wheel     build the wheel, and try it outside the checkout"

demo: $(VENV)/.has-demo
	$(VENV)/bin/python examples/train_digits.py $(ARGS)

test: $(VENV)/.has-test
	$(VENV)/bin/python -m pytest $(LIGHT_TESTS) $(ARGS)

test-3.%: .pythons/3.%/bin/python
	$(MAKE) --no-print-directory test PYTHON=$< VENV=.venv-3.$*

# The tests skip where git lacks the release, as in a shallow clone. This target fails there.
compat: $(VENV)/.has-test
	git cat-file -e 1188178
	$(VENV)/bin/python -m pytest -m "not heavy" tests/compat $(ARGS)

test-all: $(VENV_ALL)/.has-all .tools/bin/weed .tools/bin/mpiexec .tools/bin/azurite-blob system-packages
	$(WITH_TOOLS) python -m pytest $(LIGHT_TESTS) $(ARGS)
	$(WITH_TOOLS) .ci/loopback-only python -m pytest -m heavy --timeout=600 $(ARGS)

test-bounds: .venv-bounds/.has-test .tools/bin/weed system-packages
	$(HEAVY_ON_BOUNDS) $(BOUND_TESTS) $(ARGS)
	$(HEAVY_ON_BOUNDS) tests/storage/remote -k s3 $(ARGS)

docs: $(VENV)/.has-docs
	$(VENV)/bin/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs
	@echo "Open build/docs/index.html"

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict aiodata
	$(VENV)/bin/lint-imports --no-cache --no-logo

format: $(VENV)/.has-lint
	$(VENV)/bin/ruff check --fix --exit-zero .
	$(VENV)/bin/ruff format .

bench: $(VENV_ALL)/.has-all .pythons/3.14t/bin/python system-packages
	$(MAKE) --silent .venv-3.14t/.has-test PYTHON=.pythons/3.14t/bin/python VENV=.venv-3.14t
	$(WITH_TOOLS) .ci/loopback-only python -m benchmarks --free-threaded .venv-3.14t/bin/python $(ARGS)

wheel: $(VENV)/bin/uv
	.ci/check-wheel $(VENV)

$(sort $(VENV)/bin/uv $(VENV_ALL)/bin/uv):
	$(PYTHON) -m venv $(@:/bin/uv=)
	$(@D)/python -m pip install --quiet --disable-pip-version-check uv

$(VENV)/.has-demo: pyproject.toml | $(VENV)/bin/uv
	$(INSTALL) --editable . --group demo
	@touch $@

$(VENV)/.has-docs: pyproject.toml | $(VENV)/bin/uv
	$(INSTALL) --editable . --group docs
	@touch $@

$(VENV)/.has-test: pyproject.toml | $(VENV)/bin/uv
	$(INSTALL) --editable ".[$(LIGHT_EXTRAS)]" --group test
	@touch $@

$(VENV)/.has-lint: $(VENV)/.has-test
	$(INSTALL) --group lint
	@touch $@

# torch comes first and through pip, whose configuration may offer a CPU build; uv ignores that.
$(VENV_ALL)/.has-all: pyproject.toml | $(VENV_ALL)/bin/uv
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check "$(TORCH)"
	$(INSTALL) --editable ".[$(ALL_EXTRAS)]" --group test --group heavy --group peers
	@touch $@

# The lower bounds in pyproject.toml. conda-forge has a CPU build of that torch.
.venv-bounds/.has-test: pyproject.toml
	$(FROM_CONDA_FORGE) --prefix "$(CURDIR)/$(@D)" python=3.11 pytorch-cpu=2.5.1 numpy=2.0
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check uv
	$(INSTALL) --editable ".[$(LIGHT_EXTRAS)]" --group test "numpy==2.0.*" ray==2.40.0 s3fs==2024.6.0 torchdata
	@touch $@

.tools/bin/weed .tools/bin/mpiexec &:
	$(FROM_CONDA_FORGE) --prefix "$(CURDIR)/.tools" seaweedfs mpich

# After micromamba, which wants to make .tools itself.
.tools/bin/azurite-blob: | .tools/bin/weed
	@command -v npm >/dev/null || { echo "Install Node.js 20 or later: npm fetches $@." >&2; exit 1; }
	npm install --silent --global --prefix "$(CURDIR)/.tools" azurite@3.35.0

# python_abi tells the two builds of a version apart: cp314 has the GIL, and cp314t does not.
.PRECIOUS: .pythons/%/bin/python
.pythons/%/bin/python:
	$(FROM_CONDA_FORGE) --prefix "$(CURDIR)/.pythons/$*" "python_abi=*=*_cp$(subst .,,$*)" "python=$(*:t=)"

system-packages:
	@.ci/system-packages redis-server nats-server rabbitmq-server postgresql dataset-fashion-mnist iproute2
