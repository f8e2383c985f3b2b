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
    name: Lint, tests and the gate on the simulator
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint test
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - uses: ./
        with:
          arguments: compare HuggingFaceTB/SmolLM2-135M-Instruct --runtime simulator

  macos:
    name: The simulator against Core ML, and the gate on Core ML
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make install
      - run: .venv/bin/pytest --verbose tests/macos
      - if: ${{ !cancelled() }}
        uses: ./
        with:
          arguments: compare HuggingFaceTB/SmolLM2-135M-Instruct --runtime coreml
