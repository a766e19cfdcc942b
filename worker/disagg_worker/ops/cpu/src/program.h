// A recorded forward pass. It checks each batch first, so that no operation leaves its memory.
//
// An operation is a plain struct with `void operator()(const Step&) const`, or with
// `const char* check(const Batch&) const`, which says what is wrong with a batch, or with both.
// One that reads weights whatever the batch names them with `Stream stream() const`.
#pragma once

#include <deque>
#include <functional>

#include "step.h"

namespace disagg {

template <class Operation, class = void>
constexpr bool kChecks = false;
template <class Operation>
constexpr bool kChecks<Operation, std::void_t<decltype(&Operation::check)>> = true;

template <class Operation, class = void>
constexpr bool kStreams = false;
template <class Operation>
constexpr bool kStreams<Operation, std::void_t<decltype(&Operation::stream)>> = true;

class Program {
 public:
  explicit Program(Index threads) { pool_.start(threads); }

  template <class Operation>
  void add(const Operation& operation) {
    if constexpr (kChecks<Operation>) {
      checks_.emplace_back([operation](const Batch& batch) { return operation.check(batch); });
    }
    if constexpr (kStreams<Operation>) {
      upcoming_.resize(operations_.size(), &streams_.emplace_back(operation.stream()));
    }
    if constexpr (std::is_invocable_v<Operation, const Step&>) operations_.emplace_back(operation);
  }

  // Each check may rely on those before it.
  const char* check(const Batch& batch) const {
    for (const auto& check : checks_) {
      if (const char* problem = check(batch)) return problem;
    }
    return nullptr;
  }

  void run(const Batch& batch) {
    const Step step{batch, pool_, scratch_, tiles_};
    for (std::size_t i = 0; i < operations_.size(); ++i) {
      pool_.announce(i < upcoming_.size() ? upcoming_[i] : nullptr);
      operations_[i](step);
    }
  }

 private:
  std::vector<std::function<const char*(const Batch&)>> checks_;
  std::vector<std::function<void(const Step&)>> operations_;
  std::deque<Stream> streams_;
  std::vector<const Stream*> upcoming_;  // For each operation, the first of those after it.
  Scratch scratch_, tiles_;
  ThreadPool pool_;
};

enum Status : int { kOk, kOutOfMemory, kCallFailed, kOtherVersion };

struct CallFailed {};

// Exceptions must not cross into the caller.
template <class Action>
Status guarded(Action action) {
  try {
    action();
    return kOk;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  } catch (const CallFailed&) {
    return kCallFailed;
  }
}

#define EXPORT extern "C" __attribute__((visibility("default")))

// Lets Python record the ctypes Structure of the same name.
#define EXPORT_OPERATION(Name)                                                                   \
  EXPORT disagg::Status disagg_add_##Name(disagg::Program* program, const Name* operation,       \
                                          disagg::Index size_bytes) {                            \
    if (size_bytes != sizeof(Name)) return disagg::kOtherVersion;                                \
    return disagg::guarded([&] { program->add(*operation); });                                   \
  }

// Hands the pass to Python, which may wait there for other ranks.
struct Call {
  bool (*function)();  // False ends the pass.

  void operator()(const Step& step) const {
    step.pool.rest();
    if (!function()) throw CallFailed{};
  }
};
EXPORT_OPERATION(Call)

}  // namespace disagg
