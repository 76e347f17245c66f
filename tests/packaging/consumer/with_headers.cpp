// Compiles only if the package brings the headers and C++17, and leaves the library header-only. It includes none of
// them, since each program that does takes many seconds to compile.
#if !__has_include(<lockstep/lockstep.hpp>) || __cplusplus < 201703L || defined(LOCKSTEP_SEPARATE_COMPILATION)
#error "the package gives the wrong flags"
#endif
