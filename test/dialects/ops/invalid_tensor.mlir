// RUN: opt-tool --split-input-file --verify-diagnostics %s

// Each error of the tensor ops' verifiers.

func.func @main() {
  // expected-error @+1 {{returns a tensor or a number}}
  %r = "braze.constant"() {value = 1} : () -> !braze.object
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{needs an integer value}}
  %r = "braze.constant"() {value = 1.5} : () -> tensor<4xi64>
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{takes and returns tensors}}
  %r = "braze.empty"() : () -> f32
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{returns a tensor of i64}}
  %r = "braze.iota"() {value = "d0"} : () -> tensor<4xf32>
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{returns a !braze.size}}
  %r = "braze.integer"() : () -> i64
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{'braze.view' op cannot change the element type}}
  %r = "braze.view"(%a) {index = ["d0"]} : (tensor<4xf32>) -> tensor<4xi64>
  return
}

// -----

func.func @main(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs one entry in 'index' for each dimension of tensor<2x4xf32>}}
  %r = "braze.view"(%a) {index = ["d0"]} : (tensor<2x4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<8xf32>, %b: tensor<4xi64>) {
  // expected-error @+1 {{'braze.insert' op cannot change the element type}}
  %r = "braze.insert"(%a, %b) {starts = [0]} : (tensor<8xf32>, tensor<4xi64>) -> tensor<8xf32>
  return
}

// -----

func.func @main(%a: tensor<8xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{'braze.insert' op has the shape of its base}}
  %r = "braze.insert"(%a, %b) {starts = [0]} : (tensor<8xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<2x4xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{needs a piece of the base's rank}}
  %r = "braze.insert"(%a, %b) {starts = [0, 0]} : (tensor<2x4xf32>, tensor<4xf32>) -> tensor<2x4xf32>
  return
}

// -----

func.func @main(%a: tensor<8xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{needs one entry in 'starts'}}
  %r = "braze.insert"(%a, %b) {starts = []} : (tensor<8xf32>, tensor<4xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @main(%a: tensor<8xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{needs one entry in 'steps'}}
  %r = "braze.insert"(%a, %b) {starts = [0], steps = [1, 1]} : (tensor<8xf32>, tensor<4xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @main(%a: tensor<8xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{places its piece outside the base}}
  %r = "braze.insert"(%a, %b) {starts = [5]} : (tensor<8xf32>, tensor<4xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @main(%a: tensor<8xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{places its piece outside the base}}
  %r = "braze.insert"(%a, %b) {starts = [2], steps = [2]} : (tensor<8xf32>, tensor<4xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @main(%a: tensor<8xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{places its piece outside the base}}
  %r = "braze.insert"(%a, %b) {starts = [-1]} : (tensor<8xf32>, tensor<4xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @main(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs increasing dimensions of tensor<2x4xf32>}}
  %r = "braze.reduce"(%a) {kind = "sum", dims = [1, 0]} : (tensor<2x4xf32>) -> tensor<f32>
  return
}

// -----

func.func @main(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs increasing dimensions of tensor<2x4xf32>}}
  %r = "braze.reduce"(%a) {kind = "sum", dims = [2]} : (tensor<2x4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{must return the shape [2] or [2, 1]}}
  %r = "braze.reduce"(%a) {kind = "sum", dims = [1]} : (tensor<2x4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{returns indices of type i64}}
  %r = "braze.reduce"(%a) {kind = "argmax", dims = [0]} : (tensor<2x4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{cannot accumulate f32 into i64: convert first}}
  %r = "braze.reduce"(%a) {kind = "sum", dims = [0]} : (tensor<2x4xf32>) -> tensor<4xi64>
  return
}

// -----

func.func @main(%a: tensor<4xi1>) {
  // expected-error @+1 {{has no sum of i1}}
  %r = "braze.reduce"(%a) {kind = "sum", dims = [0]} : (tensor<4xi1>) -> tensor<i1>
  return
}

// -----

func.func @main(%a: tensor<4xi64>) {
  // expected-error @+1 {{has no logsumexp of i64}}
  %r = "braze.scan"(%a) {kind = "logsumexp", dim = 0} : (tensor<4xi64>) -> tensor<4xi64>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs a dimension of tensor<4xf32>}}
  %r = "braze.scan"(%a) {kind = "sum", dim = 1} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{has the shape of its source}}
  %r = "braze.scan"(%a) {kind = "sum", dim = 0} : (tensor<4xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4xi64>) {
  // expected-error @+1 {{'braze.gather' op cannot change the element type}}
  %r = "braze.gather"(%a, %b) {index = ["v0"], bounds = [4]} : (tensor<4xf32>, tensor<4xi64>) -> tensor<4xi64>
  return
}

// -----

func.func @main(%a: tensor<2x4xf32>, %b: tensor<4xi64>) {
  // expected-error @+1 {{'braze.gather' op needs one entry in 'index'}}
  %r = "braze.gather"(%a, %b) {index = ["v0"], bounds = [4]} : (tensor<2x4xf32>, tensor<4xi64>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4xi64>) {
  // expected-error @+1 {{needs one entry in 'bounds' for each index operand}}
  %r = "braze.gather"(%a, %b) {index = ["v0"], bounds = []} : (tensor<4xf32>, tensor<4xi64>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{needs i32 or i64 indices of shape [4]}}
  %r = "braze.gather"(%a, %b) {index = ["v0"], bounds = [4]} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4xi64>) {
  // expected-error @+1 {{needs i32 or i64 indices of shape [8]}}
  %r = "braze.gather"(%a, %b) {index = ["v0"], bounds = [4]} : (tensor<4xf32>, tensor<4xi64>) -> tensor<8xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4xi64>, %c: tensor<4xi64>) {
  // expected-error @+1 {{'braze.scatter' op cannot change the element type}}
  %r = "braze.scatter"(%a, %b, %c) {index = ["v0"], bounds = [4]} : (tensor<4xf32>, tensor<4xi64>, tensor<4xi64>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>, %c: tensor<4xi64>) {
  // expected-error @+1 {{'braze.scatter' op has the shape of its base}}
  %r = "braze.scatter"(%a, %b, %c) {index = ["v0"], bounds = [4]} : (tensor<4xf32>, tensor<4xf32>, tensor<4xi64>) -> tensor<8xf32>
  return
}

// -----

func.func @main(%a: tensor<2x4xf32>, %b: tensor<4xf32>, %c: tensor<4xi64>) {
  // expected-error @+1 {{'braze.scatter' op needs one entry in 'index'}}
  %r = "braze.scatter"(%a, %b, %c) {index = ["v0"], bounds = [4]} : (tensor<2x4xf32>, tensor<4xf32>, tensor<4xi64>) -> tensor<2x4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<8xf32>, %c: tensor<4xi64>) {
  // expected-error @+1 {{'braze.scatter' op needs i32 or i64 indices of shape [8]}}
  %r = "braze.scatter"(%a, %b, %c) {index = ["v0"], bounds = [4]} : (tensor<4xf32>, tensor<8xf32>, tensor<4xi64>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>, %c: tensor<4xi64>) {
  // expected-error @+1 {{has no atomic max of f32}}
  %r = "braze.scatter"(%a, %b, %c) {index = ["v0"], bounds = [4], combine = "max"} : (tensor<4xf32>, tensor<4xf32>, tensor<4xi64>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: i64, %b: tensor<4xi64>) {
  // expected-error @+1 {{needs a seed and an offset that are each one i64}}
  %r = "braze.random"(%a, %b) : (i64, tensor<4xi64>) -> tensor<4xui32>
  return
}

// -----

func.func @main(%a: i64, %b: i64) {
  // expected-error @+1 {{returns a tensor of ui32}}
  %r = "braze.random"(%a, %b) : (i64, i64) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<8xf32>) {
  // expected-error @+1 {{needs a value like its input}}
  "braze.assign"(%a, %b) : (tensor<4xf32>, tensor<8xf32>) -> ()
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<4x4xf32>) {
  // expected-error @+1 {{needs operands of rank 1 and 1}}
  %r = "braze.contract"(%a, %b) : (tensor<4xf32>, tensor<4x4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4x4xf32>, %b: tensor<5x4xf32>) {
  // expected-error @+1 {{of one batch and one depth}}
  %r = "braze.contract"(%a, %b) : (tensor<4x4xf32>, tensor<5x4xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @main(%a: tensor<4x4xf32>, %b: tensor<4x4xf32>) {
  // expected-error @+1 {{must return the shape [4, 4]}}
  %r = "braze.contract"(%a, %b) : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4x4xi64>, %b: tensor<4x4xi64>) {
  // expected-error @+1 {{has no product of}}
  %r = "braze.contract"(%a, %b) : (tensor<4x4xi64>, tensor<4x4xi64>) -> tensor<4x4xi64>
  return
}

// -----

func.func @main(%a: tensor<4x4xi8>, %b: tensor<4x4xi8>) {
  // expected-error @+1 {{takes i8 only as matrices}}
  %r = "braze.contract"(%a, %b) : (tensor<4x4xi8>, tensor<4x4xi8>) -> tensor<4x4xi8>
  return
}

// -----

func.func @main(%a: tensor<4x4xf32>, %b: tensor<4x4xf32>, %c: tensor<4x4xf32>, %d: tensor<4x4xf32>) {
  // expected-error @+1 {{takes one bias at most}}
  %r = "braze.contract"(%a, %b, %c, %d) : (tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @main(%a: tensor<4x4xf32>, %b: tensor<4x4xf32>) {
  // expected-error @+1 {{only with a bias}}
  %r = "braze.contract"(%a, %b) {alpha = 2.0} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @main(%a: tensor<4x4xf32>, %b: tensor<4x4xf32>, %c: tensor<3xf32>) {
  // expected-error @+1 {{needs a bias that broadcasts}}
  %r = "braze.contract"(%a, %b, %c) : (tensor<4x4xf32>, tensor<4x4xf32>, tensor<3xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{takes a decay only for a sum of floats}}
  %r = "braze.scan"(%a, %a) {kind = "max", dim = 0} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>) {
  // expected-error @+1 {{can be ordered only with a decay}}
  %r = "braze.scan"(%a) {kind = "sum", dim = 0, ordered = true} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %b: tensor<1xf32>) {
  // expected-error @+1 {{needs a decay of its source's shape}}
  %r = "braze.scan"(%a, %b) {kind = "sum", dim = 0} : (tensor<4xf32>, tensor<1xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %e: tensor<2xi64>) {
  // expected-error @+1 {{reduces segments of one dimension, to one value}}
  %r = "braze.reduce"(%a, %e, %e) {kind = "argmax", dims = [0]} : (tensor<4xf32>, tensor<2xi64>, tensor<2xi64>) -> tensor<2xi64>
  return
}

// -----

func.func @main(%a: tensor<4xf32>, %e: tensor<2xi64>) {
  // expected-error @+1 {{needs starts and ends of i64 and of shape [2]}}
  %r = "braze.reduce"(%a, %e) {kind = "sum", dims = [0]} : (tensor<4xf32>, tensor<2xi64>) -> tensor<2xf32>
  return
}

// -----

func.func @main(%a: tensor<4x3xf32>, %e: tensor<2x2xi64>) {
  // expected-error @+1 {{keeps the other dimensions}}
  %r = "braze.reduce"(%a, %e, %e) {kind = "sum", dims = [0]} : (tensor<4x3xf32>, tensor<2x2xi64>, tensor<2x2xi64>) -> tensor<2x2xf32>
  return
}
