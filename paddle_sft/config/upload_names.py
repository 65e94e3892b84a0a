"""Other tools' keys for uploading. They have no effect until `push_to_hub` is set."""

from contextlib import suppress
from pathlib import Path

from paddle_sft.config.draft import Draft
from paddle_sft.config.problems import typed

_ONLY_THE_RESULT = "only the final result is uploaded, and no checkpoint"


def take_upload_names(draft: Draft) -> None:
    """Call it once all other keys are in the draft."""
    if not _is_on(draft.values.get("push_to_hub")):
        return
    for name, take in _TAKERS.items():
        if draft.idle.pop(name, None) and (value := draft.value_given(name)) not in (None, ""):
            with draft.blaming(name):
                take(draft, name, value)


def _is_on(value: object) -> bool:
    with suppress(ValueError):
        return bool(typed(value, bool))
    return False


def _strategy(draft: Draft, name: str, value: object) -> None:
    if str(value).lower() != "end":
        raise ValueError(f"{_ONLY_THE_RESULT}; set it to end")


def _of_checkpoints(draft: Draft, name: str, value: object) -> None:
    if typed(value, bool):
        raise ValueError(f"{_ONLY_THE_RESULT}; remove the key")


def _revision(draft: Draft, name: str, value: object) -> None:
    draft.put("hub_revision", str(value), draft.given[name])


def _repository(draft: Draft, name: str, value: object) -> None:
    """transformers' older pair of keys."""
    model, owner = draft.value_given("push_to_hub_model_id"), draft.value_given("push_to_hub_organization")
    model = model or Path(str(draft.values.get("output_dir") or "")).name
    draft.put("hub_model_id", f"{owner}/{model}" if owner else str(model), draft.given[name])


_TAKERS = {
    "hub_strategy": _strategy,
    "hub_always_push": _of_checkpoints,
    "push_to_hub_revision": _of_checkpoints,
    "hub_model_revision": _revision,
    "push_to_hub_model_id": _repository,
    "push_to_hub_organization": _repository,
}
