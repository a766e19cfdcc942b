// A thread pool for cores that other processes use too.
//
// Each thread has a share of a job, which it claims from the front, so that it runs through memory
// in order. Then it claims from the back of the others'. A job is over when its items are, so
// nobody waits for a helper that is asleep or was descheduled between claims. An idle thread
// fetches the weights that it will need next, offers its core to others for a moment, and sleeps.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <limits>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

namespace disagg {

// Lets threads wait for a condition on atomics. Ringing costs two loads while nobody sleeps.
class Bell {
 public:
  // `chore` does a little useful work, or returns false.
  template <class Condition, class Chore>
  void wait(Condition condition, Chore chore) {
    // Long enough to bridge the gap between two operations, which is shorter than a wake-up.
    constexpr std::chrono::microseconds kSpin{2}, kYield{100};
    const auto start = std::chrono::steady_clock::now();
    while (!condition()) {
      if (chore()) continue;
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

// Weights that a later job reads, a panel for each of its items.
struct Stream {
  const char* data;
  Index panels, panel_bytes;
};

// A claim is a multiple of `step` items where that many are left, and has no more than `most`.
struct Claims {
  Index step, most;
};

// The most threads that a pool of this process puts on a job. It may change in mid-step.
inline std::atomic<Index> thread_limit{std::numeric_limits<Index>::max()};

class ThreadPool {
 public:
  // The thread that calls `run` is thread 0, so this starts one fewer. Throws if it cannot.
  void start(Index threads) {
    active_ = threads_ = threads;
    shares_ = std::vector<Share>(threads);
    for (Index thread = 1; thread < threads; ++thread) {
      helpers_.emplace_back([this, thread] {
        for (Index seen = 0; !stopping_;) {
          wait(posted_, thread, [&] { return jobs_ != seen || stopping_; });
          seen = jobs_;
          if (thread < active_) {
            work(thread);
          } else {
            recalled_.wait([&] { return thread < active_ || stopping_; }, [] { return false; });
          }
        }
      });
    }
  }

  ~ThreadPool() {
    stopping_ = true;
    posted_.ring();
    recalled_.ring();
    for (std::thread& helper : helpers_) helper.join();
  }

  Index threads() const { return threads_; }

  // Sends the helpers to sleep until the next job.
  void rest() { posted_.expect_delay(); }

  // The stream may be null, and must outlive the pool.
  void announce(const Stream* upcoming) { upcoming_.store(upcoming, std::memory_order_release); }

  // Calls body(begin, end, thread) on ranges that cover [0, items).
  template <class Body>
  void run(Index items, Claims claims, const Body& body) {
    if (items == 0) return;
    const Index active = std::min(threads_, thread_limit.load(std::memory_order_relaxed));
    if (active != active_) {
      active_ = active;
      recalled_.ring();
    }
    if (items == 1 || active == 1) return body(0, items, 0);
    body_ = &body;
    call_ = [](const void* erased, Index begin, Index end, Index thread) {
      (*static_cast<const Body*>(erased))(begin, end, thread);
    };
    step_.store(claims.step, std::memory_order_relaxed);
    most_.store(claims.most, std::memory_order_relaxed);
    unfinished_.store(items, std::memory_order_relaxed);
    for (Index thread = 0; thread < active; ++thread) {
      const Range range{share_start(items, thread), share_start(items, thread + 1)};
      shares_[thread].unclaimed.store(range, std::memory_order_release);
    }
    ++jobs_;
    posted_.ring();
    work(0);
    wait(finished_, 0, [this] { return unfinished_ == 0; });
  }

 private:
  struct alignas(8) Range {
    Word begin, end;
  };

  struct alignas(2 * kCacheLineBytes) Share {  // Processors fetch lines in pairs.
    std::atomic<Range> unclaimed{Range{}};
    alignas(kCacheLineBytes) const Stream* fetching = nullptr;
    Index fetched_bytes = 0;
  };

  Word share_start(Index items, Index thread) const {
    return std::min(items, ceil_div(items * thread, active_.load(std::memory_order_relaxed)));
  }

  // Claims start large and shrink, so that threads end together. A claim keeps its job alive, so
  // the job is read only after one has succeeded.
  void work(Index thread) {
    for (Index i = 0, owner = thread; i < threads_; ++i, owner = (owner + 1) % threads_) {
      std::atomic<Range>& unclaimed = shares_[owner].unclaimed;
      for (Range left = unclaimed; left.begin != left.end; left = unclaimed) {
        const Word size = left.end - left.begin, step = step_;
        const Word count = std::min<Index>({size, most_, std::max(step, size / 2 / step * step)});
        const Word cut = owner == thread ? left.begin + count : left.end - count;
        Range claim{left.begin, cut}, rest{cut, left.end};
        if (owner != thread) std::swap(claim, rest);
        if (!unclaimed.compare_exchange_weak(left, rest)) continue;
        call_(body_, claim.begin, claim.end, thread);
        if ((unfinished_ -= count) == 0) finished_.ring();
      }
    }
  }

  template <class Condition>
  void wait(Bell& bell, Index thread, Condition condition) {
    bell.wait(condition, [&] { return fetch_ahead(thread); });
  }

  // Keeps memory busy between jobs, with the first panels of the thread's share of the next stream.
  bool fetch_ahead(Index thread) {
    constexpr Index kPanels = 4, kMostBytes = 48 << 10, kBytesAtOnce = 4 * kCacheLineBytes;
    const Stream* const stream = upcoming_;
    Share& own = shares_[thread];
    if (std::exchange(own.fetching, stream) != stream) own.fetched_bytes = 0;
    if (!stream || own.fetched_bytes >= std::min(stream->panel_bytes, kMostBytes)) return false;
    const Index first = share_start(stream->panels, thread);
    const Index end = std::min<Index>(first + kPanels, share_start(stream->panels, thread + 1));
    for (Index done = 0; done < kBytesAtOnce; done += kCacheLineBytes) {
      for (Index panel = first; panel < end; ++panel) {
        const Index offset = panel * stream->panel_bytes + own.fetched_bytes + done;
        __builtin_prefetch(stream->data + offset, 0, 2);
      }
    }
    own.fetched_bytes += kBytesAtOnce;
    return true;
  }

  Index threads_ = 1;
  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  std::atomic<Index> active_{1};
  Bell posted_, finished_, recalled_;

  alignas(kCacheLineBytes) const void* body_ = nullptr;
  void (*call_)(const void*, Index, Index, Index) = nullptr;
  std::atomic<Index> step_{1}, most_{1}, jobs_{0};
  std::atomic<const Stream*> upcoming_{nullptr};
  std::atomic<bool> stopping_{false};
  alignas(kCacheLineBytes) std::atomic<Index> unfinished_{0};
};

}  // namespace disagg
