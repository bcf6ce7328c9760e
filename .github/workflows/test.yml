name: test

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
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - name: Keep stored files as they are
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - name: Install torch without CUDA
        if: runner.os == 'Linux'
        run: pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - run: pip install --editable ".[dev]"
      - name: Install what the tests of object files need
        if: matrix.os == 'ubuntu-24.04'
        run: |
          sudo apt-get update
          sudo apt-get install -y qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross gcc-arm-none-eabi
      - name: Lint
        if: matrix.os == 'ubuntu-24.04'
        run: ruff check . && ruff format --check . && lint-imports && mypy
      - run: pytest -q --numprocesses auto --dist loadfile
        env:
          OMP_WAIT_POLICY: passive
