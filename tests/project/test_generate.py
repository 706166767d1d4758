"""examples/generate.py, against Hugging Face's own GPT-2.

That runs in another process: under `$HUGGING_FACE_PYTHON`, or else under this Python.
"""

import importlib.util
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from checks import assert_replayed, count_compiles

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"
example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))

TINY = example.Config(
    n_layer=2, n_head=2, n_embd=16, n_positions=50, vocab_size=99, eos_token_id=98
)
PROMPTS = [
    "The lighthouse keeper opened the door and",
    "In 1969, two astronauts",
    "def mean(values):\n    total = sum(values)\n    count = len(values)\n    if count == 0:",
]
REFERENCE = """
import json, sys
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, *prompts = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)
inputs = [tokenizer(prompt, return_tensors="pt") for prompt in prompts]
outputs = [model.generate(**each, do_sample=False, max_new_tokens=32) for each in inputs]
print(json.dumps([each[0].tolist() for each in outputs]))
"""


def test_greedy_output_equals_that_of_hugging_face():
    is_here = all(map(importlib.util.find_spec, ["torch", "transformers"]))
    python = os.environ.get("HUGGING_FACE_PYTHON") or (is_here and sys.executable)
    if not python:
        pytest.skip("needs torch and transformers, installed or in $HUGGING_FACE_PYTHON")
    tokenizers = pytest.importorskip("tokenizers")
    try:
        folder = example.find_model("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"needs distilgpt2 from Hugging Face: {type(error).__name__}")
    command = [python, "-c", REFERENCE, folder, *PROMPTS]
    wanted = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    config, weights = example.load_model(folder)
    tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    # A GPU would round the factors of its products.
    with jax.default_matmul_precision("highest"):
        model = example.WithGtrees(config, jax.device_put(weights), temperature=0)
        for prompt, reference in zip(PROMPTS, wanted, strict=True):
            tokens = tokenizer.encode(prompt).ids
            text, _ = example.generate(model.tokens(tokens, 0), 32, config.eos_token_id)
            assert len(text) == 32 and tokens + text == reference
    stats = model.decode.stats()
    # On a CPU a model of this size runs plain.
    assert stats.calls == 93 and stats.fallbacks == (0 if jax.default_backend() == "gpu" else 93)


@pytest.fixture(scope="module")
def weights():
    return {name: 9 * x if x.ndim == 2 else x for name, x in example.random_weights(TINY).items()}


def test_sampled_text_equals_that_of_jax_jit_and_later_passes_compile_nothing(weights):
    on_device = jax.device_put(weights)
    with jax.default_matmul_precision("highest"):
        ours, theirs = (
            kind(TINY, on_device, 1.0) for kind in (example.WithGtrees, example.WithJax)
        )
        first = list(ours.tokens([1, 2, 3], seed=1))
        with count_compiles() as compiles:
            second = list(ours.tokens([4, 5], seed=2))
        assert [first, second] == [
            list(theirs.tokens([1, 2, 3], 1)),
            list(theirs.tokens([4, 5], 2)),
        ]
    assert compiles == [] and ours.decode.stats().compiles == len(ours.sizes) == 2
    assert (len(first), len(second)) == (48, 49) and len(set(first)) > 10
    assert_replayed(ours.decode)


def test_generation_stops_at_the_end_of_text():
    shown = []
    text, latencies = example.generate(iter([5, 6, 98, 7]), 10, 98, shown.append)
    assert (text, len(latencies), shown) == ([5, 6, 98], 3, [5, 6])


def test_command_on_a_local_folder(weights, tmp_path, monkeypatch, capsys):
    tokenizers, storage = map(pytest.importorskip, ["tokenizers", "safetensors.numpy"])
    pytest.importorskip("matplotlib")
    settings = {**TINY._asdict(), "model_type": "gpt2", "activation_function": "gelu_new"}
    (tmp_path / "config.json").write_text(json.dumps(settings | {"eos_token_id": -1}))
    storage.save_file(
        {k: np.float32(x) for k, x in weights.items()}, tmp_path / "model.safetensors"
    )
    words = tokenizers.models.WordLevel({f"<{i}>": i for i in range(99)}, unk_token="<0>")
    (tmp_path / "tokenizer.json").write_text(tokenizers.Tokenizer(words).to_str())
    arguments = [
        "--model",
        tmp_path,
        "--prompt",
        "<7>",
        "--tokens",
        5,
        "--plot",
        tmp_path / "a.png",
    ]
    monkeypatch.setattr(sys, "argv", ["generate.py", *map(str, arguments)])
    example.main()
    output = capsys.readouterr().out
    assert re.match(r"<7>(<\d+>){5}\n", output)
    assert len(re.findall(r"^ +\d( +\d+\.\d\d){6}$", output, re.MULTILINE)) == 5
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(SystemExit):
        example.main()
    assert "try --random-weights" in capsys.readouterr().err
