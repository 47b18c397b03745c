"""Writes families.md from the results of tests/derive/test_sweep.py: python docs/families.py [RESULTS]"""

from __future__ import annotations

import argparse
import json
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parents[1] / "results" / "sweep.json"
# On 2 ranks, a rank does this share of the work when four fifths of the work are split and the rest is replicated.
SERVED_SHARE = 0.6
OTHER_SHARE = 0.65  # other models have more work outside their layers, such as heads and projections of patches

PAGE = """\
# Model families

Look up your model by the `model_type` in its `config.json`. To try a config of your own, run `python -m fusedtp check
--model config.json`.

A test builds a small model of each type in Transformers {version} that reads text, images or sound, and gives it to
`tp.parallelize` with no plan, on 2 ranks. A model's *share* is the part of its matmul FLOPs that the busier rank
does. A perfect split gives 50%, and no split gives 100%. A family of text decoders counts as *served* if it equals
the dense model and its share is at most {limit:.0%}, which means that at least four fifths of its work are split. By
that measure, **{served} families are served**.

| Outcome | Models |
|---|---|
| Served | {served} |
| Text decoders that equal the dense model, with a larger share | {unserved} |
| Other models that equal the dense model, with a share of at most {other_limit:.0%} | {others_split} |
| Other models that equal the dense model, with a larger share | {others_unsplit} |
| Refused with an error | {refused} |
| Not tested, because no small model could be built | {not_built} |

## Families with a limit

These are text decoders. A module that *runs whole* is computed in full by every rank. *No sequence parallelism* means
that every rank holds all the tokens between the layers. *No fused loss* means that `fused_loss=True` is refused.

| `model_type` | Share | Served | Runs whole | Other limits |
|---|---|---|---|---|
{rows}

## All other families

{lists}

## Method

```sh
make soak ARGS=tests/derive/test_sweep.py   # about 25 minutes on 2 cores; writes results/sweep.json
python docs/families.py                     # writes this page from that file
```

To try one type of model, add `-k whisper` to `ARGS`. Such a run writes no results.

The test shrinks each default config, as `check --model` does, to at most 30 million parameters, with random norms,
biases and gates. Where it can, it halves the heads until there are at most 16. It also tries each decoder that is a
model of its own, such as `BartForCausalLM`, and this page marks those with "(decoder)". `SETTINGS` in
`tests/support/families.py` sets the sizes that a few configs lack or that do not shrink.

The 2 ranks run on CPUs, and start with different seeds and different weights. The test compares outputs and gradients
with the dense model's on two padded batches, of which the second does not divide between the ranks. A third batch
runs with dropout, and the ranks' losses and replicated gradients must then agree.

The share covers the small model's forward and backward pass, so a model of full size can differ. *Text decoders* are
those whose config has a tensor-parallel or expert-parallel plan of Transformers' own. They also take an optimizer
step after each of the first two batches, and run one batch with the fused loss, unless that is refused.
"""


def is_served(outcome: dict[str, Any]) -> bool:
    return round(outcome["share"], 2) <= SERVED_SHARE


def has_limit(outcome: dict[str, Any]) -> bool:
    return bool(outcome["runs_whole"] or other_limits(outcome)) or not is_served(outcome)


def other_limits(outcome: dict[str, Any]) -> str:
    limits = {"fused_loss": "No fused loss.", "sequence_parallel": "No sequence parallelism."}
    return " ".join(text for feature, text in limits.items() if not outcome[feature])


def listed(names: Iterable[str]) -> str:
    """Sets the first word of each name as code, which leaves a remark such as "(decoder)" as text."""
    return ", ".join(re.sub(r"^\S+", r"`\g<0>`", name) for name in names)


def row(name: str, outcome: dict[str, Any]) -> str:
    served = "yes" if is_served(outcome) else "no"
    cells = f"`{name}`", f"{outcome['share']:.0%}", served, listed(outcome["runs_whole"]), other_limits(outcome)
    return f"| {' | '.join(cells)} |"


def paragraph(title: str, names: Iterable[str]) -> str:
    return textwrap.fill(f"**{title}:** {listed(names)}.", 125, break_on_hyphens=False)


def page(version: str, outcomes: dict[str, dict[str, Any]]) -> str:
    equal = {name: each for name, each in outcomes.items() if each["result"] == "equal"}
    refused = [name for name, each in outcomes.items() if each["result"] == "refused"]
    not_built = [name for name, each in outcomes.items() if each["result"] == "not built"]
    measured = {name: each for name, each in equal.items() if each["is_decoder"]}
    others = {name: each for name, each in equal.items() if name not in measured}
    split = [name for name, each in others.items() if round(each["share"], 2) <= OTHER_SHARE]
    served = [name for name, each in measured.items() if is_served(each)]
    lists = {
        "Served, with no limit": [name for name in served if not has_limit(equal[name])],
        f"Other models with a share of at most {OTHER_SHARE:.0%}": split,
        "Other models with a larger share": [f"{n} ({others[n]['share']:.0%})" for n in others if n not in split],
        "Of the other models, these have no sequence parallelism": [
            name for name, each in others.items() if not each["sequence_parallel"]
        ],
        "Of the equal models, these were tested without the inputs in brackets, which could not be made up": [
            f"{name} ({', '.join(each['missing_inputs'])})" for name, each in equal.items() if each["missing_inputs"]
        ],
        "Refused": refused,
        "Not tested": not_built,
    }
    return PAGE.format(
        version=version,
        limit=SERVED_SHARE,
        served=len(served),
        unserved=len(measured) - len(served),
        other_limit=OTHER_SHARE,
        others_split=len(split),
        others_unsplit=len(others) - len(split),
        refused=len(refused),
        not_built=len(not_built),
        rows="\n".join(row(name, each) for name, each in measured.items() if has_limit(each)),
        lists="\n\n".join(paragraph(title, names) for title, names in lists.items() if names),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS)
    path = parser.parse_args().results
    if not path.exists():
        parser.error(f"{path} does not exist. `make soak ARGS=tests/derive/test_sweep.py` writes {RESULTS}.")
    results = json.loads(path.read_text())
    Path(__file__).with_name("families.md").write_text(page(results["transformers"], results["outcomes"]))


if __name__ == "__main__":
    main()
