// The worker threads and their scratch memory. One kernel runs at a time, on all the threads.
//
// No task shares a sum with another, and sums are cut by shape alone, so results don't depend on the thread count.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "amx.h"

inline long ceil_div(long a, long b) { return (a + b - 1) / b; }
inline long round_up(long a, long b) { return ceil_div(a, b) * b; }

// A buffer that only grows. Fresh pages cost more than many kernels do, so it is kept between calls.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { release(); }

  template <class T>
  T* get(long count) {
    const size_t bytes = count * sizeof(T) + kSlack;
    if (bytes > capacity_) {
      release();
      void* fresh = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (fresh == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
      madvise(fresh, bytes, MADV_HUGEPAGE);
#endif
      data_ = fresh, capacity_ = bytes;
    }
    return static_cast<T*>(data_);
  }

 private:
  static constexpr size_t kSlack = 256;  // A row's last vector may run past its end.

  void release() {
    if (data_) munmap(data_, capacity_);
    data_ = nullptr, capacity_ = 0;
  }

  void* data_ = nullptr;
  size_t capacity_ = 0;
};

// A task may call what is otherwise a whole kernel. That then stays on the task's thread, with scratch of its own.
inline thread_local bool in_task = false;

// Hands out a set of scratch buffers in order. What an earlier Workspace on the same set gave out is overwritten.
class Workspace {
 public:
  static Workspace of_call() {
    static Scratch* shared = new Scratch[kSlots];
    static thread_local Scratch own[kSlots];
    return Workspace(in_task ? own : shared);
  }
  static Workspace of_task() {
    static thread_local Scratch slots[kSlots];
    return Workspace(slots);
  }
  template <class T>
  T* take(long count) {
    return (next_++)->get<T>(count);
  }

 private:
  static constexpr int kSlots = 16;
  explicit Workspace(Scratch* slots) : next_(slots) {}
  Scratch* next_;
};

class Pool {
 public:
  // Never destroyed: its threads outlive the interpreter's shutdown.
  static Pool& instance() {
    static Pool* pool = new Pool;
    return *pool;
  }

  std::mutex one_kernel;
  long threads = 1;

  template <class Task>
  void run(long count, const Task& task) {
    if (count <= 1 || threads == 1 || in_task) {
      for (long index = 0; index < count; ++index) task(index);
      return;
    }
    for (; started_ < threads - 1; ++started_) std::thread([this] { serve(); }).detach();
    task_ = &task;
    invoke_ = [](const void* erased, long index) { (*static_cast<const Task*>(erased))(index); };
    std::fegetenv(&environment_);
    finished_ = 0;
    ticket_ = static_cast<uint64_t>(count) << 32;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> hold(sleep_mutex_);
      wake_.notify_all();
    }
    drain(false);
    for (long spins = 0; finished_ < count; ++spins) relax(spins);
    if (failed_.exchange(false)) throw std::bad_alloc();
  }

 private:
  // Long enough to bridge XLA's own work between two kernels; waking a thread takes about as long.
  static constexpr std::chrono::microseconds kSpinTime{200};

  // A ticket holds the number of tasks in its high half, and the next one to take in its low half.
  static bool is_open(uint64_t ticket) { return static_cast<uint32_t>(ticket) < ticket >> 32; }

  static void relax(long spins) {
    if (spins > 64) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  void drain(bool is_worker) {
    while (is_open(ticket_)) {
      const uint64_t ticket = ticket_++;
      if (!is_open(ticket)) return;
      // XLA flushes denormals on its threads, and a task must round alike wherever it runs.
      if (is_worker) std::fesetenv(&environment_);
      is_worker = false;
      in_task = true;
      try {
        invoke_(task_, static_cast<uint32_t>(ticket));
      } catch (const std::bad_alloc&) {
        failed_ = true;
      }
      in_task = false;
      ++finished_;
    }
  }

  [[noreturn]] void serve() {
    const TileShapes tiles;
    for (;;) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      for (long spins = 0; !is_open(ticket_) && std::chrono::steady_clock::now() < deadline; ++spins) relax(spins);
      if (!is_open(ticket_)) {
        std::unique_lock<std::mutex> hold(sleep_mutex_);
        ++sleepers_;
        wake_.wait(hold, [this] { return is_open(ticket_); });
        --sleepers_;
      }
      drain(true);
    }
  }

  const void* task_ = nullptr;
  void (*invoke_)(const void*, long) = nullptr;
  std::fenv_t environment_;
  long started_ = 0;
  alignas(64) std::atomic<uint64_t> ticket_{0};
  alignas(64) std::atomic<long> finished_{0};
  std::atomic<long> sleepers_{0};
  std::atomic<bool> failed_{false};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

template <class Task>
void parallel_for(long count, const Task& task) {
  Pool::instance().run(count, task);
}

// Each thread takes a share of the tasks in order, and then helps with the others' shares, so that all end together.
// That gives long unbroken reads, and two threads seldom clear the same fresh page.
template <class Task>
void parallel_in_order(long count, const Task& task) {
  struct alignas(64) Share {
    std::atomic<long> taken{0};
  };
  const long threads = count < Pool::instance().threads ? count : Pool::instance().threads;
  std::vector<Share> shares(threads);
  parallel_for(threads, [&](long own) {
    for (long turn = 0; turn < threads; ++turn) {
      const long share = (own + turn) % threads, begin = count * share / threads, end = count * (share + 1) / threads;
      std::atomic<long>& taken = shares[share].taken;
      for (long index; begin + taken < end && (index = begin + taken++) < end;) task(index);
    }
  });
}

// The size of a piece of `total`: `largest`, or a multiple of `unit` that gives each thread two pieces.
inline long piece_size(long total, long largest, long unit) {
  const long even_share = total / (2 * Pool::instance().threads) / unit * unit;
  return even_share < unit ? unit : even_share < largest ? even_share : largest;
}

// Calls task(begin, end) for consecutive pieces of [0, total).
template <class Task>
void parallel_ranges(long total, long piece, const Task& task) {
  parallel_in_order(ceil_div(total, piece), [&](long index) {
    const long begin = index * piece;
    task(begin, begin + piece < total ? begin + piece : total);
  });
}
