// RUN: opt-tool --split-input-file --fuse-elementwise --order-launches %s | FileCheck %s

// CHECK-LABEL: @lower_peak
// CHECK-NEXT: call @aten.sin
// CHECK-NEXT: call @aten.sum
// CHECK-NEXT: call @aten.cos
func.func @lower_peak(%x: tensor<4096xf32>) -> (tensor<f32>, tensor<f32>) {
  %a = call @sin(%x) : (tensor<4096xf32>) -> tensor<4096xf32>
  %b = call @cos(%x) : (tensor<4096xf32>) -> tensor<4096xf32>
  %c = call @sum(%a) : (tensor<4096xf32>) -> tensor<f32>
  %d = call @sum(%b) : (tensor<4096xf32>) -> tensor<f32>
  return %c, %d : tensor<f32>, tensor<f32>
}
func.func private @sin(tensor<4096xf32>) -> tensor<4096xf32>
  attributes {braze.target = "aten.sin.default", braze.kind = "library", braze.args = [{operand = 0}]}
func.func private @cos(tensor<4096xf32>) -> tensor<4096xf32>
  attributes {braze.target = "aten.cos.default", braze.kind = "library", braze.args = [{operand = 0}]}
func.func private @sum(tensor<4096xf32>) -> tensor<f32>
  attributes {braze.target = "aten.sum.default", braze.kind = "library", braze.args = [{operand = 0}]}

// -----

// Nothing moves above a call with an effect: it may be an assertion.
// CHECK-LABEL: @effect
// CHECK: call @aten.cos
// CHECK: call @aten.sum
// CHECK: call @aten.sum
func.func @effect(%x: tensor<4096xf32>) -> (tensor<f32>, tensor<f32>) {
  %a = call @sin(%x) : (tensor<4096xf32>) -> tensor<4096xf32>
  %b = call @cos(%x) : (tensor<4096xf32>) -> tensor<4096xf32>
  %c = call @sum(%a) : (tensor<4096xf32>) -> tensor<f32>
  %d = call @sum(%b) : (tensor<4096xf32>) -> tensor<f32>
  return %c, %d : tensor<f32>, tensor<f32>
}
func.func private @sin(tensor<4096xf32>) -> tensor<4096xf32>
  attributes {braze.target = "aten.sin.default", braze.kind = "library", braze.args = [{operand = 0}]}
func.func private @cos(tensor<4096xf32>) -> tensor<4096xf32>
  attributes {braze.target = "aten.cos.default", braze.kind = "library", braze.args = [{operand = 0}], braze.effect}
func.func private @sum(tensor<4096xf32>) -> tensor<f32>
  attributes {braze.target = "aten.sum.default", braze.kind = "library", braze.args = [{operand = 0}]}

// -----

// CHECK-LABEL: @nothing_to_gain
// CHECK-NEXT: call @aten.sin
// CHECK-NEXT: call @aten.cos
func.func @nothing_to_gain(%x: tensor<4096xf32>) -> (tensor<4096xf32>, tensor<4096xf32>) {
  %a = call @sin(%x) : (tensor<4096xf32>) -> tensor<4096xf32>
  %b = call @cos(%x) : (tensor<4096xf32>) -> tensor<4096xf32>
  return %b, %a : tensor<4096xf32>, tensor<4096xf32>
}
func.func private @sin(tensor<4096xf32>) -> tensor<4096xf32>
  attributes {braze.target = "aten.sin.default", braze.kind = "library", braze.args = [{operand = 0}]}
func.func private @cos(tensor<4096xf32>) -> tensor<4096xf32>
  attributes {braze.target = "aten.cos.default", braze.kind = "library", braze.args = [{operand = 0}]}
func.func private @sum(tensor<4096xf32>) -> tensor<f32>
  attributes {braze.target = "aten.sum.default", braze.kind = "library", braze.args = [{operand = 0}]}

// -----

// The sum reads the old value first, so that the update needs no copy.
// CHECK-LABEL: @readers_first
// CHECK-NEXT: call @aten.sum
// CHECK-NEXT: call @{{.*}}mul
// CHECK-NEXT: braze.assign
func.func @readers_first(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "braze.mul"(%x, %x) : (tensor<4096xf32>, tensor<4096xf32>) -> tensor<4096xf32>
  %s = call @sum(%x) : (tensor<4096xf32>) -> tensor<f32>
  "braze.assign"(%x, %y) : (tensor<4096xf32>, tensor<4096xf32>) -> ()
  return %s : tensor<f32>
}
func.func private @sum(tensor<4096xf32>) -> tensor<f32>
  attributes {braze.target = "aten.sum.default", braze.kind = "library", braze.args = [{operand = 0}]}
