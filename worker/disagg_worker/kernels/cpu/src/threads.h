// A thread pool for cores that other processes use too.
//
// Nothing is assigned to a thread: each claims items when it is running, and a job is over when its
// items are, so nobody waits for a helper that is asleep or was descheduled between claims. A
// thread with nothing to do offers its core to others for a moment, and then sleeps.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

namespace disagg {

// Lets threads wait for a condition on atomics. Ringing costs two loads while nobody sleeps.
class Bell {
 public:
  template <class Condition>
  void wait(Condition condition) {
    // Long enough to bridge the gap between two operations, which is shorter than a wake-up.
    constexpr std::chrono::microseconds kSpin{2}, kYield{100};
    const auto start = std::chrono::steady_clock::now();
    while (!condition()) {
      const auto waited = std::chrono::steady_clock::now() - start;
      if (waited > kYield || far_off_) return sleep(condition);
      if (waited > kSpin) std::this_thread::yield();
    }
  }

  // The next ring is not worth staying awake for.
  void expect_delay() { far_off_ = true; }

  void ring() {
    if (far_off_) far_off_ = false;
    if (sleepers_ == 0) return;
    { std::lock_guard lock(mutex_); }  // A sleeper is now either before its check or in its wait.
    changed_.notify_all();
  }

 private:
  template <class Condition>
  void sleep(Condition condition) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, condition);
    --sleepers_;
  }

  std::atomic<int> sleepers_{0};
  std::atomic<bool> far_off_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
};

class ThreadPool {
 public:
  // The thread that calls `run` is thread 0, so this starts one fewer. Throws if it cannot.
  void start(Index threads) {
    threads_ = threads;
    for (Index thread = 1; thread < threads; ++thread) {
      helpers_.emplace_back([this, thread] {
        while (!stopping_) {
          posted_.wait([this] { return unclaimed_ > 0 || stopping_; });
          work(thread);
        }
      });
    }
  }

  ~ThreadPool() {
    stopping_ = true;
    posted_.ring();
    for (std::thread& helper : helpers_) helper.join();
  }

  Index threads() const { return threads_; }

  // Sends the helpers to sleep until the next job.
  void rest() { posted_.expect_delay(); }

  // Calls body(begin, end, thread) on ranges that cover [0, items), of at most `max_claim` each.
  template <class Body>
  void run(Index items, Index max_claim, const Body& body) {
    if (items == 0) return;
    if (items == 1 || threads_ == 1) return body(0, items, 0);
    body_ = &body;
    call_ = [](const void* erased, Index begin, Index end, Index thread) {
      (*static_cast<const Body*>(erased))(begin, end, thread);
    };
    items_ = items;
    max_claim_ = max_claim;
    unfinished_ = items;
    unclaimed_ = items;
    posted_.ring();
    work(0);
    finished_.wait([this] { return unfinished_ == 0; });
  }

 private:
  // Claims start large, for long runs through memory, and shrink so that threads end together.
  // A claim keeps its job alive, so the job is read only after one has succeeded.
  void work(Index thread) {
    for (Index left = unclaimed_; left > 0; left = unclaimed_) {
      const Index count = std::min(ceil_div(left, 2 * threads_), max_claim_.load());
      if (!unclaimed_.compare_exchange_weak(left, left - count)) continue;
      call_(body_, items_ - left, items_ - left + count, thread);
      if ((unfinished_ -= count) == 0) finished_.ring();
    }
  }

  Index threads_ = 1;
  std::vector<std::thread> helpers_;
  Bell posted_, finished_;

  const void* body_ = nullptr;
  void (*call_)(const void*, Index, Index, Index) = nullptr;
  Index items_ = 0;
  std::atomic<Index> max_claim_{1}, unclaimed_{0}, unfinished_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace disagg
