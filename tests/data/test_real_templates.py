"""Published templates against transformers, with rows of each kind."""

import json
import re
from collections import Counter

import pytest

from paddle_sft import InputError, SFTConfig
from paddle_sft.data.templates.adapting import NOTICES
from paddle_sft.data.tokenizer import Tokenizer
from tests.support.chats import ROWS, TAG, encoded, write_tagged_bpe

# Each word of the rows -> whether it is trained, and what a notice calls it.
WORDS = {
    **dict.fromkeys(["Answer1", "Answer2"], (True, "an answer")),
    **dict.fromkeys(["Thought1", "Thought2"], (True, "have reasoning")),
    **dict.fromkeys(["Brest", "Cork"], (True, "have (a|arguments of a) tool call")),
    **dict.fromkeys(["Question1", "Question2", "Bebrief", "Lowtide", "Hightide"], (False, None)),
    **dict.fromkeys(["Tidetable", "Harbour"], (False, "tool's definition")),
    "Beside": (True, "text beside a tool call"),
}


@pytest.fixture(scope="module")
def cases(real_data, tmp_path_factory, ask_transformers):
    """For each template and row: ours or our refusal, and transformers' text under the stock and the saved template."""
    sources = {file.stem: file.read_text() for file in sorted((real_data / "chat_templates").glob("*.jinja"))}
    tags = {tag for source in sources.values() for tag in re.findall(TAG, source)}
    folder = write_tagged_bpe(tmp_path_factory.mktemp("tagged"), tags)
    base, found, jobs = Tokenizer(folder), {}, []
    for name, source in sources.items():
        tokenizer = base.configured(SFTConfig(chat_template=source))
        for kind, row in ROWS.items():
            try:
                found[name, kind] = _, _, notices = encoded(row, tokenizer)
            except InputError as error:
                found[name, kind], notices = str(error), []
            jobs += [
                (one, [row])
                for one in (
                    source,
                    tokenizer.template.saved_source,
                    tokenizer.trained_on(notices).template.saved_source,
                )
            ]
    texts = [text for (text,) in ask_transformers("render_rows", tokenizer=folder, jobs=jobs)]
    return {case: (ours, *texts[3 * index : 3 * index + 3]) for index, (case, ours) in enumerate(found.items())}


def test_text_equals_transformers_or_a_notice_says_why_or_a_refusal_gives_the_cure(cases):
    outcomes = {}
    for case, (ours, theirs, *_) in cases.items():
        if isinstance(ours, str):
            assert theirs is None, (case, ours)
            assert "set chat_template" in ours
        elif ours[0] != theirs:
            assert set(ours[2]) & set(NOTICES.values()), case
        outcomes[case] = "refused" if isinstance(ours, str) else "equal" if ours[0] == theirs else "named"
    main = ("plain", "multi-turn", "tool", "reasoning")
    print(Counter(outcomes.values()), Counter(outcome for (_, kind), outcome in outcomes.items() if kind in main))


def test_the_saved_template_gives_the_trained_text_in_transformers(cases):
    loaded = {case: (ours[0], *saved) for case, (ours, _, *saved) in cases.items() if not isinstance(ours, str)}
    assert [case for case, texts in loaded.items() if len(set(texts)) > 1] == []


def test_each_word_is_trained_or_is_context_or_is_named(cases):
    wrong = []
    for (name, kind), (ours, *_) in cases.items():
        if isinstance(ours, str):
            continue
        text, trained, notices = ours
        for word in (word for word in WORDS if word in json.dumps(ROWS[kind])):
            is_trained, called = WORDS[word]
            is_right = word in text and (word in "".join(trained)) == is_trained
            is_named = called and any(re.search(called + ".*(leaves out|not trained)", notice) for notice in notices)
            if not (is_right or is_named):
                wrong.append((name, kind, word))
    assert wrong == []


def test_the_last_answers_reasoning_is_trained_under_every_template(cases):
    last = {"reasoning": "Thought1", "think tags": "Thought1", "earlier reasoning": "Thought2"}
    for (name, kind), (ours, *_) in cases.items():
        if kind in last and not isinstance(ours, str):
            assert last[kind] in ours[1][-1], (name, kind)
            assert ours[0].partition("Question1")[2].count("<think>") <= len(ours[1]), (name, kind)
