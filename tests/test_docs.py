"""The manual's code runs, its signatures are the real ones, and its links lead somewhere."""

import ast
import inspect
import re
import shlex
import string
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from support.examples import character_tokenizer

import softfuse
from softfuse import cli
from softfuse.core.backend import Settings
from softfuse.core.call import Call
from softfuse.core.operations import OPERATIONS, Operation
from softfuse.dispatch import routes
from softfuse.dispatch.family import first_output
from softfuse.lab import accuracy
from softfuse.ops.rows.family import ROWS

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, signatures):
    """A page's Python blocks: either the signatures, which have a keyword-only marker, or the examples."""
    found = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    return [block for block in found if (" *, " in block) == signatures]


def pages_with(signatures):
    return each_of([page for page in PAGES if blocks(page, signatures)])


def links(page):
    """The file and the anchor of each of a page's links within the project."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def commands(page):
    """The arguments of each `softfuse` command that starts a line of a shell block."""
    lines = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("softfuse ")]


def stand_ins(folder, monkeypatch):
    """The names that a page about transformers may assume. Every download gives a tiny Llama over characters."""
    transformers = pytest.importorskip("transformers")
    tokenizer = character_tokenizer(["<end>", *string.printable], eos_token="<end>", pad_token="<end>")
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, eos_token_id=0, **sizes))

    def redirect(auto):
        load = auto.from_pretrained
        monkeypatch.setattr(auto, "from_pretrained", lambda name, *rest, **options: load(folder, *rest, **options))

    for saved, auto in ((model, transformers.AutoModelForCausalLM), (tokenizer, transformers.AutoTokenizer)):
        saved.save_pretrained(folder)
        redirect(auto)
    names = {"model": model, "tokenizer": tokenizer, "name": str(folder)}
    return names | {name: getattr(transformers, name) for name in ("AutoModelForCausalLM", "AutoTokenizer")}


@pages_with(signatures=True)
def test_signatures(page):
    """A page may leave out keyword-only arguments that another describes."""
    for name, arguments in re.findall(r"softfuse\.([\w.]+)\((\w[^)]*)\)", "".join(blocks(page, signatures=True))):
        written = inspect.signature(eval(f"(lambda {arguments}: None)")).parameters
        real = inspect.signature(attrgetter(name)(softfuse)).parameters.values()
        expected = [p.replace(annotation=p.empty) for p in real if p.name in written or p.kind != p.KEYWORD_ONLY]
        assert list(written.values()) == expected, name


@pages_with(signatures=False)
def test_examples(page, tmp_path, monkeypatch):
    """Runs a page's examples, after defining the names that they assume."""
    names = {"torch": torch, "softfuse": softfuse} | dict.fromkeys(("q", "k", "v"), torch.randn(1, 2, 4, 8))
    names |= dict.fromkeys(("prefix_k", "prefix_v"), torch.randn(1, 2, 9, 8))
    code = blocks(page, signatures=False)
    if any("model" in block for block in code):
        names |= stand_ins(tmp_path / "model", monkeypatch)
    monkeypatch.chdir(tmp_path)  # An example may write files, as a trainer does.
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


@each_of([page for page in PAGES if commands(page)])
def test_commands_have_valid_options(page, monkeypatch):
    for command in cli.COMMANDS.values():
        monkeypatch.setattr(command, "run", lambda options, console: 0)
    for words in commands(page):
        assert cli.main(words) == 0, words


def test_every_page_run_and_plot_is_cited():
    cited = {path for page in PAGES for path, _ in links(page) if path != page}
    assert [path for path in (ROOT / "docs").rglob("*.*") if path not in cited] == []


@each_of(PAGES)
def test_links(page):
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    assert [link for link in links(page) if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))] == []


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
