"""Mamba 2 and Gated DeltaNet split by heads, and gated short convolutions split by channels."""

import copy
import itertools
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import fusedtp as tp
from fusedtp.derive.mixers import convolutions
from fusedtp.plan import Column

from support import (
    DEVICE,
    backward_both,
    from_all,
    held_bytes,
    on_grids,
    on_ranks,
    raises_everywhere,
    randn,
    same_gradients,
    soak,
    whole,
)
from support.families import matmul_flops, near, same_step, small, tokens, transformers, twin, two_batches, two_steps

pytestmark = pytest.mark.filterwarnings("ignore:parallelize")

MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 4, "linear_value_head_dim": 6}
DELTA["layer_types"] = ["linear_attention", "full_attention"]
TINY = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "mamba_rms_norm": True, "ssm_multipliers": [0.5, 1.5, 0.7, 2.0, 0.9]},
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | {"mlp_only_layers": [0, 1]},
    "olmo_hybrid": DELTA,
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
}
KINDS = ["bamba", "qwen3_5_text", "lfm2"]  # one hybrid of each kind


def tiny(family, **overrides):
    """A model of a mixer and an attention, whose sizes a test may choose. All its parameters are random."""
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **sizes | TINY[family] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(DEVICE).eval()


def mixers(model):
    return [module for module in model.modules() if convolutions(module)]


def split(dense, grid, **options):
    """A parallelized copy, in which every mixer is split."""
    model = twin(dense, grid, **options)
    rows = [any(isinstance(part, tp.RowLinear) for part in mixer.modules()) for mixer in mixers(model)]
    assert rows and all(rows)
    return model


def same_tokens(model, dense):
    ids = tokens(2, 5)["input_ids"]
    mask = (torch.arange(5) >= torch.tensor([[0], [2]])).long().to(DEVICE)
    for beams in (1, 3):
        options = {"attention_mask": mask, "max_new_tokens": 4, "do_sample": False, "num_beams": beams}
        options |= {"use_cache": True, "return_dict_in_generate": True, "output_logits": True}
        ours, theirs = model.generate(ids, **options), dense.generate(ids, **options)
        assert torch.equal(ours.sequences, theirs.sequences)
        near(torch.stack(ours.logits), torch.stack(theirs.logits), "the logits")


@pytest.mark.cpu
@on_grids("1d-2")
@pytest.mark.parametrize(
    "family",
    [
        *("qwen3_5_text", "bamba", "nemotron_h", "lfm2"),
        *map(soak, ["qwen3_5_moe_text", "qwen3_next", "granitemoehybrid", "falcon_h1", "lfm2_moe", "olmo_hybrid"]),
        *map(soak, ["lara_mini", "lfm3", "qwen4_text", "qwen4_moe_text", "kimi_linear", "bailing_hybrid", "mamba2"]),
    ],
)
def test_a_rank_of_two_does_at_most_62_percent_of_the_matmuls(grid, family):
    kinds = {"layer_types": ["conv", "full_attention"] * 16} if family == "lfm2" else {}  # by default it has no mixer
    model = split(dense := small(family, **kinds), grid)
    same_step(model, dense, two_batches()[1])
    inputs = tokens()
    shares = from_all(matmul_flops(model, inputs) / matmul_flops(dense, inputs))
    assert max(shares) <= 0.62
    same_tokens(model, dense)


@on_grids("1d-3", soak("1d-2"), soak("1d-4"), soak("1d-3-whole"), soak("one"))
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("bamba", {"mamba_proj_bias": True}),  # all ranks share the one group, and the norm's statistics
        ("bamba", {"mamba_n_groups": 2}),  # the middle rank of 3 has heads of both groups
        ("falcon_h1", {"mamba_n_groups": 4}),
        soak("falcon_h1", {"mamba_norm_before_gate": True, "mamba_n_groups": 2}),
        soak("falcon_h1", {"mamba_rms_norm": False}),
        ("qwen3_5_text", {"linear_num_key_heads": 2}),
        soak("qwen3_5_text", {}),
        ("qwen3_next", {}),
        soak("olmo_hybrid", {"linear_num_key_heads": 2, "linear_key_head_dim": 24}),  # keys as wide as the values
        ("lfm2", {}),
    ],
    ids=str,
)
def test_heads_and_groups_that_do_not_divide(grid, family, sizes):
    model = split(dense := tiny(family, **sizes).train(), grid)
    two_steps(model, dense)
    same_tokens(model.eval(), dense.eval())


@on_grids("1d-2", soak("1d-2-whole"))
@pytest.mark.parametrize("family", KINDS)
def test_checkpointing(grid, family):
    model = split(dense := tiny(family).train(), grid)
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        same_step(model, dense, two_batches()[1])
    same_tokens(model.eval(), dense.eval())


@on_ranks(4)
@pytest.mark.parametrize("family", ["falcon_h1", *map(soak, KINDS)])
def test_fully_shard(group, family):
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    model = split(dense := tiny(family).train(), tp.Grid(mesh=mesh["tp"]))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh["dp"])
    two_steps(model, dense)


@on_grids("1d-3")
@pytest.mark.parametrize(("family", "dora"), [("bamba", False), soak("qwen3_5_text", True), soak("lfm2", False)])
def test_lora(grid, family, dora):
    peft, base = pytest.importorskip("peft"), tiny(family, **{"mamba_n_groups": 2} if family == "bamba" else {})
    targets = [name for name, child in mixers(base)[0].named_children() if type(child) is nn.Linear]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, use_dora=dora)
    dense = peft.get_peft_model(base, config).train()
    same_step(model := split(dense, grid), dense, inputs := two_batches()[1])
    for each in (model, dense):
        each.add_adapter("later", config)
        each.set_adapter("later")
        each.zero_grad()
    tp.load_full_state_dict(model, dense.state_dict())
    same_step(model, dense, inputs)
    near(model.merge_and_unload()(**inputs).logits, dense(**inputs).logits, "the merged model's logits")


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["falcon_h1", *map(soak, KINDS)])
def test_saving_and_loading(grid, family, tmp_path):
    split(dense := tiny(family), grid).save_pretrained(tmp_path)
    saved = type(dense).from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(saved, dense.state_dict(), rtol=0, atol=0, check_device=False)
    same_step(tp.from_pretrained(tmp_path, grid), dense, tokens())


@on_grids("1d-2")
def test_a_meta_model_is_initialized_with_all_its_heads(grid):
    dense = tiny("falcon_h1")
    with torch.device("meta"):
        model = split(type(dense)(dense.config), grid)
    model.to_empty(device=DEVICE).init_weights()
    mixer = mixers(model)[0]
    near(whole(mixer.A_log).exp(), torch.arange(1.0, 9, device=DEVICE), "A")
    assert mixer.mup_vector.equal(mixers(dense)[0].mup_vector)


@on_grids("1d-2")
def test_a_mixers_plan_may_be_pasted_and_edited(grid):
    plan, mixer = tp.derive_plan(dense := tiny("bamba"), grid), "model.layers.*.mamba"
    assert plan[f"{mixer}.in_proj"] == Column((64, 64, 4, 4, 8), (8, 8, 4, 4, 1))
    same_step(split(dense, grid, plan=eval(repr(plan), vars(tp.plan))), dense, tokens())

    wrong = plan | {f"{mixer}.in_proj": Column(head_dim=8)}
    raises_everywhere(ValueError, r"expected Column\(sections=\(64, 64", lambda: twin(dense, grid, plan=wrong))
    no_norm = {pattern: entry for pattern, entry in plan.items() if pattern != f"{mixer}.norm"}
    raises_everywhere(ValueError, r"expected Norm\(after=", lambda: twin(dense, grid, plan=no_norm))

    whole_mixer = {pattern: entry for pattern, entry in plan.items() if mixer not in pattern}
    dense.zero_grad()
    same_step(twin(dense, grid, plan=whole_mixer | {mixer: tp.plan.Whole()}), dense, tokens())


@on_grids("1d-2")
@pytest.mark.parametrize(
    ("entry", "error"),
    [
        (Column((8, 4), (2,)), "each with a head_dim"),
        (Column((8, 4), (2, 3)), "each with a head_dim"),
        (Column((6, 6), (2, 3)), "divides the largest"),
        (Column((8, 8), (2, 2)), "add up to 12"),
        (Column((8, 4), (8, 4)), "at least one head for each of 2 ranks"),
    ],
    ids=repr,
)
def test_wrong_sections_are_refused(grid, entry, error):
    model = nn.Sequential(nn.Linear(4, 12))
    raises_everywhere(ValueError, rf"parallelize \(0\).*{error}", lambda: tp.parallelize(model, grid, {"0": entry}))


@on_grids("1d-3")
def test_interleaved_groups_that_are_fewer_than_the_ranks_run_whole(grid):
    dense = tiny("qwen3_next", linear_num_key_heads=2)
    with pytest.warns(UserWarning, match=r"run whole on every rank: layers\.\*\.linear_attn\."):
        model = twin(dense, grid)
    same_step(model, dense, tokens())


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["bamba", *map(soak, ["falcon_h1", "qwen3_5_text", "lfm2"])])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_to_float32_as_the_dense_model_is(grid, family, autocast):
    exact, inputs = tiny(family).bfloat16().float().train(), tokens(4, 16)
    dense = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)
    gradients = []
    for model in (exact, split(dense, grid), dense):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast and model is not exact):
            loss = model(**inputs).loss
        loss.backward()
        gradients.append(torch.cat([whole(p.grad).float().flatten() for p in model.parameters()]))
    ours, theirs = [(each - gradients[0]).norm() for each in gradients[1:]]
    assert ours <= 2 * theirs


@on_grids("1d-3")
def test_hooks_see_whole_tensors(grid):
    model, inputs = split(dense := tiny("bamba"), grid), tokens()
    ours, theirs = {}, {}
    for each, seen in ((model, ours), (dense, theirs)):
        for name, module in mixers(each)[0].named_modules():
            module.register_forward_hook(lambda _, args, y, name=name, seen=seen: seen.update({name: y}))
    same_step(model, dense, inputs)
    assert list(ours) == list(theirs)
    for name in theirs:
        near(ours[name], theirs[name], name)


@on_grids("1d-3")
def test_a_hook_on_flattened_heads_must_be_local(grid):
    model = split(tiny("qwen3_5_text"), grid)
    mixers(model)[0].norm.register_forward_hook(lambda *_: None)
    raises_everywhere(ValueError, "register tp.local_hook", lambda: model(**tokens()))


class Gated(nn.Module):
    """A user's own layer, which calls its convolution as a module."""

    def __init__(self):
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(16), GatedConvolution()

    def forward(self, x):
        return x + self.mixer(self.norm(x))


class GatedConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.conv, self.down = nn.Linear(16, 40), nn.Conv1d(20, 20, 3, padding=1, groups=20), nn.Linear(20, 16)

    def forward(self, x):
        gate, x = self.up(x).chunk(2, -1)
        return self.down(self.conv(x.mT).mT * gate.sigmoid())


@on_grids("1d-3")
def test_a_mixer_of_ones_own(grid):
    dense, x = nn.Sequential(Gated(), Gated()).to(DEVICE, torch.float64), randn(2, 7, 16)
    model = split(dense, grid, example=x)
    backward_both(model(x), dense(x))
    same_gradients(model, dense)


@pytest.mark.soak
@pytest.mark.cpu
@on_grids("1d-2")
@pytest.mark.parametrize("family", ["bamba", "qwen3_next"])
def test_the_trial_of_a_full_size_model_is_small(grid, family):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family))
    before, replayed = held_bytes(), set()

    def note(module, args):
        replayed.update([module] if convolutions(module) and torch.is_grad_enabled() else [])

    with nn.modules.module.register_module_forward_pre_hook(note):
        plan = tp.derive_plan(model, grid)
    assert 0 < len(replayed) <= 2 and held_bytes() - before < 1 << 30
    assert "Whole()" not in str(plan)


# Kernels. Transformers calls those of mamba_ssm and causal_conv1d if they are installed, and if the input is on a GPU.


class Kernels:
    """Stands in for the kernels of Mamba 2, which also keep packed sequences apart. `calls` lists those that ran."""

    def __init__(self, code, patch):
        self.calls, self.plain_conv, self.plain_scan = [], code.causal_conv1d_fn, code.mamba2_chunk_scan
        names = {"causal_conv1d_fn": self.conv, "mamba2_chunk_scan": self.scan}
        for name, kernel in (names | {"mamba2_split_conv1d_scan_combined": self.fused}).items():
            patch.setattr(code, name, self.on_device(kernel, getattr(code, name)))

    def on_device(self, kernel, plain):
        def call(x, *args, **options):
            self.calls += [kernel.__name__] * (x.device.type == DEVICE)
            return (kernel if x.device.type == DEVICE else plain)(x, *args, **options)

        return call

    def runs(self, seq_idx):
        lengths = seq_idx[0].unique_consecutive(return_counts=True)[1].tolist()
        return itertools.starmap(slice, itertools.pairwise(itertools.accumulate(lengths, initial=0)))

    def conv(self, x, weight, bias, activation, seq_idx, **_):
        return torch.cat([self.plain_conv(x[..., run], weight, bias, activation) for run in self.runs(seq_idx)], -1)

    def scan(self, x, dt, A, B, C, seq_idx, **options):
        pieces = [(x[:, run], dt[:, run], A, B[:, run], C[:, run]) for run in self.runs(seq_idx)]
        return torch.cat([self.plain_scan(*piece, **options) for piece in pieces], 1)

    def fused(self, packed, weight, bias, dt_bias, A, *, D, chunk_size, activation, headdim, seq_idx, **more):
        inner = len(A) * headdim
        gate, convolved, dt = packed.split([inner, len(weight), len(A)], -1)
        convolved = self.conv(convolved.mT, weight, bias, activation, seq_idx).mT
        x, (B, C) = convolved[..., :inner].unflatten(-1, (-1, headdim)), convolved[..., None, inner:].chunk(2, -1)
        y = self.scan(x, dt, A, B, C, seq_idx, chunk_size=chunk_size, D=D, dt_bias=dt_bias, dt_softplus=True)
        y = F.rms_norm(y.flatten(2) * F.silu(gate), [inner], more["rmsnorm_weight"], more["rmsnorm_eps"])
        return F.linear(y, more["outproj_weight"], more["outproj_bias"])


@on_grids("1d-2")
def test_packed_sequences_train_on_the_kernels_that_are_right_for_a_rank(grid):
    dense = tiny("bamba").train()
    code = sys.modules[type(dense).__module__]
    inputs = tokens(1, 9) | {"seq_idx": torch.tensor([[0, 0, 0, 1, 1, 1, 1, 2, 2]], dtype=torch.int32, device=DEVICE)}
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cpu":  # where the trial runs too, and the real kernels would not
            model, kernels = split(dense, grid), Kernels(code, patch)
        else:
            kernels, model = Kernels(code, patch), split(dense, grid)
        same_step(model, dense, inputs)
    assert kernels.calls == ["conv", "scan", "fused"]  # the last is the dense model's
    assert mixers(model)[0].training


@on_grids("1d-2")
@pytest.mark.cpu
def test_a_trial_leaves_the_warning_about_plain_code_to_the_real_model(grid):
    dense, said = tiny("lfm2"), []
    logger = transformers.integrations.hub_kernels.logger
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "handle", lambda record: said.append(record.getMessage()))
        model = split(dense, grid)
        assert not said
        model(**tokens())
    assert "falling back to its reference" in said[0]
