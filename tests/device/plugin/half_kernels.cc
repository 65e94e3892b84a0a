// The 16-bit kernels that a GPU has and the CPU lacks: widen, run the float32 kernel, and round.
#include "kernels.h"
#include "plugin.h"

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/kernels/abs_grad_kernel.h"
#include "paddle/phi/kernels/abs_kernel.h"
#include "paddle/phi/kernels/activation_grad_kernel.h"
#include "paddle/phi/kernels/activation_kernel.h"
#include "paddle/phi/kernels/adamw_kernel.h"
#include "paddle/phi/kernels/add_n_kernel.h"
#include "paddle/phi/kernels/c_embedding_grad_kernel.h"
#include "paddle/phi/kernels/c_embedding_kernel.h"
#include "paddle/phi/kernels/clip_grad_kernel.h"
#include "paddle/phi/kernels/clip_kernel.h"
#include "paddle/phi/kernels/compare_kernel.h"
#include "paddle/phi/kernels/concat_grad_kernel.h"
#include "paddle/phi/kernels/concat_kernel.h"
#include "paddle/phi/kernels/diag_grad_kernel.h"
#include "paddle/phi/kernels/diag_kernel.h"
#include "paddle/phi/kernels/dropout_grad_kernel.h"
#include "paddle/phi/kernels/dropout_kernel.h"
#include "paddle/phi/kernels/elementwise_add_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_add_kernel.h"
#include "paddle/phi/kernels/elementwise_divide_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_divide_kernel.h"
#include "paddle/phi/kernels/elementwise_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_kernel.h"
#include "paddle/phi/kernels/elementwise_subtract_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_subtract_kernel.h"
#include "paddle/phi/kernels/embedding_grad_kernel.h"
#include "paddle/phi/kernels/embedding_kernel.h"
#include "paddle/phi/kernels/expand_grad_kernel.h"
#include "paddle/phi/kernels/expand_kernel.h"
#include "paddle/phi/kernels/fill_kernel.h"
#include "paddle/phi/kernels/flatten_grad_kernel.h"
#include "paddle/phi/kernels/flatten_kernel.h"
#include "paddle/phi/kernels/gather_grad_kernel.h"
#include "paddle/phi/kernels/gather_kernel.h"
#include "paddle/phi/kernels/gather_nd_grad_kernel.h"
#include "paddle/phi/kernels/gather_nd_kernel.h"
#include "paddle/phi/kernels/gaussian_kernel.h"
#include "paddle/phi/kernels/gelu_grad_kernel.h"
#include "paddle/phi/kernels/gelu_kernel.h"
#include "paddle/phi/kernels/index_add_grad_kernel.h"
#include "paddle/phi/kernels/index_add_kernel.h"
#include "paddle/phi/kernels/index_put_grad_kernel.h"
#include "paddle/phi/kernels/index_put_kernel.h"
#include "paddle/phi/kernels/index_select_grad_kernel.h"
#include "paddle/phi/kernels/index_select_kernel.h"
#include "paddle/phi/kernels/isfinite_kernel.h"
#include "paddle/phi/kernels/logsumexp_grad_kernel.h"
#include "paddle/phi/kernels/logsumexp_kernel.h"
#include "paddle/phi/kernels/matmul_grad_kernel.h"
#include "paddle/phi/kernels/matmul_kernel.h"
#include "paddle/phi/kernels/pad_grad_kernel.h"
#include "paddle/phi/kernels/pad_kernel.h"
#include "paddle/phi/kernels/reduce_max_kernel.h"
#include "paddle/phi/kernels/reduce_mean_grad_kernel.h"
#include "paddle/phi/kernels/reduce_mean_kernel.h"
#include "paddle/phi/kernels/reduce_sum_grad_kernel.h"
#include "paddle/phi/kernels/reduce_sum_kernel.h"
#include "paddle/phi/kernels/scale_kernel.h"
#include "paddle/phi/kernels/set_value_kernel.h"
#include "paddle/phi/kernels/slice_grad_kernel.h"
#include "paddle/phi/kernels/slice_kernel.h"
#include "paddle/phi/kernels/softmax_grad_kernel.h"
#include "paddle/phi/kernels/softmax_kernel.h"
#include "paddle/phi/kernels/split_kernel.h"
#include "paddle/phi/kernels/squared_l2_norm_kernel.h"
#include "paddle/phi/kernels/squeeze_grad_kernel.h"
#include "paddle/phi/kernels/squeeze_kernel.h"
#include "paddle/phi/kernels/stack_grad_kernel.h"
#include "paddle/phi/kernels/stack_kernel.h"
#include "paddle/phi/kernels/strided_slice_grad_kernel.h"
#include "paddle/phi/kernels/strided_slice_kernel.h"
#include "paddle/phi/kernels/swiglu_grad_kernel.h"
#include "paddle/phi/kernels/swiglu_kernel.h"
#include "paddle/phi/kernels/take_along_axis_grad_kernel.h"
#include "paddle/phi/kernels/take_along_axis_kernel.h"
#include "paddle/phi/kernels/tile_grad_kernel.h"
#include "paddle/phi/kernels/tile_kernel.h"
#include "paddle/phi/kernels/top_k_kernel.h"
#include "paddle/phi/kernels/transpose_grad_kernel.h"
#include "paddle/phi/kernels/transpose_kernel.h"
#include "paddle/phi/kernels/tril_triu_grad_kernel.h"
#include "paddle/phi/kernels/tril_triu_kernel.h"
#include "paddle/phi/kernels/unbind_kernel.h"
#include "paddle/phi/kernels/uniform_kernel.h"
#include "paddle/phi/kernels/unsqueeze_grad_kernel.h"
#include "paddle/phi/kernels/unsqueeze_kernel.h"
#include "paddle/phi/kernels/where_grad_kernel.h"
#include "paddle/phi/kernels/where_kernel.h"

namespace {

// A GPU's kernel reads all its operands as one type.
void check_one_type(const std::string& name, std::vector<DataType> types) {
  for (DataType type : types) {
    const bool is_float = is_half(type) || type == DataType::FLOAT32;
    require(!is_float || type == types[0], name + " got tensors of different types");
  }
}

template <class Argument>
void note_type(std::vector<DataType>& types, const Argument& argument) {
  if constexpr (std::is_same_v<Argument, DenseTensor>) types.push_back(argument.dtype());
}

// `kNumber` tells apart kernels that have one signature.
template <int kNumber, class Signature>
struct Widened;

template <int kNumber, class... Arguments>
struct Widened<kNumber, void (*)(const phi::CPUContext&, Arguments...)> {
  static inline void (*in_float32)(Context, Arguments...);
  static inline std::string name;

  static void run(Context context, Arguments... arguments) {
    std::vector<DataType> types;
    (note_type(types, arguments), ...);
    if (name.rfind("matmul", 0) == 0) check_one_type(name, types);
    Widening wide(context);
    in_float32(context, wide(arguments)...);
    wide.round_results();
  }

  static void add(const std::string& kernel_name) {
    const phi::Kernel model = kernel_of(name = kernel_name, DataType::FLOAT32);
    require(model.IsValid(), "the CPU has no float32 kernel for " + name);
    in_float32 = model.GetVariadicKernelFn<decltype(in_float32)>();
    for (DataType type : {DataType::BFLOAT16, DataType::FLOAT16}) {
      if (kernel_of(name, type).IsValid()) continue;
      phi::Kernel kernel([](phi::KernelContext*) {}, reinterpret_cast<void*>(run));
      *kernel.mutable_args_def() = model.args_def();
      for (auto& input : kernel.mutable_args_def()->input_defs()) {
        if (input.dtype == DataType::FLOAT32) input.dtype = type;
      }
      kernel_of(name, type) = kernel;
    }
  }
};

using AdamW = decltype(&phi::AdamwDenseKernel<float, phi::DeviceContext>);

// As on a GPU, a 16-bit weight is updated in its float32 master copy, and then rounded from that.
void adamw_with_master(Context context, In weight, In grad, In rate, In mean, In square, MaybeIn most, In power1,
                       In power2, MaybeIn master, MaybeIn skip, const phi::Scalar& beta1, const phi::Scalar& beta2,
                       const phi::Scalar& epsilon, float ratio, float decay, bool decays, bool lazy, int64_t rows,
                       bool has_master, bool global_powers, bool amsgrad, Out new_weight, Out new_mean, Out new_square,
                       Out new_most, Out new_power1, Out new_power2, Out new_master) {
  require(has_master && master && mean.dtype() == DataType::FLOAT32, "AdamW on 16 bits needs float32 master weights");
  Widening wide(context);
  kernel_of("adamw", DataType::FLOAT32).GetVariadicKernelFn<AdamW>()(
      context, *master, wide(grad), rate, mean, square, most, power1, power2, paddle::none, skip, beta1, beta2, epsilon,
      ratio, decay, decays, lazy, rows, false, global_powers, amsgrad, new_master, new_mean, new_square, new_most,
      new_power1, new_power2, nullptr);
  wide.cast(*new_master, new_weight);
}

// Paddle does not bring this one's result back from the CPU, so it gets a kernel on the device itself.
void embedding_grad_on_device(Context device, In ids, In table, In grad, int64_t padding, Out table_grad) {
  DenseTensor on_host;
  on_host.set_meta(table_grad->meta());
  kernel_of("embedding_grad", grad.dtype()).GetVariadicKernelFn<decltype(&embedding_grad_on_device)>()(
      *phi::DeviceContextPool::Instance().Get(phi::CPUPlace()), ids, table, grad, padding, &on_host);
  memcpy(device.Alloc(table_grad, on_host.dtype()), on_host.data(), on_host.numel() * phi::SizeOf(on_host.dtype()));
}

void identity(Context device, In tensor, int, bool, bool, Out copy) {
  memmove(device.Alloc(copy, tensor.dtype()), tensor.data(), tensor.numel() * phi::SizeOf(tensor.dtype()));
}

// Paddle has kernels of its own for these on a plug-in, but not in every type.
void add_tensor_parallel_kernels(DataType type) {
  phi::Kernel kernel([](phi::KernelContext*) {}, reinterpret_cast<void*>(identity));
  *kernel.mutable_args_def() = kernel_of("c_identity", DataType::FLOAT32, phi::Backend::CUSTOM).args_def();
  kernel_of("c_identity", type, phi::Backend::CUSTOM) = kernel;
  for (const char* name : {"c_embedding", "c_embedding_grad"}) {
    phi::KernelFactory::Instance().kernels()[name].erase({phi::Backend::CUSTOM, phi::DataLayout::ALL_LAYOUT, type});
  }
}

void add_embedding_grad_on_device(DataType type) {
  phi::Kernel kernel([](phi::KernelContext*) {}, reinterpret_cast<void*>(embedding_grad_on_device));
  *kernel.mutable_args_def() = kernel_of("embedding_grad", type).args_def();
  for (auto& input : kernel.mutable_args_def()->input_defs()) input.backend = phi::Backend::ALL_BACKEND;
  kernel_of("embedding_grad", type, phi::Backend::CUSTOM) = kernel;
}

}  // namespace

// Paddle's own declaration gives the signature.
#define WIDEN(name, Name) Widened<__COUNTER__, decltype(&phi::Name##Kernel<float, phi::CPUContext>)>::add(#name);
#define WIDEN_WITH_GRAD(name, Name) WIDEN(name, Name) WIDEN(name##_grad, Name##Grad)

void add_half_kernels() {
  WIDEN_WITH_GRAD(abs, Abs) WIDEN_WITH_GRAD(add, Add) WIDEN_WITH_GRAD(clip, Clip) WIDEN_WITH_GRAD(concat, Concat)
  WIDEN_WITH_GRAD(diag, Diag) WIDEN_WITH_GRAD(divide, Divide) WIDEN_WITH_GRAD(embedding, Embedding)
  WIDEN_WITH_GRAD(exp, Exp) WIDEN_WITH_GRAD(expand, Expand) WIDEN_WITH_GRAD(gather, Gather)
  WIDEN_WITH_GRAD(gather_nd, GatherNd) WIDEN_WITH_GRAD(index_add, IndexAdd) WIDEN_WITH_GRAD(index_select, IndexSelect)
  WIDEN_WITH_GRAD(log, Log) WIDEN_WITH_GRAD(logsumexp, Logsumexp) WIDEN_WITH_GRAD(matmul, Matmul)
  WIDEN_WITH_GRAD(maximum, Maximum) WIDEN(mean, Mean) WIDEN_WITH_GRAD(multiply, Multiply) WIDEN_WITH_GRAD(pad, Pad)
  WIDEN_WITH_GRAD(silu, Silu) WIDEN_WITH_GRAD(slice, Slice) WIDEN_WITH_GRAD(softmax, Softmax)
  WIDEN_WITH_GRAD(square, Square) WIDEN_WITH_GRAD(stack, Stack) WIDEN_WITH_GRAD(strided_slice, StridedSlice)
  WIDEN_WITH_GRAD(subtract, Subtract) WIDEN(sum, Sum) WIDEN_WITH_GRAD(swiglu, SwiGLU)
  WIDEN_WITH_GRAD(take_along_axis, TakeAlongAxis) WIDEN_WITH_GRAD(tile, Tile) WIDEN_WITH_GRAD(transpose, Transpose)
  WIDEN_WITH_GRAD(tril, Tril) WIDEN_WITH_GRAD(triu, Triu) WIDEN_WITH_GRAD(where, Where) WIDEN(add_n, AddN)
  WIDEN(equal, Equal) WIDEN(fill, Fill) WIDEN(gaussian, Gaussian) WIDEN(greater_equal, GreaterEqual)
  WIDEN(greater_than, GreaterThan) WIDEN(index_put, IndexPut) WIDEN(less_equal, LessEqual) WIDEN(less_than, LessThan)
  WIDEN(max, Max) WIDEN(round, Round) WIDEN(rsqrt, Rsqrt) WIDEN(scale, Scale) WIDEN(set_value, SetValue)
  WIDEN(split, Split) WIDEN(split_with_num, SplitWithNum) WIDEN(sqrt, Sqrt) WIDEN(squared_l2_norm, SquaredL2Norm)
  WIDEN(unbind, Unbind) WIDEN(uniform, Uniform)
  WIDEN_WITH_GRAD(unsqueeze, Unsqueeze) WIDEN_WITH_GRAD(squeeze, Squeeze) WIDEN_WITH_GRAD(flatten, Flatten)
  WIDEN(dropout, DropoutRaw) WIDEN(dropout_grad, DropoutGradRaw) WIDEN(isfinite, Isfinite) WIDEN(topk, Topk)
  WIDEN(mean_grad, ReduceMeanGrad) WIDEN(sum_grad, ReduceSumGrad) WIDEN(index_put_grad, IndexPutGrad)
  WIDEN(set_value_with_tensor, SetTensorValue) WIDEN_WITH_GRAD(c_embedding, CEmbedding)
  WIDEN_WITH_GRAD(gelu, Gelu) WIDEN_WITH_GRAD(relu, Relu) WIDEN_WITH_GRAD(sigmoid, Sigmoid) WIDEN_WITH_GRAD(tanh, Tanh)
  for (DataType type : {DataType::BFLOAT16, DataType::FLOAT16}) {
    phi::Kernel kernel([](phi::KernelContext*) {}, reinterpret_cast<void*>(static_cast<AdamW>(adamw_with_master)));
    *kernel.mutable_args_def() = kernel_of("adamw", DataType::FLOAT32).args_def();
    kernel_of("adamw", type) = kernel;
  }
  for (DataType type : {DataType::FLOAT32, DataType::BFLOAT16, DataType::FLOAT16}) {
    add_embedding_grad_on_device(type);
    add_tensor_parallel_kernels(type);
  }
}
