"""Checks that imports in `src` follow the layer order, and that no directory has an import cycle."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

type RustPath = tuple[str, ...]

SOURCE_DIRECTORY = Path(__file__).resolve().parents[1] / "src"
# A layer may import only the layers after it.
LAYERS = (
    *("cli", "operator", "webhook", "agent", "jobs", "placement", "prefetch"),
    *("archive", "mutation", "engine", "kubernetes", "store", "protocol", "api"),
)
USE_DECLARATION = re.compile(r"^ *(pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)


def expand_use_tree(tree: str) -> Iterator[RustPath]:
    """Yields each path of a use tree. For `a::{b, c::d}`, these are (a, b) and (a, c, d)."""
    prefixes: list[RustPath] = [()]
    path: RustPath = ()
    for token in re.findall(r"[\w*]+|[{},]", re.sub(r" as \w+", "", tree) + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = ()
        elif token in ",}":
            if path:
                yield prefixes[-1] + (() if path == ("self",) else path)
            path = ()
            if token == "}":
                prefixes.pop()
        else:
            path += (token,)


def read_modules() -> dict[RustPath, str]:
    """Returns the source of each module, without comments and test code."""
    modules = {}
    for file in SOURCE_DIRECTORY.rglob("*.rs"):
        path = tuple(
            part for part in file.relative_to(SOURCE_DIRECTORY).with_suffix("").parts if part != "mod"
        )
        if not {"lib", "main", "tests", "fixtures"} & set(path):
            modules[path] = re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0])
    return modules


def resolve_path(modules: dict[RustPath, str], importer: RustPath, path: RustPath) -> RustPath:
    """Returns the module that defines the item `path`, or () if the item is not in another module."""
    if path[0] == "crate":
        path = path[1:]
    elif path[0] in ("self", "super"):
        parent = importer[: len(importer) - path.count("super")]
        path = parent + tuple(part for part in path if part not in ("self", "super"))
    elif (*importer, path[0]) in modules:
        path = importer + path
    else:
        return ()
    module = max((path[:length] for length in range(len(path) + 1) if path[:length] in modules), default=())
    if module and module != path:
        name = path[len(module)]
        for visibility, tree in USE_DECLARATION.findall(modules[module]):
            for exported in expand_use_tree(tree) if visibility else ():
                if exported[-1] == name:
                    return resolve_path(modules, module, exported)
                child = resolve_path(modules, module, exported[:-1]) if exported[-1] == "*" else ()
                if child and re.search(rf"pub [\w ]+ {re.escape(name)}\b", modules[child]):
                    return child
    return module


def list_imported_modules(modules: dict[RustPath, str], importer: RustPath) -> set[RustPath]:
    """Returns the modules whose items `importer` uses. A re-export is not a use."""
    source = modules[importer]
    trees = [tree for visibility, tree in USE_DECLARATION.findall(source) if not visibility]
    trees += re.findall(r"(?<![\w:])\w+(?:::\w+)+", USE_DECLARATION.sub("", source))
    imported = {resolve_path(modules, importer, path) for tree in trees for path in expand_use_tree(tree)}
    return imported - {(), importer}


def find_violations(modules: dict[RustPath, str]) -> Iterator[str]:
    # For each directory, the entries that each of its entries imports.
    graphs: dict[RustPath, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for importer in modules:
        for imported in list_imported_modules(modules, importer):
            if LAYERS.index(imported[0]) < LAYERS.index(importer[0]):
                yield f"{'::'.join(importer)} imports {'::'.join(imported)}, which is in a higher layer"
            source, target = (*importer, "mod"), (*imported, "mod")
            depth = next(index for index, part in enumerate(source) if part != target[index])
            graphs[source[:depth]][source[depth]].add(target[depth])
    for directory, graph in graphs.items():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            yield f"import cycle in src/{'/'.join(directory)}: {' -> '.join(reversed(error.args[1]))}"


if __name__ == "__main__":
    sys.exit("\n".join(sorted(find_violations(read_modules()))) or 0)
