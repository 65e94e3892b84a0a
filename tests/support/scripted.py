"""A tiny model that can write any text, and a way to dictate what it answers. Decoding itself runs as always."""

from paddle_sft.data.tokenizer import Tokenizer
from tests.support.chats import CHATML, write_bpe
from tests.support.toys import write_model


def write_speaker(folder, template=CHATML, seed=0):
    write_model(folder, seed, vocab_size=320, num_hidden_layers=1, bos_token_id=0, eos_token_id=1)
    return write_bpe(folder, template)


def dictate(monkeypatch, folder, *scripts):
    """Each script is for the next model that loads: a word of the prompt -> the answer, or one for each sample.

    The word that stands last in the prompt decides.
    """
    from paddle_sft.inference import sampling
    from paddle_sft.loading import load

    tokenizer, load_model, loaded = Tokenizer(folder), load.load_model, []

    class Dictated(sampling.Sampler):
        def __init__(self, keys, seed, prompt, sample=0):
            super().__init__(keys, seed, prompt, sample)
            script, text = scripts[(len(loaded) - 1) % len(scripts)], tokenizer.decode(prompt)
            answer = script[max(script, key=text.rfind)]
            self.tokens = iter(tokenizer.encode(answer if isinstance(answer, str) else answer[sample]))

        def next_token(self, logits):
            return next(self.tokens, tokenizer.eos_token_id)

    monkeypatch.setattr(sampling, "Sampler", Dictated)
    monkeypatch.setattr(load, "load_model", lambda *given: loaded.append(given) or load_model(*given))
