// Runs greedy steps of a batch on llama.cpp, behind an interface that ctypes can call.
#include <cstdio>
#include <vector>

#include "ggml-cpu.h"
#include "llama.h"

static void start() {
  llama_log_set([](ggml_log_level level, const char* text, void*) {
    if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
  }, nullptr);
  llama_backend_init();
}

// As llama-quantize does. Zero means success.
extern "C" int shim_quantize_q4_0(const char* from, const char* to) {
  start();
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = LLAMA_FTYPE_MOSTLY_Q4_0;
  return llama_model_quantize(from, to, &params);
}

extern "C" llama_context* shim_open(const char* file, int threads, int sequences, int tokens_each,
                                    bool flash_attention) {
  start();
  static llama_model* model = llama_model_load_from_file(file, llama_model_default_params());
  if (!model) return nullptr;
  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = sequences * tokens_each;
  params.n_seq_max = sequences;
  params.n_threads = params.n_threads_batch = threads;
  params.flash_attn_type =
      flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, params);
  // As in llama-bench, the pool outlives each step.
  ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
  if (context) llama_attach_threadpool(context, ggml_threadpool_new(&pool), nullptr);
  return context;
}

// Puts `length` tokens at `start` in each sequence, and picks the next of each. Zero means success.
extern "C" int shim_step(llama_context* context, llama_token* tokens, int sequences, int length,
                         int start, llama_token* next) {
  const llama_memory_t memory = llama_get_memory(context);
  if (llama_memory_seq_pos_max(memory, 0) >= start) llama_memory_seq_rm(memory, -1, start, -1);
  const int rows = sequences * length;
  std::vector<llama_pos> positions(rows);
  std::vector<llama_seq_id> ids(rows), id_counts(rows, 1);
  std::vector<llama_seq_id*> id_lists(rows);
  std::vector<int8_t> wanted(rows);
  for (int row = 0; row < rows; ++row) {
    positions[row] = start + row % length;
    ids[row] = row / length;
    id_lists[row] = &ids[row];
    wanted[row] = row % length == length - 1;
  }
  const llama_batch batch{rows,           tokens,          nullptr,      positions.data(),
                          id_counts.data(), id_lists.data(), wanted.data()};
  if (const int status = llama_decode(context, batch)) return status;
  static llama_sampler* greedy = llama_sampler_init_greedy();
  for (int i = 0; i < sequences; ++i) {
    next[i] = llama_sampler_sample(greedy, context, (i + 1) * length - 1);
  }
  return 0;
}
