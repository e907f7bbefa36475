# Every target sets up what it needs in .venv. To use an environment that has torch already:
#   make test PYTHON=python
TORCH ?= torch==2.13.0
PYTHON ?= $(CURDIR)/.venv/bin/python
export PYTHON
export PATH := $(dir $(shell command -v $(PYTHON) || echo $(PYTHON))):$(PATH)

SOURCES := setup.py pyproject.toml $(wildcard build_helpers/*.py csrc/*/* csrc/*/*/* cuda/*)
INSTALLED := build/installed$(subst /,-,$(shell command -v $(PYTHON) || echo $(PYTHON)))

PIP = $(PYTHON) -m pip --quiet --quiet --disable-pip-version-check # errors only
# The package is installed by then, so this fetches only the extra's requirements.
extra = @echo "Installing what $(1) needs" && $(PIP) install "torchsparsefix[$(1)]"

.PHONY: demo test sweeps programs lint bench sanitize arm build wheel

demo: build
	$(PYTHON) examples/gcn.py

test: build
	$(call extra,test)
	$(PYTHON) -m pytest -n auto --maxprocesses 8 --dist loadgroup -m "not sweep"

sweeps: build
	$(call extra,test)
	$(PYTHON) -m pytest -n auto --maxprocesses 8 --dist loadgroup -m sweep

programs: build
	$(PYTHON) -m tests.drop_in.programs --count 20000

lint: build
	$(call extra,lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	lint-imports --no-cache
	find csrc cuda tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \
		| xargs clang-format --dry-run --Werror

bench: build
	$(call extra,bench)
	$(PYTHON) -m bench

sanitize: build
	$(call extra,test)
	bash tools/sanitize.sh

arm: $(filter $(CURDIR)/.venv/%,$(dir $(PYTHON))ready)
	bash tools/arm.sh

# Both libraries, for every GPU from Turing on. It needs neither a GPU nor a CUDA torch.
wheel: $(filter $(CURDIR)/.venv/%,$(dir $(PYTHON))ready)
	@echo "Building the wheel (several minutes)"
	@$(PIP) install auditwheel patchelf
	@rm -rf build/wheel
	@TORCHSPARSEFIX_CUDA=1 TORCH_CUDA_ARCH_LIST="$${TORCH_CUDA_ARCH_LIST:-7.5;8.0;9.0+PTX}" \
		$(PIP) wheel --no-deps --wheel-dir build/wheel .
	$(PYTHON) -m auditwheel repair --exclude 'libtorch*' --exclude 'libc10*' -w dist build/wheel/*.whl

build: $(INSTALLED)

$(INSTALLED): $(SOURCES) $(filter $(CURDIR)/.venv/%,$(dir $(PYTHON))ready)
	@echo "Compiling the kernels (a few minutes)"
	@$(PIP) install "setuptools>=77" wheel ninja
	@$(PIP) install --no-build-isolation -e .
	@mkdir -p build && touch $@

$(CURDIR)/.venv/bin/ready:
	@echo "Installing $(TORCH) into .venv"
	@python3 -m venv .venv
	@$(PIP) install "$(TORCH)" numpy
	@touch $@
