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
