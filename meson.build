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
    'libdir=lib',
    'pkgconfig.relocatable=true',
  ],
)

fs = import('fs')
cpp = meson.get_compiler('cpp')
# Some programs are built as users build theirs, with a flag that clang 19 warns of.
ofast = ['-Ofast', cpp.get_supported_arguments('-Wno-deprecated-ofast')]
top_level = not meson.is_subproject()

if top_level
  add_project_arguments('-Wconversion', '-Wshadow', language: 'cpp')
endif

# The library as headers only.

lockstep_dep = declare_dependency(
  include_directories: 'include',
  link_args: '-ldl',
  dependencies: dependency('threads'),
)
meson.override_dependency('lockstep', lockstep_dep)

json_dep = dependency('nlohmann_json', required: false, allow_fallback: true, include_type: 'system')
if not json_dep.found() and cpp.has_header('nlohmann/json.hpp')
  json_dep = declare_dependency()
endif
if json_dep.found()
  lockstep_checkpoint_dep = declare_dependency(dependencies: [lockstep_dep, json_dep])
  meson.override_dependency('lockstep-checkpoint', lockstep_checkpoint_dep)
endif

# A program must not link two MPIs, so this looks first for the one that a parent project uses.
not_found = dependency('', required: false)
if get_option('mpi').disabled()
  mpi_dep = not_found
elif cpp.has_function('MPI_Init', prefix: '#include <mpi.h>')
  # The compiler is an MPI wrapper.
  mpi_dep = declare_dependency()
else
  mpi_names = ['ompi-c', 'mpich']
  # With no language, Meson looks for MPI's C library, and stops if it knows no C compiler.
  if add_languages('c', required: false, native: false)
    mpi_names += 'mpi'
  endif
  mpi_compiler = get_option('mpi_compiler')
  if mpi_compiler == ''
    mpi_compiler = run_command('printenv', 'MPICXX', check: false).stdout().strip()
  endif
  mpicxx = find_program(mpi_compiler != '' ? mpi_compiler : 'mpicxx', required: get_option('mpi_compiler') != '')
  # Meson finds the system's Open MPI by itself. Any other wrapper is asked for its flags.
  if mpicxx.found() and (
    mpi_compiler != '' or not (meson.is_cross_build() or run_command(mpicxx, '--showme:version', check: false).returncode() == 0)
  )
    mpi_compile_args = []
    mpi_link_args = []
    foreach flag : run_command(mpicxx, '-show', check: false).stdout().split()
      if flag.startswith('-I')
        mpi_compile_args += '-isystem' + flag.substring(2)
      elif flag.startswith('-L') or flag.startswith('-l') or flag.startswith('-Wl,')
        mpi_link_args += flag
      endif
    endforeach
    if mpi_link_args.length() > 0
      meson.override_dependency('lockstep-mpicxx', declare_dependency(compile_args: mpi_compile_args, link_args: mpi_link_args))
      mpi_names += 'lockstep-mpicxx'
    endif
  endif
  # Of several names, Meson takes one that was already looked up or overridden before it searches for any.
  mpi_dep = dependency(mpi_names, required: false, include_type: 'system')
  if not mpi_dep.found()
    mpi_dep = dependency('mpi', language: 'cpp', required: get_option('mpi'), include_type: 'system')
  endif
endif
have_mpi = mpi_dep.found()
if have_mpi
  mpi_flags = ['-DOMPI_SKIP_MPICXX', '-DMPICH_SKIP_MPICXX']
  lockstep_mpi_dep = declare_dependency(compile_args: mpi_flags, dependencies: [lockstep_dep, mpi_dep])
  meson.override_dependency('lockstep-mpi', lockstep_mpi_dep)
endif

ucx_dep = dependency('ucx', version: '>=1.13', required: get_option('ucx'), include_type: 'system')
have_ucx = ucx_dep.found()
if have_ucx
  lockstep_ucx_dep = declare_dependency(dependencies: [lockstep_dep, ucx_dep])
  meson.override_dependency('lockstep-ucx', lockstep_ucx_dep)
endif

nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
have_cuda = false
if nvcc.found()
  cuda_root = fs.parent(fs.parent(run_command('realpath', nvcc.full_path(), check: true).stdout().strip()))
  cuda_target = 'targets' / host_machine.cpu_family() + '-linux'
  cuda_library_dirs = []
  foreach dir : ['lib64', 'lib', cuda_target / 'lib']
    if fs.exists(cuda_root / dir / 'libcudart.so') or fs.exists(cuda_root / dir / 'libnccl.so')
      cuda_library_dirs += cuda_root / dir
    endif
  endforeach
  cudart = cpp.find_library('cudart', dirs: cuda_library_dirs, required: get_option('cuda'))
  nccl = cpp.find_library('nccl', dirs: cuda_library_dirs, required: get_option('cuda'))
  have_cuda = cudart.found() and nccl.found()
endif
if have_cuda
  cuda_include_dirs = []
  foreach dir : ['include', 'include/cccl', cuda_target / 'include']
    if fs.is_dir(cuda_root / dir)
      cuda_include_dirs += cuda_root / dir
    endif
  endforeach
  cuda_headers_dep = declare_dependency(include_directories: include_directories(cuda_include_dirs, is_system: true))
  lockstep_cuda_dep = declare_dependency(dependencies: [lockstep_dep, cuda_headers_dep, cudart, nccl])
  meson.override_dependency('lockstep-cuda', lockstep_cuda_dep)
endif

# The library compiled once. A subproject builds only the parts that a target uses.

separate_compilation = '-DLOCKSTEP_SEPARATE_COMPILATION'
# `public` is what a part's users need too. Parts after the first also link the first.
compiled_parts = {'lockstep': {'header': 'src.hpp', 'public': lockstep_dep}}
if json_dep.found()
  compiled_parts += {'lockstep-checkpoint': {'header': 'checkpoint/src.hpp', 'private': json_dep}}
endif
if have_mpi
  compiled_parts += {'lockstep-mpi': {'header': 'mpi/src.hpp', 'public': lockstep_mpi_dep}}
endif
if have_ucx
  compiled_parts += {'lockstep-ucx': {'header': 'ucx/src.hpp', 'public': lockstep_ucx_dep}}
endif

compiled_deps = {}
foreach name, part : compiled_parts
  public = [compiled_deps.get('lockstep', []), part.get('public', [])]
  library = static_library(
    name,
    configure_file(input: 'lockstep-src.cpp.in', output: name + '.cpp', configuration: {'HEADER': part['header']}),
    cpp_args: separate_compilation,
    dependencies: [public, part.get('private', [])],
    implicit_include_directories: false,
    pic: true,
    # A warning from a newer compiler must not stop someone else's build.
    override_options: top_level ? [] : ['werror=false'],
    build_by_default: top_level,
    install: top_level,
  )
  compiled_deps += {name: declare_dependency(compile_args: separate_compilation, link_with: library, dependencies: public)}
  meson.override_dependency(name + '-compiled', compiled_deps[name])
endforeach
lockstep_compiled_dep = compiled_deps['lockstep']
lockstep_checkpoint_compiled_dep = compiled_deps.get('lockstep-checkpoint', not_found)
lockstep_mpi_compiled_dep = compiled_deps.get('lockstep-mpi', not_found)
lockstep_ucx_compiled_dep = compiled_deps.get('lockstep-ucx', not_found)

if not top_level
  subdir_done()
endif

# A project that uses lockstep as a subproject reads nothing below.

# Installing. CMakeLists.txt installs the same files.

install_subdir('include/lockstep', install_dir: get_option('includedir'))
install_data('LICENSE', install_dir: get_option('datadir') / 'licenses' / 'lockstep')

pkgconfig = import('pkgconfig')
pkgconfig_dir = get_option('datadir') / 'pkgconfig'
pkgconfig.generate(
  name: 'lockstep',
  description: 'Data-parallel training for C++',
  extra_cflags: '-pthread',
  libraries: ['-pthread', '-ldl'],
  install_dir: pkgconfig_dir,
)
pkgconfig.generate(
  name: 'lockstep-compiled',
  description: 'lockstep, with its runtime compiled once',
  requires: 'lockstep',
  extra_cflags: separate_compilation,
  libraries: ['-L${libdir}', '-llockstep'],
  install_dir: pkgconfig_dir,
)
if json_dep.found()
  pkgconfig.generate(
    name: 'lockstep-checkpoint',
    description: 'The checkpoints and weight files of lockstep',
    requires: ['lockstep', json_dep.type_name() == 'pkgconfig' ? 'nlohmann_json' : []],
    install_dir: pkgconfig_dir,
  )
endif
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
if have_ucx
  pkgconfig.generate(
    name: 'lockstep-ucx',
    description: 'The UCX transport of lockstep',
    requires: ['lockstep', 'ucx'],
    install_dir: pkgconfig_dir,
  )
endif
foreach name, part : compiled_parts
  if name != 'lockstep'
    pkgconfig.generate(
      name: name + '-compiled',
      description: name + ', compiled once',
      requires: ['lockstep-compiled', 'public' in part ? name : []],
      libraries: ['-L${libdir}', '-l' + name],
      install_dir: pkgconfig_dir,
    )
  endif
endforeach
if have_cuda
  cuda_cflags = []
  foreach dir : cuda_include_dirs
    cuda_cflags += '-I' + dir
  endforeach
  cuda_libs = []
  foreach dir : cuda_library_dirs
    cuda_libs += '-L' + dir
  endforeach
  pkgconfig.generate(
    name: 'lockstep-cuda',
    description: 'The CUDA device and the NCCL transport of lockstep',
    requires: 'lockstep',
    extra_cflags: cuda_cflags,
    libraries: [cuda_libs, '-lcudart', '-lnccl'],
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
  input: 'lockstep-config-version.cmake.in',
  output: 'lockstep-config-version.cmake',
  configuration: {'PROJECT_VERSION': meson.project_version()},
  install_dir: cmake_dir,
)

# Our own programs.

if have_cuda
  # Newer cards compile the embedded PTX. CUDA 13 dropped the V100's sm_70, and 12.8 warns of that.
  gpu_architecture = get_option('gpu_architecture')
  if gpu_architecture == 'auto'
    gpu_architecture = 'sm_70' in run_command(nvcc, '--list-gpu-code', check: false).stdout().split() ? 'sm_70' : 'sm_75'
  endif
  nvcc_flags = [
    '-std=' + get_option('cpp_std'),
    '-arch=' + gpu_architecture,
    '-Wno-deprecated-gpu-targets',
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

libtorch_dep = not_found
libtorch_cuda_dep = not_found
if get_option('libtorch') != ''
  libtorch = get_option('libtorch')
  libtorch_libraries = []
  foreach name : ['torch', 'torch_cpu', 'c10']
    libtorch_libraries += cpp.find_library(name, dirs: libtorch / 'lib', required: false)
  endforeach
  if fs.is_dir(libtorch / 'include/torch/csrc/api/include') and libtorch_libraries[0].found()
    libtorch_dep = declare_dependency(
      compile_args: [
        # Not include_directories(), which refuses the copy that CI installs inside the checkout.
        '-isystem' + libtorch / 'include/torch/csrc/api/include',
        # After the system's folders: conda keeps other versions of our other libraries there.
        '-idirafter' + libtorch / 'include',
      ],
      # It may want a newer libstdc++ than the compiler's, and then brings that along.
      link_args: '-Wl,--allow-shlib-undefined',
      dependencies: libtorch_libraries,
    )
    if fs.exists(libtorch / 'lib/libtorch_cuda.so')
      libtorch_cuda_dep = declare_dependency(
        # No symbol of it is named, but it registers the operators.
        link_args: '-Wl,--push-state,--no-as-needed,' + libtorch / 'lib/libtorch_cuda.so' + ',--pop-state',
        dependencies: [libtorch_dep, cpp.find_library('c10_cuda', dirs: libtorch / 'lib')],
      )
    endif
  endif
endif

# A copy of the headers serves too, as on a machine where nothing can be installed.
if not dependency('CLI11', required: false).found() and cpp.has_header('CLI/CLI.hpp')
  meson.override_dependency('CLI11', declare_dependency())
endif

subdir('examples')
subdir('bench')
subdir('tests')

summary({'CUDA and NCCL': have_cuda, 'MPI': have_mpi, 'UCX': have_ucx, 'OpenBLAS': blas_dep.found()}, bool_yn: true)
