"""The keys that upload a result."""

from paddle_sft.config.keys import Keys, key


class UploadKeys(Keys):
    """Uploading"""

    push_to_hub: bool = key(False, "upload the result, with its model card, to the Hugging Face hub")
    hub_model_id: str | None = key(None, "the repository, as NAME or OWNER/NAME; unset: the name of output_dir")
    hub_private_repo: bool | None = key(None, "false makes a new repository public; unset: it is private")
    hub_revision: str | None = key(None, "the branch, made if it is new; unset: main", coerce_numbers_to_str=True)
