"""The tuning file: what `tune` writes, and what the operations and `plan` read."""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fusedtp.native import C
from fusedtp.native.hardware import hardware
from fusedtp.native.json_files import MOST_BYTES, TooLarge, read_json

FORMAT = 4
FORMS = tuple(C.Form.__members__)
DTYPES = ("float64", "float32", "bfloat16", "float16")


def _expect(record: Any, name: str, valid: bool, expected: str) -> None:
    if not valid:
        raise ValueError(f"expected {name} to be {expected}, got {getattr(record, name)!r}")


def _counts(record: Any, *names: str, least: int = 1, most: int = 1 << 40) -> None:
    for name in names:
        value = getattr(record, name)
        _expect(record, name, type(value) is int and least <= value <= most, f"an integer from {least} to {most}")


def _numbers(record: Any, *names: str, least: float) -> None:
    for name in names:
        value = getattr(record, name)
        _expect(record, name, type(value) in (int, float) and least <= value < 1e30, f"a number of {least} or more")


@dataclass(frozen=True)
class Collective:
    """One of NCCL's collectives: the seconds that it takes however small, and the bytes a second out of a rank."""

    latency: float
    bandwidth: float

    def __post_init__(self) -> None:
        _numbers(self, "latency", least=0)
        _numbers(self, "bandwidth", least=1)

    def native(self) -> Any:
        return C.Fit(1e6 * self.latency, 1e6 * self.latency, 1e-9 * self.bandwidth)


@dataclass(frozen=True)
class Collectives:
    """In the order of csrc/cost/nccl_fits.h."""

    all_gather: Collective
    reduce_scatter: Collective
    all_to_all: Collective
    all_reduce: Collective


@dataclass(frozen=True)
class Machine:
    """See csrc/cost/machine.h."""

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

    def __post_init__(self) -> None:
        _numbers(self, "flops", "bandwidth", least=1)
        _numbers(self, "latency", "launch", "idle_rows", "handling", "streaming", "pair_bandwidth", "memory", least=0)
        _numbers(self, "host", least=0)
        _counts(self, "multiprocessors", "nccl_multiprocessors", least=0, most=1 << 16)

    def native(self) -> Any:
        machine = C.Machine(**{name: value for name, value in vars(self).items() if name != "collectives"})
        if self.collectives:
            machine.collectives = [each.native() for each in vars(self.collectives).values()]
        return machine


@dataclass(frozen=True)
class Nodes:
    """Bytes a second out of one rank, while all send. A link that the ranks did not span is None."""

    ranks_each: int
    inside: float | None
    between: float | None

    def __post_init__(self) -> None:
        _counts(self, "ranks_each")
        _numbers(self, *[name for name in ("inside", "between") if getattr(self, name) is not None], least=1)


@dataclass(frozen=True)
class Problem:
    """See csrc/cost/cost_model.h."""

    schedule: str
    ranks: int
    tokens: int
    travelling: int
    staying: int
    feeders: int = 1

    def __post_init__(self) -> None:
        schedules = list(C.Schedule.__members__)
        _expect(self, "schedule", self.schedule in schedules, f"one of {', '.join(schedules)}")
        _counts(self, "ranks", "tokens", "travelling", "staying", "feeders")

    @classmethod
    def of(cls, native: Any) -> Problem:
        return cls(native.schedule.name, *[getattr(native, field.name) for field in dataclasses.fields(cls)[1:]])

    def native(self, element_size: int) -> Any:
        return C.Problem(**vars(self) | {"schedule": C.Schedule.__members__[self.schedule]}, element_size=element_size)


@dataclass(frozen=True)
class Choice:
    problem: Problem
    pieces: int
    form: str
    streams: int = 1

    def __post_init__(self) -> None:
        _counts(self, "pieces", least=0, most=C.MOST_PIECES)
        _counts(self, "streams", most=2)
        _expect(self, "form", self.form in FORMS, f"one of {', '.join(FORMS)}")
        _expect(self, "form", (self.form == "whole") == (self.pieces == 0), "whole for 0 pieces, and only then")

    def __str__(self) -> str:
        return self.form + f" {self.pieces}" * (self.pieces > 0) + " on two streams" * (self.streams == 2)

    def native(self, element_size: int) -> Any:
        return C.Choice(self.problem.native(element_size), self.pieces, C.Form.__members__[self.form], self.streams)


@dataclass(frozen=True)
class Verdict:
    """On peer memory, for a setup over NCCL: the choices that were right and faster. A problem's best comes first.
    The whole form says that NCCL won, so that a win at a nearby number of tokens is not taken for this one's."""

    failure: str = ""  # why it did not pass
    forward: tuple[Choice, ...] = ()
    backward: tuple[Choice, ...] = ()

    def __post_init__(self) -> None:
        _expect(self, "failure", type(self.failure) is str, "a str")
        _expect(self, "failure", not (self.failure and self.forward + self.backward), "empty beside choices")


@dataclass(frozen=True)
class Setup:
    """What holds for one kind of group, and one dtype."""

    hardware: str
    transport: str
    ranks: int
    one_host: bool
    dtype: str
    machine: Machine
    nodes: Nodes
    choices: tuple[Choice, ...] = ()
    nccl_max_ctas: int = 0  # 0: no cap
    peer: Verdict | None = None
    carve_out: int = 0  # the multiprocessors that cuBLAS leaves to NCCL
    nccl_window_bytes: int = 0  # of the buffer for NCCL's copy-engine all-gathers; 0: they are off

    def __post_init__(self) -> None:
        _counts(self, "ranks")
        _counts(self, "nccl_max_ctas", "carve_out", least=0, most=1 << 16)
        _counts(self, "nccl_window_bytes", least=0)
        for name, kind in (("hardware", str), ("transport", str), ("one_host", bool)):
            _expect(self, name, type(getattr(self, name)) is kind, f"a {kind.__name__}")
        _expect(self, "dtype", self.dtype in DTYPES, f"one of {', '.join(DTYPES)}")

    @property
    def place(self) -> str:
        return place(self.hardware, self.transport, self.ranks, self.one_host)

    @property
    def element_size(self) -> int:
        return getattr(torch, self.dtype).itemsize


def place(device: str, transport: str, ranks: int, one_host: bool) -> str:
    transport = "nccl" if transport == "nccl2" else transport  # torch's two backends drive the same library
    return f"{ranks} ranks of {device} over {transport} on {'one host' if one_host else 'several hosts'}"


def _peer_choices(setups: Sequence[Setup], direction: str, fused: bool) -> list[Any]:
    ranked: dict[tuple[Problem, int], list[Choice]] = {}
    for setup in setups:  # of two dtypes of one size, the later has the word
        by_problem: dict[Problem, list[Choice]] = {}
        for choice in getattr(setup.peer, direction, ()):
            by_problem.setdefault(choice.problem, []).append(choice)
        for problem, choices in by_problem.items():
            allowed = [each for each in choices if fused or each.form != "fused"]
            ranked[problem, setup.element_size] = allowed or [Choice(problem, 0, "whole")]
    return [choice.native(size) for (_, size), choices in ranked.items() for choice in choices]


def native(setups: Sequence[Setup], whole_job: bool = True) -> Any:
    """A verdict's fused kernels serve only a group that is the whole job: see the deadlock in docs/limits.md."""
    rates = [C.Rates(setup.element_size, setup.machine.native()) for setup in setups]
    choices = [choice.native(setup.element_size) for setup in setups for choice in setup.choices]
    tuning = C.Tuning(rates, choices)
    if setups:
        tuning.nccl = C.NcclSettings(setups[-1].nccl_max_ctas, setups[-1].carve_out, setups[-1].nccl_window_bytes)
    tuning.peer_forward = _peer_choices(setups, "forward", whole_job)
    tuning.peer_backward = _peer_choices(setups, "backward", whole_job)
    return tuning


def default_path() -> Path | None:
    """None if tuning is turned off."""
    if named := os.environ.get("FUSEDTP_TUNING"):
        return None if named == "off" else Path(named)
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "fusedtp", "tuning.json")


def _form_in_format_1(setup: dict[str, Any], choice: dict[str, Any]) -> str:
    """Format 1 names no form: each schedule had one."""
    schedule = choice["problem"]["schedule"]
    between_hosts = schedule == "gather" and setup["transport"] != "gloo" and not setup["one_host"]
    return (
        "whole"
        if choice["pieces"] == 0
        else "sliced"
        if between_hosts or schedule in ("all_reduce", "summa")
        else "ring"
    )


def _choices(entries: list[Any]) -> tuple[Choice, ...]:
    return tuple(Choice(**choice | {"problem": Problem(**choice["problem"])}) for choice in entries)


def _machine(fields: dict[str, Any]) -> Machine:
    if (timed := {**fields}.get("collectives")) is None:
        return Machine(**fields)
    collectives: Any = Collectives(**{name: Collective(**each) for name, each in {**timed}.items()})
    return Machine(**fields | {"collectives": collectives})


def _setup(fields: dict[str, Any], version: int) -> Setup:
    for choice in fields["choices"] if version == 1 else ():
        choice["form"] = _form_in_format_1(fields, choice)
    parts: Any = {"machine": _machine(fields["machine"]), "nodes": Nodes(**fields["nodes"])}
    parts["choices"] = _choices(fields["choices"])
    if (peer := fields.get("peer")) is not None:
        parts["peer"] = Verdict(**peer | {name: _choices(peer[name]) for name in ("forward", "backward")})
    return Setup(**fields | parts)


def read(path: Path) -> list[Setup]:
    """Raises ValueError with the cause, whatever is wrong."""
    try:
        content = read_json(path)
        if (version := content["format"]) in (1, 2, 3, FORMAT):
            return [_setup(fields, version) for fields in content["setups"]]
    except OSError as error:
        raise ValueError(f"the tuning file {path} cannot be read: {error.strerror}") from None
    except TooLarge as error:
        raise ValueError(f"the tuning file {path} cannot be read: {error}") from None
    except KeyError as error:
        raise ValueError(f"the tuning file {path} is damaged: it lacks the key {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"the tuning file {path} is damaged: {error}") from None
    raise ValueError(f"the tuning file {path} has format {version!r}, but this release reads formats 1 to {FORMAT}")


def _with_links_of(capped: Setup, setup: Setup) -> Setup:
    """A cap on NCCL's blocks goes with the rates that were measured under it."""
    names = ("bandwidth", "latency", "pair_bandwidth", "nccl_multiprocessors", "collectives")
    machine = dataclasses.replace(setup.machine, **{name: getattr(capped.machine, name) for name in names})
    return dataclasses.replace(setup, machine=machine, nodes=capped.nodes, nccl_max_ctas=capped.nccl_max_ctas)


def _write(path: Path, setups: Sequence[Setup]) -> None:
    """The file is replaced in one step, so a job that starts meanwhile reads a whole one."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    text = json.dumps({"format": FORMAT, "setups": [dataclasses.asdict(setup) for setup in setups]}, indent=1) + "\n"
    if len(text) > MOST_BYTES:  # it could not be read again
        raise ValueError(f"the tuning file {path} would grow past its limit of {MOST_BYTES >> 20} MiB")
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def store(path: Path, setup: Setup) -> None:
    """Adds to what the file holds. The setup comes last."""
    setups, choices = [], {}
    for other in read(path) if path.exists() else []:
        if (other.place, other.dtype) == (setup.place, setup.dtype):
            choices = {choice.problem: choice for choice in other.choices}
            if not setup.choices:  # a run with no layers has tried none of NCCL's settings
                setup = _with_links_of(other, setup) if other.nccl_max_ctas else setup
                setup = dataclasses.replace(setup, carve_out=other.carve_out, nccl_window_bytes=other.nccl_window_bytes)
            setup = dataclasses.replace(setup, peer=setup.peer or other.peer)
        else:
            setups.append(other)
    choices |= {choice.problem: choice for choice in setup.choices}
    _write(path, [*setups, dataclasses.replace(setup, choices=tuple(choices.values()))])


def store_verdict(path: Path, setup: Setup, verdict: Verdict, tried: Iterable[tuple[str, Problem]] = ()) -> None:
    """What an earlier verdict says of other problems stays, unless this one is a failure, which holds for every
    dtype. `tried` has a direction with each problem."""
    tried_again = set(tried)

    def merged(earlier: Verdict | None) -> Verdict:
        if earlier is None or verdict.failure:
            return verdict
        forward, backward = (
            tuple(choice for choice in getattr(earlier, name) if (name, choice.problem) not in tried_again)
            for name in ("forward", "backward")
        )
        return Verdict("", forward + verdict.forward, backward + verdict.backward)

    def updated(other: Setup) -> Setup:
        same = other.place == setup.place and (verdict.failure or other.dtype == setup.dtype)
        return dataclasses.replace(other, peer=merged(other.peer)) if same else other

    _write(path, list(map(updated, read(path))))


@functools.cache
def _report(problem: str) -> None:
    # No warning: were it turned into an error, rank 0 alone would raise, and the others would wait for it.
    logging.getLogger("fusedtp").warning("fusedtp: %s. It is ignored; `python -m fusedtp tune` makes one.", problem)


def for_group(facts: Any, device: str) -> Any:
    """The native code calls this on a group's rank 0, and hands the result to the other ranks."""
    path = default_path()
    if path is None or not (os.environ.get("FUSEDTP_TUNING") or os.path.exists(path)):
        return native([])
    try:
        setups = read(path)
    except ValueError as error:
        _report(str(error))
        return native([])
    here = place(hardware(torch.device(device)), facts.name, facts.size, facts.one_host)
    if not (fitting := [setup for setup in setups if setup.place == here]):
        found = "; ".join(dict.fromkeys(setup.place for setup in setups)) or "nothing"
        _report(f"the tuning file {path} is for {found}, but this group is {here}")
    return native(fitting, whole_job=facts.size == dist.get_world_size())
