"""SmolLM2, a small Llama, answering a question. Each token takes one native call.

pip install huggingface_hub tokenizers    # and for --compare: torch 'transformers>=5.27'
python docs/examples/smollm2.py "Why is the sky blue?" --dtype bfloat16
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

import nn
import tinygrad_ko as tk
from nn import functional as F

CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


def projection(inputs, outputs, dtype):
    return nn.Linear(inputs, outputs, bias=False, weight_init="zeros", dtype=dtype)


def rotated(x, angles):
    """The rotary position embedding: element i of each half of `x` is a point in a plane."""
    first, second = tk.split(x, 2, axis=-1)
    cos, sin = tk.cos(angles), tk.sin(angles)
    return tk.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nn.Module):
    """The keys and values of all positions so far stay in a cache of a fixed size."""

    def __init__(self, config, length, dtype):
        width, shared = config["hidden_size"], config["num_key_value_heads"]
        self.size = size = width // config["num_attention_heads"]
        self.q_proj, self.o_proj = (projection(width, width, dtype) for _ in range(2))
        self.k_proj, self.v_proj = (projection(width, shared * size, dtype) for _ in range(2))
        for name in ("keys", "values"):
            self.register_buffer(name, tk.zeros((shared, length, size), "float32"), False)

    def forward(self, x, positions, angles, visible):
        q, k, v = (
            layer(x).reshape(len(x), -1, self.size).swapaxes(0, 1)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        self.keys[:, positions], self.values[:, positions] = rotated(k, angles), v
        mixed = F.scaled_dot_product_attention(
            rotated(q, angles), self.keys, self.values, visible, enable_gqa=True
        )
        return self.o_proj(mixed.swapaxes(0, 1).reshape(x.shape))


class FeedForward(nn.Module):
    def __init__(self, width, hidden, dtype):
        self.gate_proj, self.up_proj = (projection(width, hidden, dtype) for _ in range(2))
        self.down_proj = projection(hidden, width, dtype)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config, length, dtype):
        width, eps = config["hidden_size"], config["rms_norm_eps"]
        self.input_layernorm = nn.RMSNorm(width, eps, dtype=dtype)
        self.self_attn = Attention(config, length, dtype)
        self.post_attention_layernorm = nn.RMSNorm(width, eps, dtype=dtype)
        self.mlp = FeedForward(width, config["intermediate_size"], dtype)

    def forward(self, x, *context):
        x = x + self.self_attn(self.input_layernorm(x), *context)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """Tokens (T,) at positions (T,), below `length` -> the scores of the token after the last."""

    def __init__(self, config, length, dtype):
        width, self.length = config["hidden_size"], length
        self.embed_tokens = nn.Embedding(
            config["vocab_size"], width, weight_init="zeros", dtype=dtype
        )
        self.layers = [Block(config, length, dtype) for _ in range(config["num_hidden_layers"])]
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"], dtype=dtype)
        theta, size = (
            config.get("rope_parameters", config)["rope_theta"],
            self.layers[0].self_attn.size,
        )
        self.frequencies = (theta ** -(np.arange(0, size, 2) / size)).astype(np.float32)

    def forward(self, tokens, positions):
        angles = positions.astype(np.float32)[:, None] * self.frequencies
        visible = tk.arange(self.length) <= positions[:, None]
        x = self.embed_tokens(tokens).astype(np.float32)
        for layer in self.layers:
            x = layer(x, positions, angles, visible)
        return F.linear(self.norm(x[-1]), self.embed_tokens.weight)


def fetch(model, file):
    from huggingface_hub import hf_hub_download

    return str(Path(model, file)) if Path(model).is_dir() else hf_hub_download(model, file)


def load(name, config, length, dtype):
    model = Llama(config, length, dtype).requires_grad_(False)
    nn.load(fetch(name, "model.safetensors"), nn.ModuleDict({"model": model}))
    return model


def generate(model, prompt, count, temperature, end):
    """Up to `count` tokens, each from the 40 likeliest, with the seconds that each one took."""

    def step(tokens, positions):
        scores, likeliest = tk.topk(model(tokens, positions), 40)
        return likeliest[tk.multinomial(tk.softmax(scores / temperature), 1)], positions[-1:] + 1

    step = tk.jit(step, defer=False)  # once for the prompt, and once for single tokens
    tokens, positions = tk.tensor(prompt), tk.arange(len(prompt))
    for _ in range(count):
        start = time.perf_counter()
        tokens, positions = step(tokens, positions)
        yield tokens.item(), time.perf_counter() - start
        if tokens.item() == end:
            break


def compare_with_transformers(model, name, dtype, prompt, answer):
    """Feed both the same tokens, one at a time, each with its cache."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    def run(dtype):
        theirs = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
        cache = DynamicCache()
        for tokens in (prompt, *([token] for token in answer)):
            start = time.perf_counter()
            with torch.inference_mode():
                output = theirs(torch.tensor([tokens]), cache=cache, use_cache=True)
            yield output.logits[0, -1].float().numpy(), time.perf_counter() - start

    expected, seconds = zip(*run("float32"), strict=True)
    seconds = seconds if dtype == "float32" else [spent for _, spent in run(dtype)]
    print(f"PyTorch: {1 / np.median(seconds):.0f} tokens a second")
    scores_after = tk.jit(model, defer=False)
    found = [scores_after(np.array(prompt), np.arange(len(prompt))).numpy()]
    for position, token in enumerate(answer, len(prompt)):
        found.append(scores_after(np.array([token]), np.array([position])).numpy())
    print(f"largest difference in the logits {np.abs(np.subtract(found, expected)).max():.1e}")


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--temperature", type=float, default=0.3)
    parser.add_argument("--compare", action="store_true", help="check against transformers")
    options = parser.parse_args()

    config = json.loads(Path(fetch(options.model, "config.json")).read_text("utf-8"))
    tokenizer = Tokenizer.from_file(fetch(options.model, "tokenizer.json"))
    prompt, most = (
        tokenizer.encode(CHAT.format(options.question)).ids,
        config["max_position_embeddings"],
    )
    if not 0 < options.tokens <= most - len(prompt) or options.temperature <= 0:
        parser.error(f"Ask for 1 to {most - len(prompt)} tokens, at a temperature above 0.")
    model = load(options.model, config, len(prompt) + options.tokens, getattr(tk, options.dtype))
    tk.manual_seed(0)
    steps = generate(model, prompt, options.tokens, options.temperature, config["eos_token_id"])
    answer, seconds = zip(*steps, strict=True)
    print(tokenizer.decode(answer))
    print(f"{1 / np.median(seconds):.0f} tokens a second, after {sum(seconds[:2]):.1f} s to start")
    if options.compare:
        compare_with_transformers(model, options.model, options.dtype, prompt, answer)


if __name__ == "__main__":
    main()
