"""Every private name of Transformers' Trainer that we use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class TrainerSteps:
    """Gives plain names to the private steps of Trainer that the mixin replaces. `stock` is Trainer's own step."""

    write_model: Callable[[str | None, Callable[..., None]], None]
    write_checkpoint: Callable[[str, Callable[[], None]], None]
    write_own_file: Callable[..., None]
    write_training_state: Callable[[str], None]
    check_checkpoint: Callable[[str], None]
    read_training_state: Callable[[str], None]
    read_best_model: Callable[[], None]
    log_evaluate_and_save: Callable[[Callable[[], None], bool], None]
    evaluate_in_training: Callable[[Callable[[], Any]], Any]

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        stock = super()._maybe_log_save_evaluate  # type: ignore[misc]
        unlogged = self.state.global_step > self._globalstep_last_logged  # type: ignore[attr-defined]
        self.log_evaluate_and_save(lambda: stock(*args, **kwargs), unlogged)

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        stock = super()._evaluate  # type: ignore[misc]
        return self.evaluate_in_training(lambda: stock(*args, **kwargs))

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        self.write_model(output_dir, super()._save)  # type: ignore[misc]

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        stock, run = super()._save_checkpoint, self._get_output_dir(trial)  # type: ignore[misc, attr-defined]
        self.write_checkpoint(run, lambda: stock(model, trial, *args, **kwargs))

    def _save_scaler(self, output_dir: str) -> None:
        self.write_own_file(super()._save_scaler, output_dir)  # type: ignore[misc]

    def _save_rng_state(self, output_dir: str) -> None:
        self.write_own_file(super()._save_rng_state, output_dir)  # type: ignore[misc]

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.write_training_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self.check_checkpoint(resume_from_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        self.read_training_state(checkpoint)

    def _load_best_model(self) -> None:
        self.read_best_model()

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """It is on its grid's device already."""
