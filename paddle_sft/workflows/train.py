"""The work of `train`."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from paddle_sft.checkpoint.disk_space import check_room_for_run
from paddle_sft.checkpoint.run_folder import check_writable, dashboards
from paddle_sft.checkpoint.start import check_can_start, with_date_of_run
from paddle_sft.config.quantization_keys import METHOD_KEYS, QuantizationKeys
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.datasets.retained import retained_set
from paddle_sft.datasets.splits import training_set
from paddle_sft.datasets.stream import RowStream
from paddle_sft.errors import StoppedError
from paddle_sft.evaluation.sets import (
    EvaluationSets,
    SetMaker,
    check_evaluation_keys,
    held_out_rows,
    with_task_defaults,
)
from paddle_sft.exporting.publishing import check_upload, upload, write_card
from paddle_sft.files import write_json
from paddle_sft.loading.description import check_trainable, model_source, within_context
from paddle_sft.loading.frozen import check_reference
from paddle_sft.loading.source import ModelSource
from paddle_sft.objectives.registry import row_length
from paddle_sft.training.fitting import lack_of_memory
from paddle_sft.workflows.caller import Caller, prepare_and_join
from paddle_sft.workflows.evaluate import (
    Metrics,
    evaluate,
    log_size,
    prepare_evaluation,
    prepare_prediction,
    row_counts,
)

logger = logging.getLogger(__name__)


def train(config: SFTConfig, caller: Caller, before_finishing: Callable[[Metrics], None] | None = None) -> Metrics:
    """Trains, evaluates and saves. With `do_train` false, it only evaluates.

    `quantize` has more to do afterwards. Its `before_finishing` gets the results on the first rank, before the run is
    marked as finished. The tuned model is then not the result, so it is not uploaded.
    """
    _refuse_quantization_keys(config)
    if not config.do_train:
        return evaluate(config, caller)
    folder = Path(config.require("output_dir", "the folder for the tuned model")).expanduser()
    config.require("dataset_name_or_path", "your data file")
    dashboards(config)
    check_writable(config)
    config = with_task_defaults(config.replace(push_to_hub=False) if before_finishing else config)
    source = model_source(config)
    architecture, tokenizer = source.architecture, source.tokenizer
    check_trainable(config, architecture, source.adapter is not None)
    config = within_context(config, architecture)
    check_reference(config, source)
    data, topology = prepare_and_join(config, caller, lambda: _prepare(config, source))
    train_set, eval_sets, test_set, retained = data
    evaluates = bool(eval_sets or retained) and config.do_eval is not False
    from paddle_sft.loading.load import load_model
    from paddle_sft.parallel.device import device_kind
    from paddle_sft.training.callbacks import RunConfigFile
    from paddle_sft.training.trainer import SFTTrainer

    if topology.is_main and isinstance(train_set, PackedDataset):
        on_cpu, ranks_here = device_kind() == "cpu", int(os.environ.get("PADDLE_LOCAL_SIZE") or 1)
        if warning := lack_of_memory(source, train_set, config, topology.degrees, on_cpu, ranks_here):
            logger.warning(warning)
    model, _ = load_model(str(config.model_name_or_path), config)
    trainer = SFTTrainer(
        model=model,
        tokenizer=tokenizer,
        args=config.replace(do_eval=evaluates, validation_split=None, push_to_hub=False),
        train_dataset=train_set,
        eval_dataset=eval_sets,
        retain_dataset=retained,
        callbacks=[RunConfigFile(folder, config)],
    )
    with trainer.holding_folder():
        with caller.saving_on_signals(trainer):
            trained = trainer.train()
        # After a signal that came past the last step, the model is saved. Stop now if more long work is to come.
        signal = max(topology.world.gather(trainer.stop_signal))
        if signal and test_set:
            raise StoppedError(signal, folder, resumes=config.resume_from_checkpoint is not False)
        results = {"global_step": trained.global_step, **trained.metrics}
        results |= {f"train_{name}": value for name, value in train_set.stat().items() if name.endswith("rows")}
        if eval_sets:
            results |= row_counts("eval", eval_sets)
        if test_set:
            results |= {**trainer.predict(test_set).metrics, **row_counts("test", test_set)}
        topology.on_main(lambda: write_json(folder / "all_results.json", results))
        topology.on_main(lambda: write_card(folder, "train", config, source, results))
        if before_finishing:
            topology.on_main(lambda: before_finishing(results))
    if signal and before_finishing:
        raise StoppedError(signal, folder, resumes=config.resume_from_checkpoint is not False)
    logger.info("saved the model and report.html in %s", folder)
    upload(folder, config)
    return results


def _refuse_quantization_keys(keys: QuantizationKeys) -> None:
    for name in ("quant_type", *METHOD_KEYS, "max_ppl_increase"):
        if getattr(keys, name) and keys.do_ptq is None:
            raise SettingError(name, "has no effect on `train` without do_ptq; set that, or use `paddle-sft quantize`")


def _prepare(
    config: SFTConfig, source: ModelSource
) -> tuple[PackedDataset | RowStream, EvaluationSets | None, EvaluationSets | None, PackedDataset | None]:
    start = check_can_start(config, source.folders())
    check_upload(config, source.base)
    check_room_for_run(config, source.architecture, source.adapter, None, start)
    config = with_date_of_run(config)
    maker = SetMaker(source.tokenizer.configured(config), config, row_length(source.architecture, config))
    held_out = held_out_rows(config) if config.do_eval is not False else {}
    check_evaluation_keys(config, bool(held_out), bool(config.retain_dataset))
    train_set = training_set(config, maker.tokenizer)
    if isinstance(train_set, RowStream):
        logger.info("train: a stream, read as it is needed")
    else:
        log_size("train", train_set)
    if retained := retained_set(config, maker.tokenizer):
        log_size("retain", retained)
    return train_set, prepare_evaluation(maker, held_out) if held_out else None, prepare_prediction(maker), retained
