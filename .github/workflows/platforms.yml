name: Platforms

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  native:
    # ci.yml runs the whole suite on x86-64 Linux. This runs what depends on the system.
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install ".[test]"
      - run: python -m dynabackend info
      - run: python -m dynabackend
      - run: >-
          python -m pytest -n 2
          tests/codegen/cpu tests/codegen/test_cache.py tests/robustness/test_hosts.py
          tests/ops/pointwise tests/ops/movement tests/ops/nn
          tests/models tests/training/test_gradients.py tests/report

  optional:
    # These tests skip where their tools are missing.
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y qemu-user gcc-aarch64-linux-gnu
      - run: scripts/test -rs tests/codegen/cpu/aarch64 tests/report/test_page.py
