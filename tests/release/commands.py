"""Where each command of the manual is run, or why it is not."""

import json
import subprocess
from fnmatch import fnmatchcase
from typing import NamedTuple

from tests.release.manual import blocks_in, calls_of

# Each is a pattern for a command's first words. tests/release/test_docs.py runs these.
OFFLINE = (
    "disagg import",
    "disagg check -f chat.yaml",
    "disagg serve",
    "make help",
    "python -m tests.simulation --seed",
)
# tests/system/test_real_model.py sends these to a deployment.
REQUESTS = ("curl", "disagg chat", "disagg status", "disagg bench --concurrency")
# e2e/suite/test_manual.py has helm render these.
CHART = ("helm install", "helm upgrade")


class Excuse(NamedTuple):
    reason: str
    # What runs a command like it, if anything does.
    instead: str | None = None


# These are only checked against the real flags, targets and files.
NOT_RUN = {
    "aiperf": Excuse("another project's program"),
    "claude": Excuse("another project's program"),
    "disagg bench --only": Excuse("needs a gated deployment", "tests/system/test_incident_b.py"),
    "disagg check * --fetch": Excuse("needs the hub", "tests/public_data/test_published_models.py"),
    "disagg router": Excuse("binds fixed ports", "tests/cli/test_serve.py"),
    "disagg vllm serve": Excuse("binds a fixed port", "tests/system/test_vllm_serve.py"),
    "disagg worker": Excuse("binds fixed ports and addresses", "tests/system/test_pods.py"),
    "disagg trtllm-serve": Excuse("needs GPUs", "tests/system/test_trtllm_serve.py"),
    "docker": Excuse("needs a daemon", ".github/workflows/images.yml"),
    "flashinfer": Excuse("another project's program", "tests/flashinfer/test_fallback.py"),
    "helm uninstall": Excuse("needs a cluster", "e2e/suite/test_install.py"),
    "kubectl": Excuse("needs a cluster", "e2e/suite/test_install.py"),
    "lm_eval": Excuse("another project's program", "e2e/lm_eval/test_agreement.py"),
    "make bench": Excuse("takes many minutes"),
    "make generate": Excuse("rewrites files", "tests/operator/test_generated.py"),
    "make gpu-check": Excuse("needs a GPU", "tests/gpu/test_own_processes.py"),
    "make gpu-cost": Excuse("is run as a test", "tests/gpu/test_cost.py"),
    "make lint": Excuse("is a stage of CI", ".ci/run"),
    "make record-interfaces": Excuse("rewrites files", "tests/release/test_interfaces.py"),
    "make release": Excuse("compiles the kernels", "e2e/release/test_files.py"),
    "make run": Excuse("installs, and binds a fixed port", "tests/cli/test_serve.py"),
    "make setup": Excuse("is a stage of CI", ".ci/run"),
    "make test": Excuse("is a stage of CI", ".ci/run"),
    "pip install .*flashinfer*": Excuse("needs its compiled kernels, from another index"),
    "pip install .*transformers*": Excuse("is part of `make setup`", ".ci/run"),
    "pytest": Excuse("is part of a stage of CI", ".ci/run"),
    "python agent.py": Excuse("needs a model that calls tools", "tests/release/test_how_tos.py"),
    "python -m json.tool": Excuse("only indents a reply"),
    "python -m tests.simulation --seeds": Excuse(
        "takes many minutes", "tests/simulation/test_simulation.py"
    ),
}
# The last of a flag wins.
_SHORTER = {
    "bench": ("--requests=1", "--input-tokens=8", "--output-tokens=2"),
    "chat": ("--max-tokens=4",),
}


def is_among(patterns, call):
    return any(fnmatchcase(f"{' '.join(call)} ", f"{pattern} *") for pattern in patterns)


def calls_among(patterns, folder):
    """Each with the block that it stands in."""
    for number, block in enumerate(blocks_in("sh")):
        if any(pattern.split()[0] in block.text for pattern in patterns):
            (own := folder / f"block-{number}").mkdir()
            yield from ((block, c) for c in calls_of(block.text, own) if is_among(patterns, c))


def send_the_requests(url, disagg, folder):
    """`disagg` takes a command's words and its input, and raises unless it succeeds."""
    unsent = set(REQUESTS)
    for block, call in calls_among(REQUESTS, folder):
        print(block, *call)
        program, *words = call
        if program == "curl":
            words = [word.replace("http://", "").replace("localhost:8000", url) for word in words]
            assert any(word.startswith(url) for word in words)
            curl = ["curl", "--silent", "--fail-with-body", "--noproxy", "*", *words]
            assert json.loads(subprocess.check_output(curl))["usage"]["completion_tokens"]
        else:
            disagg(*words, f"--url={url}", *_SHORTER.get(words[0], ()), stdin="Hello")
        unsent -= {pattern for pattern in REQUESTS if is_among([pattern], call)}
    assert not unsent
