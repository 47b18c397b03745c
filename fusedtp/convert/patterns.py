"""Matches a plan's patterns with a model's modules, and writes a derived plan as patterns."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

from torch import nn

from fusedtp import _compat
from fusedtp.plan import Column, Embed, Entry, Experts, Head, Row, Split

Matches = list[tuple[str, Entry]]  # each entry, with its module's name in the model
Names = dict[tuple[str, ...], str]  # the modules' names, by their `parts`


def parts(name: str) -> tuple[str, ...]:
    """Splits a name at its dots, and leaves out torch's wrappers for checkpointing and compiling."""
    return tuple(part for part in name.split(".") if part and part not in _compat.WRAPPED_NAMES)


def starred(name: str) -> str:
    """Replaces the indices in a name by `*`."""
    return re.sub(r"(?<=\.)\d+\b", "*", name)


def names_of(model: nn.Module) -> Names:
    return {parts(name): name for name, _ in model.named_modules(remove_duplicate=False)}  # the innermost wins


def _matching(names: Names, pattern: str) -> list[str]:
    wanted = [re.compile("|".join(map(fnmatch.translate, part.split("|")))) for part in parts(pattern)]
    return [name for key, name in names.items() if len(key) == len(wanted) and all(map(re.Pattern.match, wanted, key))]


def match(names: Names, plan: object) -> Matches:
    if not isinstance(plan, Mapping):
        raise TypeError(f"parallelize: expected plan to be a mapping or None, got {type(plan).__name__}")
    matches: Matches = []
    for pattern, listed in plan.items():
        if not (found := _matching(names, pattern)):
            examples = ", ".join(list(names.values())[1:9])
            raise ValueError(
                f"parallelize: the plan's pattern {pattern!r} matches no module. Names start with: {examples}"
            )
        for entry in listed if isinstance(listed, list | tuple) else [listed]:
            if type(entry) not in get_args(Entry):
                raise TypeError(f"parallelize: expected an entry from fusedtp.plan for {pattern!r}, got {entry!r}")
            matches += [(name, entry) for name in found]
    return matches


class DerivedPlan(dict[str, Entry | Sequence[Entry]]):
    """A plan that prints with a summary of its current entries. `shards` is the number of shards of a split weight, and
    `cause` says why the model has no sequence parallelism."""

    def __init__(self, model: nn.Module, matches: Matches, shards: int, cause: str) -> None:
        self.names, self.shards, self.cause = names_of(model), shards, cause
        self.shapes = {parts(name): parameter.shape for name, parameter in model.named_parameters()}
        groups: dict[tuple[str, Entry], list[str]] = {}  # modules with one entry whose names differ only in indices
        for name, entry in matches:
            groups.setdefault((starred(".".join(parts(name))), entry), []).append(name)
        listed: dict[str, list[Entry]] = {}
        for (wide, entry), group in groups.items():
            narrow = ".".join("|".join(dict.fromkeys(each)) for each in zip(*map(parts, group), strict=True))
            exact = [pattern for pattern in (wide, narrow) if _matching(self.names, pattern) == group]
            for pattern in exact[:1] or group:
                listed.setdefault(pattern, []).append(entry)
        super().__init__({pattern: each if len(each) > 1 else each[0] for pattern, each in listed.items()})

    def __str__(self) -> str:
        matches = match(self.names, self)
        sharded = {parts(name) for name, entry in matches if isinstance(entry, Column | Row | Embed | Head | Experts)}
        holders = {prefix for name in sharded for prefix in _prefixes(name)}
        own, replicated = 0, list[str]()
        for name, shape in self.shapes.items():
            split = len(shape) > 1 and not sharded.isdisjoint(_prefixes(name))
            own += shape.numel() // (self.shards if split else 1)
            if len(shape) > 1 and not split:  # name the largest module around it that holds nothing split
                replicated.append(starred(".".join(next(each for each in _prefixes(name) if each not in holders))))
        total = sum(shape.numel() for shape in self.shapes.values())
        cause = self.cause or ("" if any(entry == Split() for _, entry in matches) else "the plan has no Split")
        activations = f"whole, since {cause}" if cause else "split (sequence parallelism)"
        lines = [f"{pattern!r}: {entries}" for pattern, entries in self.items()]
        lines.append(f"Not split: {', '.join(dict.fromkeys(replicated)) or 'only vectors, such as those of norms'}.")
        lines.append(f"Activations between layers are {activations}.")
        lines.append(f"A rank holds about {own:,} of {total:,} parameters ({own / total:.1%}).")
        return "\n".join(lines)


def _prefixes(name: tuple[str, ...]) -> Iterable[tuple[str, ...]]:
    return (name[: count + 1] for count in range(len(name)))
