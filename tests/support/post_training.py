"""Compares a run of one of TRL's trainers on a grid with the same run of the dense model in one process."""

import contextlib
import functools
from unittest import mock

import torch

import fusedtp as tp

from support import DEVICE, models
from support.models import transformers
from support.trainers import in_one_process, noisy_reward, outcome, same_outcome, tokenizer, trl_trainer

PAD = {"pad_token_id": 0, "eos_token_id": 1}


def stored(folder, family="llama", model_class=transformers.AutoModelForCausalLM, **options):
    """Saves a tiny model with its tokenizer, and returns its name. TRL loads a reference model by that name."""
    config = models.configuration(family, **PAD | options)
    model = model_class.from_config(config, dtype=torch.float64)
    in_one_process(lambda: [bool(each.save_pretrained(folder)) for each in (model, tokenizer())])
    return str(folder)


def dense(name, model_class=transformers.AutoModelForCausalLM):
    return model_class.from_pretrained(name)


@contextlib.contextmanager
def sampling_on_the_cpu():
    """A GPU's generator would draw other tokens than those of the dense run, which is on the CPU."""
    stock = torch.multinomial
    with mock.patch("torch.multinomial", lambda p, num_samples: stock(p.cpu(), num_samples).to(p.device)):
        yield


def check(method, folder, make, sharded, **options):
    """`make(convert)` returns the model and the trainer's other arguments. It passes models through `convert`."""

    def run(convert, mixed, **more):
        torch.manual_seed(0)
        model, arguments = make(convert)
        return trl_trainer(method, model, folder / str(mixed), options | more, mixed, **arguments)

    expected = in_one_process(lambda: outcome(run(torch.nn.Module.cpu, False, use_cpu=True)))
    assert all(entry["grad_norm"] > 0 for entry in expected[0] if "grad_norm" in entry)
    with sampling_on_the_cpu():
        trainer = run(sharded, True)
        same_outcome(outcome(trainer), expected)
    return trainer


def arguments_of(method, folder):
    """The arguments that a trainer needs besides its data. The folder has any teacher or reward model."""
    if method == "Distillation":
        return {"teacher_model": str(folder / "teacher")}
    scorers = [str(path) for path in folder.glob("scorer")]
    return {"reward_funcs": [noisy_reward, *scorers]} if method in ("GRPO", "RLOO") else {}


def on(grid):
    return lambda model: tp.parallelize(model.to(DEVICE), grid)


@functools.cache
def grids_of_two(job):
    return tp.Grid(ranks=2)
