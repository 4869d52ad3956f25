name: platforms

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  launch-and-chat:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # In a venv, because on Windows its python.exe is a launcher.
      - name: Install
        run: |
          python -m venv .venv
          scripts=$(python -c "import os; print(os.path.abspath('.venv/Scripts' if os.name == 'nt' else '.venv/bin'))")
          echo "$scripts" >> "$GITHUB_PATH"
          python -m pip install uv
          python -m uv pip install --python .venv --torch-backend cpu .
      # A hosted Mac's GPU cannot allocate memory.
      - run: vlplat launch --model smolvlm --devices cpu --context 2048
      - name: Chat
        run: vlplat chat smolvlm --image docs/cat.jpg --detail low "What animal is this?" | tee answer.txt && grep -i cat answer.txt
      - name: Kill the server, and see that it leaves no process
        run: python tools/check_no_orphans.py
      - if: failure()
        run: vlplat logs; vlplat logs smolvlm
