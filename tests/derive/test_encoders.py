"""Plans for Transformers' encoders and encoder-decoders, and for decoders that take an encoder's output."""

import warnings

import pytest
import torch
import torch.distributed as dist

import fusedtp as tp

from support import DEVICE, combinations, from_all, on_grids, raises_everywhere, soak, whole
from support.families import matmul_flops, near, same_step, sampled, small, transformers, twin, two_steps

FAMILIES = ("bert", "roberta", "t5", "bart", "whisper", "dinov2")


def quiet_twin(dense, grid, **options):
    """Fails if `parallelize` warns of a module that runs whole, or of activations that stay whole."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "parallelize")
        return twin(dense, grid, **options)


@combinations(
    grid=["1d-2", "1d-3", "1d-2-whole"],
    family=FAMILIES,
    in_soak=[(grid, family) for grid in ("1d-3", "1d-2-whole") for family in ("roberta", "whisper", "dinov2")],
)
def test_training_equals_dense_and_the_work_is_split(grid, family):
    dense = small(family)
    model, batches = quiet_twin(dense, grid), [sampled(dense), sampled(dense, 3, 7)]
    two_steps(model, dense, batches)
    if DEVICE == "cpu" and dist.get_world_size() == 2:
        with torch.no_grad():
            model(**batches[0])  # the first call after a step compares the replicated parameters, with matmuls
        assert max(from_all(matmul_flops(model, batches[0]) / matmul_flops(dense, batches[0]))) <= 0.65


@on_grids("2d-4", soak("3d-1x2x2"))
def test_bert_on_a_grid_that_splits_the_features(grid):
    dense = small("bert")
    two_steps(quiet_twin(dense, grid), dense, [sampled(dense), sampled(dense, 3, 7)])
    raises_everywhere(ValueError, r"expected Grid\('1d'\)", lambda: twin(small("t5"), grid))


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["qwen3_vl", "mllama"])
def test_a_decoder_that_reads_images_between_its_layers_keeps_sequence_parallelism(grid, family):
    dense = small(family)
    model, batches = quiet_twin(dense, grid), [sampled(dense), sampled(dense, 3, 7)]
    assert "Activations between layers are split" in str(tp.derive_plan(dense, grid))
    if family == "mllama":  # some tokens see no image, so the model masks their rows
        seen = torch.arange(batches[1]["input_ids"].shape[1], device=DEVICE) % 3 > 0
        tiles = batches[1]["aspect_ratio_mask"]
        batches[1]["cross_attention_mask"] = seen[None, :, None, None] * tiles[:, None]
    text = {"input_ids": batches[0]["input_ids"] % 50 + 3}
    two_steps(model, dense, [*batches, text | {"labels": text["input_ids"]}])
    prompt = {name: x for name, x in batches[0].items() if name not in ("labels", "use_cache")}
    options = {"max_new_tokens": 3, "do_sample": False}
    assert model.generate(**prompt, **options).equal(dense.generate(**prompt, **options))


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["t5", "bart", "whisper"])
def test_generation_with_a_cache(grid, family):
    dense = small(family)
    model, inputs = twin(dense, grid), sampled(dense, 3, 7)
    inputs = {name: x for name, x in inputs.items() if name in ("input_ids", "attention_mask", "input_features")}
    dense.generation_config.decoder_start_token_id = model.generation_config.decoder_start_token_id = 1
    for options in ({}, {"num_beams": 2}, {"cache_implementation": "static"}):
        options |= {"max_new_tokens": 4, "do_sample": False, "suppress_tokens": [], "begin_suppress_tokens": []}
        assert model.generate(**inputs, **options).equal(dense.generate(**inputs, **options))


@on_grids("1d-2")
def test_the_layers_share_one_sum_of_the_gradient_of_the_encoder_s_output(grid):
    dense = small("bart")
    model, states = twin(dense, grid).model.decoder, torch.randn(2, 11, dense.config.d_model).to(DEVICE)
    output = model(sampled(dense)["input_ids"], encoder_hidden_states=states.requires_grad_()).last_hidden_state
    nodes, pending = set(), [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [parent for parent, _ in node.next_functions]
    readers = [n for n in nodes for parent, _ in n.next_functions if getattr(parent, "variable", None) is states]
    assert len(model.layers) > 1 and len(readers) == 1


@combinations(
    grid=["1d-2", "1d-2-whole"],
    family=["bert", "t5", "bart"],
    reentrant=[False, True],
    in_soak=[("1d-2", "bert", True), ("1d-2-whole", "bert", True), ("1d-2-whole", "t5", True)],
)
def test_recomputation_with_dropout(grid, family, reentrant):
    options = {"bart": {"activation_dropout": 0.3}}.get(family, {})
    dense = small(family, **options)
    batches = [sampled(dense), sampled(dense, 3, 7)]
    plain, recomputed = twin(dense, grid).train(), twin(dense, grid).train()
    recomputed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, recomputed):
        torch.manual_seed(dist.get_rank())
        loss = sum(model(**inputs).loss for inputs in batches)
        loss.backward()
        assert len(set(from_all(loss.item()))) == 1
    largest = max(whole(p.grad).abs().max().item() for p in plain.parameters() if p.grad is not None)
    for (name, a), b in zip(recomputed.named_parameters(), plain.parameters()):
        near(a.grad, whole(b.grad), name, 1e-3 * largest)


@on_grids("1d-2-whole")
def test_a_dropout_between_a_layer_s_own_linears_differs_between_the_ranks(grid):
    dense = small("bart", activation_dropout=0.5)
    model, masks = twin(dense, grid).train(), []
    hook = tp.local_hook(lambda module, args: masks.append((args[0] == 0).tolist()))
    model.model.encoder.layers[0].fc2.register_forward_pre_hook(hook)
    model(**sampled(dense))
    first, second = from_all(masks)
    assert first != second


@on_grids("1d-2")
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_of_a_layer_that_has_parameters_of_its_own(grid, reentrant):
    dense = small("mllama")
    model = twin(dense, grid)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = sampled(dense, 3, 7)
    same_step(model.train(), dense.train(), inputs)


@on_grids("1d-2")
def test_drop_path_keeps_the_activations_whole(grid):
    with pytest.warns(UserWarning, match="drop_path draws random numbers that may be for whole samples"):
        twin(small("dinov2", drop_path_rate=0.5), grid)


@on_grids("1d-2")
def test_layer_drop_keeps_the_activations_whole(grid):
    """A dropped layer might be the one that splits them."""
    dense = small("bart", encoder_layerdrop=0.5, dropout=0.0)
    with pytest.warns(UserWarning, match="without sequence parallelism, since LayerDrop"):
        model = twin(dense, grid).train()
    inputs = sampled(dense)
    for _ in range(6):
        states = model(**inputs).encoder_last_hidden_state
        assert states.shape[:2] == inputs["input_ids"].shape and len(set(from_all(states.sum().item()))) == 1


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["bert", "t5", "dinov2"])
def test_hidden_states_and_hooks_see_whole_tensors(grid, family):
    dense = small(family)
    model, inputs, seen = twin(dense, grid), sampled(dense, 3, 7) | {"output_hidden_states": True}, ({}, {})
    outputs = [each(**inputs) for each in (model, dense)]
    for key in [key for key in outputs[1] if key.endswith("hidden_states")]:
        for actual, expected in zip(*[output[key] for output in outputs], strict=True):
            near(actual, expected, key)
    for each, log in zip((model, dense), seen):
        for name, module in each.named_modules():
            if "relative_attention_bias" not in name:
                module.register_forward_hook(lambda m, args, y, name=name, log=log: log.update({name: y}))
    same_step(model, dense, inputs)
    for name, expected in seen[1].items():
        actual, expected = (y[0] if isinstance(y, tuple) else y for y in (seen[0][name], expected))
        if torch.is_tensor(expected):
            near(actual, expected, name)


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["bert", "t5"])
def test_lora(grid, family):
    peft = pytest.importorskip("peft")
    base = small(family)
    batches = [sampled(base), sampled(base, 3, 7)]
    dense = peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False))
    two_steps(twin(dense.eval(), grid), dense, batches)


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["bert", "t5"])
def test_loading_and_saving(grid, family, tmp_path):
    dense = small(family)
    twin(dense, grid).save_pretrained(tmp_path)
    model = tp.from_pretrained(tmp_path, grid, model_class=type(dense))
    same_step(model, dense, sampled(dense))


@on_grids("1d-2")
def test_an_edited_plan_of_an_encoder_decoder(grid):
    dense = small("bart")
    edited = {pattern: entry for pattern, entry in tp.derive_plan(dense, grid).items() if ".fc" not in pattern}
    with pytest.warns(UserWarning, match="fc1"):
        same_step(twin(dense, grid, plan=edited), dense, sampled(dense))


@pytest.mark.soak
@on_grids("1d-2")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
        ("facebook/dinov2-small", "AutoModel"),
    ],
)
def test_a_published_model_trains_with_the_dense_gradients(grid, name, kind):
    kind = getattr(transformers, kind)
    dense = kind.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    model, batches = tp.from_pretrained(name, grid, model_class=kind, dtype=torch.float32), []
    for size, length in ((2, 16), (1, 9)):
        ids = torch.randint(1000, 2000, (size, length)).to(DEVICE)
        shape = {"input_features": (80, 3000), "pixel_values": (3, 224, 224)}.get(dense.main_input_name)
        batches.append({dense.main_input_name: torch.randn(size, *shape).to(DEVICE) if shape else ids})
        batches[-1] |= {} if "dinov2" in name else {"labels": ids}
    two_steps(model, dense, batches)
    if DEVICE == "cpu":
        with torch.no_grad():
            model(**batches[0])
        print(name, share := max(from_all(matmul_flops(model, batches[0]) / matmul_flops(dense, batches[0]))))
        assert share <= 0.65
