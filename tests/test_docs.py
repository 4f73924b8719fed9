"""The README and the pages are true: their snippets run, their pictures are current, and their errors are raised."""

import builtins
import re
import shlex
from pathlib import Path

import pytest
import torch

from tests.test_show import run_show

DOCS = Path(__file__).parents[1] / "docs"


def run_page(name):
    """Returns the page's variables, and for each `attnmask show` its arguments and the `mask` built before it."""
    variables, pictures = {}, []
    for language, code in re.findall(
        r"^```(\w+)\n(.*?)^```", (DOCS / name).read_text("utf-8"), re.DOTALL | re.MULTILINE
    ):
        if language == "python":
            exec(compile(code, name, "exec"), variables)
        else:
            command, output = code.split("\n", 1)
            arguments = shlex.split(command.removeprefix("$ attnmask show "))
            assert run_show(*arguments).output == output
            pictures.append((arguments, variables["mask"]))
    return variables, pictures


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    monkeypatch.chdir(tmp_path)


def test_each_recipe_is_drawn_beside_its_code():
    _, pictures = run_page("recipes.md")
    assert len(pictures) == (DOCS / "recipes.md").read_text("utf-8").count("\n## ")
    for arguments, mask in pictures:
        in_terminal = arguments[:-2] if "--png" in arguments else arguments
        assert run_show(*in_terminal).output.startswith(f"{mask}\n")


def test_the_reference_and_its_errors():
    variables, _ = run_page("masks.md")
    errors = re.findall(r"^\| `(.+)` \| `(\w+Error)` \|", (DOCS / "masks.md").read_text("utf-8"), re.MULTILINE)
    assert errors
    for call, error in errors:
        with pytest.raises(getattr(builtins, error)):
            eval(call, variables)


@pytest.mark.parametrize("name", ["api.md", "attention.md", "masks.md", "recipes.md"])
def test_links_resolve(name):
    links = re.findall(r"\]\((.+?)\)", (DOCS / name).read_text("utf-8"))
    assert links
    assert [link for link in links if not (DOCS / link.partition("#")[0]).exists()] == []


def test_the_attention_page_runs():
    variables, _ = run_page("attention.md")
    assert variables["step"].shape == (2, 8, 1, 64)


def test_the_readmes_first_snippet_follows_the_install_command_and_runs_as_pasted():
    readme = (DOCS.parent / "README.md").read_text("utf-8")
    (_, install), (language, snippet), *_ = re.findall(r"^```(\w+)\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
    assert install.startswith("pip install") and language == "python"
    exec(snippet, variables := {})
    q, k, v, out = (variables[name] for name in ("q", "k", "v", "out"))
    second = [x[:, :, 5:10] for x in (q, k, v)]
    torch.testing.assert_close(
        out[:, :, 5:10], torch.nn.functional.scaled_dot_product_attention(*second, is_causal=True)
    )
    assert (DOCS.parent / re.search('<img src="(.+?)"', readme)[1]).exists()
