# Each target sets up what it needs. Without PYTHON=..., that is a virtual environment in .venv.
PYTHON ?= .venv/bin/python
TORCH ?= torch
ARGS ?=
STAGE ?=
READY := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/ready)
NATIVE = $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
TOOL = $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'
EMULATED = EMULATED_PYTHON=$(PYTHON) tests/gpu/emulator/run $(PYTHON) -m pytest --gpu -m 'not cpu and not soak'
CAN_EMULATE = $(PYTHON) -c 'import sys, torch; from fusedtp.native import C; \
	sys.exit("nvcc" not in C.build_facts() or torch.cuda.is_available())'

.PHONY: build demo test test-direct test-emulated test-emulated-slice test-install soak lint format bench compat gpu-check

build: $(READY)
	$(PYTHON) -m fusedtp build

.venv/ready: pyproject.toml
	python3 -m venv .venv
	.venv/bin/pip install --quiet --no-compile "$(TORCH)" --editable ".[test,lint,fused]"
	touch $@

# Every GPU, or two CPU ranks.
RANKS ?= $(shell $(PYTHON) -c 'import torch; print(torch.cuda.device_count() or 2)')

demo: build
	PYTHONPATH=.$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
		--nproc-per-node $(RANKS) examples/finetune.py $(ARGS)

test: test-direct
ifeq ($(ARGS),)
	@if $(CAN_EMULATE); then $(MAKE) test-emulated-slice; \
	else echo "No tests on emulated GPUs: they are for a CUDA build with no real GPU."; fi
endif

# Prints the slowest tests, and writes the duration of every test to results/TARGET.xml.
DURATIONS = --durations=20 --junitxml=results/$@.xml

test-direct: build
	$(PYTHON) -m pytest $(DURATIONS) $(ARGS)

FORM_TESTS = \
	tests/test_functional.py \
	tests/test_random_networks.py \
	tests/native/test_scratch_memory.py \
	tests/nn/test_linears_and_norms.py

test-emulated: build
	$(EMULATED) $(DURATIONS) $(ARGS)
	for pair in whole:c10d sliced:c10d ring:c10d ring:peer fused:peer; do \
		FUSEDTP_FORM=$${pair%:*} $(EMULATED) --transport $${pair#*:} --ranks 2-4 $(FORM_TESTS) $(ARGS) || exit; \
	done

# The tests of the code that only a GPU reaches, and then one test of each kind of layer and one of Trainer.
EMULATED_SLICE = \
	tests/gpu/test_emulator.py \
	tests/gpu/test_emulated_operators.py \
	tests/core/test_deferred_weight_gradients.py \
	tests/core/test_rank_agreement.py \
	tests/native/test_linears_on_peer_memory.py \
	tests/native/test_nccl_calls.py \
	tests/native/test_nccl_sums.py \
	tests/native/test_schedule_forms.py \
	tests/native/test_tuning.py \
	tests/tools/test_tune_peer.py::test_each_direction_is_held_against_dense_before_it_is_timed \
	tests/nn/test_linears_and_norms.py::test_linears \
	'tests/nn/test_linears_and_norms.py::test_linears_on_many_ranks[c10d-default-2.5d-2x2x2]' \
	'tests/nn/test_linears_and_norms.py::test_linears_on_many_ranks[c10d-pieces-regather-2.5d-2x2x2]' \
	tests/native/test_norm_functions.py::test_equal_to_dense \
	tests/nn/test_fused_loss.py::test_the_function_equals_dense_with_every_option \
	tests/checkpoint/test_streaming_export.py::test_an_export_holds_one_file_at_a_time \
	tests/core/test_divergence.py::test_half_precision_operands_give_float32_logits \
	'tests/hf/test_trl.py::test_grpo_and_rloo[c10d-1d-2-GRPO-options0]' \
	tests/hf/test_token_transfers.py::test_experts_and_latent_attention_have_no_race \
	tests/hf/test_token_transfers.py::test_the_host_waits_once_and_the_routing_is_one_collective \
	tests/hf/test_experts.py::test_graph_capture_needs_split_widths \
	tests/hf/test_towers.py::test_packed_images_and_videos_are_balanced_by_patches \
	tests/hf/test_lora_on_experts.py::test_all_linear_adapts_the_experts_and_the_router \
	'tests/derive/test_encoders.py::test_training_equals_dense_and_the_work_is_split[c10d-1d-2-t5]' \
	tests/derive/test_mixers.py::test_checkpointing \
	tests/hf/test_from_pretrained.py::test_a_new_head_starts_as_in_dense \
	'tests/hf/test_trainer.py::test_trainer_logs_what_one_dense_process_does[c10d-1d-2-llama]'

test-emulated-slice: build
	$(EMULATED) $(DURATIONS) $(EMULATED_SLICE) $(ARGS)

test-install: $(READY)
	$(PYTHON) -m pytest -m soak tests/test_install.py $(ARGS)

soak: build
	$(PYTHON) -m pytest -m soak $(DURATIONS) $(ARGS)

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
	$(PYTHON) -m fusedtp bench $(or $(ARGS),all --link emulated)

compat:
	tests/compat.sh

# Installs nothing: it uses the python3 on PATH, which needs torch, cmake, ninja, pytest and transformers.
gpu-check:
	tests/gpu_check.sh $(STAGE)
