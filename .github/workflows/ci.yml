name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  TORCH_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
  # Without it, pip takes torch's CUDA build, which is several gigabytes.
  PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    container:
      # .ci/run installs Debian's packages.
      image: python:3.11-bookworm
      # The test node makes namespaces, and workers hand off through shared memory.
      options: --init --privileged --shm-size=4g
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
      - run: make test-long test-release

  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: helm/kind-action@v1
        with:
          version: v0.30.0
          install_only: true
      # For promtool. The runner has Chromium.
      - run: sudo apt-get update -q && sudo apt-get install -qy --no-install-recommends prometheus
      - run: make e2e-kind

  images:
    # A release builds them itself, to push them.
    if: github.ref_type != 'tag'
    uses: ./.github/workflows/images.yml
