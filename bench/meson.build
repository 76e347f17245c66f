bench_cli11_dep = dependency('CLI11', required: get_option('bench'), include_type: 'system')
have_bench = get_option('bench').require(json_dep.found(), error_message: 'nlohmann/json was not found').allowed()
if not have_bench or not bench_cli11_dep.found()
  subdir_done()
endif
bench_dep = declare_dependency(
  include_directories: ['.', examples_include],
  dependencies: [lockstep_compiled_dep, bench_cli11_dep, json_dep],
)

foreach name : ['all_reduce', 'gradient_sync', 'overhead', 'remote_call', 'report_cost', 'sampler']
  if fs.exists(name + '.cpp')
    executable(name, name + '.cpp', dependencies: bench_dep)
  endif
endforeach

executable('input_limits', 'input_limits.cpp', dependencies: [bench_dep, lockstep_checkpoint_compiled_dep])

executable(
  'control_plane',
  'control_plane.cpp',
  include_directories: '../tests',
  dependencies: [bench_dep, lockstep_checkpoint_compiled_dep],
)

if have_mpi
  executable('slow_link', 'slow_link.cpp', dependencies: [bench_dep, lockstep_mpi_compiled_dep])
endif

# On a GPU.
if have_cuda
  bench_nvcc_flags = [get_option('optimization') == '0' ? '-O0' : '-O2', separate_compilation]
  executable(
    'fused_kernels',
    cuda_objects.process('fused_kernels.cu', extra_args: bench_nvcc_flags),
    dependencies: [lockstep_compiled_dep, lockstep_cuda_dep],
  )
  # gpu_calls.cpp counts these.
  counted_calls = [
    'cudaLaunchKernelExC',
    'cudaMemsetAsync',
    'cudaLaunchHostFunc',
    'ncclAllGather',
    'ncclAllReduce',
    'ncclBroadcast',
    'ncclGroupEnd',
    'ncclGroupStart',
    'ncclRecv',
    'ncclReduce',
    'ncclReduceScatter',
    'ncclSend',
  ]
  executable(
    'gpu_step',
    cuda_objects.process('gpu_step.cu', extra_args: bench_nvcc_flags),
    'gpu_calls.cpp',
    link_args: '-Wl,--wrap=' + ',--wrap='.join(counted_calls),
    dependencies: [lockstep_compiled_dep, lockstep_cuda_dep],
  )
endif

# Peers and floors.
executable('memcpy_floor', 'memcpy_floor.cpp', dependencies: bench_dep)
if have_mpi and mpi_dep.name() == 'ompi-c'
  # Only so that it is checked with the rest. bench/run compiles its own for each MPI.
  executable('mpi_all_reduce', 'peers/mpi_all_reduce.cpp', dependencies: lockstep_mpi_dep)
endif

if blas_dep.found()
  executable('mlp_products', 'mlp_products.cpp', dependencies: [bench_dep, blas_dep])
endif
