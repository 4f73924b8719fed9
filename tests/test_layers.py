"""The folders are layers: each uses only those below it, and only their public names."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the bottom up. "interface" is the modules that lie directly in attnmask/.
LAYERS = [
    {"core", "backends", "triton_kernels"},
    {"mask"},
    {"interface"},
    {"distributed", "flash_attn", "sdpa", "xformers"},
    {"integrations"},
    {"__init__"},
    {"bench"},
    {"cli"},
    {"__main__"},
]
# Dispatch imports the backends by name. With these edges, a backend that uses more of core than its data is a cycle.
BY_NAME = {"attnmask.core.dispatch": ("attnmask.backends.", "attnmask.triton_kernels")}


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(("attnmask", *parts[parts[0] == "attnmask" :])).removesuffix(".__init__")


FILES = [path for folder in ("attnmask", "bench", "triton_kernels") for path in (ROOT / folder).rglob("*.py")]
TREES = {module_name(path): ast.parse(path.read_text("utf-8")) for path in FILES}
PACKAGES = {module_name(path) for path in FILES if path.name == "__init__.py"}


def layer(module):
    name = (module + ".__init__").split(".")[1]
    return name if f"attnmask.{name}" in PACKAGES or name.startswith("__") else "interface"


def package(module):
    return module if module in PACKAGES else module.rpartition(".")[0]


def imports(module, run=False):
    """Each module that it imports, in functions too, with the name that it takes. With `run`, not for annotations."""
    body = [node for node in TREES[module].body if not (run and ast.unparse(node).startswith("if TYPE_CHECKING"))]
    for node in ast.walk(ast.Module(body, [])):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield (submodule, "") if submodule in TREES else (node.module, alias.name)


def our_imports(module):
    found = [(source, name) for source, name in imports(module) if source.partition(".")[0] == "attnmask"]
    assert {source for source, _ in found} <= TREES.keys(), f"{module} imports a module that does not exist"
    return found


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def defined_names(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def private_attributes(module):
    nodes = (node for node in ast.walk(TREES[module]) if isinstance(node, ast.Attribute))
    return {node.attr for node in nodes if is_private(node.attr) and "ops.attnmask" not in ast.unparse(node)}


DEFINED = {name: set() for name in PACKAGES}
for name in TREES:
    DEFINED[package(name)].update(defined_names(name))


def test_each_layer_uses_only_those_below_it():
    height = {name: index for index, names in enumerate(LAYERS) for name in names}
    upwards = [
        (module, source)
        for module in TREES
        for source, _ in our_imports(module)
        if height[layer(source)] > height[layer(module)]
    ]
    assert upwards == []


def test_no_import_cycle():
    graph = {
        module: {source for source, _ in imports(module, run=True) if source in TREES} - {module} for module in TREES
    }
    for module, prefixes in BY_NAME.items():
        graph[module] |= {other for other in TREES if other.startswith(prefixes)}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)  # a cycle raises, and is named


def test_no_package_uses_the_private_names_of_another():
    ours, used = set().union(*DEFINED.values()), []
    for module in TREES:
        foreign = [name for source, name in our_imports(module) if package(source) != package(module)]
        used += [(module, name) for name in foreign if is_private(name)]
        used += [(module, name) for name in private_attributes(module) & ours - DEFINED[package(module)]]
    assert used == []


def test_the_private_names_of_other_libraries_are_all_listed():
    listed = set(
        re.findall(r"\w+", " ".join(re.findall("`(.+?)`", (ROOT / "docs/private-names.md").read_text("utf-8"))))
    )
    of_named_tuples = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
    missing = []
    for module in TREES:
        imported = {part for source, name in imports(module) for part in (*source.split("."), name)}
        used = set(filter(is_private, imported)) | private_attributes(module)
        missing += [(module, name) for name in used - DEFINED[package(module)] - of_named_tuples - listed]
    assert missing == [], "add these to docs/private-names.md"


def test_a_dozen_files_at_most_lie_at_the_top():
    assert len([path for path in (ROOT / "attnmask").iterdir() if path.is_file()]) <= 12


def test_the_wheel_holds_every_package():
    listed = re.search(
        r"^packages = \[\n(.*?)^\]", (ROOT / "pyproject.toml").read_text("utf-8"), re.DOTALL | re.MULTILINE
    )
    assert set(re.findall('"(.+)"', listed[1])) == PACKAGES
