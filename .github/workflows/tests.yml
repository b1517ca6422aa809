name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    # In the container, .ci/run is root, so it can install LaTeX and Chromium. The tests' network namespaces need --privileged.
    container:
      image: python:3.11-bookworm
      options: --privileged --shm-size=2g
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -e ".[dev]"
      - run: pytest -m portable
