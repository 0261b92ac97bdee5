"""The examples and recipes for loops of other shapes: they learn, do not warn, and give the same on two workers."""

import contextlib
import io
import math
import re
import runpy
import sys
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import samestep
from tests.runs import as_bytes
from tests.test_docs import script_of

ROOT = Path(__file__).parents[1]


def run(script, directory, *args):
    """What the script prints, its globals, and the final weights of each model that it prepares. It must not warn."""
    prepared, prepare = [], samestep.Engine.prepare_model

    def noting(engine, model, **options):
        prepared.append((engine, prepare(engine, model, **options)))
        return prepared[-1][1]

    with (
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()) as output,
        mock.patch.object(sys, "argv", [str(script), *args]),
        mock.patch.object(samestep.Engine, "prepare_model", noting),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", UserWarning)
        names = runpy.run_path(str(script), run_name="__main__")
    said = [str(each.message) for each in caught if issubclass(each.category, UserWarning)]
    assert not said, said
    values = {key: names[key] for key in ("perplexity", "weights", "tokens", "targets") if key in names}
    return output.getvalue(), values, [dict(engine.full_state_dict(model)) for engine, model in prepared]


def test_pretraining_reports_its_saved_average_and_is_the_same_when_two_workers_take_over(pool, tmp_path):
    script, options = ROOT / "examples" / "pretrain.py", ["--width=16", "--steps=16"]
    ((output, _, weights),) = pool(1, run, script, tmp_path, *options, "--output=alone")
    pool(1, run, script, tmp_path, *options, "--steps=7", "--output=resumed")
    resumed = pool(2, run, script, tmp_path, *options, "--strategy=zero", "--output=resumed")[0]
    saved = [torch.load(tmp_path / name / "averaged.pt") for name in ("alone", "resumed")]
    assert (output, as_bytes(weights), as_bytes(saved[0])) == (resumed[0], as_bytes(resumed[2]), as_bytes(saved[1]))

    model, text = runpy.run_path(str(script))["GPT"](16), "\n".join(topics.values()).encode()
    windows = torch.tensor(list(text[-(len(text) // 20) :])).unfold(0, 65, 64)
    for printed, state in zip(re.findall(r"\d\.\d{4}", output), [weights[0], saved[0]], strict=True):
        model.load_state_dict(state)
        loss = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        assert float(printed) == pytest.approx(loss.item() / math.log(2), abs=1e-4)
        assert float(printed) < 7.6  # Guessing takes 8 bits.


def test_the_contrastive_towers_learn_alike_on_one_worker_and_two(pool, tmp_path):
    script = ROOT / "examples" / "contrastive.py"
    (alone,) = pool(1, run, script, tmp_path, "--epochs=10", "--output=alone")
    assert as_bytes(pool(2, run, script, tmp_path, "--epochs=10", "--output=together")[0]) == as_bytes(alone)
    assert float(re.findall(r"first ten for ([\d.]+)%", alone[0])[-1]) > 30  # By chance, 3.4%.
    assert alone[2][0]["logit_scale"] != math.log(1 / 0.07)


def test_the_language_model_recipes_run_on_two_workers_and_export_what_they_trained(pool, tmp_path):
    script = tmp_path / "recipes.py"
    script.write_text(script_of(ROOT / "docs" / "language-models.md"))
    trained = pool(2, run, script, tmp_path)[1][2][0]
    base, exported = (load_file(tmp_path / name / "model.safetensors") for name in ("tiny-llama", "tuned"))
    assert exported.keys() == base.keys()
    for key, weight in exported.items():
        assert torch.equal(weight, trained[key])
    assert not torch.equal(exported["lm_head.weight"], base["lm_head.weight"].bfloat16())


def test_the_recipes_give_the_same_on_one_worker_and_two(pool, tmp_path):
    script = tmp_path / "recipes.py"
    script.write_text(script_of(ROOT / "docs" / "recipes.md"))
    results = []
    for workers in (1, 2):
        (tmp_path / str(workers)).mkdir()
        results.append(pool(workers, run, script, tmp_path / str(workers))[-1][1:])
    torch.testing.assert_close(results[1], results[0], atol=1e-5, rtol=1e-5)
    values, models = results[1]
    loss = nn.CrossEntropyLoss()(
        models[-1]["weight"][values["tokens"][:, :-1]].flatten(0, 1), values["targets"].flatten()
    )
    assert values["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-5)
