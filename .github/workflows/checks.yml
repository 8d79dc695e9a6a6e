name: Checks
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true
jobs:
  nox:
    name: ${{ matrix.arguments }} on ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest]
        arguments:
          - -s lint types
          - -s tests release
          - -s docs browser install-page
          - -s interop -k megatron
        include:
          - system: macos-latest
            arguments: -s tests release
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/nox
      - run: nox ${{ matrix.arguments }}
