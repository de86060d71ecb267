"""Matches the arguments of a call with the signature of a family."""

from __future__ import annotations

from bndsl_compiler.check.commands import add_option
from bndsl_compiler.check.diagnostics import quoted
from bndsl_compiler.ir.distributions import FAMILIES, Family
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import error

_SHORT_NAMES = {"n": "trials", "p": "probability"}


def matched_arguments(call: syntax.Call) -> tuple[str, list[syntax.Expression]]:
    """Return the family that a call names, and its arguments in the order of the signature."""
    word = call.function.text
    families = {name: family for name, family in FAMILIES.items() if family.word == word}
    hint = f"Write {' or '.join(map(_form, families.values()))}."
    options = dict.fromkeys(signature.name for family in families.values() for signature in family.arguments)
    named: dict[str, syntax.Expression] = {}
    for item in call.keywords:
        if isinstance(item.left, syntax.Name) and (full := _SHORT_NAMES.get(item.left.text)) in options:
            item = syntax.Relation(syntax.Name(str(full), span=item.left.span), "=", item.right)
        add_option(named, item, word, options, hint)
    count = len(call.arguments)
    for name, family in families.items():
        if any(signature.named for signature in family.arguments[:count]):
            span = next(node.span for node, s in zip(call.arguments, family.arguments, strict=False) if s.named)
            raise error(f"this argument of `{word}` needs a name, since conventions differ", span, hint)
        rest = [signature.name for signature in family.arguments[count:]]
        if count <= len(family.arguments) and set(rest) == named.keys():
            return name, [*call.arguments, *(named[argument] for argument in rest)]
    if len(family.arguments) == 1 and not family.arguments[0].named:
        hint = "Several numbers go in a list, as in `[0.3, 0.7]`."
    wanted = "one argument" if len(family.arguments) == 1 else f"{len(family.arguments)} arguments"
    raise error(f"`{word}` takes {wanted}", call.span, hint)


def _form(family: Family) -> str:
    arguments = (f"{signature.name} = …" if signature.named else signature.name for signature in family.arguments)
    return f"`{family.word}({', '.join(arguments)})`"


def gaussian_arguments(call: syntax.Call) -> tuple[syntax.Expression, syntax.Expression, bool]:
    """Return the mean, the spread, and whether the spread is a standard deviation."""
    family = call.function.text
    hint = f"Write `{family}(0, sd = 2)` for a standard deviation, or `{family}(0, var = 4)` for a variance."
    match call.arguments, call.keywords:
        case (mean, variance), () if family == "N":
            return mean, variance, False
        case (_, spread), ():
            message = f"`{family}` needs `sd =` or `var =`, since readers take its second argument either way"
            raise error(message, spread.span, hint)
        case (mean,), (syntax.Relation(syntax.Name("sd" | "var" as keyword), _, spread),):
            return mean, spread, keyword == "sd"
        case (_,), (option,):
            raise error(f"{quoted(option.left.span)} is not an option of `{family}`", option.left.span, hint)
    raise error(f"`{family}` takes a mean, and one variance or standard deviation", call.span, hint)
