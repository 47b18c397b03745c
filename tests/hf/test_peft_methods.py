"""DoRA, prompts and trainable tokens on a parallelized model, and what happens with PEFT's other methods."""

import copy
import dataclasses
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.utils._python_dispatch import TorchDispatchMode

import fusedtp as tp
from fusedtp.hf.adapters import support

from support import DEVICE, backward_both, on_grids, on_ranks, raises_everywhere, same, same_gradients, soak, whole
from support.adapters import (
    EVEN,
    adapted,
    lora,
    on_both,
    peft,
    perturbed,
    same_logits,
    same_state,
    same_steps,
    sharded_twins,
)
from support.models import batch, in_full_precision, tiny, train_together, twins
from support.trainers import in_one_process, isolated, outcome, same_outcome, trainer_for, trl_trainer

load_file = pytest.importorskip("safetensors.torch").load_file

GRIDS = ["1d-2", "1d-3", "1d-2-whole", "2d-4", "3d-1x2x2", "3d-2x3x1", "2.5d-2x2x2", "one"]
BIASES = {"attention_bias": True, "mlp_bias": True}
PROMPT = {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}
TOKENS = [36, 0, 5, 19]  # the last row, the padding's, and rows of every rank


def cases(kinds, in_ci):
    """Each kind on every grid. CI takes the pairs in `in_ci`, and `make soak` the others on the usual grids."""
    usual = [(grid, kind) for grid in GRIDS for kind in kinds if grid in GRIDS[:5] or kind == next(iter(kinds))]
    return pytest.mark.parametrize(("grid", "kind"), [case if case in in_ci else soak(*case) for case in usual])


def saves_as_dense(model, dense, folder):
    model.save_pretrained(folder / "ours")
    if dist.get_rank() == 0:
        dense.save_pretrained(folder / "dense")
    dist.barrier()
    ours, theirs = (load_file(folder / each / "adapter_model.safetensors") for each in ("ours", "dense"))
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)


def generates_as_dense(model, dense):
    options = {"input_ids": batch(3, 4)["input_ids"], "max_new_tokens": 4, "do_sample": False}
    options |= {"attention_mask": torch.ones(3, 4, dtype=torch.long).to(DEVICE), "return_dict_in_generate": True}
    ours, theirs = (each.generate(**options, output_logits=True) for each in (model, dense))
    assert ours.sequences.equal(theirs.sequences)
    same(torch.stack(ours.logits), torch.stack(theirs.logits), 1e-6)  # `generate` returns float32


def same_fused_steps(model, dense):
    for inputs in (batch(), batch(3, 5, padded=True)):
        model.zero_grad(), dense.zero_grad()
        ours, theirs = model(**inputs), dense(**inputs)
        assert ours.logits is None
        same(ours.loss, theirs.loss, 1e-6)
        ours.loss.backward(), theirs.loss.backward()
        same_gradients(model, dense, 1e-6)  # Transformers' loss is float32


# DoRA

DORA = {
    "llama": lambda: adapted(lora(use_dora=True, bias="all"), **BIASES),
    "gpt2": lambda: adapted(lora(use_dora=True, fan_in_fan_out=True), "gpt2"),
    "phi3": lambda: adapted(lora(use_dora=True, r=1), "phi3"),  # fused projections
    "tables": lambda: adapted(lora(["embed_tokens", "lm_head", "k_proj"], use_dora=True), "mistral"),
}


@cases(DORA, [("1d-2", "llama"), ("1d-2-whole", "gpt2")])
def test_dora(grid, kind, tmp_path):
    models = twins(perturbed(DORA[kind]()), grid)
    train_together(*models, [batch(), batch(3, 5, padded=True)])
    saves_as_dense(*models, tmp_path)
    for method in ("merge_adapter", "unmerge_adapter"):
        for each in models:
            getattr(each, method)()
        same_state(*models, 1e-9)
        same_logits(*models)
    same_steps(*models)
    same_state(*[model.merge_and_unload() for model in models], 1e-9)


@on_grids("1d-2", soak("1d-2-whole"), soak("3d-1x2x2"))
def test_dora_with_dropout(grid):
    """DoRA then runs the linear again on the dropout's result. Here that is a multiple of the input, on both sides."""
    models = twins(perturbed(adapted(lora(use_dora=True, lora_dropout=0.5, bias="all"), **BIASES)), grid)
    for model in models:
        for name, module in model.train().named_modules():
            if name.endswith("lora_dropout.default"):
                module.p = 0.0
                module.register_forward_hook(tp.local_hook(lambda module, args, output: 1.5 * output))
    same_steps(*models)


class Shapes(TorchDispatchMode):
    """Records the shapes of all plain results."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen |= {tuple(result.shape)} if type(result) is torch.Tensor else set()
        return result


@on_grids("1d-2")
def test_dora_makes_no_tensor_as_large_as_a_weight(grid):
    sizes = {"heads": 8, "kv_heads": 8, "intermediate_size": 32}
    largest = []
    for model in twins(adapted(lora(use_dora=True, r=2), sizes=sizes), grid):
        with Shapes() as shapes:
            model(**batch(1, 2)).loss.backward()
        largest.append(max(math.prod(shape) for shape in shapes.seen if len(shape) > 1 and 37 not in shape))
    assert largest[0] < 32 * 32 <= largest[1]


@pytest.mark.soak
@on_ranks(4)
def test_dora_under_fully_shard(group, tmp_path):
    models = sharded_twins(group, perturbed(adapted(lora(use_dora=True), sizes=EVEN, **BIASES)))
    models[0].gradient_checkpointing_enable({"use_reentrant": False})
    train_together(models[0].train(), models[1], [batch(), batch()])
    saves_as_dense(*models, tmp_path)
    same_state(*[model.merge_and_unload() for model in models], 1e-9)


# Prompts and prefixes

PROMPTS = {
    "prefix": lambda: peft.PrefixTuningConfig(**PROMPT),
    "prompt": lambda: peft.PromptTuningConfig(**PROMPT, prompt_tuning_init="SAMPLE_VOCAB"),
    "projected prefix": lambda: peft.PrefixTuningConfig(**PROMPT, prefix_projection=True, encoder_hidden_size=5),
    "p-tuning": lambda: peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=5),
    "lstm": lambda: peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=5, encoder_reparameterization_type="LSTM"),
}


@cases(PROMPTS, [("1d-2", "prefix"), ("1d-2", "prompt")])
def test_prompts(grid, kind, tmp_path):
    dense = adapted(PROMPTS[kind]())
    models = twins(dense, grid)
    train_together(*models, [batch(), batch(3, 4, padded=True)])
    generates_as_dense(*models)
    saves_as_dense(*models, tmp_path)
    with models[0].disable_adapter(), models[1].disable_adapter():
        same_logits(*models)
    on_both(models, lambda model: model.load_adapter(tmp_path / "ours", "loaded", torch_device="cpu"))
    on_both(models, lambda model: model.add_adapter("added", PROMPTS[kind]()))
    on_both(models, lambda model: model.double().set_adapter("loaded"))
    same_state(*models, 1e-9)
    generates_as_dense(*models)
    on_both(models, lambda model: model.set_adapter("added"))
    same_steps(*models)
    dense = adapted(PROMPTS[kind]())
    same_fused_steps(*twins(dense, grid, fused_loss=True))


@pytest.mark.soak
@on_grids("1d-2", "1d-3")
@pytest.mark.parametrize("family", ["gpt2", "phi3", "mistral", "gemma3_text", "gpt_neox"])
@pytest.mark.parametrize("kind", ["prefix", "prompt"])
def test_prompts_of_other_families(grid, family, kind):
    model, dense = twins(adapted(PROMPTS[kind](), family, {"heads": 6, "kv_heads": 6 if "gpt" in family else 2}), grid)
    inputs = batch(3, 4, padded=True)
    for each in (model, dense):
        each(**inputs).loss.backward()
    same_gradients(model, dense, 1e-5)  # Gemma's norms compute in float32


@pytest.mark.soak
@on_ranks(4)
@pytest.mark.parametrize("kind", ["prompt", "projected prefix"])
def test_prompts_under_fully_shard(group, kind, tmp_path):
    models = sharded_twins(group, adapted(PROMPTS[kind](), sizes=EVEN))
    register_fsdp_forward_method(models[0], "generate")
    train_together(*models, [batch(), batch()])
    saves_as_dense(*models, tmp_path)
    generates_as_dense(*models)
    on_both(models, lambda model: model.load_adapter(tmp_path / "ours", "loaded", torch_device="cpu"))
    on_both(models, lambda model: model.set_adapter("loaded"))
    generates_as_dense(*models)


# Trainable tokens

TABLES = {
    "tied": lambda: adapted(lora(["q_proj"], trainable_token_indices=TOKENS)),
    "untied": lambda: adapted(lora(trainable_token_indices={"embed_tokens": TOKENS, "lm_head": [2, 7]}), "mistral"),
    "embedding": lambda: adapted(lora(["q_proj"], trainable_token_indices=[2]), "mistral"),
    "alone": lambda: adapted(peft.TrainableTokensConfig(token_indices=TOKENS, task_type="CAUSAL_LM")),
    "gpt2": lambda: adapted(lora(["c_fc"], trainable_token_indices={"wte": TOKENS}, fan_in_fan_out=True), "gpt2"),
}


@cases(TABLES, [("1d-2", "tied"), ("1d-2-whole", "untied")])
def test_trainable_tokens(grid, kind, tmp_path):
    models = model, dense = twins(perturbed(TABLES[kind]()), grid)
    table = next(p for p in model.get_input_embeddings().parameters() if len(p) == 37)
    assert table.to_local().numel() < table.numel() or dist.get_world_size() == 1
    train_together(*models, [batch(), batch(3, 5, padded=True)])
    same(model.get_output_embeddings().weight, dense.get_output_embeddings().weight, 1e-9)
    same_fused_steps(*twins(perturbed(TABLES[kind]()), grid, fused_loss=True))
    generates_as_dense(*models)
    saves_as_dense(*models, tmp_path)
    with model.disable_adapter(), dense.disable_adapter():
        same_logits(*models)
    for method in ("merge_adapter", "unmerge_adapter"):
        for each in models:
            getattr(each, method)()
        same_state(*models, 1e-9)
    models = [each.merge_and_unload() for each in models]
    same_state(*models, 1e-9)
    same_logits(*models)


@pytest.mark.soak
@on_grids("1d-2")
def test_trainable_tokens_of_tables_that_stay_whole(grid):
    config = lora(["q_proj"], trainable_token_indices=TOKENS, modules_to_save=["lm_head"])
    same_steps(*twins(perturbed(adapted(config, "mistral")), grid))


@pytest.mark.soak
@on_ranks(4)
@pytest.mark.parametrize("fused", [False, True])
def test_trainable_tokens_under_fully_shard(group, fused, tmp_path):
    dense = perturbed(adapted(lora(["q_proj"], trainable_token_indices=TOKENS), sizes=EVEN))
    models = sharded_twins(group, dense, fused_loss=fused)
    (same_fused_steps if fused else same_steps)(*models)
    saves_as_dense(*models, tmp_path)
    same_state(*[model.merge_and_unload() for model in models], 1e-9)


# The other methods, and the variants of LoRA

# What a method needs to adapt a tiny model.
OPTIONS = {
    "ADALORA": {"total_step": 9, "r": 8},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 4},
    "FOURIERFT": {"n_frequency": 9},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm", "norm"]},
    "OFT": {"oft_block_size": 0},
    "P_TUNING": {"encoder_hidden_size": 4},
    "ROAD": {"group_size": 4},
    "TRAINABLE_TOKENS": {"target_modules": None, "token_indices": [1]},
    "VBLORA": {"vector_length": 4, "num_vectors": 5},
    "WAVEFT": {"n_frequency": 9},
}
SQUARE = {"heads": 4, "kv_heads": 2, "intermediate_size": 16}


def config_of(method):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    usual = {"task_type": "CAUSAL_LM", "target_modules": ["v_proj", "down_proj"], "num_virtual_tokens": 3, "r": 2}
    fields = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in usual.items() if name in fields} | OPTIONS.get(method, {}))


def is_refused(model, grid, name):
    with pytest.raises(ValueError, match=name) as caught:
        tp.parallelize(model, grid)
    assert "plan" not in str(caught.value)


@pytest.mark.soak
@on_grids("1d-2", "1d-2-whole")
@pytest.mark.parametrize("method", [each.value for each in peft.PEFT_TYPE_TO_CONFIG_MAPPING])
def test_every_method_works_or_is_refused_by_name(grid, method):
    if method not in support.SPLIT_METHODS + support.WHOLE_METHODS:
        model = adapted(lora())  # several of these need more packages or files, and the refusal reads only the config
        model.peft_config["default"].peft_type = peft.PeftType(method)
        return is_refused(model, grid, method)
    models = twins(perturbed(adapted(config_of(method), sizes=SQUARE)), grid)
    for inputs in (batch(), batch(3, 5, padded=True)):
        tasks = {"task_ids": torch.zeros_like(inputs["input_ids"][:, 0])} if method.startswith("MULTITASK") else {}
        outputs = [model(**inputs | tasks) for model in models]
        same(outputs[0].loss, outputs[1].loss, 1e-6)
        backward_both(outputs[0].logits, outputs[1].logits)
        same_gradients(*models, 1e-5 if method == "FOURIERFT" else 1e-9)  # its transform is in float32
    assert any(parameter.grad is not None for parameter in models[0].parameters())


@on_grids("1d-2")
def test_refusals_name_the_method(grid):
    is_refused(adapted(config_of("ADALORA")), grid, "got ADALORA")
    is_refused(adapted(lora(["q_proj"], alora_invocation_tokens=[3])), grid, "alora_invocation_tokens")
    is_refused(adapted(lora(["embed_tokens"], ensure_weight_tying=True)), grid, "ensure_weight_tying")
    is_refused(adapted(lora(["q_proj"], trainable_token_indices=[-1])), grid, r"from 0 to 36, got \[-1\]")
    is_refused(adapted(lora(["q_proj"], trainable_token_indices={"up_proj": [1]})), grid, "trainable tokens.*up_proj")
    model = tp.parallelize(tiny("llama"), grid)
    raises_everywhere(ValueError, "IA3, which must be added before", lambda: model.add_adapter(config_of("IA3")))


@on_grids(soak("2d-4"))
def test_methods_on_whole_weights_need_a_1d_grid(grid):
    is_refused(adapted(config_of("IA3")), grid, r"IA3, which needs Grid\('1d'\)")


def test_every_variant_of_lora_but_dora_is_refused_by_name():
    for field in dataclasses.fields(peft.LoraConfig):
        if field.metadata.get("is_lora_variant") and field.name != "use_dora":
            setattr(config := lora(), field.name, True)
            with pytest.raises(ValueError, match=field.name):
                support.check_added("add_adapter", [config])


LORA_OPTIONS = {
    **{start: {"init_lora_weights": start} for start in ("gaussian", "pissa", "olora", "orthogonal", "mica", "nora")},
    "rslora": {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"o_proj": 3}},
    "repeated layers": {"layer_replication": [[0, 2], [1, 2]]},
    "saved norms": {"modules_to_save": ["input_layernorm", "norm"]},
    "saved tables": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}


@pytest.mark.soak
@on_grids("1d-2")
@pytest.mark.parametrize("name", LORA_OPTIONS)
def test_the_options_of_lora(grid, name):
    dense = peft.get_peft_model(in_full_precision(tiny("llama")).float(), lora(**LORA_OPTIONS[name]))  # PiSSA's dtype
    same_steps(*twins(perturbed(dense.double()), grid))


@on_grids("1d-2")
def test_libraries_that_would_find_no_linears_are_refused(grid):
    quantization, float8 = pytest.importorskip("torchao.quantization"), pytest.importorskip("torchao.float8")
    model, dense = twins(tiny("llama"), grid)
    for match, call in [
        ("get_peft_model.*before parallelize", lambda: peft.get_peft_model(model, lora())),
        ("get_peft_model.*before parallelize", lambda: peft.get_peft_model(model, PROMPTS["prompt"]())),
        ("torchao: expected a dense", lambda: quantization.quantize_(model, quantization.Int8WeightOnlyConfig())),
        ("torchao: expected a dense", lambda: float8.convert_to_float8_training(model.model)),
    ]:
        raises_everywhere(ValueError, match, call)
    same_steps(model, dense)


# With Trainer


@pytest.mark.soak
@on_ranks(2, 4)
@pytest.mark.parametrize("kind", ["projected prefix", "prompt", "dora"])
@isolated
def test_trainer_saves_what_it_has_trained(group, kind, tmp_path):
    config = PROMPTS[kind]() if kind in PROMPTS else lora(use_dora=True, trainable_token_indices=TOKENS)
    dense = adapted(config, sizes=EVEN)
    model = (twins(dense, tp.Grid("1d")) if group.size() == 2 else sharded_twins(group, dense))[0]
    trainer_for(model, tmp_path, max_steps=2, save_strategy="steps", save_steps=2).train()
    before = copy.deepcopy(peft.get_peft_model_state_dict(dense))
    dense.load_state_dict({key: whole(value) for key, value in model.state_dict().items()})
    stored = load_file(tmp_path / "checkpoint-2" / "adapter_model.safetensors")
    torch.testing.assert_close(stored, peft.get_peft_model_state_dict(dense), check_device=False)
    assert not any(value.equal(before[key].cpu()) for key, value in stored.items())


@pytest.mark.soak
@on_grids("1d-2")
@isolated
def test_trl_scores_trainable_tokens_on_the_shards(grid, tmp_path):
    pytest.importorskip("trl")
    model, dense = twins(perturbed(TABLES["tied"]()), grid)
    dense.get_output_embeddings().bias = None  # TRL's own forward reads it, and PEFT's wrapper has none
    options = {"use_cpu": True}
    expected = in_one_process(lambda: outcome(trl_trainer("SFT", dense.cpu(), tmp_path / "dense", options, False)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*gather.* the head's weight")
        same_outcome(outcome(trl_trainer("SFT", model, tmp_path / "ours", {})), expected)
