// RUN: opt-tool --split-input-file --verify-diagnostics --bufferize %s

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{works on !host.value}}
  "host.release"(%x) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{attribute 'layout' must be a tensor type}}
  %n = "host.alloc"() {layout = f32} : () -> !host.value
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{names 's0', which is not declared}}
  %n = "host.alloc"() {layout = tensor<?xf32, {sizes = ["s0"]}>} : () -> !host.value
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{needs one entry in 'types' for each result}}
  %r = "host.call"(%b) {target = "aten.sin.default", kind = "library", types = []} : (!host.value) -> !host.value
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{writes an operand that it lacks}}
  "host.call"(%b) {target = "aten.sin.default", kind = "library", types = [], writes = [1]} : (!host.value) -> ()
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{with 'out' needs a buffer and no results}}
  %r = "host.call"(%b) {target = "aten.sin.default", kind = "library", types = [tensor<4xf32>], out} : (!host.value) -> !host.value
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{needs pairs [result, operand] in 'aliases'}}
  %r = "host.call"(%b) {target = "aten.sin.default", kind = "library", types = [tensor<4xf32>], aliases = [[0, 1]]} : (!host.value) -> !host.value
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs its last results in 'updates', in order}}
  %y = call @f(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}
func.func private @f(tensor<4xf32>) -> tensor<4xf32> attributes {braze.target = "object.f", braze.kind = "library", braze.updates = [[0, 0], [0, 0]]}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{updates a tensor to its type}}
  %y = call @f(%x) : (tensor<4xf32>) -> tensor<4xf16>
  return
}
func.func private @f(tensor<4xf32>) -> tensor<4xf16> attributes {braze.target = "object.f", braze.kind = "library", braze.updates = [[0, 0]]}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{cannot stand in a host program}}
  %e = "braze.empty"() : () -> tensor<4xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{must take an argument of the graph}}
  %c = "host.input"(%b) : (!host.value) -> !host.value
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{returns tensor<4xf32> as tensor<5xf32>}}
  %o = "host.output"(%b) : (!host.value) -> tensor<5xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{needs a tensor of its own element type}}
  %v = "host.view"(%b) {layout = tensor<4xi32>, offset = 0} : (!host.value) -> !host.value
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{needs a tensor on its own device}}
  %n = "host.reuse"(%b) {layout = tensor<4xf32, {device = "cpu"}>} : (!host.value) -> !host.value
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{names 'k', which is not a kernel}}
  "host.launch"(%b) {kernel = "k"} : (!host.value) -> ()
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{needs operands of the types (tensor<4xf32>, tensor<4xf32>)}}
  "host.launch"(%b) {kernel = "k"} : (!host.value) -> ()
  return
}
func.func private @k(%a: tensor<4xf32>) -> tensor<4xf32> attributes {loop.axes = {}} {
  %o = "loop.output"() : () -> tensor<4xf32>
  return %o : tensor<4xf32>
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  %v = "host.view"(%b) {layout = tensor<2xf32>, offset = 2} : (!host.value) -> !host.value
  // expected-error @+1 {{cannot end a view}}
  "host.release"(%v) : (!host.value) -> ()
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  %v = "host.view"(%b) {layout = tensor<2xf32>, offset = 2} : (!host.value) -> !host.value
  "host.release"(%b) : (!host.value) -> ()
  // expected-error @+1 {{uses a buffer that has been released or reused}}
  %o = "host.output"(%v) : (!host.value) -> tensor<2xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  %n = "host.reuse"(%b) {layout = tensor<4xf32>, in_place} : (!host.value) -> !host.value
  "host.launch"(%b, %n) {kernel = "k"} : (!host.value, !host.value) -> ()
  // expected-error @+1 {{uses a buffer that has been released or reused}}
  "host.launch"(%b, %n) {kernel = "k"} : (!host.value, !host.value) -> ()
  return
}
func.func private @k(%a: tensor<4xf32>) -> tensor<4xf32> attributes {loop.axes = {}} {
  %o = "loop.output"() : () -> tensor<4xf32>
  return %o : tensor<4xf32>
}

// -----

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{must return results of host.output}}
  return %x : tensor<4xf32>
}

// -----

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %b = "host.input"(%x) : (tensor<4xf32>) -> !host.value
  // expected-error @+1 {{returns a buffer that is later released or reused}}
  %o = "host.output"(%b) : (!host.value) -> tensor<4xf32>
  "host.release"(%b) : (!host.value) -> ()
  return %o : tensor<4xf32>
}

// -----

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{must be fused into a kernel before --bufferize}}
  %y = "braze.mul"(%x, %x) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @main() {
  // expected-error @+1 {{waits for an event that has not been recorded}}
  "host.wait"() {event = 0, stream = 1} : () -> ()
  return
}

// -----

func.func @main() {
  "host.record"() {event = 0} : () -> ()
  // expected-error @+1 {{records an event for the second time}}
  "host.record"() {event = 0, stream = 1} : () -> ()
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{needs a stream from 0 to 31}}
  "host.record"() {event = 0, stream = -1} : () -> ()
  return
}

// -----

!m = tensor<4x4xf32>
func.func @main(%x: !m) {
  %a = "host.input"(%x) : (!m) -> !host.value
  // expected-error @+1 {{is in a burst, and so may only write this device's buffers, on stream 0}}
  %b = "host.call"(%a) {target = "aten.sin.default", kind = "fallback", args = [{operand = 0}], types = [!m], burst = 0} : (!host.value) -> !host.value
  return
}

// -----

!m = tensor<4x4xf32>
func.func @main(%x: !m) {
  %a = "host.input"(%x) : (!m) -> !host.value
  %b = "host.alloc"() {layout = !m} : () -> !host.value
  "host.call"(%a, %b) {target = "aten.mm.default", kind = "library", args = [{operand = 0}, {operand = 0}], types = [], out, burst = 0} : (!host.value, !host.value) -> ()
  %c = "host.alloc"() {layout = !m} : () -> !host.value
  // expected-error @+1 {{must follow the other steps of its burst directly}}
  "host.call"(%b, %c) {target = "aten.mm.default", kind = "library", args = [{operand = 0}, {operand = 0}], types = [], out, burst = 0} : (!host.value, !host.value) -> ()
  return
}
