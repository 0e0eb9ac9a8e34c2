name: Environment
description: Build .venv/, or take this week's from the cache

inputs:
  name:
    description: A job that changes the environment gives it a name of its own
    default: newest

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - id: week
      run: echo "week=$(date +%G-%V)" >> "$GITHUB_OUTPUT"
      shell: bash
    - uses: actions/cache@v4
      with:
        path: .venv
        key: ${{ inputs.name }}-${{ steps.week.outputs.week }}-${{ steps.python.outputs.python-version }}-${{ hashFiles('requirements-*.txt', 'setup.py') }}
    - run: sudo apt-get update -qq && sudo apt-get install -qq wiggle && make venv
      shell: bash
