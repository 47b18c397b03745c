"""TRL's trainers generate with a stand-in for vLLM. vLLM itself does not run here."""

import pytest
import torch
import torch.distributed as dist

import fusedtp as tp

from support import from_all, on_ranks, soak
from support.post_training import dense, grids_of_two, on, stored
from support.trainers import in_one_process, isolated, noisy_reward, outcome, same_outcome, trl_trainer, with_lora
from support.vllm_stand_in import vllm_stand_in

SERVERS = {"adapter alone": {"serves_lora": True}, "transfer engine": {"version": "0.36.0"}, "old": {}}


@pytest.mark.parametrize(
    ("grid", "method", "mode", "lora", "server"),
    [
        ("1d-2", "GRPO", "server", {}, "old"),
        soak("1d-2", "GRPO", "colocate", None, "transfer engine"),
        soak("1d-2", "GRPO", "server", {}, "adapter alone"),
        soak("1d-2", "RLOO", "server", {"use_dora": True}, "transfer engine"),
        soak("1d-2", "Distillation", "colocate", None, "old"),
        soak("2d-4", "GRPO", "server", {}, "old"),
    ],
)
@isolated
def test_a_grid_with_vllm_logs_what_one_dense_process_does(grid, method, mode, lora, server, tmp_path):
    name, options = stored(tmp_path / "model"), {"use_vllm": True, "vllm_mode": mode, "max_steps": 2}
    arguments = {"teacher_model": stored(tmp_path / "teacher")} if method == "Distillation" else {}
    options |= {} if arguments else {"per_device_eval_batch_size": 8}  # so that each engine gets whole groups

    def run(convert, mixed, **more):
        with vllm_stand_in(name, **SERVERS[server]) as engine:
            torch.manual_seed(0)
            model = convert(dense(name) if lora is None else with_lora(dense(name), **lora))
            given = arguments or {"reward_funcs": noisy_reward}
            trainer = trl_trainer(method, model, tmp_path / str(mixed), options | more, mixed, **given)
            return outcome(trainer), engine.prompts, engine.ranks

    expected, all_prompts, _ = in_one_process(lambda: run(torch.nn.Module.cpu, False, use_cpu=True))
    actual, prompts, ranks = run(on(grid), True)
    same_outcome(actual, expected)
    assert sorted(prompt for each in from_all(prompts) for prompt in each) == sorted(all_prompts)
    assert bool(prompts) == (mode == "colocate" or dist.get_rank() == 0)
    assert ranks == [dist.get_rank()] * (server == "transfer engine")


@on_ranks(4)
@pytest.mark.parametrize(("mode", "lora"), [soak("server", True), soak("colocate", False)])
@isolated
def test_the_weights_are_handed_over_under_fully_shard(group, mode, lora, tmp_path):
    """The reference model runs before the policy's first pass, and the adapters must train all the same."""
    import peft

    name = stored(tmp_path / "model")
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    model = tp.from_pretrained(name, grids_of_two(group), peft_config=config)
    options = {"use_vllm": True, "vllm_mode": mode, "max_steps": 2, "beta": 0.1}
    with vllm_stand_in(name) as engine:
        logs, state = outcome(trl_trainer("GRPO", model, tmp_path, options, reward_funcs=noisy_reward))
    # The engine's log-probabilities of its completions are those that the grids compute for them.
    assert all(entry["sampling/sampling_logp_difference/max"] < 1e-5 for entry in logs[:2]) and logs[1]["kl"] > 0
    expected = peft.get_peft_model(dense(name), config) if lora else dense(name)
    expected.load_state_dict(state)
    if mode == "colocate" or group.rank() == 0:
        expected = expected.merge_and_unload() if lora else expected
        torch.testing.assert_close(engine.dense.state_dict(), expected.state_dict(), rtol=0, atol=1e-7)
