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
    name: macOS (cpu and mps, ${{ matrix.requirements }})
    strategy:
      fail-fast: false
      matrix:
        requirements: [dev, torch-2.14]
    # Not macos-latest: torch's Metal 4 kernels fail to build on that image's virtual GPU.
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: python -m pip install -r requirements/${{ matrix.requirements }}.txt ".[test]"
      - name: Self-test
        run: onnx-mps selftest --json > selftest.json
      - name: Keep the self-test's report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: selftest-${{ matrix.requirements }}
          path: selftest.json
      # A failed Metal assertion aborts the process. Under xdist that costs one test, and the worker is restarted.
      - run: python -m pytest -n 2 --max-worker-restart 50 -m 'not slow and not download'
        if: ${{ !cancelled() }}
