"""Each rank of a model with a tower encodes its share of the images or sounds."""

import copy
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.utils.flop_counter import FlopCounterMode

import fusedtp as tp

from support import DEVICE, from_all, on_grids, on_ranks, raises_everywhere, soak
from support.adapters import lora, peft
from support.families import loss_of, near, same_step, sampled, small, transformers, twin, two_steps

pytestmark = pytest.mark.filterwarnings("ignore:parallelize")
MARKER = 63
TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 64}
VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}


def llava(**vision):
    """Its features come from the last layer but one, so the last layer gets no gradient."""
    vision = transformers.CLIPVisionConfig(**VISION | vision, image_size=8, patch_size=4)
    text = transformers.LlamaConfig(**TEXT)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=MARKER)
    return transformers.LlavaForConditionalGeneration(config).to(DEVICE).eval()


def with_images(count):
    ids = torch.randint(3, MARKER - 3, (2, 4 * count + 4)).to(DEVICE)
    ids[0, 1 : 4 * count + 1] = MARKER
    images = {"pixel_values": torch.randn(count, 3, 8, 8).to(DEVICE)} if count else {}
    return {"input_ids": ids, "labels": ids, "use_cache": False} | images


def tower_of(model):
    return next(m for name, m in model.named_modules() if name.endswith(("_tower", "visual", "vision_model")))


def encoded(model, action):
    """The rows that the tower's first convolution gets in each of its calls, on every rank."""
    first, rows = next(m for m in tower_of(model).modules() if isinstance(m, nn.Conv2d | nn.Conv3d)), []
    with pytest.MonkeyPatch.context() as patch:  # a hook would make the tower run whole
        patch.setattr(first, "forward", lambda x: rows.append(len(x)) or type(first).forward(first, x))
        action()
    return from_all(rows)


def step(model, dense, inputs):
    """Compares a step with the dense one. Returns the rows of each rank's last call of the tower."""
    model.zero_grad(), dense.zero_grad()
    return [rows[-1] if rows else 0 for rows in encoded(model, lambda: same_step(model, dense, inputs))]


def tower_flops(model, inputs):
    with FlopCounterMode(display=False) as counter:
        model(**inputs)
    name = next(name for name, m in model.named_modules() if m is tower_of(model))
    return sum(counter.get_flop_counts()[f"{type(model).__name__}.{name}"].values())


@on_grids("1d-2")
@pytest.mark.parametrize(
    "family",
    [
        "gemma3",
        *map(
            soak,
            [
                "qwen3_vl",
                "llava",
                "mllama",
                "qwen2_vl",
                "qwen2_5_vl",
                "qwen3_5",
                "glm4v",
                "qwen2_audio",
                "glmasr",
                "paddleocr_vl",
            ],
        ),
    ],
)
def test_a_rank_does_half_of_a_towers_work(grid, family):
    dense = small(family)
    batches = [sampled(dense), sampled(dense, 3, 7)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*every rank encodes")
        two_steps(model := twin(dense, grid), dense, batches)
    assert tower_flops(model, batches[0]) == pytest.approx(tower_flops(dense, batches[0]) / 2, rel=0.02)


@on_grids("1d-3", soak("2d-4"), soak("1d-3-whole"), soak("3d-1x2x2"), soak("2.5d-1x1x3"))
def test_any_number_of_images(grid):
    model, ranks = twin(dense := llava(), grid), dist.get_world_size()
    for count in (2, 0, 5, 1, 2 * ranks):  # later passes have buckets, and those follow from the pass before
        inputs = with_images(count)
        if count:
            inputs["pixel_values"].requires_grad_()
        rows = step(model, dense, inputs)
        assert max(rows) == -(-count // ranks) and sum(rows) == (max(count, ranks) if count else 0)
    assert tower_of(model).encoder.layers[-1].mlp.fc1.weight.grad is None


def qwen():
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]}
    text = TEXT | {"num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    tokens = {"image_token_id": MARKER, "video_token_id": MARKER - 1}
    config = transformers.Qwen2_5_VLConfig(vision_config=vision, text_config=text, **tokens)
    return transformers.Qwen2_5_VLForConditionalGeneration(config).to(DEVICE).eval()


def with_patches(images, videos=()):
    ids, inputs = [3], {}
    for grids, marker, pixels, table in (
        (images, MARKER, "pixel_values", "image_grid_thw"),
        (videos, MARKER - 1, "pixel_values_videos", "video_grid_thw"),
    ):
        for frames, height, width in grids:
            ids += [marker] * (frames * height * width // 4) + [4]
        if grids:
            inputs[table] = torch.tensor(grids)
            inputs[pixels] = torch.randn(int(inputs[table].prod(1).sum()), 24)
    ids = torch.tensor([ids])
    inputs |= {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == MARKER) + 2 * (ids == MARKER - 1)}
    return {name: x.to(DEVICE) for name, x in inputs.items()} | {"use_cache": False}


@on_grids("1d-2")
def test_packed_images_and_videos_are_balanced_by_patches(grid):
    model, images = twin(dense := qwen(), grid), [(1, 8, 6), (1, 2, 4), (1, 4, 4), (1, 6, 4)]
    assert step(model, dense, with_patches(images)) == [48, 48]
    for videos, rows in [([(2, 4, 4), (3, 2, 2)], [32, 12]), ([(2, 4, 4)], [32, 32])]:  # one video runs whole
        assert step(model, dense, with_patches(images, videos)) == rows
    assert encoded(model, lambda: model(**with_patches(images, videos))) == [[48, 32], [48, 32]]


@on_grids("1d-2")
def test_hidden_states_are_whole(grid):
    model, inputs = twin(dense := llava(), grid), with_images(3) | {"output_hidden_states": True}
    states = [each(**inputs).image_outputs.hidden_states for each in (model, dense)]
    for ours, theirs in zip(*states, strict=True):
        near(ours, theirs, "a hidden state")
    with pytest.raises(RuntimeError, match="gathered copy"):
        states[0][0].retain_grad()
    for each in states:
        each[1].sin().sum().backward()
    near(*[tower_of(each).embeddings.class_embedding.grad for each in (model, dense)], "the gradient")


@on_grids("1d-2")
@pytest.mark.parametrize("kind", ["plain", "reentrant", "around the tower"])
def test_checkpointing_with_a_shared_and_a_whole_call(grid, kind):
    model = twin(dense := qwen().train(), grid)
    if kind == "around the tower":
        model.model.visual = checkpoint_wrapper(model.model.visual)
    else:
        model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": kind == "reentrant"})
    for _ in range(2):
        step(model, dense, with_patches([(1, 4, 4), (1, 2, 4)], [(2, 2, 2)]))
    assert max(step(model, dense, with_patches([(1, 4, 4), (1, 2, 4)]))) == 16


@on_grids("1d-2")
def test_dropout_differs_between_images_and_survives_recomputation(grid):
    model, inputs = twin(llava(attention_dropout=0.5).train(), grid), with_images(2)
    inputs["pixel_values"][1], gradients = inputs["pixel_values"][0], []
    for _ in range(2):  # the trial, which the first pass has, draws nothing
        torch.manual_seed(0)
        model.zero_grad()
        (output := model(**inputs)).loss.backward()
        assert not torch.allclose(*output.image_outputs.pooler_output)
        gradients.append(tower_of(model).embeddings.class_embedding.grad.to_local())
        model.activation_checkpointing_enable()
    near(*gradients, "the gradient")
    assert len(set(from_all(output.loss.item()))) == 1


@on_grids("1d-2")
def test_a_frozen_tower_and_lora_in_it(grid):
    dense = peft.get_peft_model(llava(), lora(["down_proj"]))
    models = model, dense = twin(dense, grid), dense
    assert step(*models, with_images(4)) == [2, 2]
    for each in models:
        torch.manual_seed(0)
        each.add_adapter("other", lora(["fc1", "q_proj"], use_dora=True, modules_to_save=["pre_layrnorm"]))
        each.set_adapter("other")
        each.enable_input_require_grads()
    for _ in range(2):
        assert step(*models, with_images(4)) == [2, 2]
    assert tower_of(model).encoder.layers[0].mlp.fc1.lora_A["other"].weight.grad is not None


@on_grids("1d-2")
def test_generate_shares_but_a_direct_call_needs_no_other_rank(grid):
    model, inputs = twin(dense := llava(), grid), with_images(4)
    prompt = {"input_ids": inputs["input_ids"], "pixel_values": inputs["pixel_values"], "max_new_tokens": 3}
    assert model.generate(**prompt).equal(dense.generate(**prompt))
    assert encoded(model, lambda: model.generate(**prompt)) == [[2], [2]]
    if dist.get_rank() == 0:
        near(*[each.get_image_features(inputs["pixel_values"]).pooler_output[3] for each in (model, dense)], "one")
    for each in (model, dense):
        torch.cat(each.get_image_features(inputs["pixel_values"]).pooler_output).sin().sum().backward()
    near(*[tower_of(each).embeddings.class_embedding.grad for each in (model, dense)], "the gradient")
    prompt["pixel_values"] = prompt["pixel_values"] + dist.get_rank()
    raises_everywhere(ValueError, "the same batch", lambda: model.generate(**prompt))
    inputs["pixel_values"] = inputs["pixel_values"][dist.get_rank() :]
    raises_everywhere(ValueError, "ranks disagree on the shapes", lambda: model(**inputs))


@on_grids("1d-2")
def test_a_hook_on_one_rank_sees_all_images(grid):
    model, seen = twin(dense := llava(), grid), []
    layer = tower_of(model).encoder.layers[0]
    handle = dist.get_rank() and layer.register_forward_hook(lambda _, args, y: seen.append(len(y)))
    with pytest.warns(UserWarning, match="CLIPVisionModel: every rank encodes all of its inputs, since a hook"):
        assert step(model, dense, with_images(4)) == [4, 4]
    assert seen == [4] * dist.get_rank()
    if handle:
        handle.remove()
    assert step(model, dense, with_images(4)) == [2, 2]


class Odd(nn.Module):
    """Takes the place of the tower's first norm."""

    def __init__(self, function):
        super().__init__()
        self.function, self.norm, self.linear = function, nn.BatchNorm1d(5), nn.Linear(16, 16)

    def forward(self, x):
        return self.function(self, x)


def keeps_a_loss(module, x):
    module.loss = x.square().mean()
    return x


ODD = {
    "a batch norm": (lambda module, x: module.norm(x), "depends on the others"),
    "statistics in a buffer": (lambda module, x: x + 0 * module.norm(x), "statistics"),
    "statistics in an attribute": (keeps_a_loss, "statistics"),
    "a faint mixing in training": (lambda module, x: x + 1e-4 * module.training * x.mean(0), "depends on the others"),
    "the place in the batch": (lambda _, x: x * torch.arange(len(x)).to(x)[:, None, None], "depends on"),
    "a fixed batch": (lambda _, x: x.view(4, 5, 16), "raised RuntimeError"),
}


def odd_twins(grid, function):
    dense = llava().train()
    tower_of(dense).pre_layrnorm = Odd(function).to(DEVICE)
    return twin(dense, grid), dense


@on_grids("1d-2")
@pytest.mark.parametrize("kind", ODD)
def test_a_tower_that_mixes_its_images_runs_whole(grid, kind):
    model, dense = odd_twins(grid, ODD[kind][0])
    with pytest.warns(UserWarning, match=f"every rank encodes all of its inputs, since .*{ODD[kind][1]}"):
        assert step(model, dense, with_images(4)) == [4, 4]
    for ours, theirs in zip(model.buffers(), dense.buffers(), strict=True):
        torch.testing.assert_close(ours, theirs)


@on_grids("1d-2")
def test_a_batch_norm_is_shared_in_evaluation(grid):
    model, dense = odd_twins(grid, ODD["a batch norm"][0])
    assert step(model.eval(), dense.eval(), with_images(4)) == [2, 2]
    with pytest.warns(UserWarning, match="every rank encodes"):
        assert step(model.train(), dense.train(), with_images(4)) == [4, 4]


def with_a_bright_image():
    inputs = with_images(2)
    inputs["pixel_values"][1] *= 1e4
    return inputs


@on_grids("1d-2")
def test_images_that_use_different_parameters(grid):
    models = odd_twins(grid, lambda module, x: x + module.linear.bias if x.abs().max() > 10 else x)
    for _ in range(2):
        assert step(*models, with_images(2)) == [1, 1]
        with pytest.warns(UserWarning, match="used different parameters"):
            assert step(*models, with_a_bright_image()) == [2, 2]


@on_grids("1d-2")
def test_images_that_use_the_same_parameters_in_another_order(grid):
    def either(module, x):
        first, second = (module.linear, module.other)[:: 1 if x.abs().max() > 10 else -1]
        return second(first(x))

    dense = llava()
    tower_of(dense).pre_layrnorm = odd = Odd(either)
    odd.other = nn.Linear(16, 16)
    with pytest.warns(UserWarning, match="used different parameters"):
        assert step(twin(dense.to(DEVICE), grid), dense, with_a_bright_image()) == [2, 2]


@on_grids("1d-2")
def test_an_argument_that_cannot_be_cut(grid):
    model = twin(dense := llava(), grid)
    with pytest.warns(UserWarning, match="its argument sizes is not a tensor with a row for each"):
        assert step(model, dense, with_images(2) | {"sizes": [(8, 8), (8, 8)]}) == [2, 2]


@on_grids("1d-2")
def test_a_reentrant_checkpoint_that_hides_different_parameters_raises(grid):
    def hidden(module, x):
        branch = lambda x: module.linear(x) if x.abs().max() > 10 else x + 1  # noqa: E731
        return torch.utils.checkpoint.checkpoint(branch, x, use_reentrant=True)

    model, _ = odd_twins(grid, hidden)
    raises_everywhere(ValueError, "use_reentrant=False", model(**with_a_bright_image()).loss.backward)


@on_grids("1d-2")
def test_an_image_that_raises_does_so_on_every_rank(grid):
    def picky(module, x):
        if x.abs().max() > 10:
            raise IndexError("too bright")
        return x

    model, dense = odd_twins(grid, picky)
    with pytest.warns(UserWarning, match="every rank encodes"):
        raises_everywhere(IndexError, "too bright", lambda: model(**with_a_bright_image()))
    assert step(model, dense, with_images(2)) == [1, 1]


@on_grids("1d-2")
def test_a_parameter_that_was_added_later_gets_the_whole_gradient(grid):
    model, norm = twin(dense := llava(), grid), nn.LayerNorm(16).to(DEVICE)
    for each in (model, dense):
        tower_of(each).pre_layrnorm = copy.deepcopy(norm)
    with pytest.warns(UserWarning, match="a tensor that parallelize has not seen"):
        assert step(model, dense, with_images(2)) == [2, 2]


@on_grids("1d-2")
def test_half_precision_passes_the_trial(grid):
    model, inputs = twin(llava(), grid), with_images(4)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert [rows[-1] for rows in encoded(model, lambda: model(**inputs))] == [2, 2]
    model = twin(llava().bfloat16(), grid)
    assert [rows[-1] for rows in encoded(model, lambda: model(**inputs))] == [2, 2]


@pytest.mark.soak
@on_grids("1d-2")
def test_a_compiled_layer_and_a_copy_of_the_model(grid):
    model = copy.deepcopy(twin(dense := llava(), grid))
    tower_of(model).encoder.layers[0].compile(backend="aot_eager")
    for _ in range(2):
        assert step(model, dense, with_images(4)) == [2, 2]
    dense.zero_grad()
    for each in (model := twin(dense, grid), dense):
        tower_of(each).compile(backend="aot_eager")  # it then runs whole
    same_step(model, dense, with_images(4))


@pytest.mark.soak
@on_ranks(4)
@pytest.mark.parametrize("units", ["none", "its layers"])
@pytest.mark.filterwarnings("ignore:.*units of fully_shard")
def test_grids_with_different_numbers_of_images(group, units):
    grid, dense = tp.Grid(ranks=2), llava()
    model = twin(dense, grid)
    inner = {"none": [], "its layers": tower_of(model).encoder.layers[:-1]}[units]
    for unit in (*inner, *model.get_decoder().layers, model):
        fully_shard(unit, mesh=grid.data_mesh)
    model.set_reduce_scatter_unused_params(True)
    for counts in [(4, 1), (2, 3), *[(0, 2)] * (units == "none")]:
        model.zero_grad(), dense.zero_grad()
        batches = list(map(with_images, counts))
        rows = encoded(model, functools.partial(lambda x: loss_of(model(**x)).backward(), batches[grid.index]))
        assert rows[3][-1] == (counts[1] if units == "its layers" else -(-counts[1] // 2))
        (sum(dense(**each).loss for each in batches) / 2).backward()
        for (name, ours), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
            if theirs.grad is not None:
                near(ours.grad, theirs.grad, name, 1e-5)
