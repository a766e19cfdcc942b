// The library's C interface. It is built once for each instruction set; native.py loads one.
#include "program.h"

using namespace disagg;

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

enum Status : int { kOk, kOutOfMemory };

// Exceptions must not cross into the caller, and allocation is all that can throw.
template <class Action>
Status guarded(Action action) {
  try {
    action();
    return kOk;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

}  // namespace

// Whether this CPU and its operating system can run a path. Ask the portable build.
EXPORT bool disagg_supports(const char* path) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (std::strcmp(path, "avx2") == 0) return avx2;
  if (std::strcmp(path, "avx512") == 0) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512bf16");
  }
#endif
  return std::strcmp(path, "portable") == 0;
}

EXPORT Index disagg_max_head_dim() { return kMaxHeadDim; }

EXPORT Index disagg_packed_bytes(const Matrix* matrix) {
  return panels_of(*matrix) * steps_of(*matrix) * kStepBytes;
}

EXPORT void disagg_pack(const Matrix* matrix, const Word* weight, const Word* up) {
  pack(*matrix, weight, up);
}

// Null if the threads or their memory cannot be had.
EXPORT Program* disagg_create(Index threads, Index max_rows, Index max_outputs) {
  try {
    return new Program(threads, max_rows, max_outputs);
  } catch (const std::exception&) {
    return nullptr;
  }
}

EXPORT void disagg_destroy(Program* program) { delete program; }

#define EXPORT_ADD(Operation)                                                         \
  EXPORT Status disagg_add_##Operation(Program* program, const Operation* operation) { \
    return guarded([&] { program->add(*operation); });                                \
  }

EXPORT_ADD(Embed)
EXPORT_ADD(RmsNorm)
EXPORT_ADD(Linear)
EXPORT_ADD(RopeAndCache)
EXPORT_ADD(Attention)
EXPORT_ADD(SelectOutputs)

// Sets `problem`, and runs nothing, if the batch is not valid.
EXPORT Status disagg_run(Program* program, const Batch* batch, const char** problem) {
  *problem = program->check(*batch);
  return *problem ? kOk : guarded([&] { program->run(*batch); });
}
