name: Set up nox
description: Install Python and nox, and choose the build of PyTorch that the sessions will install.
inputs:
  cuda:
    description: Use PyTorch's default CUDA build instead of the small CPU build.
    default: "false"
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - run: python -m pip install nox
      shell: bash
    - if: inputs.cuda != 'true'
      run: echo "PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu" >> "$GITHUB_ENV"
      shell: bash
