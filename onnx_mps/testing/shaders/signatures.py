"""Finds the kernels of a Metal source, and what each of them takes."""

import re
from dataclasses import dataclass, replace

from onnx_mps.testing.shaders.source import closing, code_only, error_at, split_list

ADDRESS_SPACE = re.compile(r"\b(device|constant|threadgroup|thread)\b")
ATTRIBUTE = re.compile(r"\[\[(.*?)\]\]", re.DOTALL)
MAX_GROUP_SIZE = 1024


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # as written, less the address space; an instantiation's template arguments are filled in
    address_space: str | None
    buffer: int | None  # which argument of the call it receives, or
    builtin: str | None  # the attribute that fills it, such as "thread_position_in_grid"


@dataclass(frozen=True)
class Signature:
    name: str  # what the host calls it
    function: str  # what C++ calls it, such as "scale<half>"
    parameters: tuple[Parameter, ...]
    max_group_size: int
    span: tuple[int, int]  # where its definition or instantiation stands in the text
    is_instantiation: bool


def parse_kernels(text: str) -> list[Signature]:
    """The kernels that the host can call, in source that `preprocess` has expanded."""
    code = code_only(text)
    templates: dict[str, tuple[list[str], Signature]] = {}
    kernels = []
    for keyword in re.finditer(r"\bkernel\b", code):
        start = 1 + max(code.rfind(mark, 0, keyword.start()) for mark in ";{}")
        start += len(code[start:]) - len(code[start:].lstrip())
        end = next(re.compile(r"[;{]|\Z").finditer(code, keyword.end())).start()
        has_body = code.startswith("{", end)
        span = (start, (closing(code, end) if has_body else end) + 1)
        formals, declaration = _split_template(code[start:end])
        named = re.search(r"\bvoid\s+(\w+)\s*(<.*?>)?\s*\(|\)\s*(\w+)\s*(<.*>)\s*$", declaration, re.DOTALL)
        if named is None:
            raise error_at(text, keyword.start(), "'kernel' is reserved for functions that return void")
        function, arguments = named[1] or named[3], named[2] or named[4] or ""
        listed = declaration[named.end() : closing(declaration, named.end() - 1)] if named[1] else None
        if has_body:
            parameters = _parse_parameters(listed or "")
            limit = re.search(r"max_total_threads_per_threadgroup\(\s*(\d+)\s*\)", code[start:end])
            kernel = Signature(function, function, parameters, int(limit[1]) if limit else MAX_GROUP_SIZE, span, False)
            if formals is not None:
                templates[function] = (formals, kernel)
                continue
        elif declaration.startswith("template") and function in templates:
            kernel = replace(_instantiate(*templates[function], arguments, listed), span=span)
        else:
            continue  # a forward declaration, or an error that the compiler will report
        host_name = re.search(r'host_name\s*\(((?:\s|"[^"]*"|#.*)+)\)', text[start:end])
        name = "".join(re.findall(r'"([^"]*)"', re.sub(r"(?m)^#.*", "", host_name[1]))) if host_name else kernel.name
        kernels.append(replace(kernel, name=name))
    return kernels


def _split_template(declaration: str) -> tuple[list[str] | None, str]:
    """The names of the template parameters, if it declares any, and the rest."""
    declaration = declaration.strip()
    header = re.match(r"template\s*<", declaration)
    if header is None:
        return None, declaration
    end = closing(declaration, header.end() - 1)
    formals = [re.findall(r"\w+", formal.split("=")[0])[-1] for formal in split_list(declaration[header.end() : end])]
    return formals, declaration[end + 1 :]


def _parse_parameters(code: str) -> tuple[Parameter, ...]:
    parameters, next_buffer = [], 0
    for item in split_list(code):
        attribute, space = ATTRIBUTE.search(item), ADDRESS_SPACE.search(item)
        plain = " ".join(ADDRESS_SPACE.sub("", ATTRIBUTE.sub("", item)).split())
        named = re.fullmatch(r"(?!(?:const|unsigned) \w+$)(.*[\s*&>])(\w+)", plain)
        written_type, name = (named[1].strip(), named[2]) if named else (plain, "")
        index = re.fullmatch(r"\s*buffer\s*\(\s*(\d+)\s*\)\s*", attribute[1]) if attribute else None
        builtin = attribute[1].strip() if attribute and not index else None
        buffer = None if builtin else int(index[1]) if index else next_buffer
        next_buffer = next_buffer if buffer is None else buffer + 1
        parameters.append(Parameter(name, written_type, space[0] if space else None, buffer, builtin))
    return tuple(parameters)


def _instantiate(formals: list[str], template: Signature, arguments: str, listed: str | None) -> Signature:
    """The signature of one instantiation of a kernel template.

    `listed` is the instantiation's own parameter list, which the form with decltype lacks.
    """
    function = template.function + " ".join(arguments.split())
    if listed is None:
        values = dict(zip(formals, split_list(arguments[1:-1])))
        types = [re.sub(r"\w+", lambda word: values.get(word[0], word[0]), p.type) for p in template.parameters]
    else:
        types = [parameter.type for parameter in _parse_parameters(listed)]
    if len(types) != len(template.parameters):
        raise SyntaxError(f"error: the instantiation {function} does not match its template's parameters")
    parameters = tuple(replace(parameter, type=actual) for parameter, actual in zip(template.parameters, types))
    return replace(template, function=function, parameters=parameters, is_instantiation=True)
