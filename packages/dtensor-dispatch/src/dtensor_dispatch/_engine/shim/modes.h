// Who may be looking at the ops of this thread.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <optional>

namespace shim {

using Modes = c10::impl::TorchDispatchModeTLS;

constexpr c10::DispatchKeySet above_python =
    c10::DispatchKeySet(c10::DispatchKeySet::FULL) ^
    (c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python) |
     c10::DispatchKeySet(c10::DispatchKey::Python));

// Dispatch modes, tracers and torch.func all work by adding a key to the thread's dispatch state. Keys
// below Python's do not count: fake tensors can leave one behind for good.
inline bool has_watching_key(c10::DispatchKeySet more) {
  constexpr auto watching = above_python | c10::DispatchKeySet(c10::DispatchKey::PythonDispatcher);
  constexpr c10::DispatchKeySet harmless({c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::PythonTLSSnapshot});
  const uint64_t mask = (watching | more).raw_repr() & ~harmless.raw_repr() & ~c10::full_backend_mask;
  return (c10::impl::tls_local_dispatch_key_set().included_.raw_repr() & mask) != 0;
}

inline int64_t mode_count() { return Modes::stack_len(); }

inline bool observed() { return has_watching_key(c10::DispatchKeySet(c10::DispatchKey::Python)) || mode_count() > 0; }

// Observed by anything but the modes that users write.
inline bool traced() {
  using Kind = c10::impl::TorchDispatchModeKey;
  return has_watching_key({}) || Modes::get_mode(Kind::FAKE) || Modes::get_mode(Kind::PROXY) ||
         Modes::get_mode(Kind::FUNCTIONAL);
}

inline int64_t excluded_keys() { return c10::impl::tls_local_dispatch_key_set().excluded_.raw_repr(); }

inline bool is_profiling() { return at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value(); }

// Borrowed: the Recorder that this thread's ops go to, or null.
inline PyObject*& current_recorder() {
  static thread_local constinit PyObject* recorder = nullptr;
  return recorder;
}

// Entered after its declaration, as Cython requires.
struct WithoutModes {
  std::optional<Modes> kept;
  void enter() {
    if (mode_count() > 0) {
      kept = Modes::get_state();
      Modes::set_state({});
    }
  }
  ~WithoutModes() {
    if (kept) {
      Modes::set_state(std::move(*kept));
    }
  }
};

struct WithoutGrad {
  std::optional<c10::AutoGradMode> guard;
  void enter() { guard.emplace(false); }
};

}  // namespace shim
