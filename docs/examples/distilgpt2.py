"""GPT-2 in our layers, with weights from Hugging Face, continuing a prompt.

pip install huggingface_hub tokenizers    # and for --compare: torch transformers
python docs/examples/distilgpt2.py "The gradient of a function"
"""

import argparse
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import nn
import tinygrad_ko as tk
from nn import functional as F

#: Our name for each of GPT-2's in a block, less the final "weight" or "bias".
BLOCK_NAMES = {
    "ln_1.": "norm1.",
    "attn.c_attn.": "self_attn.in_proj_",
    "attn.c_proj.": "self_attn.out_proj.",
    "ln_2.": "norm2.",
    "mlp.c_fc.": "linear1.",
    "mlp.c_proj.": "linear2.",
}


class GPT2(nn.Module):
    """Tokens (N, T) -> scores for each next token, (N, T, vocabulary)."""

    def __init__(self, config):
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        self.wte = nn.Embedding(config["vocab_size"], width, weight_init="zeros")
        self.wpe = nn.Embedding(config["n_positions"], width, weight_init="zeros")
        self.h = [
            nn.TransformerEncoderLayer(
                width, config["n_head"], 4 * width, 0.0, nn.GELU("tanh"), eps,
                batch_first=True, norm_first=True, weight_init="zeros",
            )
            for _ in range(config["n_layer"])
        ]  # fmt: skip
        self.ln_f = nn.LayerNorm(width, eps)

    def forward(self, tokens, at=slice(None)):
        x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        for block in self.h:
            x = block(x, is_causal=True)
        return F.linear(self.ln_f(x[:, at]), self.wte.weight)


def renamed(weights):
    """GPT-2's weights under our names. Its blocks store matrices as (in, out), and their masks."""
    state = {}
    for name, array in weights.items():
        name = name.removeprefix("transformer.")
        if not name.startswith("h."):
            state[name] = array
        for theirs, ours in BLOCK_NAMES.items():
            if theirs in name:
                state[name.replace(theirs, ours)] = array.T
    return state


def fetch(model, file):
    from huggingface_hub import hf_hub_download

    return str(Path(model, file)) if Path(model).is_dir() else hf_hub_download(model, file)


def load(name):
    model = GPT2(json.loads(Path(fetch(name, "config.json")).read_text("utf-8")))
    model.load_state_dict(renamed(load_file(fetch(name, "model.safetensors"))))
    return model.eval().requires_grad_(False)


def generate(model, prompt, count, rng):
    """Sample `count` tokens, each from the 40 likeliest."""
    # One shape means one compilation. No position sees the zeros that come after it.
    tokens = np.pad([prompt], ((0, 0), (0, count)))
    scores_at = tk.jit(model)
    for position in range(len(prompt), len(prompt) + count):
        scores = scores_at(tokens, np.array([position - 1])).numpy().ravel()
        likeliest = np.argsort(scores)[-40:]
        drawn = np.argmax(scores[likeliest] / 0.8 + rng.gumbel(size=len(likeliest)))
        tokens[0, position] = likeliest[drawn]
    return tokens[0].tolist()


def difference_from_transformers(model, name, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(name)(torch.tensor([tokens])).logits
    return np.abs(tk.jit(model)(np.array([tokens])).numpy() - expected.numpy()).max()


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn mathematics is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--compare", action="store_true", help="check against transformers")
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(fetch(options.model, "tokenizer.json"))
    model, prompt = load(options.model), tokenizer.encode(options.prompt).ids
    if not prompt or len(prompt) + options.tokens > model.wpe.num_embeddings:
        parser.error(f"Give a prompt, and at most {model.wpe.num_embeddings} tokens in all.")
    tokens = generate(model, prompt, options.tokens, np.random.default_rng(0))
    print(tokenizer.decode(tokens))
    if options.compare:
        difference = difference_from_transformers(model, options.model, tokens)
        print(f"largest difference in the logits {difference:.1e}")


if __name__ == "__main__":
    main()
