"""What the installed headers declare, with the layouts that the C compiler gives it."""

import os
import re
import subprocess
import tempfile
from pathlib import Path


def _code(header):
    text = re.sub(r"/\*.*?\*/|//[^\n]*|^#[^\n]*", "", header.read_text(), flags=re.S | re.M)
    return " ".join(text.split())


def _without_names(parameters):
    return re.sub(r"(?<=[\w*&>]) \w+(?=[,)])|(?<=\(\*)\w+", "", parameters).replace("( ", "(")


def _of_c(code):
    """Yields a name, a description, and the C expressions whose values fill that in."""
    for result, name, parameters in re.findall(r"FULMEN_API (.+?) (\w+)(\(.*?\));", code):
        yield f"function {name}", f"{result} {_without_names(parameters)}", ()
    for result, name, parameters in re.findall(r"typedef ([\w *]+) \(\*(\w+)\)(\(.*?\));", code):
        yield f"type {name}", f"{result} (*){_without_names(parameters)}", ()
    for name in re.findall(r"typedef struct \w+ (\w+);", code):
        yield f"type {name}", "opaque", ()
    for body, name in re.findall(r"enum (?:\w+ )?\{(.*?)\} ?(\w*);", code):
        if name:
            yield f"type {name}", "enum of %lld bytes", (f"sizeof({name})",)
        for constant in re.findall(r"(?:^|,) (\w+)", body):
            yield f"constant {constant}", "%lld", (constant,)
    for body, name in re.findall(r"typedef struct \w+ \{(.*?)\} (\w+);", code):
        grows = ", grows" if body.startswith(" size_t size;") else ""
        yield f"struct {name}", f"%lld bytes{grows}", (f"sizeof({name})",)
        for declaration in body.split(";")[:-1]:
            parts = re.fullmatch(r" ([\w *]+) (\w+)((?:\[\w+\])*)", declaration)
            if parts is None:
                raise ValueError(f"{name} has a field that cannot be recorded:{declaration}")
            kind, field, extents = parts.groups()
            offset = f"offsetof({name}, {field})"
            yield f"field {name}.{field}", f"{kind}{extents} at %lld", (offset,)


def _of_cpp(code):
    """Yields the heads of the public classes and functions, which are all inline."""
    scopes, head, nesting = [], "", 0  # A scope is its name, or None where it is not public.
    for token in re.findall(r'"[^"]*"|private:|public:|[{}();]|[^{}();"\s]+|\s', code):
        nesting += (token == "(") - (token == ")")
        if token in ("private:", "public:"):
            scopes[-1][1], head = token == "public:", ""
        elif token == "{" and not nesting:
            head = head.strip().removeprefix("inline ")
            named = re.match(r"(namespace|class|struct) (\w+)", head)
            if head and all(is_public for _, is_public in scopes):
                path = "::".join(name for name, _ in scopes) or "::"
                signature = re.sub(r"\) : .*", ")", head)  # Without a constructor's initialisers.
                yield f"c++ {path} {_without_names(signature)}"
            scopes.append([named[2], named[1] != "class"] if named else ["", False])
            head = ""
        elif token in ("}", ";") and not nesting:
            scopes, head = scopes[:-1] if token == "}" else scopes, ""
        else:
            head += token


def read(include):
    """Returns a description for each name."""
    headers = sorted(include.rglob("*.h"))
    entries = [entry for header in headers for entry in _of_c(_code(header))]
    program = ["#include <stdio.h>", *(f'#include "{x}"' for x in headers), "int main(void) {"]
    for _, description, values in entries:
        program.append(f'printf("{description}\\n"{"".join(f", (long long){x}" for x in values)});')
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "describe")
        command = [os.environ.get("CC", "cc"), f"-I{include}", "-xc", "-", "-o", binary]
        subprocess.run(command, input="\n".join([*program, "}"]), text=True, check=True)
        descriptions = subprocess.check_output(binary, text=True).splitlines()

    found = {f"header {x.relative_to(include)}": "" for x in sorted(include.rglob("*.h*"))}
    found |= {name: text for (name, _, _), text in zip(entries, descriptions, strict=True)}
    return found | {x: "" for hpp in sorted(include.rglob("*.hpp")) for x in _of_cpp(_code(hpp))}


def breaks(recorded, found):
    """Yields each change that a program built against `recorded` could notice."""
    for name, old in recorded.items():
        new = found.get(name)
        if new is None:
            yield f"{name} is gone"
        elif old.endswith("grows") and new.endswith("grows"):
            if int(new.split()[0]) < int(old.split()[0]):
                yield f"{name} has shrunk from {old} to {new}"
        elif new != old:
            yield f"{name} was {old}, and is {new}"
    # Not in padding either: a library that lacks the field would ignore it there.
    for name, new in found.items():
        struct = recorded.get(name.replace("field", "struct", 1).partition(".")[0])
        is_new_field = name.startswith("field ") and name not in recorded and struct is not None
        if is_new_field and int(new.split()[-1]) < int(struct.split()[0]):
            yield f"{name} is new, but lies within the recorded struct"
