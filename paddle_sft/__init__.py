"""Packed, token-exact fine-tuning of language models on PaddlePaddle."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "InputError",
    "PackedDataset",
    "SFTConfig",
    "SFTTrainer",
    "Task",
    "export",
    "generate",
    "load_dataset",
    "load_model",
    "merge",
    "perplexity",
    "quantize",
    "register_task",
]

if TYPE_CHECKING:
    from paddle_sft.config.settings import SFTConfig
    from paddle_sft.data.readers import load_dataset
    from paddle_sft.datasets.packed import PackedDataset
    from paddle_sft.errors import InputError
    from paddle_sft.evaluation.generation import generate
    from paddle_sft.evaluation.tasks import Task, register_task
    from paddle_sft.loading.load import load_model
    from paddle_sft.training.trainer import SFTTrainer
    from paddle_sft.workflows.export import export
    from paddle_sft.workflows.merge import merge
    from paddle_sft.workflows.perplexity import perplexity
    from paddle_sft.workflows.quantize import quantize

# Names load on first use: importing Paddle takes seconds and changes the environment.
_WITHOUT_PADDLE = {
    "InputError": "errors",
    "PackedDataset": "datasets.packed",
    "SFTConfig": "config.settings",
    "Task": "evaluation.tasks",
    "export": "workflows.export",
    "load_dataset": "data.readers",
    "merge": "workflows.merge",
    "perplexity": "workflows.perplexity",
    "quantize": "workflows.quantize",
    "register_task": "evaluation.tasks",
}
_WITH_PADDLE = {
    "SFTTrainer": "training.trainer",
    "generate": "evaluation.generation",
    "load_model": "loading.load",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _WITH_PADDLE:
        from paddle_sft.errors import require_paddle

        require_paddle()
    module = {**_WITHOUT_PADDLE, **_WITH_PADDLE}[name]
    return getattr(import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
