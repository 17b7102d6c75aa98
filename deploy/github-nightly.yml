# Copy to .github/workflows/. It needs a self-hosted runner with a GPU, and with cudasan-batch on its PATH.
name: compute-sanitizer
on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:
permissions:
  actions: read
  contents: read
  security-events: write
concurrency: compute-sanitizer
jobs:
  sweep:
    runs-on: [self-hosted, linux]
    timeout-minutes: 360
    env:
      # Outside the workspace, which is wiped: without history, every defect is new.
      CUDASAN_STORE: /var/lib/cudasan/store
      RAY_AUTH_MODE: token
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
      - name: Sweep
        run: >-
          cudasan-batch submit build --tool all --label nightly --fail-on new --max-duration 5h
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
