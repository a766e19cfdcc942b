name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  files:
    needs: ci
    # The oldest runner, so that the wheel's kernels load on more systems.
    runs-on: ubuntu-22.04
    timeout-minutes: 30
    permissions:
      contents: write
    env:
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make release ARGS="--registry ${REGISTRY:?} --tag $GITHUB_REF_NAME"
      - run: gh release create "$GITHUB_REF_NAME" --draft --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}

  images:
    # That job has checked the tag against the version.
    needs: files
    uses: ./.github/workflows/images.yml
    with:
      push: true
    secrets: inherit
