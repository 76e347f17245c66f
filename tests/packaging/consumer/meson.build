project('consumer', 'cpp', default_options: ['cpp_std=c++17', 'debug=false'])

executable('with_lockstep', 'with_lockstep.cpp', 'with_headers.cpp', dependencies: dependency('lockstep'))
foreach part : ['checkpoint', 'mpi', 'ucx', 'cuda']
  part_dep = dependency('lockstep-' + part, required: false)
  if part_dep.found()
    executable('with_' + part, 'with_' + part + '.cpp', 'with_headers.cpp', dependencies: part_dep)
  endif
endforeach

# Separate compilation. These are built only on request.
executable('consumer', 'main.cpp', 'with_compiled.cpp', dependencies: dependency('lockstep-compiled'), build_by_default: false)
foreach part : ['checkpoint', 'mpi', 'ucx']
  part_dep = dependency('lockstep-' + part + '-compiled', required: false)
  if part_dep.found()
    executable(part, part + '.cpp', 'with_compiled.cpp', dependencies: part_dep, build_by_default: false)
  endif
endforeach
