project('consumer', 'cpp', default_options: ['cpp_std=c++17', 'debug=false'])

executable('consumer', 'main.cpp', dependencies: dependency('lockstep'))

foreach part : ['mpi', 'cuda']
  part_dep = dependency('lockstep-' + part, required: false)
  if part_dep.found()
    executable('with_' + part, 'with_' + part + '.cpp', dependencies: part_dep)
  endif
endforeach
