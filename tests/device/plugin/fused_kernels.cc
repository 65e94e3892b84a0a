// The operators that only a GPU has, in plain loops. Each refuses the types and shapes that Paddle's CUDA source does.
#include <cmath>

#include "kernels.h"
#include "plugin.h"

namespace {

struct Values {
  Context context;
  Widening wide{context};

  const float* of(In tensor) { return wide(tensor).data<float>(); }
  float* zeros(Out tensor) {
    if (!tensor) return nullptr;
    Out result = wide(tensor);
    return std::fill_n(context.Alloc<float>(result), result->numel(), 0.0f) - result->numel();
  }
};

// FlashMask: for each key, `limits` gives the first query that no longer sees it; without `is_causal`, also the first
// that does.
struct Attention {
  int64_t length, heads, key_heads, width;
  const int32_t* limits;
  bool is_causal;

  Attention(In query, In key, In value, In rows, float dropout, bool causal) : is_causal(causal) {
    require(is_half(query.dtype()) && key.dtype() == query.dtype() && value.dtype() == query.dtype(),
            "flashmask_attention takes queries, keys and values of one 16-bit type");
    require(query.dims().size() == 4 && key.dims() == value.dims(), "flashmask_attention: [batch, length, heads, width]");
    length = query.dims()[1], heads = query.dims()[2], key_heads = key.dims()[2], width = query.dims()[3];
    require(width % 8 == 0 && width <= 256 && key.dims()[3] == width, "flashmask_attention: a width of 8, 16 ... 256");
    require(heads % key_heads == 0, "flashmask_attention: the key heads must divide the query heads");
    require(rows.dtype() == DataType::INT32, "flashmask_attention: startend_row_indices must be int32");
    require(query.dims()[0] == 1 && rows.numel() == length * (causal ? 1 : 2) && !dropout,
            "only one row, one mask for all heads and no dropout are implemented here");
    limits = rows.data<int32_t>();
  }

  bool sees(int64_t query, int64_t key) const {
    return is_causal ? key <= query && query < limits[key] : limits[2 * key + 1] <= query && query < limits[2 * key];
  }

  static float dot(const float* left, const float* right, int64_t count) {
    float sum = 0;
    for (int64_t place = 0; place < count; place++) sum += left[place] * right[place];
    return sum;
  }

  // Calls `use(where the query is, where the key is, its share of attention)` for each pair that attends.
  template <class Use>
  void for_each_pair(const float* queries, const float* keys, Use use) const {
    std::vector<std::pair<int64_t, float>> seen;
    for (int64_t token = 0; token < length; token++) {
      for (int64_t head = 0; head < heads; head++) {
        const int64_t query = (token * heads + head) * width;
        float peak = -INFINITY, total = 0;
        seen.clear();
        for (int64_t other = 0; other < length; other++) {
          if (!sees(token, other)) continue;
          const int64_t key = (other * key_heads + head / (heads / key_heads)) * width;
          peak = std::max(peak, seen.emplace_back(key, dot(queries + query, keys + key, width) * scale()).second);
        }
        for (auto& [key, score] : seen) total += score = std::exp(score - peak);
        for (auto& [key, score] : seen) use(query, key, score / total);
      }
    }
  }

  float scale() const { return 1 / std::sqrt(float(width)); }
};

void flashmask(Context context, In query, In key, In value, In rows, MaybeIn, float dropout, bool causal, bool, bool,
               const std::string&, Out output, Out, Out log_sums, Out seed) {
  const Attention attention(query, key, value, rows, dropout, causal);
  Values values{context};
  const float* given = values.of(value);
  float* result = values.zeros(output);
  attention.for_each_pair(values.of(query), values.of(key), [&](int64_t query, int64_t key, float share) {
    for (int64_t place = 0; place < attention.width; place++) result[query + place] += share * given[key + place];
  });
  values.wide.round_results();
  // The backward pass keeps these on a GPU, so they count towards memory here too.
  context.Alloc<float>(&log_sums->Resize({1, attention.heads, attention.length}));
  context.Alloc<int64_t>(&seed->Resize({2}));
}

void flashmask_grad(Context context, In query, In key, In value, In rows, In output, In, In, In output_grad,
                    float dropout, bool causal, Out query_grad, Out key_grad, Out value_grad) {
  const Attention attention(query, key, value, rows, dropout, causal);
  require(output_grad.dtype() == query.dtype(), "flashmask_attention_grad: the gradient has another type");
  Values values{context};
  const float *queries = values.of(query), *keys = values.of(key), *given = values.of(value);
  const float *result = values.of(output), *grad = values.of(output_grad);
  float *of_query = values.zeros(query_grad), *of_key = values.zeros(key_grad), *of_value = values.zeros(value_grad);
  const int64_t width = attention.width;
  attention.for_each_pair(queries, keys, [&](int64_t query, int64_t key, float share) {
    const float gain = Attention::dot(grad + query, given + key, width) - Attention::dot(grad + query, result + query, width);
    const float of_score = share * gain * attention.scale();
    for (int64_t place = 0; place < width; place++) {
      if (of_query) of_query[query + place] += of_score * keys[key + place];
      if (of_key) of_key[key + place] += of_score * queries[query + place];
      if (of_value) of_value[key + place] += share * grad[query + place];
    }
  });
  values.wide.round_results();
}

// `sign` is -1 for the gradient, which is the rotation back.
void rotate(Context context, MaybeIn sin, MaybeIn cos, MaybeIn positions, bool pairs_neighbours, bool time_major,
            std::vector<std::pair<const DenseTensor*, Out>> tensors, float sign) {
  require(sin && cos && !positions && !time_major, "only rotary tables by the token's place are implemented here");
  Values values{context};
  const float *sines = values.of(*sin), *cosines = values.of(*cos);
  for (auto& [tensor, output] : tensors) {
    if (!tensor || !output) continue;
    require(tensor->dims().size() == 4 && tensor->dims()[3] % 2 == 0, "fused rotary: [batch, length, heads, even width]");
    const int64_t length = tensor->dims()[1], heads = tensor->dims()[2], width = tensor->dims()[3];
    require(sin->dtype() == tensor->dtype() && cos->dtype() == tensor->dtype(), "fused rotary: tables of another type");
    require(sin->dims() == cos->dims() && sin->numel() == length * width, "fused rotary: tables of [length, width]");
    const float* given = values.of(*tensor);
    float* result = values.zeros(output);
    for (int64_t place = 0; place < tensor->numel(); place++) {
      const int64_t column = place % width, angle = place / (width * heads) % length * width + column;
      const bool is_first = pairs_neighbours ? column % 2 == 0 : column < width / 2;
      const int64_t partner = (is_first ? 1 : -1) * (pairs_neighbours ? 1 : width / 2);
      const float sine = sines[sign > 0 ? angle : angle + partner];
      result[place] = given[place] * cosines[angle] + (is_first ? -sign : sign) * given[place + partner] * sine;
    }
  }
  values.wide.round_results();
}

void rotary(Context context, In query, MaybeIn key, MaybeIn value, MaybeIn sin, MaybeIn cos, MaybeIn positions,
            bool neox, bool time_major, float, Out new_query, Out new_key, Out new_value) {
  rotate(context, sin, cos, positions, neox, time_major,
         {{&query, new_query}, {key.get_ptr(), new_key}, {value.get_ptr(), new_value}}, 1);
}

void rotary_grad(Context context, MaybeIn sin, MaybeIn cos, MaybeIn positions, In query, MaybeIn key, MaybeIn value,
                 bool neox, bool time_major, float, Out of_query, Out of_key, Out of_value) {
  rotate(context, sin, cos, positions, neox, time_major,
         {{&query, of_query}, {key.get_ptr(), of_key}, {value.get_ptr(), of_value}}, -1);
}

void rms_norm(Context context, In hidden, In weight, float epsilon, Out output, Out inverse_rms) {
  const int64_t width = weight.numel();
  require(hidden.dims().size() == 2 && hidden.dims()[1] == width, "fused_rms_norm_ext: [rows, width] and [width]");
  Values values{context};
  const float *given = values.of(hidden), *scale = values.of(weight);
  float *result = values.zeros(output), *inverse = context.Alloc<float>(&inverse_rms->Resize({hidden.dims()[0]}));
  for (int64_t row = 0; row < hidden.dims()[0]; row++, given += width, result += width) {
    inverse[row] = 1 / std::sqrt(Attention::dot(given, given, width) / width + epsilon);
    for (int64_t place = 0; place < width; place++) result[place] = given[place] * inverse[row] * scale[place];
  }
  values.wide.round_results();
}

void rms_norm_grad(Context context, In hidden, In weight, In inverse_rms, In output_grad, float, Out hidden_grad,
                   Out weight_grad) {
  const int64_t width = weight.numel();
  Values values{context};
  const float *given = values.of(hidden), *scale = values.of(weight), *grad = values.of(output_grad);
  float *of_hidden = values.zeros(hidden_grad), *of_weight = values.zeros(weight_grad);
  for (int64_t row = 0; row < hidden.dims()[0]; row++, given += width, grad += width) {
    const float inverse = inverse_rms.data<float>()[row];
    float along = 0;
    for (int64_t place = 0; place < width; place++) along += grad[place] * scale[place] * given[place] * inverse / width;
    for (int64_t place = 0; place < width; place++) {
      const float normed = given[place] * inverse;
      if (of_hidden) of_hidden[row * width + place] = (grad[place] * scale[place] - normed * along) * inverse;
      if (of_weight) of_weight[place] += grad[place] * normed;
    }
  }
  values.wide.round_results();
}

// The weight of weight_only_linear, as `weight_quantize` lays it out for compute capabilities 7.5 to 9.0.
struct Integers {
  int64_t bits, inputs, outputs, group_size;
  const uint8_t* bytes;
  const float* scales;

  Integers(Values& values, In rows, In weight, MaybeIn bias, In scale, const std::string& kind, int arch, int group)
      : bits(kind == "int4" ? 4 : 8), inputs(weight.dims()[1]), outputs(weight.dims()[0] * 8 / bits) {
    require(kind == "int4" || kind == "int8", "weight_only_linear: weight_dtype is int4 or int8");
    require(arch == 75 || arch == 80 || arch == 86 || arch == 89 || arch == 90, "weight_only_linear: another arch");
    require(group == -1 || group == 64 || group == 128, "weight_only_linear: group_size is -1, 64 or 128");
    require(is_half(rows.dtype()) && scale.dtype() == rows.dtype(), "weight_only_linear: rows and scales of one 16-bit type");
    require(weight.dtype() == DataType::INT8 && !bias, "weight_only_linear: an int8 weight, and here no bias");
    require(inputs % 64 == 0 && weight.dims()[0] % 16 == 0, "weight_only_linear: whole tiles of 64 inputs and 16 rows");
    group_size = group > 0 ? group : inputs;
    require(scale.dims() == (group > 0 ? phi::DDim{inputs / group, outputs} : common::make_ddim({outputs})),
            "weight_only_linear: scales of [outputs], or of [groups, outputs]");
    bytes = static_cast<const uint8_t*>(weight.data()), scales = values.of(scale);
  }

  float at(int64_t input, int64_t output) const {
    const int64_t count = 16 / bits, within = input % (8 * count);
    const int64_t tile = (output / count * (inputs / 64) + input / 64) * count + output % count;
    const int64_t place = tile * 64 + input % 64 - within + within % 8 * count + within / 8;
    const int code = bits == 8 ? bytes[place] - 128 : (bytes[place / 2] >> place % 2 * 4 & 15) - 8;
    return code * scales[input / group_size * outputs + output];
  }

  // Calls `use(the place in the rows, the place in their product, the weight between them)`.
  template <class Use>
  void for_each_term(int64_t rows, Use use) const {
    for (int64_t output = 0; output < outputs; output++) {
      for (int64_t input = 0; input < inputs; input++) {
        const float weight = at(input, output);
        for (int64_t row = 0; row < rows; row++) use(row * inputs + input, row * outputs + output, weight);
      }
    }
  }
};

void weight_only(Context context, In rows, In weight, MaybeIn bias, In scale, const std::string& kind, int arch,
                 int group, Out output) {
  Values values{context};
  const Integers integers(values, rows, weight, bias, scale, kind, arch, group);
  const float* given = values.of(rows);
  float* result = values.zeros(output);
  integers.for_each_term(rows.numel() / integers.inputs,
                         [&](int64_t from, int64_t to, float factor) { result[to] += given[from] * factor; });
  values.wide.round_results();
}

void weight_only_grad(Context context, In rows, In weight, MaybeIn bias, In scale, In output_grad,
                      const std::string& kind, int arch, int group, Out rows_grad) {
  require(group == -1, "weight_only_linear_grad takes only one scale for each output");
  require(arch == 80 || arch == 86 || arch == 90, "weight_only_linear_grad: another arch");
  require(output_grad.dtype() == rows.dtype(), "weight_only_linear_grad: the gradient has another type");
  Values values{context};
  const Integers integers(values, rows, weight, bias, scale, kind, arch, group);
  const float* grad = values.of(output_grad);
  float* result = values.zeros(rows_grad);
  integers.for_each_term(output_grad.numel() / integers.outputs,
                         [&](int64_t from, int64_t to, float factor) { result[from] += grad[to] * factor; });
  values.wide.round_results();
}

template <class... Arguments>
void add(const std::string& name, void (*function)(Context, Arguments...), std::vector<DataType> types) {
  for (DataType type : types) {
    phi::Kernel kernel([](phi::KernelContext*) {}, reinterpret_cast<void*>(function));
    auto& described = *kernel.mutable_args_def();
    const auto describe = [&](const std::type_index kind) {
      const auto cpu = phi::Backend::CPU;
      if (kind == typeid(Out)) described.AppendOutput(cpu, phi::DataLayout::ALL_LAYOUT, type, kind);
      if (kind == typeid(In) || kind == typeid(MaybeIn)) described.AppendInput(cpu, phi::DataLayout::ALL_LAYOUT, type, kind);
    };
    (describe(typeid(Arguments)), ...);
    kernel_of(name, type) = kernel;
  }
}

}  // namespace

void add_fused_kernels() {
  const auto float32 = DataType::FLOAT32, float16 = DataType::FLOAT16, bfloat16 = DataType::BFLOAT16;
  add("flashmask_attention", flashmask, {float16, bfloat16});
  add("flashmask_attention_grad", flashmask_grad, {float16, bfloat16});
  add("fused_rotary_position_embedding", rotary, {float32, float16, bfloat16});
  add("fused_rotary_position_embedding_grad", rotary_grad, {float32, float16, bfloat16});
  add("weight_only_linear", weight_only, {float16, bfloat16});
  add("weight_only_linear_grad", weight_only_grad, {float16, bfloat16});
  // As on a GPU, the norm has no float16 kernel.
  add("fused_rms_norm_ext", rms_norm, {float32, bfloat16});
  add("fused_rms_norm_ext_grad", rms_norm_grad, {float32, bfloat16});
}
