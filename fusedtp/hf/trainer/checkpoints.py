"""Writes a trainer's checkpoint folder so that a kill loses nothing, and finds and checks the folder for a resume.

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

from transformers.trainer import SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_pt_utils import safe_globals
from transformers.trainer_utils import get_last_checkpoint

from fusedtp.checkpoint.files import parsing, read_pickle, records_of, sealed, unsealed
from fusedtp.checkpoint.staging import MANIFEST, StagedFolder, keep_modes, unsharded_name

FORMAT = 2
CHECKSUMS = "fusedtp-trainer.json"
_EARLIER = re.compile(r"\.earlier-(checkpoint-\d+)-[0-9a-f]{16}")
_READ_BY_A_RESUME = re.compile(r"fusedtp(-trainer)?\.json|data-[0-9a-f]{16}|rng_state(_\d+)?\.pth|sc(hedul|al)er\.pt")
_STAGED = (".partial-", ".export-", f".{TRAINER_STATE_NAME}")  # how the names of a killed save's files begin


def _generators_file(rank: int, ranks: int) -> str:
    return f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"


def _finished(folder: Path) -> bool:
    """Format 1 wrote `trainer_state.json` in place, where a kill could cut it short, so it must be valid JSON."""
    try:
        text = (folder / TRAINER_STATE_NAME).read_bytes()
        return (folder / CHECKSUMS).exists() or isinstance(json.loads(text), dict)
    except (FileNotFoundError, ValueError):
        return False


class CheckpointFolder(StagedFolder):
    """Trainer insists on writing to the final path. So an existing checkpoint of the same step is renamed to `earlier`,
    and waits there until the new one is finished."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.earlier = path.with_name(f".earlier-{path.name}-{secrets.token_hex(8)}")

    def begin(self) -> None:
        if self.path.is_dir():
            self.path.rename(self.earlier)
            self.create(self.earlier)

    def finish(self, write_state: Callable[[str], None], ranks: int) -> None:
        """Writes the trainer's state and the checksums, and commits. All ranks have written their files before."""
        write_state(str(state := self.path / f".{TRAINER_STATE_NAME}"))
        names = [SCHEDULER_NAME, SCALER_NAME, *(_generators_file(rank, ranks) for rank in range(ranks))]
        files = {name: self.path / name for name in names if (self.path / name).is_file()} | {TRAINER_STATE_NAME: state}
        checksums = {name: records_of(file)[0] for name, file in files.items()}
        (self.path / CHECKSUMS).write_bytes(sealed({"format": FORMAT, "files": checksums}))
        self.commit(state, self.path / TRAINER_STATE_NAME)

    def undo(self) -> None:
        """A checkpoint that was finished before the failure stays, because Trainer may have deleted older ones."""
        if _finished(self.path):
            return remove_earlier(self.earlier, self.path)
        self.discard()
        if self.earlier.exists():
            self.earlier.rename(self.path)


def remove_earlier(earlier: Path, new: Path) -> None:
    """Removes a checkpoint that `new` has replaced. Files that the user or a callback added to it move to `new`."""
    if earlier.exists():
        for entry in list(earlier.iterdir()):
            ours = unsharded_name(entry.name) or _READ_BY_A_RESUME.fullmatch(entry.name)
            if not (ours or entry.name.startswith(_STAGED) or (new / entry.name).exists()):
                entry.rename(new / entry.name)
        shutil.rmtree(earlier)


def _set_aside(folder: Path) -> str:
    """Renames an unfinished checkpoint. Trainer would count it towards `save_total_limit`, and delete a finished one
    instead. The new name starts with an underscore, because Trainer does not upload such folders."""
    return folder.rename(folder.with_name(f"_unfinished-{folder.name}-{secrets.token_hex(8)}")).name


def last_whole(run: Path) -> tuple[str | None, list[str]]:
    """Cleans up after killed saves in `run`. Returns the last finished checkpoint, and the new names of the unfinished
    ones. A checkpoint that a killed save was about to replace gets its name back."""
    unfinished = []
    for entry in sorted(run.iterdir()):
        if match := _EARLIER.fullmatch(entry.name):
            if _finished(path := run / match[1]):
                keep_modes(entry, path)  # an earlier release did this after its commit
                remove_earlier(entry, path)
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
    if (listing := folder / CHECKSUMS).exists():
        with parsing(op, listing):
            found = unsealed(listing.read_bytes())
        if found["format"] != FORMAT:
            raise ValueError(f"{op}: expected format {FORMAT}, got {found['format']} in {listing}. Upgrade fusedtp.")
        for file in (folder / TRAINER_STATE_NAME, *pickles):
            expected, actual = found["files"].get(file.name), list(records_of(file)[0]) if file.is_file() else None
            if actual != expected:
                raise ValueError(
                    f"{op}: {file} is missing, damaged or changed: expected the length and checksum {expected}, got "
                    f"{actual}. If you changed it on purpose, delete {CHECKSUMS}."
                )
    with safe_globals():
        for file in filter(Path.is_file, pickles):
            read_pickle(op, file)
