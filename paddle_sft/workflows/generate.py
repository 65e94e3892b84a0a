"""The work of `generate`: answers to one prompt, to the rows of a file, or in a chat."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import islice

from paddle_sft.checkpoint.run_folder import check_writable, output_folder
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.data.notices import report_notices
from paddle_sft.data.prompts import Prompt, PromptInput, encode_prompts, prompt_notices, read_tools
from paddle_sft.datasets.splits import evaluation_sets
from paddle_sft.files import JsonObject
from paddle_sft.loading.description import model_source
from paddle_sft.objectives.registry import row_length
from paddle_sft.workflows.caller import Caller, launched_ranks, prepare_and_join

Message = Mapping[str, str]


def answer_prompts(config: SFTConfig, caller: Caller) -> JsonObject:
    """Answers `prompt` if it is set, and otherwise each evaluation row."""
    check_writable(config)
    config = config.replace(do_train=False).for_plain_scoring()
    source = model_source(config)
    tokenizer = source.tokenizer

    def prepare() -> list[Prompt]:
        given: Sequence[PromptInput]
        if config.prompt is None:
            given = [row for rows in evaluation_sets(config).values() for row in islice(rows, config.max_eval_samples)]
        else:
            given = [config.prompt]
        prompts = encode_prompts(given, tokenizer, config, row_length(source.architecture, config))
        report_notices(prompt_notices(prompts))
        return prompts

    prompts, topology = prepare_and_join(config, caller, prepare)
    from paddle_sft.evaluation.generation import answer_records, sample_answers
    from paddle_sft.loading.load import load_model
    from paddle_sft.training.results import write_lines

    model, _ = load_model(str(config.model_name_or_path), config)
    with nullcontext() if config.prompt is None else caller.showing_drafts(tokenizer) as watch:
        tokens = sample_answers(model, tokenizer, prompts, config, config.num_samples, watch)
    texts = [[tokenizer.decode(answer, config.skip_special_tokens) for answer in answers] for answers in tokens]
    records = answer_records(prompts, texts)
    if config.prompt is not None:
        return {"prompt": config.prompt, **{name: v for name, v in records[0].items() if name in ("output", "samples")}}
    if (folder := output_folder(config)) and config.save_generation_output:
        topology.on_main(lambda: write_lines(folder / "generated_output.json", records))
    return {"outputs": records}


def start_chat(config: SFTConfig, caller: Caller) -> Callable[[list[Message]], str]:
    """Loads the model, and gives the function that answers a conversation."""
    check_writable(config)
    config = config.replace(do_train=False).for_plain_scoring()
    tokenizer = model_source(config).tokenizer
    if launched_ranks() > 1:
        raise SettingError("prompt", "is missing, and launched ranks cannot chat; set it or eval_dataset")
    prepare_and_join(config, caller, lambda: read_tools(config))
    from paddle_sft.evaluation.generation import sample_answers
    from paddle_sft.loading.load import load_model

    model, _ = load_model(str(config.model_name_or_path), config)

    def reply_to(messages: list[Message]) -> str:
        prompts = encode_prompts([messages], tokenizer, config, row_length(model.architecture, config))
        with caller.showing_drafts(tokenizer) as watch:
            ((tokens,),) = sample_answers(model, tokenizer, prompts, config, watch=watch)
        return tokenizer.decode(tokens, config.skip_special_tokens)

    return reply_to
