# Hosted runners have no GPU, so the GPU tests skip here.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  CUDACXX: ${{ github.workspace }}/build/toolkit/bin/nvcc

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Lint and test
            packages: libgtest-dev
            command: make toolkit && .ci/run
          - name: The C and C++ package, for the oldest GPU
            packages: libgtest-dev
            command: make toolkit check-package
          - name: PyTorch 1.9 to 2.9
            packages: g++
            command: make toolkit test-old
          - name: Arm
            packages: googletest g++-aarch64-linux-gnu qemu-user
            command: make check-arm
          - name: Fuzz, and FetchContent
            packages: clang libclang-rt-dev
            command: make fuzz check-fetch
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install --yes ${{ matrix.packages }}
      - run: ${{ matrix.command }}

  packages:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install --yes advancecomp
      - run: make manylinux
      - run: make check-installs
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist/
