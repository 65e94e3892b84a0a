"""Running out of memory ends with the keys that would help, in place of a stack trace."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from paddle_sft.config.settings import SFTConfig
from paddle_sft.errors import RunError

# Paddle raises MemoryError, but passes it on as another type from inside a `PyLayer` or a hook.
_SIGNS = re.compile(r"ResourceExhausted|MemoryError|Out of memory|bad_alloc|Fail to alloc memory")


@contextmanager
def explaining_lack_of_memory(config: SFTConfig) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError, RuntimeError, SystemError) as error:
        if isinstance(error, RunError) or not (isinstance(error, MemoryError) or _SIGNS.search(str(error))):
            raise
        raise RunError(f"out of memory; {memory_remedies(config)}") from None


def memory_remedies(config: SFTConfig) -> str:
    """Those that leave the result as it is come first."""
    trains, keeps_gradients = config.do_train, config.do_train and not config.fuses_update
    remedies = {
        "lower max_tokens_per_pass": keeps_gradients or not trains,
        "set recompute": trains and not config.recompute,
        "lower per_device_eval_batch_size": not trains or config.eval_with_do_generation,
        "launch several ranks with sharding stage3": config.sharding != "stage3",
        "lower per_device_train_batch_size": trains and config.fuses_update,
        "lower max_length": True,
        "set optim adamw_8bit": trains and config.optim == "adamw" and not (config.lora or config.lora_path),
        "set lora or optim adalomo": keeps_gradients and not (config.lora or config.lora_path),
    }
    listed = ", or ".join(remedy for remedy, helps in remedies.items() if helps)
    return listed + ("; `paddle-sft inspect` estimates what each setting needs" if trains else "")
