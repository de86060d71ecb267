"""Random syntax trees, rich in the names and shapes that could confuse a parser, and their text."""

from hypothesis import strategies as st

from bndsl_grammar import syntax as s
from bndsl_grammar.printer import print_comment, print_statement

KEYWORDS = [*s.STEPS, *s.SETTINGS, "input", "hidden", "prior", "decision", "utility", "in", "on", "for", "with", "or"]
KEYWORDS += ["censored", "below", "stationary"]
KEYWORDS += ["and", "not", "if", "by", "time", "weight", "otherwise", "t", "N", "real", "likelihood"]
TEXTS = [*KEYWORDS, "x", "μ", "年龄", "a·b", "1", "", "a b", '"`', "\n#", "\\u{a}", "C:\\"]
DIGITS = ["0", "1", "-3", "0.5", ".5", "2.", "1e-7", "-2.5E+3"]
STEPS = [s.Number("2"), s.Sum((s.Name("t"), s.Number("1")), ("+", "-")), s.Range(s.Number("1"), s.Number("4"))]


class Trees:
    def __init__(self, rng):
        self.rng = rng

    def either(self, *makers):
        return self.rng.choice(makers)()

    def several(self, make, least=1):
        return tuple(make() for _ in range(self.rng.randint(least, 3)))

    def name(self):
        return s.Name(self.rng.choice(TEXTS))

    def number(self):
        return s.Number(self.rng.choice(DIGITS))

    def state(self):
        return self.either(self.name, self.number, lambda: s.String(self.rng.choice(TEXTS)))

    def numbers(self):
        return s.NumberList(tuple(self.rng.choices(DIGITS, k=self.rng.choice([1, 2, 3, 25]))))

    def reference(self):
        indexes = self.several(lambda: self.rng.choice([self.name(), *STEPS]))
        base = self.rng.choice([self.name(), self.name(), s.Index(self.name(), indexes)])
        return self.rng.choice([base, base, s.Component(base, self.name().text)])

    def chain(self, kind, operators, make):
        operands = self.several(make, 2)
        return kind(operands, (operators[0], *self.rng.choices(operators, k=len(operands) - 1)))

    def value(self, depth=3):
        def inner():
            return self.value(depth - 1)

        def no_number():
            return s.Unknown() if isinstance(node := inner(), s.Number) else node

        if not depth or self.rng.random() < 0.3:
            return self.either(
                self.reference, self.state, self.numbers, lambda: s.Index(self.numbers(), (self.name(),))
            )
        return self.either(
            lambda: self.chain(s.Sum, "+-", inner),
            lambda: self.chain(s.Product, "*/", inner),
            lambda: s.Index(self.name(), (s.Product((s.Name("t"), s.Number("12")), ("*", "%")),)),
            lambda: s.Power(inner(), inner()),
            lambda: s.Negative(no_number()),
            lambda: s.List(self.several(no_number, 0)),
            lambda: s.Set(self.several(inner, 0)),
            lambda: s.Map(self.several(lambda: s.Entry(self.state(), inner()))),
            lambda: s.Call(s.Name("diag"), self.several(inner, 0), self.several(self.option, 0)),
        )

    def option(self):
        return s.Relation(self.name(), "=", self.state())

    def relation(self):
        return self.either(
            lambda: s.Relation(self.reference(), self.rng.choice(["=", "!="]), self.state()),
            lambda: s.Relation(self.reference(), "in", s.Set(self.several(self.state))),
        )

    def condition(self, depth=2):
        if not depth or self.rng.random() < 0.3:
            between = s.Chain((self.number(), self.reference(), self.number()), ("<", "<="))
            return self.rng.choice([self.relation(), self.relation(), between])
        word = self.rng.choice(["and", "or", "not"])
        return s.Logic(word, self.several(lambda: self.condition(depth - 1), 2)[: 1 if word == "not" else None])

    def distribution(self):
        arguments = self.several(
            lambda: self.either(self.value, lambda: s.Conditional(self.number(), self.condition()))
        )
        return s.Call(s.Name("N"), arguments)

    def censoring(self):
        return s.Censoring(self.relation(), below=self.rng.random() < 0.5)

    def finding(self):
        soft = s.Relation(self.reference(), "~", s.Call(s.Name("likelihood"), (self.numbers(),)))
        return self.rng.choice([self.relation(), soft])

    def statement(self):
        clauses = self.rng.choice([(), (s.Clause("with", self.several(self.option)),)])
        return self.either(
            lambda: s.Declaration(self.several(self.reference), self.value(), self.rng.choice(["", "input", "hidden"])),
            lambda: s.Distribution(self.reference(), self.distribution(), self.several(self.relation, 0)),
            lambda: s.Distribution(self.reference(), self.distribution(), otherwise=True),
            lambda: s.Distribution(self.reference(), self.distribution(), censoring=self.several(self.censoring)),
            lambda: s.Assignment(self.reference(), self.value()),
            lambda: s.Logical(self.reference(), self.condition()),
            lambda: s.Prior(self.several(self.name), self.distribution()),
            lambda: s.Decision(
                self.reference(), self.rng.choice([None, self.value()]), self.several(self.reference, 0)
            ),
            lambda: s.Utility(self.reference(), self.value()),
            lambda: s.Command(
                self.rng.choice(s.STEPS), self.several(self.reference, 0), self.several(self.finding, 0), clauses
            ),
        )

    def file(self):
        return s.File(self.several(self.statement))


files = st.randoms(use_true_random=True).map(lambda rng: Trees(rng).file())


def print_file(tree):
    """Print a file. Each comment goes above the statement that it preceded or was in; generated ones come first."""
    lines = []
    comments = list(reversed(tree.comments))
    for before, statement in zip((None, *tree.statements), tree.statements, strict=False):
        if before and type(before) is not type(statement):
            lines.append("")
        while comments and comments[-1].span.start <= statement.span.end:
            lines.append(print_comment(comments.pop().text))
        lines.append(print_statement(statement))
    lines += [print_comment(comment.text) for comment in reversed(comments)]
    return "".join(f"{line}\n" for line in lines)
