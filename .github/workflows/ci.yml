name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    name: Linux (cpu and virtual mps)
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: bash .ci/run

  macos:
    name: macOS (cpu and mps)
    # Not macos-latest: torch's Metal 4 kernels fail to build on that image's virtual GPU.
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: python -m pip install ".[test]"
      - name: Check that torch sees the GPU
        id: gpu
        run: python -c "import torch; assert torch.backends.mps.is_available()"
      # A failed Metal assertion aborts the process. Under xdist that costs one test, and the worker is restarted.
      - run: python -m pytest -n 2 --max-worker-restart 50
      - run: onnx-mps selftest
        if: ${{ !cancelled() && steps.gpu.outcome == 'success' }}
