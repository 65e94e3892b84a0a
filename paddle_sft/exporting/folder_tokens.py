"""Whether a saved folder gives the model the tokens that its source does, and ends its answers in the same places."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from paddle_sft.config.hub import read_json_object
from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.chat.conversation import Conversation
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError
from paddle_sft.exporting.llama_cpp import probes
from paddle_sft.formats.model_folder import listed_stop_tokens


def folder_token_problems(
    folder: Path, tokenizer: Tokenizer, config: SFTConfig, stop_token_ids: set[int], chats: Sequence[Conversation]
) -> Iterator[str]:
    """The folder must have the template and the system message without the keys that chose them."""
    saved = Tokenizer(folder).configured(config.replace(chat_template=None, prompt_format=None, system=None))
    for name, text in probes.TEXTS.items():
        if saved.encode(text, add_special_tokens=True) != tokenizer.encode(text, add_special_tokens=True):
            yield f"the plain {name} text gets other tokens"
    for name, chat in {**probes.CHATS, **{f"your conversation {n}": chat for n, chat in enumerate(chats, 1)}}.items():
        if _prompt_ids(saved, chat) != _prompt_ids(tokenizer, chat):
            yield f"{name} gets other tokens"
    listed = listed_stop_tokens({}, read_json_object(folder / "generation_config.json"))
    if listed != stop_token_ids:
        yield f"generation_config.json has the stop tokens {sorted(listed)}, and the source {sorted(stop_token_ids)}"


def _prompt_ids(tokenizer: Tokenizer, chat: Conversation) -> list[int] | None:
    """None for a chat that the template refuses."""
    messages = list(chat.messages)
    while messages[1:] and messages[-1].role == "assistant":
        messages.pop()
    try:
        return tokenizer.encode_chat(tokenizer.render_prompt(replace(chat, messages=messages)))[0].tolist()
    except InputError:
        return None
