"""Answers that are JSON objects: whether they parse, and which of their fields are right."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from paddle_sft.data.answers.values import json_object, same_value
from paddle_sft.evaluation.judging.labels import Labels
from paddle_sft.evaluation.judging.tally import name_parts
from paddle_sft.files import Json, JsonObject

# Keys that are themselves data would each get a metric.
_MOST_NAMED_FIELDS = 50
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_LIKE_NO_TEXT = re.compile(r'true|false|null|-?\d[\d.e+-]*|".*|', re.DOTALL)


def object_in(text: str, may_be_fenced: bool = True) -> JsonObject | None:
    fenced = _FENCED.fullmatch(text) if may_be_fenced else None
    return json_object(fenced[1] if fenced else text)


def label_of(value: Json) -> str | None:
    """A text stands as it is, unless it could be taken for another value. A list or an object is no label."""
    if isinstance(value, dict | list):
        return None
    if isinstance(value, str) and not _LIKE_NO_TEXT.fullmatch(value):
        return value
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False)


@dataclass(frozen=True)
class JsonFields:
    # Each of the commonest fields -> what its metrics' names start with.
    prefixes: dict[str, str]
    labels: list[Labels]

    @classmethod
    def of(cls, references: Sequence[JsonObject]) -> "JsonFields":
        counts = Counter(name for reference in references for name in reference)
        named = [name for name, _ in counts.most_common(_MOST_NAMED_FIELDS)]
        prefixes, labels = {name: f"field_{part}_" for name, part in name_parts(named).items()}, []
        for name, prefix in prefixes.items():
            values = [label_of(reference[name]) for reference in references if name in reference]
            texts = [value for value in values if value is not None]
            if len(texts) == len(values) and (found := Labels.among(texts, name, prefix)):
                labels.append(found)
        return cls(prefixes, labels)

    def scores(self, given: JsonObject | None, reference: JsonObject) -> Iterator[tuple[str, float, float]]:
        """Each metric's name, amount and size. An answer that does not parse has no field right."""
        yield "json_valid", given is not None, 1
        fields = given or {}
        right = {name: name in fields and same_value(fields[name], value) for name, value in reference.items()}
        if right:
            yield "json_field_accuracy", sum(right.values()), len(right)
        for name in (name for name in right if name in self.prefixes):
            yield f"{self.prefixes[name]}accuracy", right[name], 1
