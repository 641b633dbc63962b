"""Specs as text, dicts, pickles and JSON, and methods that users register."""

import importlib
import json
import pickle
from importlib import resources

import jsonschema
import pytest

import slimgrad
from slimgrad import ConfigError, parse_spec
from tests.compatibility import released
from tests.compatibility.job import decode, encode

EXPORTS = {
    "slimgrad": "ConfigError apply_dropit memory_report parse_spec register_ddp_hook "
    "register_method",
    "hvd_compress": "CO3 CSER LIEC Drift MomentumDelta SignSGD Threshold TopK add_argument "
    "from_spec",
    "ds_plugins": "initialize install stats",
}
COMMON = {
    "values": "bf16",
    "warmup_steps": 0,
    "exclude": (),
    "bucket_size": 2**22,
    "momentum": None,
}
DEFAULTS = {
    "auto": {"density": None, "values": None},
    "drift": {"density": 0.017, "lead": 0.15, "decay": 1, "values": "sign", "momentum": 0.5},
    "topk": {"density": 0.01, "two_way": False},
    "threshold": {"threshold": None, "density": 0.01},
    "liec": {"codec": "sign", "block": 128, "density": None, "period": 32},
    "momentum_delta": {
        "codec": "topk",
        "density": 0.01,
        "block": None,
        "predictor": "none",
        "error_feedback": True,
    },
    "cser": {"density": 0.002, "reset_density": 0.064, "period": 8},
    "signsgd": {"beta": 0.9},
    "co3": {"values": "fp4", "decay": 0.7},
    "none": {"values": "fp32"},
    "fp16": {"values": "fp16"},
}
SPECS = released.specs()
DEEPSPEED_KEYS = {
    "weights": "topk",
    "weight_density": 0.1,
    "residual": "bf16",
    "hold_gradients": False,
}


def assert_holds(spec, method, keys):
    assert spec.method == method
    keys = {key: tuple(value) if isinstance(value, list) else value for key, value in keys.items()}
    assert {key: getattr(spec, key) for key in keys} == keys


def as_dict(text):
    keys = {key: value for key, value in SPECS[text]["keys"].items() if value not in (None, [])}
    return {"method": text.partition(":")[0], **keys}


@pytest.mark.parametrize("package", EXPORTS)
def test_every_name_is_still_exported(package):
    module = importlib.import_module(package)
    for name in EXPORTS[package].split():
        assert name in module.__all__
        assert callable(getattr(module, name))


@pytest.mark.parametrize("method", DEFAULTS)
def test_defaults(method):
    assert_holds(parse_spec(method), method, COMMON | DEFAULTS[method])


@pytest.mark.parametrize("method", DEFAULTS)
def test_every_method_has_the_common_keys(method):
    momentum = "keep" if method == "momentum_delta" else 0.25
    keys = {"warmup_steps": 3, "exclude": ["a", "b*"], "bucket_size": 99, "momentum": momentum}
    assert_holds(parse_spec({"method": method, **keys}), method, keys)


@pytest.mark.parametrize(
    "method", ["auto", "drift", "topk", "threshold", "liec:codec=topk", "momentum_delta", "cser"]
)
@pytest.mark.parametrize("values", ["fp32", "bf16", "int8", "sign"])
def test_every_type_of_values(method, values):
    assert parse_spec(f"{method}{',' if ':' in method else ':'}values={values}").values == values


@pytest.mark.parametrize("text", SPECS)
def test_each_form_of_a_released_spec_means_the_same(text):
    spec = parse_spec(text)
    for form in (text, SPECS[text]["full"], as_dict(text), spec, str(spec)):
        assert_holds(parse_spec(form), text.partition(":")[0], SPECS[text]["keys"])


@pytest.mark.parametrize("text", SPECS)
def test_a_released_pickle_of_args_works(text):
    spec = released.pickled_args()[text].compression
    for form in (spec, parse_spec(spec), parse_spec(str(spec)), pickle.loads(pickle.dumps(spec))):
        assert_holds(form, text.partition(":")[0], SPECS[text]["keys"])
    assert spec in {parse_spec(text)}


@pytest.mark.parametrize(
    ("given", "keys"),
    [
        (" Top-K : Density = 0.7% , TWO WAY = yes ", {"density": 0.007, "two_way": True}),
        ("top_k:two-way=off,warmupsteps=1e2", {"two_way": False, "warmup_steps": 100}),
        (
            "topk:exclude=bias,norm*|fc,density=1",
            {"exclude": ["bias", "norm*", "fc"], "density": 1},
        ),
        ({"Method": "TopK", "density": "5%", "exclude": "a"}, {"density": 0.05, "exclude": ["a"]}),
    ],
)
def test_spellings(given, keys):
    assert_holds(parse_spec(given), "topk", keys)


def test_a_spec_is_frozen():
    with pytest.raises(AttributeError):
        parse_spec("topk").density = 0.5


@pytest.mark.parametrize(
    "bad", ["tpok", "topk:densty=1", "topk:density=2", "liec:codec=sign,density=0.1", {}, 3]
)
def test_a_bad_spec_is_a_config_error(bad):
    assert issubclass(ConfigError, ValueError)
    with pytest.raises(ConfigError):
        parse_spec(bad)


def test_register_method_makes_keys_of_its_keywords():
    slimgrad.register_method("bare", encode, decode)
    assert_holds(parse_spec("bare:warmup_steps=2"), "bare", {"warmup_steps": 2})
    keys = {"step": 0.5, "levels": 7, "floor": False}
    slimgrad.register_method("keyed", encode, decode, **keys)
    assert_holds(parse_spec("keyed"), "keyed", keys)
    spec = parse_spec("keyed:step=2,levels=3,floor=true")
    assert_holds(parse_spec(str(spec)), "keyed", {"step": 2.0, "levels": 3, "floor": True})
    with pytest.raises(ConfigError):
        slimgrad.register_method("topk", encode, decode)


@pytest.fixture(scope="module")
def validator():
    schema = json.loads((resources.files("ds_plugins") / "schema.json").read_text())
    return jsonschema.validators.validator_for(schema)(schema)


@pytest.mark.parametrize("text", SPECS)
def test_the_schema_accepts_released_specs(validator, text):
    for entry in (text, SPECS[text]["full"], as_dict(text), as_dict(text) | DEEPSPEED_KEYS):
        assert validator.is_valid({"compressed_communication": entry}), entry
    assert not validator.is_valid({"compressed_communication": as_dict(text) | {"densty": 0.1}})


def test_the_schema_accepts_released_forms_of_dropit(validator):
    keys = {"drop": "90%", "other_layers": "keep", "values": "bf16", "include": "a", "exclude": []}
    for entry in (None, True, False, 0.9, "0.9,other_layers=quantize", {}, {"drop": 0}, keys):
        assert validator.is_valid({"dropit": entry, "compressed_communication": None}), entry
    assert not validator.is_valid({"dropit": {"drop": 1}})
