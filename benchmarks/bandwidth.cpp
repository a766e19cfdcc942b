// Prints how many bytes a second THREADS threads can read from memory: the best of many passes.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

constexpr std::size_t kBytes = 512 << 20, kLineBytes = 64;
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

int main(int, char** arguments) {
  const std::size_t threads = std::atoi(arguments[1]), share = kBytes / threads;
  char* data = static_cast<char*>(std::aligned_alloc(2 << 20, kBytes));
#ifdef MADV_HUGEPAGE
  madvise(data, kBytes, MADV_HUGEPAGE);
#endif
  std::memset(data, 1, kBytes);
  double best = 0;
  for (std::size_t pass = 0; pass < 16; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> readers;
    for (std::size_t i = 0; i < threads; ++i) {
      readers.emplace_back(read, data + i * share, share, 1 << pass % 4, 256 << pass / 4);
    }
    for (std::thread& reader : readers) reader.join();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, kBytes / elapsed.count());
  }
  std::printf("%.0f\n", best);
}
