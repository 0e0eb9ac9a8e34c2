name: Upstream

on:
  schedule:
    - cron: "17 4 * * *" # is there a new trl?
    - cron: "47 4 * * 1" # do the oldest libraries that we accept still work?
  workflow_dispatch:

permissions:
  contents: read

jobs:
  release:
    if: github.event.schedule != '47 4 * * 1'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      actions: write
      contents: read
    outputs:
      version: ${{ steps.newest.outputs.version }}
    steps:
      - uses: actions/checkout@v4
      - name: Keep the schedule, which GitHub stops after 60 idle days
        run: gh workflow enable upstream.yml
        env:
          GH_TOKEN: ${{ github.token }}
      - id: newest
        run: |
          version=$(python3 -m scripts.series outdated)
          echo "version=$version" >> "$GITHUB_OUTPUT"

  rebase:
    needs: release
    if: needs.release.outputs.version != ''
    runs-on: ubuntu-latest
    timeout-minutes: 180
    defaults:
      run:
        shell: bash # which has pipefail
    env:
      VERSION: ${{ needs.release.outputs.version }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/environment
      - name: Report on every patch
        run: .venv/bin/python -m scripts.series rebase "$VERSION" --dry-run 2>&1 | tee -a report.txt
      - name: Rebase and test
        run: .venv/bin/python -m scripts.series rebase "$VERSION" 2>&1 | tee -a report.txt
      - name: Run trl's own tests on the fork
        run: |
          git clone --depth 1 --branch "v$VERSION" https://github.com/huggingface/trl "$RUNNER_TEMP/trl"
          make test-upstream TRL="$RUNNER_TEMP/trl" 2>&1 | tail -n 60 | tee -a report.txt
      - name: Prove each patch
        run: .venv/bin/python -m scripts.series verify 2>&1 | tee -a report.txt
      - name: Show the report
        if: always()
        run: |
          {
            echo "## trl $VERSION: ${{ job.status }}"
            echo "To do the same in a clone, run \`python -m scripts.series rebase $VERSION\`."
            echo '```'
            head -c 500000 report.txt
            echo '```'
          } >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: rebased-series
          path: |
            report.txt
            out/rebase.diff
            patches/
            trl_fork/upstream.toml

  floors:
    if: github.event.schedule != '17 4 * * *'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/environment
        with:
          name: floors
      - run: .venv/bin/python -m pip install -r requirements-floors.txt
      - run: make test
