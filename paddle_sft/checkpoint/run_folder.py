"""What `output_dir` holds, and whether a run may write there. Nothing here imports Paddle, so it is checked early."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.config.sources import to_yaml
from paddle_sft.config.training_keys import RunKeys
from paddle_sft.files import checksum_of, write_text
from paddle_sft.formats.model_folder import MODEL_FILES, files_of_model, holds_model

# It stands in `output_dir` from the first step of a run until all its results are written.
UNFINISHED = ".unfinished.json"
RUN_CONFIG = "run_config.yaml"
# They describe the model beside them, and go when that is replaced.
VERDICTS = ("all_results.json", "train_results.json", "trainer_state.json", "report.html")
RESULT_FILES = (
    *VERDICTS,
    *("metrics.jsonl", RUN_CONFIG, "eval_results.json", "eval_report.html"),
    *("row_losses.jsonl", "generated_output.json", "eval_generated_output.json"),
    *("ppl_results.json", "ppl.md", "ppl.csv", "ppl_report.html", "ppl_run_config.yaml"),
    *(f"comparison{end}" for end in (".json", ".md", ".csv", ".html", "_run_config.yaml", "_differences.jsonl")),
)
_INPUT_KEYS = (
    *("model_name_or_path", "lora_path", "reward_model_name_or_path", "chat_template"),
    *("teacher_model_name_or_path", "ref_model_name_or_path"),
    *("dataset_name_or_path", "eval_dataset", "test_dataset", "retain_dataset"),
)
_DASHBOARD_PACKAGES = {"visualdl": "visualdl", "tensorboard": "tensorboardX", "wandb": "wandb", "swanlab": "swanlab"}


def output_folder(keys: RunKeys) -> Path | None:
    return Path(keys.output_dir).expanduser() if keys.output_dir else None


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """Step -> folder, oldest first. Other tools' checkpoints are among them."""
    named = {path: re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*")}
    return dict(sorted((int(match[1]), path) for path, match in named.items() if match and path.is_dir()))


def holds_training_run(folder: Path) -> bool:
    return holds_model(folder) or bool(checkpoints_in(folder)) or (folder / UNFINISHED).exists()


def inputs_of(config: SFTConfig, model_folders: Iterable[Path] = ()) -> list[tuple[str, Path]]:
    """The key and the real path of each file and folder that a run reads."""

    def paths(value: object) -> Iterator[str]:
        if isinstance(value, str):
            yield os.path.expanduser(value)
        elif isinstance(value, dict | list):
            for part in value.values() if isinstance(value, dict) else value:
                yield from paths(part)

    named = [(name, path) for name in _INPUT_KEYS for path in paths(getattr(config, name))]
    named += [("model_name_or_path", str(folder)) for folder in model_folders]
    if config.source_file and not config.source_file.name.endswith(RUN_CONFIG):
        named.append(("the config file", str(config.source_file)))
    return [(name, Path(path).resolve()) for name, path in named if os.path.exists(path)]


def checksums_of_data(config: SFTConfig) -> list[str]:
    paths = [path for name, path in inputs_of(config) if "dataset" in name]
    written = (output_folder(config) or Path()).resolve().parent
    files = [file for path in paths for file in ([path] if path.is_file() else sorted(path.glob("*")))]
    return [checksum_of(file) for file in files if file.is_file() and (file in paths or file.parent != written)]


def check_writable(config: SFTConfig) -> None:
    """For any command. One that saves a model calls `check_spares_inputs` too."""
    if folder := output_folder(config):
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise SettingError("output_dir", f"{nearest} is not a folder that can be written to; choose another")
        _check_files_stay(folder, inputs_of(config), RESULT_FILES)


def check_spares_inputs(folder: Path, inputs: list[tuple[str, Path]]) -> None:
    """A model that is saved in `folder` must not take the place of anything that the run reads."""
    for name, path in inputs:
        if path == folder.resolve() and not name.endswith(("dataset", "dataset_name_or_path")):
            raise _never_replaced(name, path)
    _check_files_stay(folder, inputs, {*MODEL_FILES, *files_of_model(folder), *RESULT_FILES})


def _check_files_stay(folder: Path, inputs: list[tuple[str, Path]], written: Iterable[str]) -> None:
    targets = {folder.resolve() / name for name in written}
    for name, path in inputs:
        if path in targets:
            raise _never_replaced(name, path)


def _never_replaced(name: str, path: Path) -> SettingError:
    return SettingError("output_dir", f"holds {name} ({path}), and a run never replaces what it reads; choose another")


def already_taken(folder: Path) -> SettingError:
    newest = [path for path in checkpoints_in(folder).values() if (path / "checkpoint.json").exists()][-1:]
    resume = "".join(f"continue with --resume_from_checkpoint {path}, " for path in newest)
    return SettingError(
        "output_dir",
        f"{folder} already holds a model or checkpoints; {resume}choose another folder, or set overwrite_output_dir",
    )


def free_bytes(folder: Path) -> float:
    usage = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists()))
    # Object stores that are mounted as folders report no size.
    return usage.free if usage.total else float("inf")


def check_room(folder: Path, needed: int, contents: str, freed: int = 0) -> None:
    if needed > (free := free_bytes(folder) + freed):
        raise SettingError(
            "output_dir",
            f"{contents} would take {needed / 1e6:,.1f} MB, and the disk of {folder} has {free / 1e6:,.1f} MB free; "
            "free some space, or choose another disk",
        )


def write_run_config(folder: Path, config: SFTConfig) -> None:
    """The settings as a file that repeats the run. A run that was started from that very file leaves it as it is."""
    is_source = config.source_file and config.source_file.resolve() == (folder / RUN_CONFIG).resolve()
    write_text(folder / (f"last_{RUN_CONFIG}" if is_source else RUN_CONFIG), to_yaml(config))


def dashboards(keys: RunKeys) -> list[str]:
    """The dashboards that `report_to` asks for. One that is not installed is refused."""
    installed = [name for name, package in _DASHBOARD_PACKAGES.items() if find_spec(package)]
    for name in keys.report_to:
        if name != "all" and name not in installed:
            raise SettingError("report_to", f"{name} is not installed; run `pip install {_DASHBOARD_PACKAGES[name]}`")
    return [name for name in installed if name in keys.report_to or "all" in keys.report_to]
