"""The sentences that the server's source can say to a user, read with `ast`."""

import ast
import re
from pathlib import Path

import vlplat

PACKAGE = Path(vlplat.__file__).parent

# Nothing that these say is sent in a reply, or it is not a message.
SILENT_FILES = (
    "__init__.py",
    "backends/native/cpu/build.py",
    "cli/",
    "client/",
    "cluster/rpc/certificates.py",
    "cluster/rpc/identity.py",
    "cluster/rpc/transport.py",
    "cluster/usage/journal",
    "conformance.py",
    "gateway/https/",
    "gateway/routes/dashboard.py",
    "gateway/routes/docs_page.py",
    "gateway/monitoring/log_writer.py",
    "gateway/monitoring/metrics.py",
    "gateway/monitoring/usage_reporter.py",
    "gateway/openapi.py",
    "models/families/qwen_vl/pooling.py",
    "node.py",
    "protocol/api/inspection.py",
    "protocol/launch.py",
    "protocol/reading/",
    "protocol/settings.py",
    "request_lines.py",
)
# Strings that look like prose and are code, prompts, names or other programs' words, by how they begin.
NOT_MESSAGES = (
    "# Tools",
    "{} (protocol {})",
    "(SPACE?",
    "begun {}",
    "(system )",
    ". Of the",
    ": keep-alive",
    "--reinstall-package",
    "<{} seconds>",
    "A picture of 2 cats",
    "Any value.",
    "Apple GPU",
    "Basic realm",
    "Bearer ",
    "Cannot allocate memory",
    "Error: ",
    "Example: ",
    "Frame at {} s",
    "HTTP {}",
    "Ignored: ",
    "Page {}: ",
    "Picture {}",
    "SPACE?",
    "Transcribe all",
    "Value error, ",
    "What is this?",
    "While this file exists",
    "You are a helpful",
    "\nTEXT:",
    "\nstring_rest",
    "[rank {}]",
    "`{} -m ",
    "calls: call",
    "can't allocate memory",
    "call: ",
    "compiled {}",
    "data: ",
    "event: ",
    "{} with AMX",
    "import sysconfig",
    "models: {}",
    "not enough memory",
    "out of memory",
    "parameter_text",
    "prompt is too long",
    "read _;",
    "start: ",
    "text_then_call",
    "thought {}",
    "thought_then_call",
    "xllamacpp {}",
    "{} GiB",
    "{} MiB",
    "{} declares no role",
    "{} frame",
    "{} pooled",
    "你是",
)
_CODE = re.compile(r"\s*(%|\{%|(ALTER|BEGIN|CREATE|DELETE|INSERT|PRAGMA|REPLACE|SELECT|UPDATE)\b)")
_SILENT_CALLS = re.compile(r"(logger|re)\.\w+|_fields")
_SILENT_FIELDS = ("annotation", "returns")


def shape(template):
    """Without its values' names, and without the values at its ends, which the source may join on later."""
    blank = re.sub(r"(\{\*?\w*\})+", "{}", template)
    return re.sub(r"^(\{\}|[.:\s])+|(\{\}|[.:\s])+$", "", blank)


def read_source():
    """Gives {shape: (template, file)} of the sentences, and the set of the strings that are single words."""
    sentences, words = {}, set()
    for path in sorted(PACKAGE.rglob("*.py")):
        if (file := path.relative_to(PACKAGE).as_posix()).startswith(SILENT_FILES):
            continue
        for text in _strings(ast.parse(path.read_text("utf-8"))):
            blank = re.sub(r"\{\w*\}", "{}", text)
            if not re.search(r"[a-zA-Z]{2}[:,]? | \(?[a-zA-Z]{2}", blank):
                words.add(shape(text))
            elif not blank.startswith(NOT_MESSAGES) and not _CODE.match(blank):
                for sentence in re.split(r"(?<=[.?]) |\n", text):
                    if re.search("[a-zA-Z]{2}", shape(sentence)):
                        sentences.setdefault(shape(sentence), (sentence.strip().removesuffix("."), file))
    return sentences, words


def _strings(node):
    if isinstance(node, ast.JoinedStr):
        yield "".join(
            part.value if isinstance(part, ast.Constant) else f"{{{_name(part.value)}}}"
            for part in node.values
        )
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                yield from _strings(part.value)
    elif isinstance(node, ast.Constant):
        if isinstance(node.value, str):
            yield node.value
    elif not _is_silent(node):
        for field, value in ast.iter_fields(node):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST) and field not in _SILENT_FIELDS:
                    yield from _strings(child)


def _is_silent(node):
    """Docstrings, log lines, patterns, a field's description, and lists of names written as one string."""
    if isinstance(node, ast.Call):
        called = ast.unparse(node.func)
        return bool(_SILENT_CALLS.fullmatch(called)) or called.endswith("'.split")
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or (isinstance(node, ast.keyword) and node.arg == "description")


def _name(node):
    """A name for a value, from the expression that gives it."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name.strip("_").lower()
        case ast.Subscript(slice=ast.Constant(value=str(name))) if name.isidentifier():
            return name
        case ast.Call(args=[inner, *_]) | ast.Subscript(value=inner) | ast.BinOp(left=inner):
            return _name(inner)
    return "value"
