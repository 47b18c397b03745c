"""A trainer's checkpoint folder: how it is written so that a kill loses nothing, and how a resume finds and checks it.

`trainer_state.json` appears last and in one step, so a folder that has it is finished. Just before it comes
`fusedtp-trainer.json`, with the length and the CRC-32 of each of Transformers' files that a resume reads. The folders
of earlier releases (format 1) lack that file."""

from __future__ import annotations

import json
import re
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from transformers.trainer import SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_pt_utils import safe_globals
from transformers.trainer_utils import get_last_checkpoint

from fusedtp.checkpoint.export import weights_in
from fusedtp.checkpoint.files import check_seal, copy_mode, crc32, sealed, sync

FORMAT = 2
MANIFEST, CHECKSUMS = "fusedtp.json", "fusedtp-trainer.json"
_EARLIER = re.compile(r"\.earlier-(checkpoint-\d+)-[0-9a-f]{16}")
_READ_BY_A_RESUME = re.compile(r"fusedtp(-trainer)?\.json|data-[0-9a-f]{16}|rng_state(_\d+)?\.pth|sc(hedul|al)er\.pt")


def _generators_file(rank: int, ranks: int) -> str:
    return f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"


def _checksum(file: Path) -> list[int]:
    with file.open("rb") as stream:
        return [length := file.stat().st_size, crc32(stream, length)]


def _finished(folder: Path) -> bool:
    """Format 1 wrote its last file in place, so there a kill may have left a part of it."""
    try:
        text = (folder / TRAINER_STATE_NAME).read_bytes()
        return (folder / CHECKSUMS).exists() or isinstance(json.loads(text), dict)
    except (FileNotFoundError, ValueError):
        return False


class CheckpointFolder:
    """Trainer chooses this path itself, so an earlier checkpoint of the same step waits beside it meanwhile."""

    def __init__(self, path: Path, earlier: Path | None = None) -> None:
        self.path, self.earlier = path, earlier or path.with_name(f".earlier-{path.name}-{secrets.token_hex(8)}")

    def begin(self) -> None:
        if self.path.is_dir():
            self.path.rename(self.earlier)
            self.path.mkdir()
            copy_mode(self.earlier, self.path)

    def seal(self, write_state: Callable[[str], None], ranks: int) -> None:
        """Writes the checksums and the trainer's state, once all ranks have written their files."""
        write_state(str(state := self.path / f".{TRAINER_STATE_NAME}"))
        names = [SCHEDULER_NAME, SCALER_NAME, *(_generators_file(rank, ranks) for rank in range(ranks))]
        files = {name: self.path / name for name in names if (self.path / name).is_file()} | {TRAINER_STATE_NAME: state}
        checksums = {name: _checksum(file) for name, file in files.items()}
        (self.path / CHECKSUMS).write_bytes(sealed({"format": FORMAT, "files": checksums}))
        for path in (*files.values(), self.path / CHECKSUMS, self.path):
            sync(path)
        state.rename(self.path / TRAINER_STATE_NAME)
        for path in (self.path, self.path.parent):  # Trainer deletes older checkpoints next
            sync(path)

    def finish(self) -> None:
        """What others put in the earlier checkpoint stays, and so do its files' modes."""
        if self.earlier.exists():
            for new in self.path.glob("data-*"):
                for old in self.earlier.glob("data-*"):
                    copy_mode(old, new)
                for file in new.iterdir():
                    copy_mode(self.earlier / MANIFEST, file)
            for entry in list(self.earlier.iterdir()):
                if (self.path / entry.name).exists():
                    copy_mode(entry, self.path / entry.name)
                elif not (weights_in(entry.name) or _READ_BY_A_RESUME.fullmatch(entry.name) or _is_stage(entry)):
                    entry.rename(self.path / entry.name)
            shutil.rmtree(self.earlier)

    def undo(self) -> None:
        """A checkpoint that was finished before the failure stays, since older ones may be gone already."""
        if _finished(self.path):
            return self.finish()
        shutil.rmtree(self.path, ignore_errors=True)
        if self.earlier.exists():
            self.earlier.rename(self.path)


def _is_stage(entry: Path) -> bool:
    return entry.name.startswith((".partial-", ".export-", f".{TRAINER_STATE_NAME}"))


def _set_aside(folder: Path) -> str:
    """Trainer would count it among the checkpoints to keep, and delete a whole one in its place. It uploads no folder
    whose name starts with an underscore."""
    return folder.rename(folder.with_name(f"_unfinished-{folder.name}-{secrets.token_hex(8)}")).name


def last_whole(run: Path) -> tuple[str | None, list[str]]:
    """The last finished checkpoint in `run`, and the new names of the unfinished ones that it has set aside. One that a
    killed save was about to replace gets its name back."""
    unfinished = []
    for entry in sorted(run.iterdir()):
        if match := _EARLIER.fullmatch(entry.name):
            if _finished(path := run / match[1]):
                CheckpointFolder(path, entry).finish()
            else:
                unfinished += [_set_aside(path)] if path.exists() else []
                entry.rename(path)
    while (last := get_last_checkpoint(run)) and not _finished(Path(last)):
        unfinished.append(_set_aside(Path(last)))
    return last, unfinished


def check(folder: Path, rank: int, ranks: int) -> None:
    """Raises unless Transformers' files that this rank will read are sound. `fusedtp.load` checks the others."""
    op = "Trainer: resuming"
    if folder.is_dir() and not _finished(folder):
        raise ValueError(
            f"{op}: expected a finished checkpoint, got {folder}, whose {TRAINER_STATE_NAME} is missing or cut short. "
            "Pass resume_from_checkpoint=True for the last finished one."
        )
    if missing := [name for name in (MANIFEST, SCHEDULER_NAME) if not (folder / name).is_file()]:
        raise ValueError(
            "Trainer: expected resume_from_checkpoint to be a checkpoint of a parallelized model with its "
            f"optimizer, got {folder}, which lacks {' and '.join(missing)}. To start from its weights alone, load "
            "them with from_pretrained."
        )
    pickles = [folder / name for name in (SCHEDULER_NAME, SCALER_NAME, _generators_file(rank, ranks))]
    if (folder / CHECKSUMS).exists():
        checksums = _checksums_in(op, folder / CHECKSUMS)
        for file in (folder / TRAINER_STATE_NAME, *pickles):
            expected, actual = checksums.get(file.name), _checksum(file) if file.is_file() else None
            if actual != expected:
                raise ValueError(
                    f"{op}: {file} is missing, damaged or changed: expected the length and checksum {expected}, got "
                    f"{actual}. If you changed it on purpose, delete {CHECKSUMS}."
                )
    for file in filter(Path.is_file, pickles):
        try:
            with safe_globals():
                torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(f"{op}: {file} is damaged, or holds more than tensors and plain values") from error


def _checksums_in(op: str, file: Path) -> dict[str, list[int]]:
    try:
        check_seal(text := file.read_bytes())
    except (ValueError, TypeError) as error:
        raise ValueError(f"{op}: {file} is truncated or damaged: {error}") from None
    if (found := json.loads(text))["format"] != FORMAT:
        raise ValueError(f"{op}: expected format {FORMAT}, got {found['format']} in {file}. Upgrade fusedtp.")
    return found["files"]
