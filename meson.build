project(
  'lockstep',
  'cpp',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=1.0.0',
  default_options: ['cpp_std=c++17', 'optimization=2', 'debug=false', 'warning_level=3', 'werror=true', 'unity_size=1000'],
)

fs = import('fs')
cpp = meson.get_compiler('cpp')
top_level = not meson.is_subproject()

# The library: three header-only dependencies.

lockstep_dep = declare_dependency(include_directories: 'include', dependencies: dependency('threads'))
meson.override_dependency('lockstep', lockstep_dep)

mpi_dep = dependency('ompi-c', 'mpich', required: false, include_type: 'system')
if not mpi_dep.found() or get_option('mpi').disabled()
  mpi_dep = dependency('mpi', language: 'cpp', required: get_option('mpi'), include_type: 'system')
endif
have_mpi = mpi_dep.found()
if have_mpi
  lockstep_mpi_dep = declare_dependency(
    compile_args: ['-DOMPI_SKIP_MPICXX', '-DMPICH_SKIP_MPICXX'],
    dependencies: [lockstep_dep, mpi_dep],
  )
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

# Our own programs. A project that uses lockstep as a subproject reads none of this.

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

subdir('examples')
subdir('bench')
subdir('tests')

summary({'CUDA and NCCL': have_cuda, 'MPI': have_mpi, 'OpenBLAS': blas_dep.found()}, bool_yn: true)
