// Compiles only if the package asks for separate compilation.
#ifndef LOCKSTEP_SEPARATE_COMPILATION
#error "the package gives the wrong flags"
#endif
