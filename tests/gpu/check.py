"""`make gpu-check`: tests and times the GPU path, with only what a bare GPU host has."""

import argparse
import importlib.util
import os
import subprocess
import sys
import time

NEEDED = {
    "torch": "torch",
    "triton": "triton",
    "pytest": "pytest",
    "numpy": "numpy",
    "psutil": "psutil",
    "xxhash": "xxhash",
    "grpc": "grpcio",
    "google.protobuf": "protobuf",
    "huggingface_hub": "huggingface_hub",
    "safetensors": "safetensors",
    "tokenizers": "tokenizers",
}
PYTEST = ("pytest", "-q", "-p", "no:cacheprovider", "-W", "ignore::pytest.PytestConfigWarning")
# Each part has its seconds and those that the earlier ones left, under 10 minutes in all. The
# kernel tests come last, since compiling for their many shapes takes minutes.
PARTS = {
    "end to end": (130, (*PYTEST, "tests/gpu/on_device"), ()),
    "attention benchmark": (110, ("benchmarks.gpu",), ("--toy",)),
    "multiply benchmark": (60, ("benchmarks.gpu_matmuls",), ("--toy",)),
    "step benchmark": (120, ("benchmarks.gpu_steps",), ("--toy",)),
    "collectives benchmark": (20, ("benchmarks.gpu_collectives",), ("--toy",)),
    "kernels": (150, (*PYTEST, "tests/triton/on_device"), ("--collect-only", "-q")),
}


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument(
        "--toy",
        action="store_true",
        help="try this command itself under Triton's interpreter; kernel tests are only collected",
    )
    toy = parser.parse_args().toy
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"gpu-check: {sys.executable} is older than Python 3.11; set PYTHON")
    if missing := [package for module, package in NEEDED.items() if not is_installed(module)]:
        sys.exit(f"gpu-check: {sys.executable} lacks {', '.join(missing)}; set PYTHON or add them")
    where = "Triton's interpreter, at toy sizes" if toy else card()
    print(f"gpu-check on {where}", flush=True)
    os.environ.update(DISAGG_GPU_TESTS="1", TRITON_INTERPRET=str(int(toy)), HF_HUB_OFFLINE="1")
    if not toy and is_installed("xdist"):
        # Compiling is most of the time, and takes one core. Each process costs GPU memory.
        os.environ["PYTEST_ADDOPTS"] = f"-n {min(os.cpu_count(), 12)} " + os.environ.get(
            "PYTEST_ADDOPTS", ""
        )
    outcomes, deadline_s = {}, time.monotonic()
    for name, (share_s, command, toy_arguments) in PARTS.items():
        deadline_s += share_s
        limit_s = None if toy else deadline_s - time.monotonic()
        outcomes[name] = run(name, command + toy_arguments if toy else command, limit_s)
    print(f"\n== Summary: {where}")
    for name, (outcome, took_s) in outcomes.items():
        print(f"{name}: {outcome} ({took_s:.0f} s)")
    sys.exit(any(outcome != "passed" for outcome, _ in outcomes.values()))


def is_installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def card():
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"gpu-check needs an NVIDIA GPU, and torch {torch.__version__} sees none. Run it on a "
            "GPU host, with a PYTHON that has a CUDA build of torch, or try it with ARGS=--toy"
        )
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def run(name, command, limit_s):
    print(f"\n== {name}", flush=True)
    start_s = time.monotonic()
    try:
        failed = subprocess.run([sys.executable, "-m", *command], timeout=limit_s).returncode
        outcome = "FAILED" if failed else "passed"
    except subprocess.TimeoutExpired:
        outcome = "STOPPED at its time limit"
    return outcome, time.monotonic() - start_s


if __name__ == "__main__":
    main()
