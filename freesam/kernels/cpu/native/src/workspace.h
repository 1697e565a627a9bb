// The library allocates nothing: its caller asks how many bytes a call needs, and passes them in.
#pragma once

#include "simd.h"

namespace freesam {

// Allocates from a workspace. With a null base it only measures the size.
struct Arena {
  char* base;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* part = base ? reinterpret_cast<T*>(base + used) : nullptr;
    used += round_up(count * sizeof(T), 64);
    return part;
  }
};

}  // namespace freesam
