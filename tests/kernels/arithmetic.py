"""What decides a compiled kernel's bits on a card, and leaves no trace in the interpreter."""

import re

_ALIAS = re.compile(r"^(#\w+) = (#ttg\..*)$", re.MULTILINE)
_REDUCTION = re.compile(
    # A sum of a whole tensor relabels it first, and its order follows the layout before that.
    r"(?:allow_reorder[ a-z_]*: (?P<relabelled>tensor<[^\n]*?>) -> [^\n]*\n[^\n]*)?"
    r'"tt\.(?P<kind>reduce|scan)"\(.*?axis = (?P<axis>\d+)'
    r".*?\(\{(?P<body>.*?)\}\) : \((?P<operand>tensor<.*?>)\) ->",
    re.DOTALL,
)
_FUNCTION = re.compile(r"\b(?:ex2|lg2|tanh|rsqrt|sqrt|rcp|div)\.[a-z.]*f(?:16|32|64)\w*")


def arithmetic_of(compiled):
    """A line for each sum's layout, which is its order, and for each approximate function."""
    ttgir = compiled.asm["ttgir"]
    layouts = dict(_ALIAS.findall(ttgir))

    def spelled_out(text):
        return re.sub(
            r"#\w+", lambda m: spelled_out(layouts[m[0]]) if m[0] in layouts else m[0], text
        )

    lines = {
        f"{kind} along axis {axis} of {spelled_out(relabelled or operand)}"
        for relabelled, kind, axis, body, operand in _REDUCTION.findall(ttgir)
        if re.search(r"arith\.(addf|mulf)|math\.fma", body)
    }
    lines |= set(_FUNCTION.findall(compiled.asm["ptx"]))
    lines.add(f"enable_fp_fusion={compiled.metadata.enable_fp_fusion}")
    return sorted(lines)
