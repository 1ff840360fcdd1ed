"""Config strings, and values as people type them."""

from datetime import timedelta

import pytest

import commbackend as cb
from commbackend._setup.config import Choice, parse_spec
from commbackend.plugin import one_of, parse_bool, parse_count, parse_duration, parse_size


@pytest.mark.parametrize(
    ("spec", "choices"),
    [
        ("shm", [Choice(None, "shm", {})]),
        (" Gloo ( ) ", [Choice(None, "gloo", {})]),
        ("SHM(Buffer = 8MiB, a-b='x')", [Choice(None, "shm", {"buffer": "8MiB", "a_b": "x"})]),
        (
            "CPU : shm(a=1), cuda:nccl,",
            [Choice("cpu", "shm", {"a": "1"}), Choice("cuda", "nccl", {})],
        ),
        ("x(inner=shm(a=1,b=2))", [Choice(None, "x", {"inner": "shm(a=1,b=2)"})]),
    ],
)
def test_config_strings(spec, choices):
    assert parse_spec(spec) == choices


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("", "names no backend"),
        ("gloo(timeout=1", "parentheses"),
        ("gloo)(", "parentheses"),
        ("gloo(timeout)", "needs a value"),
        ("gloo(timeout=1,TIMEOUT=2)", "given twice"),
        ("gloo,nccl", "each need a device"),
        ("cpu:gloo,cpu:gloo", "device twice"),
        ("gloo nccl", "not of the form"),
        ("glo", "Did you mean 'gloo'"),
        ("gloo(timeuot=1)", "Did you mean 'timeout'"),
        ("gloo(timeout=soon)", "'soon' is not a time"),
        ("cuda:gloo", "takes cpu tensors"),
    ],
)
def test_a_bad_config_string_names_the_cause(spec, cause):
    with pytest.raises(cb.ConfigError, match=cause):
        cb.init(spec)
    assert not cb.is_initialized()


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_size, "512", 512),
        (parse_size, "32MiB", 32 << 20),
        (parse_size, " 32 m ", 32 << 20),
        (parse_size, "32mb", 32_000_000),
        (parse_size, "1.5GB", 1_500_000_000),
        (parse_size, "1_024 bytes", 1024),
        (parse_duration, "30s", 30),
        (parse_duration, "5 M", 300),
        (parse_duration, "500ms", 0.5),
        (parse_duration, 2, 2),
        (parse_duration, timedelta(hours=1), 3600),
        (parse_count, " 3", 3),
        (parse_bool, "Yes", True),
        (parse_bool, "OFF", False),
        (one_of("avx2", "neon"), " AVX2", "avx2"),
    ],
)
def test_values(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (parse_size, "-1"),
        (parse_size, "3 parsecs"),
        (parse_duration, "0s"),
        (parse_duration, "5 MiB"),
        (parse_duration, float("nan")),
        (parse_count, "0"),
        (parse_count, "1.5"),
        (parse_bool, "maybe"),
        (one_of("avx2"), "avx"),
    ],
)
def test_a_bad_value_is_quoted_in_its_error(parse, text):
    with pytest.raises(ValueError, match=str(text)):
        parse(text)
