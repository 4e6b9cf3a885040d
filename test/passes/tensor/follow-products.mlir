// RUN: opt-tool --split-input-file --follow-products %s | FileCheck %s

// The result keeps eager's strides, and the sum on the way to it does not.
// CHECK-LABEL: @residual
// CHECK: "braze.add"{{.*}} -> tensor<8x16xf32>{{$}}
// CHECK: "braze.mul"{{.*}} -> tensor<8x16xf32, {strides = [1, 8]}>
!t = tensor<8x16xf32, {strides = [1, 8]}>
!m = tensor<8x16xf32>
!w = tensor<16x16xf32>
func.func @residual(%x: !t, %w: !w) -> !t {
  %p = "braze.contract"(%x, %w) : (!t, !w) -> !m
  %s = "braze.add"(%x, %p) : (!t, !m) -> !t
  %y = "braze.mul"(%s, %s) : (!t, !t) -> !t
  return %y : !t
}

// -----

// With no product, either layout takes one transpose.
// CHECK-LABEL: @plain
// CHECK: "braze.add"{{.*}} -> tensor<8x16xf32, {strides = [1, 8]}>
!t = tensor<8x16xf32, {strides = [1, 8]}>
!m = tensor<8x16xf32>
func.func @plain(%x: !t, %p: !m) -> !t {
  %s = "braze.add"(%x, %p) : (!t, !m) -> !t
  %y = "braze.mul"(%s, %s) : (!t, !t) -> !t
  return %y : !t
}
