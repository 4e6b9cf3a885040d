// RUN: opt-tool --split-input-file --fuse-reductions --plan %s | FileCheck %s
// RUN: opt-tool --split-input-file --fuse-reductions --schedule %s > %t
// RUN: FileCheck %s --check-prefix=LOOPS < %t
// RUN: opt-tool --split-input-file --fuse-reductions --split-reductions %s | opt-tool --split-input-file --schedule | diff - %t

// The teams that the device holds take the rows in turn.
// CHECK-LABEL: func.func @used_again
// CHECK: teams = true, tilings = [{axis = "i0", loop = true, programs = 16 : i64}, {axis = "i1", programs = "each", tile = 4096 : i64}]
// LOOPS-LABEL: func.func @used_again
// LOOPS: scf.for
// LOOPS: "loop.meet"
// LOOPS-SAME: count = 64
// LOOPS-NOT: "loop.grid"
!t = tensor<64x262144xf32>
func.func @used_again(%x: !t) -> !t {
  %m = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!t) -> tensor<64x1xf32>
  %s = "braze.sub"(%x, %m) : (!t, tensor<64x1xf32>) -> !t
  return %s : !t
}

// -----

// Nothing waits for the sum.
// CHECK-LABEL: func.func @read_once
// CHECK-NOT: teams = true
// LOOPS-LABEL: func.func @read_once
// LOOPS-NOT: "loop.meet"
func.func @read_once(%x: tensor<64x262144xf32>) -> tensor<64x1xf32> {
  %m = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (tensor<64x262144xf32>) -> tensor<64x1xf32>
  return %m : tensor<64x1xf32>
}

// -----

// The row does not fit on the chip.
// CHECK-LABEL: func.func @too_long
// CHECK-NOT: teams = true
!t = tensor<2x8388608xf32>
func.func @too_long(%x: !t) -> !t {
  %m = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!t) -> tensor<2x1xf32>
  %s = "braze.sub"(%x, %m) : (!t, tensor<2x1xf32>) -> !t
  return %s : !t
}
