"""`generate` on a grid: the model's own method, with every rank taking the same decisions."""

from __future__ import annotations

from typing import Any, NoReturn

from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import GridWrapper
from fusedtp.hf import compat
from fusedtp.nn.classifier import in_mode


def _refuse_beams(*args: Any) -> NoReturn:
    raise ValueError(
        "generate: beam search reorders the batch, and this grid splits the KV cache by batch. "
        "Expected num_beams=1, use_cache=False or a 1d grid."
    )


def _no_cache_shape() -> None:
    """Makes a static cache take its shapes from the first key tensors, since the config counts all ranks' heads."""


def _drop_early_allocation(cache: Any) -> None:
    """Makes an unused static cache allocate again at its first keys, since `early_initialization` was given the dense
    number of heads. A cache that has served before keeps its memory."""
    if not getattr(cache, "fusedtp_served", False):
        for layer in getattr(cache, "layers", ()):
            if getattr(layer, "supports_early_init", False) and layer.is_initialized and layer.get_seq_length() == 0:
                layer.is_initialized = False
    cache.fusedtp_served = True


class _Criteria(GridWrapper):
    """Makes a sequence end when it is done on any rank. The ranks might otherwise disagree, since a criterion may read
    a clock, or be on one rank alone."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from transformers import StoppingCriteriaList

        class AgreeingCriteria(StoppingCriteriaList):
            def __call__(self, *args: Any, **kwargs: Any) -> Any:
                done = super().__call__(*args, **kwargs)
                return self.comm.all_reduce(done.float(), self.comm.topology.names) > 0

        criteria = AgreeingCriteria(self.__wrapped__(*args, **kwargs))
        criteria.comm = self.scheme.comm
        return criteria


class Generate(GridWrapper):
    """`generate` with whole logits and with rank 0's generators, so that every rank samples the same tokens."""

    def __init__(self, model: Any, scheme: Scheme) -> None:
        super().__init__(scheme, model, "generate")
        setattr(model, compat.STATIC_CACHE_SHAPE, _no_cache_shape)
        if scheme.comm.name and hasattr(model, compat.STOPPING_CRITERIA):
            _Criteria(scheme, model, compat.STOPPING_CRITERIA)
        if scheme.inner.batch:
            setattr(model, compat.REORDER_CACHE, _refuse_beams)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for cache in kwargs.values():
            if isinstance(cache, compat.cache()):
                _drop_early_allocation(cache)
        self.scheme.random.share("generate")
        with in_mode(self.module, gathers=True), self.scheme.comparisons.one_call():
            result = self.proceed(args, kwargs)
        self.scheme.comparisons.settle()
        return result
