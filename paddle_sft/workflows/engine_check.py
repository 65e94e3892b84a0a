"""Scoring a corpus in llama.cpp. It gives the input of the head, so that no logits have to be sent or stored."""

import logging
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from paddle_sft.data.batch import Batch
from paddle_sft.evaluation.corpus import Corpus
from paddle_sft.evaluation.divergence import Predictions
from paddle_sft.evaluation.perplexity import Measurement
from paddle_sft.exporting.llama_cpp.server import LlamaServer
from paddle_sft.models.spec import ModelSpec
from paddle_sft.parallel.topology import Topology
from paddle_sft.workflows.model_steps import Scored

logger = logging.getLogger(__name__)

# The KL between llama.cpp and us on one file: in float32, and where it rounds activations to the weights' type.
_MOST_KL = {True: 1e-3, False: 0.1}
_FEWEST_SCORED, _COMPARED_TOKENS = 256, 20


def compared_examples(corpus: Corpus) -> list[int]:
    """The longest, on which a wrong window or rope shows, and enough others that no single token decides."""
    longest = max(range(len(corpus.examples)), key=lambda index: len(corpus.examples[index]))
    count = int(np.searchsorted(np.cumsum(corpus.scored_by_example), _FEWEST_SCORED)) + 1
    return sorted({longest, *range(min(count, len(corpus.examples)))})


def score_in_llama_cpp(
    server: LlamaServer, corpus: Corpus, read_back: Predictions, architecture: ModelSpec, is_exact: bool
) -> tuple[Scored, list[str]]:
    """`read_back` is how we run the same file on `compared_examples`. The list says where llama.cpp differs from it."""
    predictions, groups_of = replace(read_back, corpus=corpus, inputs={}), corpus.group_finder()
    sums = np.zeros(len(corpus.scored_by_group))
    for index in range(len(corpus.examples)):
        batch = Batch.of([corpus.examples[index]])
        inputs = server.head_inputs(batch.input_ids.tolist())[batch.scored] * np.float32(architecture.logit_scale)
        predictions.inputs[index] = inputs
        np.add.at(sums, groups_of(index), predictions.losses(inputs, batch.targets))
    scored = Scored(Measurement(corpus, sums), predictions)
    if not np.isfinite(sums).all():
        return scored, ["in llama.cpp, its loss is not a number"]
    logger.info(f"exported model, in llama.cpp: perplexity {scored.measurement.metrics()['ppl']:.4f}")
    compared = dict(enumerate(predictions.inputs[index] for index in compared_examples(corpus)))
    return scored, _differences(server, compared, read_back, _MOST_KL[is_exact])


def _differences(server: LlamaServer, inputs: dict[int, np.ndarray], ours: Predictions, most: float) -> list[str]:
    divergence = replace(ours, inputs=inputs).agreement_with(ours, Topology())["kl"]
    if divergence is None or not divergence <= most:
        return [f"llama.cpp's predictions lie a KL of {divergence:.3g} from what the same weights give here"]
    # Its own head, with any scale and cap, on the last token of the first example.
    batch = Batch.of([ours.corpus.examples[0]])
    theirs = server.next_log_probabilities(batch.input_ids[: batch.scored[-1] + 1].tolist(), _COMPARED_TOKENS)
    own = log_softmax(ours.logits(inputs[0][-1:]).numpy()[0])[list(theirs)]
    spread = float(np.square(own - list(theirs.values())).mean() / 2)
    return [] if spread <= most else ["llama.cpp's head gives other probabilities than the same weights give here"]
