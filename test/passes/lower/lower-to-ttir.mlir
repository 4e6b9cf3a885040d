// RUN: opt-tool --split-input-file --fuse-reductions --schedule --lower-to-ttir %s | FileCheck %s
// RUN: not opt-tool --fuse-reductions --lower-to-ttir %examples/pairwise.mlir 2>&1 | FileCheck %s --check-prefix=EARLY

// EARLY: error: kernel '{{.*}}' is not scheduled

// Each op rounds, and none is contracted.
// CHECK-LABEL: func.func @rounding
// CHECK: "tt.func"
// CHECK: arith.mulf {{.*}}xbf16>
// CHECK-NEXT: arith.addf {{.*}}xbf16>
!t = tensor<4096xbf16>
func.func @rounding(%x: !t, %y: !t) -> !t {
  %p = "braze.mul"(%x, %y) : (!t, !t) -> !t
  %s = "braze.add"(%p, %y) : (!t, !t) -> !t
  return %s : !t
}

// -----

// A user's division is exact, and booleans are stored as bytes.
// CHECK-LABEL: func.func @exact
// CHECK: !tt.ptr<i8>
// CHECK: div.rn.f32
// CHECK: arith.extui {{.*}}xi8>
!t = tensor<4096xf32>
func.func @exact(%x: !t, %y: !t) -> tensor<4096xi1> {
  %q = "braze.div"(%x, %y) : (!t, !t) -> !t
  %c = "braze.lt"(%q, %y) : (!t, !t) -> tensor<4096xi1>
  return %c : tensor<4096xi1>
}

// -----

// A size that is a multiple of 16 is marked so.
// CHECK-LABEL: func.func @divisible
// CHECK: arith.muli {{.*}}{tt.divisibility = dense<16> : tensor<1xi32>}
!t = tensor<?x48xf32, {sizes = ["s0"]}>
module attributes {braze.symbols = {s0 = {min = 2}}} {
  func.func @divisible(%x: !t) -> !t {
    %n = "braze.neg"(%x) : (!t) -> !t
    return %n : !t
  }
}

// -----

// One that need not be is not.
// CHECK-LABEL: func.func @not_divisible
// CHECK: arg_attrs = [{tt.divisibility = 16 : i32}, {tt.divisibility = 16 : i32}, {}]
!t = tensor<?xf32, {sizes = ["s0"]}>
module attributes {braze.symbols = {s0 = {min = 2}}} {
  func.func @not_divisible(%x: !t) -> !t {
    %n = "braze.neg"(%x) : (!t) -> !t
    return %n : !t
  }
}

// -----

// A barrier comes between the partial results and the atomic that announces them.
// CHECK-LABEL: func.func @arrival
// CHECK: "tt.store"
// CHECK: gpu.barrier
// CHECK: "tt.atomic_rmw"{{.*}}sem = 4
// CHECK: scf.if
// CHECK: "tt.load"{{.*}}cache = 3
func.func @arrival(%x: tensor<16777216xf32>) -> tensor<f32> {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [0]} : (tensor<16777216xf32>) -> tensor<f32>
  return %s : tensor<f32>
}

// -----

// An index that is data is checked before it is used.
// CHECK-LABEL: func.func @gather
// CHECK: "tt.assert"{{.*}}index out of bounds
// CHECK: arith.select
// CHECK: "tt.load"
func.func @gather(%x: tensor<100xf32>, %at: tensor<64xi64>) -> tensor<64xf32> {
  %g = "braze.gather"(%x, %at) {index = ["v0"], bounds = [100]} : (tensor<100xf32>, tensor<64xi64>) -> tensor<64xf32>
  return %g : tensor<64xf32>
}
