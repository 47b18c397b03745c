"""A user's hooks see and change what they would in the dense model, and modules that change later are noticed."""

import copy
import pickle
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.flop_counter import FlopCounterMode

import fusedtp as tp
from fusedtp import _compat
from fusedtp.convert import hook_layouts
from fusedtp.plan import Gather, Norm, Split

from support import DEVICE, families, on_grids, raises_everywhere, randn, same, same_gradients
from support.models import batch, compare_step, tiny, twins
from support.networks import Network, compare, converted


def watch(model, names, log):
    """Hooks of every kind, which add what they see to `log`."""

    def keep(name, kind):
        def hook(module, *values):
            for index, x in enumerate(_compat.tensors_in(values)):
                log.setdefault((name, kind, index), []).append(x.detach().clone())

        return hook

    def keep_gradient(name):
        def hook(module, args, output):
            for x in _compat.tensors_in(output)[:1]:
                # These two give a tensor that has other uses, whose gradients do not pass through the hook.
                if x.requires_grad and not (isinstance(module, nn.Identity) or name.endswith(".gate")):
                    x.register_hook(lambda gradient: keep(name, "gradient")(module, gradient))

        return hook

    for name in names:
        module = model.get_submodule(name)
        module.register_forward_pre_hook(keep(name, "before"), with_kwargs=True)
        module.register_forward_hook(keep(name, "after"))
        module.register_forward_hook(keep_gradient(name))


def same_logs(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys() and ours, ours.keys() ^ theirs.keys()
    for key, tensors in theirs.items():
        for actual, expected in zip(ours[key], tensors, strict=True):
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, msg=lambda m: f"{key}: {m}")


def below(model, prefix, *but):
    return [name for name, _ in model.named_modules() if name.startswith(prefix) and not any(b in name for b in but)]


@on_grids("1d-2", "1d-3", "1d-2-whole", "2d-4", "3d-1x2x2")
@pytest.mark.parametrize(("family", "prefix"), [("qwen3", "model."), ("gpt2", "transformer.")])
def test_hooks_on_every_module_see_the_dense_values(grid, family, prefix):
    """Five heads that read one key head do not divide, and neither does the second batch."""
    dense = tiny(family, heads=5, kv_heads=1, intermediate_size=26)
    dense.set_attn_implementation("eager" if family == "gpt2" else "sdpa")
    (model, dense), logs = twins(dense, grid), ({}, {})
    for each, log in zip((model, dense), logs):
        watch(each, below(dense, prefix), log)
    for inputs in (batch(4, 6), batch(3, 5, padded=True), batch(2, 2)):
        compare_step(model, dense, inputs | {"use_cache": False})
    same_logs(*logs, 1e-9)


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2_moe", "olmo2", "phi3", "opt"])
def test_hooks_in_other_kinds_of_blocks(grid, family):
    """Latent attention, routers, shared experts, norms over all heads, fused projections and flattened tokens."""
    dense, logs = families.small(family, num_hidden_layers=2), ({}, {})
    model = families.twin(dense, grid)
    for each, log in zip((model, dense), logs):
        watch(each, below(dense, "model.", ".experts."), log)
    for inputs in (families.tokens(2, 8), families.tokens(3, 7)):
        families.same_step(model, dense, inputs)
    same_logs(*logs, 2e-4)


@on_grids("1d-2", "2d-4")
def test_hooks_on_lora(grid):
    peft, logs = pytest.importorskip("peft"), ({}, {})
    config = peft.LoraConfig(r=3, target_modules=["k_proj", "down_proj"], init_lora_weights=False)
    model, dense = twins(peft.get_peft_model(twins(tiny("llama"), grid)[1], config), grid)
    for each, log in zip((model, dense), logs):
        watch(each, below(dense, "base_model.model.model.layers.1"), log)
    compare_step(model, dense, batch(3, 5) | {"use_cache": False})
    same_logs(*logs, 1e-9)


@on_grids("1d-2", "1d-2-even", "1d-3", "3d-1x2x2")
@pytest.mark.parametrize("recompute", [None, False, True])
def test_hooks_that_change_values(grid, recompute):
    dense, vector = tiny("llama"), randn(24)
    if recompute is not None:
        dense.gradient_checkpointing_enable({"use_reentrant": recompute})
    model, dense = twins(dense, grid)

    def steer(module, args, h):
        h = h.clone()
        h[:, -1] += vector
        return h

    def in_place(module, args):
        args[0][:, 0] *= 2  # the layer adds this tensor to its result too

    for each in (model, dense):
        layers = each.model.layers
        layers[0].register_forward_hook(steer)
        layers[0].post_attention_layernorm.register_forward_pre_hook(in_place)
        layers[1].mlp.act_fn.register_forward_hook(lambda module, args, y: y.roll(1, -1))
        layers[1].mlp.register_full_backward_hook(lambda module, dx, dy: (dx[0].flip(1),))
        layers[1].mlp.register_full_backward_pre_hook(lambda module, dy: (dy[0].cumsum(1),))
    for inputs in (batch(4, 6), batch(3, 5, padded=True)):
        compare_step(model, dense, inputs | {"use_cache": False})


@on_grids("1d-2", "2d-4")
def test_a_hook_on_one_rank_under_recomputation(grid):
    """It saves tensors for backward, draws a random number, and is gone by the next pass."""
    dense = tiny("gpt2", resid_pdrop=0.2)
    plain = tp.parallelize(copy.deepcopy(dense), grid)
    dense.gradient_checkpointing_enable({"use_reentrant": False})
    model, inputs = tp.parallelize(dense, grid), [batch(4, 6), batch(3, 5)]
    for each in (model, plain):
        seen = []

        def log(module, args, y):
            seen.append(y.square().sum() * random.random())

        torch.manual_seed(0)
        handles = [each.transformer.h[0].register_forward_hook(log)] if dist.get_rank() == 0 else []
        loss = each(**inputs[0], use_cache=False).loss
        (loss + each(**inputs[1], use_cache=False).loss).backward()
        assert len(seen) >= 2 * len(handles)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        same(ours.grad, theirs.grad.full_tensor())


@on_grids("1d-2", "1d-2-whole")
def test_an_adapter_that_a_hook_adds_to_a_frozen_model(grid):
    model, dense = twins(tiny("llama").requires_grad_(False), grid)
    adapters = [nn.Linear(24, 24, dtype=torch.float64, device=DEVICE)]
    adapters.append(copy.deepcopy(adapters[0]))
    for each, adapter in zip((model, dense), adapters):
        each.model.layers[0].register_forward_hook(lambda module, args, h, adapter=adapter: h + adapter(h))
    compare_step(model, dense, batch())
    same_gradients(*adapters)
    with torch.no_grad():
        adapters[0].bias += dist.get_rank()
        raises_everywhere(ValueError, "hook on model.layers.0: expected the same whole", lambda: model(**batch()))


@on_grids("1d-2")
def test_a_router_bias_that_a_hook_balances(grid):
    dense = families.small("deepseek_v3", num_hidden_layers=2)
    dense.model.layers[1].mlp.gate.e_score_correction_bias.normal_(0, 0.1)
    model = copy.deepcopy(dense)
    model.model.layers[1].mlp.gate.e_score_correction_bias.mul_(dist.get_rank() == 0)  # loaded on rank 0 alone
    tp.parallelize(model, grid)

    def balance(router, args, output):
        chosen = next(each for each in output if not each.is_floating_point())
        counts = chosen.flatten()[:, None].eq(torch.arange(8, device=DEVICE)).sum(0).float()
        updates.append((router, 0.2 * (counts.mean() - counts).sign()))

    for each in (model, dense):
        each.model.layers[1].mlp.gate.register_forward_hook(balance)
    for _ in range(4):
        updates = []
        families.same_step(model, dense, families.tokens())
        for router, update in updates:
            router.e_score_correction_bias += update


@on_grids("1d-2", "2d-4")
def test_hidden_states_keep_their_gradients_and_the_last_norm_reads_them(grid):
    (model, dense), inputs, found = twins(tiny("llama", num_hidden_layers=3), grid), batch(3, 5), []
    for each in (model, dense):
        lens = []
        each.model.layers[2].register_forward_hook(lambda m, args, h: lens.append(each.lm_head(each.model.norm(h))))
        output = each(**inputs, output_hidden_states=True)
        for state in output.hidden_states:
            state.retain_grad()
        lens.append(each.lm_head(each.model.norm(output.hidden_states[1])))
        sum(y.sin().sum() for y in (output.logits, *lens)).backward()
        found.append([*lens, *(state.grad for state in output.hidden_states)])
    for ours, theirs in zip(*found, strict=True):
        same(ours, theirs, 1e-9)
    same_gradients(model, dense, 1e-9)


@on_grids("1d-2")
def test_hooks_during_generation(grid):
    (model, dense), logs = twins(tiny("qwen3", heads=2, kv_heads=2).eval(), grid), ({}, {})
    prompt = batch(1, 3)["input_ids"]
    names = [f"model.layers.0{name}" for name in ("", ".self_attn.k_norm", ".mlp.act_fn")]
    for each, log in zip((model, dense), logs):
        watch(each, names, log)
        each.generate(prompt, max_new_tokens=3)
    same_logs(*logs, 1e-9)


@on_grids("1d-2", "2d-4")
@pytest.mark.parametrize("by_plan", [False, True])
def test_hooks_in_a_model_of_ones_own(grid, by_plan):
    def function(m, o, x):
        x = m.first(x) if by_plan else m.first(o.split(x))
        x = m.norm(x + m.down(m.act(m.up(x))))
        return m.last(x if by_plan else o.gather(x))

    dense = Network(function, first=nn.Tanh(), act=nn.GELU(), norm=nn.LayerNorm(8), last=nn.Tanh())
    model = converted(dense, grid, {"first": Split(), "norm": [Norm(), Gather()]} if by_plan else {"norm": Norm()})
    logs = {}, {}
    for each, log in zip((model, dense), logs):
        watch(each, ["first", "up", "act", "down", "norm", "last"], log)
        each.down.register_forward_hook(lambda module, args, y: y.cumsum(1))
    compare(model, dense, (3, 5, 8))
    same_logs(*logs, 1e-10)


@on_grids("1d-2")
def test_local_hooks_and_those_of_libraries_cost_no_gather(grid):
    (model, dense), seen = twins(tiny("llama"), grid), []
    layer = model.model.layers[0]
    handle = layer.register_forward_hook(tp.local_hook(lambda module, args, h: seen.append(h.shape)))
    layer.mlp.register_full_backward_hook(tp.local_hook(lambda module, dx, dy: seen.append(dy[0].shape)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hook_layouts.Part, "gather", None)
        compare_step(model, dense, batch(4, 6))
        with FlopCounterMode(display=False):
            model(**batch(4, 6))
    assert seen == [(4, 3, 24)] * 3
    layer.register_forward_hook(lambda *_: None)
    raises_everywhere(ValueError, "all plain or all local_hook", lambda: model(**batch()))
    handle.remove()
    compare_step(model, dense, batch())


@on_grids("1d-2")
def test_hooks_that_cannot_be_served_are_refused(grid):
    model, inputs = twins(tiny("llama"), grid)[0].requires_grad_(False), batch()
    layer = model.model.layers[0]
    for message, hook in [
        ("expected its output to be a whole tensor of shape", lambda module, args, h: h[:, 1:]),
        ("its output .* differs between rank 0 and rank 1", lambda module, args, h: h * (1 + dist.get_rank())),
        ("it was called by a hook", lambda module, args, h: module.mlp(h)),
    ]:
        with layer.register_forward_hook(hook), torch.no_grad():
            raises_everywhere(ValueError, message, lambda: model(**inputs))
    layer.compile(backend="eager")
    layer.mlp.register_forward_hook(lambda *_: None)
    raises_everywhere(ValueError, "compiled graph cannot show it whole", lambda: model(**inputs))


@on_grids("1d-2")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_leaves_recomputed_masks_alone(grid, reentrant):
    dense = tiny("gpt2", resid_pdrop=0.2)
    plain = tp.parallelize(copy.deepcopy(dense), grid)
    dense.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model, inputs = tp.parallelize(dense, grid), batch() | {"use_cache": False}
    for each in (model, plain):
        torch.manual_seed(0)
        each.transformer.h[0].ln_1.register_forward_hook(lambda *_: None)
        loss = each(**inputs).loss
        if dist.get_rank() == 0:
            random.random()  # which checkpointing does not rewind
        loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        same(ours.grad, theirs.grad.full_tensor())


@on_grids("1d-2")
def test_a_later_pass_with_hooks_leaves_an_earlier_backward_alone(grid):
    dense = tiny("llama")
    dense.gradient_checkpointing_enable({"use_reentrant": False})
    (model, dense), inputs = twins(dense, grid), batch() | {"use_cache": False}
    for each in (model, dense):
        loss = each(**inputs).logits.sin().sum()
        with torch.no_grad(), each.model.layers[1].self_attn.register_forward_hook(lambda *_: None):
            each(**inputs)
        loss.backward()
    same_gradients(model, dense, 1e-9)


@on_grids("1d-2")
def test_unusual_hooks_give_the_dense_result(grid):
    (model, dense), (other, _) = twins(tiny("llama"), grid), twins(tiny("llama"), grid)
    ids, patch = batch(4, 8)["input_ids"], nn.Parameter(randn(4, 4, 24))

    def same_logits(ids):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                same(model(ids).logits, dense(ids).logits, 1e-10)

    for each in (model, dense):
        layers = each.model.layers
        layers[0] = checkpoint_wrapper(layers[0])
        layers[0].register_forward_pre_hook(lambda module, args: (args[0].cumsum(1), *args[1:]))
        layers[0].mlp.register_forward_hook(lambda *_: [other(ids[:1, :2]), None][1])
        layers[1].self_attn.q_proj.register_forward_pre_hook(lambda module, args: [args[0].mul_(2), None][1])
    same_logits(ids)
    same_logits(ids[:, :4])  # as long as a rank's part of the last batch
    if dist.get_rank() == 0:
        model.model.layers[1].register_forward_hook(lambda *_: None)
    same_logits(ids)
    if dist.get_rank() == 0:
        model.meter = nn.CrossEntropyLoss()
    same_logits(ids)
    for each in (model, dense):
        each.model.layers[1].mlp.register_forward_hook(lambda *_: patch)
    same_logits(ids[:, :4])


@on_grids("1d-2")
def test_a_hook_that_ends_the_pass_or_keeps_its_tensor(grid):
    (model, dense), ids, kept = twins(tiny("llama"), grid), batch()["input_ids"], []

    def stop(module, args, h):
        kept.append(h)
        raise StopIteration

    with model.model.layers[0].register_forward_hook(stop), pytest.raises(StopIteration):
        model.model(ids)
    same(model.model.norm(kept[0]), dense.model.norm(kept[0]))
    model.model.layers[0].register_forward_hook(lambda module, args, h: kept.append(h) or h + 1)
    loss = model(ids, labels=ids).loss + kept[1].sum() * dist.get_rank() * 100
    step = torch.optim.SGD(model.parameters(), 0.1).step
    raises_everywhere(
        ValueError, "hook on model.layers.0: expected the same gradient", lambda: [loss.backward(), step()]
    )


@on_grids("1d-2-even")
def test_a_whole_compiled_model_refuses_hooks_too(grid):
    dense = Network(lambda m, o, x: m.last(m.mlp(m.first(x))), first=nn.Identity(), last=nn.Identity())
    model = converted(dense, grid, {"first": Split(), "last": Gather(), "": tp.plan.Copied("whole")})
    torch._dynamo.reset()
    compare(torch.compile(model, backend="eager", fullgraph=True), torch.compile(dense, backend="eager"))
    model.down.register_forward_hook(lambda module, args, y: y.cumsum(1))
    torch._dynamo.reset()
    compiled = torch.compile(copy.deepcopy(model), backend="eager")
    raises_everywhere(ValueError, "no hook on down", lambda: compiled(randn(2, 6, 8)))


@on_grids("1d-2")
def test_a_layer_that_is_called_outside_the_model(grid):
    (model, dense), ids = twins(tiny("gpt2"), grid), batch()["input_ids"]
    h, layer = dense.transformer.wte(ids).detach(), model.transformer.h[1]
    for module in (layer, layer.mlp, layer.attn):
        raises_everywhere(ValueError, "called outside the model's forward", lambda: module(h))
    ours, theirs = (nn.Sequential(*each.transformer.h, each.transformer.ln_f)(h) for each in (model, dense))
    same(ours, theirs, 1e-10)


@on_grids("1d-2")
def test_the_gradient_of_gathered_router_logits_is_refused(grid):
    model = families.twin(families.small("mixtral"), grid)
    logits = model(**families.tokens(), output_router_logits=True).router_logits[0]
    for call in (logits.retain_grad, lambda: logits.register_hook(print)):
        raises_everywhere(RuntimeError, "got a gathered copy", call)
    assert pickle.loads(pickle.dumps(logits)).equal(logits)


def _append_a_dense_layer(model):
    model.model.layers.append(tiny("llama").model.layers[0])


class Steering(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer


CHANGES = {
    "model.norm to be the module": lambda m: setattr(m.model, "norm", nn.Identity()),
    "model.layers.0 to be the module": lambda m: m.model.layers.__delitem__(0),
    "model.layers.0 to be the module that": lambda m: m.model.layers.insert(0, m.model.layers.pop(1)),
    "a new LlamaDecoderLayer": _append_a_dense_layer,
    "a new Steering": lambda m: m.model.layers.__setitem__(1, Steering(m.model.layers[1])),
    "a new ReLU": lambda m: setattr(m.model.layers[1].mlp, "act_fn", nn.ReLU()),
    "new plain model.layers.1.gain": lambda m: setattr(m.model.layers[1], "gain", nn.Parameter(torch.ones(1))),
    "forward of model.layers.1 ": lambda m: setattr(m.model.layers[1], "forward", lambda h, **_: h.flip(1)),
}


@on_grids("1d-2")
def test_changes_after_parallelize_are_refused(grid):
    original, inputs = twins(tiny("llama"), grid)[0], batch()
    for message, change in CHANGES.items():
        model = copy.deepcopy(original)
        model(**inputs)
        if dist.get_rank() == 1:
            change(model)
        raises_everywhere(ValueError, message, lambda: model(**inputs))
    for options in ({"fused_loss": True}, {"gather_logits": "dtensor"}):
        model = twins(tiny("mistral"), grid, **options)[0]
        model.lm_head = nn.Linear(24, 37, dtype=torch.float64, device=DEVICE)
        raises_everywhere(ValueError, "lm_head to be the module", lambda: model(**inputs))


@on_grids("1d-2")
def test_changes_that_the_plan_covers_give_the_dense_result(grid):
    model, dense = twins(tiny("mistral", num_hidden_layers=3), grid)
    compare_step(model, dense, batch())
    head = nn.Linear(24, 37, dtype=torch.float64, device=DEVICE)
    for each in (model, dense):
        del each.model.layers[1]
        each.model.layers[0] = checkpoint_wrapper(each.model.layers[0])
        each.model.layers[1].mlp = nn.Identity()
        each.lm_head = copy.deepcopy(head)
    compare_step(model, dense, batch() | {"use_cache": False})


@on_grids("1d-2", "1d-3", "2d-4")
@pytest.mark.parametrize("seed", range(3))
def test_random_hooks_on_random_ranks(grid, seed):
    """Hooks that change a value are on all ranks, and those that only look are on one."""
    draw = random.Random(seed)
    dense = tiny(draw.choice(["llama", "qwen3", "gpt2"]), heads=draw.choice([3, 6]), kv_heads=draw.choice([1, 3]))
    if draw.random() < 0.5:
        dense.gradient_checkpointing_enable({"use_reentrant": draw.random() < 0.5})
    model, dense = twins(dense, grid)
    names = [name for name, m in dense.named_modules() if name.count(".") > 1 and "attn_dropout" not in name]

    def change(module, args, y):
        first = (y[0] if isinstance(y, tuple) else y).cumsum(1).roll(1, -1).tanh()
        return (first, *y[1:]) if isinstance(y, tuple) else first

    for _ in range(3):
        handles, looks = [], draw.randrange(dist.get_world_size()) == dist.get_rank()
        for name in draw.sample(names, 2):
            handles += [each.get_submodule(name).register_forward_hook(change) for each in (model, dense)]
        for name in draw.sample(names, 2)[: 2 * looks]:
            handles.append(model.get_submodule(name).register_forward_pre_hook(lambda *_: None))
        compare_step(model, dense, batch(draw.randint(1, 4), draw.randint(2, 7)) | {"use_cache": False})
        for handle in handles:
            handle.remove()
