// What is printed reads back, and prints the same again.
// RUN: opt-tool --split-input-file --mlir-print-debuginfo %s -o %t.once
// RUN: opt-tool --split-input-file --mlir-print-debuginfo %t.once -o %t.twice
// RUN: FileCheck %s < %t.twice
// Last, since lit's own diff replaces PYTHONPATH for the lines after it.
// RUN: diff %t.once %t.twice

// Symbols, the target and types. Expressions come back in canonical form, and contiguous strides are left out.
// CHECK: braze.processors = 108 : i64, braze.symbols = {s0 = {divisor = 4 : i64, hint = 64 : i64, min = 4 : i64}}, braze.target = "sm_80"
// CHECK-NEXT: %arg0: tensor<?x4xbf16, {sizes = ["2*s0 + 2"]}>
// CHECK-SAME: %arg1: tensor<4x?xui8, {device = "cpu", sizes = ["s0"], strides = [1, 4]}>
// CHECK-SAME: %arg2: !braze.size<"s0">
// CHECK-SAME: %arg3: f64
// CHECK-SAME: %arg4: !braze.object
module attributes {braze.target = "sm_80", braze.symbols = {s0 = {min = 4, divisor = 4, hint = 64}}} {
  func.func @main(
      %a: tensor<?x4xbf16, {sizes = ["(1 + s0) * 2"], strides = [4, 1]}>,
      %b: tensor<4x?xui8, {sizes = ["s0"], strides = [1, 4], device = "cpu"}>,
      %n: !braze.size<"s0">, %number: f64, %object: !braze.object) {
    return
  }
}

// -----

// The tensor ops, and numbers that decimal text loses.
func.func @main(%x: tensor<8xf32>, %at: tensor<4xi64>, %seed: i64) -> tensor<ui32> {
  // CHECK: {value = -0.000000e+00 : f64}
  %zero = "braze.constant"() {value = -0.0} : () -> tensor<4xf32>
  // CHECK-NEXT: {value = 0xFFF0000000000000 : f64}
  %least = "braze.constant"() {value = 0xFFF0000000000000 : f64} : () -> tensor<4xf32>
  // CHECK-NEXT: {value = 0x7FF8000000000000 : f64}
  %nan = "braze.constant"() {value = 0x7FF8000000000000 : f64} : () -> tensor<4xf32>
  // CHECK-NEXT: {value = 0.30000000000000004 : f64}
  %sum = "braze.constant"() {value = 0.30000000000000004} : () -> tensor<4xf64>
  // CHECK-NEXT: {value = -9223372036854775808 : i64}
  %min = "braze.constant"() {value = -9223372036854775808} : () -> tensor<4xi64>
  // CHECK-NEXT: {value = true}
  %true = "braze.constant"() {value = true} : () -> tensor<4xi1>
  // CHECK-NEXT: "braze.iota"() {value = "-d0 + 3"}
  %iota = "braze.iota"() {value = "3 - d0"} : () -> tensor<4xi64>
  // CHECK-NEXT: "braze.view"(%arg0) {index = ["2*d0 + 1"], offset = 1 : i64}
  %odd = "braze.view"(%x) {index = ["1 + d0*2"], offset = 1} : (tensor<8xf32>) -> tensor<4xf32, {strides = [2]}>
  // CHECK-NEXT: "braze.insert"{{.*}} {starts = [1], steps = [2]}
  %put = "braze.insert"(%x, %zero) {starts = [1], steps = [2]} : (tensor<8xf32>, tensor<4xf32>) -> tensor<8xf32>
  // CHECK-NEXT: "braze.scan"{{.*}} {dim = 0 : i64, kind = "logsumexp"}
  %scan = "braze.scan"(%put) {kind = "logsumexp", dim = 0} : (tensor<8xf32>) -> tensor<8xf32>
  // CHECK-NEXT: "braze.gather"{{.*}} {bounds = [8], index = ["v0"], wrap = true}
  %got = "braze.gather"(%scan, %at) {index = ["v0"], bounds = [8], wrap} : (tensor<8xf32>, tensor<4xi64>) -> tensor<4xf32>
  // CHECK-NEXT: "braze.scatter"{{.*}} {bounds = [8], combine = "sum", index = ["v0"]}
  %added = "braze.scatter"(%x, %got, %iota) {index = ["v0"], bounds = [8], combine = "sum"} : (tensor<8xf32>, tensor<4xf32>, tensor<4xi64>) -> tensor<8xf32>
  // CHECK-NEXT: "braze.random"(%arg2, %arg2)
  %word = "braze.random"(%seed, %seed) : (i64, i64) -> tensor<ui32>
  // CHECK-NEXT: "braze.assign"(%arg0,
  "braze.assign"(%x, %added) : (tensor<8xf32>, tensor<8xf32>) -> ()
  return %word : tensor<ui32>
}

// -----

// Equal calls share a declaration. A location keeps the user's line and the ATen op, or else points into this file.
// CHECK: call @aten.mm(%arg0, %arg0) {{.*}} loc("aten.mm.default"("mod\C3\A8le \222\22.py":12:5))
// CHECK-NEXT: call @aten.mm(%0, %arg0) {{.*}} loc("{{.*}}round_trip.mlir":{{[0-9]+}}:8)
// CHECK: func.func private @aten.mm
// CHECK-SAME: braze.args = [{operand = 0 : i64}, {operand = 1 : i64}], braze.kind = "library", braze.target = "aten.mm.default"
// CHECK-NOT: func.func private @aten.mm
func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %y = call @mm(%x, %x) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32> loc("aten.mm.default"("modèle \"2\".py":12:5))
  %z = call @mm(%y, %x) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %z : tensor<4x4xf32>
}
func.func private @mm(tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
    attributes {braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}

// -----

// A loop nest.
// CHECK: call @row_sums
func.func @main(%x: tensor<4x8xf32>) -> tensor<4xf32> {
  %y = call @row_sums(%x) : (tensor<4x8xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
// CHECK: func.func private @row_sums{{.*}} attributes {loop.axes = {i0 = 4 : i64, i1 = 8 : i64}}
// CHECK-NEXT: "loop.output"
// CHECK-NEXT: "loop.load"(%arg0) {index = "8*i0 + i1", mask = ["-i1 + 6"]}
// CHECK-NEXT: "loop.reduce"(%1) {axes = ["i1"], kind = "sum"}
// CHECK-NEXT: "loop.store"(%0, %2) {index = "i0"}
func.func private @row_sums(%x: tensor<4x8xf32>) -> tensor<4xf32> attributes {loop.axes = {i0 = 4, i1 = 8}} {
  %y = "loop.output"() : () -> tensor<4xf32>
  %element = "loop.load"(%x) {index = "i1 + 8*i0", mask = ["6 - i1"]} : (tensor<4x8xf32>) -> f32
  %sum = "loop.reduce"(%element) {kind = "sum", axes = ["i1"]} : (f32) -> f32
  "loop.store"(%y, %sum) {index = "i0"} : (tensor<4xf32>, f32) -> ()
  return %y : tensor<4xf32>
}
