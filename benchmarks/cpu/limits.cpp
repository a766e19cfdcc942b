// Prints what THREADS threads can do in a second, each the best of many passes: bytes read from
// memory, and multiply-adds of floats and of bytes, by the quickest instructions of this processor.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

constexpr std::size_t kBytes = 512 << 20, kLineBytes = 64, kPasses = 16;
volatile std::uint64_t sink;

// One load brings in a whole cache line. Processors differ in the pattern that suits them best.
void read(const char* data, std::size_t bytes, std::size_t streams, std::size_t lead_bytes) {
  const std::size_t length = bytes / streams / kLineBytes * kLineBytes;
  std::uint64_t sum = 0;
  for (std::size_t offset = 0; offset < length; offset += kLineBytes) {
    for (std::size_t i = 0; i < streams; ++i) {
      __builtin_prefetch(data + i * length + offset + lead_bytes);
      sum += data[i * length + offset];
    }
  }
  sink = sum;
}

#if defined(__AVX512F__)
constexpr std::size_t kLanes = 16;
#elif defined(__AVX2__)
constexpr std::size_t kLanes = 8;
#else
#error "the arithmetic limit is measured only on x86-64 with AVX2"
#endif
typedef float Vector __attribute__((vector_size(4 * kLanes)));
constexpr std::size_t kSums = 14, kRounds = 1 << 20;

// Runs an instruction on enough sums to hide its latency. Each lane takes `products` products.
#define ARITHMETIC(instruction, products)                                              \
  best_rate(threads, double(threads) * kRounds * kSums * kLanes * products, [](auto, auto) { \
    Vector sums[kSums] = {}, operand = 1.5f - Vector{};                                \
    for (std::size_t round = 0; round < kRounds; ++round) {                            \
      _Pragma("GCC unroll 16") for (Vector& sum : sums) {                              \
        asm volatile(instruction " %1, %1, %0" : "+x"(sum) : "x"(operand));            \
      }                                                                                \
    }                                                                                  \
  })

template <class Body>
double best_rate(std::size_t threads, double amount, Body body) {
  double best = 0;
  for (std::size_t pass = 0; pass < kPasses; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (std::size_t i = 0; i < threads; ++i) running.emplace_back(body, i, pass);
    for (std::thread& thread : running) thread.join();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, amount / elapsed.count());
  }
  return best;
}

int main(int, char** arguments) {
  const std::size_t threads = std::atoi(arguments[1]), share = kBytes / threads;
  char* data = static_cast<char*>(std::aligned_alloc(2 << 20, kBytes));
#ifdef MADV_HUGEPAGE
  madvise(data, kBytes, MADV_HUGEPAGE);
#endif
  std::memset(data, 1, kBytes);
  const double memory = best_rate(threads, kBytes, [=](std::size_t thread, std::size_t pass) {
    read(data + thread * share, share, 1 << pass % 4, 256 << pass / 4);
  });
  double floats = ARITHMETIC("vfmadd231ps", 1);
#if defined(__AVX512BF16__)
  floats = std::max(floats, ARITHMETIC("vdpbf16ps", 2));
#endif
#if defined(__AVX512VNNI__)
  const double bytes = ARITHMETIC("vpdpbusd", 4);
#else
  const double bytes = ARITHMETIC("vpmaddubsw", 2);  // Four products take it and one to add them.
#endif
  std::printf("%.0f %.0f %.0f\n", memory, floats, bytes);
}
