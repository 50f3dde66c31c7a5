// Runs a plan through MSCCL++'s executor, for benchmarks/baseline.py. Each rank is a thread of this process.
#include <mscclpp/executor.hpp>

#include <cstdio>

struct Rank {
  int number;
  mscclpp::ExecutionPlan plan;
  mscclpp::Executor executor;
};

template <class Work>
int reporting_errors(Work work) {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    fprintf(stderr, "MSCCL++: %s\n", error.what());
    return 1;
  }
}

extern "C" size_t unique_id_bytes() { return sizeof(mscclpp::UniqueId); }

extern "C" int create_unique_id(mscclpp::UniqueId* id) {
  return reporting_errors([&] { *id = mscclpp::TcpBootstrap::createUniqueId(); });
}

extern "C" int join(mscclpp::UniqueId* id, size_t rank, size_t ranks, const char* plan, Rank** joined) {
  return reporting_errors([&] {
    auto bootstrap = std::make_shared<mscclpp::TcpBootstrap>(rank, ranks);
    bootstrap->initialize(*id);
    *joined = new Rank{int(rank), {plan, int(rank)}, {std::make_shared<mscclpp::Communicator>(bootstrap)}};
  });
}

extern "C" int execute(Rank* rank, void* send, void* recv, size_t send_bytes, size_t recv_bytes, cudaStream_t stream) {
  return reporting_errors([&] {
    rank->executor.execute(rank->number, send, recv, send_bytes, recv_bytes, mscclpp::DataType::FLOAT16, rank->plan,
                           stream, mscclpp::PacketType::LL16);
  });
}

extern "C" int leave(Rank* rank) {
  return reporting_errors([&] { delete rank; });
}
