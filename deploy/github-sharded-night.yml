# Copy to .github/workflows/. It needs runners with a GPU, and with cudasan-batch and gh on their PATH.
# They need keep nothing: the variable CUDASAN_STORE names the history, as s3://BUCKET/PREFIX.
# The role CUDASAN_WRITE_ROLE must trust the main branch alone, or a pull request could assume it.
name: compute-sanitizer night
on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:
permissions:
  contents: read
  id-token: write
concurrency: compute-sanitizer-night
env:
  CUDASAN_STORE: ${{ vars.CUDASAN_STORE }}
  RAY_AUTH_MODE: token
jobs:
  shard:
    runs-on: [self-hosted, linux]
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    env:
      SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
    steps:
      - uses: actions/checkout@v7
        with:
          # All commits, without their files, so that a force push cannot make a defect known.
          fetch-depth: 0
          filter: blob:none
      - name: Build the tests
        run: |
          cmake -B build -DCMAKE_BUILD_TYPE=RelWithDebInfo -DCMAKE_CUDA_FLAGS=-lineinfo
          cmake --build build --parallel "$(nproc)"
      # The run is uploaded when the sweep ends, so the role must allow a session this long.
      - uses: aws-actions/configure-aws-credentials@v6
        with:
          role-to-assume: ${{ vars.CUDASAN_WRITE_ROLE }}
          role-duration-seconds: 21600
          aws-region: ${{ vars.AWS_REGION }}
      - name: Sweep
        id: sweep
        run: cudasan-batch submit build --tool all --shard "$SHARD" --fail-on new --max-duration 5h
      - name: Repeat the upload, if it failed
        id: repeat
        if: ${{ !cancelled() && steps.sweep.outcome == 'failure' }}
        run: cudasan-batch upload --save-to "$RUNNER_TEMP/unsent"
      - name: Keep the run that could not be uploaded
        if: ${{ !cancelled() && steps.repeat.outcome == 'failure' }}
        uses: actions/upload-artifact@v7
        with:
          name: unsent-${{ matrix.shard }}-${{ github.run_attempt }}
          path: ${{ runner.temp }}/unsent

  merge:
    needs: shard
    if: ${{ !cancelled() }}
    # It takes only the shards of this workflow run, including those that "Re-run failed jobs" repeats.
    # It needs no GPU. The checkout is for the source lines in the page.
    runs-on: [self-hosted, linux]
    timeout-minutes: 30
    permissions:
      actions: read
      contents: read
      id-token: write
      issues: write
      security-events: write
    steps:
      - uses: actions/checkout@v7
        with:
          # All commits, without their files, so that a force push cannot make a defect known.
          fetch-depth: 0
          filter: blob:none
      - uses: aws-actions/configure-aws-credentials@v6
        with:
          role-to-assume: ${{ vars.CUDASAN_WRITE_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
      - uses: actions/download-artifact@v8
        with:
          pattern: unsent-*
          merge-multiple: true
          path: unsent
      - name: Upload the runs that their shards could not
        if: ${{ hashFiles('unsent/runs/*/manifest.json') != '' }}
        run: cudasan-batch upload unsent
      - name: Merge
        run: >-
          cudasan-batch merge "$CUDASAN_STORE" --commit "$GITHUB_SHA"
          --html reports/report.html --junit reports/junit.xml --sarif reports/findings.sarif
          --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: compute-sanitizer
          path: reports
      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() && hashFiles('reports/findings.sarif') != '' }}
        # A private repository may have no code scanning.
        continue-on-error: true
        with:
          sarif_file: reports/findings.sarif
          # If it finds the sources, it warns of each fingerprint that is not its own hash of a line.
          checkout_path: ${{ github.workspace }}/reports
      - name: Open and close issues
        if: ${{ !cancelled() }}
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: cudasan-batch issues
