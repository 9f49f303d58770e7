"""A method is one string."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterpoint import CAD, CD, LGCD, AdaCAD, ConfCD, DoLa, InputError, Plain, Proxy, parse_method

numbers = st.floats(-1e38, 1e38)
shares = st.floats(0, 1)
texts = (st.text() | st.text(' ,=:+"\\a')).filter(str.strip)
methods = st.one_of(
    st.builds(CAD, alpha=numbers, plausibility=st.none() | st.just(0) | shares),
    st.builds(AdaCAD, floor=st.none() | shares),
    st.builds(ConfCD, irrelevant=st.none() | texts),
    st.builds(
        CD, amateur=texts, amateur_window=st.sampled_from([None, "all", 1, 9]), beta=st.none() | numbers
    ),
    st.builds(LGCD, adapter=texts, threshold=shares | st.just("adaptive"), verify=st.booleans()),
    st.builds(LGCD, base=st.just("org/name"), rank=st.integers(1) | st.just("full")),
    st.builds(Proxy, expert=texts, anti=texts),
    st.builds(DoLa, layers=st.sampled_from([None, "low", "3", "2,4"])),
)


@given(methods)
def test_a_method_prints_as_a_spec_that_parses_back(method):
    assert parse_method(str(method)) == method


@pytest.mark.parametrize(
    ("spec", "method", "printed"),
    [
        ("plain", Plain(), "plain"),
        ("cad:alpha=1.0", CAD(), "cad"),
        (" cad: alpha = 2 , plausibility=.1", CAD(alpha=2, plausibility=0.1), "cad:plausibility=0.1,alpha=2"),
        ("cad:plausibility=0", CAD(plausibility=0), "cad:plausibility=0"),
        ("adacad:floor=0", AdaCAD(floor=0), "adacad:floor=0"),
        (r"lgcd:adapter=C:\a=b+c", LGCD(adapter=r"C:\a=b+c"), r"lgcd:adapter=C:\a=b+c"),
        ("cd:amateur=007", CD(amateur="007"), "cd:amateur=007"),
        ('confcd:irrelevant="a, b + c"', ConfCD(irrelevant="a, b + c"), 'confcd:irrelevant="a, b + c"'),
    ],
)
def test_reading_and_printing(spec, method, printed):
    assert (parse_method(spec), str(method)) == (method, printed)


def test_a_path_can_stand_for_a_string(tmp_path):
    assert LGCD(adapter=tmp_path) == LGCD(adapter=str(tmp_path))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nope", "Unknown method 'nope'. The methods are: plain, cad, adacad"),
        ("", "Unknown method ''"),
        ("cad:alfa=1", "no option 'alfa'. Its options are: plausibility, alpha"),
        ("plain:alpha=1", "It takes none"),
        ("cad:alpha=1,alpha=2", "alpha twice"),
        ("cad:alpha", "expected key=value"),
        ("cad:alpha=", "no value"),
        ("cad:alpha=0,5", "expected key=value at '5'"),
        ("cad:alpha=nan", "finite"),
        ("cad:alpha=1e999", "finite"),
        ("adacad:floor=inf", "finite"),
        ("adacad:floor=1e300", "fits in float32"),
        ("cd:amateur=x,beta=-1e39", "fits in float32"),
        ("lgcd:base=x,threshold=nan", "threshold cannot be"),
        ("cad:alpha=much", "alpha cannot be 'much'"),
        ("cad:plausibility=2", "less than or equal to 1"),
        ('confcd:irrelevant="open', "not a JSON string"),
        ("adacad + cad", "adacad and cad cannot be combined"),
        ("plain + lgcd:base=x", "plain and lgcd cannot be combined"),
        ("lgcd:base=x + lgcd:base=y", "cannot be combined"),
        ("adacad + cad + lgcd:base=x", "only two combine"),
        ("adacad + ", "Unknown method ''"),
        ("confcd:irrelevant=1 + 1", "in double quotes"),
        ("cd", "cd:amateur=MODEL"),
        ("cd:amateur=x,amateur_temperature=0", "greater than 0"),
        ("cd:amateur=x,amateur_window=1.5", "integer"),
        ("cd:amateur=x,amateur_window=0", "greater than or equal to 1, or 'all'"),
        ("proxy:expert=x", "anti=MODEL"),
        ("lgcd:adapter=x,base=y", "not both"),
        ("lgcd:adapter=x,mix=0.5,beta=2", "mix replaces the rule"),
        ("lgcd:adapter=x,mix=1", "mix cannot be"),
        ("lgcd:adapter=x,rank=8", "only with base=MODEL"),
        ("lgcd:base=x,rank=full,cache=shared", "needs an adapter"),
        ("lgcd:base=x,scope=mlp", "'ffn', 'qv' or 'all'"),
        ("dola:layers=middle", "low, high"),
        (CAD, "an object such as"),
    ],
)
def test_a_bad_spec_names_its_fault(spec, message):
    with pytest.raises(InputError, match=message):
        parse_method(spec)
