"""The examples, pictures and links of README.md and docs/."""

import argparse
import doctest
import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import doc_contexts
import fulmen
from fulmen import _cli, masks

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PARTS = re.compile(r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", re.M | re.S)  # Headings and blocks.


class Block(NamedTuple):
    page: Path
    heading: str
    line: int
    language: str
    code: str


def blocks(*languages):
    for page in PAGES:
        text, heading = page.read_text(), ""
        for part in PARTS.finditer(text):
            heading = part[1] or heading
            if part[2] in languages:
                yield Block(page, heading, text.count("\n", 0, part.start(3)), part[2], part[3])


def each(name, values):
    return pytest.mark.parametrize(name, list(values), ids=lambda x: f"{x.page.name}:{x.line}")


def run_session(block, names):
    # The instruction set, the threads and so the workspace are this machine's.
    text = re.sub(r"avx2 (\w+), \d+ threads", r"... \1, ...", block.code)
    text = re.sub(r"(?<=workspace  ).*", "...", text)
    session = doctest.DocTestParser().get_doctest(text, names, "", str(block.page), block.line)
    assert doctest.DocTestRunner(False, optionflags=doctest.ELLIPSIS).run(session).failed == 0


# Those for JAX run in tests/python/xla.
@each("block", (x for x in blocks("python") if x.page.name != "jax.md"))
def test_python_examples_run(block):
    torch.manual_seed(0)
    names = (
        {} if block.page.name == "README.md" else {"fulmen": fulmen, "masks": masks, "torch": torch}
    )
    context = doc_contexts.PYTHON.get((block.page.name, block.heading), lambda: (x for x in [{}]))()
    names |= next(context)
    try:
        if block.code.startswith(">>>"):
            run_session(block, names)
        else:
            exec(compile("\n" * block.line + block.code, block.page, "exec"), names)
        with pytest.raises(StopIteration):
            context.send(names)
    finally:
        context.close()


def test_every_context_has_its_example():
    assert set(doc_contexts.PYTHON) <= {(x.page.name, x.heading) for x in blocks("python")}


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("cpp", "c++17")])
def test_c_and_cpp_examples_compile(language, standard):
    examples = list(blocks(language))
    source = list({doc_contexts.C[block.page.name] for block in examples})
    for number, block in enumerate(examples):
        source += re.findall(r"#include.*", block.code)
        source += f"void example{number}(void) {{", f'#line {block.line + 1} "{block.page}"'
        source += re.sub(r"#include.*", "", block.code), "}"
    command = [os.environ.get("CC", "cc"), f"-std={standard}", "-Wall", "-Werror", "-fsyntax-only"]
    command += f"-I{ROOT / 'include'}", "-x", standard[:-2], "-"

    assert subprocess.run(command, input="\n".join(source), text=True).returncode == 0


@each("block", blocks("sh"))
def test_commands_have_the_options_and_files_that_they_name(block, monkeypatch):
    parse = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(
        argparse.ArgumentParser,
        "parse_args",
        lambda *given: argparse.Namespace(**vars(parse(*given)) | {"run": lambda _: 0}),
    )
    for line in block.code.replace("\\\n", "").splitlines():
        words = [
            word for word in shlex.split(line, comments=True) if not re.match(r"[A-Z_]+=", word)
        ]
        if words[:1] == ["fulmen"]:
            assert _cli.main(words[1:]) == 0
        for word in words:
            if re.match(r"(\./)?(scripts|examples|shims|tests|cmake)/", word):
                assert (ROOT / word).exists()


@each("block", (x for x in blocks("text") if x.heading == "Gallery"))
def test_the_gallery_shows_what_each_mask_draws(block):
    for row in block.code.strip().split("\n\n"):
        titles, *lines = row.splitlines()
        for title in re.finditer(r"\S+( \S+)*", titles):
            drawn = str(eval(title[0], vars(masks).copy()).picture(8, 8)).splitlines()[:-1]
            assert [line[title.start() :][:15] for line in lines] == drawn, title[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = PARTS.sub("", page.read_text())
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = (part[1].lower() for part in PARTS.finditer(target.read_text()) if part[1])
            assert anchor in {re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings}, link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))

    assert listed == {page.name for page in PAGES[1:]}
