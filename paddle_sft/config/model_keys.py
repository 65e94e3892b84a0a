"""The keys that say which model is used, with which objective, in which precision, and how it is split over ranks."""

from typing import Literal

from pydantic import field_validator, model_validator

from paddle_sft.config.hub_clients import Hub
from paddle_sft.config.keys import Clash, Keys, key


class ModelKeys(Keys):
    """Model"""

    model_name_or_path: str | None = key(None, "a Hugging Face id, or a folder in Hugging Face or PaddleNLP layout")
    objective: Literal["causal_lm", "simplex_diffusion"] | None = key(None, "what is trained; unset: the model's own")
    download_hub: Hub = key("huggingface", "where the ids of models, adapters and data sets are looked up")
    cache_dir: str | None = key(None, "where downloads are kept; unset: the hub's own cache")
    eos_token: str | None = key(None, "the token that must end an answer; a template that writes another is refused")
    device: str = key(
        "auto",
        "auto, cpu, gpu, gpu:N or another Paddle device",
        pattern=r"^(auto|cpu|([a-z_]+pu|mlu|gcu|sdaa)(:\d+)?)$",
    )
    self_test: bool = key(False, "for `doctor`: check in about a minute that this machine's devices compute rightly")
    recompute: bool = key(False, "gradient checkpointing: less memory, about a third more time")
    save_dtype: Literal["float32", "bfloat16", "float16"] | None = key(
        None, "precision of the saved weights; unset: the precision they were trained in"
    )
    save_format: Literal["huggingface", "paddlenlp"] = key("huggingface", "the layout of the final or merged model")
    merge_base: Literal["float", "quantized"] = key(
        "float", "what `merge` adds a QLoRA adapter to: the float weights, or the rounded ones that it was trained on"
    )
    max_tokens_per_pass: int | None = key(
        None,
        "slice batches into passes of this many tokens, with the same result; "
        "unset: 8192, but on a CPU 2048 to score, and to train 768 (with bf16 2304, or 512 for LoRA; 256 for QLoRA)",
        gt=0,
    )

    def pass_limit(self, on_cpu: bool, trains: bool = True) -> int:
        return self.max_tokens_per_pass or ((768 if trains else 2048) if on_cpu else 8192)


class PrecisionKeys(Keys):
    """Mixed precision"""

    bf16: bool = key(False, "compute in bfloat16 where the device can; otherwise float32, with a message")
    fp16: bool = key(False, "compute in float16 where the device can; otherwise float32, with a message")
    fp16_opt_level: Literal["O1", "O2"] = key("O1", "in 16-bit training, O1 keeps float32 weights and O2 16-bit ones")

    @model_validator(mode="after")
    def _one_precision(self) -> "PrecisionKeys":
        if self.bf16 and self.fp16:
            raise Clash("fp16", "cannot be true together with bf16; keep one")
        return self


class ParallelKeys(Keys):
    """Several ranks"""

    tensor_parallel_degree: int = key(1, "ranks that share each layer's heads, MLP columns and vocabulary", gt=0)
    tensor_parallel_output: bool = key(True, "compute the loss on the split vocabulary; false gathers whole logits")
    pipeline_parallel_degree: int = key(1, "stages that the layers are dealt into", gt=0)
    sharding: Literal["stage1", "stage2", "stage3"] | None = key(
        None, "ZeRO: the data ranks divide 1 the optimizer's state, 2 also the gradients, 3 also the weights (FSDP)"
    )
    sharding_parallel_degree: int | None = key(None, "data ranks that divide one copy; unset: all of them", gt=0)
    average_tokens_across_devices: bool = key(True, "divide by the trained tokens of all ranks, not each rank's own")

    # PaddleNLP writes -1 or "" for a mode that is off.

    @field_validator("tensor_parallel_degree", "pipeline_parallel_degree", mode="before")
    @classmethod
    def _off_is_one(cls, value: object) -> object:
        return 1 if value in (-1, "-1") else value

    @field_validator("sharding", "sharding_parallel_degree", mode="before")
    @classmethod
    def _off_is_unset(cls, value: object) -> object:
        return None if value in (-1, "-1", "") else value
