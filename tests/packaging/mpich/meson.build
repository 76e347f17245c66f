project('parent', 'cpp', default_options: ['cpp_std=c++17', 'debug=false'])

own_mpi = []
if get_option('own_mpi') != ''
  own_mpi = dependency('mpich', method: 'pkg-config')
  meson.override_dependency(get_option('own_mpi'), own_mpi)
endif
subproject('lockstep', default_options: 'cuda=disabled')
executable('with_mpi', 'with_mpi.cpp', dependencies: [dependency('lockstep-mpi'), own_mpi])
