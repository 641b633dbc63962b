import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slimgrad import ConfigError, parse_spec
from slimgrad.dropit.options import parse_options
from slimgrad.methods.registry import METHODS


@pytest.mark.parametrize(
    "spec",
    [
        "topk:density=0.007",
        "Top-K : Density = 0.7% ,",
        " TOP_K:density=7e-3, values=BF16\n",
        "top k:density=.7 %,warmup-steps=0,two_way=No",
        {"method": "topk", "density": 0.007},
        {"Method": "top-k", "DENSITY": "0.7%", "exclude": [], "warmup_steps": 0.0},
    ],
)
def test_spellings_are_one_spec(spec):
    parsed = parse_spec(spec)
    assert parsed == parse_spec("topk:density=0.007")
    assert (parsed.method, parsed.density, parsed.values) == ("topk", 0.007, "bf16")


@pytest.mark.parametrize(
    "spec",
    [
        "topk:exclude=bias,Norm*,density=0.1",
        "topk:density=0.1,exclude=bias|Norm*",
        {"method": "topk", "density": 0.1, "exclude": ["bias", "Norm*"]},
    ],
)
def test_exclude_takes_a_list_and_keeps_its_case(spec):
    parsed = parse_spec(spec)
    assert (parsed.exclude, parsed.density) == (("bias", "Norm*"), 0.1)
    assert parse_spec(str(parsed)) == parsed


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("topk:densty=0.1", "topk: unknown key 'densty'; did you mean 'density'?"),
        ("tpok", "unknown method 'tpok'; did you mean 'topk'?"),
        ("", "choose from auto, "),
        ("topk:density=0", "above 0 and at most 1"),
        ("topk:density=1.5", "density='1.5' is not allowed"),
        ("topk:density=101%", "at most 1"),
        ("topk:density=nan", "at most 1"),
        ("topk:density=inf%", "at most 1"),
        ("topk:density=0,01", "'01' in 'density=0,01' must be key=value"),
        ("topk:0.01", "must be key=value"),
        ("topk,density=0.01", "a method and a colon"),
        ("topk:density=0.1,Density=0.2", "'density' is given twice"),
        ("topk:values=int4", "one of fp32, bf16, int8, sign; did you mean 'int8'?"),
        ("topk:warmup_steps=-1", "a whole number from 0"),
        ("topk:warmup_steps=1.5", "a whole number from 0"),
        ("topk:two_way=maybe", "true or false"),
        ("topk:exclude=", "name patterns"),
        ("none:density=0.1", "none: unknown key 'density'"),
        ("none:values=bf16", "one of fp32"),
        ("threshold:threshold=0.1,density=0.1", "not both"),
        ("threshold:threshold=0", "above 0"),
        ("liec:codec=sign,density=0.1", "'density' has no effect with codec=sign"),
        ("liec:codec=topk,block=64", "'block' has no effect with codec=topk"),
        ("liec:block=100", "a multiple of 64"),
        ("momentum_delta:predictor=linear,error_feedback=true", "diverges"),
        ("momentum_delta:predictor=estk,error_feedback=false", "set error_feedback=true"),
        ("momentum_delta:predictor=estk,codec=sign", "use predictor=linear"),
        ({"density": 0.1}, "needs one 'method' key"),
        ({"method": "topk", "density": True}, "density=True is not allowed"),
        ({"method": "topk", "density": 10**400}, "at most 1"),
        ("topk:warmup_steps=1e999", "a whole number from 0"),
        ("topk:density=1e999%", "at most 1"),
        ("topk:density=0.1 /* sparse", "density='0.1 /* sparse' is not allowed"),
        (None, "a spec is a string"),
    ],
)
def test_a_bad_spec_names_the_cause_and_the_fix(spec, message):
    with pytest.raises(ConfigError) as error:
        parse_spec(spec)
    assert message in str(error.value)
    assert isinstance(error.value, ValueError)


@pytest.mark.parametrize(
    ("levels", "width", "message"), [(5000, 1, "more than 50 levels"), (12, 10, "repeats its own")]
)
def test_a_value_that_cannot_be_printed_is_refused(levels, width, message):
    value = ["bias"]
    for _ in range(levels):
        value = [value] * width
    for parse in (
        lambda: parse_spec({"method": "topk", "exclude": value}),
        lambda: parse_options({"exclude": value}),
        lambda: parse_options(0.5, exclude=value),
    ):
        with pytest.raises(ConfigError, match=f"{message}.*Give each key"):
            parse()


def test_a_key_implies_its_codec():
    assert parse_spec("liec:density=0.1").codec == "topk"
    assert parse_spec("momentum-delta:block=64").codec == "sign"


@pytest.mark.parametrize("method", METHODS)
def test_a_bare_name_is_a_frozen_spec_that_parses_back(method):
    spec = parse_spec(method)
    assert parse_spec(str(spec)) == spec
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.warmup_steps = 1


KEYS = sorted({key.name for m in METHODS.values() for key in dataclasses.fields(m.spec_type)})
VALUES = st.one_of(
    st.sampled_from(["sign", "topk", "estk", "int8", "true", "1%", 64, ["a", "b"], None]),
    st.floats(0, 1),
    st.floats(),
    st.integers(),
    st.text(max_size=5),
)


@given(st.sampled_from(sorted(METHODS)), st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2))
def test_any_settings_are_refused_cleanly_or_parse_back(method, settings):
    text = f"{method}:" + ",".join(f"{key}={value}" for key, value in settings.items())
    for form in (text, {"method": method, **settings}):
        try:
            spec = parse_spec(form)
        except ConfigError:
            continue
        assert parse_spec(str(spec)) == spec
