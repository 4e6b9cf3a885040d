// RUN: opt-tool --split-input-file --fuse-elementwise --bufferize --reuse-buffers %s | FileCheck %s
// RUN: opt-tool --split-input-file --fuse-elementwise --bufferize %s | FileCheck %s --check-prefix=PLAIN

// A user's kernel doubles a tensor into a fresh one four times: 2 buffers for 5, and no copy.
// CHECK-LABEL: @ping_pong
// CHECK-NOT: copy
// CHECK-COUNT-2: "host.alloc"
// CHECK-NOT: {{host.alloc|copy}}
// CHECK-LABEL: func.func private
// PLAIN-LABEL: @ping_pong
// PLAIN-COUNT-5: "host.alloc"
// PLAIN-LABEL: func.func private
func.func @ping_pong(%x: tensor<64xf32>) -> tensor<64xf32> {
  %e0 = "braze.empty"() : () -> tensor<64xf32>
  %d0 = call @double(%x, %e0) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %e1 = "braze.empty"() : () -> tensor<64xf32>
  %d1 = call @double(%d0, %e1) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %e2 = "braze.empty"() : () -> tensor<64xf32>
  %d2 = call @double(%d1, %e2) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %e3 = "braze.empty"() : () -> tensor<64xf32>
  %d3 = call @double(%d2, %e3) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %one = "braze.constant"() {value = 1.0} : () -> tensor<64xf32>
  %y = "braze.add"(%d3, %one) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  return %y : tensor<64xf32>
}
func.func private @double(tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  attributes {braze.target = "object.double", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}

// -----

// A kernel overwrites its dying argument, and the inputs go at their last use.
// CHECK-LABEL: @in_place
// CHECK: %[[A:.*]] = "host.alloc"
// CHECK-NEXT: "host.call"
// CHECK-NEXT: "host.release"(%0)
// CHECK-NEXT: %[[B:.*]] = "host.reuse"(%[[A]]) {in_place = true
// CHECK-NEXT: "host.launch"(%[[A]], %[[B]])
func.func @in_place(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %y = call @mm(%x, %x) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  %z = "braze.mul"(%y, %y) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  return %z : tensor<8x8xf32>
}
func.func private @mm(tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  attributes {braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}

// -----

// CHECK-LABEL: @transposed_read
// CHECK-NOT: host.reuse
// CHECK: return
func.func @transposed_read(%x: tensor<8x8xf32>) -> tensor<8x8xf32> attributes {braze.donated = [0]} {
  %t = "braze.view"(%x) {index = ["d1", "d0"]} : (tensor<8x8xf32>) -> tensor<8x8xf32>
  %z = "braze.add"(%x, %t) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  return %z : tensor<8x8xf32>
}

// -----

// CHECK-LABEL: @donated
// CHECK: "host.reuse"(%1) {in_place = true
func.func @donated(%kept: tensor<8x8xf32>, %x: tensor<8x8xf32>) -> tensor<8x8xf32> attributes {braze.donated = [1]} {
  %z = "braze.add"(%kept, %x) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  return %z : tensor<8x8xf32>
}

// -----

// The buffer lives on in a library's view of it.
// CHECK-LABEL: @dtype_view
// CHECK-NOT: host.reuse
// CHECK: return
func.func @dtype_view(%x: tensor<8x8xf32>) -> (tensor<8x8xf32>, tensor<8x8xi32>) attributes {braze.donated = [0]} {
  %bits = call @view(%x) : (tensor<8x8xf32>) -> tensor<8x8xi32>
  %z = "braze.mul"(%x, %x) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  return %z, %bits : tensor<8x8xf32>, tensor<8x8xi32>
}
func.func private @view(tensor<8x8xf32>) -> tensor<8x8xi32> attributes {braze.target = "aten.view.dtype", braze.kind = "host",
  braze.args = [{operand = 0}, {dtype = "int32"}], braze.aliases = [[0, 0]]}

// -----

// A user's op may have kept its operand, or its result.
// CHECK-LABEL: @lent
// CHECK-NOT: host.reuse
// CHECK: return
func.func @lent(%x: tensor<8x8xf32>) -> tensor<8x8xf32> attributes {braze.donated = [0]} {
  %y = call @log(%x) : (tensor<8x8xf32>) -> tensor<8x8xf32>
  %z = "braze.mul"(%x, %y) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  return %z : tensor<8x8xf32>
}
func.func private @log(tensor<8x8xf32>) -> tensor<8x8xf32>
  attributes {braze.target = "mine.log.default", braze.kind = "library", braze.args = [{operand = 0}]}

// -----

// CHECK-LABEL: @shapes_and_dtypes
// CHECK: "host.reuse"({{.*}}) {layout = tensor<8x16xbf16>}
func.func @shapes_and_dtypes(%x: tensor<64xf32>) -> tensor<8x16xbf16> {
  %ey0 = "braze.empty"() : () -> tensor<64xf32>
  %y0 = call @step0(%x, %ey0) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %ey1 = "braze.empty"() : () -> tensor<64xf32>
  %y1 = call @step1(%y0, %ey1) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %ey2 = "braze.empty"() : () -> tensor<8x16xbf16>
  %y2 = call @step2(%y1, %ey2) : (tensor<64xf32>, tensor<8x16xbf16>) -> tensor<8x16xbf16>
  return %y2 : tensor<8x16xbf16>
}
func.func private @step0(tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
func.func private @step1(tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
func.func private @step2(tensor<64xf32>, tensor<8x16xbf16>) -> tensor<8x16xbf16>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}

// -----

// CHECK-LABEL: @smaller_tenant
// CHECK: "host.reuse"({{.*}}) {layout = tensor<48xf32>}
func.func @smaller_tenant(%x: tensor<64xf32>) -> tensor<64xf32> {
  %ey0 = "braze.empty"() : () -> tensor<64xf32>
  %y0 = call @step0(%x, %ey0) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %ey1 = "braze.empty"() : () -> tensor<64xf32>
  %y1 = call @step1(%y0, %ey1) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %ey2 = "braze.empty"() : () -> tensor<48xf32>
  %y2 = call @step2(%y1, %ey2) : (tensor<64xf32>, tensor<48xf32>) -> tensor<48xf32>
  %ey3 = "braze.empty"() : () -> tensor<64xf32>
  %y3 = call @step3(%y2, %ey3) : (tensor<48xf32>, tensor<64xf32>) -> tensor<64xf32>
  return %y3 : tensor<64xf32>
}
func.func private @step0(tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
func.func private @step1(tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
func.func private @step2(tensor<64xf32>, tensor<48xf32>) -> tensor<48xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
func.func private @step3(tensor<48xf32>, tensor<64xf32>) -> tensor<64xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}

// -----

// CHECK-LABEL: @output_pins_no_more
// CHECK-NOT: host.reuse
// CHECK: return
func.func @output_pins_no_more(%x: tensor<64xf32>) -> tensor<48xf32> {
  %ey0 = "braze.empty"() : () -> tensor<64xf32>
  %y0 = call @step0(%x, %ey0) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %ey1 = "braze.empty"() : () -> tensor<64xf32>
  %y1 = call @step1(%y0, %ey1) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %ey2 = "braze.empty"() : () -> tensor<48xf32>
  %y2 = call @step2(%y1, %ey2) : (tensor<64xf32>, tensor<48xf32>) -> tensor<48xf32>
  return %y2 : tensor<48xf32>
}
func.func private @step0(tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
func.func private @step1(tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
func.func private @step2(tensor<64xf32>, tensor<48xf32>) -> tensor<48xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}

// -----

// CHECK-LABEL: @comparable_sizes
// CHECK: "host.reuse"({{.*}}) {layout = tensor<?xf16, {sizes = ["2*s0"]}>}
module attributes {braze.symbols = {s0 = {min = 2, hint = 64}}} {
  func.func @comparable_sizes(%x: tensor<?xf32, {sizes = ["s0"]}>) -> tensor<?xf16, {sizes = ["2*s0"]}> {
    %ey0 = "braze.empty"() : () -> tensor<?xf32, {sizes = ["s0"]}>
    %y0 = call @step0(%x, %ey0) : (tensor<?xf32, {sizes = ["s0"]}>, tensor<?xf32, {sizes = ["s0"]}>) -> tensor<?xf32, {sizes = ["s0"]}>
    %ey1 = "braze.empty"() : () -> tensor<64xf32>
    %y1 = call @step1(%y0, %ey1) : (tensor<?xf32, {sizes = ["s0"]}>, tensor<64xf32>) -> tensor<64xf32>
    %ey2 = "braze.empty"() : () -> tensor<?xf16, {sizes = ["2*s0"]}>
    %y2 = call @step2(%y1, %ey2) : (tensor<64xf32>, tensor<?xf16, {sizes = ["2*s0"]}>) -> tensor<?xf16, {sizes = ["2*s0"]}>
    return %y2 : tensor<?xf16, {sizes = ["2*s0"]}>
  }
  func.func private @step0(tensor<?xf32, {sizes = ["s0"]}>, tensor<?xf32, {sizes = ["s0"]}>) -> tensor<?xf32, {sizes = ["s0"]}>
    attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
  func.func private @step1(tensor<?xf32, {sizes = ["s0"]}>, tensor<64xf32>) -> tensor<64xf32>
    attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
  func.func private @step2(tensor<64xf32>, tensor<?xf16, {sizes = ["2*s0"]}>) -> tensor<?xf16, {sizes = ["2*s0"]}>
    attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
}

// -----

// The hint agrees, and proves nothing.
// CHECK-LABEL: @incomparable_sizes
// CHECK-NOT: host.reuse
// CHECK: return
module attributes {braze.symbols = {s0 = {min = 2, hint = 64}}} {
  func.func @incomparable_sizes(%x: tensor<?xf32, {sizes = ["s0"]}>) -> tensor<64xf32> {
    %ey0 = "braze.empty"() : () -> tensor<?xf32, {sizes = ["s0"]}>
    %y0 = call @step0(%x, %ey0) : (tensor<?xf32, {sizes = ["s0"]}>, tensor<?xf32, {sizes = ["s0"]}>) -> tensor<?xf32, {sizes = ["s0"]}>
    %ey1 = "braze.empty"() : () -> tensor<64xf32>
    %y1 = call @step1(%y0, %ey1) : (tensor<?xf32, {sizes = ["s0"]}>, tensor<64xf32>) -> tensor<64xf32>
    %ey2 = "braze.empty"() : () -> tensor<64xf32>
    %y2 = call @step2(%y1, %ey2) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
    return %y2 : tensor<64xf32>
  }
  func.func private @step0(tensor<?xf32, {sizes = ["s0"]}>, tensor<?xf32, {sizes = ["s0"]}>) -> tensor<?xf32, {sizes = ["s0"]}>
    attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
  func.func private @step1(tensor<?xf32, {sizes = ["s0"]}>, tensor<64xf32>) -> tensor<64xf32>
    attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
  func.func private @step2(tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
    attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
}

// -----

// Holding the first buffer across the large one would raise the peak.
// CHECK-LABEL: @peak
// CHECK-NOT: host.reuse
// CHECK: return
func.func @peak(%x: tensor<64xf32>) -> tensor<64xf32> {
  %ey0 = "braze.empty"() : () -> tensor<64xf32>
  %y0 = call @step0(%x, %ey0) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  %ey1 = "braze.empty"() : () -> tensor<4xf32>
  %y1 = call @step1(%y0, %ey1) : (tensor<64xf32>, tensor<4xf32>) -> tensor<4xf32>
  %ey2 = "braze.empty"() : () -> tensor<4096xf32>
  %y2 = call @step2(%y1, %ey2) : (tensor<4xf32>, tensor<4096xf32>) -> tensor<4096xf32>
  %ey3 = "braze.empty"() : () -> tensor<1xf32>
  %y3 = call @step3(%y2, %ey3) : (tensor<4096xf32>, tensor<1xf32>) -> tensor<1xf32>
  %ey4 = "braze.empty"() : () -> tensor<64xf32>
  %y4 = call @step4(%y3, %ey4) : (tensor<1xf32>, tensor<64xf32>) -> tensor<64xf32>
  return %y4 : tensor<64xf32>
}
func.func private @step0(tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
func.func private @step1(tensor<64xf32>, tensor<4xf32>) -> tensor<4xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
func.func private @step2(tensor<4xf32>, tensor<4096xf32>) -> tensor<4096xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
func.func private @step3(tensor<4096xf32>, tensor<1xf32>) -> tensor<1xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
func.func private @step4(tensor<1xf32>, tensor<64xf32>) -> tensor<64xf32>
  attributes {braze.target = "object.step", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}], braze.updates = [[0, 1]]}
