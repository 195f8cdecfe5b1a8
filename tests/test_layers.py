import ast
import graphlib
import subprocess
import sys
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parent.parent / "src" / "flambe_rl"
# From the top down. A package or module may import itself, and those of later rows.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"comparison"},
    {"runs", "baselines", "report", "wrappers"},
    {"analysis"},
    {"envs"},
    {"explore", "fit"},
    {"model", "evaluate", "schedules"},
    {"diagnostics"},
    {"summary", "planning"},
    {"learning", "rewards"},
    {"models"},
    {"networks", "simulation"},
    {"data"},
    {"numerics", "factors"},
    {"storage"},
    {"credentials", "device", "validation"},
    {"array_types"},
]
LAYER_INDEX = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def find_imports(path):
    """The source files that `path` imports anywhere, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                package, *parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if package == "flambe_rl":
                    stems = [SOURCE_DIRECTORY.joinpath(*parts[:n]) for n in range(len(parts), -1, -1)]
                    files = (file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py"))
                    yield next(file for file in files if file.exists())


IMPORT_GRAPH = {path: set(find_imports(path)) - {path} for path in SOURCE_DIRECTORY.rglob("*.py")}


def get_top_level_name(path):
    return path.relative_to(SOURCE_DIRECTORY).parts[0].removesuffix(".py")


def test_imports_follow_layer_order():
    edges = {
        (get_top_level_name(path), get_top_level_name(other))
        for path, others in IMPORT_GRAPH.items()
        for other in others
    }
    assert ("explore", "planning") in edges
    assert [
        (importer, imported)
        for importer, imported in edges
        if importer != imported and LAYER_INDEX[importer] >= LAYER_INDEX[imported]
    ] == []


def test_import_graph_is_acyclic():
    assert len(list(graphlib.TopologicalSorter(IMPORT_GRAPH).static_order())) == len(IMPORT_GRAPH)


def test_cli_import_does_not_load_optional_libraries():
    code = "import sys, flambe_rl.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "scipy", "matplotlib", "distributed", "loky", "flambe_rl.baselines"} & set(loaded)
