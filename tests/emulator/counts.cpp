// Counts what a GPU's memory would see of a launch, from the loads and stores of its kernel.
//
// With EMULATOR_COUNTS=1, g++ reports each access to here. The lanes of a warp that come to one
// instruction for the nth time make one request. Copies and loads that PTX does itself are not seen
// in shared memory.
#include <algorithm>
#include <set>
#include <string>
#include <tuple>

#include "multiprocessor.h"

namespace emulator {

namespace {

constexpr size_t kSector = 32, kBanks = 32, kWord = 4;

struct Request {
  bool is_shared;
  std::set<size_t> parts;  // Words of shared memory, or else sectors.
};

struct Tally {
  std::set<size_t> read;
  std::map<std::pair<const void*, const Fiber*>, unsigned> visits;
  std::map<std::tuple<const void*, unsigned, unsigned>, Request> requests;
  std::map<const Fiber*, size_t> loads;
};

std::map<const Block*, Tally>& tallies = *new std::map<const Block*, Tally>;
size_t sectors_read, sectors_written, passes, conflicts, most_loads;

}  // namespace

void count_access(const void* start, size_t bytes, bool is_store, const void* instruction) {
  const bool is_shared = size_t(static_cast<const char*>(start) - block->shared) < running->shared_bytes;
  if (!is_shared && !running->is_global(start, bytes)) return;
  Tally& own = tallies[block];
  own.loads[fiber] += !is_store;
  std::set<size_t>* parts = &own.read;
  if (is_shared || is_store) {
    const unsigned warp = (fiber - block->fibers) / kWarp, visit = own.visits[{instruction, fiber}]++;
    Request& request = own.requests[{instruction, warp, visit}];
    request.is_shared = is_shared, parts = &request.parts;
  }
  const size_t unit = is_shared ? kWord : kSector;
  for (size_t i = size_t(start) / unit; i <= (size_t(start) + bytes - 1) / unit; ++i) parts->insert(i);
}

// L1 keeps whatever a block has read. Each store goes on to L2.
void count_finished_blocks() {
  for (const auto& [_, own] : tallies) {
    sectors_read += own.read.size();
    for (const auto& [_, count] : own.loads) most_loads = std::max(most_loads, count);
    for (const auto& [_, request] : own.requests) {
      size_t in_bank[kBanks] = {};
      for (size_t word : request.parts) ++in_bank[word % kBanks];
      const size_t needed = *std::max_element(in_bank, in_bank + kBanks);
      if (!request.is_shared) sectors_written += request.parts.size();
      else passes += needed, conflicts += needed - (request.parts.size() + kBanks - 1) / kBanks;
    }
  }
  tallies.clear();
}

std::string take_counts() {
  std::string line = "counts";
  for (size_t* each : {&sectors_read, &sectors_written, &passes, &conflicts, &most_loads})
    line += " " + std::to_string(std::exchange(*each, 0));
  return line;
}

}  // namespace emulator
