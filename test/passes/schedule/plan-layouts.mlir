// RUN: opt-tool --split-input-file --fuse-reductions --plan %s | FileCheck %s

// The axis that is summed gets the lanes, and each middle row a program. The other way round, 16 would do all the work.
// CHECK-LABEL: @slowest
// CHECK: tilings = [{axis = "i{{.}}", loop = true, tile = 32 : i64, unroll = 4 : i64}, {axis = "i{{.}}", programs = "each"}, {
!x = tensor<320x1000x17xf32>
func.func @slowest(%x: !x) -> tensor<1000xf32> {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [0, 2]} : (!x) -> tensor<1000xf32>
  return %s : tensor<1000xf32>
}

// -----

// 48 columns are three tiles of 16, with no idle lane. The sweep that stores starts where the one before it ended.
// CHECK-LABEL: @columns
// CHECK-NOT: descending
// CHECK: planner = "downward"{{.*}}programs = "each", tile = 16 : i64}]
// CHECK: planner = "pointwise"{{.*}}descending = true, programs = "each", tile = 16 : i64}]
!x = tensor<1000000x48xf32>
func.func @columns(%x: !x) -> !x {
  %s = "braze.reduce"(%x) {kind = "max", dims = [0]} : (!x) -> tensor<48xf32>
  %y = "braze.sub"(%x, %s) : (!x, tensor<48xf32>) -> !x
  return %y : !x
}

// -----

// So does a second loop over a long row.
// CHECK-LABEL: @rows
// CHECK: back = true, loop = true
!x = tensor<1024x65536xf32>
func.func @rows(%x: !x) -> !x {
  %s = "braze.reduce"(%x) {kind = "max", dims = [1]} : (!x) -> tensor<1024x1xf32>
  %y = "braze.sub"(%x, %s) : (!x, tensor<1024x1xf32>) -> !x
  return %y : !x
}

// -----

// Neither matters to what the cache holds whole.
// CHECK-LABEL: @small
// CHECK-NOT: {{back|descending}} = true
!x = tensor<1024x1024xf32>
func.func @small(%x: !x) -> !x {
  %y = "braze.neg"(%x) : (!x) -> !x
  return %y : !x
}

// -----

// A thread takes four matrices, which share its sines.
// CHECK-LABEL: @shared
// CHECK: tilings = [{axis = "i0", descending = true, programs = "each", unroll = 4 : i64}, {
!x = tensor<256x2048x64xf32>
!t = tensor<2048x1xf32>
!w = tensor<64xf32>
!a = tensor<2048x64xf32>
func.func @shared(%x: !x, %t: !t, %w: !w) -> !x {
  %a = "braze.mul"(%t, %w) : (!t, !w) -> !a
  %s = "braze.sin"(%a) : (!a) -> !a
  %y = "braze.mul"(%x, %s) : (!x, !a) -> !x
  return %y : !x
}
