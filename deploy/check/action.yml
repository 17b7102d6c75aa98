name: cudasan-batch check
description: >-
  Runs the built tests under compute-sanitizer, and fails for the defects that a pull request adds.
  It needs a runner with a GPU, and with cudasan-batch on its PATH.
inputs:
  store:
    description: The history that the nightly sweep writes, as s3://BUCKET/PREFIX or a directory.
    required: true
  role:
    description: An AWS role that can only read the store. Without it, the job's own keys are used.
    default: ""
  region:
    description: The AWS region in which the role is assumed.
    default: us-east-1
  session-seconds:
    description: How long the role is needed. Its maximum session duration must allow this.
    default: "5400"
  arguments:
    description: >-
      More arguments of `submit`, such as suites, --tool and --label. Quotes group words,
      and no shell expands them.
    default: ""
  artifact:
    description: The name of the artifact with the reports. Each job of a matrix needs its own.
    default: compute-sanitizer
  code-scanning:
    description: Set it to true to send the defects to code scanning.
    default: "false"
runs:
  using: composite
  steps:
    - name: Fetch all commits, so that git can tell where the branch began
      shell: bash
      run: |
        if [[ $(git rev-parse --is-shallow-repository) == true ]]; then
          git fetch --quiet --unshallow --no-tags --filter=blob:none origin
        fi
    - uses: aws-actions/configure-aws-credentials@v6
      if: ${{ inputs.role != '' }}
      with:
        role-to-assume: ${{ inputs.role }}
        role-duration-seconds: ${{ inputs.session-seconds }}
        aws-region: ${{ inputs.region }}
    - name: Check
      shell: bash
      # As variables, the inputs stay text. Written into the script, they would be run.
      env:
        CUDASAN_STORE: ${{ inputs.store }}
        ARGUMENTS: ${{ inputs.arguments }}
        RAY_AUTH_MODE: token
      run: |
        : "${CUDASAN_STORE:?the input store is empty, and without history every defect is new}"
        xargs --no-run-if-empty printf '%s\0' <<<"$ARGUMENTS" >"$RUNNER_TEMP/cudasan-arguments"
        mapfile -d '' words <"$RUNNER_TEMP/cudasan-arguments"
        cudasan-batch submit --fail-on new --no-upload --max-duration 1h \
          --html cudasan-reports/report.html --sarif cudasan-reports/findings.sarif \
          --json cudasan-reports/report.json --markdown "$GITHUB_STEP_SUMMARY" "${words[@]}"
    - uses: actions/upload-artifact@v7
      if: ${{ !cancelled() }}
      with:
        name: ${{ inputs.artifact }}
        path: cudasan-reports
    - uses: github/codeql-action/upload-sarif@v4
      if: ${{ !cancelled() && inputs.code-scanning == 'true' && hashFiles('cudasan-reports/findings.sarif') != '' }}
      # A private repository may have no code scanning.
      continue-on-error: true
      with:
        sarif_file: cudasan-reports/findings.sarif
        # If it finds the sources, it warns of each fingerprint that is not its own hash of a line.
        checkout_path: ${{ github.workspace }}/cudasan-reports
