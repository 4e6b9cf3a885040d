// RUN: opt-tool --split-input-file --call-large-products --fold-relu %s | FileCheck %s

// CHECK-LABEL: func.func @stored
// CHECK-NOT: "braze.max"
// CHECK: aten._addmm_activation.default
!m = tensor<512x512xbf16>
func.func @stored(%x: !m, %w: !m, %b: tensor<512xbf16>) -> !m {
  %p = "braze.contract"(%x, %w, %b) : (!m, !m, tensor<512xbf16>) -> !m
  %z = "braze.constant"() {value = 0.0} : () -> tensor<f32>
  %y = "braze.max"(%p, %z) : (!m, tensor<f32>) -> !m
  return %y : !m
}

// -----

// The kernel that follows takes the ReLU for nothing.
// CHECK-LABEL: func.func @fused
// CHECK: "braze.max"
// CHECK: aten.addmm.default
!m = tensor<512x512xbf16>
func.func @fused(%x: !m, %w: !m, %b: tensor<512xbf16>) -> !m {
  %p = "braze.contract"(%x, %w, %b) : (!m, !m, tensor<512xbf16>) -> !m
  %z = "braze.constant"() {value = 0.0} : () -> tensor<f32>
  %r = "braze.max"(%p, %z) : (!m, tensor<f32>) -> !m
  %y = "braze.add"(%r, %x) : (!m, !m) -> !m
  return %y : !m
}

// -----

// CHECK-LABEL: func.func @used_before
// CHECK: "braze.max"
// CHECK: aten.addmm.default
!m = tensor<512x512xbf16>
func.func @used_before(%x: !m, %w: !m, %b: tensor<512xbf16>) -> (!m, !m) {
  %p = "braze.contract"(%x, %w, %b) : (!m, !m, tensor<512xbf16>) -> !m
  %z = "braze.constant"() {value = 0.0} : () -> tensor<f32>
  %y = "braze.max"(%p, %z) : (!m, tensor<f32>) -> !m
  return %y, %p : !m, !m
}
