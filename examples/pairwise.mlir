// (a - b).sum(-1).amax(-1), for a of N x 1 x K and b of 1 x N x K.
//
//   opt-tool --fuse-reductions examples/pairwise.mlir
//
// leaves one kernel, and no N x N tensor.
func.func @main(%a: tensor<16384x1x5xf32>, %b: tensor<1x16384x5xf32>) -> tensor<16384xf32> {
  %gaps = "braze.sub"(%a, %b) : (tensor<16384x1x5xf32>, tensor<1x16384x5xf32>) -> tensor<16384x16384x5xf32>
  %sums = "braze.reduce"(%gaps) {kind = "sum", dims = [2]} : (tensor<16384x16384x5xf32>) -> tensor<16384x16384xf32>
  %most = "braze.reduce"(%sums) {kind = "max", dims = [1]} : (tensor<16384x16384xf32>) -> tensor<16384xf32>
  return %most : tensor<16384xf32>
}
