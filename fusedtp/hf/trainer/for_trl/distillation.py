"""DistillationTrainer, with its divergence computed on each rank's share of the vocabulary."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fusedtp._core.divergence import Projection, divergence
from fusedtp.grid import scheme_of
from fusedtp.hf import compat
from fusedtp.hf.trainer.for_trl.sampling import Sampling
from fusedtp.nn.classifier import VocabClassifier
from fusedtp.nn.module import GridModule


class Distilling(Sampling):
    REBOUND: ClassVar[dict[str, str]] = Sampling.REBOUND | {compat.DIVERGENCE_LOSS: "_diverging_on_shards"}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._check_head("student", self.model)
        for teacher in self.teacher_models.values():
            if any(isinstance(module, GridModule) for module in teacher.modules()):
                self._check_head("teacher", teacher)
            if isinstance(teacher, FSDPModule):  # TRL reads the head's weight after the teacher's forward pass
                teacher.set_reshard_after_forward(False, recurse=False)
            if len(self.teacher_models) > 1 and any(isinstance(module, FSDPModule) for module in teacher.modules()):
                raise ValueError(
                    "DistillationTrainer: with several teachers, expected none under fully_shard, since a grid calls "
                    "only the teachers that its batch names. Make each with fusedtp.parallelize alone."
                )

    def _check_head(self, whose: str, model: Any) -> None:
        op, head, ours = "DistillationTrainer", model.get_output_embeddings(), scheme_of(self.grid)
        if not isinstance(head, VocabClassifier):
            raise ValueError(
                f"{op}: expected the {whose}'s head to be split over the vocabulary, got a {type(head).__name__}. A "
                "head stays whole if PEFT wraps it, or wraps a table that is tied to it."
            )
        if (head.scheme.mesh, head.scheme.column_weight) != (ours.mesh, ours.column_weight):
            raise ValueError(f"{op}: expected a teacher that is dense or on the student's {self.grid}, got {head.grid}")

    def _diverging_on_shards(self, stock: Any) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
        """TRL's function takes the two models' last hidden states and heads, and would gather the heads' weights."""

        def loss(
            student: Tensor,
            teacher: Tensor,
            student_weight: nn.Parameter,
            teacher_weight: nn.Parameter,
            mask: Tensor,
            beta: float,
            *,
            num_items_in_batch: Tensor | int,
            temperature: float,
            vocab_size: int | None,
            **heads: Any,
        ) -> tuple[Tensor, Tensor, Tensor]:
            def projection(whose: str, hidden: Tensor, weight: Tensor) -> Projection:
                names = ("lm_head_bias", "logit_scale", "final_logit_softcapping")
                bias, scale, cap = (heads.pop(f"{whose}_{name}") for name in names)
                return Projection(hidden[counted], weight, bias, scale / temperature, cap and cap / temperature)

            counted = mask != 0
            pair = projection("student", student, student_weight), projection("teacher", teacher, teacher_weight)
            if heads:
                raise TypeError(f"DistillationTrainer: expected TRL's loss to have no options {sorted(heads)}")
            total, entropy = divergence("DistillationTrainer", scheme_of(self.grid), *pair, beta, vocab_size)
            return total.float() / num_items_in_batch, entropy.float(), counted.sum()

        return loss
