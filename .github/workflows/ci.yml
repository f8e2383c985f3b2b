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
      - run: make lint test sweeps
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

  swift:
    name: The Swift example on each form
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: swift build --configuration release --package-path examples/generate
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make install
      - name: Convert, inspect and generate
        shell: bash
        env:
          # With the chat template it is longer than one call of a static package's prefill.
          PROMPT: >-
            I am planning a journey through Europe by train next summer, and I would like to see the capital of each
            country on the way, so please answer in one short sentence. What is the capital of France?
        run: |
          folder=$RUNNER_TEMP/model.mlpackages
          check() {
            echo "Form: $*"
            .venv/bin/convert smollm2 --no-verify --max-size 150MB --output "$folder" "$@"
            .venv/bin/convert inspect "$folder"
            reply=$(examples/generate/.build/release/generate "$folder" "$PROMPT")
            echo "Reply: $reply"
            grep --quiet Paris <<<"$reply"
          }
          check --context 256
          check --context 256 --last-logits
          check --context 256 --static
          check --context 256 --static --last-logits
          check --length 128 --last-logits
          .venv/bin/convert smollm2 --no-verify --context 256 --output "$RUNNER_TEMP/one.mlpackage"
          printf 'What is the capital of France?\nAnd of Spain?\n' \
            | examples/generate/.build/release/generate "$RUNNER_TEMP/one.mlpackage" | grep --quiet Madrid
