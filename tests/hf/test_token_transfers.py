"""What the transfers of experts and of latent attention move, and what they travel under."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import fusedtp as tp
from fusedtp._core.autograd import Partition
from fusedtp._core.sharding import chunk_sizes
from fusedtp._core.token_transfers import PickRows, SumRows
from fusedtp.native import C

from support import DEVICE, block, emulator, leaf, on_both_transports, on_grids, on_ranks, randn, same, soak, strict
from support.adapters import lora, on_both, peft
from support.families import near, same_step, small, tokens, twin, two_steps

pytestmark = pytest.mark.filterwarnings("error:parallelize")


def routed(ranks, count, dtype=torch.float64):
    """Tokens with three choices each among two experts a rank, the choices' weights, and a gradient for the result."""
    choices = torch.rand(count, 2 * ranks).argsort()[:, :3].to(DEVICE)
    return randn(count, 8, dtype=dtype), choices, randn(count, 3, dtype=dtype), randn(count, 8, dtype=dtype)


def scaled_by_experts(group, count, x, choices, weights):
    """Expert number e multiplies by e + 1."""
    first, tokens = 2 * group.rank(), Partition(group.group_name, 0, chunk_sizes(count, group.size()))
    x, choices, weights, *rows = PickRows.apply(x, choices, weights, (first, 2), tokens)
    return SumRows.apply(x * (first + choices + 1) * weights, rows, tokens)


def check_rows(group, x, choices, weights, upstream):
    def own(whole):
        return block(whole, 0, group.size(), group.rank())

    dense, ours = [leaf(x), leaf(weights)], [leaf(own(x)), leaf(own(weights))]
    expected = dense[0] * ((choices + 1) * dense[1]).sum(1, keepdim=True)
    actual = scaled_by_experts(group, len(x), ours[0], own(choices), ours[1])
    same(actual, own(expected))
    actual.backward(own(upstream))
    expected.backward(upstream)
    for part, whole in zip(ours, dense, strict=True):
        same(part.grad, own(whole.grad))


@on_both_transports
@on_ranks(3)
@pytest.mark.parametrize("count", [6, 7])
def test_rows_reach_their_experts_and_return(group, transport, count):
    check_rows(group, *routed(3, count))


@pytest.mark.cpu
@pytest.mark.parametrize(("ranks", "each"), [(3, 3), (4, 2), (7, 3)])
def test_rows_under_nccls_rules_and_on_several_hosts(monkeypatch, ranks, each):
    monkeypatch.setenv("FUSEDTP_MULTI_HOST", str(each))
    for count in (2 * ranks, 2 * ranks + 1, 1):
        inputs = routed(ranks, count)
        strict.run(ranks, lambda rank, groups: check_rows(groups["all"], *inputs))


def test_a_tokens_rows_are_summed_in_float32():
    rows = torch.tensor([[256.0], [1], [1], [1], [1]], dtype=torch.bfloat16, device=DEVICE)  # 256 + 1 rounds to 256
    choices = torch.arange(5, device=DEVICE)[None]
    places = PickRows.apply(rows[:1], choices, rows.T, (0, 5), Partition())[3:]
    assert SumRows.apply(rows, places, Partition()).item() == 260


@emulator.only
@on_ranks(2)
def test_the_host_waits_once_and_the_routing_is_one_collective(group):
    x, choices, weights, _ = routed(2, 4, torch.float32)
    inputs = group, 8, leaf(x), choices, leaf(weights)
    scaled_by_experts(*inputs).sum().backward()
    with emulator.counting() as forward:
        y = scaled_by_experts(*inputs)
    with emulator.counting() as backward:
        y.sum().backward()
    assert (forward.host_syncs, backward.host_syncs) == (1, 0)
    assert forward.nccl_launches <= 3 >= backward.nccl_launches


@emulator.only
@on_both_transports
@on_grids("1d-2", soak("1d-3"))
@pytest.mark.parametrize("layout", ["whole", "split"])
def test_experts_and_latent_attention_have_no_race(grid, transport, layout):
    model = twin(dense := small("deepseek_v3"), grid, experts=layout)
    with emulator.counting() as counted:
        two_steps(model, dense)
    assert counted.races == 0 < counted.stream_waits


def matmuls_under_transfers(model, inputs):
    """The names of the operators that have run a matmul in backward."""
    loss = model(**inputs).loss
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()

    def multiplies(event):
        return event.name in ("aten::mm", "aten::addmm_") or any(map(multiplies, event.cpu_children))

    return {event.name.removeprefix("fusedtp::") for event in profile.events() if multiplies(event)}


@on_grids("1d-2")
def test_backwards_transfers_travel_under_weight_gradients(grid):
    """Those of the shared experts wait at the experts' transfers, and the output projection's at latent attention's."""
    dense = small("deepseek_v3")
    assert {"sum_rows_backward", "scatter_tokens"} <= matmuls_under_transfers(
        twin(dense, grid, experts="whole"), tokens()
    )
    assert "all_gather" in matmuls_under_transfers(twin(dense, grid, experts="split"), tokens())


@on_grids("1d-2")
def test_latent_attention_gathers_only_its_low_rank_projections(grid):
    dense, inputs, sent = small("deepseek_v3"), tokens(2, 8), []
    model, config = twin(dense, grid), dense.config
    model(**inputs)  # a group's first linear also exchanges its settings
    for name in ("input_layernorm", "post_attention_layernorm"):
        note = tp.local_hook(lambda *_: sent.append(C.bytes_sent()))
        model.model.layers[0].get_submodule(name).register_forward_hook(note)
    model(**inputs)
    narrow = config.q_lora_rank + config.kv_lora_rank + config.qk_rope_head_dim
    assert sent[1] - sent[0] == 8 * 4 * (narrow + config.hidden_size)  # 8 tokens a rank, gathered and then summed


@on_grids("1d-2")
@pytest.mark.parametrize("name", ["q_a_proj", "q_b_proj"])
def test_a_local_hook_on_one_rank_may_read_inside_latent_attention(grid, name):
    (dense := small("deepseek_v3").train()).gradient_checkpointing_enable()
    model, norms = twin(dense, grid), []
    if dist.get_rank() == 0:
        hook = tp.local_hook(
            lambda module, args, output: norms.append(args[0].detach().norm() + output.detach().norm())
        )
        model.model.layers[0].self_attn.get_submodule(name).register_forward_hook(hook)
    same_step(model, dense, tokens())
    assert bool(norms) == (dist.get_rank() == 0)


@on_grids("1d-2")
def test_hooked_latent_attention_is_recomputed_alike_after_a_copys_pass(grid):
    """As in distillation: the loss is on a hook's tensor, and the teacher has run last."""
    (dense := small("deepseek_v3").train()).gradient_checkpointing_enable()
    model, inputs, seen = twin(dense, grid), tokens(), []
    teacher = copy.deepcopy(model)
    for each in (model, dense):
        each.model.layers[0].self_attn.register_forward_hook(lambda *_: None)
        each.model.layers[1].register_forward_hook(lambda module, args, output: seen.append(output))
        each(**inputs)
        with torch.no_grad():
            teacher(**inputs)
        seen[-1].square().sum().backward()
    near(*[each.model.layers[0].self_attn.q_a_proj.weight.grad for each in (model, dense)], "the gradient")


@on_grids("1d-2")
@pytest.mark.parametrize(
    ("family", "name", "kind"),
    [
        ("deepseek_v3", "self_attn.q_a_proj", CheckpointImpl.REENTRANT),
        soak("qwen3_next", "linear_attn.in_proj_qkvz", CheckpointImpl.NO_REENTRANT),
    ],
)
def test_a_linear_inside_a_block_that_gathers_may_be_checkpointed(grid, family, name, kind):
    layer = (model := twin(dense := small(family), grid)).model.layers[0]
    layer.set_submodule(name, checkpoint_wrapper(layer.get_submodule(name), kind))
    same_step(model, dense, tokens())


@on_grids("1d-2")
def test_latent_attentions_own_code_may_checkpoint_a_linear(grid):
    """A reentrant checkpoint puts its node on the tensor that looks whole, and not on this rank's part."""
    model = twin(dense := small("deepseek_v3"), grid)
    linear = model.model.layers[0].self_attn.q_a_proj

    class Checkpointed(type(linear)):
        def __call__(self, x):
            return torch.utils.checkpoint.checkpoint(super().__call__, x, use_reentrant=True)

    linear.__class__ = Checkpointed
    same_step(model, dense, tokens())


@pytest.mark.soak
@on_grids("1d-2")
def test_a_norm_inside_latent_attention_compiles_to_one_graph(grid):
    torch._dynamo.reset()
    model = twin(dense := small("deepseek_v3"), grid)
    model.model.layers[0].self_attn.q_a_layernorm.compile(backend="aot_eager", fullgraph=True)
    same_step(model, dense, tokens())


@on_grids("1d-2")
@pytest.mark.parametrize("options", [{"modules_to_save": ["q_a_layernorm"]}, soak({"use_dora": True})], ids=str)
def test_a_later_adapter_on_latent_attentions_replicated_modules(grid, options):
    dense = peft.get_peft_model(small("deepseek_v3"), lora(["o_proj"]))
    models = twin(dense, grid), dense
    on_both(models, lambda each: each.add_adapter("b", lora(["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"], **options)))
    on_both(models, lambda each: each.set_adapter("b"))
    two_steps(*models)


@on_grids("1d-2")
def test_a_later_adapter_is_unmerged_before_each_column_is_computed(grid):
    """PEFT unmerges a layer inside its call, so the mixer's first column must not compute the others ahead."""
    dense = peft.get_peft_model(small("qwen3_next"), lora(["o_proj"]))
    model, inputs = twin(dense, grid), tokens()
    on_both((model, dense), lambda each: each.add_adapter("b", lora(["in_proj_qkvz", "in_proj_ba"])))
    on_both((model, dense), lambda each: (each.set_adapter("b"), each.merge_adapter()))
    with torch.no_grad(), model.disable_adapter(), dense.disable_adapter():
        near(model(**inputs).logits, dense(**inputs).logits, "the logits")


@on_grids("1d-3")
@pytest.mark.parametrize("reentrant", [False, soak(True)])
def test_latent_attention_with_full_rank_queries_under_checkpointing(grid, reentrant):
    (dense := small("deepseek_v3", q_lora_rank=None).train()).gradient_checkpointing_enable(
        {"use_reentrant": reentrant}
    )
    two_steps(twin(dense, grid), dense)


@on_ranks(4)
@pytest.mark.parametrize("linears", [False, soak(True)])
def test_latent_attention_under_fully_shard(group, linears):
    model = twin(dense := small("deepseek_v3"), grid := tp.Grid("1d", ranks=2))
    attention = model.model.layers[0].self_attn
    for unit in (*[attention.q_a_proj, attention.q_b_proj] * linears, *model.model.layers, model):
        fully_shard(unit, mesh=grid.data_mesh)
    two_steps(model, dense)
