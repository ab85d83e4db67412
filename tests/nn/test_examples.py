"""The scripts in docs/examples/ that build networks, with options that make them short."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
pytestmark = pytest.mark.slow


@pytest.fixture
def last_number(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return float(capsys.readouterr().out.split()[-1])

    return run


def test_cnn(last_number):
    assert last_number("cnn.py", "--data", "sample", "--epochs", 1) > 0.9


def test_char_transformer(last_number, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("the quick brown fox jumps over the lazy dog\n" * 60)
    options = ("--steps", 150, "--width", 32, "--depth", 1)
    assert last_number("char_transformer.py", text, *options) < 0.3


def test_gpt2_with_small_random_weights(last_number, tmp_path):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=8, n_layer=2, n_head=2, initializer_range=0.5
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(50)}, "w0")
    tokenizers.Tokenizer(words).save(str(tmp_path / "tokenizer.json"))
    assert (
        last_number("distilgpt2.py", "w7", "--model", tmp_path, "--tokens", 9, "--compare") < 1e-4
    )


def test_fourier_operator(last_number):
    assert last_number("fourier_operator.py", "--steps", 400) < 0.05


def test_gaussian_process(last_number):
    assert last_number("gaussian_process.py") < 0.06


def test_pretrained_resnet18_gives_the_logits_of_pytorch(last_number):
    hub, _, _ = map(pytest.importorskip, ("huggingface_hub", "torch", "PIL"))
    try:
        weights = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError:
        pytest.skip("the weights are not cached, and Hugging Face is out of reach")
    image = EXAMPLES.parent / "images" / "speed.png"
    assert last_number("resnet18.py", image, "--model", weights, "--compare") < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_llama_with_small_random_weights(last_number, tmp_path, dtype):
    torch, tokenizers = map(pytest.importorskip, ("torch", "tokenizers"))
    transformers = pytest.importorskip("transformers", "5.27")
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=48, intermediate_size=20, num_hidden_layers=2,
        num_attention_heads=6, num_key_value_heads=2, tie_word_embeddings=True,
        initializer_range=0.3, eos_token_id=None,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(50)}, "w0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    options = ("--model", tmp_path, "--dtype", dtype, "--tokens", 9, "--compare")
    assert last_number("smollm2.py", "w7 w3 w11", *options) < 1e-4


def test_smollm2_answers_a_question(monkeypatch, capsys):
    hub, _ = map(pytest.importorskip, ("huggingface_hub", "tokenizers"))
    weights = hub.try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip("run docs/examples/smollm2.py once, to download its model")
    options = ["--model", str(Path(weights).parent), "--dtype", "bfloat16", "--tokens", "12"]
    monkeypatch.setattr(sys, "argv", ["smollm2.py", "What is the capital of France?", *options])
    runpy.run_path(str(EXAMPLES / "smollm2.py"), run_name="__main__")
    assert "Paris" in capsys.readouterr().out
