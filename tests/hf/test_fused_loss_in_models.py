"""The fused loss on every grid: as a layer, and inside Transformers' models, with their tokens' log-probabilities."""

import copy
import functools
import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import fusedtp as tp
from fusedtp.native import C

from support import (
    DEVICE,
    backward_both,
    families,
    leaf,
    on_grids,
    on_ranks,
    raises_everywhere,
    randn,
    same,
    same_gradients,
    soak,
)
from support.losses import OPTIONS, dense_loss, targets
from support.models import VOCABULARY, batch, in_full_precision, tiny, transformers, twins


def compare_layer(grid, shape, classes, bias=True, **options):
    dense, x = nn.Linear(shape[-1], classes, bias, DEVICE, torch.float64), randn(*shape, grad=True)
    head, mine = tp.VocabClassifier.from_dense(dense, grid), leaf(x)
    target = targets(shape[:-1], classes, options.get("ignore_index", -100))
    actual = tp.LinearCrossEntropyLoss(grid=grid, **options)(grid.outer.split(mine), head, target)
    expected = dense_loss(x, dense.weight, target, dense.bias, **options)
    backward_both(actual, expected)
    same(mine.grad, x.grad)
    same_gradients(head, dense)


@on_grids()
def test_the_layer_equals_dense_with_every_option(grid):
    """With many tokens the classes are split along one axis, and with few over the whole grid."""
    for options in OPTIONS:
        compare_layer(grid, (3, 5, 7), 11, **options)
        compare_layer(grid, (1, 5, 7), 53, **options)
    for shape, classes in (((13, 5), 6), ((3, 5), 40), ((2, 3, 2, 5), 3)):
        compare_layer(grid, shape, classes, bias=False, reduction="none")


@on_grids("2d-4", "3d-1x2x2")
def test_the_weight_moves_once_however_many_chunks_there_are(grid):
    head, target = tp.VocabClassifier(8, 64, grid=grid), targets((4, 8), 64)
    x, sent = grid.outer.split(randn(4, 8, 8, dtype=torch.float32)).requires_grad_(), []
    for chunk_tokens in (2, 32):
        loss, before = tp.LinearCrossEntropyLoss(grid=grid, chunk_tokens=chunk_tokens), C.bytes_sent()
        loss(x, head, target).backward()
        sent.append(C.bytes_sent() - before)
    assert sent[0] == sent[1] > 0


@on_grids("1d-2")
def test_the_layer_refuses_a_head_whose_logits_something_would_see(grid):
    head, loss = tp.VocabClassifier(4, 6, grid=grid, dtype=torch.float64), tp.LinearCrossEntropyLoss(grid=grid)
    x, target = grid.outer.split(randn(2, 4, 4)), targets((2, 4), 6)
    raises_everywhere(TypeError, "VocabClassifier.*got Sequential", lambda: loss(x, nn.Sequential(head), target))
    raises_everywhere(ValueError, r"whole target of shape \[2, 4\]", lambda: loss(x, head, target[:, :2]))
    handle = head.register_forward_hook(lambda *call: call[2] / 2) if dist.get_rank() else None
    raises_everywhere(ValueError, "no forward or backward hook.*rank 1", lambda: loss(x, head, target))
    if handle:
        handle.remove()
    same(loss(x, head, target), tp.CrossEntropyLoss(grid=grid)(head(x), target))


def exact_loss(dense, inputs, scale=1.0):
    """Transformers takes its own in float32."""
    logits = dense(**{key: value for key, value in inputs.items() if key in ("input_ids", "attention_mask")}).logits
    target = inputs.get("shift_labels", F.pad(inputs["labels"][:, 1:], (0, 1), value=-100))
    total = F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="sum")
    return total / inputs.get("num_items_in_batch", (target != -100).sum()) * scale


def compare_fused(model, dense, inputs):
    output, expected = model(**inputs), exact_loss(dense, inputs)
    assert output.logits is None and "logits" not in output and output.loss.dtype == torch.float32
    same(output.loss, dense(**inputs).loss, 1e-6)
    output.loss.backward()
    expected.backward()
    same_gradients(model, dense, 1e-9)


@on_grids("one", "1d-2", "1d-3", "1d-3-whole", "2d-4", "2.5d-1x1x3", soak("2.5d-2x2x2"), "3d-1x2x2", "3d-2x3x1")
def test_a_model_with_a_tied_head(grid):
    model, dense = twins(tiny("llama"), grid, fused_loss=True)
    compare_fused(model, dense, batch(4, 6))
    compare_fused(model, dense, batch(3, 5, padded=True) | {"num_items_in_batch": torch.tensor(23)})
    compare_fused(model, dense, batch(1, 4) | {"shift_labels": targets((1, 4), VOCABULARY), "num_items_in_batch": 7})


@on_grids("1d-2", "2d-4")
@pytest.mark.parametrize("items", [None, 0, torch.tensor(0)], ids=["no-count", "int", "tensor"])
def test_a_batch_with_no_label_has_zero_gradients(grid, items):
    """Trainer passes a count of 0 when truncation has cut off the only answer."""
    model, dense = twins(tiny("llama"), grid, fused_loss=True)
    inputs = batch(2, 6) | {"labels": torch.full((2, 6), -100, device=DEVICE), "num_items_in_batch": items}
    for each in (model, dense):
        each(**inputs).loss.backward()
    assert not any(parameter.grad.any() for parameter in dense.parameters())
    same_gradients(model, dense, 0)


@on_grids("2d-4")
def test_labels_on_only_some_ranks(grid):
    inputs = batch(2, 6)
    labels = inputs["labels"].clone()
    labels[0] = -100
    compare_fused(*twins(tiny("llama"), grid, fused_loss=True), inputs | {"labels": labels})


@on_grids("1d-2")
@pytest.mark.parametrize("gather_logits", [True, "dtensor"])
def test_without_labels_a_model_is_as_ever(grid, gather_logits):
    model, dense = twins(tiny("gpt2"), grid, fused_loss=True, gather_logits=gather_logits)
    inputs, twin = batch(2, 6), copy.deepcopy(model)
    compare_fused(model, dense, inputs)
    logits = model(inputs["input_ids"]).logits
    same(logits, dense(inputs["input_ids"]).logits)
    same(*[each.eval().generate(inputs["input_ids"], max_new_tokens=2) for each in (model, dense)])
    as_tuple = twin(**inputs, return_dict=False)
    same(as_tuple[0], dense(**inputs).loss, 1e-6)
    assert as_tuple[1] is None

    ignored = inputs | {"labels": torch.full_like(inputs["labels"], -100)}
    assert model(**ignored).loss.isnan() and model(**ignored, num_items_in_batch=3).loss == 0


@on_grids("1d-2")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("granite", {"logits_scaling": 6.0}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        soak("cohere", {"logit_scale": 0.3}),
        soak("phi", {}),
        soak("deepseek_v4", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_family_does_after_its_head(grid, family, settings):
    dense = families.small(family, **settings)
    model, inputs = families.twin(dense, grid, fused_loss=True), families.tokens(3, 7)
    families.same_step(model, dense, inputs, logits=False)
    log_probs = (dense(inputs["input_ids"]).logits[:, :-1] / 0.5).log_softmax(-1)
    actual = tp.token_log_probs(model, inputs["input_ids"], temperature=0.5).log_probs
    families.near(actual, log_probs.gather(-1, inputs["labels"][:, 1:, None])[..., 0], "the log-probabilities")


@on_grids("1d-2")
def test_a_router_that_is_a_subclass_of_linear(grid):
    dense, inputs = families.small("phimoe"), families.tokens(3, 7)
    model = families.twin(dense, grid, fused_loss=True, gather_logits="dtensor")
    families.same_step(model, dense, inputs, logits=False)


def llama_that(change_logits=None, add_to_loss=None):
    class Odd(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, **options):
            output = super().forward(input_ids, **options)
            logits = change_logits(self, output.logits) if change_logits else output.logits
            labels = labels if labels is None else labels.masked_fill(labels == 0, -100)
            loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1])
            return type(output)(loss=loss + add_to_loss(logits) if add_to_loss and loss else loss, logits=logits)

    model = Odd(tiny("llama").config).to(DEVICE, torch.float64)
    model.temperature = nn.Parameter(torch.ones((), device=DEVICE))
    return in_full_precision(model)


@on_grids("1d-2")
def test_the_probe_refuses_what_it_cannot_reproduce(grid):
    own_loss = tiny("llama")
    own_loss.loss_function = lambda logits, labels, **unused: F.cross_entropy(logits.mT, labels)
    for match, model in (
        ("more to its logits than scale and cap", llama_that(lambda model, logits: logits.clamp(max=500))),
        (
            "more to its logits than scale and cap",
            llama_that(lambda model, logits: logits * 2 if model.training else logits),
        ),
        ("by another tensor", llama_that(lambda model, logits: logits / model.temperature)),
        ("shape of its logits", llama_that(lambda model, logits: logits[..., :-1])),
        ("reads its logits for its loss", llama_that(add_to_loss=lambda logits: 1e-12 * logits.sum())),
        ("another loss", own_loss),
        ("no causal language model", tiny("vit")),
    ):
        raises_everywhere(ValueError, match, lambda model=model: tp.parallelize(model, grid, fused_loss=True))
        assert all(type(parameter) is nn.Parameter for parameter in model.parameters())

    model, dense = twins(llama_that(lambda model, logits: 3 * (logits / 2).tanh() * 5), grid, fused_loss=True)
    compare_fused(model, dense, batch())
    ids = batch()["input_ids"]
    raises_everywhere(ValueError, "does not pass on", lambda: model(ids, labels=ids, shift_labels=ids))
    if DEVICE == "cpu":
        raises_everywhere(ValueError, "labels on to its loss unchanged", lambda: model(ids, labels=ids * 0))
    calls = []
    model = tp.parallelize(llama_that(lambda model, logits: calls.append(1) or logits), grid)
    raises_everywhere(ValueError, "Odd has a forward of its own", lambda: tp.token_log_probs(model, ids))
    assert not calls


@pytest.mark.cpu
@on_grids("1d-2")
def test_what_the_probe_could_not_see_is_refused_when_it_happens(grid):
    later, inputs = {"temperature": 1.0, "penalty": 0}, batch(2, 4)
    dense = llama_that(
        lambda model, logits: logits / later["temperature"],
        lambda logits: later["penalty"] and logits.logsumexp(-1).square().mean(),
    )
    model, dense = twins(dense, grid, fused_loss=True)
    for match, changes in (("as it did in parallelize", {"temperature": 1.01}), ("read the logits", {"penalty": 1})):
        with mock.patch.dict(later, changes):
            raises_everywhere(ValueError, match, lambda: model(**inputs))
    with model.register_forward_hook(lambda *call: type(call[2])(logits=call[2].logits * 2)):
        raises_everywhere(ValueError, "as it did in", lambda: tp.token_log_probs(model, inputs["input_ids"]))
    head = model.lm_head
    for kind in CheckpointImpl:
        model.lm_head = checkpoint_wrapper(head, kind)
        raises_everywhere(ValueError, "outside any checkpoint", lambda: model(**inputs))
        gc.collect()  # in torch 2.11, a checkpoint that raised keeps its hooks until its traceback is freed
    model.lm_head = head
    compare_fused(model, dense, inputs)


@on_grids("1d-2")
def test_split_logits_keep_a_loss_function_of_the_users(grid):
    dense, inputs = tiny("llama"), batch(2, 4)
    stock = dense.loss_function
    dense.loss_function = lambda logits, labels, **more: stock(logits, labels, **more) + logits.square().mean()
    raises_everywhere(
        ValueError, "'dtensor' for split logits, got False", lambda: twins(dense, grid, gather_logits=False)
    )
    same(*[each(**inputs).loss for each in twins(dense, grid, gather_logits="dtensor")], 1e-6)
    dense.loss_function = functools.partial(stock)
    same(*[each(**inputs).loss for each in twins(dense, grid, gather_logits="dtensor")], 1e-6)


@on_grids("1d-2")
def test_dtensor_logits_say_when_they_are_gathered(grid):
    logits = tp.parallelize(tiny("llama"), grid, gather_logits="dtensor")(**batch(2, 4)).logits
    assert dist.get_rank() or "DTensor" in f"{logits}"
    raises_everywhere(TypeError, "got split DTensor logits", lambda: dist.all_reduce(logits))
    with warnings.catch_warnings(action="error"):
        logits.softmax(-1).argmax(-1).cumsum(-1)
    with pytest.warns(UserWarning, match="cumsum gathers the whole logits"):
        logits.cumsum(-1)


@on_grids("1d-2")
def test_bad_calls_of_a_fused_model_lose_nothing(grid):
    model, dense = twins(tiny("llama"), grid, fused_loss=True)
    inputs = batch(2, 6)
    raises_everywhere(ValueError, r"labels of shape \[2, 2\]", lambda: model(**inputs, logits_to_keep=2))
    if DEVICE == "cpu":
        raises_everywhere(
            IndexError, "labels from 0 to 36", lambda: model(inputs["input_ids"], labels=inputs["labels"] + 37)
        )
    handle = model.lm_head.register_forward_hook(lambda *call: None) if dist.get_rank() else None
    raises_everywhere(ValueError, "no forward or backward hook.*rank 1", lambda: model(**inputs))
    if handle:
        handle.remove()
    ours, model.loss_function = model.loss_function, print
    raises_everywhere(ValueError, "the loss_function that parallelize set", lambda: model(**inputs))
    model.loss_function = ours
    other = inputs["labels"].roll(dist.get_rank(), 1)
    raises_everywhere(ValueError, "same batch", lambda: tp.token_log_probs(model, inputs["input_ids"], labels=other))
    compare_fused(model, dense, inputs)


@on_grids("1d-2")
def test_peft(grid):
    peft = pytest.importorskip("peft")

    def adapted(*modules):
        config = peft.LoraConfig(r=2, target_modules=modules, init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(tiny("mistral"), config)

    compare_fused(*twins(adapted("q_proj", "down_proj"), grid, fused_loss=True), batch())
    model = adapted("q_proj", "lm_head")
    raises_everywhere(ValueError, "as when PEFT wraps it", lambda: tp.parallelize(model, grid, fused_loss=True))


def dense_scores(dense, ids, target, temperature=1.0):
    log_probs = (dense(ids).logits[:, : target.shape[1]] / temperature).log_softmax(-1)
    scores = log_probs.gather(-1, target.clamp(min=0)[..., None])[..., 0], -(log_probs.exp() * log_probs).sum(-1)
    return [each * (target != -100) for each in scores], log_probs.argmax(-1) == target


@on_grids("one", "1d-2", "1d-3", "1d-3-whole", "2d-4", "2.5d-1x1x3", "3d-1x2x2")
def test_log_probabilities_and_entropy(grid):
    model, dense = twins(tiny("mistral"), grid)
    ids = batch(3, 7)["input_ids"]
    likeliest = dense(ids).logits.argmax(-1).where(torch.arange(7, device=DEVICE) % 2 == 0, targets((3, 7), VOCABULARY))
    for target, options in ((ids[:, 1:], {}), (likeliest, {"shift_labels": likeliest, "temperature": 0.7})):
        actual = tp.token_log_probs(model, ids, **options)
        expected, is_top1 = dense_scores(dense, ids, target, options.get("temperature", 1))
        same(torch.stack(actual[:2]), torch.stack(expected))
        assert actual.is_top1.equal(is_top1) and actual.mask.equal(target != -100) and actual.output.logits is None
        upstream = randn(2, *target.shape)
        torch.stack(actual[:2]).backward(upstream)
        torch.stack(expected).backward(upstream)
        same_gradients(model, dense, 1e-9)
    last = tp.token_log_probs(model, ids, shift_labels=likeliest[:, -2:], temperature=0.7, logits_to_keep=2)
    same(last.log_probs, expected[0][:, -2:])
    padded = batch(3, 7, padded=True)
    assert tp.token_log_probs(model, **padded | {"labels": None}).mask.equal(padded["labels"][:, 1:] != -100)


@on_grids("1d-3", "2d-4")
def test_of_equal_logits_the_first_is_the_top_one(grid):
    dense = tiny("mistral")
    dense.lm_head.weight.data.zero_()
    labels = torch.tensor([[0, 1, 13, 26]], device=DEVICE)
    scores = tp.token_log_probs(tp.parallelize(dense, grid), labels, shift_labels=labels)
    assert scores.is_top1.tolist() == [[True, False, False, False]]


@on_ranks(4)
def test_the_head_as_a_unit_of_fully_shard(group):
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    grid, replica = tp.Grid(mesh=mesh["tp"]), mesh["dp"].get_local_rank()
    model, dense = twins(tiny("mistral", vocab_size=40, intermediate_size=24), grid, fused_loss=True)
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, mesh=mesh["dp"], reshard_after_forward=True)
    for _ in range(2):
        ids = batch(4, 6)["input_ids"]
        mine = ids.chunk(2)[replica]
        model(mine, labels=mine).loss.backward()
        exact_loss(dense, {"input_ids": ids, "labels": ids}).backward()
        same_gradients(model, dense, 1e-9)
        tp.token_log_probs(model, mine).entropy.mean().backward()
        dense_scores(dense, ids, ids[:, 1:])[0][1].mean().backward()
        same_gradients(model, dense, 1e-9)

    stock, x, target = nn.Linear(4, 8, True, DEVICE, torch.float64), randn(4, 2, 4), targets((4, 2), 8)
    head = fully_shard(tp.VocabClassifier.from_dense(stock, grid), mesh=mesh["dp"], reshard_after_forward=True)
    loss = tp.LinearCrossEntropyLoss(grid=grid, reduction="none")
    loss(grid.outer.split(x.chunk(2)[replica]).requires_grad_(), head, target.chunk(2)[replica]).mean().backward()
    dense_loss(x, stock.weight, target, stock.bias, reduction="none").mean().backward()
    same_gradients(head, stock)


@pytest.mark.soak
@on_grids("1d-2-even")
def test_a_compiled_model(grid):
    torch._dynamo.reset()
    model, dense = twins(tiny("llama"), grid, fused_loss=True)
    inputs = batch()
    torch.compile(model, backend="aot_eager", fullgraph=True)(**inputs, use_cache=False).loss.backward()
    exact_loss(dense, inputs).backward()
    same_gradients(model, dense, 1e-9)
