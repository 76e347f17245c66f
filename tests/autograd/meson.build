if not have_examples
  left_out += {'autograd': 'the examples are not built'}
  subdir_done()
endif

test(
  'autograd',
  executable(
    'autograd_tests',
    'cuda_device.cpp',
    'data_parallel.cpp',
    'remote.cpp',
    'tape.cpp',
    dependencies: [suite_dep, autograd_dep, standin_dep],
    override_options: unity,
  ),
  suite: 'autograd',
)

# For a machine with a GPU.
if have_cuda
  executable(
    'autograd_gpu_tests',
    'tape.cpp',
    link_with: autograd_cuda,
    dependencies: [suite_dep, autograd_dep],
    override_options: unoptimized,
    build_by_default: false,
  )
endif
