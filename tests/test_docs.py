"""The manual's code runs, its signatures are the real ones, and its links lead somewhere."""

import ast
import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import softfuse
from softfuse.core.backend import Settings
from softfuse.core.call import Call
from softfuse.core.operations import OPERATIONS, Operation
from softfuse.dispatch import routes
from softfuse.dispatch.family import first_output
from softfuse.lab import accuracy
from softfuse.ops.rows.family import ROWS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, signatures):
    """A page's Python blocks: either the signatures, which have a keyword-only marker, or the examples."""
    found = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    return [block for block in found if (" *, " in block) == signatures]


def pages_with(signatures):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, signatures)], ids=lambda page: page.name)


@pages_with(signatures=True)
def test_signatures(page):
    """A page may leave out keyword-only arguments that another describes."""
    for name, arguments in re.findall(r"softfuse\.([\w.]+)\((\w[^)]*)\)", "".join(blocks(page, signatures=True))):
        written = inspect.signature(eval(f"(lambda {arguments}: None)")).parameters
        real = inspect.signature(attrgetter(name)(softfuse)).parameters.values()
        expected = [p.replace(annotation=p.empty) for p in real if p.name in written or p.kind != p.KEYWORD_ONLY]
        assert list(written.values()) == expected, name


@pages_with(signatures=False)
def test_examples(page, tmp_path):
    """Runs a page's examples, after defining the names that they assume."""
    names = {"torch": torch, "softfuse": softfuse} | dict.fromkeys(("q", "k", "v"), torch.randn(1, 2, 4, 8))
    names |= dict.fromkeys(("prefix_k", "prefix_v"), torch.randn(1, 2, 9, 8))
    code = blocks(page, signatures=False)
    if any("model" in block for block in code):
        transformers = pytest.importorskip("transformers")
        sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
        model.save_pretrained(tmp_path)
        names |= {"model": model, "name": tmp_path, "AutoModelForCausalLM": transformers.AutoModelForCausalLM}
    for block in code:
        exec(block, names)
    assert all(value.isfinite().all() for value in names.values() if torch.is_tensor(value))


def test_the_contributors_formula_is_a_kernel(emulate, monkeypatch):
    (formula,) = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs" / "contributing.md").read_text(), re.S)
    before = "template <class Row> DEVICE void logsumexp(Row"
    emulate(edit={"rows/operations.cuh": (before, formula + before)})
    monkeypatch.setitem(OPERATIONS, "normalize", Operation("normalize"))
    tensors = {"input": torch.rand(3, 50257)}
    result = routes.forward(ROWS, Call("normalize", 1, torch.float32), tensors, Settings("cuda"), first_output)
    exact = tensors["input"].double() / tensors["input"].double().sum(1, keepdim=True)
    assert accuracy.error("softmax", result, exact) < 1e-6


@each_page
def test_links(page):
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), target


def test_imports_point_the_way_that_the_architecture_says():
    layers = [{"core"}, {"cuda", "triton", "cpu", "reference"}, {"dispatch"}, {"ops"}, {"hf"}, {"lab"}, {"cli"}]
    level = {name: number for number, layer in enumerate(layers) for name in layer}
    package, seen = Path(softfuse.__file__).parent, set()
    for file in package.glob("*/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
                used = {path[1] for path in paths if path[0] == "softfuse" and path[1:] and path[1] in level}
                seen |= {(file.relative_to(package).parts[0], other) for other in used}
    assert ("ops", "cpu") in seen
    assert [(user, used) for user, used in seen if user != used and level[user] <= level[used]] == []
