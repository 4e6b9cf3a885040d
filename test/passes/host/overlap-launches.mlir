// RUN: opt-tool --split-input-file --fuse-elementwise --bufferize --reuse-buffers --overlap-launches --overlap-launches %s | FileCheck %s

// The first kernel is a gate. The last may read the gains early, and not what the one before it wrote.
// CHECK-LABEL: @weights
// CHECK: func.func private @braze_sum(
// CHECK-NOT: loop.early
// CHECK-SAME: loop.waits
// CHECK: func.func private @braze_mul({{.*}}loop.early = [1], {{.*}}loop.waits
!m = tensor<1024x1024xf32>
!v = tensor<1024xf32>
func.func @weights(%x: !m, %gains: !v) -> !v {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!m) -> !v
  %t = "braze.scan"(%s) {kind = "max", dim = 0} : (!v) -> !v
  %y = "braze.mul"(%t, %gains) : (!v, !v) -> !v
  return %y : !v
}

// -----

// An input that the program writes is never read early.
// CHECK-LABEL: @written
// CHECK-NOT: loop.early
!m = tensor<1024x1024xf32>
!v = tensor<1024xf32>
func.func @written(%x: !m, %gains: !v) -> !v {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!m) -> !v
  %t = "braze.scan"(%s) {kind = "max", dim = 0} : (!v) -> !v
  %y = "braze.mul"(%t, %gains) : (!v, !v) -> !v
  "braze.assign"(%gains, %y) : (!v, !v) -> ()
  return %s : !v
}

// -----

// A kernel with only a call beside it gains nothing. A library writes no input.
// CHECK-LABEL: @library
// CHECK: func.func private @braze_sum(
// CHECK-NOT: loop.waits
// CHECK: func.func private @braze_mul({{.*}}loop.early = [1]
!m = tensor<1024x1024xf32>
!v = tensor<1024xf32>
func.func @library(%x: !m, %gains: !v) -> (!v, !v) {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!m) -> !v
  %t = call @sorted(%s) : (!v) -> !v
  %y = "braze.mul"(%t, %gains) : (!v, !v) -> !v
  %z = "braze.scan"(%y) {kind = "max", dim = 0} : (!v) -> !v
  return %z, %y : !v, !v
}
func.func private @sorted(!v) -> !v attributes {braze.target = "aten.msort.default", braze.kind = "library", braze.args = [{operand = 0}]}

// -----

// After a call that may do anything, the next kernel is a gate again.
// CHECK-LABEL: @fallback
// CHECK-NOT: loop.early
!m = tensor<1024x1024xf32>
!v = tensor<1024xf32>
func.func @fallback(%x: !m, %gains: !v) -> (!v, !v) {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!m) -> !v
  %t = call @sorted(%s) : (!v) -> !v
  %y = "braze.mul"(%t, %gains) : (!v, !v) -> !v
  %z = "braze.scan"(%y) {kind = "max", dim = 0} : (!v) -> !v
  return %z, %y : !v, !v
}
func.func private @sorted(!v) -> !v attributes {braze.target = "aten.msort.default", braze.kind = "fallback", braze.args = [{operand = 0}]}

// -----

// The first kernel has no programs at s0 = 2, although none of its tensors is empty. So the next is a gate too.
// CHECK-LABEL: @idle
// CHECK-NOT: loop.early
// CHECK: loop.waits
// CHECK-NOT: loop.early
!t = tensor<?xf32, {sizes = ["s0"]}>
!tail = tensor<?xf32, {sizes = ["s0 - 2"]}>
module attributes {braze.symbols = {s0 = {min = 2, hint = 64}}} {
  func.func @idle(%cache: !t, %gains: !t) -> !t {
    %ones = "braze.constant"() {value = 1.0} : () -> !tail
    %new = "braze.insert"(%cache, %ones) {starts = [2]} : (!t, !tail) -> !t
    %y = "braze.mul"(%new, %gains) : (!t, !t) -> !t
    "braze.assign"(%cache, %new) : (!t, !t) -> ()
    return %y : !t
  }
}
