"""Runs in the reference environment: `python transformers_side.py JOB FOLDER`, with the request in the folder."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    return model if getattr(model, "is_quantized", False) else model.float()


def make_models(request):
    """Save random models, and give what they compute."""
    results = {}
    for name, case in request["cases"].items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**case["config"]))
        for key, parameter in model.named_parameters():
            spread = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3
            # Some norms start at 0, and add 1 themselves.
            torch.nn.init.normal_(parameter, parameter.mean().item() if "norm" in key else 0, spread)
        for key, buffer in model.named_buffers():
            if key.endswith(("e_score_correction_bias", "layer_scalar")):
                torch.nn.init.normal_(buffer, buffer.mean().item(), 0.2)
        folder = Path(request["folder"]) / name
        model.to(getattr(torch, case["dtype"])).save_pretrained(folder, max_shard_size=case["shard_size"])
        model, ids = load(folder), torch.tensor([request["ids"]])
        with torch.no_grad():
            continued = model.generate(ids, greedy(max_new_tokens=12), attention_mask=torch.ones_like(ids))
            results[name] = {"logits": model(ids).logits[0].tolist(), "greedy": continued[0, ids.shape[1] :].tolist()}
    return results


def greedy(**settings):
    return transformers.GenerationConfig(do_sample=False, eos_token_id=2, pad_token_id=2, **settings)


def row_terms(model, row):
    """A row's summed loss, and its balance term by the formula, from the router logits of all layers."""
    ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"])
    routed, routers = [], [module for name, module in model.named_modules() if name.endswith((".gate", ".router"))]
    hooks = [router.register_forward_hook(lambda _, __, output: routed.append(output)) for router in routers]
    loss = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], labels[1:], reduction="sum")
    for hook in hooks:
        hook.remove()
    if not routed:
        return loss, torch.zeros(())
    # A router of transformers 5 gives its logits, the weights and the choices. One of 4 gives the logits.
    if torch.is_tensor(routed[0]):
        routed = [(logits, logits.topk(model.config.num_experts_per_tok).indices) for logits in routed]
    probabilities, choices = (torch.cat([output[part] for output in routed]) for part in (0, -1))
    probabilities, experts = probabilities.softmax(-1), probabilities.shape[1]
    chosen = torch.nn.functional.one_hot(choices, experts).sum(1)
    return loss, experts * (chosen.float().mean(0) * probabilities.mean(0)).sum()


def mean_terms(model, rows):
    terms = [row_terms(model, row) for row in rows]
    loss = sum(loss for loss, _ in terms) / sum(label >= 0 for row in rows for label in row["labels"])
    lengths = [len(row["input_ids"]) for row in rows]
    return loss, sum(length * balance for length, (_, balance) in zip(lengths, terms, strict=True)) / sum(lengths)


def train_and_reload(request):
    """Train each start as we did, and load what we saved."""
    results = {}
    for name, case in request["cases"].items():
        model, steps = load(case["start"]), []
        # The biases of stacked experts have two axes.
        is_matrix = {p: p.ndim > 1 and not name.endswith("bias") for name, p in model.named_parameters()}
        matrices, vectors = ([p for p in is_matrix if is_matrix[p] == wanted] for wanted in (True, False))
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)
        for rows in request["steps"]:
            loss, balance = mean_terms(model, rows)
            (loss + getattr(model.config.get_text_config(), "router_aux_loss_coef", 0) * balance).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            steps.append({"loss": loss.item(), "aux_loss": balance.item(), "grad_norm": norm.item()})
        saved = load(case["saved"])
        theirs, ours = model.state_dict(), saved.state_dict()
        results[name] = {
            "steps": steps,
            "weight_gap": max((theirs[key] - ours[key]).abs().max().item() for key in theirs),
            "reloaded_loss": mean_terms(saved, request["steps"][0])[0].item(),
            # Beside a Qwen2 model, transformers 5's AutoTokenizer would ignore the toy's word-level file.
            "reloaded_ids": transformers.PreTrainedTokenizerFast.from_pretrained(case["saved"]).apply_chat_template(
                request["chat"], return_dict=True
            )["input_ids"],
        }
    return results


def objectives_by_formula(request):
    """Trains on whole logits, a row at a time. A case has steps of rows or of pairs, and perhaps of retained rows."""
    import peft

    def log_probabilities(model, row, temperature=1.0):
        labels = torch.tensor(row["labels"][1:])
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1][labels >= 0]
        return (logits / temperature).log_softmax(-1), labels[labels >= 0]

    def likelihood(model, row):
        found, labels = log_probabilities(model, row)
        return found.gather(1, labels[:, None]).sum()

    def mean_kl(model, other, rows, temperature=1.0):
        terms = []
        for row in rows:
            own, theirs = (log_probabilities(one, row, temperature)[0] for one in (model, other))
            theirs = theirs[:, : own.shape[1]].log_softmax(-1)
            terms.append((theirs.exp() * (theirs - own[:, : theirs.shape[1]])).sum(-1))
        return torch.cat(terms).mean()

    def opened(folder, adapter=None, trains=False):
        model = load(folder).requires_grad_(trains and not adapter)
        return peft.PeftModel.from_pretrained(model, adapter, is_trainable=trains).eval() if adapter else model

    results = {}
    for name, case in request["cases"].items():
        model, start = (opened(case["start"], case.get("adapter"), trains) for trains in (True, False))
        other = opened(case["other"]) if case.get("other") else start
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer, steps = torch.optim.AdamW(trained, lr=1e-2, eps=1e-3, weight_decay=0.0), []
        for number, rows in enumerate(case["steps"]):
            if "beta" in case:
                gains = torch.stack([likelihood(model, row) - likelihood(other, row) for pair in rows for row in pair])
                margins = case["beta"] * (gains[::2] - gains[1::2])
                logs = {"loss": -torch.nn.functional.logsigmoid(margins).mean(), "rewards/margins": margins.mean()}
            elif "ratio" in case:
                own, ratio, temperature = mean_terms(model, rows)[0], case["ratio"], case["temperature"]
                taught = temperature**2 * mean_kl(model, other, rows, temperature)
                logs = {"loss": (1 - ratio) * own + ratio * taught, "ce_loss": own, "kd_loss": taught, "ppl": own.exp()}
            else:
                logs = {"loss": mean_terms(model, rows)[0]}
            if "retained" in case:
                logs["retain_kl"] = mean_kl(model, start, case["retained"][number])
            (logs["loss"] + case.get("weight", 0) * logs.get("retain_kl", 0)).backward()
            logs["grad_norm"] = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            steps.append({key: value.item() for key, value in logs.items()})
        saved = opened(case["start"], case["saved"]) if case.get("adapter") else opened(case["saved"])
        theirs, ours = model.state_dict(), saved.state_dict()
        results[name] = {"steps": steps, "weight_gap": max((theirs[k] - ours[k]).abs().max().item() for k in theirs)}
    return results


def peft_both_ways(request):
    """The logits that peft gets from our adapters, and from random ones that it makes and saves."""
    import warnings

    import peft

    def logits(model, ids):
        with torch.no_grad():
            return model.eval()(torch.tensor([ids])).logits[0].tolist()

    def base_of(case):
        if kind := case.get("class"):
            # Only the text model of these has weights.
            model = getattr(transformers, kind).from_pretrained(case["base"], attn_implementation="eager")
        else:
            model = load(case["base"])
        if case["tokens"] != model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(case["tokens"], mean_resizing=False)
        return model

    results = {"ours": {}, "theirs": {}, "problems": {}}
    for name, case in request["ours"].items():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*Unexpected keyword")
            config = peft.PeftConfig.from_pretrained(case["adapter"])
        model = peft.get_peft_model(base_of(case), config)
        report = model.load_adapter(case["adapter"], "default")
        results["problems"][name] = [*report.missing_keys, *report.unexpected_keys]
        results["ours"][name] = logits(model, case["ids"])
    for name, case in request["theirs"].items():
        torch.manual_seed(0)
        model = peft.get_peft_model(base_of(case), peft.LoraConfig(task_type="CAUSAL_LM", **case["config"]))
        for key, parameter in model.named_parameters():
            if parameter.requires_grad and ("vision" not in key or case.get("trains_vision")):
                parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(case["adapter"])
        results["theirs"][name] = logits(model, case["ids"])
    return results


def make_whole_folders(request):
    """Save random models of any class, with all their parts."""
    for name, case in request["cases"].items():
        torch.manual_seed(0)
        model = getattr(transformers, case["class"])(AutoConfig.for_model(**case["config"]))
        for key, parameter in model.named_parameters():
            spread = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3
            torch.nn.init.normal_(parameter, 1 if "norm" in key else 0, spread)
        model.save_pretrained(Path(request["folder"]) / name, save_original_format=case["original"])


def logits_of_folders(request):
    """Each is loaded as the class that it names, with FP8 and MXFP4 turned into floats."""
    results = {}
    for name, folder in request["folders"].items():
        config = json.loads((Path(folder) / "config.json").read_text())
        described = config.get("quantization_config", {})
        kinds = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}
        kind = kinds.get(described.get("quant_method"))
        options = {"quantization_config": kind(dequantize=True)} if kind else {}
        model, report = getattr(transformers, config["architectures"][0]).from_pretrained(
            folder, attn_implementation="eager", output_loading_info=True, dtype=torch.float32, **options
        )
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([request["ids"]])).logits[0].tolist()
        results[name] = {"logits": logits, "problems": sorted(str(key) for keys in report.values() for key in keys)}
    return results


def dequantized_folders(request):
    """What each FP8 folder loads as without a GPU, and which modules would hold FP8 with one."""
    from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

    results = {}
    for name, folder in request["folders"].items():
        config = AutoConfig.from_pretrained(folder)
        kind = getattr(transformers, config.architectures[0])
        model, report = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
        assert not any(report.values()), (name, report)
        dtype, model = str(model.dtype), model.to(torch.float32) if model.dtype != torch.float32 else model
        np.savez(f"{folder}.npz", **{key: value.numpy() for key, value in model.state_dict().items()})
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([request["ids"]])).logits[0].tolist()
        with torch.device("meta"):
            empty = kind(config)
        quantizer = transformers.quantizers.AutoHfQuantizer.from_config(config.quantization_config, pre_quantized=True)
        quantizer._process_model_before_weight_loading(empty)
        in_fp8 = [key for key, module in empty.named_modules() if isinstance(module, FP8Experts | FP8Linear)]
        results[name] = {"logits": logits, "dtype": dtype, "in_fp8": in_fp8}
    return results


def count_parameters(request):
    """Of each folder's text model."""
    counts = {}
    for name, folder in request["folders"].items():
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder).get_text_config())
        counts[name] = model.num_parameters()
    return counts


def perplexities(request):
    with torch.no_grad():
        return {name: mean_terms(load(at), request["rows"])[0].exp().item() for name, at in request["folders"].items()}


def render_chats(request):
    tokenizer = AutoTokenizer.from_pretrained(request["tokenizer"])
    return [tokenizer.apply_chat_template(chat, chat_template=text, tokenize=False) for text, chat in request["pairs"]]


def render_rows(request):
    """For each template, the text of each of its rows. None where transformers refuses."""
    tokenizer = AutoTokenizer.from_pretrained(request["tokenizer"])

    def render(template, row):
        options = {"tools": row.get("tools"), "chat_template": template, **row.get("chat_template_kwargs", {})}
        try:
            return tokenizer.apply_chat_template(row["messages"], tokenize=False, **options)
        except Exception:
            return None

    return [[render(template, row) for row in rows] for template, rows in request["jobs"]]


def encode_texts(request):
    """Each folder's ids, without and with what its tokenizer puts around a text, and its number of tokens."""
    results = {}
    for name, (folder, options) in request["folders"].items():
        tokenizer = AutoTokenizer.from_pretrained(folder, **options)
        ids = [tokenizer(request["texts"], add_special_tokens=adds)["input_ids"] for adds in (False, True)]
        results[name] = [*ids, len(tokenizer)]
    return results


def kept_tokens(request):
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "typical_p": transformers.TypicalLogitsWarper,
    }
    results = []
    for settings in request["settings"]:
        scores = torch.tensor([request["logits"]])
        for name, warper in warpers.items():
            scores = warper(settings[name])(None, scores) if name in settings else scores
        results.append(np.flatnonzero(scores[0].isfinite().numpy()).tolist())
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    job, folder = sys.argv[1], Path(sys.argv[2])
    answer = globals()[job](json.loads((folder / "request.json").read_text()))
    (folder / "answer.json").write_text(json.dumps({"version": transformers.__version__, "answer": answer}))
