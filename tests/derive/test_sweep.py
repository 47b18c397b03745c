"""Parallelizes every model of Transformers that reads text, images or sound, with no plan and a seed for each rank.

Each type of model is a test, so `-k whisper` runs one. A run of all of them writes results/sweep.json, from which
docs/families.py makes docs/families.md.
"""

import copy
import gc
import json
import re
import warnings

import pytest
import torch
import torch.distributed as dist

import fusedtp as tp
from fusedtp.tools.check import sample_inputs, small_models

from support import ROOT, from_all, on_grids
from support.families import (
    AUTO,
    MOST_PARAMETERS,
    TYPES,
    classes,
    configured,
    loss_of,
    matmul_flops,
    near,
    same_step,
    sampled,
    transformers,
    twin,
    two_batches,
    two_steps,
)

pytestmark = [pytest.mark.soak, pytest.mark.cpu]
RESULTS = ROOT / "results" / "sweep.json"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with one JSON file of outcomes for each type of model."""
    return tmp_path_factory.mktemp("sweep")


def is_planned_decoder(family):
    """Whether the family is a text decoder whose config has a parallel plan of Transformers' own."""
    kind = transformers.CONFIG_MAPPING[family]
    planned = (kind.base_model_tp_plan or kind.base_model_ep_plan) and "text_config" not in kind.sub_configs
    return bool(planned) and family in AUTO.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def with_fewer_heads(config):
    """Halves the language model's heads and width until at most 16 heads are left, which saves most of the time."""
    values, text = config.to_dict(), config.get_text_config(decoder=True).to_dict()
    counts, factor = {key: n for key, n in text.items() if key.endswith("heads") and type(n) is int and n > 1}, 1
    while counts["num_attention_heads"] > 16 * factor and not any(n % (2 * factor) for n in counts.values()):
        factor *= 2

    def halved(part):
        sizes = counts if part.get("model_type") == text["model_type"] else {}
        for key, value in part.items():
            if isinstance(value, dict):
                halved(value)
            elif key in sizes or (value == text["hidden_size"] and str(key).endswith("hidden_size")):
                part[key] = value // factor

    halved(values)
    return type(config).from_dict(values)


def build(family, kind, decoder):
    """Returns a dense model, two batches, and the kinds of input that the batches lack. All ranks get the same."""
    torch.manual_seed(0)
    config = configured(family)
    for name in ("is_decoder", "add_cross_attention") if decoder and family != "gpt2" else ():
        if hasattr(config, name):
            setattr(config, name, True)
    try:
        dense = small_models.small_model(with_fewer_heads(config), kind, MOST_PARAMETERS)
    except Exception:
        dense = small_models.small_model(config, kind, MOST_PARAMETERS)
    first, missing = sample_inputs.sample(dense, 2, 8)
    batches = [first, sampled(dense, 3, 7)]
    if is_planned_decoder(family):
        routed = hasattr(dense.config, "output_router_logits") and hasattr(dense, "router_aux_loss_coef")
        batches = [each | ({"output_router_logits": True} if routed else {}) for each in (first, two_batches()[1])]
    loss_of(copy.deepcopy(dense)(**copy.deepcopy(batches[1]))).backward()  # if this raises, the model is "not built"
    return dense, batches, missing


def fuses(dense, grid, inputs):
    """Returns False if the fused loss is refused. Otherwise checks one step with it against dense."""
    dense.zero_grad()
    try:
        with warnings.catch_warnings(action="ignore"):
            model = twin(dense, grid, fused_loss=True)
    except ValueError as error:
        assert "expected fused_loss=False" in str(error)
        return False
    same_step(model, dense, inputs, logits=False)
    return True


def replicas_agree_in_training(model, dense, inputs):
    """With dropout on, no dense result can be compared. But the ranks' losses and replicated gradients must agree."""
    try:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            loss_of(dense.train()(**copy.deepcopy(inputs))).backward()
    except Exception:  # in training mode, the dense model needs inputs that the sample lacks
        return
    model.zero_grad()
    (loss := loss_of(model.train()(**copy.deepcopy(inputs)))).backward()
    replicated = {
        name: p.grad.to_local()
        for name, p in model.named_parameters()
        if p.grad is not None and p.placements[0].is_replicate()
    }
    sizes = {name: gradient.norm() for name, gradient in replicated.items()} | {"the loss": loss.detach()}
    first, *others = from_all(sizes)
    for other in others:
        assert list(other) == list(first)
        for name in first:
            near(other[name], first[name], f"in training, {name}")


def outcome(family, kind, decoder, grid):
    try:
        dense, batches, missing = build(family, kind, decoder)
    except Exception as error:
        return {"result": "not built", "why": repr(error)[:200]}
    torch.manual_seed(dist.get_rank())
    model = copy.deepcopy(dense)
    with torch.no_grad():
        for parameter in model.parameters() if dist.get_rank() else ():
            parameter.copy_(torch.randn(parameter.shape))
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tp.parallelize(model, grid)
    except (ValueError, TypeError) as error:
        assert str(error).startswith("parallelize"), error
        return {"result": "refused", "why": str(error)[:200]}
    said = " ".join(str(each.message) for each in caught if str(each.message).startswith("parallelize"))
    found = {"result": "equal", "missing_inputs": missing, "warnings": said}
    found["sequence_parallel"] = "without sequence parallelism" not in said
    found["is_decoder"] = is_planned_decoder(family)
    if not is_planned_decoder(family):
        for inputs in batches:
            same_step(model, dense, inputs)
            model.zero_grad(), dense.zero_grad()
    else:
        two_steps(model, dense, batches)
        with torch.no_grad():
            model(**batches[0])  # the first call after a step compares the replicated parameters, with matmuls
        whole = re.search(r"on every rank: (.*?)\.( And|$)", said)
        names = [name.removeprefix("layers.*.") for name in whole[1].split(", ")] if whole else []
        found["runs_whole"] = list(dict.fromkeys(".".join(name.split(".")[:2]) for name in names))
        found["fused_loss"] = fuses(dense, grid, batches[1])
    found["share"] = max(from_all(matmul_flops(model, batches[0]) / matmul_flops(dense, batches[0])))
    replicas_agree_in_training(model, dense, batches[0])
    return found


@on_grids("1d-2")
@pytest.mark.parametrize("family", TYPES)
def test_a_model_is_equal_to_dense_or_refused(grid, family, folder):
    outcomes = {
        f"{family} (decoder)" if decoder else family: outcome(family, kind, decoder, grid)
        for decoder, kind in enumerate(classes(family))
    }
    if outcomes:
        gc.collect()  # a parallelized model has reference cycles, so only the collector frees it
    if dist.get_rank() == 0:
        (folder / family).write_text(json.dumps(outcomes))


@on_grids("1d-2")
def test_most_models_are_equal(grid, folder):
    """Also writes the outcomes of all the tests above to RESULTS."""
    assert sorted(path.name for path in folder.iterdir()) == TYPES, "expected every type of model to have passed"
    outcomes = {name: each for family in TYPES for name, each in json.loads((folder / family).read_text()).items()}
    if dist.get_rank() == 0:
        RESULTS.parent.mkdir(exist_ok=True)
        RESULTS.write_text(json.dumps({"transformers": transformers.__version__, "outcomes": outcomes}, indent=1))
    built = [name for name, each in outcomes.items() if each["result"] != "not built"]
    equal = [name for name in built if outcomes[name]["result"] == "equal"]
    planned = [name for name in built if name in TYPES and is_planned_decoder(name)]
    assert sum(round(outcomes[name].get("share", 1), 2) <= 0.6 for name in planned) >= 105, planned
    assert len(equal) > 350, equal
