"""Turns preprocessed Metal into C++: drops the words that only Metal knows, and gives each kernel an entry point."""

import itertools
import re

from onnx_mps.testing.shaders.signatures import ADDRESS_SPACE, ATTRIBUTE, Parameter, Signature
from onnx_mps.testing.shaders.source import closing, code_only, error_at, split_list

MAX_BUFFERS = 31
GRID_ATTRIBUTES = {"thread_position_in_grid", "thread_position_in_threadgroup", "threadgroup_position_in_grid",
                   "threads_per_grid", "threads_per_threadgroup", "threadgroups_per_grid"}  # fmt: skip
NOT_IN_METAL = re.compile(r"\b(?:double|long\s+long|new|delete|goto|virtual|throw|try|vertex|fragment)\b")
THREADGROUP_VARIABLES = re.compile(
    r"""\bthreadgroup\b
    (\s+ [\w\s:]+ (?:<[^;()]*>\s*\w+)?  # a type and a name, with no * or & between them
    (?:\[[^;]*\])? (?:,[^;()*&]*)?)     # extents, further names
    ;""",
    re.VERBOSE,
)

Edit = tuple[int, int, str]  # put this text in place of that span


def translate(text: str, kernels: list[Signature]) -> str:
    code = code_only(text)
    if word := NOT_IN_METAL.search(code):
        raise error_at(text, word.start(), f"'{word[0]}' cannot be used in Metal")
    edits = [*threadgroup_variables(code), *_keywords(code), *swizzles(code), *half_literals(code)]
    edits += _repeated_overloads(text, code)
    for number, kernel in enumerate(kernels):
        if fault := _signature_fault(kernel, kernels[:number]):
            raise error_at(text, kernel.span[0], f"kernel {kernel.name}: {fault}")
        start, end = kernel.span
        edits.append((end, end, _entry_point(number, kernel)))
        if kernel.is_instantiation:  # the entry point instantiates it, and g++ refuses its attributes
            edits.append((start, end, ""))
    return "#include <stand_in/entry.h>\n" + apply_edits(text, edits)


def apply_edits(text: str, edits: list[Edit]) -> str:
    """The text with these edits made.

    An edit inside a larger one is dropped. Line breaks and markers stay, so messages name the right line.
    """
    pieces, done = [], 0
    for start, end, replacement in sorted(edits, key=lambda edit: (edit[0], edit[0] != edit[1], -edit[1])):
        if start >= done:
            pieces += [text[done:start], replacement, *re.findall(r"\n(?:#.*)?", text[start:end])]
            done = end
    return "".join([*pieces, text[done:]])


def _keywords(code: str) -> list[Edit]:
    edits = [(*word.span(), "") for word in re.finditer(r"\b(?:kernel|device|thread|threadgroup)\b", code)]
    edits += [(*attribute.span(), "") for attribute in ATTRIBUTE.finditer(code)]
    for word in re.finditer(r"(\bconst\s+)?\bconstant\b(?=([\w\s:]*\bconst\b)?)", code):
        edits.append((*word.span(), "" if word[2] else "const"))
    return edits


def _repeated_overloads(text: str, code: str) -> list[Edit]:
    """Edits that drop each overload which differs from an earlier one only in address spaces, which C++ lacks."""
    edits, seen, scopes, start = [], set(), [0], 0
    for mark in re.finditer(r"[;{}]", code):
        head = code[start : mark.start()]
        if mark[0] == "{":
            if ADDRESS_SPACE.search(head) and not re.search(r"\b(?:for|if|while|switch)\b", head):
                end = closing(code, mark.start()) + 1
                plain = re.sub(r"(?m)^#.*", "", text[start:end])
                words = tuple(re.findall(r"\w+|\S", ADDRESS_SPACE.sub("", re.sub(r"\bconstant\b", "const", plain))))
                if (scopes[-1], words) in seen:
                    edits.append((start + len(head) - len(head.lstrip()), end, ""))
                seen.add((scopes[-1], words))
            scopes.append(mark.end())
        elif mark[0] == "}" and len(scopes) > 1:
            scopes.pop()
        start = mark.end()
    return edits


def half_literals(code: str) -> list[Edit]:
    literals = re.finditer(r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?)[hH]\b", code)
    return [(*literal.span(), f"half({literal[1]}f)") for literal in literals]


def threadgroup_variables(code: str, qualifier: str = "") -> list[Edit]:
    """Edits that turn each `threadgroup float a[8];` into a reference to memory that the group's threads share."""
    edits, numbers = [], itertools.count()
    for declaration in THREADGROUP_VARIABLES.finditer(code):
        first, *others = split_list(" ".join(declaration[1].split()))
        element, declarator = re.findall(r"^(.*?)(\w+ ?(?:\[.*\])?)$", first)[0]
        references = []
        for name, extents in (re.findall(r"(\w+)(.*)", item)[0] for item in [declarator, *others]):
            memory = f"stand_in::threadgroup_memory({next(numbers)}, sizeof({element}{extents}))"
            references.append(f"{qualifier}{element}(&{name}){extents} = *({qualifier}{element}(*){extents}){memory};")
        edits.append((*declaration.span(), " ".join(references)))
    return edits


def swizzles(code: str) -> list[Edit]:
    bodies = [code[s.end() : closing(code, s.end() - 1)] for s in re.finditer(r"\bstruct\b[^;{()]*\{", code)]
    fields = {name for body in bodies for name in re.findall(r"(?<![.\w])([xyzw]{2,4})\s*[;,\[]", body)}
    return [
        (*letters.span(), f"template swizzle<{', '.join(str('xyzw'.index(letter)) for letter in letters[0])}>()")
        for letters in re.finditer(r"(?<=\.)[xyzw]{2,4}\b", code)
        if letters[0] not in fields
    ]


def _signature_fault(kernel: Signature, earlier: list[Signature]) -> str | None:
    buffers = [parameter for parameter in kernel.parameters if parameter.buffer is not None]
    widths = {re.sub(r"\D", "", p.type) for p in kernel.parameters if p.builtin in GRID_ATTRIBUTES} - {"32", "16"}
    if any(kernel.name == other.name for other in earlier):
        return "the name is used twice"
    if any(parameter.address_space == "threadgroup" for parameter in kernel.parameters):
        return "torch cannot size threadgroup memory, so declare it inside the kernel"
    if any(parameter.address_space not in ("device", "constant") for parameter in buffers):
        return "a parameter must be a device or constant pointer or reference, or have a thread attribute"
    if len({parameter.buffer for parameter in buffers if parameter.buffer in range(MAX_BUFFERS)}) < len(buffers):
        return f"each parameter needs a buffer of its own, numbered below {MAX_BUFFERS}"
    if len(widths) > 1:
        return "grid and threadgroup attributes must be all scalars, or all vectors of one width"
    return None


def _cpp_type(parameter: Parameter) -> str:
    needs_const = parameter.address_space == "constant" and not re.match(r"[^*&]*\bconst\b", parameter.type)
    return "const " * needs_const + parameter.type


def _entry_point(number: int, kernel: Signature) -> str:
    """The C++ through which Python reaches a kernel.

    `run_N` runs one thread of the kernel; `layouts_N` describes its buffers, in the order of its parameters.
    """
    types = [_cpp_type(parameter) for parameter in kernel.parameters]
    arguments, layouts = [], []
    for parameter, cpp_type in zip(kernel.parameters, types):
        passed = f"stand_in::passed<{cpp_type}>"
        if parameter.builtin:
            arguments.append(f"stand_in::builtin<{passed}>(thread.{parameter.builtin})")
        else:
            arguments.append(f"stand_in::Buffer<{passed}>::bind(device[{parameter.buffer}])")
            layouts.append(f"stand_in::Buffer<{passed}>::layout, ")
    # The two parameters are named with Metal's reserved words, so they hide none of the shader's names.
    return (
        f' extern "C" const stand_in::BufferLayout layouts_{number}[] = {{{"".join(layouts)}{{}}}};'
        f' extern "C" void run_{number}(void* const* device, const stand_in::Thread& thread) '
        f"{{ static_cast<void (*)({', '.join(types)})>({kernel.function})({', '.join(arguments)}); }}"
    )
