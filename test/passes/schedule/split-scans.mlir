// RUN: opt-tool --split-input-file --fuse-reductions --split-scans %s | FileCheck %s
// RUN: opt-tool --split-input-file --fuse-reductions --schedule %s > %t
// RUN: opt-tool --split-input-file --fuse-reductions --split-scans %s | opt-tool --split-input-file --schedule | diff - %t

// Each program's total comes first.
// CHECK-LABEL: func.func @few_rows
// CHECK: %[[TOTALS:.*]] = "loop.scratch"
// CHECK: "loop.reduce"
// CHECK: "loop.store"(%[[TOTALS]],
// CHECK: "loop.load"(%[[TOTALS]])
// CHECK: "loop.scan"
!t = tensor<4x1048576xf32>
!r = tensor<4x1048576xf32>
func.func @few_rows(%x: !t) -> !r {
  %s = "braze.scan"(%x) {kind = "sum", dim = 1} : (!t) -> !r
  return %s : !r
}

// -----

// With many rows, a program scans a whole one.
// CHECK-LABEL: func.func @many_rows
// CHECK-NOT: "loop.scratch"
!t = tensor<2048x131072xf32>
!r = tensor<2048x131072xf32>
func.func @many_rows(%x: !t) -> !r {
  %s = "braze.scan"(%x) {kind = "sum", dim = 1} : (!t) -> !r
  return %s : !r
}

// -----

// A recurrence keeps two totals: its last state, and the product of its decays.
// CHECK-LABEL: func.func @recurrence
// CHECK-COUNT-2: "loop.scratch"
// CHECK: kind = "prod"
!t = tensor<4x1048576xf32>
func.func @recurrence(%x: !t, %a: !t) -> !t {
  %s = "braze.scan"(%x, %a) {kind = "sum", dim = 1} : (!t, !t) -> !t
  return %s : !t
}

// -----

// CHECK-LABEL: func.func @in_order
// CHECK-NOT: "loop.scratch"
!t = tensor<4x1048576xf32>
func.func @in_order(%x: !t, %a: !t) -> !t {
  %s = "braze.scan"(%x, %a) {kind = "sum", dim = 1, ordered = true} : (!t, !t) -> !t
  return %s : !t
}
