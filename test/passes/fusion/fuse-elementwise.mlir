// RUN: opt-tool --split-input-file --fuse-elementwise %s | FileCheck %s

// A chain is one kernel, and its views and broadcasts become indices.
// CHECK-LABEL: func.func @chain
// CHECK-NEXT: call @braze_add_exp
// CHECK-NEXT: return
// CHECK: loop.axes = {i0 = 8 : i64, i1 = 4 : i64}
// CHECK: "loop.load"(%arg0) {index = "i0 + 8*i1"}
// CHECK: "loop.load"(%arg1) {index = "i1"}
// CHECK: "loop.store"{{.*}}index = "4*i0 + i1"
func.func @chain(%x: tensor<4x8xf32>, %b: tensor<4xf32>) -> tensor<8x4xf32> {
  %t = "braze.view"(%x) {index = ["d1", "d0"]} : (tensor<4x8xf32>) -> tensor<8x4xf32>
  %s = "braze.add"(%t, %b) : (tensor<8x4xf32>, tensor<4xf32>) -> tensor<8x4xf32>
  %e = "braze.exp"(%s) : (tensor<8x4xf32>) -> tensor<8x4xf32>
  return %e : tensor<8x4xf32>
}

// -----

// Axes that every access walks as one are joined, through a reshape too.
// CHECK-LABEL: func.func @reshape
// CHECK: loop.axes = {i0 = "12*s0"}
// CHECK: "loop.load"(%arg0) {index = "i0"}
!in = tensor<?x12xf32, {sizes = ["s0"]}>
!out = tensor<?x4xf32, {sizes = ["3*s0"]}>
module attributes {braze.symbols = {s0 = {min = 2}}} {
  func.func @reshape(%x: !in) -> !out {
    %v = "braze.view"(%x) {index = ["(4*d0 + d1) // 12", "(4*d0 + d1) % 12"]} : (!in) -> !out
    %n = "braze.neg"(%v) : (!out) -> !out
    return %n : !out
  }
}

// -----

// A value that is not stored is still rounded to its type.
// CHECK-LABEL: func.func @rounding
// CHECK: "braze.mul"{{.*}} : (bf16, bf16) -> bf16
// CHECK: "braze.add"{{.*}} : (bf16, bf16) -> bf16
!t = tensor<64xbf16>
func.func @rounding(%x: !t, %y: !t) -> !t {
  %p = "braze.mul"(%x, %y) : (!t, !t) -> !t
  %s = "braze.add"(%p, %y) : (!t, !t) -> !t
  return %s : !t
}

// -----

// Two results of one input share its read, and the value that they share gets no buffer.
// CHECK-LABEL: func.func @siblings
// CHECK-NEXT: :2 = call
// CHECK-NEXT: return
// CHECK: "loop.load"
// CHECK-NOT: "loop.load"
!t = tensor<4096xf32>
func.func @siblings(%x: !t) -> (!t, !t) {
  %e = "braze.tanh"(%x) : (!t) -> !t
  %a = "braze.sin"(%e) : (!t) -> !t
  %b = "braze.cos"(%e) : (!t) -> !t
  return %a, %b : !t, !t
}

// -----

// Nothing fuses across a call, and equal kernels become one.
// CHECK-LABEL: func.func @across_a_call
// CHECK-NEXT: call @braze_exp(
// CHECK-NEXT: call @aten.mm(
// CHECK-NEXT: call @braze_exp(
!t = tensor<8x8xf32>
func.func @across_a_call(%x: !t) -> !t {
  %a = "braze.exp"(%x) : (!t) -> !t
  %m = call @mm(%a, %x) : (!t, !t) -> !t
  %b = "braze.exp"(%m) : (!t) -> !t
  return %b : !t
}
func.func private @mm(!t, !t) -> !t attributes {
  braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}

// -----

// The pieces of a concatenation are written straight into its result, with no mask.
// CHECK-LABEL: func.func @concatenate
// CHECK-NEXT: call
// CHECK-NEXT: return
// CHECK-NOT: mask
// CHECK: "loop.store"{{.*}}index = "i0"
// CHECK-NOT: mask
// CHECK: "loop.store"{{.*}}index = "i1 + 5"
func.func @concatenate(%x: tensor<5xf32>, %y: tensor<7xf32>) -> tensor<12xf32> {
  %s = "braze.sin"(%x) : (tensor<5xf32>) -> tensor<5xf32>
  %0 = "braze.empty"() : () -> tensor<12xf32>
  %1 = "braze.insert"(%0, %s) {starts = [0]} : (tensor<12xf32>, tensor<5xf32>) -> tensor<12xf32>
  %2 = "braze.insert"(%1, %y) {starts = [5]} : (tensor<12xf32>, tensor<7xf32>) -> tensor<12xf32>
  return %2 : tensor<12xf32>
}

// -----

// A padding is a masked read.
// CHECK-LABEL: func.func @pad
// CHECK: "loop.load"(%arg0) {index = "i0 - 2", mask = ["-i0 + 6", "i0 - 2"]}
// CHECK: "braze.select"
func.func @pad(%x: tensor<5xf32>) -> tensor<9xf32> {
  %0 = "braze.constant"() {value = 0.0} : () -> tensor<9xf32>
  %1 = "braze.insert"(%0, %x) {starts = [2]} : (tensor<9xf32>, tensor<5xf32>) -> tensor<9xf32>
  return %1 : tensor<9xf32>
}

// -----

// An update that reads other elements of what it overwrites must finish reading first.
// CHECK: braze.refused = {{.*}}one reads what the other updates in place
// CHECK-LABEL: func.func @shift
// CHECK-NEXT: call
// CHECK-NEXT: call
// CHECK-NEXT: "braze.assign"
func.func @shift(%x: tensor<9xf32>) {
  %v = "braze.view"(%x) {index = ["d0"], offset = 0} : (tensor<9xf32>) -> tensor<8xf32>
  %n = "braze.neg"(%v) : (tensor<8xf32>) -> tensor<8xf32>
  %u = "braze.insert"(%x, %n) {starts = [1]} : (tensor<9xf32>, tensor<8xf32>) -> tensor<9xf32>
  "braze.assign"(%x, %u) : (tensor<9xf32>, tensor<9xf32>) -> ()
  return
}

// -----

// Reductions are left for --fuse-reductions.
// CHECK-LABEL: func.func @reduction
// CHECK-NEXT: call @braze_max(
// CHECK-NEXT: call @braze_sub(
func.func @reduction(%x: tensor<8x64xf32>) -> tensor<8x64xf32> {
  %m = "braze.reduce"(%x) {kind = "max", dims = [1]} : (tensor<8x64xf32>) -> tensor<8x1xf32>
  %d = "braze.sub"(%x, %m) : (tensor<8x64xf32>, tensor<8x1xf32>) -> tensor<8x64xf32>
  return %d : tensor<8x64xf32>
}

// -----

// CHECK-LABEL: func.func @positions_inside
// CHECK-NOT: loop.check
// CHECK: "loop.load"({{.*}}) {index = "2*i0"}
func.func @positions_inside(%x: tensor<16xf32>) -> tensor<8xf32> {
  %at = "braze.iota"() {value = "2*d0"} : () -> tensor<8xi64>
  %y = "braze.gather"(%x, %at) {index = ["v0"], bounds = [16]} : (tensor<16xf32>, tensor<8xi64>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @positions_past_the_end
// CHECK: loop.check
func.func @positions_past_the_end(%x: tensor<14xf32>) -> tensor<8xf32> {
  %at = "braze.iota"() {value = "2*d0"} : () -> tensor<8xi64>
  %y = "braze.gather"(%x, %at) {index = ["v0"], bounds = [14]} : (tensor<14xf32>, tensor<8xi64>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
