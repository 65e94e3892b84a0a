"""The work of `quickstart` and `recipes`, which give a new user something to start from."""

import logging
import shutil
from pathlib import Path

from paddle_sft.checkpoint.run_folder import check_writable, output_folder
from paddle_sft.checkpoint.start import check_can_start
from paddle_sft.config.hub import DESCRIPTION_FILES, WEIGHT_FILES, model_folder
from paddle_sft.config.recipes import SAMPLE, recipe_folder
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.config.sources import read_config
from paddle_sft.data.readers import load_dataset
from paddle_sft.errors import HubUnavailableError
from paddle_sft.files import JsonObject
from paddle_sft.objectives.registry import objective_of
from paddle_sft.workflows.caller import Caller, is_first_rank
from paddle_sft.workflows.generate import answer_prompts
from paddle_sft.workflows.train import train

logger = logging.getLogger(__name__)
# A random model has far more to learn than a tuned one.
_TINY_MODEL_SETTINGS = {"learning_rate": 1e-2, "num_train_epochs": 6, "logging_steps": 6}


def quickstart(given: SFTConfig, caller: Caller) -> JsonObject:
    """Trains on the built-in sample, and answers one question before and after."""
    changes = given.model_dump(exclude_unset=True)
    config = read_config([str(SAMPLE / "quickstart.yaml")]).replace(
        dataset_name_or_path=SAMPLE,
        prompt=load_dataset(SAMPLE, "dev")[0]["question"],
        # Its own folder holds nothing but its last run. A folder that the user names may hold anything.
        overwrite_output_dir=given.output_dir is None,
    )
    config = config.replace(**changes)
    if not objective_of(config).predicts_next_token:
        problem = f"quickstart compares perplexities, which {config.objective} lacks; use `paddle-sft train`"
        raise SettingError("objective", problem)
    if is_first_rank():
        check_can_start(config)
    try:
        model_folder(str(config.model_name_or_path), DESCRIPTION_FILES + WEIGHT_FILES)
    except HubUnavailableError:
        if given.model_name_or_path:
            raise
        logger.warning(
            "The hub cannot be reached for %s. Running the same job on a tiny random model instead: "
            "its perplexity will fall, but its answers will not make sense.",
            config.model_name_or_path,
        )
        caller.start_paddle()
        config = config.replace(**{**_TINY_MODEL_SETTINGS, **changes, "model_name_or_path": _tiny_model(config)})
    untuned = config.replace(output_dir=None, report_to=[])
    first_answer = answer_prompts(untuned, caller)["output"]
    results = train(config.replace(do_eval=True, eval_on_start=config.eval_on_start or None), caller)
    last_answer = answer_prompts(untuned.replace(model_name_or_path=config.output_dir, lora_path=None), caller)[
        "output"
    ]
    before = {"ppl": results["before_eval_ppl"], "answer": first_answer}
    after = {"ppl": results["eval_ppl"], "answer": last_answer}
    return {"prompt": config.prompt, "before": before, "after": after, "output_dir": config.output_dir}


def _tiny_model(config: SFTConfig) -> Path:
    from paddle_sft.loading.tiny import create_tiny_model

    folder = Path(str(config.output_dir)).expanduser() / "tiny-model"
    create_tiny_model(folder, (text for row in load_dataset(SAMPLE) for text in row.values()), config.seed)
    return folder


def list_recipes(config: SFTConfig) -> JsonObject:
    """Each recipe with its purpose. With `output_dir`, they are also copied there, with the sample data."""
    files = {
        Path("configs") / path.relative_to(recipe_folder()): path for path in sorted(recipe_folder().glob("*/*.yaml"))
    }
    recipes = {str(name): path.read_text(encoding="utf-8").splitlines()[0].lstrip("# ") for name, path in files.items()}
    if folder := output_folder(config):
        check_writable(config)
        files |= {Path("paddle_sft/sample") / path.name: path for path in SAMPLE.glob("*.jsonl")}
        for name, path in files.items():
            if (folder / name).exists() and (folder / name).read_bytes() != path.read_bytes():
                raise SettingError("output_dir", f"{folder / name} exists and differs; choose another folder")
        for name, path in ((name, path) for name, path in files.items() if not (folder / name).exists()):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
    return {"recipes": recipes, "output_dir": config.output_dir}
