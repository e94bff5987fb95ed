"""Splitting a line of bash into its simple commands and redirections, at any depth.

A check is sound only if it ends each word, quote and here-document where bash does, which the
grammars made for editors do not. So this follows bash's own tokens, and gives up where unsure.
It does not check that keywords pair up: bash refuses such a line by itself.
"""

import re

from attrs import frozen

_MAX_DEPTH = 40
_BLANKS = re.compile(r"(?:[ \t]|\\\n)*+")
_COMMENT = re.compile(r"#[^\n]*")
_SEPARATOR = re.compile(r";;&|;;|;&|;|&&|\|\||\|&|\||&(?!>)")
_REDIRECT = re.compile(r"(\d+|\{\w+\})?(<<<|<<-|<<|<>|<&|>&|>>|>\||[<>](?!\())|(&>>?)", re.ASCII)
_PLAIN = re.compile(r"""[^ \t\n;&|()<>'"\\$`]+""")
_SINGLE = re.compile(r"'([^']*)'")
_ANSI = re.compile(r"\$'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*+)`", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:\w+|[-@*#?$!])", re.ASCII)
_QUOTED = re.compile(r"""\\([$`"\\\n])|[^$`"\\]+|.""")
_CHARACTER = re.compile(r"\\?.", re.DOTALL)
_PARENS = re.compile(r"\([ \t]*\)")
_PATTERN_END = re.compile(_BLANKS.pattern + "([|)])")
_TEST_OPERATOR = re.compile(r"[()|&]|[<>](?!\()")
_LINE = re.compile(r"([^\n]*)\n?")
_JOINED_LINE = re.compile(r"((?:[^\n\\]|\\.?)*+)\n?", re.DOTALL)
_SPLIT_TOKEN = re.compile(r"\$\\\n|[<>(;&|](?:\\\n)+[-<>(;&|]")
_EXPANDS = re.compile(r"[*?]|\[[^[]*\]|\{[^{]*(?:,|\.\.)")
# Other expansions can assign, or run code that a variable holds: `$((x))`, `${x@P}`, `${a[x]}`.
_INERT = re.compile(
    r"\$\{#?(\w+|[-@*#?$!](?![\w@*]))(\[[@*\d]+\])?(\}|:?[-+?]|[#%/^,]|:[-\d :]+\})"
    r"|\$\(\([-+*/%<>=!&|^~?:()\d\s]*$",
    re.ASCII,
)
_LOCAL = re.compile(r"[a-z][a-z0-9]*|\w")  # No program takes such a name from its environment.
_KEYWORDS = {"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "esac", *"!{}"}
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(\[.*\])?\+?=", re.ASCII)


class Unparsed(Exception):
    """The line is not bash, or we cannot be sure how bash reads it."""


@frozen
class Word:
    raw: str
    value: str  # With no quotes. Expansions stay as they were written.
    known: bool = True  # It has no expansion, so the value is what a command gets.


@frozen
class Redirect:
    operator: str
    target: Word


class Scanner:
    """Adds the parts that it reads to `found`, which keeps the earlier ones after `Unparsed`."""

    def __init__(self, text: str, found: list[list[Word] | Redirect], depth: int = 0) -> None:
        if _SPLIT_TOKEN.search(text):
            raise Unparsed
        self.text, self.found, self.depth, self.at = text, found, depth, 0
        self.heredocs: list[tuple[Word, bool]] = []  # Their bodies start at the next line.
        self.expansions = 0

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def need(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        raise Unparsed

    def sees(self, *starts: str) -> bool:
        return self.text.startswith(starts, self.at)

    def skip(self, start: str) -> bool:
        seen = self.sees(start)
        self.at += seen * len(start)
        return seen

    def gap(self) -> None:
        """Pass blanks, comments and line ends."""
        while True:
            self.take(_BLANKS)
            self.take(_COMMENT)
            if not self.skip("\n"):
                return
            while self.heredocs:
                self.heredoc(*self.heredocs.pop(0))

    def note(self, text: str) -> None:
        """Count something as a command because it acts like one."""
        self.found.append([Word(text, text)])

    def descend(self, by: int = 1) -> None:
        self.depth += by
        if self.depth > _MAX_DEPTH:
            raise Unparsed

    def commands(self, closer: str = "") -> None:
        self.descend()
        while True:
            self.gap()
            if self.skip(closer) if closer else self.at == len(self.text):
                return self.descend(-1)
            if separator := self.take(_SEPARATOR):
                if separator[0] in (";;", ";&", ";;&"):
                    self.patterns()
            elif self.skip("(("):
                self.arithmetic()
            elif self.skip("("):
                self.commands(")")
            else:
                self.command()

    def command(self) -> None:
        words: list[Word] = []
        start, leading = self.at, True
        while True:
            if redirect := self.take(_REDIRECT):
                self.redirect(redirect[1] or "", redirect[2] or redirect[3])
            elif len(words) == 1 and self.take(_PARENS):
                return self.note(f"{words[0].raw}()")
            elif self.at > start and (self.at == len(self.text) or self.sees(*"\n#;&|)")):
                break
            else:
                first = self.at == start
                words.append(self.word())
                if leading and re.fullmatch(r"\w+\[[^]]*", words[-1].raw):
                    raise Unparsed  # Here a subscript runs on past blanks.
                leading = leading and bool(ASSIGNMENT.match(words[-1].raw))
                if first and self.keyword(words[0].raw):
                    return None
            self.take(_BLANKS)
        return self.found.append(words) if words else None

    def keyword(self, name: str) -> bool:
        """Read the header that `name` starts, if it is a keyword."""
        self.take(_BLANKS)
        if name == "case":
            self.word()
            self.gap()
            if self.word().raw != "in":
                raise Unparsed
            self.patterns()
        elif name in ("for", "select") and not self.sees("(("):
            if not _LOCAL.fullmatch(variable := self.word().raw):
                self.note(f"{name} {variable}")
            self.gap()
            if self.sees("in ", "in\t", "in;", "in\n"):
                while self.take(_BLANKS) and not self.sees(*";\n#"):
                    self.word()
        elif name == "function":
            self.note(f"{self.word().raw}()")
            self.take(_BLANKS)
            self.take(_PARENS)
        elif name == "[[":
            self.test()
        elif name == "time":
            return self.skip("-p ") or not self.sees("-")
        elif name == "coproc":
            raise Unparsed
        else:
            return name in _KEYWORDS or name == "for"
        return True

    def patterns(self) -> None:
        """Read up to the commands of a branch of `case`."""
        self.gap()
        if not self.skip("(") and re.match(r"esac(?![^ \t\n;&|()<>])", self.text[self.at :][:5]):
            return
        while True:
            self.take(_BLANKS)
            self.word()
            if self.need(_PATTERN_END)[1] == ")":
                return

    def test(self) -> None:
        start, depth = self.at, 0
        while True:
            self.take(_BLANKS)
            if operator := self.take(_TEST_OPERATOR):
                depth += (operator[0] == "(") - (operator[0] == ")")
            elif not (self.skip("\n") and not self.heredocs):
                apart = self.text[self.at - 1] in " \t\n)"
                if self.word().raw == "]]" and apart and not depth:
                    return self.note(f"[[ {self.text[start : self.at]}")

    def redirect(self, descriptor: str, operator: str) -> None:
        if descriptor.startswith("{"):  # It assigns to that variable.
            self.note(descriptor + operator)
        self.take(_BLANKS)
        if operator in ("<&", ">&") and self.skip("-"):
            return
        if self.sees("<(", ">(") and operator[:2] != "<<":  # A pipe to a command, and no file.
            self.expansion(False)
            if self.at == len(self.text) or self.sees(*" \t\n;&|)"):
                return
            raise Unparsed
        target = self.word()
        if operator in ("<<", "<<-"):
            if re.search(r"[$`(]", target.raw):
                raise Unparsed
            self.heredocs.append((target, operator == "<<-"))
        elif operator == ">&" and re.search(r"['\\]", target.raw):
            raise Unparsed  # Bash expands this target twice.
        elif operator != "<<<":
            self.found.append(Redirect(operator, target))

    def heredoc(self, end: Word, indented: bool) -> None:
        quoted, lines = end.raw != end.value, []
        while self.at < len(self.text):
            line = self.need(_LINE if quoted else _JOINED_LINE)[1].replace("\\\n", "")
            bare = line.lstrip("\t") if indented else line
            if end.value in (line, bare):
                break
            if self.depth > 1 and bare.startswith(end.value) and ")" in bare:
                raise Unparsed  # Inside `$( )`, some versions of bash end it here.
            lines.append(line)
        if not quoted:
            Scanner("\n".join(lines), self.found, self.depth).quoted("")

    def word(self) -> Word:
        start, expansions, value, bare = self.at, self.expansions, "", ""
        if self.sees("#"):
            raise Unparsed
        while self.at < len(self.text):
            if plain := self.take(_PLAIN):
                value, bare = value + plain[0], bare + plain[0]
            elif self.skip("\\"):
                escaped = self.text[self.at : self.at + 1]
                self.at += len(escaped)
                value += "" if escaped == "\n" else escaped or "\\"
            elif self.sees("'"):
                value += self.need(_SINGLE)[1]
            elif self.sees("$'"):
                value += (escapes := self.need(_ANSI)[1])
                self.expansions += "\\" in escapes
            elif self.skip('"') or self.skip('$"'):
                value += self.quoted('"')
            elif self.sees("$", "`", "<(", ">("):
                value += self.expansion(False)
            elif self.sees("(") and ASSIGNMENT.fullmatch(self.text, start, self.at):
                self.array()
            else:
                break
        if self.at == start:
            raise Unparsed
        known = expansions == self.expansions and not _EXPANDS.search(bare)
        return Word(self.text[start : self.at].replace("\\\n", ""), value, known)

    def array(self) -> None:
        self.descend()
        self.skip("(")
        self.gap()
        while not self.skip(")"):
            self.word()
            self.gap()
        self.descend(-1)

    def quoted(self, closer: str) -> str:
        """Read text in which only `$`, a backtick and a backslash are special."""
        value = ""
        while not (self.skip(closer) if closer else self.at == len(self.text)):
            if self.sees("$", "`"):
                value += self.expansion(bool(closer))
            else:
                piece = self.need(_QUOTED)
                value += "" if piece[1] == "\n" else piece[1] or piece[0]
        return value

    def expansion(self, in_quotes: bool) -> str:
        start = self.at
        self.descend()
        if self.sees("`"):
            escape = r'\\(?:\n|([$`\\"]))' if in_quotes else r"\\(?:\n|([$`\\]))"
            inner = re.sub(escape, r"\1", self.need(_BACKTICKS)[1])
            Scanner(inner, self.found, self.depth).commands()
        elif self.skip("$(("):
            self.arithmetic("$")
        elif self.skip("$(") or self.skip("<(") or self.skip(">("):
            outer, self.heredocs = self.heredocs, []
            self.commands(")")
            if self.heredocs:
                raise Unparsed
            self.heredocs = outer
        elif self.sees("$[", "${ ", "${\t", "${\n", "${|"):
            raise Unparsed
        elif self.skip("${"):
            self.enclosed("", "}")
            if not _INERT.match(self.text, start, self.at):
                self.note(self.text[start : self.at])
        elif not self.take(_VARIABLE):
            self.skip("$")
            self.expansions -= 1
        self.descend(-1)
        self.expansions += 1
        return self.text[start : self.at]

    def arithmetic(self, sign: str = "") -> None:
        start = self.at
        self.enclosed("(", ")")
        text = f"{sign}(({self.text[start : self.at]})"
        if not self.skip(")") or text.count("(") != text.count(")"):
            raise Unparsed  # To bash it may be a subshell.
        if not _INERT.match(text):
            self.note(text)

    def enclosed(self, opener: str, closer: str) -> None:
        """Read the rest of `${ }` or `(( ))`, where single quotes may or may not quote."""
        depth = 1
        while depth:
            if self.sees("'", "$'"):
                inner = self.need(_ANSI if self.sees("$") else _SINGLE)[1]
                if re.search(r"""[$`(){}']|\\$|\\[0-7xuU]""", inner):
                    raise Unparsed
            elif self.skip('"'):
                self.quoted('"')
            elif self.sees("$", "`"):
                self.expansion(False)
            elif not opener and self.sees("<(", ">("):
                raise Unparsed
            else:
                piece = self.need(_CHARACTER)[0]
                depth += (piece == opener) - (piece == closer)
