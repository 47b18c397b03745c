"""Reads the tuning file into records for the C++ code. A field's name is its JSON key, so it must not change."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fusedtp.native import C
from fusedtp.native.hardware import hardware
from fusedtp.native.json_files import read_json

FORMAT = 4
DTYPES = ("float64", "float32", "bfloat16", "float16")

# The values that fields may have, by name. Any other integer must be positive, and any other float 0 or more.
_WORDS = {"schedule": tuple(C.Schedule.__members__), "form": tuple(C.Form.__members__), "dtype": DTYPES}
_RANGES = {"pieces": (0, C.MOST_PIECES), "streams": (1, 2), "nccl_window_bytes": (0, 1 << 40)}
_RANGES |= dict.fromkeys(("multiprocessors", "nccl_multiprocessors", "nccl_max_ctas", "carve_out"), (0, 1 << 16))
_RATES = ("flops", "bandwidth", "inside", "between")  # these must be 1 or more


class _Record:
    """The base of the file's records. Making a record checks each of its fields by the field's declared type."""

    def __post_init__(self) -> None:
        for name, kind in type(self).__annotations__.items():  # `kind` is the annotation's text
            value = getattr(self, name)
            if name in _WORDS:
                self._expect(name, value in _WORDS[name], f"one of {', '.join(_WORDS[name])}")
            elif kind in ("str", "bool"):
                self._expect(name, type(value).__name__ == kind, f"a {kind}")
            elif kind == "int":
                least, most = _RANGES.get(name, (1, 1 << 40))
                self._expect(name, type(value) is int and least <= value <= most, f"an integer from {least} to {most}")
            elif kind == "float" or (kind == "float | None" and value is not None):
                least = 1 if name in _RATES else 0
                valid = type(value) in (int, float) and least <= value < 1e30
                self._expect(name, valid, f"a number of {least} or more")

    def _expect(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise ValueError(f"expected {name} to be {expected}, got {getattr(self, name)!r}")


@dataclass(frozen=True)
class Collective(_Record):
    """The speed of one of NCCL's collectives: its fixed cost in seconds, and the bytes a second that a rank sends."""

    latency: float
    bandwidth: float

    def native(self) -> Any:
        return C.Fit(1e6 * self.latency, 1e6 * self.latency, 1e-9 * self.bandwidth)


@dataclass(frozen=True)
class Collectives:
    """The speeds of NCCL's collectives. The fields must keep the order that csrc/cost/nccl_fits.h has."""

    all_gather: Collective
    reduce_scatter: Collective
    all_to_all: Collective
    all_reduce: Collective


@dataclass(frozen=True)
class Machine(_Record):
    """The measured speeds of one rank's matmuls and links. csrc/cost/machine.h explains each field."""

    flops: float
    bandwidth: float
    latency: float
    launch: float
    idle_rows: float
    handling: float
    streaming: float
    pair_bandwidth: float = 0
    memory: float = 0
    multiprocessors: int = 0
    nccl_multiprocessors: int = 0
    host: float = 0
    collectives: Collectives | None = None

    def native(self) -> Any:
        machine = C.Machine(**{name: value for name, value in vars(self).items() if name != "collectives"})
        if self.collectives:
            machine.collectives = [each.native() for each in vars(self.collectives).values()]
        return machine


@dataclass(frozen=True)
class Nodes(_Record):
    """The ranks on a node, and a rank's bytes a second inside its node and between nodes while all ranks send."""

    ranks_each: int
    inside: float | None  # None if the measuring job did not use such a link
    between: float | None


@dataclass(frozen=True)
class Problem(_Record):
    """The sizes of one matmul with its collective. csrc/cost/cost_model.h explains each field."""

    schedule: str
    ranks: int
    tokens: int
    travelling: int
    staying: int
    feeders: int = 1

    @classmethod
    def of(cls, native: Any) -> Problem:
        return cls(native.schedule.name, *[getattr(native, field.name) for field in dataclasses.fields(cls)[1:]])

    def native(self, element_size: int) -> Any:
        return C.Problem(**vars(self) | {"schedule": C.Schedule.__members__[self.schedule]}, element_size=element_size)


@dataclass(frozen=True)
class Choice(_Record):
    """The schedule to run for a problem: its form, and into how many pieces a shard is cut for pipelining."""

    problem: Problem
    pieces: int
    form: str
    streams: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._expect("form", (self.form == "whole") == (self.pieces == 0), "whole for 0 pieces, and only then")

    def __str__(self) -> str:
        return self.form + f" {self.pieces}" * (self.pieces > 0) + " on two streams" * (self.streams == 2)

    def native(self, element_size: int) -> Any:
        return C.Choice(self.problem.native(element_size), self.pieces, C.Form.__members__[self.form], self.streams)


@dataclass(frozen=True)
class PeerResult(_Record):
    """The choices that were correct on peer memory and faster than NCCL, with each problem's fastest first. The form
    "whole" records that NCCL won, so that the problem does not inherit a win at a nearby number of tokens."""

    failure: str = ""  # the error, if peer memory gave a wrong result, crashed or hung
    forward: tuple[Choice, ...] = ()
    backward: tuple[Choice, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._expect("failure", not (self.failure and self.forward + self.backward), "empty beside choices")


@dataclass(frozen=True)
class Setup(_Record):
    """All that `tune` measured and chose for one dtype on one kind of process group."""

    hardware: str
    transport: str
    ranks: int
    one_host: bool
    dtype: str
    machine: Machine
    nodes: Nodes
    choices: tuple[Choice, ...] = ()
    nccl_max_ctas: int = 0  # the cap on NCCL's thread blocks, or 0 for no cap
    peer: PeerResult | None = None
    carve_out: int = 0  # the multiprocessors that cuBLAS leaves to NCCL
    nccl_window_bytes: int = 0  # the size of the buffer for NCCL's copy-engine all-gathers, or 0 if they are off

    @property
    def group_kind(self) -> str:
        return _group_kind(self.hardware, self.transport, self.ranks, self.one_host)

    @property
    def element_size(self) -> int:
        return getattr(torch, self.dtype).itemsize


def _group_kind(device: str, transport: str, ranks: int, one_host: bool) -> str:
    """Describes a process group. A setup applies to every group that has the same description."""
    transport = "nccl" if transport == "nccl2" else transport  # both of these torch backends call NCCL
    return f"{ranks} ranks of {device} over {transport} on {'one host' if one_host else 'several hosts'}"


def _peer_choices(setups: Sequence[Setup], direction: str, allow_fused: bool) -> list[Any]:
    ranked: dict[tuple[Problem, int], list[Choice]] = {}
    for setup in setups:  # bfloat16 and float16 share an element size, so the setup that was stored later wins
        by_problem: dict[Problem, list[Choice]] = {}
        for choice in getattr(setup.peer, direction, ()):
            by_problem.setdefault(choice.problem, []).append(choice)
        for problem, choices in by_problem.items():
            allowed = [each for each in choices if allow_fused or each.form != "fused"]
            ranked[problem, setup.element_size] = allowed or [Choice(problem, 0, "whole")]
    return [choice.native(size) for (_, size), choices in ranked.items() for choice in choices]


def native(setups: Sequence[Setup], whole_job: bool = True) -> Any:
    """Converts setups to the C++ `Tuning`. Only a group of the `whole_job` gets the fused kernels, because
    they can deadlock with another group's collectives (docs/costs.md)."""
    rates = [C.Rates(setup.element_size, setup.machine.native()) for setup in setups]
    choices = [choice.native(setup.element_size) for setup in setups for choice in setup.choices]
    tuning = C.Tuning(rates, choices)
    if setups:
        tuning.nccl = C.NcclSettings(setups[-1].nccl_max_ctas, setups[-1].carve_out, setups[-1].nccl_window_bytes)
    tuning.peer_forward = _peer_choices(setups, "forward", whole_job)
    tuning.peer_backward = _peer_choices(setups, "backward", whole_job)
    return tuning


def default_path() -> Path | None:
    """The tuning file that the operations read, or None with FUSEDTP_TUNING=off."""
    if named := os.environ.get("FUSEDTP_TUNING"):
        return None if named == "off" else Path(named)
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "fusedtp", "tuning.json")


def _form_in_format_1(setup: dict[str, Any], choice: dict[str, Any]) -> str:
    """Format 1 stores no form, because the schedule and the transport determined it. Returns that form."""
    if choice["pieces"] == 0:
        return "whole"
    schedule = choice["problem"]["schedule"]
    between_hosts = schedule == "gather" and setup["transport"] != "gloo" and not setup["one_host"]
    return "sliced" if between_hosts or schedule in ("all_reduce", "summa") else "ring"


def _choices(entries: list[Any]) -> tuple[Choice, ...]:
    return tuple(Choice(**choice | {"problem": Problem(**choice["problem"])}) for choice in entries)


def _setup(fields: dict[str, Any], version: int) -> Setup:
    """Builds a record from its JSON. Keys that an older format lacks take the records' defaults."""
    for choice in fields["choices"] if version == 1 else ():
        choice["form"] = _form_in_format_1(fields, choice)
    machine = {**fields["machine"]}  # unlike a method call, `**` raises TypeError for a value that is no mapping
    if (timed := machine.get("collectives")) is not None:
        machine["collectives"] = Collectives(**{name: Collective(**each) for name, each in {**timed}.items()})
    fields |= {"machine": Machine(**machine), "nodes": Nodes(**fields["nodes"]), "choices": _choices(fields["choices"])}
    if (peer := fields.get("peer")) is not None:
        fields["peer"] = PeerResult(**peer | {name: _choices(peer[name]) for name in ("forward", "backward")})
    return Setup(**fields)


def read(path: Path) -> list[Setup]:
    """Reads a file of any format up to FORMAT. Every fault becomes a ValueError that names the cause."""
    try:
        content = read_json(path)
        if (version := content["format"]) in (1, 2, 3, FORMAT):
            return [_setup(fields, version) for fields in content["setups"]]
    except OSError as error:
        raise ValueError(f"the tuning file {path} cannot be read: {error.strerror}") from None
    except KeyError as error:
        raise ValueError(f"the tuning file {path} is damaged: it lacks the key {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"the tuning file {path} is damaged: {error}") from None
    raise ValueError(f"the tuning file {path} has format {version!r}, but this release reads formats 1 to {FORMAT}")


@functools.cache
def _report(problem: str) -> None:
    # A filter can turn `warnings.warn` into an error. Rank 0 alone would then raise, and the other ranks would hang.
    logging.getLogger("fusedtp").warning("fusedtp: %s. It is ignored; `python -m fusedtp tune` makes one.", problem)


def for_group(facts: Any, device: str) -> Any:
    """Returns the tuning for a process group. C++ calls this on the group's rank 0, and broadcasts the result."""
    path = default_path()
    if path is None or not (os.environ.get("FUSEDTP_TUNING") or os.path.exists(path)):
        return native([])
    try:
        setups = read(path)
    except ValueError as error:
        _report(str(error))
        return native([])
    here = _group_kind(hardware(torch.device(device)), facts.name, facts.size, facts.one_host)
    if not (fitting := [setup for setup in setups if setup.group_kind == here]):
        found = "; ".join(dict.fromkeys(setup.group_kind for setup in setups)) or "nothing"
        _report(f"the tuning file {path} is for {found}, but this group is {here}")
    return native(fitting, whole_job=facts.size == dist.get_world_size())
