"""Read the text that XLA prints for a compiled GPU program."""

import codecs
import collections
import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = .*? ([a-z][\w-]*)\((.*)")
_CALLED = re.compile(r"(?:body|condition|calls|to_apply|_computations?)=(\{[^}]*\}|%[\w.-]+)")
_UNREADABLE = "XLA printed its program in a form that jaxsafe cannot read."
_CONTROL = {"while", "conditional", "call", "async-start"}
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_FREE |= {"opt-barrier", "add-dependency", "async-update"}


class SourceFrame(NamedTuple):
    file: str
    line: int
    function: str


@dataclasses.dataclass
class Instruction:
    name: str
    opcode: str
    text: str

    def _found(self, pattern: str) -> str | None:
        match = re.search(pattern, self.text)
        return match and match[1]

    @property
    def trip_count(self) -> int | None:
        count = self._found(r'"known_trip_count":\{"n":"(\d+)"')
        return None if count is None else int(count)

    @property
    def callees(self) -> list[str]:
        called = _CALLED.findall(self.text) if self.opcode in _CONTROL else []
        return re.findall(r"%([\w.-]+)", " ".join(called))

    @property
    def is_kernel(self) -> bool:
        """A fusion, a library call or a copy."""
        return self.opcode not in _FREE | _CONTROL and not self.opcode.endswith("-done")

    @property
    def is_callback(self) -> bool:
        return bool(self._found(r'custom_call_target="(\w*python\w*callback)'))


class Module:
    def __init__(self, text: str):
        self._computations: dict[str, list[Instruction]] = {}
        self._tables: dict[str, dict[int, str]] = collections.defaultdict(dict)
        self._entry = section = ""
        for line in text.splitlines():
            if match := _INSTRUCTION.match(line):
                if section not in self._computations:
                    raise ValueError(_UNREADABLE)
                self._computations[section].append(Instruction(*match.groups()))
            elif match := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
                section = match[2]
                self._computations[section] = []
                self._entry = section if match[1] else self._entry
            elif match := re.match(r"(\d+) (.*)", line):
                self._tables[section][int(match[1])] = match[2]
            elif line.isalpha():
                section = line
        if not self._computations.get(self._entry):
            raise ValueError(_UNREADABLE)

    def walk(self, name: str = "") -> Iterator[tuple[Instruction, tuple[Instruction, ...]]]:
        """Each instruction outside the kernels, with the loops and branches around it."""
        for instruction in self._computations[name or self._entry]:
            yield instruction, ()
            for callee in instruction.callees:
                for inner, around in self.walk(callee):
                    yield inner, (instruction, *around)

    def launches(self, name: str = "") -> int:
        """With one step for a loop of unknown length, and the longest of any branches."""
        total = 0
        for instruction in self._computations[name or self._entry]:
            inside = [self.launches(callee) for callee in instruction.callees]
            if instruction.opcode == "conditional":
                total += max(inside)
            elif instruction.trip_count is not None:  # its test is never run
                total += instruction.trip_count * inside[-1]
            else:
                total += sum(inside) + instruction.is_kernel
        return total

    def _row(self, table: str, row: int) -> dict[str, int]:
        return {k: int(v) for k, v in re.findall(r"(\w+)=(\d+)", self._tables[table].get(row, ""))}

    def _name(self, table: str, row: int) -> str:
        return codecs.escape_decode(self._tables[table][row][1:-1])[0].decode(errors="replace")  # type: ignore[attr-defined,unused-ignore]

    def stack(self, instruction: Instruction) -> list[SourceFrame]:
        """Innermost first."""
        frames, row = [], int(instruction._found(r"stack_frame_id=(\d+)") or 0)
        while frame := self._row("StackFrames", row):
            at = self._row("FileLocations", frame["file_location_id"])
            function = self._name("FunctionNames", at["function_name_id"])
            frames.append(
                SourceFrame(self._name("FileNames", at["file_name_id"]), at["line"], function)
            )
            row = min(frame["parent_frame_id"], row) - 1  # XLA prints it one too high
        return frames


def in_cuda_graphs(thunks: str, names: str) -> set[str]:
    """The instructions in a command buffer, where the device itself takes the branches."""
    named = {
        int(i): n for n, i in re.findall(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)', names)
    }
    found, graph_indent = set(), None
    for indent, number, kind in re.findall(r"(?m)^( *)(\d+): (k\w+)", thunks):
        if graph_indent is not None and len(indent) > graph_indent:
            found.add(named.get(int(number), ""))
        else:
            graph_indent = len(indent) if kind == "kCommandBuffer" else None
    return found
