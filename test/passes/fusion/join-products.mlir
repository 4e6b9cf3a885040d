// RUN: opt-tool --split-input-file --join-products %s | FileCheck %s

// CHECK-LABEL: func.func @adjacent
// CHECK: %[[Y:.*]] = "braze.contract"{{.*}} -> tensor<512x256xbf16>
// CHECK-NOT: "braze.contract"
// CHECK: "braze.view"(%[[Y]]) {index = ["d0", "d1 + 128"]}
// CHECK: "braze.view"(%[[Y]]) {index = ["d0", "d1"]}
!x = tensor<512x320xbf16>
!w = tensor<384x320xbf16>
!t = tensor<320x128xbf16, {strides = [1, 320]}>
!y = tensor<512x128xbf16>
func.func @adjacent(%x: !x, %w: !w) -> !y {
  %u = "braze.view"(%w) {index = ["d1 + 256", "d0"], offset = 81920} : (!w) -> !t
  %v = "braze.view"(%w) {index = ["d1 + 128", "d0"], offset = 40960} : (!w) -> !t
  %a = "braze.contract"(%x, %u) : (!x, !t) -> !y
  %b = "braze.contract"(%x, %v) : (!x, !t) -> !y
  %y = "braze.mul"(%a, %b) : (!y, !y) -> !y
  return %y : !y
}

// -----

// CHECK-LABEL: func.func @apart
// CHECK-COUNT-2: "braze.contract"
!x = tensor<512x320xbf16>
!w = tensor<384x320xbf16>
!t = tensor<320x128xbf16, {strides = [1, 320]}>
!y = tensor<512x128xbf16>
func.func @apart(%x: !x, %w: !w) -> !y {
  %u = "braze.view"(%w) {index = ["d1", "d0"], offset = 0} : (!w) -> !t
  %v = "braze.view"(%w) {index = ["d1 + 256", "d0"], offset = 81920} : (!w) -> !t
  %a = "braze.contract"(%x, %u) : (!x, !t) -> !y
  %b = "braze.contract"(%x, %v) : (!x, !t) -> !y
  %y = "braze.mul"(%a, %b) : (!y, !y) -> !y
  return %y : !y
}

// -----

// A result that is returned would need a copy.
// CHECK-LABEL: func.func @returned
// CHECK-COUNT-2: "braze.contract"
!x = tensor<512x320xbf16>
!w = tensor<384x320xbf16>
!t = tensor<320x128xbf16, {strides = [1, 320]}>
!y = tensor<512x128xbf16>
func.func @returned(%x: !x, %w: !w) -> (!y, !y) {
  %u = "braze.view"(%w) {index = ["d1", "d0"], offset = 0} : (!w) -> !t
  %v = "braze.view"(%w) {index = ["d1 + 128", "d0"], offset = 40960} : (!w) -> !t
  %a = "braze.contract"(%x, %u) : (!x, !t) -> !y
  %b = "braze.contract"(%x, %v) : (!x, !t) -> !y
  return %a, %b : !y, !y
}

// -----

// A bias of rank 0 has no columns.
// CHECK-LABEL: func.func @one_bias
// CHECK: "braze.contract"
func.func @one_bias(%x: tensor<2x3xf32>, %w: tensor<3x4xf32>, %b: tensor<f32>) -> tensor<2x4xf32> {
  %y = "braze.contract"(%x, %w, %b) : (tensor<2x3xf32>, tensor<3x4xf32>, tensor<f32>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}
