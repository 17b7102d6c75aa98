# Copy to .github/workflows/. It needs runners with a GPU, and with cudasan-batch on their PATH.
# They need keep nothing: the variable CUDASAN_STORE names the history, as s3://BUCKET/PREFIX.
name: compute-sanitizer night
on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:
permissions:
  actions: read
  contents: read
  id-token: write
  security-events: write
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
      - uses: actions/checkout@v5
        with:
          # All commits, without their files, so that a force push cannot make a defect known.
          fetch-depth: 0
          filter: blob:none
      - name: Build the tests
        run: |
          cmake -B build -DCMAKE_BUILD_TYPE=RelWithDebInfo -DCMAKE_CUDA_FLAGS=-lineinfo
          cmake --build build --parallel "$(nproc)"
      # The run is uploaded when the sweep ends, so the role must allow a session this long.
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.CUDASAN_WRITE_ROLE }}
          role-duration-seconds: 21600
          aws-region: ${{ vars.AWS_REGION }}
      - name: Sweep
        run: cudasan-batch submit build --tool all --shard "$SHARD" --fail-on new --max-duration 5h
      - name: Repeat the upload, if it failed
        if: ${{ failure() }}
        run: cudasan-batch upload

  merge:
    needs: shard
    if: ${{ !cancelled() }}
    # It takes only the shards of this workflow run, including those that "Re-run failed jobs" repeats.
    # It needs no GPU. The checkout is for the source lines in the page.
    runs-on: [self-hosted, linux]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          # All commits, without their files, so that a force push cannot make a defect known.
          fetch-depth: 0
          filter: blob:none
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.CUDASAN_WRITE_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
      - name: Merge
        run: >-
          cudasan-batch merge "$CUDASAN_STORE" --commit "$GITHUB_SHA"
          --html reports/report.html --junit reports/junit.xml --sarif reports/findings.sarif
          --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: compute-sanitizer
          path: reports
      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() && hashFiles('reports/findings.sarif') != '' }}
        with:
          sarif_file: reports/findings.sarif
