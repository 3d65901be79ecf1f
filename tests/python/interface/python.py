"""The public Python names and their signatures.

They are read from the source, so no optional framework is needed. A module is public unless a part
of its name starts with an underscore. Its public names are those of `__all__`, or without that, the
functions and classes that it defines.
"""

import ast
import copy
import functools

SPECIAL = {"__init__", "__call__", "__and__", "__or__", "__rand__", "__ror__"}
BORROWED = "_flash_attn_"  # Private in flash-attn, but its clients call them.


def _is_public(name):
    return not name.startswith("_") or name.startswith(BORROWED)


def _names(body):
    """The statement that last binds each name."""
    names = {}
    for node in body:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names[name] = node
            case ast.Assign(targets=targets):
                names |= {x.id: node for x in targets if isinstance(x, ast.Name)}
            case ast.AnnAssign(target=ast.Name(id=name)):
                names[name] = node
            case ast.ImportFrom():
                names |= {x.asname or x.name: node for x in node.names}
            case ast.If():
                names |= _names(node.body + node.orelse)
    return names


class _Package:
    def __init__(self, folder):
        self.paths = {}
        for path in sorted(folder.rglob("*.py")):
            name = ".".join(path.relative_to(folder.parent).with_suffix("").parts)
            self.paths[name.removesuffix(".__init__")] = path
        self.names = functools.cache(lambda x: _names(ast.parse(self.paths[x].read_text()).body))

    def find(self, module, name):
        """Follows imports and aliases to a definition, and returns its module too."""
        node = self.names(module).get(name) if module in self.paths else None
        match node:
            case ast.ImportFrom(module=source):
                original = next(x.name for x in node.names if (x.asname or x.name) == name)
                is_module = f"{source}.{original}" in self.paths
                return (module, None) if is_module else self.find(source, original)
            case ast.Assign(value=ast.Name(id=other)):
                return self.find(module, other)
        return module, node

    def default(self, module, value):
        """Replaces the name of a constant by its value."""
        home, node = self.find(module, getattr(value, "id", None))
        is_constant = isinstance(node, ast.Assign | ast.AnnAssign)
        return self.default(home, node.value) if is_constant else value

    def strings(self, module, value):
        """Those of a tuple, which may unpack others."""
        match value:
            case ast.Name(id=name):
                home, node = self.find(module, name)
                return self.strings(home, node.value)
            case ast.Starred():
                return self.strings(module, value.value)
            case ast.Tuple():
                return [text for part in value.elts for text in self.strings(module, part)]
        return [value.value]

    def signature(self, module, function):
        given = copy.deepcopy(function.args)
        keywords = [*zip(given.kwonlyargs, given.kw_defaults, strict=True)]
        if given.kwarg and "Unpack[" in (kind := ast.unparse(given.kwarg)):
            options = self.find(module, kind.partition("[")[2].partition("]")[0])[1]
            keywords += [(ast.arg(name), ast.Constant(...)) for name in _names(options.body)]
            given.kwarg = None
        keywords = [(x, self.default(module, value)) for x, value in keywords if _is_public(x.arg)]
        given.kwonlyargs, given.kw_defaults = [x for x, _ in keywords], [x for _, x in keywords]
        given.defaults = [self.default(module, value) for value in given.defaults]
        for node in ast.walk(given):
            if isinstance(node, ast.arg):
                node.annotation = None
        return f"({ast.unparse(given)})"

    def members(self, module, node):
        members = {}
        for base in reversed(node.bases):
            home, parent = self.find(module, ast.unparse(base))
            if isinstance(parent, ast.ClassDef):
                members |= self.members(home, parent)
        names = _names(node.body)
        for name, member in names.items():
            if isinstance(member, ast.Assign) and isinstance(member.value, ast.Name):
                member = names.get(member.value.id, member)
            is_method = isinstance(member, ast.FunctionDef) and not any(
                ast.unparse(x).endswith(("property", ".setter")) for x in member.decorator_list
            )
            members[name] = self.signature(module, member) if is_method else "attribute"
        for target in ast.walk(node):
            match target:
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    members.setdefault(name, "attribute")
        for decorator in map(ast.unparse, node.decorator_list):
            if "dataclass" in decorator and "__init__" not in names:
                fields = [
                    "*" if name == "_" else name + (f"={ast.unparse(x.value)}" if x.value else "")
                    for name, x in names.items()
                    if isinstance(x, ast.AnnAssign)
                ]
                first = ["self", "*"] if "kw_only=True" in decorator else ["self"]
                members["__init__"] = f"({', '.join(first + fields)})"
        return members

    def public_names(self, module):
        names = self.names(module)
        defined = [x for x in names if isinstance(names[x], ast.FunctionDef | ast.ClassDef)]
        listed = ast.literal_eval(names["__all__"].value) if "__all__" in names else defined
        extra = [x for x in names if x.startswith(BORROWED) or x == "__version__"]
        return sorted({*filter(_is_public, listed), *extra})


def read(folder):
    """Returns a description for each name."""
    package, found = _Package(folder), {}
    for module in sorted(package.paths):
        if not all(map(_is_public, module.split("."))):
            continue
        found[module] = "module"
        for name in package.public_names(module):
            home, node = package.find(module, name)
            path = f"{module}.{name}"
            if isinstance(node, ast.FunctionDef):
                found[path] = package.signature(home, node)
            elif isinstance(node, ast.ClassDef):
                found[path] = "class"
                for member, text in sorted(package.members(home, node).items()):
                    if _is_public(member) or member in SPECIAL:
                        found[f"{path}.{member}"] = text
            elif node is not None:
                found[path] = "attribute"
    # Exported programs hold the operators' arguments by position.
    for name in "TENSORS", "_INTEGERS", "_NUMBERS":
        order = package.strings("fulmen._torch.schema", ast.Name(name))
        found[f"operators' {name.strip('_').lower()}"] = f"({', '.join(x + '=...' for x in order)})"
    return found


def _parameters(signature):
    """The positional names, those of them that may be named, the defaults, and the stars."""
    given = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [x.arg for x in given.posonlyargs + given.args]
    values = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    names = positional + [x.arg for x in given.kwonlyargs]
    defaults = {name: x and ast.unparse(x) for name, x in zip(names, values, strict=True)}
    stars = {star for star, x in (("*", given.vararg), ("**", given.kwarg)) if x}
    return positional, set(names[len(given.posonlyargs) :]), defaults, stars


def _accepts_old_calls(old, new):
    positional, named, defaults, stars = _parameters(old)
    new_positional, new_named, new_defaults, new_stars = _parameters(new)
    kept = new_positional if "*" in stars else new_positional[: len(positional)]
    return (
        kept == positional
        and named <= new_named
        and stars <= new_stars
        and all(value in (None, new_defaults[name]) for name, value in defaults.items())
        and all(name in defaults or value is not None for name, value in new_defaults.items())
    )


def breaks(recorded, found):
    """Yields each change that a program written against `recorded` could notice."""
    for name, old in recorded.items():
        new = found.get(name)
        if new is None:
            yield f"{name} is gone"
        elif new != old and not (old[0] == new[0] == "(" and _accepts_old_calls(old, new)):
            yield f"{name} was {old}, and is {new}"
