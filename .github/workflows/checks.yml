name: checks
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA's gigabytes
  STEADYGPT_REFERENCE_TEXTS: ${{ github.workspace }}/data
jobs:
  pinned:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - uses: mamba-org/setup-micromamba@v2 # for llama.cpp
      - name: Fetch the reference texts that the configs name
        run: |
          get() { curl -fsS --create-dirs -o "data/$2" "$(grep -o 'https://[^#]*' "configs/$1.yaml")"; }
          get the_verdict the-verdict.txt
          get shakespeare tinyshakespeare.txt
      - run: .ci/run
  lowest:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: make test CONSTRAINTS=constraints-lowest.txt
      - run: make test CONSTRAINTS=constraints-lowest.txt ARGS="-m slow"
  macos:
    runs-on: macos-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: make train
        env: {PYTORCH_MPS_HIGH_WATERMARK_RATIO: "0.0"} # a hosted runner's GPU has little memory
      - run: make test
      - run: make test ARGS="-m slow"
  windows:
    runs-on: windows-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install --constraint constraints.txt --editable ".[dev]"
      - run: python -m src.cli fit --config configs/gpt_small.yaml --trainer.max_time 00:00:00:10
      - run: python -m src.cli fit --ckpt_path last
      - run: python -m src.cli generate lightning_logs/version_0 --prompt "The old man"
      - run: python -m pytest --numprocesses 2
