"""The examples of release 0.1.0, copied unchanged to `examples/` here, still run. They share the pool's workers."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

EXAMPLES = Path(__file__).parent / "examples"


def run(example, *args):
    argv = [example, *map(str, args)]
    with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    return output.getvalue()


def numbers(pattern, output):
    return [float(found) for found in re.findall(pattern.replace("#", r"([\d.]+)"), output)]


def test_digits_learns(pool, tmp_path):
    output, _ = pool(2, run, "digits.py", "--epochs=1", "--output", tmp_path)
    assert numbers("# of 297 held-out", output)[0] > 297 / 2


def test_the_gan_resumes_to_the_same_result(pool, tmp_path):
    unbroken = pool(2, run, "gan.py", "--steps=20", "--output", tmp_path / "unbroken")
    pool(2, run, "gan.py", "--steps=10", "--output", tmp_path / "resumed")
    assert pool(2, run, "gan.py", "--steps=20", "--output", tmp_path / "resumed") == unbroken
    assert "radius of generated points" in unbroken[0]


def test_the_plain_loop_learns():
    output = run("plain_loop.py", "--steps=100", "--lr=0.01", "--state-dtype=int8")
    first, last = numbers("loss #", output)
    assert last < first / 2
    assert numbers("# bytes per parameter", output) == [pytest.approx(2.1, abs=0.05)]


def test_fine_tuning_lowers_perplexity(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"end": 0, "other": 1, "the": 2, "a": 3}, unk_token="other"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(tmp_path / "tiny")
    config = GPT2Config(vocab_size=4, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    output = run("finetune_lm.py", "--model", tmp_path / "tiny", "--steps=10", "--max-tokens=16", "--output", tmp_path)
    before, after = numbers("perplexity .*: #", output)
    assert after < 0.95 * before
    assert (tmp_path / "model" / "model.safetensors").exists()
