// RUN: opt-tool --cse %s | FileCheck %s
// RUN: opt-tool --canonicalize %s | FileCheck %s --check-prefix=CANON

// CSE merges the two negations. It keeps both sums, since the caller must get two tensors.
// CHECK: %[[NEG:.*]] = "braze.neg"
// CHECK-NEXT: %[[ONE:.*]] = "braze.add"(%[[NEG]], %[[NEG]])
// CHECK-NEXT: %[[TWO:.*]] = "braze.add"(%[[NEG]], %[[NEG]])
// CHECK-NEXT: return %[[ONE]], %[[TWO]]

// CANON-COUNT-2: "braze.neg"
// CANON-NOT: "braze.exp"
// CANON-COUNT-2: "braze.add"
func.func @main(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %a = "braze.neg"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %b = "braze.neg"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %unused = "braze.exp"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %one = "braze.add"(%a, %b) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %two = "braze.add"(%a, %b) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %one, %two : tensor<4xf32>, tensor<4xf32>
}
