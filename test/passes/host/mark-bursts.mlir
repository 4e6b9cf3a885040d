// RUN: opt-tool --split-input-file --fuse-elementwise --bufferize --reuse-buffers --mark-bursts --mark-bursts %s | FileCheck %s

// Buffers are made before a burst and released after it. The last product alone would not repay a graph.
// CHECK-LABEL: @round_an_op
// CHECK: host.alloc
// CHECK-NEXT: host.alloc
// CHECK-NOT: host.release
// CHECK: burst = 0
// CHECK-NOT: host.release
// CHECK: burst = 0
// CHECK-NOT: host.release
// CHECK: burst = 0
// CHECK: host.release
// CHECK: mine.op.default
// CHECK-NOT: burst
!m = tensor<8x8xf32>
func.func @round_an_op(%x: !m, %w: !m) -> !m {
  %a = call @mm(%x, %w) : (!m, !m) -> !m
  %b = call @mm(%a, %w) : (!m, !m) -> !m
  %c = call @mm(%b, %w) : (!m, !m) -> !m
  %d = call @mine(%c) : (!m) -> !m
  %e = call @mm(%d, %w) : (!m, !m) -> !m
  return %e : !m
}
func.func private @mm(!m, !m) -> !m attributes {braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}
func.func private @mine(!m) -> !m attributes {braze.target = "mine.op.default", braze.kind = "fallback", braze.args = [{operand = 0}]}

// -----

// A program that can be replayed whole needs none.
// CHECK-LABEL: @whole
// CHECK-NOT: burst
!m = tensor<8x8xf32>
func.func @whole(%x: !m, %w: !m) -> !m {
  %a = call @mm(%x, %w) : (!m, !m) -> !m
  %b = call @mm(%a, %w) : (!m, !m) -> !m
  %c = call @mm(%b, %w) : (!m, !m) -> !m
  return %c : !m
}
func.func private @mm(!m, !m) -> !m attributes {braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}

// -----

// Nor does one whose device is much slower than its host.
// CHECK-LABEL: @long
// CHECK-NOT: burst
!m = tensor<4096x4096xf32>
func.func @long(%x: !m, %w: !m) -> !m {
  %a = call @mm(%x, %w) : (!m, !m) -> !m
  %b = call @mm(%a, %w) : (!m, !m) -> !m
  %c = call @mm(%b, %w) : (!m, !m) -> !m
  %d = call @mine(%c) : (!m) -> !m
  return %d : !m
}
func.func private @mm(!m, !m) -> !m attributes {braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}
func.func private @mine(!m) -> !m attributes {braze.target = "mine.op.default", braze.kind = "fallback", braze.args = [{operand = 0}]}

// -----

// A graph could not tell one object, such as a sparse matrix, from the next.
// CHECK-LABEL: @with_an_object
// CHECK-NOT: burst
!m = tensor<8x8xf32>
func.func @with_an_object(%x: !m, %sparse: !braze.object) -> !m {
  %a = call @mm(%sparse, %x) : (!braze.object, !m) -> !m
  %b = call @mm(%sparse, %a) : (!braze.object, !m) -> !m
  %c = call @mm(%sparse, %b) : (!braze.object, !m) -> !m
  return %c : !m
}
func.func private @mm(!braze.object, !m) -> !m attributes {braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}
