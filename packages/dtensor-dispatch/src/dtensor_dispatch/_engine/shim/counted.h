// What this thread's current call has been counted as. The calls that it makes on the way, such as the
// parts of a composite op, change that count instead of adding their own (base/counters.pxi).
#pragma once

#include <chrono>

#include "python.h"

namespace shim {

// A later one overrides an earlier.
enum Served {
  UNCOUNTED,
  HIT,
  RESIZED,    // a plan was fitted to new sizes, from an earlier answer of torch's
  MISS,      // torch was asked for a plan
  FALLBACK,   // the call went to torch's own path
  WITH_MODE,  // a fallback for now: a dispatch mode has the call, and may pass it back
};

struct CurrentCall {
  int depth = 0;
  Served served = UNCOUNTED;
  PyObject* counters = nullptr;  // borrowed: counters are never freed
  PyObject* reason = nullptr;    // borrowed, and only while it is WITH_MODE
  double* spent = nullptr;       // for a fallback, the seconds to add its time to, which are never freed either
  std::chrono::steady_clock::time_point since;

  void start_clock(double* total) { spent = total, since = std::chrono::steady_clock::now(); }

  C10_NOINLINE void stop_clock() {
    *std::exchange(spent, nullptr) += std::chrono::duration<double>(std::chrono::steady_clock::now() - since).count();
  }
};

inline CurrentCall* current_call() {
  static thread_local constinit CurrentCall call;
  return &call;
}

// Everything that is counted from `enter` until this is destroyed is one call.
struct OneCall {
  CurrentCall* call = nullptr;
  void enter() { ++(call = current_call())->depth; }
  ~OneCall() {
    if (call && --call->depth == 0) {
      call->served = UNCOUNTED;
      if (call->spent) {
        call->stop_clock();
      }
    }
  }
};

}  // namespace shim
