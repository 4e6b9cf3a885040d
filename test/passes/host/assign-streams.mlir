// RUN: opt-tool --split-input-file --bufferize --assign-streams %s | FileCheck %s
// RUN: opt-tool --split-input-file --bufferize --assign-streams --assign-streams --reuse-buffers %s | FileCheck %s --check-prefix=REUSE
// RUN: opt-tool --split-input-file --bufferize --assign-streams="streams=1" %s | FileCheck %s --check-prefix=ONE

// ONE-NOT: stream

// Two chains take two events: a fork, and the last product's wait, which is the join as well.
// CHECK-LABEL: @two_chains
// CHECK-NEXT: "host.record"() {event = 0 : i64}
// CHECK-NOT: host.record
// CHECK: "host.wait"() {event = 0 : i64, stream = 1 : i64}
// CHECK-COUNT-4: "host.call"{{.*}} stream = 1
// CHECK-NEXT: "host.record"() {event = 1 : i64, stream = 1 : i64}
// CHECK-NEXT: "host.wait"() {event = 1 : i64}
// CHECK-NEXT: "host.alloc"
// CHECK-NEXT: "host.call"
// CHECK-NEXT: "host.output"

// The second chain takes no buffer of the first. Its input goes only once the caller's stream is past its readers.
// REUSE-LABEL: @two_chains
// REUSE: %[[Y:.*]] = "host.input"(%arg1)
// REUSE: "host.wait"() {event = 0
// REUSE-NEXT: "host.alloc"{{.*}} stream = 1
// REUSE-NOT: "host.release"(%[[Y]])
// REUSE: "host.wait"() {event = 1
// REUSE-NEXT: "host.release"(%[[Y]])
func.func @two_chains(%x: tensor<768x768xf16>, %y: tensor<768x768xf16>) -> tensor<768x768xf16> {
  %a0 = call @mm(%x, %x) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %a1 = call @mm(%a0, %x) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %a2 = call @mm(%a1, %x) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %a3 = call @mm(%a2, %x) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %b0 = call @mm(%y, %y) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %b1 = call @mm(%b0, %y) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %b2 = call @mm(%b1, %y) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %b3 = call @mm(%b2, %y) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %r = call @mm(%a3, %b3) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  return %r : tensor<768x768xf16>
}
func.func private @mm(tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  attributes {braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}

// -----

// Each of these fills the device.
// CHECK-LABEL: @large
// CHECK-NOT: stream
func.func @large(%x: tensor<8192x8192xf16>, %y: tensor<8192x8192xf16>) -> tensor<8192x8192xf16> {
  %a0 = call @mm(%x, %x) : (tensor<8192x8192xf16>, tensor<8192x8192xf16>) -> tensor<8192x8192xf16>
  %b0 = call @mm(%y, %y) : (tensor<8192x8192xf16>, tensor<8192x8192xf16>) -> tensor<8192x8192xf16>
  %r = call @mm(%a0, %b0) : (tensor<8192x8192xf16>, tensor<8192x8192xf16>) -> tensor<8192x8192xf16>
  return %r : tensor<8192x8192xf16>
}
func.func private @mm(tensor<8192x8192xf16>, tensor<8192x8192xf16>) -> tensor<8192x8192xf16>
  attributes {braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}

// -----

// A user's op is never replayed, so the host could not keep two streams busy.
// CHECK-LABEL: @not_captured
// CHECK-NOT: stream
func.func @not_captured(%x: tensor<768x768xf16>, %y: tensor<768x768xf16>) -> tensor<768x768xf16> {
  %a0 = call @mm(%x, %x) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %a1 = call @mm(%a0, %x) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %a2 = call @mm(%a1, %x) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %a3 = call @mm(%a2, %x) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %b0 = call @mm(%y, %y) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %b1 = call @mm(%b0, %y) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %b2 = call @mm(%b1, %y) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %b3 = call @mm(%b2, %y) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  %r = call @mm(%a3, %b3) : (tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  return %r : tensor<768x768xf16>
}
func.func private @mm(tensor<768x768xf16>, tensor<768x768xf16>) -> tensor<768x768xf16>
  attributes {braze.target = "mylib.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}
