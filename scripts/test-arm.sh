#!/usr/bin/env bash
# Builds the CPU kernels for 64-bit ARM, and runs their tests under qemu-user. Arguments go to
# pytest. It needs micromamba, and Debian's qemu-user and g++-aarch64-linux-gnu.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python root=$PWD/.cache/arm

if [[ ! -e $root/installed ]]; then
  CONDA_OVERRIDE_GLIBC=2.28 micromamba create --quiet --yes --prefix "$root/python" \
    --platform linux-aarch64 --override-channels -c conda-forge python=3.13 libstdcxx
  install=("$python" -m pip install --quiet --no-compile --only-binary :all: --python-version 3.13
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --target "$root/packages")
  # Later wheels of torch for ARM need CUDA's libraries. pip would fetch x86-64's for this one.
  "${install[@]}" --no-deps torch==2.10.0
  "${install[@]}" grpcio jinja2 llguidance networkx orjson protobuf psutil pydantic pytest \
    pytest-asyncio pytest-timeout sympy transformers xxhash
  touch "$root/installed"
fi

# A copy, since the library has the same name as this machine's own.
rm -rf "$root/tree" && mkdir "$root/tree"
git ls-files -z api worker tests pyproject.toml | xargs -0 cp --parents -t "$root/tree"
cd "$root/tree"
CXX=aarch64-linux-gnu-g++ "$python" worker/disagg_worker/ops/cpu/build.py portable
# Left out: what compiles, and what reads /proc/cpuinfo, which is still the host's.
PYTHONPATH=$root/packages exec qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu \
  "$root/python/bin/python" -m pytest tests/kernels --ignore tests/kernels/test_build_hook.py \
  -k 'not emulated and not the_fastest_path' "$@"
