// RUN: opt-tool --split-input-file --fold-batches %s | FileCheck %s

// CHECK-LABEL: @sliced
// CHECK: "braze.contract"{{.*}} (tensor<32x16xf32, {strides = [20, 1]}>, tensor<16x2xf32>) -> tensor<32x2xf32>
// CHECK-NEXT: "braze.view"{{.*}} {index = ["4*d0 + d1", "d2"], offset = 0 : i64}
!x = tensor<8x4x16xf32, {strides = [80, 20, 1]}>
!w = tensor<8x16x2xf32, {strides = [0, 2, 1]}>
func.func @sliced(%x: !x, %w: !w) -> tensor<8x4x2xf32> {
  %y = "braze.contract"(%x, %w) : (!x, !w) -> tensor<8x4x2xf32>
  return %y : tensor<8x4x2xf32>
}

// -----

// The rows of the one product are in the order of memory, so its result is read transposed.
// CHECK-LABEL: @batch_fastest
// CHECK: "braze.contract"{{.*}} (tensor<32x16xf32, {strides = [1, 32]}>, tensor<16x2xf32>) -> tensor<32x2xf32>
// CHECK-NEXT: "braze.view"{{.*}} {index = ["d0 + 8*d1", "d2"]}
!x = tensor<8x4x16xf32, {strides = [1, 8, 32]}>
!w = tensor<8x16x2xf32, {strides = [0, 2, 1]}>
func.func @batch_fastest(%x: !x, %w: !w) -> tensor<8x4x2xf32> {
  %y = "braze.contract"(%x, %w) : (!x, !w) -> tensor<8x4x2xf32>
  return %y : tensor<8x4x2xf32>
}

// -----

// CHECK-LABEL: @gaps
// CHECK: "braze.contract"{{.*}} -> tensor<8x4x2xf32>
!x = tensor<8x4x16xf32, {strides = [80, 16, 1]}>
!w = tensor<8x16x2xf32, {strides = [0, 2, 1]}>
func.func @gaps(%x: !x, %w: !w) -> tensor<8x4x2xf32> {
  %y = "braze.contract"(%x, %w) : (!x, !w) -> tensor<8x4x2xf32>
  return %y : tensor<8x4x2xf32>
}

// -----

// CHECK-LABEL: @attention
// CHECK: "braze.contract"{{.*}} -> tensor<8x4x4xf32>
// CHECK: "braze.contract"{{.*}} -> tensor<8x4x4xf32>
!x = tensor<8x4x4xf32>
!w = tensor<8x4x4xf32, {strides = [0, 4, 1]}>
func.func @attention(%q: !x, %k: !w, %v: !w) -> !x {
  %s = "braze.contract"(%q, %k) {scores = true} : (!x, !w) -> !x
  %p = "braze.exp"(%s) : (!x) -> !x
  %y = "braze.contract"(%p, %v) : (!x, !w) -> !x
  return %y : !x
}
