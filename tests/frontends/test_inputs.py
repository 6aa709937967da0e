import pytest

from fusetune.core.errors import UsageError
from fusetune.frontends.inputs import InputHint, parse_input


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x=1,3,224,224", InputHint("x", (1, 3, 224, 224))),
        ("x=1x3, 5", InputHint("x", (1, 3, 5))),
        ("input:0=2,128:int64", InputHint("input:0", (2, 128), "int64")),
        ("a=b=7", InputHint("a=b", (7,))),
        ("scale=", InputHint("scale", ())),
    ],
)
def test_shapes_are_read(text, expected):
    assert parse_input(text) == expected


@pytest.mark.parametrize("text", ["x", "=1", "x=1,,2", "x=0", "x=-1", "x=1.5", "x=1:real", "x=²"])
def test_a_malformed_shape_is_quoted_with_the_right_form(text):
    with pytest.raises(UsageError, match=r"NAME=SHAPE\[:DTYPE\]") as caught:
        parse_input(text)
    assert repr(text) in str(caught.value)
