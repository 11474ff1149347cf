// The C functions around attention do what the C++ calls do.
#include <thread>

#include "c_fixture.hpp"
#include "foveal/gemm.hpp"
#include "foveal/merge.hpp"
#include "foveal/quantize.hpp"

namespace foveal::c_test {
namespace {

TEST_F(CInterface, EachThreadHasItsOwnMessage) {
  EXPECT_EQ(foveal_merge(nullptr, nullptr), FOVEAL_INVALID_ARGUMENT);
  std::thread([] {
    EXPECT_STREQ(foveal_last_error(), "");
    EXPECT_REFUSAL(foveal_to_int8(nullptr, nullptr), FOVEAL_INVALID_ARGUMENT, "foveal_to_int8");
  }).join();
  EXPECT_STREQ(foveal_last_error(), "foveal_merge: args is NULL, but is required.");
}

TEST_F(CInterface, TheLibraryHasTheHeadersVersion) {
  const int64_t version = foveal_version();
  EXPECT_EQ(join(std::array{version / 1000000, version / 1000 % 1000, version % 1000}, "."),
            FOVEAL_VERSION_STRING);
}

TEST_F(CInterface, MergesInBothPasses) {
  const std::vector<int64_t> shape{2, 3, 5, 8}, rows{2, 3, 5};
  const auto part_of = [](Twin& output, Twin& lse) {
    return PartialResult{output.desc, lse.desc, output.in().data, lse.in().data};
  };
  Twin &a = input(shape), &b = input(shape), &a_lse = input(rows), &b_lse = input(rows);
  Twin &out = result(shape), &lse = result(rows);
  const std::array<const foveal_tensor*, 2> outputs{a, b}, lses{a_lse, b_lse};
  const std::array parts{part_of(a, a_lse), part_of(b, b_lse)};
  foveal_merge_args args{sizeof(args), 2, outputs.data(), lses.data(), out, lse.c_floats()};
  EXPECT_OK(foveal_merge(&args, nullptr));
  merge(parts, out.desc, out.out().data, lse.cpp_floats());

  Twin &d_out = input(shape), &d_lse = input(rows), &d_a = result(shape), &d_b = result(shape);
  Twin &d_a_lse = result(rows), &d_b_lse = result(rows);
  const std::array<void*, 2> d_outputs{d_a.tensor.data, d_b.tensor.data};
  const std::array d_lses{d_a_lse.c_floats(), d_b_lse.c_floats()};
  const foveal_merge_backward_args backward{
      sizeof(backward), 2, outputs.data(), lses.data(), d_out, d_lse, d_outputs.data(),
      d_lses.data()};
  EXPECT_OK(foveal_merge_backward(&backward, nullptr));
  merge_backward(parts, part_of(d_out, d_lse),
                 std::array{PartialGradients{d_a.out().data, d_a_lse.out().data},
                            PartialGradients{d_b.out().data, d_b_lse.out().data}});

  args.part_lses = nullptr;
  EXPECT_REFUSAL(foveal_merge(&args, nullptr), FOVEAL_INVALID_ARGUMENT, "part_lses is NULL");
  args.parts = -1;
  EXPECT_REFUSAL(foveal_merge(&args, nullptr), FOVEAL_INVALID_ARGUMENT, "parts is -1");
}

TEST_F(CInterface, QuantisesToInt8AndBack) {
  const std::vector<int64_t> shape{2, 3, 100, 16};
  const foveal_groups groups{sizeof(groups), 128, 32, FOVEAL_PER_THREAD_KEY};
  const quantize::Groups cpp_groups{128, 32, quantize::PerThread::key};
  int64_t count = 0;
  EXPECT_OK(foveal_scale_count(nullptr, 100, &count));
  EXPECT_EQ(count, quantize::scale_count({}, 100));
  EXPECT_OK(foveal_scale_count(&groups, 100, &count));
  Twin &x = input(shape, float16), &mean = input({2, 3, 16}, float16), &codes = result(shape, int8);
  Twin &scales = result({2, 3, count}), &back = result(shape);
  const double multiplier = 0.7;
  const foveal_to_int8_args to{sizeof(to), x,    codes,       scales,
                               &groups,    mean, &multiplier, FOVEAL_INT8_TRITON};
  EXPECT_OK(foveal_to_int8(&to, nullptr));
  quantize::to_int8(x.in(), {cpp_groups, mean.in(), multiplier, quantize::Int8Rule::triton},
                    codes.out(), scales.out());
  const foveal_from_int8_args from{sizeof(from), codes, scales, back, &groups};
  EXPECT_OK(foveal_from_int8(&from, nullptr));
  quantize::from_int8(codes.in(), scales.in(), cpp_groups, back.out());
}

TEST_F(CInterface, QuantisesByChannel) {
  const std::vector<int64_t> shape{2, 3, 100, 16}, channels{2, 3, 16};
  Twin &x = input(shape), &codes = result({2, 3, 16, 128}, float8_e4m3fn),
       &scales = result(channels);
  Twin &subtracted = result(channels), &mean = result(channels), &powers = result(channels),
       &normal = result(shape);
  run_in_least_workspace(foveal_to_fp8, foveal_quantize_workspace,
                         {sizeof(foveal_to_fp8_args), x, codes, scales, 224, subtracted},
                         &x.tensor);
  quantize::to_fp8(x.in(), 224, codes.out(), scales.out(), subtracted.out(), cpp_);
  constexpr uint64_t kSize = sizeof(foveal_per_channel_args);
  run_in_least_workspace(foveal_token_mean, foveal_quantize_workspace, {kSize, x, mean}, &x.tensor);
  quantize::token_mean(x.in(), mean.out(), cpp_);
  run_in_least_workspace(foveal_power_of_two_scales, foveal_quantize_workspace, {kSize, x, powers},
                         &x.tensor);
  quantize::power_of_two_scales(x.in(), powers.out(), cpp_);
  const foveal_normalize_args args{sizeof(args), x, normal, mean, scales};
  EXPECT_OK(foveal_normalize(&args, nullptr));
  quantize::normalize(x.in(), mean.in(), scales.in(), normal.out());
}

TEST_F(CInterface, ConvertsAndTransposes) {
  Twin &x = input({70, 24}, float8_e5m2), &descale = input({}), &bias = input({24}),
       &addend = input({70, 24});
  Twin &before = input({70, 24}), &scale = input({}), &amax = input({}),
       &y = result({70, 24}, float8_e4m3fn);
  Twin &turned = result({24, 70}, float8_e4m3fn), &sums = result({24}), &z = result({70, 24});
  addend.c_floats()[5] = addend.cpp_floats()[5] = std::numeric_limits<float>::infinity();
  run_in_least_workspace(
      foveal_fp8_convert, foveal_fp8_convert_workspace,
      {sizeof(foveal_fp8_convert_args), x, descale, bias, addend, FOVEAL_ACTIVATION_GELU_GRADIENT,
       before, 1, scale, amax, y, turned, sums, z});
  fp8::convert({x.in(),
                descale.in(),
                bias.in(),
                addend.in(),
                fp8::Activation::gelu_gradient,
                before.in(),
                true,
                {scale.in(), amax.out()},
                y.out(),
                turned.out(),
                sums.out(),
                z.out()},
               cpp_);

  Twin &moved = result({24, 70}, float8_e5m2), &x_sums = result({24});
  run_in_least_workspace(foveal_fp8_transpose, foveal_fp8_transpose_workspace,
                         {sizeof(foveal_fp8_transpose_args), x, moved, descale, x_sums});
  fp8::transpose({x.in(), descale.in(), moved.out(), x_sums.out()}, cpp_);
}

TEST_F(CInterface, NormalisesLayersInBothPasses) {
  Twin &x = input({9, 24}), &weight = input({24}), &bias = input({24}), &scale = input({}),
       &amax = input({});
  Twin &y = result({9, 24}, float8_e4m3fn), &mean = result({9}), &rstd = result({9});
  const double eps = 0;
  const fp8::Normalization norm{x.in(), weight.in(), true};
  const foveal_fp8_layer_norm_args args{sizeof(args), x,     weight, y,    mean, rstd,
                                        bias,         scale, amax,   &eps, 1};
  EXPECT_OK(foveal_fp8_layer_norm(&args, nullptr));
  fp8::layer_norm(
      {norm, bias.in(), eps, false, {scale.in(), amax.out()}, y.out(), mean.out(), rstd.out()});

  Twin &d_y = input({9, 24}), &d_x = result({9, 24}), &d_weight = result({24}),
       &d_bias = result({24});
  run_in_least_workspace(foveal_fp8_layer_norm_backward, foveal_fp8_layer_norm_backward_workspace,
                         {sizeof(foveal_fp8_layer_norm_backward_args), x, weight, d_y, mean, rstd,
                          d_x, d_weight, d_bias, 1});
  fp8::layer_norm_backward(
      {norm, d_y.in(), mean.in(), rstd.in(), d_x.out(), d_weight.out(), d_bias.out()}, cpp_);
}

TEST_F(CInterface, UpdatesScales) {
  Twin &history = input({4, 6}), &scale = result({6}), &descale = result({6});
  const foveal_fp8_update_scales_args plain{sizeof(plain), history, scale, descale};
  EXPECT_OK(foveal_fp8_update_scales(&plain, nullptr));
  fp8::update_scales({history.out(), scale.out(), descale.out()});

  Twin &other = input({4, 6}), &scale2 = result({6}), &descale2 = result({6}),
       &keep = input({6}, boolean, {0, 1, 0, 0, 1, 0});
  const foveal_fp8_update_scales_args full{
      sizeof(full), other, scale2, descale2, FOVEAL_FLOAT8_E5M2, 2, FOVEAL_AMAX_MOST_RECENT, 1,
      nullptr,      keep};
  EXPECT_OK(foveal_fp8_update_scales(&full, nullptr));
  fp8::update_scales({other.out(), scale2.out(), descale2.out(), float8_e5m2, 2,
                      fp8::AmaxRule::most_recent, false, std::nullopt, keep.in()});
}

TEST_F(CInterface, MultipliesMatrices) {
  Twin &a = input({10, 32}, float8_e4m3fn), &b = input({32, 24}, float8_e5m2),
       &a_descale = input({}), &b_descale = input({});
  Twin &bias = input({24}), &scale = input({}), &amax = input({}), &y = input({10, 24});
  Twin &z = result({10, 24}), &sums = result({24}), &a_sums = result({10});
  run_in_least_workspace(foveal_fp8_gemm, foveal_fp8_gemm_workspace,
                         {sizeof(foveal_fp8_gemm_args), a, b, y, a_descale, b_descale, bias,
                          FOVEAL_ACTIVATION_GELU, nullptr, 1, 0, 0, scale, amax, z, sums, a_sums});
  fp8::gemm({a.in(),
             b.in(),
             a_descale.in(),
             b_descale.in(),
             bias.in(),
             true,
             fp8::Activation::gelu,
             std::nullopt,
             false,
             false,
             {scale.in(), amax.out()},
             y.out(),
             z.out(),
             sums.out(),
             a_sums.out()},
            cpp_);
}

}  // namespace
}  // namespace foveal::c_test
