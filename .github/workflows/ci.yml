name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      cells: ${{ steps.list.outputs.cells }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-go@v7
        with:
          go-version-file: go.mod
      - id: list
        shell: bash
        # A check takes seconds, so those share a job.
        run: bash ci/test --list | sed 's|^check/.*|check|' | uniq | jq -Rrs '"cells=\(split("\n")[:-1])"' >>"$GITHUB_OUTPUT"
  test:
    needs: list
    name: ${{ matrix.cell }}
    strategy:
      fail-fast: false
      matrix:
        cell: ${{ fromJSON(needs.list.outputs.cells) }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    container:
      image: golang:1.27-bookworm
      options: --privileged --init --shm-size=4g # network namespaces stand for nodes
    env:
      CELL: ${{ matrix.cell }}
    steps:
      - uses: actions/checkout@v7
      - run: git config --global safe.directory "$GITHUB_WORKSPACE" && apt-get -qq update && apt-get -qq install -y bzip2
      - uses: mamba-org/setup-micromamba@v3
      - run: ci/install
      - if: matrix.cell == 'spack'
        uses: spack/setup-spack@v4
        with:
          spack_ref: releases/v1.3
          packages_ref: releases/v2026.12
          buildcache: false
          # The default path, spack, is a directory of this repository. Git ignores dist.
          spack_path: dist/spack
          packages_path: dist/spack-packages
      - run: ci/test "$CELL"
