"""Find names that a textually clean merge left undefined, without importing anything."""

import ast
import builtins
import symtable
from collections.abc import Iterator
from pathlib import Path


_ALWAYS_DEFINED = {
    *dir(builtins),
    "__file__",
    "__path__",
    "__class__",
    "__annotations__",
    "__conditional_annotations__",
}


def _tables(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for child in table.get_children():
        yield from _tables(child)


def _globals(source: bytes) -> tuple[set[str], set[str]]:
    """The global names that a module defines, and those that it uses."""
    top = symtable.symtable(source.decode(), "module", "exec")
    defined, used = set(), set()
    for table in _tables(top):
        for symbol in table.get_symbols():
            if table is top or symbol.is_global():
                if symbol.is_assigned() or symbol.is_imported():
                    defined.add(symbol.get_name())
                elif symbol.is_referenced():
                    used.add(symbol.get_name())
    return defined, used


def _missing_imports(root: Path, path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if not isinstance(node, ast.ImportFrom):
            continue
        parts = node.module.split(".") if node.module else []
        if not node.level and parts[0] != "trl":
            continue
        target = (path.parents[node.level - 1] if node.level else root).joinpath(*parts)
        module = target / "__init__.py" if target.is_dir() else target.with_suffix(".py")
        if not target.is_dir() and not module.exists():
            yield f"the module {node.module} does not exist"
            continue
        defined = _globals(module.read_bytes())[0] if module.exists() else set()
        if defined & {"*", "__getattr__"}:
            continue
        for name in (alias.name for alias in node.names):
            if name not in defined and not (target / name).exists() and not (target / f"{name}.py").exists():
                yield f"{node.module or '.'} has no `{name}` to import"


def undefined(root: Path, files: list[str]) -> set[str]:
    """Describe each undefined name, and each import from trl that cannot work, in `files`."""
    problems = set()
    for file in files:
        path = root / file
        if path.suffix != ".py" or not path.exists():
            continue
        try:
            defined, used = _globals(path.read_bytes())
            problems |= {f"{file}: undefined name `{name}`" for name in used - defined - _ALWAYS_DEFINED}
            problems |= {f"{file}: {problem}" for problem in _missing_imports(root, path)}
        except SyntaxError as error:
            problems.add(f"{file}: syntax error on line {error.lineno}: {error.msg}")
    return problems
