# Copy to .github/workflows/, and replace OWNER by the owner of your copy of cudasan-batch.
# It needs runners with a GPU, and with cudasan-batch on their PATH.
# It reads the history that github-sharded-night.yml writes, and fails for what a pull request adds.
name: compute-sanitizer check
on:
  pull_request:
  merge_group:
permissions:
  actions: read
  contents: read
  id-token: write
  security-events: write
concurrency:
  group: compute-sanitizer-${{ github.ref }}
  cancel-in-progress: true
jobs:
  check:
    runs-on: [self-hosted, linux]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - name: Build the tests
        run: |
          cmake -B build -DCMAKE_BUILD_TYPE=RelWithDebInfo -DCMAKE_CUDA_FLAGS=-lineinfo
          cmake --build build --parallel "$(nproc)"
      - uses: OWNER/cudasan-batch/deploy/check@main
        with:
          arguments: build
          store: ${{ vars.CUDASAN_STORE }}
          # The job runs the pull request's code, so its role may only read.
          role: ${{ vars.CUDASAN_READ_ROLE }}
          region: ${{ vars.AWS_REGION }}
          code-scanning: true
