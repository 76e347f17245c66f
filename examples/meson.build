# Every program is declared here, with no subdir(): a build folder examples/mlp would take the place of the program.

examples_include = include_directories('.')
cli11_dep = dependency('CLI11', required: get_option('examples'), include_type: 'system')
zlib_dep = dependency('zlib', required: get_option('examples'))
have_examples = get_option('examples').require(json_dep.found(), error_message: 'nlohmann/json was not found').allowed()
have_examples = have_examples and cli11_dep.found() and zlib_dep.found()
example_dep = declare_dependency(
  include_directories: examples_include,
  compile_args: have_ucx ? '-DTRAINER_HAS_UCX' : [],
  dependencies: [lockstep_checkpoint_compiled_dep, lockstep_ucx_compiled_dep, cli11_dep, json_dep, zlib_dep],
)

have_launcher = get_option('launcher').allowed()
if have_launcher
  # It only waits, so optimising it would add to every build and gain nothing.
  lockstep_run = executable(
    'lockstep-run',
    'launcher/main.cpp',
    dependencies: lockstep_dep,
    override_options: ['optimization=0'],
    install: true,
  )
endif

if not have_examples
  subdir_done()
endif

# What the trainers share. None of it is hot, and CLI11 takes long to optimise.
trainer_common = static_library(
  'trainer_common',
  'common/epochs.cpp',
  'common/launch.cpp',
  'common/progress.cpp',
  dependencies: example_dep,
  link_whole: static_library('trainer_flags', 'common/options.cpp', dependencies: example_dep, override_options: ['optimization=0']),
  override_options: ['unity=on', 'optimization=1'],
  build_by_default: false,
)
trainer_dep = declare_dependency(link_with: trainer_common, dependencies: example_dep)

# The smallest trainer.
minimal = executable('minimal', 'minimal/main.cpp', dependencies: lockstep_compiled_dep)

# The program of docs/tutorial.md. It is too small to need optimising.
tutorial = executable(
  'tutorial',
  'tutorial/main.cpp',
  cpp_args: have_ucx ? '-DWITH_UCX' : [],
  dependencies: [lockstep_checkpoint_compiled_dep, lockstep_ucx_compiled_dep],
  override_options: ['optimization=0'],
)

# The autograd. Its CPU kernels are the only code here whose speed matters.
autograd = static_library(
  'autograd',
  'autograd/host_device.cpp',
  'autograd/tape.cpp',
  'autograd/thin_product.cpp',
  cpp_args: ['-fno-math-errno', '-fno-trapping-math', '-ffp-contract=off', blas_dep.found() ? '-DAUTOGRAD_OPENBLAS' : []],
  include_directories: examples_include,
  dependencies: blas_dep,
  override_options: ['unity=on', 'optimization=3'],
)
autograd_dep = declare_dependency(link_with: autograd, include_directories: examples_include)
if have_cuda
  autograd_cuda = static_library(
    'autograd_cuda',
    cuda_objects.process('autograd/cuda_device.cu', extra_args: cublas.found() ? ['-O2', '-DAUTOGRAD_CUBLAS'] : ['-O2']),
    dependencies: [cudart, cpp.find_library('dl', required: false)],
  )
endif

# The MLP. Each transport has a translation unit, which the unity build of the rest leaves alone.
mlp_sources = ['mlp/on_host.cpp', 'mlp/main.cpp']
# The vision example takes its images from here too.
mlp_model = static_library(
  'mlp_model',
  'mlp/architecture.cpp',
  'mlp/dataset.cpp',
  'mlp/idx.cpp',
  'mlp/network.cpp',
  'mlp/settings.cpp',
  'mlp/setup.cpp',
  dependencies: example_dep,
  override_options: ['unity=on', 'optimization=1'],
)
mlp_libraries = [mlp_model]
mlp_deps = [trainer_dep, autograd_dep]
if have_mpi
  mlp_sources += 'mlp/over_mpi.cpp'
  mlp_deps += declare_dependency(compile_args: '-DTRAINER_HAS_MPI', dependencies: lockstep_mpi_compiled_dep)
endif
mlp_host = {'sources': files(mlp_sources), 'deps': mlp_deps}
if have_cuda
  mlp_sources += cuda_objects.process('mlp/on_cuda.cu', extra_args: ['-O1', separate_compilation])
  mlp_libraries += autograd_cuda
  mlp_deps += declare_dependency(compile_args: '-DTRAINER_HAS_CUDA', dependencies: lockstep_cuda_dep)
endif
mlp = executable('mlp', mlp_sources, link_with: mlp_libraries, dependencies: mlp_deps)

# The MLP with its first layer on a server. Its time is spent in the autograd and the library.
parameter_server = executable(
  'parameter-server',
  'parameter_server/main.cpp',
  link_with: mlp_model,
  dependencies: mlp_host['deps'],
  override_options: ['optimization=0'],
)

# The ratings model. The tests link its arithmetic too.
embedding_math = static_library(
  'embedding_math',
  'embedding/host_math.cpp',
  cpp_args: '-fno-math-errno',
  dependencies: example_dep,
  override_options: ['optimization=3'],
)
embedding_sources = ['embedding/data_set.cpp', 'embedding/main.cpp', 'embedding/on_host.cpp']
# Without ICU, as on a GPU host where nothing can be installed, only what reads ratings is left out.
icu_dep = dependency('icu-uc', required: get_option('examples'), include_type: 'system', disabler: true)
# What runs once, before or after training.
embedding_files = static_library(
  'embedding_files',
  'embedding/recommender.cpp',
  'embedding/starting_point.cpp',
  'embedding/weight_file.cpp',
  dependencies: [example_dep, icu_dep],
  override_options: ['unity=on', 'optimization=1'],
)
embedding_deps = [declare_dependency(link_with: embedding_files), trainer_dep, icu_dep]
if have_mpi
  embedding_deps += declare_dependency(compile_args: '-DTRAINER_HAS_MPI', dependencies: lockstep_mpi_compiled_dep)
endif
embedding_host = {'sources': files(embedding_sources), 'deps': embedding_deps}
if have_cuda
  embedding_sources += cuda_objects.process('embedding/on_gpu.cu', extra_args: ['-O1', separate_compilation])
  embedding_deps += declare_dependency(compile_args: '-DTRAINER_HAS_CUDA', dependencies: lockstep_cuda_dep)
endif
embedding = executable('embedding', embedding_sources, link_with: embedding_math, dependencies: embedding_deps)

# The arena trainer.
arena = executable('arena', 'arena/train.cpp', cpp_args: ofast, link_args: ofast, dependencies: lockstep_compiled_dep)
if have_cuda
  executable(
    'arena-cuda',
    cuda_objects.process('arena/train.cu', extra_args: ['--use_fast_math', '-Xcompiler=-Ofast', separate_compilation]),
    dependencies: [lockstep_compiled_dep, lockstep_cuda_dep],
  )
endif

# The trainers on libtorch. Their time is spent inside it, and its headers are slow to optimise. Only
# batch-norm makes enough small calls for that to show.
if not libtorch_dep.found()
  subdir_done()
endif
torch_deps = [trainer_dep, libtorch_dep]
if have_mpi
  torch_deps += declare_dependency(compile_args: '-DTRAINER_HAS_MPI', dependencies: lockstep_mpi_compiled_dep)
endif
if have_cuda and libtorch_cuda_dep.found()
  gpus = static_library(
    'trainer_gpus',
    cuda_objects.process('common/gpus.cu', extra_args: ['-O1', separate_compilation]),
    build_by_default: false,
  )
  torch_deps += declare_dependency(
    compile_args: '-DTRAINER_HAS_CUDA',
    link_with: gpus,
    dependencies: [lockstep_compiled_dep, lockstep_cuda_dep, libtorch_cuda_dep],
  )
endif
foreach name, own : {
  'transformer': {'sources': []},
  'vision': {'sources': [], 'deps': declare_dependency(link_with: mlp_model, dependencies: autograd_dep)},
  'gpt2': {'sources': 'gpt2/files.cpp'},
}
  executable(
    name,
    name / 'main.cpp',
    own['sources'],
    dependencies: [torch_deps, own.get('deps', [])],
    override_options: [name == 'vision' ? 'optimization=1' : 'optimization=0'],
    build_by_default: false,
  )
endforeach
