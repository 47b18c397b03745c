"""Models with inputs that a plan's trial on text does not see, kernels that Transformers chooses, and large configs."""

import contextlib
import copy
import gc
import io
import json
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fusedtp as tp
from fusedtp._core import buckets
from fusedtp._core.communicator import Communicator
from fusedtp.tools.check import small_models, whole_model

from support import DEVICE, from_all, on_grids, on_ranks, raises_everywhere
from support.families import configured, near, same_step, sampled, small, tokens, transformers, twin, two_steps

pytestmark = pytest.mark.filterwarnings("ignore:parallelize")


def splits_tokens(model, inputs):
    """Whether the MLP of its last layer is given a part of the sequence."""
    row, lengths = [module for module in model.modules() if isinstance(module, tp.RowLinear)][-1], []
    with row.register_forward_hook(tp.local_hook(lambda _, args, y: lengths.append((args[0].shape[1], y.shape[1])))):
        model(**inputs)
    return lengths[0][0] != lengths[0][1]


@on_grids("1d-2")
@pytest.mark.parametrize(("family", "medium"), [("moonshine", "input_values"), ("llava", "pixel_values")])
def test_a_whole_model_equals_dense(grid, family, medium):
    dense = small(family)
    batches = [sampled(dense), sampled(dense, 3, 7)]
    assert medium in batches[0]
    two_steps(model := twin(dense, grid), dense, batches)
    assert splits_tokens(model, batches[0])


@on_grids("1d-2")
def test_a_towers_gradients_share_a_few_all_reduces(grid):
    model, sizes = twin(dense := small("llava"), grid), []
    inputs, all_reduce = sampled(dense), Communicator.all_reduce
    limit = sum(p.numel() for p in dense.model.vision_tower.parameters()) // 3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "_LARGEST", 1000)
        patch.setattr(buckets, "_BUCKET", limit)
        patch.setattr(
            Communicator, "all_reduce", lambda comm, x, axes: sizes.append(x.numel()) or all_reduce(comm, x, axes)
        )
        for _ in range(2):  # the second pass has buckets
            sizes.clear()
            same_step(model, dense, inputs)
    assert 3 <= len(sizes) <= 8 and max(sizes) < 2 * limit, sizes


@on_grids("1d-2")
def test_a_decoder_with_its_cross_attention_off_keeps_sequence_parallelism(grid):
    same_step(model := twin(dense := small("gpt_bigcode"), grid), dense, inputs := tokens())
    assert splits_tokens(model, inputs)


@on_grids("1d-2")
def test_a_decoder_that_is_given_an_encoders_output(grid):
    dense = small_models.small_model(configured("bart"), transformers.BartForCausalLM).to(DEVICE)
    inputs = sampled(dense)
    assert inputs["encoder_hidden_states"].requires_grad
    same_step(twin(dense, grid), dense, inputs)


class Conditioned(transformers.LlamaModel):
    """Its layers' MLPs take the condition, and mix their features only if they are given one."""

    def forward(self, input_ids=None, condition=None, **options):
        return super().forward(input_ids, condition=condition, **options)


class ConditionedMLP(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x, condition):
        inner = self.up_proj(x) * self.gate_proj(x)
        return self.down_proj(inner if condition is None else inner.softmax(-1) * condition)


class ConditionedLayer(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
    def forward(self, x, condition=None, **options):
        return x + self.self_attn(self.input_layernorm(x), **options)[0] + self.mlp(x, condition)


@on_grids("1d-2")
def test_a_block_that_an_untried_input_reaches_is_not_split(grid):
    dense = small("llama")
    dense.model.__class__ = Conditioned
    for layer in dense.model.layers:
        layer.__class__, layer.mlp.__class__ = ConditionedLayer, ConditionedMLP
    model = twin(dense, grid)
    assert isinstance(model.model.layers[0].self_attn.o_proj, tp.RowLinear)
    same_step(model, dense, tokens() | {"condition": torch.randn(2, 8, 1).to(DEVICE).requires_grad_()})


class ShiftedLayer(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
    def forward(self, x, shift=None, **options):
        return super().forward(x if shift is None else x + shift, **options)


@on_grids("1d-2", "1d-2-whole")
def test_an_input_that_only_a_layer_names(grid):
    dense = small("llama")
    dense.model.layers[1].__class__ = ShiftedLayer
    model, inputs = twin(dense, grid), tokens() | {"shift": torch.randn(2, 1, 1).to(DEVICE).requires_grad_()}
    if splits_tokens(model, tokens()):
        raises_everywhere(ValueError, "expected shift to be None on this grid", lambda: model(**inputs))
    else:
        same_step(model, dense, inputs)


@on_grids("2d-4")
def test_other_grids_refuse_the_untried_input_alone(grid):
    dense = small_models.small_model(configured("phi4_multimodal", vision_config={"image_size": 56})).to(DEVICE)
    same_step(model := twin(dense, grid), dense, inputs := tokens())
    inputs["audio_input_features"] = torch.randn(2, 4, 80).to(DEVICE)
    raises_everywhere(ValueError, "expected audio_input_features to be None on this grid", lambda: model(**inputs))


@on_grids("1d-2")
def test_a_mask_with_a_gradient_is_refused(grid):
    model, mask = twin(small("llama"), grid), torch.zeros(2, 1, 8, 8, device=DEVICE, requires_grad=True)
    inputs = tokens() | {"attention_mask": mask}
    raises_everywhere(ValueError, "expected an attention_mask with no gradient", lambda: model(**inputs))


def attend(q, k, v, causal=True, softmax_scale=None, **options):
    """Flash attention's kernel, in plain torch."""
    assert q.dtype == k.dtype == v.dtype
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=softmax_scale, enable_gqa=True).transpose(
        1, 2
    )


def attend_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=True, softmax_scale=None):
    rows = zip(*(each[None].split(cu_seqlens_q.diff().tolist(), 1) for each in (q, k, v)), strict=True)
    return torch.cat([attend(*row, causal, softmax_scale)[0] for row in rows])


def with_flash(patch, *models):
    from transformers import modeling_flash_attention_utils as utils

    def options(is_causal, softmax_scale, max_seqlen_q=None, max_seqlen_k=None, **others):
        lengths = {} if max_seqlen_q is None else {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
        return {"causal": is_causal, "softmax_scale": softmax_scale} | lengths

    kernels = (attend, attend_packed, None, None, None), (options, None)
    patch.setattr(utils, "lazy_import_flash_attention", lambda *args, **kwargs: kernels)
    for model in models:
        model.config._attn_implementation_internal = "flash_attention_2"


@on_grids("1d-2", "2d-4")
def test_flash_attention_on_packed_rows(grid):
    model, splits_batch = twin(dense := small("llama"), grid), dist.get_world_size() == 4
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 0, 1]], device=DEVICE)
    offsets = torch.tensor([0, 3, 8, 14, 16], dtype=torch.int32, device=DEVICE)

    def packed(rows):
        own = offsets[: 2 * rows + 1]
        return {"cu_seq_lens_q": own, "cu_seq_lens_k": own, "max_length_q": 6, "max_length_k": 6}

    with pytest.MonkeyPatch.context() as patch:
        with_flash(patch, model, dense)
        for rows in (1, 2):
            same_step(model, dense, tokens(rows) | {"position_ids": positions[:rows]})
        same_step(model, dense, tokens(1) | packed(1))
        for message, more in ("one packed row", packed(2)), ("a row for each", {"position_ids": positions[:1]}):
            inputs = tokens(2) | more
            if splits_batch:
                raises_everywhere(ValueError, message, lambda inputs=inputs: model(**inputs))
            else:
                same_step(model, dense, inputs)


@on_grids("1d-2")
def test_flash_attention_casts_float32_queries(grid):
    dense, inputs = small("qwen3").bfloat16(), tokens()
    for layer in dense.model.layers:
        layer.self_attn.q_norm.float(), layer.self_attn.k_norm.float()
    model = twin(dense, grid)
    assert not any(type(module) is nn.Linear for module in model.model.layers[0].self_attn.modules())
    with pytest.MonkeyPatch.context() as patch:
        with_flash(patch, model, dense)
        actual, expected, exact = (
            each(**inputs).logits.float() for each in (model, dense, copy.deepcopy(dense).float())
        )
    assert (actual - exact).norm() <= 2 * (expected - exact).norm()


@on_grids("1d-2")
def test_all_ranks_take_one_kernel_for_their_experts(grid):
    from transformers.integrations import moe

    dense = small("qwen3_moe")
    dense.config.moe_intermediate_size = 24
    dense = type(dense)(dense.config).to(DEVICE).eval()
    dense.set_experts_implementation("auto")
    model, used = twin(dense, grid, experts="split"), set()
    width = dense.config.hidden_size * dense.config.num_experts_per_tok
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        # At this bandwidth, the better kernel changes at about 16 tokens.
        patch.setitem(moe._DEVICE_STRATEGIES, DEVICE, lambda device: (3 * 16 * width * 36 * 4 / 1.2e-3, False))
        for length in range(4, 24, 2):
            inputs = tokens(1, length)
            expected = dense(**inputs).logits
            with pytest.MonkeyPatch.context() as spy:
                for name in ("batched_mm", "grouped_mm"):
                    kernel = moe.ALL_EXPERTS_FUNCTIONS[name]
                    spy.setitem(moe.ExpertsInterface._global_mapping, name, lambda *a, k=kernel: used.add(k) or k(*a))
                near(model(**inputs).logits, expected, f"the logits of {length} tokens")
    assert len(used) == 2 and model.model.layers[0].mlp.experts.config is model.config


@pytest.mark.cpu
@on_grids("1d-2", "1d-2-whole")
def test_parallelize_takes_linear_time(grid):
    def calls(layers):
        config = transformers.LlamaConfig(hidden_size=16, num_attention_heads=2, num_hidden_layers=layers)
        config.attention_dropout, config.intermediate_size, count = 0.1, 16, [0]
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)

        def note(frame, event, argument):
            count[0] += 1
            return note if "fusedtp" in frame.f_code.co_filename else None

        gc.collect()  # or the finalizers of an earlier model would count
        sys.settrace(note)  # it counts all calls, and our own lines
        try:
            tp.parallelize(model, grid)
        finally:
            sys.settrace(None)
        return count[0]

    _, few, more, most = map(calls, (2, 2, 10, 18))
    assert most - more <= 1.001 * (more - few)


def check(folder, config):
    """What `check --model` prints on the first rank, and whether it passes."""
    (path := folder / f"{dist.get_rank()}.json").write_text(json.dumps(config))
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.redirect_stderr(printed):
        try:
            whole_model.run(str(path))
            passed = True
        except SystemExit:
            passed = False
    return passed, from_all(printed.getvalue())[0]


@on_ranks(2)
def test_check_takes_a_whole_model_with_the_sizes_of_gemma_3_27b(group, tmp_path):
    text = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62, "head_dim": 128}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 16, "query_pre_attn_scalar": 168}
    vision = {"hidden_size": 1152, "num_attention_heads": 16, "num_hidden_layers": 27, "vision_use_head": False}
    vision |= {"image_size": 896, "patch_size": 14}
    passed, output = check(tmp_path, {"model_type": "gemma3", "text_config": text, "vision_config": vision})
    assert passed and "\nPASS" in output and "NOT TRIED" not in output, output
    assert "pixel_values" in output and "gradient of model.vision_tower" in output


@on_ranks(2)
def test_check_tries_the_encoder(group, tmp_path):
    passed, output = check(tmp_path, {"model_type": "whisper", "dropout": 0.1, "apply_spec_augment": True})
    assert passed and "input_features" in output and "gradient of model.encoder.conv1.weight" in output, output


@on_ranks(2)
def test_check_says_what_it_could_not_try(group, tmp_path):
    passed, output = check(tmp_path, {"model_type": "llava", "vision_config": {"num_channels": 10**6}})
    assert passed and "NOT TRIED" in output, output


@on_ranks(2)
def test_check_refuses_what_it_cannot_shrink(group, tmp_path):
    passed, output = check(tmp_path, {"model_type": "qwen3", "num_hidden_layers": 10**9})
    assert not passed and "expected at most 1024 layers, got num_hidden_layers=1000000000" in output
    passed, output = check(tmp_path, {"model_type": "llama", "hidden_size": 8 << 20, "num_attention_heads": 1 << 20})
    assert not passed and "expected it to shrink to at most 100,000,000 parameters" in output
