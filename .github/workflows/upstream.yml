name: Newest trl release

on:
  schedule:
    - cron: "17 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  rebase:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make venv
      - name: Report on every patch
        run: .venv/bin/python -m scripts.series rebase --dry-run
      - name: Rebase
        run: .venv/bin/python -m scripts.series rebase --no-test
      - name: Test, with the new release's requirements
        run: make test
      - name: Run trl's own tests on the fork
        run: |
          release=$(.venv/bin/python -c "import trl; print(trl.__version__.partition('+')[0])")
          git clone --depth 1 --branch "v$release" https://github.com/huggingface/trl "$RUNNER_TEMP/trl"
          make test-upstream TRL="$RUNNER_TEMP/trl"
      - name: Prove each patch
        run: .venv/bin/python -m scripts.series verify
      - uses: actions/upload-artifact@v4
        with:
          name: rebased-series
          path: |
            patches/
            trl_fork/upstream.toml
