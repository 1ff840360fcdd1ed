#include "hybrid/components.h"

namespace commbackend::hybrid {
namespace {

// Its tokens are derived from the network's and from `number`, so the ranks need exchange nothing.
std::unique_ptr<ucx::UcxTransport> subgroup(ucx::UcxTransport& network,
                                            const std::vector<int>& ranks, int number) {
  const ucx::Config& all = network.config();
  ucx::Config config = all;
  config.rank = std::ranges::find(ranks, all.rank) - ranks.begin();
  config.tuning = ucx::Tuning::for_size(ranks.size());
  config.global_ranks.clear();
  config.members.clear();
  for (const int rank : ranks) {
    config.global_ranks.push_back(all.global_ranks[rank]);
    config.members.push_back(all.members[rank]);
    config.members.back().token = mix(all.members[rank].token, number);
  }
  return std::make_unique<ucx::UcxTransport>(network.worker(), std::move(config));
}

}  // namespace

Components::Components(shm::ShmTransport& host, ucx::UcxTransport& network, const Hosts& hosts)
    : host(host), network(network) {
  if (network.config().size() != hosts.ranks() ||
      host.config().size() != std::ssize(hosts.neighbours()) ||
      host.config().rank != hosts.own_position()) {
    throw std::invalid_argument("the transports do not fit the hosts");
  }
  direct = subgroup(network, hosts.everyone(), hosts.rails());
  for (int rail = 0; rail < hosts.rails(); ++rail) {
    if (hosts.carries(rail)) rails.push_back({rail, subgroup(network, hosts.carriers(rail), rail)});
  }
}

}  // namespace commbackend::hybrid
