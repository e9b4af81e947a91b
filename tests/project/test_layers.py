"""The package's imports go one way, wherever in a file they stand."""

import ast
import graphlib
import re
from itertools import chain
from pathlib import Path

import pytest

import trio_gpu

PACKAGE = Path(trio_gpu.__file__).parent
#: From the bottom. A file may import from its own folder, and from those in earlier rows.
LAYERS = [
    {"_errors", "_timeline"},
    {"_native"},
    {"_backends"},
    {"_core"},
    {"_arrays"},
    {"_compilers"},
    {"_runtime"},
    {"_ops", "_asyncio"},
    {"_api", "_replicas"},
    {"", "__main__", "aio", "crypto", "testing", "_cli", "_pytest_plugin"},
]
WITHOUT_TRIO = set().union(*LAYERS[:6])


def modules(package):
    """The files of each. A compiled module has up to two, and its stub is not one of them."""
    found = {}
    for path in package.rglob("*"):
        if path.suffix in (".py", ".pyx", ".pxd"):
            parts = path.relative_to(package.parent).with_suffix("").parts
            found.setdefault(".".join(parts).removesuffix(".__init__"), []).append(path)
    return found


def nodes(path):
    """Of a Cython file, only its imports, cimports and `def`s, as Python would spell them."""
    text = path.read_text()
    if path.suffix != ".py":
        text = re.sub(r'(?s)""".*?"""', "", text)
        found = re.findall(r"(?m)^ *((?:from \S+ )?)c?import (\([^)]*\)|.*)", text)
        lines = [f"{source}import {names}" for source, names in found]
        lines += [f"def {name}(): ..." for name in re.findall(r"(?m)^ *def (\w+)", text)]
        text = "\n".join(lines)
    return ast.walk(ast.parse(text))


def imports(package):
    """For each of its modules, the full names of the modules that it imports, ours or not."""
    ours, found = modules(package), {}
    for module, paths in ours.items():
        folder = paths[0].relative_to(package.parent).parts[:-1]
        names = found[module] = set()
        for node in chain.from_iterable(map(nodes, paths)):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = folder[: len(folder) + 1 - node.level] if node.level else ()
                base = ".".join([*start, *filter(None, [node.module])])
                for alias in node.names:
                    names.add(inner if (inner := f"{base}.{alias.name}") in ours else base)
    return found


def layer(module):
    return [*module.split("."), ""][1]


def cycle(package):
    try:
        graphlib.TopologicalSorter(imports(package)).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def upward_imports(package):
    """A folder that has no place among the layers is a KeyError."""
    height = {name: row for row, names in enumerate(LAYERS) for name in names}
    found = imports(package)
    heights = {module: height[layer(module)] for module in found}
    return {
        (module, name)
        for module, names in found.items()
        for name in names & found.keys()
        if heights[name] > heights[module]
    }


def low_users_of_trio(package):
    return {
        module
        for module, names in imports(package).items()
        if layer(module) in WITHOUT_TRIO and any(name.split(".")[0] == "trio" for name in names)
    }


def private_imports(package, folder):
    """The private modules of the package that a folder imports from outside itself."""
    found, inside = imports(package), f"{package.name}.{folder}"
    return {
        name
        for module, names in found.items()
        for name in names & found.keys()
        if module.startswith(inside) and not name.startswith(inside) and "._" in name
    }


def words(path):
    """Every name in a file, with those in strings that are passed to calls such as `getattr`."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                yield from name.split(".")
            case ast.Call(args=args):
                for arg in args:
                    if isinstance(arg, ast.Constant) and isinstance(arg.value, str):
                        yield from arg.value.split(".")


def private_names(package):
    """Those that it defines, so that other libraries' private names are left alone."""
    names = set()
    for module, paths in modules(package).items():
        names.update(module.split("."))
        for node in chain.from_iterable(map(nodes, paths)):
            match node:
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                    names.add(name)
                case ast.Attribute(attr=name, ctx=ast.Store()) | ast.Name(name, ast.Store()):
                    names.add(name)
    return {name for name in names if name.startswith("_") and not name.endswith("_")}


def private_uses(package, tests):
    private = private_names(package)
    found = {(path.name, word) for path in tests.rglob("*.py") for word in words(path)}
    # Others have a `_sleep` too: torch.cuda._sleep keeps a stream busy.
    return {(file, word) for file, word in found if word in private - {"_sleep"}}


def test_no_files_import_each_other_in_a_circle():
    assert not cycle(PACKAGE)


def test_no_layer_imports_a_higher_one():
    assert not upward_imports(PACKAGE)


def test_the_lower_layers_do_not_import_trio():
    assert not low_users_of_trio(PACKAGE)


def test_crypto_has_one_private_module_and_is_unknown_to_the_runtime():
    # The kernels' package also refuses numba's simulator, before it imports numba.
    simulator_check = "trio_gpu._backends.discovery"
    assert private_imports(PACKAGE, "crypto") - {simulator_check} == {"trio_gpu._api.library"}
    found = imports(PACKAGE)
    ours = {module for module in found if layer(module) == "crypto"}
    assert {module for module in ours if simulator_check in found[module]} == {
        "trio_gpu.crypto._kernels"
    }
    assert {layer(module) for module in found if found[module] & ours} <= {"crypto", "_cli", ""}


def test_crypto_reads_no_private_attribute_of_the_runtime():
    for path in (PACKAGE / "crypto").glob("*.py"):
        for node in nodes(path):
            if isinstance(node, ast.Attribute) and re.fullmatch(r"_[a-z_]*[a-z]", node.attr):
                is_own = ast.unparse(node.value) == "self" or node.attr == "_replace"
                assert is_own, f"{path.name}:{node.lineno}"


def test_the_tests_of_the_api_use_only_public_names():
    tests = Path(__file__).parents[1] / "api"
    assert list(tests.glob("test_*.py"))
    assert not private_uses(PACKAGE, tests)


@pytest.fixture
def toy(tmp_path):
    """Makes a package that keeps all the rules, but for the given files."""

    def make(changes):
        files = {
            "toy/__init__.py": "from ._api.context import Context",
            "toy/_api/__init__.py": "",
            "toy/_api/context.py": "import trio\nfrom .._core import pool\nself._stream = 0",
            "toy/_core/__init__.py": "",
            "toy/_core/pool.py": "import trio_like\nfrom . import span",
            "toy/_core/span.py": "",
            "api/test_it.py": "import toy\ntoy.Context().stream, other._private, x.__class__",
        }
        for name, text in (files | changes).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path / "toy"

    return make


def test_a_tidy_package_passes(toy, tmp_path):
    package = toy({})
    assert not (cycle(package) or upward_imports(package) or low_users_of_trio(package))
    assert not private_uses(package, tmp_path / "api")


@pytest.mark.parametrize(
    "text",
    [
        "from . import pool",
        "import toy._core.pool",
        "if TYPE_CHECKING:\n    from .pool import Pool",
        "def late():\n    from toy._core import pool",
    ],
)
def test_a_circle_is_found(toy, text):
    assert cycle(toy({"toy/_core/span.py": text})) == {"toy._core.pool", "toy._core.span"}


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        (
            "span",
            "if TYPE_CHECKING:\n    from .._api import context",
            ("._core.span", "._api.context"),
        ),
        ("span", "def late():\n    from .. import Context", ("._core.span", "")),
        ("__init__", "from .._api.context import Context", ("._core", "._api.context")),
    ],
)
def test_an_upward_import_is_found(toy, file, text, expected):
    found = upward_imports(toy({f"toy/_core/{file}.py": text}))
    assert found == {tuple(f"toy{name}" for name in expected)}


@pytest.mark.parametrize("suffix", ["pyx", "pxd"])
@pytest.mark.parametrize(
    "text",
    [
        "from .._api.context cimport Context",
        "from .._api cimport (\n    context,\n)",
        "cimport toy._api.context as context",
        "cdef int late() except -1:\n    from .._api import context",
    ],
)
def test_an_upward_import_is_found_in_cython(toy, suffix, text):
    found = upward_imports(toy({f"toy/_core/fast.{suffix}": text}))
    assert found == {("toy._core.fast", "toy._api.context")}


def test_a_private_import_is_found(toy):
    text = "from .. import Context\nfrom .._core import pool\nfrom . import _own"
    package = toy({"toy/crypto/__init__.py": text, "toy/crypto/_own.py": ""})
    assert private_imports(package, "crypto") == {"toy._core.pool"}


def test_a_new_folder_needs_a_place_among_the_layers(toy):
    with pytest.raises(KeyError, match="_new"):
        upward_imports(toy({"toy/_new/thing.py": ""}))


@pytest.mark.parametrize("text", ["import trio", "def late():\n    from trio.lowlevel import Task"])
@pytest.mark.parametrize("module", ["toy._errors", "toy._timeline.svg", "toy._core.span"])
def test_trio_in_a_lower_layer_is_found(toy, module, text):
    assert low_users_of_trio(toy({module.replace(".", "/") + ".py": text})) == {module}


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("gpu._stream", "_stream"),
        ("getattr(gpu, '_stream')", "_stream"),
        ("from toy._core import pool", "_core"),
        ("from toy import _api", "_api"),
        ("monkeypatch.setattr('toy._core.pool.SIZE', 1)", "_core"),
    ],
)
def test_a_private_name_in_a_test_is_found(toy, tmp_path, text, name):
    package = toy({"api/test_it.py": text})
    assert private_uses(package, tmp_path / "api") == {("test_it.py", name)}
