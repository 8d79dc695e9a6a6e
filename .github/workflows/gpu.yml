name: GPUs
# A pull request runs its code on our own machine, so a maintainer must ask for that with the label "gpu".
# The label covers the commit that it was put on: after a later push, remove it and add it again.
on:
  push:
    branches: [main]
  pull_request:
    types: [labeled]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  gallery-gpu:
    if: vars.GPU_RUNNER == 'true' && (github.event_name != 'pull_request' || github.event.label.name == 'gpu')
    runs-on: [self-hosted, linux, multi-gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/nox
        with:
          cuda: "true"
      - run: nox -s gallery-gpu
