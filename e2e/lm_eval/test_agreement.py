"""lm-eval, unmodified, scores a model through the API as it does with its own `hf` back end.

It gets its tokenizer from the router too. `make test-lm-eval` installs it in an environment of its
own, named by LM_EVAL_PYTHON.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.deployment import deploy
from tests.support.models import OTHER_REAL_MODEL, REAL_MODEL, other_real_model, real_model

TASKS = Path(__file__).with_name("tasks")
# Shorter than the longest passage, which is then scored in several windows.
WINDOW_TOKENS = 128
# In nats, for a whole continuation or passage. float32 sums in another order differ by this much.
TOLERANCE = {"rel": 1e-5, "abs": 1e-3}
# distilgpt2's files name no special token.
FOLDERS = {REAL_MODEL: real_model, OTHER_REAL_MODEL: other_real_model}


def evaluate(back_end, folder, **model_args):
    """Returns each task's samples, in the order of its documents."""
    command = [Path(os.environ["LM_EVAL_PYTHON"]).absolute(), "-m", "lm_eval"]
    command += [f"--model={back_end}", f"--model_args={json.dumps(model_args)}", "--device=cpu"]
    command += ["--include_path=.", "--tasks=choice,rolling,generate", "--batch_size=4"]
    command += ["--log_samples", f"--output_path={folder}"]
    # It gets none of the caller's keys.
    env = {"HF_HOME": str(folder), "HF_HUB_OFFLINE": "1", "PATH": os.environ["PATH"]}
    subprocess.run(command, cwd=TASKS, env=env, check=True)
    return {
        file.name.split("_")[1]: [json.loads(line) for line in file.read_text().splitlines()]
        for file in folder.glob("*/samples_*.jsonl")
    }


@pytest.fixture(scope="module", params=FOLDERS)
def runs(request, tmp_path_factory):
    """The samples through the API, and those of the `hf` back end."""
    model = request.param
    with deploy(model, settings={"model.dtype": "float32"}) as deployment:
        served = evaluate(
            "local-completions",
            tmp_path_factory.mktemp("served"),
            model=model,
            base_url=f"{deployment.url}/v1/completions",
            tokenizer_backend="remote",
            num_concurrent=2,
            # This back end keeps two tokens of its limit out of a window.
            max_length=WINDOW_TOKENS + 2,
        )
    own = evaluate(
        "hf",
        tmp_path_factory.mktemp("own"),
        pretrained=str(FOLDERS[model]()),
        dtype="float32",
        max_length=WINDOW_TOKENS,
    )
    return served, own


def responses(runs, task):
    return [[each for sample in run[task] for (each,) in sample["resps"]] for run in runs]


def check_close(served, own):
    served, own = list(map(float, served)), list(map(float, own))
    print(f"largest difference: {max(abs(a - b) for a, b in zip(served, own, strict=True)):.1e}")
    assert served == pytest.approx(own, **TOLERANCE)


def test_each_choice_has_the_same_likelihood(runs):
    (served, served_greedy), (own, own_greedy) = (
        zip(*each, strict=True) for each in responses(runs, "choice")
    )
    assert len(own) == 24
    check_close(served, own)
    assert served_greedy == own_greedy


def test_each_passage_has_the_same_likelihood(runs):
    served, own = responses(runs, "rolling")
    assert len(own) == 4
    check_close(served, own)


def test_each_generated_answer_is_the_same(runs):
    served, own = responses(runs, "generate")
    assert len(own) == 8
    assert len(set(own)) > 1
    assert served == own
