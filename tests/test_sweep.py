"""Every text decoder of Transformers that has a tensor-parallel plan. It writes the table in docs/models.md."""

import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from harness import from_all, on_grids
from harness.families import matmul_flops, same_step, small, tokens, transformers, twin, two_steps

pytestmark = [pytest.mark.soak, pytest.mark.cpu, pytest.mark.once]
PAGE, START = Path(__file__).parents[1] / "docs" / "models.md", "## The families\n"


def decoders():
    for family in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        kind = transformers.CONFIG_MAPPING[family]
        if (kind.base_model_tp_plan or kind.base_model_ep_plan) and "text_config" not in kind.sub_configs:
            yield family


def fuses(dense, grid, routed):
    dense.zero_grad()
    try:
        with warnings.catch_warnings(action="ignore"):
            model = twin(dense, grid, fused_loss=True)
    except ValueError as error:
        assert "expected fused_loss=False" in str(error)
        return False
    same_step(model, dense, tokens(3, 7) | ({"output_router_logits": True} if routed else {}), logits=False)
    return True


def outcome(dense, grid):
    """The share of the FLOPs, or None if it is refused, and what the user is told."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = twin(dense, grid)
    except ValueError as error:
        assert str(error).startswith("parallelize")
        return None, f"Refused: {str(error).split(': ', 1)[1]}"
    said = " ".join(str(each.message) for each in caught if str(each.message).startswith("parallelize"))
    routed = hasattr(dense.config, "output_router_logits") and hasattr(dense, "router_aux_loss_coef")
    two_steps(model, dense, **{"output_router_logits": True} if routed else {})
    inputs = tokens()
    share = max(from_all(matmul_flops(model, inputs) / matmul_flops(dense, inputs)))
    whole = re.search(r"on every rank: (.*?)\.( And|$)", said)
    names = [name.removeprefix("layers.*.") for name in whole[1].split(", ")] if whole else []
    names = dict.fromkeys(".".join(name.split(".")[:2]) for name in names)
    notes = [f"Whole: `{'`, `'.join(names)}`."] if whole else []
    notes += ["No fused loss."] * (not fuses(dense, grid, routed))
    return share, " ".join(notes + ["No sequence parallelism."] * ("without sequence parallelism" in said))


@on_grids("1d-2")
def test_every_decoder_is_equal_to_dense_or_refused(grid):
    results, unbuilt, wrong = {}, [], {}
    for family in decoders():
        torch.manual_seed(0)
        try:
            dense = small(family)
        except Exception:
            unbuilt.append(family)
            continue
        try:
            results[family] = outcome(dense, grid)
        except Exception as error:
            wrong[family] = repr(error)[:300]
    equal = sum(share is not None for share, _ in results.values())
    assert not wrong, wrong
    assert equal >= 0.85 * len(results) > 85, results
    if dist.get_rank() == 0:
        lines = [
            f"With Transformers {transformers.__version__}, {equal} of these {len(results)} are equal to dense.",
            f"Not tried, since no small model could be built: `{'`, `'.join(unbuilt)}`.\n",
            "| `model_type` | A rank's FLOPs | Limits |\n|---|---|---|",
            *(f"| `{name}` | {f'{share:.0%}' if share else ''} | {note} |" for name, (share, note) in results.items()),
        ]
        PAGE.write_text("\n".join([PAGE.read_text().partition(START)[0] + START, *lines, ""]))


test_every_decoder_is_equal_to_dense_or_refused.seconds = 1800
