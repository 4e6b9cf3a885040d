// RUN: opt-tool --split-input-file --fuse-reductions --split-reductions %s | FileCheck %s
// RUN: opt-tool --split-input-file --fuse-reductions --schedule %s > %t
// RUN: opt-tool --split-input-file --fuse-reductions --split-reductions %s | opt-tool --split-input-file --schedule | diff - %t

// Four rows cannot fill the device. Each program stores a partial sum, and a stage with no plan adds those.
// CHECK-LABEL: func.func @few_rows
// CHECK: %[[PARTIAL:.*]] = "loop.scratch"
// CHECK: "loop.store"(%[[PARTIAL]],
// CHECK-NEXT: blocks = {i2 = "i1"}
// CHECK: "loop.load"(%[[PARTIAL]])
// CHECK-NOT: tilings
!t = tensor<4x1048576xf32>
!r = tensor<4x1xf32>
func.func @few_rows(%x: !t) -> !r {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!t) -> !r
  return %s : !r
}

// -----

// Many rows can.
// CHECK-LABEL: func.func @many_rows
// CHECK-NOT: "loop.scratch"
!t = tensor<2048x131072xf32>
!r = tensor<2048x1xf32>
func.func @many_rows(%x: !t) -> !r {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!t) -> !r
  return %s : !r
}

// -----

// The stage that subtracts the maximum might add each row up in another order, so it reads the sums that were taken.
// CHECK-LABEL: func.func @sums_are_taken_once
// CHECK: "loop.reduce"{{.*}}kind = "sum"
// CHECK: blocks =
// CHECK-NOT: kind = "sum"
!t = tensor<262144x32xf32>
!r = tensor<262144x1xf32>
!m = tensor<1x1xf32>
func.func @sums_are_taken_once(%x: !t) -> !r {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!t) -> !r
  %m = "braze.reduce"(%s) {kind = "max", dims = [0]} : (!r) -> !m
  %d = "braze.sub"(%s, %m) : (!r, !m) -> !r
  return %d : !r
}

// -----

// A stage of its own merges each column's partial results. The programs that use them only load the maxima.
// CHECK-LABEL: func.func @columns_are_merged_once
// CHECK: blocks =
// CHECK: "loop.reduce"
// CHECK: "loop.stage"
// CHECK-NOT: "loop.reduce"
// CHECK: "braze.sub"
!t = tensor<65536x256xf32>
!m = tensor<256xf32>
func.func @columns_are_merged_once(%x: !t) -> !t {
  %m = "braze.reduce"(%x) {kind = "max", dims = [0]} : (!t) -> !m
  %d = "braze.sub"(%x, %m) : (!t, !m) -> !t
  return %d : !t
}
