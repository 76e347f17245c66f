project(
  'lockstep',
  'cpp',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=1.0.0',
  default_options: [
    'cpp_std=c++17',
    'optimization=2',
    'debug=false',
    'warning_level=3',
    'werror=true',
    'unity_size=1000',
    'pkgconfig.relocatable=true',
  ],
)

fs = import('fs')
cpp = meson.get_compiler('cpp')
top_level = not meson.is_subproject()

# The library: three header-only dependencies.

lockstep_dep = declare_dependency(
  include_directories: 'include',
  link_args: '-ldl',
  dependencies: dependency('threads'),
)
meson.override_dependency('lockstep', lockstep_dep)

mpi_dep = dependency('ompi-c', 'mpich', required: false, include_type: 'system')
if not mpi_dep.found() or get_option('mpi').disabled()
  mpi_dep = dependency('mpi', language: 'cpp', required: get_option('mpi'), include_type: 'system')
endif
have_mpi = mpi_dep.found()
if have_mpi
  mpi_flags = ['-DOMPI_SKIP_MPICXX', '-DMPICH_SKIP_MPICXX']
  lockstep_mpi_dep = declare_dependency(compile_args: mpi_flags, dependencies: [lockstep_dep, mpi_dep])
  meson.override_dependency('lockstep-mpi', lockstep_mpi_dep)
endif

nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
have_cuda = false
if nvcc.found()
  cuda_root = fs.parent(fs.parent(run_command('realpath', nvcc.full_path(), check: true).stdout().strip()))
  cuda_library_dirs = [cuda_root / 'lib64', cuda_root / 'lib']
  cudart = cpp.find_library('cudart', dirs: cuda_library_dirs, required: get_option('cuda'))
  nccl = cpp.find_library('nccl', dirs: cuda_library_dirs, required: get_option('cuda'))
  have_cuda = cudart.found() and nccl.found()
endif
if have_cuda
  cuda_include_dirs = []
  foreach dir : ['include', 'include/cccl', 'targets' / host_machine.cpu_family() + '-linux/include']
    if fs.is_dir(cuda_root / dir)
      cuda_include_dirs += include_directories(cuda_root / dir, is_system: true)
    endif
  endforeach
  cuda_headers_dep = declare_dependency(include_directories: cuda_include_dirs)
  lockstep_cuda_dep = declare_dependency(dependencies: [lockstep_dep, cuda_headers_dep, cudart, nccl])
  meson.override_dependency('lockstep-cuda', lockstep_cuda_dep)
endif

if not top_level
  subdir_done()
endif

# A project that uses lockstep as a subproject reads nothing below.

# Installing.

install_subdir('include/lockstep', install_dir: get_option('includedir'))

pkgconfig = import('pkgconfig')
pkgconfig_dir = get_option('datadir') / 'pkgconfig'
pkgconfig.generate(
  name: 'lockstep',
  description: 'Data-parallel training for C++',
  extra_cflags: '-pthread',
  libraries: ['-pthread', '-ldl'],
  install_dir: pkgconfig_dir,
)
if have_mpi
  pkgconfig.generate(
    name: 'lockstep-mpi',
    description: 'The MPI transport of lockstep',
    requires: 'lockstep',
    extra_cflags: mpi_flags,
    libraries: mpi_dep,
    install_dir: pkgconfig_dir,
  )
endif
if have_cuda
  pkgconfig.generate(
    name: 'lockstep-cuda',
    description: 'The CUDA device and the NCCL transport of lockstep',
    requires: 'lockstep',
    extra_cflags: '-I' + cuda_root / 'include',
    libraries: ['-L' + cuda_root / 'lib64', '-lcudart', '-lnccl'],
    install_dir: pkgconfig_dir,
  )
endif

cmake_dir = get_option('datadir') / 'cmake' / 'lockstep'
cmake_dir_to_prefix = '${CMAKE_CURRENT_LIST_DIR}'
foreach level : cmake_dir.split('/')
  cmake_dir_to_prefix = cmake_dir_to_prefix / '..'
endforeach
configure_file(
  input: 'lockstep-config.cmake.in',
  output: 'lockstep-config.cmake',
  configuration: {'LOCKSTEP_INCLUDE_DIR': cmake_dir_to_prefix / get_option('includedir')},
  install_dir: cmake_dir,
)
configure_file(
  command: [
    'echo',
    'set(PACKAGE_VERSION @0@)'.format(meson.project_version()) + '''
if(PACKAGE_FIND_VERSION VERSION_LESS_EQUAL PACKAGE_VERSION)
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
endif()
if(PACKAGE_FIND_VERSION VERSION_EQUAL PACKAGE_VERSION)
  set(PACKAGE_VERSION_EXACT TRUE)
endif()''',
  ],
  capture: true,
  output: 'lockstep-config-version.cmake',
  install_dir: cmake_dir,
)

# Our own programs.

add_project_arguments('-Wconversion', '-Wshadow', language: 'cpp')

if have_cuda
  nvcc_flags = [
    '-std=' + get_option('cpp_std'),
    '-arch=' + get_option('gpu_architecture'),
    '-I' + meson.project_source_root() / 'include',
    '-I' + meson.project_source_root() / 'examples',
    '-I' + meson.project_source_root() / 'tests',
    '-Xcompiler=-fPIC,-Wall,-Wextra,-Wconversion,-Wshadow',
  ]
  if get_option('werror')
    nvcc_flags += ['--Werror=all-warnings', '-Xcompiler=-Werror']
  endif
  # Meson 1.0's own CUDA support misses header edits, which are all the edits of a header-only library.
  cuda_objects = generator(
    nvcc,
    output: '@PLAINNAME@.o',
    depfile: '@PLAINNAME@.d',
    arguments: nvcc_flags + ['@EXTRA_ARGS@', '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
  cublas = cpp.find_library('cublas', dirs: cuda_library_dirs, required: false)
endif

blas_dep = dependency('openblas', required: get_option('blas'), include_type: 'system')

libtorch_dep = dependency('', required: false)
if get_option('libtorch') != ''
  libtorch = get_option('libtorch')
  libtorch_libraries = []
  foreach name : ['torch', 'torch_cpu', 'c10']
    libtorch_libraries += cpp.find_library(name, dirs: libtorch / 'lib', required: false)
  endforeach
  if fs.is_dir(libtorch / 'include/torch/csrc/api/include') and libtorch_libraries[0].found()
    libtorch_dep = declare_dependency(
      include_directories: include_directories(libtorch / 'include/torch/csrc/api/include', is_system: true),
      # After the system's folders: conda keeps other versions of our other libraries there.
      compile_args: '-idirafter' + libtorch / 'include',
      # It may want a newer libstdc++ than the compiler's, and then brings that along.
      link_args: '-Wl,--allow-shlib-undefined',
      dependencies: libtorch_libraries,
    )
  endif
endif

# Copies of these header-only libraries serve too, as on a machine where nothing can be installed.
foreach name, header : {'CLI11': 'CLI/CLI.hpp', 'nlohmann_json': 'nlohmann/json.hpp'}
  if not dependency(name, required: false).found() and cpp.has_header(header)
    meson.override_dependency(name, declare_dependency())
  endif
endforeach

subdir('examples')
subdir('bench')
subdir('tests')

summary({'CUDA and NCCL': have_cuda, 'MPI': have_mpi, 'OpenBLAS': blas_dep.found()}, bool_yn: true)
