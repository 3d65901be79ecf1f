# Builds the sdist, and from it the manylinux wheels. pyproject.toml says how they are repaired and
# tested. Nothing is published.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run build==1.6.1 --sdist
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: ls "dist/fulmen-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  wheels:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: sdist
      - run: pipx run cibuildwheel==4.4.0 --archs ${{ matrix.arch }} fulmen-*.tar.gz
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.arch }}
          path: wheelhouse/*.whl
          if-no-files-found: error
