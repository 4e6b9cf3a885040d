// RUN: opt-tool --split-input-file --verify-diagnostics --emit-loops %s

func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  // expected-error @+1 {{does not cover the axis i0}}
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    %s = "loop.reduce"(%v) {axes = ["i0"], kind = "sum"} : (f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1, warps = 4, tilings = [{axis = "i0", tile = 1024}]} : () -> ()
  return %y : tensor<f32>
}

// -----

func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  // expected-error @+1 {{needs a tiling for the axis i0}}
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    %s = "loop.reduce"(%v) {axes = ["i0"], kind = "sum"} : (f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1, warps = 4, tilings = []} : () -> ()
  return %y : tensor<f32>
}

// -----

func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  // expected-error @+1 {{one element at a time}}
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    %s = "loop.reduce"(%v) {axes = ["i0"], kind = "sum", ordered = true} : (f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1, warps = 4, tilings = [{axis = "i0", tile = 4096}]} : () -> ()
  return %y : tensor<f32>
}

// -----

func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  // expected-error @+1 {{whose tile is a power of two}}
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    %s = "loop.reduce"(%v) {axes = ["i0"], kind = "sum"} : (f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1, warps = 4, tilings = [{axis = "i0", tile = 4097}]} : () -> ()
  return %y : tensor<f32>
}

// -----

func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  // expected-error @+1 {{names an axis that it does not have}}
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    %s = "loop.reduce"(%v) {axes = ["i0"], kind = "sum"} : (f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1, warps = 4, tilings = [{axis = "i7"}]} : () -> ()
  return %y : tensor<f32>
}

// -----

func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  // expected-error @+1 {{needs both 'tilings' and 'warps'}}
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    %s = "loop.reduce"(%v) {axes = ["i0"], kind = "sum"} : (f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1, warps = 4} : () -> ()
  return %y : tensor<f32>
}

// -----

func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  // expected-error @+1 {{cannot peel these rows}}
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    %s = "loop.reduce"(%v) {axes = ["i0"], kind = "sum"} : (f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1, warps = 4, tilings = [{axis = "i0", tile = 4096}], peel = 4} : () -> ()
  return %y : tensor<f32>
}

// -----

func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  // expected-error @+1 {{can finish only a cut stage}}
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    %s = "loop.reduce"(%v) {axes = ["i0"], kind = "sum"} : (f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1, warps = 4, tilings = [{axis = "i0", tile = 4096}], finishes = true} : () -> ()
  return %y : tensor<f32>
}

// -----

func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
// expected-error @+1 {{needs --plan first}}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    %s = "loop.reduce"(%v) {axes = ["i0"], kind = "sum"} : (f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1} : () -> ()
  return %y : tensor<f32>
}

// -----

func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
// expected-error @+1 {{needs --split-reductions or --split-scans first}}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    %s = "loop.reduce"(%v) {axes = ["i0"], kind = "sum"} : (f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1, warps = 4, tilings = [{axis = "i0", tile = 1024, programs = 4}]} : () -> ()
  return %y : tensor<f32>
}

// -----

module attributes {braze.target = "avx2"} {
func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  // expected-error @+1 {{has no tensor cores on a CPU}}
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    %s = "loop.contract"(%v, %v) {axes = ["i0"]} : (f32, f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1, warps = 4, tilings = [{axis = "i0", tile = 4096}], cores = 3} : () -> ()
  return %y : tensor<f32>
}
}

// -----

func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  // expected-error @+1 {{cannot peel these rows}}
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    %s = "loop.contract"(%v, %v) {axes = ["i0"]} : (f32, f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1, warps = 4, tilings = [{axis = "i0", tile = 4096}], cores = 3, peel = 4} : () -> ()
  return %y : tensor<f32>
}

// -----

func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    // expected-error @+1 {{exactly when it is scheduled}}
    %s = "loop.contract"(%v, %v, %v) {axes = ["i0"], lanes = ["a", "b"]} : (f32, f32, f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1, warps = 4, tilings = [{axis = "i0", tile = 4096}]} : () -> ()
  return %y : tensor<f32>
}

// -----

func.func @main(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = call @k(%x) : (tensor<4096xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @k(%x: tensor<4096xf32>) -> tensor<f32> {
  %y = "loop.output"() : () -> tensor<f32>
  // expected-error @+1 {{cannot share its rows among such teams}}
  "loop.stage"() ({
    %v = "loop.load"(%x) {index = "i0"} : (tensor<4096xf32>) -> f32
    %s = "loop.reduce"(%v) {axes = ["i0"], kind = "sum"} : (f32) -> f32
    "loop.store"(%y, %s) {index = 0} : (tensor<f32>, f32) -> ()
  }) {axes = {i0 = 4096}, rounds = 1, warps = 32, teams = true, tilings = [{axis = "i0", tile = 2, programs = "each"}]} : () -> ()
  return %y : tensor<f32>
}
