"""A training step of a whole transformers model, before and after `gatewise.accelerate`.

python -m benchmarks.speed.transformers_models [--models mamba ...] [--threads 1]
"""

import argparse
import copy
from functools import partial

import torch

import gatewise
from benchmarks.speed.timing import check, race, table, thread_counts, torch_threads

B, T = 2, 256
COMMON = {"vocab_size": 1024, "hidden_size": 256, "num_hidden_layers": 2}
# Each family's own proportions, at the common width: the model's type, its settings, and its peer's choices.
MODELS = {
    "mamba": ("mamba", {}, {}),
    "mamba, use_mambapy": ("mamba", {"use_mambapy": True}, {}),
    "mamba2": ("mamba2", {"num_heads": 8, "n_groups": 1}, {}),
    "mamba2, best chunk_size": ("mamba2", {"num_heads": 8, "n_groups": 1}, {"chunk_size": (32, 64, 128)}),
    "rwkv": ("rwkv", {}, {}),
    "qwen3_next": (
        "qwen3_next",
        {
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "head_dim": 64,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 128,
        },
        {},
    ),
}


def build(kind, settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **COMMON | settings)).train()


def training_step(model, tokens):
    """Forward, loss, backward and AdamW, as a function that returns the logits and the embedding's
    gradient."""
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        optimiser.zero_grad()
        result = model(tokens, labels=tokens, use_cache=False)
        result.loss.backward()
        optimiser.step()
        return result.logits, model.get_input_embeddings().weight.grad

    return step


def _rows(names, threads):
    for name in names:
        kind, settings, choices = MODELS[name]
        variants = [{option: value} for option, values in choices.items() for value in values] or [{}]
        models, tokens = [build(kind, settings | own) for own in variants], torch.randint(1024, (B, T))
        own, *peers = map(
            partial(training_step, tokens=tokens), [gatewise.accelerate(copy.deepcopy(models[0])), *models]
        )
        check(name, own(), peers[0](), 1e-3)
        row = [f"`{name}`"]
        for count in threads:
            with torch_threads(count):
                seconds = race({"own": [own], "peer": peers})
            row += f"{seconds['own'] * 1e3:.3g}", f"{seconds['peer'] / seconds['own']:.1f}"
        yield row


def run(names=tuple(MODELS), threads=None):
    threads = threads or thread_counts()
    times = [label for count in threads for label in (f"ms, threads: {count}", "x transformers")]
    table(["Model", *times], _rows(names, threads))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.speed.transformers_models")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", nargs="+", type=int, help="default: one, and all")
    arguments = parser.parse_args()
    run(arguments.models, arguments.threads)
