"""A SentencePiece model as a `tokenizers` tokenizer, which also gives the character offsets that masks need."""

import logging
import re
from pathlib import Path

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from paddle_sft.errors import InputError

logger = logging.getLogger(__name__)

_SPACE = "▁"
_AT_EITHER_END = r"\A |(?<![ ▁])[ ▁]+\z"
_Kind = ModelProto.SentencePiece
_REMEDY = "put the model's own tokenizer.json beside it"
_PROBES = ["She said: the 12 hens, 你好!\nYes.", "def f(x):\n    return  x\t# é 🦙 "]
_MOST_PROBED_SYMBOLS = 200


def read_sentencepiece(path: Path) -> ModelProto:
    try:
        content = path.read_bytes()
        model = ModelProto.FromString(content)
        sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(content)
    except Exception:  # Protobuf and SentencePiece each have their own errors, and neither says more.
        raise InputError(f"{path}: not a SentencePiece model, or a damaged one; fetch it again, or {_REMEDY}") from None
    trainer = model.trainer_spec
    unsupported = {
        f"model_type {TrainerSpec.ModelType.Name(trainer.model_type)}": trainer.model_type
        not in (TrainerSpec.BPE, TrainerSpec.UNIGRAM),
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        "escape_whitespaces false": not model.normalizer_spec.escape_whitespaces,
        "a denormalization rule": model.denormalizer_spec.precompiled_charsmap,
        "a piece of type UNUSED": any(piece.type == _Kind.UNUSED for piece in model.pieces),
    }
    if name := next((name for name, is_used in unsupported.items() if is_used), None):
        raise InputError(f"{path}: {name} is not implemented; {_REMEDY}")
    return model


def converted(path: Path, model: ModelProto, spaces_every_part: bool) -> Tokenizer:
    """`spaces_every_part`: whether a model that puts a space before a text does so after each special token too."""
    is_bpe, adds_space = model.trainer_spec.model_type == TrainerSpec.BPE, model.normalizer_spec.add_dummy_prefix
    tokenizer = Tokenizer(_bpe(path, model) if is_bpe else _unigram(model))
    symbols = [piece.piece for piece in model.pieces if piece.type == _Kind.USER_DEFINED]
    steps, splits = _normalizers(model), []
    # SentencePiece finds a user's symbols after it has placed the spaces, but no rule of its own changes them.
    unchanged = {symbol for symbol in symbols if normalizers.Sequence(steps).normalize_str(symbol) == symbol}
    if adds_space and spaces_every_part:
        steps.append(normalizers.Prepend(_SPACE))
        if unchanged:
            # An added token's own text is normalized too, and with a space before it, it would match only after one.
            either = "|".join(map(re.escape, sorted(unchanged)))
            steps.append(normalizers.Replace(Regex(rf"\A{_SPACE}(?=(?:{either})\z)"), ""))
    elif adds_space:
        splits.append(pre_tokenizers.Metaspace(_SPACE, "first", split=False))
    if model.trainer_spec.byte_fallback and not is_bpe:
        # Or a text that spells a byte's name would be read as that byte.
        splits.append(pre_tokenizers.Split(Regex("<(?=0x[0-9A-F]{2}>)"), "merged_with_previous"))
    tokenizer.normalizer = normalizers.Sequence(steps)
    if splits:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    joining = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*joining, *([decoders.Strip(" ", 1, 0)] if adds_space else [])])
    tokenizer.add_tokens([AddedToken(symbol, normalized=symbol in unchanged) for symbol in symbols])
    tokenizer.add_special_tokens([p.piece for p in model.pieces if p.type in (_Kind.CONTROL, _Kind.UNKNOWN)])
    _check_same_ids(path, model, tokenizer, symbols)
    return tokenizer


def _normalizers(model: ModelProto) -> list[normalizers.Normalizer]:
    rules = model.normalizer_spec
    steps = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(_AT_EITHER_END), "")]
    return [*steps, normalizers.Replace(" ", _SPACE)]


def _bpe(path: Path, model: ModelProto) -> models.BPE:
    """SentencePiece keeps no merges: it joins the two neighbours that make the piece with the highest score."""
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == _Kind.NORMAL}
    vocabulary = {piece.piece: number for number, piece in enumerate(model.pieces)}
    if unknown := sorted(set("".join(scores)) - vocabulary.keys()):
        message = "%s: %s are in longer pieces but are none themselves, so those pieces are never used"
        logger.warning(message, path, ascii(unknown[:10]))
    # Of equal scores it takes the leftmost, which makes the left part grow. Runs of spaces often have one score.
    merges = sorted(
        (-score, -cut, cut - len(piece), piece[:cut], piece[cut:])
        for piece, score in scores.items()
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    )
    return models.BPE(
        vocabulary,
        [merge[3:] for merge in merges],
        unk_token=model.pieces[_unknown_id(model)].piece,
        fuse_unk=True,
        byte_fallback=model.trainer_spec.byte_fallback,
    )


def _unigram(model: ModelProto) -> models.Unigram:
    pieces = [(piece.piece, piece.score) for piece in model.pieces]
    return models.Unigram(pieces, _unknown_id(model), model.trainer_spec.byte_fallback)


def _unknown_id(model: ModelProto) -> int:
    return next(number for number, piece in enumerate(model.pieces) if piece.type == _Kind.UNKNOWN)


def _check_same_ids(path: Path, model: ModelProto, tokenizer: Tokenizer, symbols: list[str]) -> None:
    original = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    spaced = (symbol.replace(_SPACE, " ") for symbol in symbols[:: 1 + len(symbols) // _MOST_PROBED_SYMBOLS])
    for text in [*_PROBES, *(f"a{symbol}a {symbol} a" for symbol in spaced)]:
        # A unigram model may score two orders of the same pieces equally, and then rounding decides.
        if sorted(tokenizer.encode(text).ids) != sorted(original.encode(text)):
            raise InputError(f"{path}: converted, it gives other ids for {text!r}; {_REMEDY}")
