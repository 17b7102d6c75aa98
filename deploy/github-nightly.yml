# Copy to .github/workflows/. It needs a self-hosted runner with a GPU, and with cudasan-batch and gh on its PATH.
name: compute-sanitizer
on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:
permissions:
  actions: read
  contents: read
  issues: write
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
      - uses: actions/checkout@v7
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
