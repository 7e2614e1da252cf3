// The entry point of the custom-operator library, and each node as ONNX Runtime wants it described.
#include <algorithm>
#include <array>
#include <thread>

#include "nodes.h"

namespace warpgather::onnxruntime {
namespace {

template <class Node>
struct Kernel {
  const OrtApi& api;
  Node node;
  // ONNX Runtime does not tell the size of its pool. A smaller one takes the tasks in turn.
  int threads = static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));

  // The core's functions are found by the namespace of the inputs.
  void run(OrtKernelContext* kernel_context) const {
    Call call(api, kernel_context, Node::kName);
    const auto inputs = node.inputs(call);
    const CpuContext context = call.cpu_context(threads);
    const Allocator<void*> allocator{
        .results = [&](std::span<const int64_t> shape) { return call.output(shape); },
        .workspace = [&](size_t bytes) { return call.workspace(bytes); }};
    forward(inputs, allocator, context);
  }
};

// One for each dtype of the table, since ONNX Runtime cannot otherwise infer the output's. The
// other inputs may have any dtype, which the core then checks.
template <class Node>
struct Operator : OrtCustomOp {
  explicit Operator(ONNXTensorElementDataType type) : OrtCustomOp{}, table_type(type) {
    using Op = const OrtCustomOp*;
    version = kApiVersion;
    GetName = [](Op) { return Node::kName; };
    GetStartVersion = [](Op) { return kDomainVersion; };
    GetExecutionProviderType = [](Op) { return "CPUExecutionProvider"; };

    GetInputTypeCount = [](Op) { return Node::kInputs; };
    GetInputType = [](Op op, size_t index) {
      return index == 0 ? static_cast<const Operator*>(op)->table_type
                        : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    };
    GetInputCharacteristic = [](Op, size_t index) {
      return index < kRequiredInputs ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
    };
    GetInputMemoryType = [](Op, size_t) { return OrtMemTypeDefault; };
    GetOutputTypeCount = [](Op) { return size_t{1}; };
    GetOutputType = [](Op op, size_t) { return static_cast<const Operator*>(op)->table_type; };
    GetOutputCharacteristic = [](Op, size_t) { return INPUT_OUTPUT_REQUIRED; };

    CreateKernelV2 = [](Op, const OrtApi* api, const OrtKernelInfo* info, void** kernel) {
      return status_of(*api, [&] { *kernel = new Kernel<Node>{*api, Node({*api, info})}; });
    };
    KernelComputeV2 = [](void* erased, OrtKernelContext* context) {
      const auto& kernel = *static_cast<const Kernel<Node>*>(erased);
      return status_of(kernel.api, [&] { kernel.run(context); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel<Node>*>(kernel); };
  }

  ONNXTensorElementDataType table_type;
};

template <class Node>
void add_node(const OrtApi& api, OrtCustomOpDomain* domain) {
  static const std::array operators{Operator<Node>(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT),
                                    Operator<Node>(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16),
                                    Operator<Node>(ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16),
                                    Operator<Node>(ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE)};
  for (const OrtCustomOp& op : operators) check(api, api.CustomOpDomain_Add(domain, &op));
}

OrtCustomOpDomain* create_domain(const OrtApi& api) {
  OrtCustomOpDomain* domain = nullptr;
  check(api, api.CreateCustomOpDomain(kDomain, &domain));
  add_node<MSDeformAttn>(api, domain);
  add_node<GeometricKernelAttn>(api, domain);
  add_node<DeformableAggregation>(api, domain);
  return domain;
}

}  // namespace
}  // namespace warpgather::onnxruntime

extern "C" [[gnu::visibility("default")]] OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                       const OrtApiBase* base) {
  using namespace warpgather::onnxruntime;
  const OrtApi* api = base->GetApi(kApiVersion);
  if (api == nullptr) {
    return status_of(*base->GetApi(1), [&] {
      throw std::runtime_error(
          std::string("warpgather needs ONNX Runtime 1.17 or later, but got ") +
          base->GetVersionString());
    });
  }
  return status_of(*api, [&] {
    // Shared by all sessions and never released: at exit, ONNX Runtime may be gone first.
    static OrtCustomOpDomain* const domain = create_domain(*api);
    // Options that have a domain twice open no session.
    constexpr const char* kMark = "warpgather.registered";
    int is_registered = 0;
    check(*api, api->HasSessionConfigEntry(options, kMark, &is_registered));
    if (is_registered != 0) return;
    check(*api, api->AddCustomOpDomain(options, domain));
    check(*api, api->AddSessionConfigEntry(options, kMark, "1"));
  });
}
