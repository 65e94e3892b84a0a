"""Runs in the reference environment: `python torch_side.py FOLDER` saves files, and reads real loaders."""

import json
import sys
from collections import OrderedDict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.utils import data

from paddle_sft.compat.torch_data import as_fields, items_of

IDS = torch.tensor([[1, 5, 6, 2], [1, 7, 8, 2], [1, 9, 10, 2]])
ROWS = [{"input_ids": ids} for ids in IDS.tolist()]


def save_files(folder):
    wide = torch.zeros(5, 9, dtype=torch.int32)
    wide[1:4, 1::2] = IDS
    contents = {
        "rows": ROWS,
        "rows_of_views": [OrderedDict(input_ids=row) for row in IDS],
        "columns": {"input_ids": IDS.tolist()},
        "tensor": IDS,
        "tensors": list(IDS),
        "transposed": {"input_ids": IDS.t().contiguous().t()},
        "strided": wide[1:4, 1::2],
        "bfloat16": {"input_ids": IDS.to(torch.bfloat16)},
        "uint16": IDS.to(torch.uint16),
        "parameter": torch.nn.Parameter(IDS.float()),
    }
    for name, content in contents.items():
        torch.save(content, folder / f"good_{name}.pt")
    torch.save(contents["rows_of_views"], folder / "good_legacy.pt", _use_new_zipfile_serialization=False)
    torch.save((IDS, torch.tensor([1.0, 1, 1, 0], dtype=torch.bfloat16).expand(3, 4), IDS), folder / "masked.pt")
    torch.save((IDS * 100).to(torch.bfloat16), folder / "rounded.pt")
    torch.save(data.TensorDataset(IDS), folder / "object.pt")


def save_weights(folder):
    """The same tensors in each way that torch saves them, and as safetensors."""
    torch.manual_seed(0)
    flat, layer = torch.randn(200), torch.nn.Linear(3, 5)
    state = layer.state_dict()
    state.update(
        tied=layer.weight,
        half=torch.randn(4, 6).half(),
        brain=torch.randn(6, 4).bfloat16().t(),
        first=flat[3:27].view(4, 6),
        strided=flat[40:160].view(4, 5, 6)[1:, ::2, 1:5],
        expanded=flat[:6].expand(4, 6),
        scalar=flat[7],
        empty=torch.zeros(0, 3),
    )
    for name in ("zip", "legacy", "shards", "safe"):
        (folder / name).mkdir()
    torch.save(state, folder / "zip/pytorch_model.bin")
    torch.save(state, folder / "legacy/pytorch_model.bin", _use_new_zipfile_serialization=False)
    places = {name: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, name in enumerate(state)}
    for file in set(places.values()):
        torch.save({name: state[name] for name in state if places[name] == file}, folder / "shards" / file)
    (folder / "shards/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    save_file({name: t.detach().contiguous().clone() for name, t in state.items()}, folder / "safe/model.safetensors")
    torch.save({"model": state, "step": 3}, folder / "wrapped.bin")
    for file in folder.glob("*/convert.safetensors"):
        torch.save(load_file(file), file.with_name(f"{file.parent.name}.bin"))
        file.unlink()


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def read_loaders():
    texts = [" ".join(map(str, ids)) for ids in IDS.tolist()]

    def tokenize(batch):
        return {"input_ids": torch.tensor([list(map(int, text.split())) for text in batch])}

    sources = {
        "tensor data set": data.TensorDataset(IDS),
        "subset": data.Subset(ROWS * 2, [0, 1, 2]),
        "shuffled loader": data.DataLoader(ROWS, batch_size=2, shuffle=True),
        "sampled loader": data.DataLoader(ROWS * 2, batch_size=2, sampler=data.SubsetRandomSampler([0, 1, 2])),
        "distributed loader": data.DataLoader(ROWS, sampler=data.DistributedSampler(ROWS, num_replicas=2, rank=0)),
        "loader of a stream": data.DataLoader(Stream(), batch_size=2),
        "tokenizing loader": data.DataLoader(texts, batch_size=2, collate_fn=tokenize),
    }
    return {name: [as_fields(item) for item in items_of(source)] for name, source in sources.items()}


if __name__ == "__main__":
    save_files(Path(sys.argv[1]))
    save_weights(Path(sys.argv[1]))
    (Path(sys.argv[1]) / "loaders.json").write_text(json.dumps(read_loaders()))
