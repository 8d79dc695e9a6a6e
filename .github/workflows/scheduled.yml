name: Weekly
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  nox:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        session: [interop, linkcheck, gallery, oldest, newest]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/nox
      - if: matrix.session == 'oldest' || matrix.session == 'newest'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: nox -s ${{ matrix.session }}
