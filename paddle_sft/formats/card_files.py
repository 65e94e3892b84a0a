"""A result's model card on the disk. Its last line has a checksum, which shows whether a user has edited it."""

import logging
import re
from itertools import chain, count
from pathlib import Path

from paddle_sft.config.hub import CARD, CARD_RECORD
from paddle_sft.files import new_checksum, write_text

logger = logging.getLogger(__name__)

_OTHER_NAME = re.compile(r"MODEL_CARD(-\d+)?\.md")
_SEAL = re.compile(r"<!-- paddle_sft card ([0-9a-f]{16}) -->\n?")


def card_files(folder: Path) -> list[str]:
    """The names that go when the result in `folder` is replaced. An edited card is the user's, so it stays."""
    return [CARD_RECORD, *(name for name, text in _cards(folder).items() if _is_untouched(text))]


def card_with_seal(folder: Path, seal: str) -> Path | None:
    """The card that was written with this checksum, also if it has been edited since."""
    return next((folder / name for name, text in _cards(folder).items() if seal in _SEAL.findall(text)), None)


def place_card(folder: Path, text: str) -> str:
    """Writes a card in the place of our earlier one, or beside a README.md of the user's. Gives its checksum."""
    seal, ours = _checksum(text), set(card_files(folder)) - {CARD_RECORD}
    path = card_with_seal(folder, seal)
    if path is None:
        names = chain([CARD, "MODEL_CARD.md"], (f"MODEL_CARD-{number}.md" for number in count(2)))
        path = next(folder / name for name in names if name in ours or not (folder / name).exists())
        write_text(path, f"{text}<!-- paddle_sft card {seal} -->\n")
        if path.name not in (CARD, *ours):
            logger.warning("%s is yours, or has your edits, so it stays; the new card is %s", folder / CARD, path.name)
    for name in ours - {path.name}:
        (folder / name).unlink()
    return seal


def _cards(folder: Path) -> dict[str, str]:
    others = sorted(path for path in folder.glob("MODEL_CARD*.md") if _OTHER_NAME.fullmatch(path.name))
    paths = filter(Path.is_file, [folder / CARD, *others])
    return {path.name: path.read_text(encoding="utf-8", errors="replace") for path in paths}


def _is_untouched(text: str) -> bool:
    found = _SEAL.search(text)
    return bool(found and found.end() == len(text) and found[1] == _checksum(text[: found.start()]))


def _checksum(text: str) -> str:
    digest = new_checksum()
    digest.update(text.encode())
    return digest.hexdigest()
