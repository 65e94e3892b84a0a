"""What a command does to publish its result: the model card, and the upload. Nothing here imports Paddle.

`python -m paddle_sft.exporting.publishing --output_dir DIR` uploads a result that is already there.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from paddle_sft.config.settings import SFTConfig
from paddle_sft.config.sources import read_config
from paddle_sft.errors import InputError, RunError
from paddle_sft.exporting.cards import Origin, describe
from paddle_sft.exporting.uploading import checked_repository, send
from paddle_sft.loading.source import ModelSource


def write_card(
    folder: Path, command: str, config: SFTConfig, source: ModelSource, scores: Mapping[str, object]
) -> None:
    """Call it on the first rank, once the result is in `folder`. `scores` is what the command returns."""
    describe(folder, command, config, Origin(source.base, source.folders(), source.architecture), scores)


def check_upload(config: SFTConfig, base: str | None = None) -> None:
    """Before any work. Only the first rank checks, since the others need no token."""
    if _uploads(config):
        checked_repository(_folder(config), config, [base])


def upload(folder: Path, config: SFTConfig, commit_message: str | None = None) -> str | None:
    """The address of the repository, or None without `push_to_hub` and on all ranks but the first.

    Call it once the run is marked as finished. The other ranks need not wait, and could time out if they did.
    """
    return send(folder, config, commit_message or "Upload with paddle_sft") if _uploads(config) else None


def main(arguments: Sequence[str]) -> int:
    try:
        config = read_config([*arguments, "--push_to_hub", "true"])
        check_upload(config)
        print(upload(_folder(config), config))
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


def _uploads(config: SFTConfig) -> bool:
    return config.push_to_hub and os.environ.get("PADDLE_TRAINER_ID", "0") == "0"


def _folder(config: SFTConfig) -> Path:
    return Path(config.require("output_dir", "the folder of the result that push_to_hub uploads")).expanduser()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
