// RUN: opt-tool --split-input-file --fuse-elementwise --bufferize %s | FileCheck %s
// RUN: opt-tool --split-input-file --fuse-elementwise --bufferize --bufferize %s | FileCheck %s

// A matrix product writes into a planned buffer. A view of it is made when first needed.
// CHECK-LABEL: @out_form
// CHECK: %[[B:.*]] = "host.alloc"() {layout = tensor<?x8xf32, {sizes = ["s0"]}>}
// CHECK-NEXT: "host.call"(%0, %1, %[[B]]) {{.*}}out = true
// CHECK-NEXT: "host.view"(%[[B]]) {layout = tensor<8xf32>, offset = 8
module attributes {braze.symbols = {s0 = {min = 2}}} {
  func.func @out_form(%x: tensor<?x8xf32, {sizes = ["s0"]}>, %w: tensor<8x8xf32>) -> tensor<8xf32> {
    %y = call @mm(%x, %w) : (tensor<?x8xf32, {sizes = ["s0"]}>, tensor<8x8xf32>) -> tensor<?x8xf32, {sizes = ["s0"]}>
    %row = "braze.view"(%y) {index = [1, "d0"], offset = 8} : (tensor<?x8xf32, {sizes = ["s0"]}>) -> tensor<8xf32>
    return %row : tensor<8xf32>
  }
  func.func private @mm(tensor<?x8xf32, {sizes = ["s0"]}>, tensor<8x8xf32>) -> tensor<?x8xf32, {sizes = ["s0"]}>
    attributes {braze.target = "aten.mm.default", braze.kind = "library", braze.args = [{operand = 0}, {operand = 1}]}
}

// -----

// CHECK-LABEL: @update_input
// CHECK-NOT: host.alloc
// CHECK: "host.launch"(%0, %0)
// CHECK-NOT: host.launch
// CHECK: loop.in_place
func.func @update_input(%x: tensor<64xf32>) {
  %y = "braze.mul"(%x, %x) : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  "braze.assign"(%x, %y) : (tensor<64xf32>, tensor<64xf32>) -> ()
  return
}

// -----

// Another program would read what this one has overwritten.
// CHECK-LABEL: @reverse_input
// CHECK: %[[B:.*]] = "host.alloc"
// CHECK-NEXT: "host.launch"(%0, %[[B]])
// CHECK-NEXT: "host.launch"(%[[B]], %0) {copy = true
// CHECK-NOT: loop.in_place
func.func @reverse_input(%x: tensor<64xf32>) {
  %y = "braze.view"(%x) {index = ["63 - d0"]} : (tensor<64xf32>) -> tensor<64xf32>
  "braze.assign"(%x, %y) : (tensor<64xf32>, tensor<64xf32>) -> ()
  return
}

// -----

// CHECK-LABEL: @scatter_into_input
// CHECK-NOT: host.alloc
// CHECK: "host.launch"({{.*}}, %0) {kernel
// CHECK-NOT: host.launch
func.func @scatter_into_input(%cache: tensor<64xf32>, %at: tensor<2xi64>, %row: tensor<2xf32>) {
  %new = "braze.scatter"(%cache, %row, %at) {index = ["v0"], bounds = [64]} : (tensor<64xf32>, tensor<2xf32>, tensor<2xi64>) -> tensor<64xf32>
  "braze.assign"(%cache, %new) : (tensor<64xf32>, tensor<64xf32>) -> ()
  return
}

// -----

// The caller keeps this input.
// CHECK-LABEL: @scatter_into_copy
// CHECK: %[[B:.*]] = "host.alloc"
// CHECK-NEXT: "host.launch"(%0, %[[B]]) {copy = true
// CHECK-NEXT: "host.launch"({{.*}}, %[[B]]) {kernel
func.func @scatter_into_copy(%cache: tensor<64xf32>, %at: tensor<2xi64>, %row: tensor<2xf32>) -> tensor<64xf32> {
  %new = "braze.scatter"(%cache, %row, %at) {index = ["v0"], bounds = [64]} : (tensor<64xf32>, tensor<2xf32>, tensor<2xi64>) -> tensor<64xf32>
  return %new : tensor<64xf32>
}

// -----

// CHECK-LABEL: @scatter_into_donated
// CHECK-NOT: host.alloc
// CHECK: "host.output"(%0)
func.func @scatter_into_donated(%cache: tensor<64xf32>, %at: tensor<2xi64>, %row: tensor<2xf32>) -> tensor<64xf32> attributes {braze.donated = [0]} {
  %new = "braze.scatter"(%cache, %row, %at) {index = ["v0"], bounds = [64]} : (tensor<64xf32>, tensor<2xf32>, tensor<2xi64>) -> tensor<64xf32>
  return %new : tensor<64xf32>
}

// -----

// The first update's old value is dead. The second's is returned.
// CHECK-LABEL: @mutating_op
// CHECK: "host.call"(%0) {{.*}}writes = [0]
// CHECK-NEXT: %[[B:.*]] = "host.alloc"
// CHECK-NEXT: "host.launch"(%0, %[[B]]) {copy = true
// CHECK-NEXT: "host.call"(%[[B]])
func.func @mutating_op(%x: tensor<64xf32>) -> (tensor<64xf32>, tensor<64xf32>) attributes {braze.donated = [0]} {
  %y = call @bump(%x) : (tensor<64xf32>) -> tensor<64xf32>
  %z = call @bump(%y) : (tensor<64xf32>) -> tensor<64xf32>
  return %y, %z : tensor<64xf32>, tensor<64xf32>
}
func.func private @bump(tensor<64xf32>) -> tensor<64xf32>
  attributes {braze.target = "object.bump", braze.kind = "library", braze.args = [{operand = 0}], braze.updates = [[0, 0]]}

// -----

// Both old values are saved before either input is written.
// CHECK-LABEL: @swap
// CHECK: "host.launch"({{.*}}%1,
// CHECK: "host.launch"(%{{[2-9]}}, %{{[01]}}) {copy = true
func.func @swap(%x: tensor<64xf32>, %y: tensor<64xf32>) {
  %a = "braze.view"(%y) {index = ["63 - d0"]} : (tensor<64xf32>) -> tensor<64xf32>
  %b = "braze.view"(%x) {index = ["63 - d0"]} : (tensor<64xf32>) -> tensor<64xf32>
  "braze.assign"(%x, %a) : (tensor<64xf32>, tensor<64xf32>) -> ()
  "braze.assign"(%y, %b) : (tensor<64xf32>, tensor<64xf32>) -> ()
  return
}
