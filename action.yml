name: Core ML parity gate
description: Convert a Hugging Face decoder to Core ML, or take a package, and check it against PyTorch.
branding:
  icon: check-circle
  color: green

inputs:
  arguments:
    description: >-
      What follows `convert` on the command line: a model, `verify PACKAGE` or `compare MODEL`, then options.
      Quotes group words. Nothing is expanded.
    required: true
  hf-token:
    description: A Hugging Face token, for a gated or private model.
    default: ""
  artifact-name:
    description: The artifact that keeps the reports. Each use in a workflow run needs its own. Empty keeps none.
    default: parity-${{ github.job }}-${{ runner.os }}
  python-version:
    description: The Python that runs the gate. The job's own Python is left alone.
    default: "3.11"

outputs:
  verdict:
    description: "`pass`, `fail`, or `error` when the gate did not run to its end."
    value: ${{ steps.gate.outputs.verdict }}
  status:
    description: The exit status of `convert`.
    value: ${{ steps.gate.outputs.status }}
  reports:
    description: The folder that holds report.json, report.md, report.html and report.xml.
    value: ${{ steps.gate.outputs.reports }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    - id: install
      name: Install coreml-convert
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/coreml-convert"
        # The CPU build of torch outranks the default one, which on Linux brings gigabytes of CUDA.
        "$RUNNER_TEMP/coreml-convert/bin/python" -m pip install --quiet --disable-pip-version-check \
          --extra-index-url https://download.pytorch.org/whl/cpu "$GITHUB_ACTION_PATH"

    - id: gate
      name: Run the gate
      shell: bash
      env:
        ARGUMENTS: ${{ inputs.arguments }}
        TOKEN: ${{ inputs.hf-token }}
      run: |
        if [[ -n $TOKEN ]]; then export HF_TOKEN=$TOKEN; fi
        reports=$(mktemp -d "$RUNNER_TEMP/parity.XXXXXX")

        gate() {
          local words word argv=()
          # xargs reads quotes as a shell does, and expands nothing.
          if ! words=$(xargs printf '%s\n' <<<"$ARGUMENTS") || [[ -z $words ]]; then
            echo "error: the input 'arguments' is empty or has an unclosed quote." >&2
            return 2
          fi
          while IFS= read -r word; do argv+=("$word"); done <<<"$words"
          for form in json md html xml; do argv+=(--report "$reports/report.$form"); done
          "$RUNNER_TEMP/coreml-convert/bin/coreml-convert" "${argv[@]}"
        }

        # The log quotes prompts and tokens, which the runner must not take for workflow commands.
        resume=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
        echo "::stop-commands::$resume"
        status=0
        gate 2>&1 || status=$?
        printf '\n::%s::\n' "$resume"

        case $status in
          0) verdict=pass ;;
          1) verdict=fail ;;
          *) verdict=error ;;
        esac
        printf 'verdict=%s\nstatus=%s\nreports=%s\n' "$verdict" "$status" "$reports" >>"$GITHUB_OUTPUT"
        if [[ -f $reports/report.md ]]; then
          cat "$reports/report.md"
        else
          printf '### Core ML parity: no report\n\nThe command ended with status %s. The log says why.\n' "$status"
        fi >>"$GITHUB_STEP_SUMMARY"
        exit "$status"

    - name: Keep the reports
      if: ${{ !cancelled() && inputs.artifact-name != '' && steps.gate.outputs.reports != '' }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact-name }}
        path: ${{ steps.gate.outputs.reports }}
        if-no-files-found: ignore
