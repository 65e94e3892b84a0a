"""Where a run starts: anew, or from which checkpoint. Nothing here imports Paddle."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path

from paddle_sft.checkpoint import records
from paddle_sft.checkpoint.claim import check_not_in_use, is_repeat, mark_unfinished, read_note
from paddle_sft.checkpoint.run_folder import (
    already_taken,
    check_spares_inputs,
    check_writable,
    checkpoints_in,
    holds_training_run,
    inputs_of,
    output_folder,
)
from paddle_sft.config.freeze_keys import FreezeKeys
from paddle_sft.config.lora_keys import LoraKeys
from paddle_sft.config.objective_keys import ObjectiveKeys
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.config.training_keys import UpdateKeys
from paddle_sft.files import JsonObject
from paddle_sft.formats.model_folder import holds_model
from paddle_sft.objectives.registry import OBJECTIVES

logger = logging.getLogger(__name__)

Choice = str | Path | bool | None
# What a checkpoint must share with the run that continues it.
Identity = JsonObject

# These follow the number of ranks. Only their product matters, and that is part of the identity.
_BATCH_KEYS = {"per_device_train_batch_size", "gradient_accumulation_steps", "per_device_eval_batch_size"}
_OTHER_KEYS_THAT_MATTER = {"bf16", "fp16", "fp16_opt_level", "average_tokens_across_devices"}
# An identity has these parts only where a run asked for them.
_UNLESS_NAMED: Identity = {"trained": None, "load_in_4bit": False, "load_in_8bit": False}
_CHANGES = {
    "data": "other rows, tokens or packs",
    "model": "another model",
    "trained": "other weights frozen (see trainable_modules, the freeze keys and lora_modules_to_save)",
}


def training_settings(config: SFTConfig) -> JsonObject:
    """The keys that change what a step does to the weights, apart from those of the model and the data."""
    groups = {*UpdateKeys.model_fields, *LoraKeys.model_fields, *(key for o in OBJECTIVES.values() for key in o.keys)}
    groups |= {*FreezeKeys.model_fields, *ObjectiveKeys.model_fields}
    return config.model_dump(mode="json", include=(groups | _OTHER_KEYS_THAT_MATTER) - _BATCH_KEYS)


def with_date_of_run(config: SFTConfig) -> SFTConfig:
    """A template may write the day's date into every row. A run that goes on keeps the date on which it began."""
    choice, date = config.resume_from_checkpoint, None
    if config.template_date is None and choice is not False:
        date = read_note(output_folder(config)).get("template_date")
        if isinstance(choice, str):
            date = records.read_record(Path(choice).expanduser()).get("template_date")
        elif choice and (folder := output_folder(config)) and (newest := records.newest_whole_checkpoint(folder)):
            date = records.read_record(newest).get("template_date")
    return config.replace(template_date=date) if date else config


def check_can_start(config: SFTConfig, model_folders: Iterable[Path] = ()) -> "Start":
    """All that can be checked before the data and the model are read. Call it on the first rank only."""
    check_writable(config)
    if folder := output_folder(config):
        check_not_in_use(folder)
    return Start(config, model_folders=model_folders)


class Start:
    """Whether a run resumes, and from which checkpoint. Make it on the first rank only.

    It changes nothing on the disk before `take_folder`. `choice`, if given, overrides `resume_from_checkpoint`.
    """

    def __init__(self, config: SFTConfig, choice: Choice = None, model_folders: Iterable[Path] = ()) -> None:
        self._config, self._folder = config, output_folder(config)
        self._choice = config.resume_from_checkpoint if choice is None else choice
        self._is_named = isinstance(self._choice, str | Path)
        self.is_told_to_start_anew = self._choice is False
        sources = config.model_dump(mode="json", include={"model_name_or_path", "dataset_name_or_path"})
        self._command = {"name": "train", **sources, **training_settings(config)}
        self._note = read_note(self._folder)
        self._inputs = inputs_of(config, model_folders)
        if self._folder:
            check_spares_inputs(self._folder, self._inputs)
        self._begin_at(self._choose())
        # How this run differs from the stopped one in its folder, once that has made it start anew.
        self._difference: str | None = None

    def _choose(self) -> Path | None:
        folder, choice = self._folder, self._choice
        if choice is False or (choice is None and not self._has_cut_run()):
            return None
        if isinstance(choice, str | Path):
            # Run again, the same command goes on from where it got to, and not from the checkpoint that it names.
            newest = records.newest_whole_checkpoint(folder) if folder and self._repeats_cut_run() else None
            return newest or Path(choice).expanduser()
        newest = records.newest_whole_checkpoint(folder) if folder else None
        if choice and not newest:
            problem = f"output_dir ({folder}) holds no checkpoint that is whole; remove the key"
            raise SettingError("resume_from_checkpoint", problem)
        return newest

    def _has_cut_run(self) -> bool:
        """Whether to continue a stopped run in the folder. With `overwrite_output_dir`, only one with our settings."""
        return is_repeat(self._note, self._command) if self._config.overwrite_output_dir else not self._is_finished()

    def _repeats_cut_run(self) -> bool:
        return is_repeat(self._note, {**self._command, "resume_from_checkpoint": str(self._choice)})

    def _is_finished(self) -> bool:
        return bool(self._folder and holds_model(self._folder) and not self._note)

    def _begin_at(self, start: Path | None) -> None:
        folder = self._folder
        self.checkpoint = start
        self.record = records.read_record(start, verify=True) if start else {}
        self.step: int = self.record.get("global_step", 0)
        self.is_in_folder = bool(start and folder and start.resolve().parent == folder.resolve())
        # The steps of the checkpoints in the folder that the run reads. None of them is ever removed.
        self.read_steps: set[int] = set()
        if folder is None:
            return
        named = [("resume_from_checkpoint", Path(str(self._choice)).expanduser().resolve())] * self._is_named
        for step, path in records.own_checkpoints(folder).items():
            for name in (name for name, read in self._inputs + named if read.is_relative_to(path.resolve())):
                if not self.is_in_folder or step > self.step:
                    problem = f"holds {name} ({path}), and a run never removes what it reads; choose another"
                    raise SettingError("output_dir", problem)
                self.read_steps.add(step)
        # A run that was cut before its first checkpoint left nothing to lose.
        is_free = self.is_in_folder or self._repeats_cut_run() or (self._note and not checkpoints_in(folder))
        if holds_training_run(folder) and not (is_free or self._config.overwrite_output_dir):
            raise already_taken(folder)

    def has_all_steps(self, total_steps: int) -> bool:
        """The run was cut after its last step, so that only its results are missing."""
        stopped_early = self.record.get("ends_run") and self.record["total_steps"] == total_steps
        return self.is_in_folder and not self._is_finished() and bool(stopped_early or self.step == total_steps)

    def check_same_run(self, identity: Identity, total_steps: int, may_start_anew: bool) -> None:
        """`may_start_anew` is false once a stream has been read up to the checkpoint."""
        overwrites = self._config.overwrite_output_dir
        if self.checkpoint is None:
            if self._folder and holds_model(self._folder) and not overwrites and self._note.get("identity") != identity:
                raise already_taken(self._folder)
            return
        if self._is_named:
            name, other_way = "resume_from_checkpoint", "start anew from it with model_name_or_path"
        else:
            name, other_way = "output_dir", "choose another folder, or set overwrite_output_dir"
            other_way += " and resume_from_checkpoint false" * (not may_start_anew)
        for part, value in (_UNLESS_NAMED | identity).items():
            if (stored := (_UNLESS_NAMED | self.record["identity"]).get(part)) == value:
                continue
            if part == "data" and self._may_be_masked_otherwise():
                logger.warning(
                    "%s is of a release that trained other tokens of some chats, or else the rows have changed; "
                    "the rest of the run trains them as `paddle-sft inspect` shows",
                    self.checkpoint,
                )
                continue
            change = _CHANGES.get(part, f"{part} {stored}, not {value}")
            if overwrites and self._choice is None and may_start_anew:
                self._difference = change
                return self._begin_at(None)
            if part == "data" and (date := self.record.get("template_date")):
                change += f" (its template_date was {date})"
            raise SettingError(name, f"{self.checkpoint} was trained with {change}; restore that, or {other_way}")
        if self.has_all_steps(total_steps):
            return
        if self.step >= total_steps:
            raise SettingError(
                name,
                f"{self.checkpoint} already has all {total_steps} steps, and loads as a model as it is; "
                "raise num_train_epochs or max_steps to go on",
            )
        if self.record["optimizer"] is None:
            raise SettingError(
                name,
                f"{self.checkpoint} holds the last weights of a run, but no optimizer; finish that run with its own "
                "command, or name an earlier checkpoint with resume_from_checkpoint",
            )

    def _may_be_masked_otherwise(self) -> bool:
        """Whether the data may be the same although its fingerprint differs.

        The first release, whose checkpoints have no checksums, trained other tokens under some chat templates.
        """
        return "checksums" not in self.record and (self._is_named or is_repeat(self._note, self._command))

    def replaced_checkpoints(self) -> list[Path]:
        return [] if self.is_in_folder or not self._folder else [*records.own_checkpoints(self._folder).values()]

    def take_folder(
        self, identity: Identity, total_steps: int, template_date: str | None, written: Collection[str]
    ) -> None:
        """Once all checks have passed. From here until the run is marked as finished, the same command resumes."""
        if self._folder:
            self._warn_of_replaced_run(self._folder)
            records.remove_leftovers(self._folder)
            if self.checkpoint and self.is_in_folder:
                records.leave_later_checkpoints(self.checkpoint, self.step, self._is_named)
            # Before the note, or the same command would take another run's checkpoints for its own.
            for path in self.replaced_checkpoints():
                records.remove_checkpoint(path)
            command = {**self._command, "resume_from_checkpoint": str(self._choice)}
            mark_unfinished(self._folder, command, written, identity=identity, template_date=template_date)
            if not self.is_in_folder:
                (self._folder / "metrics.jsonl").unlink(missing_ok=True)
        if self.checkpoint:
            logger.warning("resuming from %s: %d of %d steps are done", self.checkpoint, self.step, total_steps)
            before = self.record["settings"]
            for name, value in training_settings(self._config).items():
                if before.get(name, value) != value:
                    logger.warning("%s was %s up to there, and is now %s", name, before[name], value)

    def _warn_of_replaced_run(self, folder: Path) -> None:
        """The user may have expected the stopped run to go on, unless `resume_from_checkpoint` says what to do."""
        if self.checkpoint or self._choice is not None or not (self._note and records.own_checkpoints(folder)):
            return
        before = self._note["command"]
        changed = {name: now for name, now in self._command.items() if not is_repeat(self._note, {name: now})}
        changes = [f"{name} {before[name]}, not {now}" for name, now in changed.items()]
        if difference := self._difference or "; ".join(changes):
            logger.warning("overwrite_output_dir: replacing the stopped run in %s, which had %s", folder, difference)
