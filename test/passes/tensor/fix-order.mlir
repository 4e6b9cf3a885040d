// RUN: opt-tool --split-input-file --fix-order --fix-order %s | FileCheck %s

// CHECK: braze.not_invariant = ["braze.reduce at {{.*}}: only plain sums have a fixed order"]
// CHECK-LABEL: @asked
// CHECK: "braze.contract"(%arg0, %arg0) {fixed = true}
// CHECK: "braze.reduce"{{.*}}kind = "max"
// CHECK: "braze.reduce"{{.*}}kind = "sum"} : (tensor<8x8xf64>)
// CHECK-NOT: kind = "max"
!m = tensor<8x8xf32>
module attributes {braze.batch_invariant} {
  func.func @asked(%x: !m) -> (tensor<8xf32>, tensor<8xf32>) {
    %y = "braze.contract"(%x, %x) {tf32} : (!m, !m) -> !m
    %s = "braze.reduce"(%y) {kind = "sum", dims = [1]} : (!m) -> tensor<8xf32>
    %p = "braze.reduce"(%y) {kind = "prod", dims = [1]} : (!m) -> tensor<8xf32>
    return %s, %p : tensor<8xf32>, tensor<8xf32>
  }
}

// -----

// CHECK-LABEL: @not_asked
// CHECK-NEXT: "braze.reduce"
// CHECK-NEXT: return
func.func @not_asked(%x: tensor<8x8xf32>) -> tensor<8xf32> {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (tensor<8x8xf32>) -> tensor<8xf32>
  return %s : tensor<8xf32>
}
