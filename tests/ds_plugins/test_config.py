import base64
import functools
import json

import jsonschema
import pytest

import ds_plugins
from ds_plugins import schema
from ds_plugins.config import ENTRY, Options, load, read_dropit, read_entry
from slimgrad import ConfigError, parse_spec
from tests.launch import ROOT

EXAMPLES = sorted((ROOT / "examples/deepspeed").glob("*.json"))


UNSOUND = [
    (b'{"a": ' * 5000 + b"1" + b"}" * 5000, "nested more than 50 levels"),
    (b'{"dropit": ' + b"[" * 60 + b"]" * 60 + b"}", "nested more than 50 levels"),
    (b'{"a": -1e999}', "beyond 1e308. Write a smaller one"),
    (b'{"a": 1 /* so far', "ends inside a comment.*Close it"),
    (b'{"a": 1} /* so far *', "ends inside a comment.*Close it"),
]


def nested(levels, width):
    return functools.reduce(lambda inner, _: dict.fromkeys(range(width), inner), range(levels), 0)


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage, **more}}


def test_a_string_and_a_dict_are_the_same_entry():
    text = read_entry({ENTRY: "Top-K:density=5%,weights=topk,hold_gradients=no"})
    keys = {"method": "topk", "density": "0.05", "weights": "topk", "hold_gradients": False}
    expected = Options(hold_gradients=False, weights="topk", weight_density=0.02)
    assert text == read_entry({ENTRY: keys}) == (parse_spec("topk:density=0.05"), expected)


def test_auto_leaves_a_value_to_slimgrad_at_any_depth():
    config = {
        ENTRY: {"method": "auto", "density": "auto", "weights": "auto"},
        "dropit": {"drop": "auto", "values": "auto"},
    }
    jsonschema.validate(config, schema.generate())
    assert read_entry(config) == read_entry({ENTRY: "auto"})
    assert read_dropit(config) == read_dropit({"dropit": "auto"})
    assert (read_dropit(config).other_layers, read_dropit(config).values) == ("rebuild", "exact")
    assert read_dropit({"dropit": "auto,other_layers=keep"}).other_layers == "keep"


def test_deepspeeds_own_keys_are_not_taken_for_misspellings():
    keys = ["communication_data_type", "comms_logger", "compile", "dropout"]
    assert read_entry(dict.fromkeys(keys) | {ENTRY: None}) is None


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"compressed_comunication": "topk"}, f'did you mean "{ENTRY}"?'),
        ({"Compressed-Communication": "topk"}, f'did you mean "{ENTRY}"?'),
        (zero(2, compressed_communication="topk"), "Move it to the top level"),
        ({"DropIT": {"drop": 0.9}}, 'did you mean "dropit"?'),
        ({"dorpit": 0.9}, 'did you mean "dropit"?'),
        (zero(2, dropit=0.9), "Move it to the top level"),
        ({"dropit": {"dorp": 0.9}}, "did you mean 'drop'?"),
        ({"dropit": [0.9]}, "give a share such as 0.9"),
        ({"mine": nested(5000, 1)}, "nested more than 50 levels"),
        ({"mine": nested(12, 10)}, "repeats its own parts"),
        ({ENTRY: "topk", **zero(float("inf"))}, "stage=inf is not allowed: it must be a whole"),
        ({ENTRY: "topk", **zero("two")}, "from 0 to 3"),
        ({ENTRY: "topk", **zero([2])}, "from 0 to 3"),
        ({ENTRY: True}, "a spec is a string"),
        ({ENTRY: {"method": "topk", "density": "high"}}, "density='high' is not allowed"),
        ({ENTRY: "topk:wieghts=sign"}, "did you mean 'weights'?"),
        ({ENTRY: "topk:weight_density=0.1", **zero(1)}, "no effect without weights=topk"),
        ({ENTRY: "liec", **zero(1)}, "a replica on each rank that may differ. Use topk"),
        ({ENTRY: "topk:two_way=true", **zero(3)}, "on its way back, and there is none"),
        ({ENTRY: "drift", **zero(2)}, "Use topk:density="),
        ({ENTRY: "topk:weights=sign", **zero(3)}, "needs ZeRO stage 1 or 2"),
        ({ENTRY: "topk:hold_gradients=false"}, "saves nothing at ZeRO stage 0"),
        (
            {ENTRY: "momentum_delta:hold_gradients=false", **zero(2)},
            "use auto or topk or threshold",
        ),
        ({ENTRY: "topk", **zero(3, zero_quantized_gradients=True)}, "zero_quantized_gradients"),
        ({ENTRY: "topk", **zero(3, zero_hpz_partition_size=2)}, "zero_hpz_partition_size"),
        ({ENTRY: "topk", **zero(2, zenflow={})}, "zenflow"),
        ({ENTRY: "topk", "compile": {"deepcompile": True}}, "deepcompile"),
    ],
)
def test_a_bad_configuration_is_refused_before_an_engine_is_built(config, message):
    with pytest.raises(ConfigError) as error:
        ds_plugins.initialize(model=None, config=config)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('{"a": 1}'.encode("utf-16"), "not valid JSON in UTF-8"),
        ('{"a": "é"}'.encode("cp1252"), "not valid JSON in UTF-8"),
        (b'{"a": 1, "a": 2}', "Duplicate keys"),
        (b'{"a": {"b": 1}', "not valid JSON"),
        (b"[1]", "one JSON object"),
        *UNSOUND,
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_is_named_with_the_cause(data, message, tmp_path):
    (path := tmp_path / "ds.json").write_bytes(data)
    with pytest.raises(ConfigError, match=f"ds.json.*{message}"):
        load(str(path))


@pytest.mark.parametrize(("data", "message"), UNSOUND, ids=lambda value: str(value)[:20])
def test_base64_text_is_refused_as_a_file_is(data, message):
    with pytest.raises(ConfigError, match=f"in base64.*{message}"):
        load(base64.urlsafe_b64encode(data).decode())


def test_a_file_that_is_cut_anywhere_is_refused_by_name(tmp_path):
    text = """{"a": [1e3, "b"], /* c */ "d": '''e''', // f\n"g": {"h": true}}"""
    for end in range(1, len(text)):
        (path := tmp_path / "ds.json").write_text(text[:end])
        with pytest.raises(ConfigError, match=r"ds\.json"):
            load(path)


def test_the_shipped_schema_is_the_generated_one():
    assert json.loads(schema.PATH.read_text()) == schema.generate(), "python -m ds_plugins.schema"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_fit_the_schema_and_the_parser(path):
    jsonschema.validate(load(path), schema.generate())
    assert read_entry(load(path)) is not None


@pytest.mark.parametrize(
    "entry",
    ["tpok", {"density": 0.1}, {"method": "topk", "density": 2}, {"method": "topk", "period": 3}],
)
def test_the_schema_refuses_what_the_parser_refuses(entry):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({ENTRY: entry}, schema.generate())
    with pytest.raises(ConfigError):
        read_entry({ENTRY: entry})
