// Launches vLLM's and TensorRT-LLM's float16 allreduce kernels from FlashInfer's headers, for benchmarks/peers.py.
// Each function only enqueues one rank's kernel, and returns CUDA's status. All memory is the caller's.
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#include <flashinfer/comm/vllm_custom_all_reduce.cuh>

namespace trtllm = flashinfer::trtllm_allreduce_fusion;

constexpr int VLLM_THREADS = 512;  // its own default
constexpr int TRTLLM_ROW = 4096;   // elements: a model's hidden size

template <class Launch>
int with_ranks(int ranks, Launch launch) {
  if (ranks == 2) return launch(std::integral_constant<int, 2>());
  if (ranks == 4) return launch(std::integral_constant<int, 4>());
  if (ranks == 8) return launch(std::integral_constant<int, 8>());
  return cudaErrorInvalidValue;
}

extern "C" size_t vllm_signal_bytes() { return sizeof(vllm::Signal); }

// `inputs` is on the GPU, and `signals` on the host. Each signal block is followed by room for the message.
extern "C" int vllm_allreduce(size_t stages, size_t most_blocks, size_t rank, size_t ranks, size_t bytes,
                              vllm::RankData* inputs, vllm::Signal** signals, half* output, cudaStream_t stream) {
  vllm::RankSignals all;
  std::copy_n(signals, ranks, all.signals);
  int vectors = bytes / 16, blocks = std::min<int>(most_blocks, (vectors + VLLM_THREADS - 1) / VLLM_THREADS);
  return with_ranks(ranks, [&](auto n) {
    constexpr int N = decltype(n)::value;
    auto kernel = stages == 1 ? vllm::cross_device_reduce_1stage<half, N> : vllm::cross_device_reduce_2stage<half, N>;
    kernel<<<blocks, VLLM_THREADS, 0, stream>>>(inputs, all, signals[rank], output, rank, vectors);
    return cudaGetLastError();
  });
}

extern "C" int trtllm_allreduce(size_t dependent_launch, size_t rank, size_t ranks, size_t bytes, void** workspace,
                                half* input, half* output, cudaStream_t stream) {
  trtllm::AllReduceFusionParams<half> call{};
  call.nranks = ranks, call.rank = rank, call.size = bytes / sizeof(half), call.hidden_dim = TRTLLM_ROW;
  call.workspace = workspace, call.allreduce_in = input, call.allreduce_out = output;
  call.use_oneshot = true, call.stream = stream, call.pattern = trtllm::AllReduceFusionPattern::kAllReduce;
  return with_ranks(ranks, [&](auto n) {
    constexpr auto plain = trtllm::AllReduceFusionPattern::kAllReduce;
    return trtllm::allreduce_fusion_kernel_launcher<plain, half, decltype(n)::value, false>(call, dependent_launch);
  });
}
