"""Parses one kernel out of a PTX module, and turns each of its statements into a step that a warp can take."""

import itertools
import re

import numpy as np

from gpu.interpreter.instructions import translate
from gpu.interpreter.memory import RESERVED_SHARED
from gpu.interpreter.statement import Statement
from gpu.interpreter.values import bits

TOKEN = re.compile(r"\s*(?:(?P<open>\{)|(?P<close>\})|(?P<label>[\w$]+):(?!:)|(?P<text>[^;]+);)")
VARIABLE = re.compile(r"\.(?P<kind>[bsuf]\d+)\b.*?\s(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?\s*(?:=(?P<values>.*))?$")
MODULE_VARIABLE = re.compile(r"^(?:\.(?:extern|visible|weak) )?\.(shared|global|const) ([^;]*);", re.MULTILINE)


class Layout:
    """The offsets of the variables of one state space."""

    def __init__(self, start=0):
        self.size, self.offsets, self.sizes = start, {}, {}

    def declare(self, declaration):
        found = VARIABLE.search(declaration.strip())
        element = bits(found["kind"]) // 8
        stated = re.search(r"\.align (\d+)", declaration.partition(".ptr")[0])
        alignment = int(stated[1]) if stated else element
        name = found["name"]
        self.offsets[name] = -(-self.size // alignment) * alignment
        self.sizes[name] = element * (1 if found["count"] is None else int(found["count"] or 0))
        self.size = self.offsets[name] + self.sizes[name]


def _initial_bytes(variable):
    array = np.zeros(int(variable["count"] or 1), f"u{bits(variable['kind']) // 8}")
    values = [int(value, 0) % 256**array.itemsize for value in re.findall(r"-?\w+", variable["values"] or "")]
    array[: len(values)] = values
    return array.view(np.uint8)


class Kernel:
    """The entry `name` of the module `text`, or its first."""

    def __init__(self, text, name=None):
        text = re.sub(r"//.*|^\s*\.loc\s.*", "", text, flags=re.MULTILINE)
        entry = re.search(rf"\.entry ({re.escape(name) if name else '[^(]+'})\(([^)]*)\)([^{{]*)", text)
        self.name, directives = entry[1], entry[3]
        self.max_threads = int(np.prod(self._shape("maxntid", directives) or 1024))
        self.cluster = self._shape("reqnctapercluster", directives)
        self.parameters, self.shared, self.local = Layout(), Layout(RESERVED_SHARED), Layout()
        for declaration in filter(str.strip, entry[2].split(",")):
            self.parameters.declare(declaration)
        self.labels, self.registers, self.declared, self.globals = {}, {}, set(), {}
        statements, end = self._read_body(text, entry.end())
        self._read_module_variables(text, text[entry.end() : end])
        self.texts = [text for _, text in statements] + ["ret"]
        self.steps = [translate(Statement(self, scope, text)) for scope, text in [*statements, ((), "ret")]]

    @staticmethod
    def _shape(directive, directives):
        found = re.search(rf"\.{directive} ([\d, ]+)", directives)
        return found and tuple(map(int, found[1].split(",")))

    def _read_body(self, text, start):
        """Returns the statements and the body's end. A scope is the path of the braces around a statement."""
        statements, scope, numbers = [], (), itertools.count()
        for token in TOKEN.finditer(text, start):
            if token["open"]:
                scope += (next(numbers),)
            elif token["close"]:
                if not (scope := scope[:-1]):
                    break
            elif token["label"]:
                self.labels[scope, token["label"]] = len(statements)
            elif token["text"].startswith((".reg", ".param")):  # a call's arguments are kept in registers
                names = re.sub(r"\.\w+\s*\.\w+", "", token["text"]).split(",")
                self.declared.update((scope, name.strip()) for name in names)
            elif token["text"].startswith(".shared"):
                self.shared.declare(token["text"])
            elif token["text"].startswith(".local"):
                self.local.declare(token["text"])
            elif not token["text"].startswith("."):
                statements.append((scope, " ".join(token["text"].split())))
        return statements, token.end()

    def _read_module_variables(self, text, body):
        declarations = MODULE_VARIABLE.findall(text)
        for space, declaration in sorted(declarations, key=lambda found: "[]" in found[1]):  # dynamic memory is last
            variable = VARIABLE.search(declaration)
            if variable and variable["name"] in body:
                if space == "shared":
                    self.shared.declare(declaration)
                else:
                    self.globals[variable["name"]] = _initial_bytes(variable)

    def register(self, scope, name):
        while scope and (scope, name) not in self.declared:
            scope = scope[:-1]
        return self.registers.setdefault((scope, name), len(self.registers))

    def label(self, scope, name):
        while scope and (scope, name) not in self.labels:
            scope = scope[:-1]
        return self.labels[scope, name]
