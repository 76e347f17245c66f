#pragma once

namespace test {

#if defined(__SANITIZE_THREAD__)
inline constexpr bool races_are_fatal = true;
#elif defined(__has_feature)
inline constexpr bool races_are_fatal = __has_feature(thread_sanitizer) != 0;
#else
inline constexpr bool races_are_fatal = false;
#endif

/// ThreadSanitizer has a thread that wakes by itself, so under it every deadlock is left to the timeout.
inline constexpr bool deadlocks_wait_for_timeout = races_are_fatal;

}  // namespace test
