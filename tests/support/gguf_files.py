"""A model's folder as a float32 GGUF file."""

from functools import partial

from gguf import GGMLQuantizationType

from paddle_sft.config.hub import read_json_object
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.exporting.llama_cpp.gguf_file import Stored, write_gguf
from paddle_sft.exporting.llama_cpp.tensors import file_tensors
from paddle_sft.exporting.llama_cpp.vocabulary import add_vocabulary
from paddle_sft.models.families import parse_architecture
from tests.support import toys

QUICK = "-t", "1", "--threads-http", "2", "--fit", "off"


def write_f32(folder, path, tokenizer=None, stops=(), spoil=lambda writer: None):
    """`spoil` may change the keys before they are written."""
    spec, weights = parse_architecture(read_json_object(folder / "config.json")), toys.read_weights(folder)
    tensors = {
        tensor.name: Stored(
            tensor.shape, GGMLQuantizationType.F32, partial(tensor.make, *(weights[name] for name in tensor.sources))
        )
        for tensor in file_tensors(spec)
    }

    def describe(writer):
        add_vocabulary(writer, tokenizer or Tokenizer(folder), spec.vocab_size, stops)
        spoil(writer)

    write_gguf(path, spec, tensors, describe)
    return path
