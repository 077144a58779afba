name: CI

on:
  push:
  pull_request:
  schedule:
    # Weekly: jaxsafe reads internals of JAX and Equinox, so a release of theirs can break it.
    - cron: "23 5 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      PIP_NO_CACHE_DIR: "1" # a cache would hold a second copy of the CUDA packages
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # .ci/installed has pip clone this checkout
          persist-credentials: false
      - name: Make room for the 4 GB of CUDA packages
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.12
            3.13
      - run: .ci/run
