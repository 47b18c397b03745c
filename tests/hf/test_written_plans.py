"""parallelize on whole Transformers models."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fusedtp as tp
from fusedtp import plan
from fusedtp._core import headers

from support import DEVICE, combinations, from_all, on_grids, raises_everywhere, randn, same, same_gradients, soak
from support.models import batch, compare_step, images, tiny, train_together, transformers, twins

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gpt2", "vit"]
SMALL = ("1d-2", "1d-2-whole", "2d-4", "3d-1x2x2")


def training_cases():
    """CI takes each family on 1D and 2D. On other grids, Qwen3 stands for the families that resemble it."""
    for family in FAMILIES:
        in_ci = {"1d-3", "2d-4"}
        if family in ("qwen3", "gpt2", "vit"):
            in_ci |= {"one", "1d-2-whole"}
        if family == "qwen3":
            in_ci |= {"3d-1x2x2"}
        for grid in ("one", "1d-3", "1d-4", "1d-2-whole", "2d-4", "2.5d-2x2x2", "3d-1x2x2", "3d-2x2x2"):
            yield (grid, family) if grid in in_ci else soak(grid, family)


@pytest.mark.parametrize(("grid", "family"), list(training_cases()))
def test_training_equals_dense(grid, family):
    model, dense = twins(tiny(family), grid)
    batches = [images(4), images(3), images(1)] if family == "vit" else [batch(4, 6), batch(5, 7, True), batch(1, 2)]
    train_together(model, dense, batches, foreach=True)
    state = tp.full_state_dict(model)
    assert list(state) == list(dense.state_dict())
    for key, value in dense.state_dict().items():
        same(state[key], value, 1e-9)


@on_grids("1d-2")
@pytest.mark.parametrize("flavour", ["foreach", "fused"])
def test_half_a_head(grid, flavour):
    model, dense = twins(tiny("llama", heads=9, kv_heads=3, attention_bias=True), grid)
    train_together(model, dense, [batch(padded=True), batch(), batch()], **{flavour: True})


@on_grids("1d-2")
def test_a_deep_copy_is_its_own_model(grid):
    model, dense = twins(tiny("llama"), grid)
    compare_step(copy.deepcopy(model), dense, batch())
    assert all(parameter.grad is None for parameter in model.parameters())


@on_grids("1d-2", "1d-2-whole", "2d-4", soak("3d-1x2x2"))
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_loss_on_sharded_logits(grid, family):
    model, dense = twins(tiny(family), grid, gather_logits="dtensor")
    for inputs in (batch(3, 7, padded=True), batch() | {"num_items_in_batch": torch.tensor(50)}):
        ours, theirs = model(**inputs), dense(**inputs)
        assert ours.logits.to_local().shape[-1] < theirs.logits.shape[-1]
        same(ours.logits, theirs.logits, 1e-10)
        same(ours.loss, theirs.loss, 1e-6)  # Transformers takes the dense loss in float32
        torch.autograd.backward([ours.loss, theirs.loss])
        same_gradients(model, dense, 1e-6)


@combinations(
    grid=SMALL,
    kind=["reentrant", "non-reentrant", "wrapper"],
    in_soak=[("2d-4", "wrapper"), ("3d-1x2x2", "reentrant"), ("3d-1x2x2", "non-reentrant"), ("3d-1x2x2", "wrapper")],
)
def test_recomputation_with_dropout_and_changing_batches(grid, kind):
    for family, rates in (("gpt2", ("resid_pdrop", "embd_pdrop", "attn_pdrop")), ("qwen3", ("attention_dropout",))):
        torch.manual_seed(0)
        dense = tiny(family, heads=5, kv_heads=1, **dict.fromkeys(rates, 0.3))
        plain, recomputed = tp.parallelize(copy.deepcopy(dense), grid), dense
        if kind == "wrapper":
            layers = recomputed.base_model.h if family == "gpt2" else recomputed.base_model.layers
            for index, layer in enumerate(layers):
                layers[index] = checkpoint_wrapper(layer)
        else:
            recomputed.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
        tp.parallelize(recomputed, grid)
        batches = [batch(4, 6), batch(3, 5, padded=True), batch(4, 6)]
        for model in (plain, recomputed):
            torch.manual_seed(dist.get_rank())  # nothing may rest on equal seeds
            losses = [model(**inputs, use_cache=False).loss for inputs in batches]
            sum(losses).backward()
            assert len(set(from_all(sum(losses).item()))) == 1
        for a, b in zip(recomputed.parameters(), plain.parameters(), strict=True):
            same(a.grad, b.grad.full_tensor())
        assert plain.eval()(**batches[0]).loss != losses[0]


@combinations(
    grid=SMALL,
    family=["llama", "gpt2", "vit"],
    in_soak=[("2d-4", "vit"), ("3d-1x2x2", "llama"), ("3d-1x2x2", "gpt2"), ("3d-1x2x2", "vit")],
)
def test_lora(grid, family):
    peft = pytest.importorskip("peft")
    dense = twins(tiny(family, heads=9, kv_heads=3), grid)[1]
    options = {"modules_to_save": ["classifier"]} if family == "vit" else {}
    config = peft.LoraConfig(
        r=3, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=family == "gpt2", **options
    )
    model, dense = twins(peft.get_peft_model(dense, config), grid)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in dense.parameters()]
    train_together(model, dense, [images(4), images(3)] if family == "vit" else [batch(), batch(3, 5, padded=True)])


@on_grids("1d-2", "1d-2-whole", "2d-4", soak("3d-1x2x2"))
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_generation(grid, family):
    model, dense = twins(tiny(family).eval(), grid, gather_logits=family == "gpt2" or "dtensor")
    inputs = batch(3, 5, padded=True)
    prompt = {key: inputs[key].flip(1) for key in ("input_ids", "attention_mask")} | {"max_new_tokens": 6}
    assert torch.equal(model.generate(**prompt), dense.generate(**prompt))
    if grid.scheme == "1d":
        assert torch.equal(model.generate(**prompt, num_beams=2), dense.generate(**prompt, num_beams=2))
    else:
        raises_everywhere(ValueError, "beam search", lambda: model.generate(**prompt, num_beams=2))
    torch.manual_seed(dist.get_rank())
    samples = [str(model.generate(**prompt, do_sample=True).tolist()) for _ in range(2)]
    assert samples[0] != samples[1] and from_all(samples) == [samples] * dist.get_world_size()


@on_grids(*SMALL)
def test_one_header_a_forward_pass_while_batches_divide(grid):
    model, shared = twins(tiny("llama"), grid, gather_logits="dtensor")[0], []
    write = headers._write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(headers, "_write", lambda op, describe: shared.append(op) or write(op, describe))
        model.generate(batch(1, 3)["input_ids"], max_new_tokens=2)  # uneven, but it leaves nothing to recompute
        shared.clear()
        model(**batch(4, 6)).loss.backward()
    assert shared == ["LlamaModel"]


@on_grids("1d-2")
def test_bf16_autocast_strays_no_more_than_twice_as_far_as_dense(grid):
    exact = tiny("llama", hidden_size=72, initializer_range=0.05).float()
    models = [exact, copy.deepcopy(exact), tp.parallelize(copy.deepcopy(exact), grid)]
    batches, curves = [batch(4, 16) for _ in range(5)] * 15, []
    for model in models:
        # At twice this rate the loss spikes for some seeds, and any two roundings then part by chance amounts.
        optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-4), []
        for inputs in batches:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=model is not exact):
                losses.append(model(**inputs).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        curves.append(torch.stack(losses).detach())
    assert curves[0][-1] < 0.8 * curves[0][0]
    assert (curves[2] - curves[0]).abs().max() <= 2 * (curves[1] - curves[0]).abs().max()


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(11, 8), nn.RMSNorm(8)
        self.gate_up, self.down, self.head = nn.Linear(8, 14), nn.Linear(7, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids)
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.head(self.norm(x + self.down(gate.sigmoid() * up)))


OWN_PLAN = {
    "tokens": plan.Embed(),
    "gate_up": plan.Column(sections=2),
    "down": plan.Row(),
    "norm": [plan.Norm(), plan.Gather()],
    "head": plan.Head(),
}


@on_grids(*SMALL)
def test_a_users_own_plan(grid):
    dense = Own().to(DEVICE, torch.float64)
    model, ids, upstream = (
        tp.parallelize(copy.deepcopy(dense), grid, OWN_PLAN),
        torch.randint(11, (3, 5)).to(DEVICE),
        randn(3, 5, 11),
    )
    outputs = [model(ids), dense(ids)]
    same(*outputs)
    torch.autograd.backward(outputs, [upstream] * 2)
    same_gradients(model, dense)


@on_grids("1d-3")
def test_a_plan_that_cannot_work_changes_nothing(grid):
    for model, given, kind, message in [
        (Own(), None, ValueError, "expected example= or plan= for Own"),
        (Own(), OWN_PLAN | {"dwon": plan.Row()}, ValueError, "'dwon' matches no module"),
        (Own(), OWN_PLAN | {"norm": plan.Row()}, TypeError, "expected an nn.Linear"),
        (Own(), OWN_PLAN | {"head": plan.Row()}, ValueError, "are tied"),
        (Own(), OWN_PLAN | {"down": "row"}, TypeError, "entry from fusedtp.plan"),
        (tiny("llama", heads=2), None, ValueError, "one head for each of 3 ranks, got 2"),
    ]:
        before = [(type(module), *map(id, module.parameters())) for module in model.modules()]
        raises_everywhere(kind, message, lambda: tp.parallelize(model, grid, given))
        assert before == [(type(module), *map(id, module.parameters())) for module in model.modules()]


@on_grids("1d-2")
def test_what_cannot_be_right_is_refused(grid):
    model, dense = twins(tiny("llama"), grid)
    raises_everywhere(ValueError, "output_attentions=False", lambda: model(**batch(), output_attentions=True))
    raises_everywhere(ValueError, "shape and dtype of input_ids", lambda: model(**batch(4, 6 + 2 * dist.get_rank())))
    raises_everywhere(ValueError, "distributed already", lambda: tp.parallelize(model, grid, {"lm_head": plan.Head()}))
    torch.manual_seed(1)
    compare_step(model, dense, batch())


@pytest.mark.soak
@pytest.mark.parametrize(
    ("grid", "name"),
    [
        ("1d-2", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("1d-3", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("1d-2", "distilbert/distilgpt2"),
        ("2d-4", "google/vit-base-patch16-224"),
    ],
)
def test_pretrained_models_train_with_the_dense_losses(grid, name):
    if "vit" in name:
        kind, inputs = (
            transformers.AutoModelForImageClassification,
            {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.tensor([1, 7])},
        )
    else:
        ids = transformers.AutoTokenizer.from_pretrained(name)(
            ["A linear layer multiplies its input by a matrix of weights."] * 2, return_tensors="pt"
        ).input_ids
        kind, inputs = transformers.AutoModelForCausalLM, {"input_ids": ids, "labels": ids}

    def curve(model):
        optimizer, values = torch.optim.AdamW(model.parameters(), 1e-5), []
        for _ in range(3):
            loss = model(**{key: value.to(DEVICE) for key, value in inputs.items()}).loss
            loss.backward()
            values += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
            optimizer.step()
            optimizer.zero_grad()
        return values

    dense = kind.from_pretrained(name, dtype=torch.float32)
    with torch.device("meta"):
        model = tp.parallelize(type(dense)(dense.config).eval(), grid)
    tp.load(transformers.utils.cached_file(name, "model.safetensors"), model)
    ours = curve(model)
    if dist.get_rank() == 0:
        assert ours == pytest.approx(curve(dense.to(DEVICE)), rel=1e-3)
