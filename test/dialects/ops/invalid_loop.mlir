// RUN: opt-tool --split-input-file --verify-diagnostics %s

// Each error of the loop ops' own verifiers, which run before the check that these ops stand in a kernel.

func.func @main() {
  // expected-error @+1 {{'loop.output' op returns a tensor}}
  %r = "loop.output"() : () -> f32
  return
}

// -----

func.func @main(%a: tensor<8xf32>) {
  // expected-error @+1 {{starts as one tensor of its own type}}
  %r = "loop.output"(%a) : (tensor<8xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{starts as one tensor of its own type}}
  %r = "loop.output"(%a, %b) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: f32) {
  // expected-error @+1 {{needs a tensor as its first operand}}
  %r = "loop.load"(%a) {index = 0} : (f32) -> f32
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{'loop.load' op accesses tensor<4xf32> as f64}}
  %r = "loop.load"(%a) {index = 0} : (tensor<4xf32>) -> f64
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: i64) {
  // expected-error @+1 {{'loop.store' op accesses tensor<4xf32> as i64}}
  "loop.store"(%a, %b) {index = 0} : (tensor<4xf32>, i64) -> ()
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{returns an i32 or an i64}}
  %r = "loop.index"() {value = 0} : () -> f32
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{returns an i1}}
  %r = "loop.test"() {mask = [0]} : () -> i32
  return
}

// -----

func.func @main(%a: i32) {
  // expected-error @+1 {{takes and returns an i64}}
  %r = "loop.check"(%a) {name = "v0", size = 4} : (i32) -> i64
  return
}

// -----

func.func @main(%a: i64, %b: i64, %c: i64) {
  // expected-error @+1 {{takes three i64 and returns a ui32}}
  %r = "loop.philox"(%a, %b, %c) : (i64, i64, i64) -> i32
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{'loop.reduce' op works on numbers}}
  %r = "loop.reduce"(%a) {kind = "sum", axes = ["i0"]} : (tensor<4xf32>) -> f32
  return
}

// -----

func.func @main(%a: f32) {
  // expected-error @+1 {{takes an i64 position for argmax and argmin}}
  %r = "loop.reduce"(%a) {kind = "argmax", axes = ["i0"]} : (f32) -> i64
  return
}

// -----

func.func @main(%a: f32, %b: i64) {
  // expected-error @+1 {{and none otherwise}}
  %r = "loop.reduce"(%a, %b) {kind = "max", axes = ["i0"]} : (f32, i64) -> f32
  return
}

// -----

func.func @main(%a: f32) {
  // expected-error @+1 {{'loop.reduce' op cannot accumulate f32 into f64}}
  %r = "loop.reduce"(%a) {kind = "sum", axes = ["i0"]} : (f32) -> f64
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{'loop.scan' op works on numbers}}
  %r = "loop.scan"(%a) {kind = "sum", axes = ["i0"]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: f32) {
  // expected-error @+1 {{runs along one axis}}
  %r = "loop.scan"(%a) {kind = "sum", axes = ["i0", "i1"]} : (f32) -> f32
  return
}

// -----

func.func @main(%a: i1) {
  // expected-error @+1 {{'loop.scan' op has no prod of i1}}
  %r = "loop.scan"(%a) {kind = "prod", axes = ["i0"]} : (i1) -> i1
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{'loop.scratch' op returns a tensor}}
  %r = "loop.scratch"() : () -> f32
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{needs 1, 2, 4, 8, 16 or 32 warps}}
  "loop.grid"() ({
  ^bb0:
  }) {programs = 1, warps = 3} : () -> ()
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{needs powers of two as lanes}}
  "loop.part"() ({
  ^bb0:
  }) {programs = 1, lanes = {j0 = 48}, order = ["j0"]} : () -> ()
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{needs each lane once in 'order'}}
  "loop.part"() ({
  ^bb0:
  }) {programs = 1, lanes = {j0 = 64}, order = []} : () -> ()
  return
}

// -----

func.func @main(%a: tensor<4xi64>) {
  // expected-error @+1 {{takes a tensor of i32 and returns an i1}}
  %r = "loop.arrive"(%a) {index = 0, count = 2} : (tensor<4xi64>) -> i1
  return
}

// -----

func.func @main(%a: tensor<4xi64>) {
  // expected-error @+1 {{takes a tensor of i32}}
  "loop.meet"(%a) {index = 0, count = 2} : (tensor<4xi64>) -> ()
  return
}

// -----

func.func @main(%a: bf16, %b: bf16) {
  // expected-error @+1 {{cannot sum}}
  %r = "loop.contract"(%a, %b) {axes = ["k"]} : (bf16, bf16) -> bf16
  return
}

// -----

func.func @main(%a: f32, %b: f32) {
  // expected-error @+1 {{needs a total, two lanes}}
  %r = "loop.contract"(%a, %b) {axes = ["k"], lanes = ["i", "j"]} : (f32, f32) -> f32
  return
}
