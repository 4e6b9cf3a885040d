// RUN: opt-tool --split-input-file --bound-masks %s | FileCheck %s

// A stored mask is read once for both heads, and its blocks are listed.
// CHECK-LABEL: func.func @stored
// CHECK: %[[S:.*]] = "braze.contract"
// CHECK: %[[X:.*]] = "braze.select"(%arg3, %[[S]],
// CHECK: "braze.reduce"({{.*}}) {dims = [3, 4], kind = "sum", stored = true} : (tensor<1x4x4x64x64xi32>)
// CHECK: "braze.reduce"({{.*}}) {dims = [2], kind = "stretch", stored = true} : (tensor<1x4x4xi32>)
// CHECK: "braze.reduce"({{.*}}) {dims = [3], kind = "sum", stored = true} : (tensor<1x4x1x64xi64>)
// CHECK: %[[PLAIN:.*]] = "braze.known"(%{{.*}}, %[[S]], %[[X]])
// CHECK: %[[OUTSIDE:.*]] = "braze.known"(%{{.*}}, %{{.*}}, %[[PLAIN]])
// CHECK: %[[HIDDEN:.*]] = "braze.known"(%{{.*}}, %{{.*}}, %[[OUTSIDE]])
// CHECK: "braze.exp"(%[[HIDDEN]])
!q = tensor<2x256x16xbf16>
!k = tensor<2x16x256xbf16>
!s = tensor<2x256x256xf32>
!p = tensor<2x256x256xbf16>
func.func @stored(%q: !q, %k: !k, %v: !q, %mask: tensor<256x256xi1>) -> !q {
  %s = "braze.contract"(%q, %k) {scores = true} : (!q, !k) -> !s
  %fill = "braze.constant"() {value = 0xFFF0000000000000 : f64} : () -> tensor<f32>
  %x = "braze.select"(%mask, %s, %fill) : (tensor<256x256xi1>, !s, tensor<f32>) -> !s
  %p = "braze.exp"(%x) : (!s) -> !p
  %o = "braze.contract"(%p, %v) : (!p, !q) -> !q
  return %o : !q
}

// -----

// A score may outweigh this fill.
// CHECK-LABEL: func.func @moderate
// CHECK-NOT: braze.known
!q = tensor<2x256x16xbf16>
!k = tensor<2x16x256xbf16>
!s = tensor<2x256x256xf32>
!p = tensor<2x256x256xbf16>
func.func @moderate(%q: !q, %k: !k, %v: !q, %mask: tensor<256x256xi1>) -> !q {
  %s = "braze.contract"(%q, %k) {scores = true} : (!q, !k) -> !s
  %fill = "braze.constant"() {value = -30.0 : f64} : () -> tensor<f32>
  %x = "braze.select"(%mask, %s, %fill) : (tensor<256x256xi1>, !s, tensor<f32>) -> !s
  %p = "braze.exp"(%x) : (!s) -> !p
  %o = "braze.contract"(%p, %v) : (!p, !q) -> !q
  return %o : !q
}
