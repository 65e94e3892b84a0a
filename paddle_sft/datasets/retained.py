"""The rows that a model should stay good at."""

from collections.abc import Iterable
from itertools import islice

from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.config.token_keys import LengthKeys, TemplateKeys
from paddle_sft.data.chat.fields import Fields
from paddle_sft.data.chat.formats import field_sets
from paddle_sft.data.readers import FileRows, rows_of
from paddle_sft.data.readers.locate import files_of
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.errors import InputError

# The masks, and the keys that choose and order rows, belong to the task.
_KEYS_THAT_APPLY = {
    *TemplateKeys.model_fields,
    *LengthKeys.model_fields,
    *("encoding", "sample_by", "skip_bad_rows", "pack_cached_folder", "preprocessing_num_workers", "disable_tqdm"),
    *("packing", "no_shuffle", "seed", "data_seed", "per_device_train_batch_size", "gradient_accumulation_steps"),
    "average_tokens_across_devices",
}
_FIELD_KEYS = {"prompt_field", "response_field", "text_field"}


def retained_set(
    config: SFTConfig, tokenizer: Tokenizer, given: PackedDataset | Iterable[object] | None = None
) -> PackedDataset | None:
    """Of the `given` rows, or else of `retain_dataset`. None if there are neither."""
    if isinstance(given, PackedDataset):
        return given
    if given is None and not config.retain_dataset:
        if config.max_forgetting is not None and config.do_train:
            config.require("retain_dataset", "the text or chats that max_forgetting is measured on")
        return None
    own = SFTConfig(**config.model_dump(include=_KEYS_THAT_APPLY, exclude_unset=True), do_train=False)
    try:
        files = files_of(str(config.retain_dataset), "train") if given is None else []
    except InputError as error:
        raise SettingError("retain_dataset", str(error)) from None
    if fields := config.model_dump(include=_FIELD_KEYS, exclude_none=True):
        given = None if given is None else list(given)
        named = own.replace(**fields)
        own = named if _has_fields(given or FileRows(files, named), named) else own
    return PackedDataset(FileRows(files, own) if given is None else given, tokenizer, own)


def _has_fields(rows: Iterable[object], config: SFTConfig) -> bool:
    """The task's own columns may be those of these rows too, or not."""
    (names,) = field_sets(config)
    try:
        return all(Fields(row).keys() >= set(names) for row in islice(rows_of(rows), 1))
    except InputError:
        return False
