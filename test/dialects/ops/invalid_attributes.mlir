// RUN: opt-tool --split-input-file --verify-diagnostics %s

// Each attribute that is unknown where it stands, or that makes no sense.

func.func @main(%x: tensor<8xf32>) {
  // expected-error @+1 {{'braze.reduce' op has no attribute 'ordred': is 'ordered' meant?}}
  %y = "braze.reduce"(%x) {kind = "sum", dims = [0], ordred} : (tensor<8xf32>) -> tensor<f32>
  return
}

// -----

func.func @main(%x: tensor<8xf32>) {
  // expected-error @+1 {{'braze.neg' op has no attribute 'braze.fast'}}
  %y = "braze.neg"(%x) {braze.fast} : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

// Another dialect's attribute is let be.
func.func @main(%x: tensor<8xf32>) {
  %y = "braze.neg"(%x) {my.note = 1} : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{'func.return' op has no attribute 'stream'}}
  return {stream = 1}
}

// -----

// expected-error @+1 {{has no attribute 'braze.devise': is 'braze.device' meant?}}
module attributes {braze.devise = "cpu"} {
  func.func @main() {
    return
  }
}

// -----

// expected-error @+1 {{is 'braze.target' meant?}}
module attributes {brase.target = "sm_80"} {
  func.func @main() {
    return
  }
}

// -----

// expected-error @+1 {{attribute 'braze.device' must be a string that names a device}}
module attributes {braze.device = "the GPU"} {
  func.func @main() {
    return
  }
}

// -----

// expected-error @+1 {{attribute 'braze.processors' must be an integer of at least 1}}
module attributes {braze.processors = -4} {
  func.func @main() {
    return
  }
}

// -----

// expected-error @+1 {{there is no format version 0}}
module attributes {braze.version = 0} {
  func.func @main() {
    return
  }
}

// -----

// expected-error @+1 {{attribute 'braze.refused' must be a list}}
module attributes {braze.refused = 1} {
  func.func @main() {
    return
  }
}

// -----

// expected-error @+1 {{symbol 's0' has no value that meets its min, max and divisor}}
module attributes {braze.symbols = {s0 = {min = 5, max = 7, divisor = 4}}} {
  func.func @main() {
    return
  }
}

// -----

// expected-error @+1 {{'func.func' op has no attribute 'donated'}}
func.func @main(%x: tensor<8xf32>) attributes {donated = [0]} {
  return
}

// -----

// expected-error @+1 {{has no attribute 'loop.in_place'}}
func.func @main() attributes {loop.in_place} {
  return
}

// -----

// expected-error @+1 {{has no attribute 'braze.donated'}}
func.func @main(%x: tensor<8xf32> {braze.donated}) {
  return
}

// -----

// expected-error @+1 {{attribute 'braze.donated' must be a list}}
func.func @main(%x: tensor<8xf32>) attributes {braze.donated = true} {
  return
}

// -----

// expected-error @+1 {{'braze.donated' names argument -1, which is not a tensor of the graph}}
func.func @main(%x: tensor<8xf32>) attributes {braze.donated = [-1]} {
  return
}

// -----

// expected-error @+1 {{names argument 0, which is not a tensor}}
func.func @main(%x: f64) attributes {braze.donated = [0]} {
  return
}

// -----

func.func @main() {
  return
}
// expected-error @+1 {{has no attribute 'braze.donated'}}
func.func private @k(%x: tensor<8xf32>) attributes {braze.donated = [0]} {
  return
}

// -----

func.func @main() {
  return
}
// expected-error @+1 {{names 's0', which is not declared}}
func.func private @k(%x: tensor<8xf32>) attributes {loop.parameters = [["s0", "i64"]]} {
  return
}

// -----

func.func @main() {
  return
}
// expected-error @+1 {{attribute 'loop.parameters' must be a list, each a pair}}
func.func private @k(%x: tensor<8xf32>) attributes {loop.parameters = [["s0", "f32"]]} {
  return
}

// -----

func.func @main(%x: tensor<8xf32>) {
  %y = call @f(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return
}
// expected-error @+1 {{has no attribute 'braze.efect': is 'braze.effect' meant?}}
func.func private @f(tensor<8xf32>) -> tensor<8xf32> attributes {
  braze.target = "aten.neg.default", braze.kind = "fallback", braze.efect}

// -----

func.func @main(%x: tensor<8xf32>) {
  %y = call @f(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return
}
// expected-error @+1 {{attribute 'args' must be a list of arguments}}
func.func private @f(tensor<8xf32>) -> tensor<8xf32> attributes {
  braze.target = "aten.neg.default", braze.kind = "fallback", braze.args = [{oprand = 0}]}

// -----

func.func @main(%x: tensor<8xf32>) {
  %y = call @f(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return
}
// expected-error @+1 {{attribute 'kwargs' must be a list of [name, argument]}}
func.func private @f(tensor<8xf32>) -> tensor<8xf32> attributes {
  braze.target = "aten.neg.default", braze.kind = "fallback", braze.kwargs = [["self"]]}

// -----

func.func @main(%x: tensor<8xf32>) {
  // expected-error @+1 {{names operand 1, and has 1}}
  %y = call @f(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return
}
func.func private @f(tensor<8xf32>) -> tensor<8xf32> attributes {
  braze.target = "aten.neg.default", braze.kind = "fallback", braze.args = [[{operand = 1}]]}

// -----

func.func @main(%x: tensor<8xf32>) {
  // expected-error @+1 {{gives a keyword argument twice}}
  %y = call @f(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return
}
func.func private @f(tensor<8xf32>) -> tensor<8xf32> attributes {
  braze.target = "aten.neg.default", braze.kind = "fallback", braze.kwargs = [["a", 1], ["a", 2]]}

// -----

func.func @main(%x: tensor<8xf32>) {
  // expected-error @+1 {{calls 'aten.from_file.default' on text alone, which is no tensor computation}}
  %y = call @f(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return
}
func.func private @f(tensor<8xf32>) -> tensor<8xf32> attributes {
  braze.target = "aten.from_file.default", braze.kind = "fallback", braze.args = ["created", true, 8]}

// -----

func.func @main() {
  return
}
func.func private @k(%x: tensor<8xf32>) {
  // expected-error @+1 {{needs as many programs as its parts have, 2}}
  "loop.grid"() ({
    "loop.part"() ({
      %e = "loop.load"(%x) {index = "l"} : (tensor<8xf32>) -> f32
    }) {programs = 2, lanes = {l = 4}, order = ["l"]} : () -> ()
  }) {programs = 3, warps = 1} : () -> ()
  return
}

// -----

func.func @main() {
  return
}
func.func private @k(%x: tensor<8xf32>) attributes {loop.parameters = []} {
  // expected-error @+1 {{needs one module, since its kernel has 'loop.parameters'}}
  "loop.grid"() ({
    "loop.part"() ({
      %e = "loop.load"(%x) {index = "l"} : (tensor<8xf32>) -> f32
    }) {programs = 2, lanes = {l = 4}, order = ["l"]} : () -> ()
  }) {programs = 2, warps = 1} : () -> ()
  return
}

// -----

func.func @main() {
  return
}
func.func private @k(%x: tensor<8xf32>) {
  // expected-error @+1 {{needs parts, or a module and 'loop.parameters' on its kernel}}
  "loop.grid"() ({
    builtin.module {}
  }) {programs = 1, warps = 1} : () -> ()
  return
}

// -----

func.func @main() {
  return
}
func.func private @k(%x: tensor<8xf32>) {
  "loop.grid"() ({
    // expected-error @+1 {{gives a lane a name that is taken}}
    "loop.part"() ({
      %e = "loop.load"(%x) {index = "0"} : (tensor<8xf32>) -> f32
    }) {programs = 2, lanes = {program = 4}, order = ["program"]} : () -> ()
  }) {programs = 2, warps = 1} : () -> ()
  return
}

// -----

func.func @main() {
  return
}
func.func private @k(%x: tensor<8xf32>) {
  "loop.grid"() ({
    "loop.part"() ({
      %from = "loop.index"() {value = -1} : () -> i32
      %to = "loop.index"() {value = 2} : () -> i32
      %step = "loop.index"() {value = 1} : () -> i32
      // expected-error @+1 {{must count from 0 in steps of 1}}
      scf.for %t = %from to %to step %step : i32 {
      } {loop.counter = "t", loop.carried = []}
    }) {programs = 2, lanes = {l = 4}, order = ["l"]} : () -> ()
  }) {programs = 2, warps = 1} : () -> ()
  return
}

// -----

func.func @main() {
  return
}
func.func private @k(%x: tensor<8xf32>) {
  "loop.grid"() ({
    "loop.part"() ({
      %from = "loop.index"() {value = 0} : () -> i32
      %to = "loop.index"() {value = 2} : () -> i32
      %step = "loop.index"() {value = 1} : () -> i32
      // expected-error @+1 {{has no attribute 'loop.unroll'}}
      scf.for %t = %from to %to step %step : i32 {
      } {loop.counter = "t", loop.carried = [], loop.unroll}
    }) {programs = 2, lanes = {l = 4}, order = ["l"]} : () -> ()
  }) {programs = 2, warps = 1} : () -> ()
  return
}

// -----

func.func @main() {
  return
}
func.func private @k(%x: tensor<8xf32>) {
  "loop.grid"() ({
    "loop.part"() ({
      %from = "loop.index"() {value = 0} : () -> i32
      %to = "loop.index"() {value = 2} : () -> i32
      %step = "loop.index"() {value = 1} : () -> i32
      // expected-error @+1 {{needs one entry in 'loop.carried' for each result}}
      scf.for %t = %from to %to step %step : i32 {
      } {loop.counter = "t", loop.carried = [[]]}
    }) {programs = 2, lanes = {l = 4}, order = ["l"]} : () -> ()
  }) {programs = 2, warps = 1} : () -> ()
  return
}

// -----

func.func @main() {
  return
}
func.func private @k(%x: tensor<8xf32>) {
  "loop.grid"() ({
    "loop.part"() ({
      %from = "loop.index"() {value = 0} : () -> i32
      %to = "loop.index"() {value = 2} : () -> i32
      %step = "loop.index"() {value = 1} : () -> i32
      // expected-error @+1 {{takes the name 'l', which is in use}}
      scf.for %t = %from to %to step %step : i32 {
      } {loop.counter = "l", loop.carried = []}
    }) {programs = 2, lanes = {l = 4}, order = ["l"]} : () -> ()
  }) {programs = 2, warps = 1} : () -> ()
  return
}

// -----

func.func @main() {
  return
}
func.func private @k(%x: tensor<8xf32>) {
  %at = "braze.constant"() {value = 0} : () -> i64
  %v = "loop.check"(%at) {name = "v0", size = 4} : (i64) -> i64
  // expected-error @+1 {{takes the name 'v0', which is in use}}
  %w = "loop.check"(%at) {name = "v0", size = 9} : (i64) -> i64
  return
}

// -----

func.func @main() {
  return
}
// expected-error @+1 {{'loop.device' is cpu, where a result of the kernel is not}}
func.func private @k() -> tensor<8xf32> attributes {loop.device = "cpu"} {
  %y = "loop.output"() : () -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func @main() {
  return
}
func.func private @k(%x: tensor<8xi64>) attributes {loop.axes = {i = 8}} {
  %v = "loop.load"(%x) {index = "i"} : (tensor<8xi64>) -> i64
  // expected-error @+1 {{can clamp only once it is scheduled}}
  %c = "loop.check"(%v) {name = "v0", size = 8, clamp = true} : (i64) -> i64
  return
}

// -----

func.func @main() {
  return
}
func.func private @k(%x: tensor<8xi32>) {
  "loop.grid"() ({
    "loop.part"() ({
      %from = "loop.index"() {value = 0} : () -> i32
      %to = "loop.load"(%x) {index = 0} : (tensor<8xi32>) -> i32
      %step = "loop.index"() {value = 1} : () -> i32
      // expected-error @+1 {{to one that is not data or has 'loop.most'}}
      scf.for %t = %from to %to step %step : i32 {
      } {loop.counter = "t", loop.carried = []}
    }) {programs = 2, lanes = {l = 4}, order = ["l"]} : () -> ()
  }) {programs = 2, warps = 1} : () -> ()
  return
}

// -----

func.func @main() {
  return
}
func.func private @k(%x: tensor<8xi1>) {
  "loop.grid"() ({
    "loop.part"() ({
      %v = "loop.load"(%x) {index = 0} : (tensor<8xi1>) -> i1
      // expected-error @+1 {{cannot stand here in a kernel}}
      %k = "braze.known"(%v, %v, %v) : (i1, i1, i1) -> i1
    }) {programs = 2, lanes = {l = 4}, order = ["l"]} : () -> ()
  }) {programs = 2, warps = 1} : () -> ()
  return
}

// -----

func.func @main() {
  return
}
// expected-error @+1 {{'loop.early' needs 'loop.waits', and must name tensors among the arguments}}
func.func private @k() -> tensor<8xf32> attributes {loop.early = [0], loop.waits} {
  %y = "loop.output"() : () -> tensor<8xf32>
  return %y : tensor<8xf32>
}
