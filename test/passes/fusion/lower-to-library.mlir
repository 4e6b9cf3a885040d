// RUN: opt-tool --split-input-file --fuse-reductions --lower-to-library %s | FileCheck %s

// A product that fused with nothing becomes a call,
// CHECK-LABEL: func.func @alone
// CHECK: call @aten.mm
// CHECK-NOT: "loop.contract"
!a = tensor<4096x4096xbf16>
!b = tensor<4096x4096xbf16>
!c = tensor<4096x4096xbf16>
func.func @alone(%a: !a, %b: !b) -> !c {
  %c = "braze.contract"(%a, %b) : (!a, !b) -> !c
  return %c : !c
}

// -----

// unless a kernel is asked for.
// CHECK-LABEL: func.func @asked
// CHECK-NOT: @aten
// CHECK: "loop.contract"
!a = tensor<4096x4096xbf16>
!b = tensor<4096x4096xbf16>
!c = tensor<4096x4096xbf16>
module attributes {braze.products = "fused"} {
func.func @asked(%a: !a, %b: !b) -> !c {
  %c = "braze.contract"(%a, %b) : (!a, !b) -> !c
  return %c : !c
}
}

// -----

// With one row, the weights are computed on the way in.
// CHECK-LABEL: func.func @streamed
// CHECK-NOT: @aten
// CHECK: "braze.neg"
// CHECK-NOT: func.func
// CHECK: "loop.contract"
!a = tensor<1x8192xbf16>
!b = tensor<8192x8192xbf16>
!c = tensor<1x8192xbf16>
func.func @streamed(%a: !a, %b: !b) -> !c {
  %w = "braze.neg"(%b) : (!b) -> !b
  %c = "braze.contract"(%a, %w) : (!a, !b) -> !c
  return %c : !c
}

// -----

// A tiny product is an ordinary sum.
// CHECK-LABEL: func.func @tiny
// CHECK-NOT: @aten
// CHECK: "loop.contract"
!a = tensor<100000x3xbf16>
!b = tensor<3x3xbf16>
!c = tensor<100000x3xbf16>
func.func @tiny(%a: !a, %b: !b) -> !c {
  %c = "braze.contract"(%a, %b) : (!a, !b) -> !c
  return %c : !c
}

// -----

// A shallow product that is only reduced is never stored,
// CHECK-LABEL: func.func @reduced
// CHECK-NOT: 16384x8192
// CHECK: "loop.contract"
// CHECK-NOT: 16384x8192
// CHECK: "loop.reduce"
!a = tensor<16384x64xbf16>
!b = tensor<64x8192xbf16>
!c = tensor<16384x8192xbf16>
!r = tensor<16384x1xbf16>
func.func @reduced(%a: !a, %b: !b) -> !r {
  %c = "braze.contract"(%a, %b) : (!a, !b) -> !c
  %r = "braze.reduce"(%c) {kind = "max", dims = [1]} : (!c) -> !r
  return %r : !r
}

// -----

// but a deep one is.
// CHECK-LABEL: func.func @deep
// CHECK: call @aten.mm
// CHECK-NOT: "loop.contract"
!a = tensor<4096x8192xbf16>
!b = tensor<8192x4096xbf16>
!c = tensor<4096x4096xbf16>
!r = tensor<4096x1xbf16>
func.func @deep(%a: !a, %b: !b) -> !r {
  %c = "braze.contract"(%a, %b) : (!a, !b) -> !c
  %r = "braze.reduce"(%c) {kind = "max", dims = [1]} : (!c) -> !r
  return %r : !r
}

// -----

// The library is slow where 16-bit rows do not start on 16 bytes.
// CHECK-LABEL: func.func @odd_rows
// CHECK-NOT: @aten
// CHECK: "loop.contract"
func.func @odd_rows(%a: tensor<131072x3xbf16>, %b: tensor<3x32xbf16>) -> tensor<131072x32xbf16> {
  %c = "braze.contract"(%a, %b) : (tensor<131072x3xbf16>, tensor<3x32xbf16>) -> tensor<131072x32xbf16>
  return %c : tensor<131072x32xbf16>
}
