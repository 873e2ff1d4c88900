// Noticing SIGTERM without a Python handler, which the program could see, and which would not run while the main
// thread waits in a collective.
#pragma once

#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <thread>

namespace shim {

inline sem_t terminated;
inline pid_t watched_process = 0;

// The action is the default again by now, so the next SIGTERM ends the process.
inline void on_termination(int) {
  if (getpid() == watched_process) {
    sem_post(&terminated);
  } else {
    raise(SIGTERM);  // a forked child has the handler, but no thread that waits
  }
}

// False if the program handles or ignores the signal. A handler that it installs later replaces ours.
inline bool watch_for_termination() {
  struct sigaction action {};
  if (sigaction(SIGTERM, nullptr, &action) || action.sa_handler != SIG_DFL || sem_init(&terminated, 0, 0)) {
    return false;
  }
  watched_process = getpid();
  action.sa_handler = on_termination;
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  return sigaction(SIGTERM, &action, nullptr) == 0;
}

// The process ends soon after this returns, even if the caller never gets the GIL, or blocks as it prints.
inline void wait_for_termination(int seconds_left) {
  while (sem_wait(&terminated)) {
  }
  std::thread([seconds_left] {
    std::this_thread::sleep_for(std::chrono::seconds(seconds_left));
    kill(getpid(), SIGTERM);
  }).detach();
}

}  // namespace shim
