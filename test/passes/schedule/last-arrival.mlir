// RUN: opt-tool --split-input-file --fuse-reductions --split-reductions --last-arrival %s | FileCheck %s
// RUN: opt-tool --split-input-file --fuse-reductions --schedule %s > %t
// RUN: opt-tool --split-input-file --fuse-reductions --split-reductions --last-arrival %s | opt-tool --split-input-file --schedule | diff - %t

// All that is left is to add the partial sums.
// CHECK-LABEL: func.func @little_left
// CHECK: blocks = {i2 = "i1"}
// CHECK: finishes = true
!t = tensor<4x1048576xf32>
!r = tensor<4x1xf32>
func.func @little_left(%x: !t) -> !r {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!t) -> !r
  return %s : !r
}

// -----

// Here every element waits for the sum, and the rows are too odd for teams.
// CHECK-LABEL: func.func @much_left
// CHECK: blocks = {i2 = "i1"}
// CHECK-NOT: finishes
!t = tensor<4x262145xf32>
!r = tensor<4x262145xf32>
func.func @much_left(%x: !t) -> !r {
  %m = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!t) -> tensor<4x1xf32>
  %s = "braze.sub"(%x, %m) : (!t, tensor<4x1xf32>) -> !t
  return %s : !r
}

// -----

// Finishing would take more registers than the long sweep, which would then leave the device half empty.
// CHECK-LABEL: func.func @crowded
// CHECK: blocks =
// CHECK-NOT: finishes
!t = tensor<65536x384xf32>
!r = tensor<384xf32>
func.func @crowded(%x: !t) -> (!r, !r, !r) {
  %a = "braze.reduce"(%x) {kind = "sum", dims = [0]} : (!t) -> !r
  %b = "braze.reduce"(%x) {kind = "max", dims = [0]} : (!t) -> !r
  %c = "braze.reduce"(%x) {kind = "min", dims = [0]} : (!t) -> !r
  return %a, %b, %c : !r, !r, !r
}
