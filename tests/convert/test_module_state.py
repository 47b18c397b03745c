"""What a module carries besides its weights survives conversion, or conversion is refused and changes nothing."""

import copy
import gc
import weakref
from types import MethodType

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fusedtp as tp
from fusedtp.plan import Block, Column, Embed, Gather, Head, Norm, Row, Split

from support import DEVICE, from_all, on_grids, raises_everywhere, randn, same, same_gradients, whole
from support.models import batch, compare_step, configuration, tiny, transformers, twins
from support.networks import PLAN, Network, compare, converted


def plain(m, o, x):
    return o.gather(m.mlp(o.split(x).requires_grad_()) * m.gain)


def snapshot(model):
    return [(type(m), sorted(vars(m)), len(m._forward_pre_hooks), *map(id, m.parameters())) for m in model.modules()]


def refused(kind, message, model, grid, plan):
    before = snapshot(model)
    raises_everywhere(kind, message, lambda: tp.parallelize(model, grid, plan))
    assert snapshot(model) == before


@on_grids("1d-2", "2d-4")
@pytest.mark.parametrize("by_hand", [False, True])
def test_hooks_are_kept(grid, by_hand):
    dense, mask, calls = Network(plain), randn(12, 8), []
    model = copy.deepcopy(dense)
    for each in (model, dense):
        each.up.weight.register_hook(lambda grad: grad * mask)
        each.gain.register_hook(lambda grad: grad / 2)
        each.down.bias.register_post_accumulate_grad_hook(lambda p: calls.append(p.grad.shape))
        each.down.register_full_backward_hook(lambda module, dx, dy: (dx[0] / 2,))
        each.down.register_full_backward_pre_hook(lambda module, dy: (3 * dy[0],))
        each.up.register_forward_hook(lambda module, args, y: y * module.factor)
        each.up.register_buffer("factor", torch.tensor(1.5, device=DEVICE))
        each.up.register_state_dict_post_hook(lambda module, state, prefix, _: state.update({prefix + "more": 1}))
    handles = [model.up.bias.register_hook(lambda grad: 0 * grad)]
    if by_hand:
        model.up, model.down = tp.ColumnLinear.from_dense(model.up, grid), tp.RowLinear.from_dense(model.down, grid)
    else:
        handles.append(model.up.register_forward_hook(lambda module, args, y: 0 * y))
    model.layout = grid.outer
    tp.parallelize(model, grid, {} if by_hand else PLAN)
    for handle in handles:
        handle.remove()
    compare(model, dense)
    assert calls == [(8,), (8,)] and list(model.state_dict()) == list(dense.state_dict())


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 8 * super().forward(ids)


@on_grids("1d-2")
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_would_be_lost_is_refused(grid):
    for message, change in [
        ("parametrization", nn.utils.parametrizations.weight_norm),
        ("parametrization", nn.utils.weight_norm),
        ("parametrization", nn.utils.spectral_norm),
        ("stock forward", lambda m: setattr(m, "forward", MethodType(lambda m, x: 2 * type(m).forward(m, x), m))),
    ]:
        model = Network(plain)
        change(model.down)
        refused(TypeError, message, model, grid, PLAN)
        raises_everywhere(TypeError, message, lambda: tp.RowLinear.from_dense(model.down, grid))
    refused(TypeError, "stock forward", Network(plain, table=Scaled(4, 4)), grid, PLAN | {"table": Embed()})
    for kind, base, arguments in [
        (tp.Embedding, nn.Embedding, (4, 4)),
        (tp.VocabEmbedding, nn.Embedding, (4, 4)),
        (tp.Classifier, nn.Linear, (4, 4)),
        (tp.LayerNorm, nn.LayerNorm, (4,)),
        (tp.RMSNorm, nn.RMSNorm, (4,)),
        (tp.Dropout, nn.Dropout, ()),
        (tp.CrossEntropyLoss, nn.CrossEntropyLoss, ()),
        (tp.PatchEmbedding, nn.Conv2d, (1, 4, 2, 2)),
    ]:
        own = type("Own", (base,), {"forward": lambda self, x: x})(*arguments)
        raises_everywhere(TypeError, "stock forward", lambda: kind.from_dense(own, grid))


@on_grids("1d-2")
def test_a_fault_on_one_rank_or_late_in_the_plan_changes_nothing(grid):
    model = Network(plain, last=nn.Linear(2, 2 + dist.get_rank()))
    refused(ValueError, "disagree on last.weight", model, grid, PLAN)
    refused(ValueError, "disagree on weight", model, grid, PLAN | {"last": Head()})
    model = Network(plain, last=nn.Linear(2, 2) if dist.get_rank() else nn.ReLU())
    refused(TypeError, r"expected an nn.Linear.*on rank 0", model, grid, PLAN | {"last": Head()})


@on_grids("1d-2")
def test_modules_with_two_names(grid):
    def function(m, o, x):
        x = o.split(x)
        for block in m.blocks:
            x = m.norms[1](block(m.norms[0](x)))
        return o.gather(x)

    block = Network(lambda m, o, x: m.mlp(x) * m.gain)
    dense = Network(function, blocks=nn.ModuleList([block] * 2), norms=nn.ModuleList([nn.LayerNorm(8)] * 2))
    plan = {"blocks.*": Block(["up"]), "blocks.*.up": Column(), "blocks.*.down": Row(), "norms.*": Norm()}
    model = converted(dense, grid, plan)
    compare(model, dense)
    assert model.norms[0] is model.norms[1]
    refused(ValueError, "are one module", dense, grid, {"blocks.0": Split()})
    refused(ValueError, "one replacement", dense, grid, {"blocks.0.up": Column(), "blocks.1.up": Row()})


@on_grids("1d-2")
def test_an_optimizer_that_was_made_first_is_refused(grid):
    gc.collect()
    model = Network(plain)
    early, model.layout = torch.optim.SGD(model.parameters(), 0.1), grid.outer
    tp.parallelize(model, grid, PLAN)(randn(2, 6, 8)).sum().backward()
    raises_everywhere(RuntimeError, "Make the optimizer after parallelize", early.step)
    parameter, kept = weakref.ref(early.param_groups[0]["params"][0]), [early]
    del early

    def collect(*_):
        kept.clear()
        gc.collect()

    # The old parameters die while a step is running torch's hooks.
    with register_optimizer_step_pre_hook(collect), register_optimizer_step_pre_hook(lambda *_: None):
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert parameter() is None


@on_grids("1d-2")
def test_sampling_from_a_subclass(grid):
    class Chat(transformers.LlamaForCausalLM):
        pass

    model, dense = twins(Chat(configuration("llama")).to(DEVICE, torch.float64), grid, gather_logits="dtensor")

    def sample(each, seed):
        torch.manual_seed(seed)
        return each.generate(torch.ones(2, 3, dtype=int, device=DEVICE), do_sample=True, max_new_tokens=10).tolist()

    assert sample(model, 0) == sample(dense, 0)
    assert len(set(from_all(str(sample(model, dist.get_rank()))))) == 1


@on_grids("1d-2", "1d-2-whole")
def test_a_hook_on_a_block_sees_and_changes_its_real_input(grid):
    (model, dense), seen = twins(tiny("llama"), grid), []
    for each in (model, dense):
        each.model.layers[1].mlp.register_forward_pre_hook(lambda module, args: 2 * args[0])
        each.model.layers[1].mlp.register_forward_hook(lambda module, args, y: seen.append(args[0].detach()))
    compare_step(model, dense, batch())
    same(*seen)


@on_grids("1d-2", "2d-4")
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_initialising_from_the_meta_device(grid, family):
    def initialised(convert):
        with torch.device("meta"):
            model = convert(transformers.AutoModelForCausalLM.from_config(configuration(family)))
        model.to_empty(device=DEVICE)
        with torch.no_grad():
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.fill_(torch.nan)
        torch.manual_seed(0)
        model.init_weights()
        return model

    model, dense = initialised(lambda m: tp.parallelize(m, grid)), initialised(lambda m: m)
    for (name, ours), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
        assert torch.equal(whole(ours), theirs), name
    ids = batch()["input_ids"]
    same(model(ids).logits, dense(ids).logits, 1e-5)


@on_grids("1d-2", "2d-4")
def test_inference_mode(grid):
    model, dense = twins(tiny("qwen3", heads=5, kv_heads=1), grid)
    with torch.inference_mode():
        for inputs in (batch(), batch(3, 5)):
            same(model(**inputs).logits, dense(**inputs).logits, 1e-10)
    compare_step(model, dense, batch())


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_transformers_own_norms(grid, family):
    dense = tiny(family, rms_norm_eps=0.03).float()
    model, inputs = tp.parallelize(copy.deepcopy(dense), grid), batch()
    assert type(model.model.norm) is tp.RMSNorm and type(dense.model.norm).__name__.lower() == f"{family}rmsnorm"
    torch.autograd.backward([model(**inputs).loss, dense(**inputs).loss])
    same_gradients(model, dense, 1e-5)


@on_grids("1d-2")
def test_a_norm_is_known_by_what_it_computes(grid):
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.granite.modeling_granite import GraniteRMSNorm

    assert tp.RMSNorm.from_dense(GraniteRMSNorm(8, 1e-4), grid).eps == 1e-4
    disguised = type("LlamaRMSNorm", (GemmaRMSNorm,), {})(8)
    raises_everywhere(TypeError, "expected an nn.RMSNorm", lambda: tp.RMSNorm.from_dense(disguised, grid))
    refused(TypeError, "expected an nn.RMSNorm", Network(plain, norm=nn.PReLU(8)), grid, {"norm": [Norm(), Gather()]})
