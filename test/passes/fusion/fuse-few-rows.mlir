// RUN: opt-tool --split-input-file --fuse-few-rows %s | FileCheck %s

// The sum and the division go in before the product, and the product of its halves after it.
// CHECK-LABEL: @packed
// CHECK-NEXT: call @
// CHECK-NEXT: return
// CHECK: "loop.reduce"
// CHECK-COUNT-2: "loop.contract"
!x = tensor<1x1024xf32>
!half = tensor<1x512xf32>
func.func @packed(%x: !x, %w: tensor<1024x1024xf32, {strides = [1, 1024]}>) -> !half {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!x) -> tensor<1x1xf32>
  %h = "braze.div"(%x, %s) : (!x, tensor<1x1xf32>) -> !x
  %y = "braze.contract"(%h, %w) : (!x, tensor<1024x1024xf32, {strides = [1, 1024]}>) -> !x
  %a = "braze.view"(%y) {index = ["d0", "d1"]} : (!x) -> !half
  %b = "braze.view"(%y) {index = ["d0", "d1 + 512"]} : (!x) -> !half
  %z = "braze.mul"(%a, %b) : (!half, !half) -> !half
  return %z : !half
}

// -----

// Most elements are read twice, so the product stays as it is.
// CHECK-LABEL: @overlapping
// CHECK-NEXT: "braze.contract"
!x = tensor<1x1024xf32>
!most = tensor<1x1023xf32>
func.func @overlapping(%x: !x, %w: tensor<1024x1024xf32, {strides = [1, 1024]}>) -> !most {
  %y = "braze.contract"(%x, %w) : (!x, tensor<1024x1024xf32, {strides = [1, 1024]}>) -> !x
  %a = "braze.view"(%y) {index = ["d0", "d1"]} : (!x) -> !most
  %b = "braze.view"(%y) {index = ["d0", "d1 + 1"]} : (!x) -> !most
  %z = "braze.mul"(%a, %b) : (!most, !most) -> !most
  return %z : !most
}
