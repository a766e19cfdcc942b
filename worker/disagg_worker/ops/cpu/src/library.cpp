// The library's C interface, beside the operations that each header exports. It is built once for
// each instruction set; native.py loads one.
#include "attention.h"
#include "bounds.h"
#include "compressed.h"
#include "experts.h"
#include "lora.h"
#include "recurrent.h"
#include "rope.h"
#include "sparse_mla.h"

using namespace disagg;

// Whether this CPU and its operating system can run a path. Ask the portable build.
EXPORT bool disagg_supports(const char* path) {
#if defined(__x86_64__)
  // Every processor with these two has F16C, which not every compiler can ask for.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512f = avx2 && __builtin_cpu_supports("avx512f") &&
                       __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                       __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512f && __builtin_cpu_supports("avx512vnni");
  const bool bf16 =
      vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
  if (std::strcmp(path, "avx2") == 0) return avx2;
  if (std::strcmp(path, "avx512f") == 0) return avx512f;
  if (std::strcmp(path, "avx512vnni") == 0) return vnni;
  if (std::strcmp(path, "avx512") == 0) return bf16;
#endif
  return std::strcmp(path, "portable") == 0;
}

// Of each of the matrix's weights.
EXPORT Index disagg_packed_bytes(const Matrix* matrix) { return matrix->weight_bytes(); }

EXPORT void disagg_pack(const Matrix* matrix, Index weight, const Source* gate, const Source* up) {
  pack(*matrix, weight, *gate, *up);
}

// Null if the threads cannot be had.
EXPORT Program* disagg_create(Index threads) {
  try {
    return new Program(threads);
  } catch (const std::exception&) {
    return nullptr;
  }
}

EXPORT void disagg_limit_threads(Index threads) { thread_limit = std::max<Index>(1, threads); }

EXPORT void disagg_destroy(Program* program) { delete program; }

// Sets `problem`, and runs nothing, if the batch is not valid.
EXPORT Status disagg_run(Program* program, const Batch* batch, const char** problem) {
  *problem = program->check(*batch);
  return *problem ? kOk : guarded([&] { program->run(*batch); });
}
