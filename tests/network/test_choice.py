"""Which addresses the hosts take from their trials, and what they say when there are none."""

from commbackend._network.addresses import Endpoint
from commbackend._network.choice import Trials, explain
from commbackend._network.hosts import Host
from commbackend._network.options import NetworkOptions


def tried(*addresses_by_host):
    """Every endpoint has been reached, until a test says otherwise."""
    trials = Trials([[Endpoint("eth", each, 1) for each in own] for own in addresses_by_host])
    trials.failures = {endpoint: {} for own in trials.endpoints for endpoint in own}
    return trials


def error_of(trials):
    assert trials.choose(one_network=False) is None
    hosts = [Host(f"node{n}", (n,)) for n in range(len(trials.endpoints))]
    return explain(trials, hosts, "world", NetworkOptions())


def test_the_hosts_take_the_network_over_which_they_reach_the_first():
    trials = tried(["10.1.0.1", "10.2.0.1"], ["10.2.0.2", "10.1.0.2"])
    trials.sources[trials.endpoints[0][0], 1] = "10.1.0.2"
    assert [each.address for each in trials.choose(True)] == ["10.1.0.1", "10.1.0.2"]


def test_containers_with_the_same_address():
    error = error_of(tried(["172.17.0.2"], ["172.17.0.2"]))
    assert "node1 (rank 1) has only addresses that another host has too: 172.17.0.2" in str(error)
    assert "--network host" in str(error)


def test_no_address_family_in_common():
    assert "all IPv4 or all IPv6" in str(error_of(tried(["10.0.0.1"], ["fd00::2"])))


def test_one_host_of_many_is_blamed_and_the_message_stays_short():
    trials = tried(*([f"10.0.0.{n}"] for n in range(40)))
    trials.failures[trials.endpoints[7][0]] = dict.fromkeys({*range(40)} - {7}, "refused")
    error = error_of(trials)
    assert (error.ranks, len(error.links)) == ((7,), 39)
    assert str(error).splitlines()[9] == "  and 31 more"
