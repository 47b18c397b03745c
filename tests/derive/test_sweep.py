"""Every model of Transformers that reads text, with no plan, and with another seed on each rank.

Each type of model is a test, so `-k "test_sweep and whisper"` runs one. A run of all of them writes the tables in
docs/models.md.
"""

import collections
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
PAGE, START = ROOT / "docs" / "models.md", "## The families\n"
AUTO = transformers.models.auto.modeling_auto
TYPES = sorted(
    {family for name, table in vars(AUTO).items() if re.fullmatch("MODEL.*_NAMES", name) for family in table}
)
MOST_PARAMETERS = 30_000_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the outcomes of each type of model."""
    return tmp_path_factory.mktemp("sweep")


def classes(family):
    """The whole model, and its decoder if that is a model of its own."""
    try:
        whole = small_models.model_class(type("Config", (), {"model_type": family}))
    except (ValueError, ImportError):
        return []
    decoder = getattr(transformers, AUTO.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family, ""), whole)
    return [whole, decoder] if decoder is not whole and decoder.config_class is whole.config_class else [whole]


def is_planned_decoder(family):
    kind = transformers.CONFIG_MAPPING[family]
    planned = (kind.base_model_tp_plan or kind.base_model_ep_plan) and "text_config" not in kind.sub_configs
    return bool(planned) and family in AUTO.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def with_fewer_heads(config):
    """Halves the heads and the width of its language model while there are over 16, which saves most of the time."""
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
    """A dense model, its batches, and the kinds of input that those lack. All come from rank 0's seed."""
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
    loss_of(copy.deepcopy(dense)(**copy.deepcopy(batches[1]))).backward()  # or it counts as not built
    return dense, batches, missing


def fuses(dense, grid, inputs):
    dense.zero_grad()
    try:
        with warnings.catch_warnings(action="ignore"):
            model = twin(dense, grid, fused_loss=True)
    except ValueError as error:
        assert "expected fused_loss=False" in str(error)
        return False
    same_step(model, dense, inputs, logits=False)
    return True


def copies_agree_in_training(model, dense, inputs):
    """Its dropout is on, so there is no dense result. But the ranks must have one loss, and equal copies."""
    try:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            loss_of(dense.train()(**copy.deepcopy(inputs))).backward()
    except Exception:  # in training it needs more than a sample has
        return
    model.zero_grad()
    (loss := loss_of(model.train()(**copy.deepcopy(inputs)))).backward()
    copies = {
        name: p.grad.to_local()
        for name, p in model.named_parameters()
        if p.grad is not None and p.placements[0].is_replicate()
    }
    sizes = {name: gradient.norm() for name, gradient in copies.items()} | {"the loss": loss.detach()}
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
    notes, found = [], {"result": "equal", "missing": missing, "said": said}
    if not is_planned_decoder(family):
        for inputs in batches:
            same_step(model, dense, inputs)
            model.zero_grad(), dense.zero_grad()
    else:
        two_steps(model, dense, batches)
        with torch.no_grad():
            model(**batches[0])  # the first call after a step compares the replicated parameters, with matmuls
        found["share"] = max(from_all(matmul_flops(model, batches[0]) / matmul_flops(dense, batches[0])))
        whole = re.search(r"on every rank: (.*?)\.( And|$)", said)
        names = [name.removeprefix("layers.*.") for name in whole[1].split(", ")] if whole else []
        names = dict.fromkeys(".".join(name.split(".")[:2]) for name in names)
        notes += [f"Whole: `{'`, `'.join(names)}`."] if whole else []
        notes += ["No fused loss."] * (not fuses(dense, grid, batches[1]))
        found["notes"] = " ".join(notes + ["No sequence parallelism."] * ("without sequence parallelism" in said))
    copies_agree_in_training(model, dense, batches[0])
    return found


@on_grids("1d-2")
@pytest.mark.parametrize("family", TYPES)
def test_a_model_is_equal_to_dense_or_refused(grid, family, folder):
    outcomes = {
        f"{family} (decoder)" if decoder else family: outcome(family, kind, decoder, grid)
        for decoder, kind in enumerate(classes(family))
    }
    if outcomes:
        gc.collect()  # a parallelized model refers to itself
    if dist.get_rank() == 0:
        (folder / family).write_text(json.dumps(outcomes))


def listed(names):
    return ", ".join(re.sub(r"^\S+", r"`\g<0>`", name) for name in names) + "."


@on_grids("1d-2")
def test_most_models_are_equal(grid, folder):
    """Also writes the tables."""
    assert sorted(path.name for path in folder.iterdir()) == TYPES, "expected every type of model to have passed"
    outcomes = {name: each for family in TYPES for name, each in json.loads((folder / family).read_text()).items()}
    names = collections.defaultdict(list)
    for name, each in outcomes.items():
        names[each["result"]].append(name)
    decoders = {name: each for name, each in outcomes.items() if "share" in each}
    planned = [name for name in names["equal"] + names["refused"] if name in TYPES and is_planned_decoder(name)]
    assert len(decoders) >= 0.85 * len(planned) > 85, planned
    assert len(names["equal"]) > 250, names
    others = [name for name in names["equal"] if name not in decoders]
    whole = [name for name in others if "without sequence parallelism" in outcomes[name]["said"]]
    lacking = [
        f"{name} ({', '.join(outcomes[name]['missing'])})" for name in names["equal"] if outcomes[name]["missing"]
    ]
    lines = [
        f"With Transformers {transformers.__version__}, {len(names['equal'])} models are equal to dense, "
        f"{len(names['refused'])} are refused, and no small model could be built of {len(names['not built'])}.\n",
        "### Text decoders whose config has a plan\n",
        "| `model_type` | A rank's FLOPs | Limits |\n|---|---|---|",
        *(f"| `{name}` | {each['share']:.0%} | {each['notes']} |" for name, each in decoders.items()),
        "\n### All others\n",
        f"**Equal to dense:** {listed(name for name in others if name not in whole)}\n",
        f"**Equal to dense, without sequence parallelism:** {listed(whole)}\n",
        f"**Equal, but these inputs could not be made up:** {listed(lacking)}\n",
        f"**Refused:** {listed(names['refused'])}\n",
        f"**Not built:** {listed(names['not built'])}",
    ]
    if dist.get_rank() == 0:
        PAGE.write_text("\n".join([PAGE.read_text().partition(START)[0] + START, *lines, ""]))
