// The cases that tests/gpu/test_cuda_on_host.py runs. Usage: checks NAME DTYPE
#include <sys/mman.h>

#include <map>
#include <numeric>

#include "norm_case.h"
#include "softmax_case.h"

using namespace fusedtp::cuda;

namespace {

int lanes(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 2 : dtype == Dtype::kFloat32 ? 4 : 8;
}

// The widths range from one thread a row to several tiles a row, with and without 16-byte loads.
void widths(Dtype dtype) {
  NormCase c = {dtype};
  for (const int width :
       {1, 2, 3, 7, 8, 24, 33, 64, 127, 256, 257, 768, 1023, 1032, 2560, 4097, 8192, 16384, 16385}) {
    c.widths = {width};
    c.rows = width < 128 ? 70 : width < 4096 ? 5 : 2;
    c.multiprocessors = width < 4096 ? 2 : 1;
    c.centred = true, c.bias = true;
    NormRun{c};
    c.centred = false, c.bias = false, c.rows = width < 4096 ? 3 : 1;
    NormRun{c};
  }
  NormRun({.dtype = dtype, .widths = {4097 * lanes(dtype)}, .rows = 1});
}

void ranks(Dtype dtype) {
  const std::vector<int64_t> splits[] = {{8, 8}, {1, 1, 1, 0}, {0, 5, 0, 64}, {344, 344, 343}, {0, 0}};
  for (const bool centred : {true, false}) {
    for (const auto& widths : splits)
      NormRun({.dtype = dtype, .centred = centred, .widths = widths, .rows = 5});
  }
  NormRun({.dtype = dtype, .widths = {8193, 2049 * lanes(dtype)}, .rows = 2, .multiprocessors = 1});
  NormRun({.dtype = dtype, .widths = {4097 * lanes(dtype), 0}, .rows = 1});
  std::vector<int64_t> most(kMaxNormRanks, 0);
  most[1] = 3, most[30] = 8, most.back() = 2;
  NormRun({.dtype = dtype, .weight = false, .bias = false, .widths = most, .rows = 1});
}

void options(Dtype dtype) {
  for (const auto& widths : {std::vector<int64_t>{40}, {16, 9}}) {
    for (const bool wide_parameters : {false, true}) {
      if (wide_parameters && wide(dtype) == dtype) continue;
      for (int bits = 0; bits < 8; ++bits)
        NormRun({dtype, wide_parameters, (bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0, widths});
      for (const Misaligned which : {kX, kWeight, kBias, kY, kDy, kDx}) {
        NormRun({.dtype = dtype, .wide_parameters = wide_parameters, .widths = widths, .misaligned = which});
      }
    }
    NormRun({.dtype = dtype, .widths = widths, .rows = 0});
  }
  NormRun({.dtype = dtype, .widths = {0}});
  NormRun({.dtype = dtype, .weight = false, .bias = false, .widths = {8200}, .rows = 1});
  // Only dx is misaligned, so the row's two backward kernels load in different ways.
  NormRun({.dtype = dtype, .widths = {4104}, .rows = 1, .misaligned = kDx});
}

// Blocks that take several rows in turn, the last time with some teams idle; then many rows of partials.
void many_rows(Dtype dtype) {
  NormRun({.dtype = dtype, .widths = {1}, .rows = 8200, .multiprocessors = 1});
  NormRun({.dtype = dtype, .widths = {257}, .rows = 131, .multiprocessors = 1});
  NormRun({.dtype = dtype, .widths = {129 * lanes(dtype), 1}, .rows = 131, .multiprocessors = 1});
  NormRun({.dtype = dtype, .widths = {257}, .rows = 140, .multiprocessors = 132});
  for (const int width : {257, 264})
    NormRun({.dtype = dtype, .bias = false, .widths = {width}, .rows = 40, .multiprocessors = 3});
}

void same_bits(Dtype dtype) {
  for (const auto& widths : {std::vector<int64_t>{2048}, {777, 96}}) {
    const NormCase c = {.dtype = dtype, .widths = widths, .rows = 9, .multiprocessors = 3};
    host::reversed = false;
    const std::string first = NormRun(c).bytes();
    host::reversed = true;
    require(NormRun(c).bytes() == first, "the order of the threads changed the result");
  }
}

void large_mean(Dtype dtype) {
  NormRun run({.dtype = dtype,
               .weight = false,
               .bias = false,
               .widths = {2, 2},
               .rows = 1,
               .x = {10000, 10001, 10002, 10003}});
  const double expected[] = {-1.341635, -0.447212, 0.447212, 1.341635};
  for (int i = 0; i < 4; ++i)
    require(std::abs(run.y(i / 2, i % 2) - expected[i]) < 1e-6, "the variance cancelled");
  NormRun({.dtype = dtype, .widths = {1000, 8193}, .rows = 1, .offset = 10000});

  NormRun constant(
      {.dtype = dtype, .bias = false, .widths = {999}, .rows = 1, .offset = 12345.678, .spread = 0});
  require(constant.y(0, 0) == 0, "a constant row is not its own mean");
}

char* reserve(int64_t bytes) {
  void* memory =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(memory != MAP_FAILED, "no address space");
  return static_cast<char*>(memory);
}

// Only the last block runs, on the last row, so only those pages are ever touched.
void huge(Dtype dtype) {
  constexpr int64_t kWidth = 4096, kRows = (int64_t{1} << 20) + 1;
  const int64_t row_bytes = kWidth * 16 / lanes(dtype);
  char *x = reserve(kRows * row_bytes), *out = reserve(kRows * row_bytes);
  char *saved = reserve(kRows * 16), *pairs = reserve(kRows * 16);
  char* const last_out = out + (kRows - 1) * row_bytes;
  Tensor row(dtype, kWidth);
  for (int i = 0; i < kWidth; ++i) row.set(i, i % 2 ? 1 : -1);
  std::memcpy(x + (kRows - 1) * row_bytes, row.at(), row_bytes);
  const auto expect = [&](const char* name, double size) {
    std::memcpy(row.at(), last_out, row_bytes);
    std::memset(last_out, 0xff, row_bytes);
    for (int i = 0; i < kWidth; ++i) row.expect(name, i, i % 2 ? size : -size, 1);
  };

  host::last_block_only = true;
  const Context context = {nullptr, kRows};
  const Norm norm = {kRows, kWidth, kWidth, true, dtype, false, x, nullptr};
  const NormBackward backward = {x, saved, false, nullptr, 0};
  launched(norm_statistics(norm, pairs, context));
  for (const void* statistics : {pairs, static_cast<char*>(nullptr)}) {
    launched(norm_forward(norm, {nullptr, 3, statistics, 1, {kWidth}, out, saved}, context));
    expect("y", 0.5);
  }
  launched(norm_backward_sums(norm, backward, pairs, context));
  for (const void* sums : {pairs, static_cast<char*>(nullptr)}) {
    launched(norm_input_gradient(norm, backward, sums, 1, out, context));
    expect("dx", 0.375);
  }
}

void check_pieces(Dtype dtype, int count, int64_t rows, int64_t width, bool with_bias, bool misaligned) {
  current_case = std::to_string(count) + " terms of width " + std::to_string(width);
  std::vector<Tensor> terms(count, Tensor(dtype, rows * width, misaligned));
  Tensor bias(dtype, width);
  SumPieces sum = {terms[0].at(), {}, with_bias ? bias.at() : nullptr, rows * width, width, count};
  for (int term = 0; term < count; ++term) sum.terms[term] = terms[term].at();
  std::vector<Sum> expected(sum.numel);
  for (int64_t i = 0; i < sum.numel; ++i) {
    for (int term = 0; term < count; ++term) expected[i].add(terms[term].set(i, std::sin(i * count + term)));
    if (with_bias) expected[i].add(bias.set(i % width, std::cos(i % width)));
  }
  launched(sum_pieces(sum, dtype, {nullptr, 1}));
  for (int64_t i = 0; i < sum.numel; ++i) terms[0].expect("sum", i, expected[i].value(), expected[i].sizes);
}

void pieces(Dtype dtype) {
  for (const bool with_bias : {false, true}) {
    for (const int width : {1, 12, 64, 16384, 16385}) check_pieces(dtype, 3, 2, width, with_bias, false);
    check_pieces(dtype, 1, 2, 64, with_bias, true);
    check_pieces(dtype, kMaxTerms, 2, 8, with_bias, false);
    check_pieces(dtype, 2, 0, 8, with_bias, false);
  }

  current_case = "256 + 1 + 1 - 256";  // 0 if the running sum is bfloat16
  for (const int width : {1, 8}) {
    std::vector<Tensor> terms(4, Tensor(dtype, width));
    Tensor out(dtype, width);
    const double values[] = {256, 1, 1, -256};
    for (int i = 0; i < 4 * width; ++i) terms[i / width].set(i % width, values[i / width]);
    const SumPieces sum = {
        out.at(), {terms[0].at(), terms[1].at(), terms[2].at(), terms[3].at()}, nullptr, width, width, 4};
    launched(sum_pieces(sum, dtype, {nullptr, 1}));
    for (int i = 0; i < width; ++i) require(out.get(i) == 2, "the sum is not 2");
  }
}

// Splits the middle rows of [2, rows + 2, all widths] into dense tensors.
void check_copies(Dtype dtype, int rows, const std::vector<int64_t>& widths, bool misaligned) {
  current_case = std::to_string(widths.size()) + " copies, the first of width " + std::to_string(widths[0]);
  const int64_t total = std::accumulate(widths.begin(), widths.end(), int64_t{0});
  Tensor joined(dtype, 2 * (rows + 2) * total, misaligned);
  for (int64_t i = 0; i < 2 * (rows + 2) * total; ++i) joined.set(i, std::sin(i));
  const int64_t item = static_cast<char*>(joined.at(1)) - static_cast<char*>(joined.at(0));
  std::vector<Tensor> parts;
  for (int64_t width : widths) parts.emplace_back(dtype, 2 * rows * width);

  CopyBlocks all = {};
  for (int64_t column = 0; int64_t width : widths) {
    all.copies[all.count] = {parts[all.count].at(),
                             joined.at(total + column),
                             {rows * width * item, width * item},
                             {(rows + 2) * total * item, total * item},
                             width * item,
                             2,
                             rows};
    ++all.count;
    column += width;
  }
  launched(copy_blocks(all, {nullptr, 1}));
  for (int64_t part = 0, column = 0; part < all.count; column += widths[part++]) {
    for (int64_t i = 0; i < 2 * rows * widths[part]; ++i) {
      const int64_t row = i / widths[part], source_row = row / rows * (rows + 2) + row % rows + 1;
      require(parts[part].get(i) == joined.get(source_row * total + column + i % widths[part]),
              "a value differs");
    }
  }
}

void copies(Dtype dtype) {
  for (const bool misaligned : {false, true}) check_copies(dtype, 37, {2400, 8, 128}, misaligned);
  check_copies(dtype, 300, {3, 1}, false);
  check_copies(dtype, 1, std::vector<int64_t>(kMaxCopies, 8), false);
}

// Goes past 2^32 logits. Only the last block runs, as in huge().
void huge_softmax(Dtype dtype) {
  constexpr int64_t kClasses = 4096, kRows = (int64_t{1} << 20) + 1;
  current_case = "the last of many rows of logits";
  Tensor row(dtype, kClasses), above(wide(dtype), kUpstreamValues);
  for (int i = 0; i < kClasses; ++i) row.set(i, 3);
  for (int i = 0; i < kUpstreamValues; ++i) above.set(i, i == 0);
  const auto last_of_many = [](Tensor& last) {
    const int64_t bytes = last.bytes().size();
    char* all = reserve(kRows * bytes);
    std::memcpy(all + (kRows - 1) * bytes, last.at(), bytes);
    return all;
  };
  char *values = last_of_many(row), *sums = reserve(kRows * 64), *statistics = reserve(kRows * 64);
  const Logits logits = {kRows,   kClasses, kClasses,
                         dtype,   values,   reinterpret_cast<int64_t*>(reserve(kRows * 8)),
                         nullptr, 1,        0};

  host::last_block_only = true;
  launched(sum_rows({logits, false, sums}, {}));
  launched(merge_rows({kRows, 1, sums, statistics}, wide(dtype), {}));
  launched(logit_gradient({logits, statistics, last_of_many(above), values, kClasses}, {}));
  host::last_block_only = false;
  std::memcpy(row.at(), values + (kRows - 1) * row.bytes().size(), row.bytes().size());
  for (int i = 0; i < kClasses; ++i)
    row.expect("gradient", i, (i == 0) - 1.0 / kClasses, (i == 0) + 9.0 / kClasses);
}

// Variants 0 and 1 have plain sums, 2 and 3 detailed sums, and 4 and 5 class weights. Odd ones have a cap.
SoftmaxCase variant(int number, Dtype dtype, const std::vector<int64_t>& classes, int64_t rows = kRowKinds) {
  return {dtype, classes, number % 2 == 1, number >= 2, number >= 4, Output(number % 3), rows};
}

void softmax(Dtype dtype) {
  const int64_t pack = lanes(dtype), warp = 8 * 32 * pack;
  for (int number = 0; number < 6; ++number) {
    SoftmaxRun(variant(number, dtype, {3, 0, 5 * pack + 1, 1}));
    // Three warps, whose last round of loads is not full.
    const SoftmaxCase c = variant(number, dtype, {2 * warp + 37 * pack + 3}, 5);
    const std::string first = SoftmaxRun(c).bytes();
    host::reversed = true;
    require(SoftmaxRun(c).bytes() == first, "the order of the threads changed the result");
    host::reversed = false;
  }
  SoftmaxRun(variant(2, dtype, {1}));
  SoftmaxRun(variant(2, dtype, {2 * pack + 3}, kRowKinds * (2 * pack + 3)));
  SoftmaxRun(variant(4, dtype, {2, 1}, 130));                // two blocks merge
  SoftmaxRun(variant(2, dtype, {17 * warp + pack + 1}, 2));  // the largest block
  huge_softmax(dtype);
}

void softmax_sweep(Dtype dtype) {
  const int64_t pack = lanes(dtype), warp = 8 * 32 * pack;
  for (int number = 0; number < 6; ++number) {
    for (const Output output : {kInPlace, kBeside, kShifted}) {
      const auto run = [&](const std::vector<int64_t>& classes, int64_t rows) {
        SoftmaxCase c = variant(number, dtype, classes, rows);
        c.output = output;
        SoftmaxRun{c};
      };
      for (int64_t classes = 1; classes <= 3 * pack; ++classes) run({classes}, 8 * kRowKinds);
      for (const int64_t edge : {warp / 8, warp / 2, warp}) run({edge - 1, edge, edge + pack}, kRowKinds);
      run(std::vector<int64_t>(64, 3), kRowKinds);
    }
    SoftmaxRun(variant(number, dtype, {128256, 23680}));
  }
}

}  // namespace

int main(int, char** arguments) {
  const std::map<std::string, void (*)(Dtype)> checks = {{"widths", widths},
                                                         {"ranks", ranks},
                                                         {"options", options},
                                                         {"many_rows", many_rows},
                                                         {"same_bits", same_bits},
                                                         {"large_mean", large_mean},
                                                         {"huge", huge},
                                                         {"pieces", pieces},
                                                         {"copies", copies},
                                                         {"softmax", softmax},
                                                         {"softmax_sweep", softmax_sweep}};
  const std::map<std::string, Dtype> dtypes = {{"float64", Dtype::kFloat64},
                                               {"float32", Dtype::kFloat32},
                                               {"bfloat16", Dtype::kBFloat16},
                                               {"float16", Dtype::kFloat16}};
  checks.at(arguments[1])(dtypes.at(arguments[2]));
}
