import pkgutil
import tomllib
from pathlib import Path

import pytest
from pygments.token import Comment, Error, Keyword, Name, Number, String

from crc_compiler.language.syntax.highlight import CrcLexer

ROOT = Path(__file__).parents[2]


def tokens(text):
    return list(CrcLexer().get_tokens(text))


@pytest.mark.parametrize(
    "path",
    [*sorted(ROOT.glob("examples/*.crc")), ROOT / "crc_compiler/language/prelude.crc"],
    ids=lambda p: p.name,
)
def test_real_specs_lex_whole(path):
    text = path.read_text(encoding="utf-8")
    assert "".join(value for _, value in tokens(text)) == text
    assert Error not in dict(tokens(text))


def test_each_kind_of_word():
    found = tokens('param σ: vector per row = {"a # b": 1e-3}  # note\n  discount f(d) = norm(d)² × risk')
    assert {
        (Keyword, "param"), (Name.Variable, "σ"), (Keyword.Type, "vector"), (Keyword, "per row"),
        (String, '"a # b"'), (Number, "1e-3"), (Comment.Single, "# note"), (Keyword, "discount"),
        (Name.Function, "f"), (Name.Builtin, "norm"), (Number, "²"), (Name, "risk"),
    } <= set(found)  # fmt: skip
    assert Error not in dict(found)


def test_the_entry_point_names_the_lexer():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert pkgutil.resolve_name(project["entry-points"]["pygments.lexers"]["crc"]) is CrcLexer
