// RUN: opt-tool --split-input-file --fuse-elementwise --join-sweeps %s | FileCheck %s

// CHECK-LABEL: func.func @both_axes
// CHECK-NEXT: :2 = call
// CHECK-NEXT: return
!q = tensor<8x512x64xbf16>
!k = tensor<8x64x512xbf16>
!s = tensor<8x512x512xf32>
!p = tensor<8x512x512xbf16>
func.func @both_axes(%q: !q, %k: !k, %v: !q, %w: !k) -> (!q, !k) {
  %s = "braze.contract"(%q, %k) {scores = true} : (!q, !k) -> !s
  %p = "braze.exp"(%s) : (!s) -> !p
  %rows = "braze.contract"(%p, %v) : (!p, !q) -> !q
  %columns = "braze.contract"(%w, %p) : (!k, !p) -> !k
  return %rows, %columns : !q, !k
}

// -----

// CHECK-LABEL: func.func @one_needs_the_other
// CHECK-COUNT-2: = call
!q = tensor<8x512x64xbf16>
!k = tensor<8x64x512xbf16>
!s = tensor<8x512x512xf32>
!p = tensor<8x512x512xbf16>
func.func @one_needs_the_other(%q: !q, %k: !k, %v: !q) -> !q {
  %s = "braze.contract"(%q, %k) {scores = true} : (!q, !k) -> !s
  %p = "braze.exp"(%s) : (!s) -> !p
  %once = "braze.contract"(%p, %v) : (!p, !q) -> !q
  %twice = "braze.contract"(%p, %once) : (!p, !q) -> !q
  return %twice : !q
}
