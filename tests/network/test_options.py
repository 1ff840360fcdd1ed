"""The options `interface`, `ports` and `patience`, on one host."""

import pytest
from store_backend import Minimal

import commbackend as cb
from commbackend._setup.selection import check_spec


@pytest.mark.parametrize("text", ["24000-24063", " 24000 - 24063", "24000:24063", "24000..24063"])
def test_ranges_as_people_write_them(text):
    assert check_spec(f"auto(ports={text})") == {"ports": range(24000, 24064)}


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("ports=24063-24000", "like 24000-24063"),
        ("ports=0-10", "like 24000-24063"),
        ("ports=60000-70000", "like 24000-24063"),
        ("patience=100ms", "from 2s to 24h"),
        ("interface=+", "such as eth0"),
    ],
)
def test_a_wrong_value_is_named(option, cause):
    with pytest.raises(cb.ConfigError, match=cause):
        check_spec(f"gloo({option})")


class WithItsOwnPorts(Minimal):
    option_parsers = {"ports": int}  # noqa: RUF012


def test_who_takes_the_options(processes):
    def rank():
        cb.register_backend("own", WithItsOwnPorts)
        assert cb.init("own(ports=2)").options == {"ports": 2}
        assert cb.new_group(backend="auto(ports=24000-24063)").get_backend() == "shm"
        for spec, cause in {
            "gloo(ports=24000-24063)": "gloo cannot keep to ports=",
            "compress(inner=gloo, ports=24000-24063)": "gloo cannot keep to ports=",
            "gloo(interface=lo0)": "interface= on .*unknown interface 'lo0'. Did you mean 'lo'",
        }.items():
            with pytest.raises(cb.BackendUnavailableError, match=cause):
                cb.new_group(backend=spec)

    assert [outcome.traceback for outcome in processes(rank, 2)] == ["", ""]
