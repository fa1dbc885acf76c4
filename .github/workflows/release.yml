# A tag such as v0.2.0 builds the packages, tries each on its own system, and publishes them on GitHub and PyPI.
# A run by hand stops before it publishes. PyPI must know this workflow as a trusted publisher.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        include:
          - system: linux-x86_64
          - system: linux-aarch64
            packages: qemu-user
          - system: windows-x86_64
            packages: gcc-mingw-w64-x86-64-win32 wine wine64
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag names the version
        if: github.ref_type == 'tag'
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - uses: mamba-org/setup-micromamba@v2
      - name: Install what builds and runs this system's programs
        if: matrix.packages
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends ${{ matrix.packages }}
      - run: tools/package ${{ matrix.system }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          path: target/dist/outcore-*
          if-no-files-found: error

  try:
    needs: build
    strategy:
      matrix:
        include:
          - system: linux-x86_64
            runner: ubuntu-22.04
          - system: linux-aarch64
            runner: ubuntu-22.04-arm
          - system: windows-x86_64
            runner: windows-2022
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: ${{ matrix.system }}
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Answer a prompt with the wheel and with the archive
        run: |
          python -m pip install --no-index outcore-*.whl
          if [[ $RUNNER_OS == Windows ]]; then
            python -m zipfile --extract outcore-*.zip .
          else
            tar --extract --file outcore-*.tar.gz
          fi
          for command in outcore outcore-*/bin/outcore*; do
            [[ $command == *.dll ]] && continue
            "$command" run HuggingFaceTB/SmolLM2-135M-Instruct --temp 0 -n 12 -p "What is the capital of France?" |
              grep Paris
          done

  github:
    if: github.event_name == 'push'
    needs: try
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Publish the files and their hashes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum outcore-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag outcore-* SHA256SUMS \
            --notes "See the [changelog]($GITHUB_SERVER_URL/$GH_REPO/blob/$GITHUB_REF_NAME/CHANGELOG.md)."

  pypi:
    if: github.event_name == 'push'
    needs: try
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: mkdir dist && mv outcore-*.whl dist
      - uses: pypa/gh-action-pypi-publish@release/v1
