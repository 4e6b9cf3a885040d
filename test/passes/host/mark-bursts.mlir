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

// -----

// A library's own results join if they are small, since they are copied to their buffers.
// CHECK-LABEL: @with_sorts
// CHECK: burst = 0{{.*}}aten.mm
// CHECK: burst = 0{{.*}}aten.sort
// CHECK: burst = 0{{.*}}aten.mm
// CHECK-NOT: burst
!m = tensor<8x8xf32>
!large = tensor<512x512xf32>
func.func @with_sorts(%x: !m, %w: !m, %y: !large) -> (!m, !large) {
  %a = call @mm(%x, %w) : (!m, !m) -> !m
  %b:2 = call @sort(%a) : (!m) -> (!m, tensor<8x8xi64>)
  %c = call @mm(%b#0, %w) : (!m, !m) -> !m
  %d = call @mine(%c) : (!m) -> !m
  %e:2 = call @sort_large(%y) : (!large) -> (!large, tensor<512x512xi64>)
  %f:2 = call @sort_large(%e#0) : (!large) -> (!large, tensor<512x512xi64>)
  return %d, %f#0 : !m, !large
}
func.func private @mm(!m, !m) -> !m attributes {braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}
func.func private @mine(!m) -> !m attributes {braze.target = "mine.op.default", braze.kind = "fallback", braze.args = [{operand = 0}]}
func.func private @sort(!m) -> (!m, tensor<8x8xi64>) attributes {braze.target = "aten.sort.default", braze.kind = "library", braze.args = [{operand = 0}]}
func.func private @sort_large(!large) -> (!large, tensor<512x512xi64>) attributes {braze.target = "aten.sort.default", braze.kind = "library", braze.args = [{operand = 0}]}

// -----

// Attention joins at any size, and with dropout if its seed stays on the device. A grouped product in f32 does not.
// CHECK-LABEL: @with_attention
// CHECK: burst = 0{{.*}}flash_attention
// CHECK: burst = 0{{.*}}flash_attention
// CHECK-NOT: burst
!q = tensor<8x8x256x128xbf16>
!m = tensor<8x8xf32>
func.func @with_attention(%q: !q, %x: !m, %w: tensor<2x8x8xf32>, %ends: tensor<2xi32>) -> (!q, !m) {
  %a = call @flash(%q) : (!q) -> !q
  %b = call @flash(%a) : (!q) -> !q
  %c = call @efficient(%b) : (!q) -> !q
  %d = call @efficient(%c) : (!q) -> !q
  %e = call @grouped(%x, %w, %ends) : (!m, tensor<2x8x8xf32>, tensor<2xi32>) -> !m
  %f = call @grouped(%e, %w, %ends) : (!m, tensor<2x8x8xf32>, tensor<2xi32>) -> !m
  return %d, %f : !q, !m
}
func.func private @flash(!q) -> !q attributes {braze.target = "aten._scaled_dot_product_flash_attention.default", braze.kind = "library", braze.effect, braze.args = [{operand = 0}, {operand = 0}, {operand = 0}, 0.5]}
func.func private @efficient(!q) -> !q attributes {braze.target = "aten._scaled_dot_product_efficient_attention.default", braze.kind = "library", braze.effect, braze.args = [{operand = 0}, {operand = 0}, {operand = 0}, unit, false, 0.5]}
func.func private @grouped(!m, tensor<2x8x8xf32>, tensor<2xi32>) -> !m attributes {braze.target = "aten._grouped_mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}, {operand = 2}]}

// -----

// Here the device takes about four times as long as the host, so only a slow host gains. A large program allows for one,
// CHECK-LABEL: @between_and_large
// CHECK-COUNT-3: burst = 0
!m = tensor<8x8xf32>
!tall = tensor<12288x8xf32>
!wide = tensor<8x12288xf32>
!large = tensor<12288x12288xf32>
func.func @between_and_large(%x: !m, %w: !m, %tall: !tall, %wide: !wide) -> (!m, !large) {
  %a = call @mm(%x, %w) : (!m, !m) -> !m
  %b = call @mm(%a, %w) : (!m, !m) -> !m
  %c = call @mm(%b, %w) : (!m, !m) -> !m
  %d = call @outer(%tall, %wide) : (!tall, !wide) -> !large
  return %c, %d : !m, !large
}
func.func private @mm(!m, !m) -> !m attributes {braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}
func.func private @outer(!tall, !wide) -> !large attributes {braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}

// -----

// and a small one does not, since a library's workspace would add much to its memory.
// CHECK-LABEL: @between
// CHECK-NOT: burst
!m = tensor<1152x1152xf32>
func.func @between(%x: !m, %w: !m) -> !m {
  %a = call @mm(%x, %w) : (!m, !m) -> !m
  %b = call @mm(%a, %w) : (!m, !m) -> !m
  %c = call @mm(%b, %w) : (!m, !m) -> !m
  return %c : !m
}
func.func private @mm(!m, !m) -> !m attributes {braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}
