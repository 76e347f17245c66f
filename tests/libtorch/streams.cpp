// The adapter on stand-in GPUs. A libtorch for the CPU is given just enough of CUDA to have a current stream.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "libtorch/support.hpp"
#include "lockstep/adapters/libtorch/sharded.hpp"

// After libtorch, whose CHECK that removes.
#include "cuda/support.hpp"

namespace {

/// Each thread's, for each GPU.
cudaStream_t& current_stream(int gpu) {
  thread_local std::array<cudaStream_t, test::standin_backend::max_ranks> streams{};
  return streams.at(static_cast<std::size_t>(gpu));
}

struct standin_guard final : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  c10::Stream getStream(c10::Device gpu) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, gpu, reinterpret_cast<c10::StreamId>(current_stream(gpu.index())));
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.id());  // NOLINT(performance-no-int-to-ptr)
  }
  /// So that autograd starts no threads for them.
  c10::DeviceIndex deviceCount() const noexcept override { return 0; }
};

/// Takes the place of CUDA's while it lives.
class scoped_guard {
 public:
  scoped_guard() : before_(entry().exchange(&guard_)) {}
  scoped_guard(const scoped_guard&) = delete;
  scoped_guard& operator=(const scoped_guard&) = delete;
  ~scoped_guard() { entry() = before_; }

 private:
  static std::atomic<const c10::impl::DeviceGuardImplInterface*>& entry() {
    return c10::impl::device_guard_impl_registry[static_cast<std::size_t>(c10::DeviceType::CUDA)];
  }

  standin_guard guard_;
  const c10::impl::DeviceGuardImplInterface* before_;
};

at::Tensor tensor_over(const test::gpu_array<float>& array, int gpu) {
  const c10::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(gpu));
  return at::for_blob(array.data(), {static_cast<std::int64_t>(array.size())})
      .options(at::TensorOptions(at::kFloat).device(device))
      .target_device(device)
      .make_tensor();
}

/// One parameter, and a loss whose backward does to it what autograd would. This libtorch has no kernels for that.
struct one_weight : torch::nn::Module {
  static constexpr std::size_t size = 4;

  explicit one_weight(int on) : gpu(on) { weight.mutable_grad() = tensor_over(gradients, gpu); }

  /// The gradient is slow to come, on the stream that autograd makes the current one for this parameter's hooks.
  at::Tensor loss(float gradient, cudaStream_t stream) {
    const at::Tensor leaf = at::ones({}).requires_grad_();
    leaf.register_hook([this, gradient, stream](const at::Tensor& /*term*/) {
      auto* const of_caller = std::exchange(current_stream(gpu), stream);
      test::delay(stream);
      test::fill(gradients, gradient, stream);
      (*torch::autograd::impl::post_acc_grad_hooks(weight))(weight);
      current_stream(gpu) = of_caller;
    });
    return leaf * 2;
  }

  int gpu;
  test::gpu_array<float> values{std::vector<float>(size)};
  test::gpu_array<float> gradients{std::vector<float>(size)};
  at::Tensor weight = register_parameter("weight", tensor_over(values, gpu));
};

}  // namespace

extern "C" std::int32_t aoti_torch_get_current_cuda_stream(std::int32_t gpu, void** stream) {
  *stream = current_stream(gpu);
  return 0;
}

// Without kernels the rest cannot run on the stand-ins, but it must compile for a GPU.
template class lockstep::libtorch::distributed_module<lockstep::cuda::transport>;
template class lockstep::libtorch::fully_sharded_module<lockstep::cuda::transport>;
template class lockstep::detail::shared_norm_on<lockstep::cuda::transport>;
template class lockstep::detail::gathering<lockstep::cuda::transport>;

TEST_CASE("a libtorch whose streams have no native handle is asked through its C interface") {
  struct older_stream {
    static c10::DeviceIndex device_index() { return 1; }
  };
  const auto stream = test::make_stream();
  current_stream(1) = stream.get();
  CHECK(lockstep::detail::native_stream(older_stream(), 0) == stream.get());
  current_stream(1) = nullptr;
}

TEST_CASE("on a GPU, the adapter follows the stream of each hook, and the caller's stream follows the adapter") {
  const scoped_guard guard;
  test::standin_backend::run(2, [](test::gpu_world& world) {
    const int gpu = lockstep::cuda::device_of(world);
    const auto of_caller = test::make_stream();
    const auto of_hook = test::make_stream();
    current_stream(gpu) = of_caller.get();
    one_weight model(gpu);
    test::delay(of_caller.get());
    test::fill(model.values, 7 + test::rank_of(world), of_caller.get());
    lockstep::libtorch::distributed_module distributed(world, model);
    CHECK(model.values.read(of_caller.get()) == std::vector<float>(one_weight::size, 7));

    for (const float step : {1.F, 2.F}) {
      distributed.backward(model.loss(step * (1 + 2 * test::rank_of(world)), of_hook.get()), lockstep::mean_over(1));
      CHECK(model.gradients.read(of_caller.get()) == std::vector<float>(one_weight::size, 2 * step));
    }
    current_stream(gpu) = nullptr;
  });
}
