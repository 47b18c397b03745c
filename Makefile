# Each target sets up what it needs. Without PYTHON=..., that is a virtual environment in .venv.
PYTHON ?= .venv/bin/python
TORCH ?= torch
ARGS ?=
STAGE ?=
READY := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/ready)
NATIVE = $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
TOOL = $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'
BOTH = --transport c10d --transport peer
EMULATED = EMULATED_PYTHON=$(PYTHON) tests/emulated_gpu/run $(PYTHON) -m pytest --gpu \
	-m 'not cpu and not soak and not install'
CAN_EMULATE = $(PYTHON) -c 'import sys, torch; from fusedtp.native import C; \
	sys.exit("nvcc" not in C.build_facts() or torch.cuda.is_available())'

.PHONY: build demo test test-direct test-emulated test-emulated-slice test-install soak lint format bench compat gpu-check

build: $(READY)
	$(PYTHON) -m fusedtp build

.venv/ready: pyproject.toml
	python3 -m venv .venv
	.venv/bin/pip install --quiet --no-compile "$(TORCH)" --editable ".[test,lint,fused]"
	touch $@

demo: build
	PYTHONPATH=.$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) examples/finetune.py $(ARGS)

test: test-direct
ifeq ($(ARGS),)
	@if $(CAN_EMULATE); then $(MAKE) test-emulated-slice; \
	else echo "No tests on emulated GPUs: they are for a CUDA build with no real GPU."; fi
endif

test-direct: build
	$(PYTHON) -m pytest $(BOTH) $(ARGS)

test-emulated: build
	$(EMULATED) $(BOTH) $(ARGS)
	for pair in whole:c10d sliced:c10d ring:c10d ring:peer fused:peer; do \
		FUSEDTP_FORM=$${pair%:*} $(EMULATED) --transport $${pair#*:} --ranks 2-4 \
			$(patsubst %,tests/test_%.py,functional layers properties memory) $(ARGS) || exit; \
	done

# Nine files but for a whole `tune`, the smoke tests of three more, and one Trainer.
# One run, since on a GPU each run starts its ranks anew.
test-emulated-slice: build
	$(EMULATED) $(BOTH) $(patsubst %,tests/test_%.py,emulator forms fused_form nccl nccl_sums deferral agreement tuning tune_peer layers norm fused_loss) \
		'tests/test_trainer.py::test_trainer_logs_what_one_dense_process_does[c10d-1d-2-llama]' \
		-k 'not (test_layers.py or test_norm.py or test_fused_loss.py or tune_stores_a_verdict) or smoke and not (2d-9 or 3d-2x3x1 or 3d-2x2x2)' $(ARGS)

test-install: $(READY)
	$(PYTHON) -m pytest -m install $(ARGS)

soak: build
	$(PYTHON) -m pytest -m soak $(BOTH) $(ARGS)

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	@"$$($(TOOL))/clang-format" --dry-run --Werror $(NATIVE)
	$(PYTHON) -m mypy

format: $(READY)
	$(PYTHON) -m ruff format .
	$(PYTHON) -m ruff check --fix .
	@"$$($(TOOL))/clang-format" -i $(NATIVE)

bench: build
	$(PYTHON) -m bench $(ARGS)

compat:
	tests/compat.sh

# Installs nothing: it uses the python3 on PATH, which needs torch, cmake, ninja, pytest and transformers.
gpu-check:
	tests/gpu_check.sh $(STAGE)
