name: Images

on:
  workflow_call:
    inputs:
      push:
        type: boolean
        default: false
    secrets:
      REGISTRY_USER:
      REGISTRY_PASSWORD:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # `value` is the image's key in the chart's values.
        include:
          - {value: control, file: Dockerfile.control, target: control}
          - {value: worker, file: Dockerfile.worker, target: cpu}
          - {value: cudaWorker, file: Dockerfile.worker, target: cuda}
    env:
      TORCH_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the CUDA libraries
        if: matrix.target == 'cuda'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build
        run: |
          image=$(yq '.images.${{ matrix.value }}' charts/disagg/values.yaml)
          echo "IMAGE=$image" >> "$GITHUB_ENV"
          docker build -f ${{ matrix.file }} --target ${{ matrix.target }} \
            --build-arg TORCH_INDEX_URL -t "$image" .
          docker run --rm "$image" --version
      - name: Push
        if: inputs.push
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          : "${REGISTRY:?set the repository variable REGISTRY}"
          docker login "${REGISTRY%%/*}" -u "$REGISTRY_USER" --password-stdin <<< "$REGISTRY_PASSWORD"
          docker tag "$IMAGE" "$REGISTRY/$IMAGE"
          docker push "$REGISTRY/$IMAGE"
