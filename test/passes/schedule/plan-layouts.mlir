// RUN: opt-tool --split-input-file --fuse-reductions --plan --split-reductions --plan %s | FileCheck %s

// The axis that is summed gets the lanes, and each middle row a program. The other way round, 16 would do all the work.
// CHECK-LABEL: @slowest
// CHECK: tilings = [{axis = "i{{.}}", loop = true, tile = 32 : i64, unroll = 4 : i64}, {axis = "i{{.}}", programs = "each"}, {
!x = tensor<320x1000x17xf32>
func.func @slowest(%x: !x) -> tensor<1000xf32> {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [0, 2]} : (!x) -> tensor<1000xf32>
  return %s : tensor<1000xf32>
}

// -----

// 48 columns are three tiles of 16, with no idle lane. The sweep that stores starts where the one before it ended.
// CHECK-LABEL: @columns
// CHECK-NOT: descending
// CHECK: planner = "downward"{{.*}}pipeline = 3{{.*}}programs = "each", tile = 16 : i64}]
// CHECK: planner = "pointwise"{{.*}}descending = true, programs = "each", tile = 16 : i64}]
!x = tensor<1000000x48xf32>
func.func @columns(%x: !x) -> !x {
  %s = "braze.reduce"(%x) {kind = "max", dims = [0]} : (!x) -> tensor<48xf32>
  %y = "braze.sub"(%x, %s) : (!x, tensor<48xf32>) -> !x
  return %y : !x
}

// -----

// So does a second loop over a long row, which is too odd for a team.
// CHECK-LABEL: @rows
// CHECK: back = true, loop = true
!x = tensor<1024x65537xf32>
func.func @rows(%x: !x) -> !x {
  %s = "braze.reduce"(%x) {kind = "max", dims = [1]} : (!x) -> tensor<1024x1xf32>
  %y = "braze.sub"(%x, %s) : (!x, tensor<1024x1xf32>) -> !x
  return %y : !x
}

// -----

// Neither matters to what the cache holds whole.
// CHECK-LABEL: @small
// CHECK-NOT: {{back|descending}} = true
!x = tensor<1024x1024xf32>
func.func @small(%x: !x) -> !x {
  %y = "braze.neg"(%x) : (!x) -> !x
  return %y : !x
}

// -----

// A thread takes two matrices, which share its sines.
// CHECK-LABEL: @shared
// CHECK: tilings = [{axis = "i0", descending = true, programs = "each", unroll = 2 : i64}, {
!x = tensor<256x2048x64xf32>
!t = tensor<2048x1xf32>
!w = tensor<64xf32>
!a = tensor<2048x64xf32>
func.func @shared(%x: !x, %t: !t, %w: !w) -> !x {
  %a = "braze.mul"(%t, %w) : (!t, !w) -> !a
  %s = "braze.sin"(%a) : (!a) -> !a
  %y = "braze.mul"(%x, %s) : (!x, !a) -> !x
  return %y : !x
}

// -----

// Each thread adds its own four rows.
// CHECK-LABEL: @short_sum
// CHECK: {axis = "i{{.}}", unroll = 4 : i64}
!x = tensor<4096x4x512xf32>
func.func @short_sum(%x: !x) -> tensor<4096x512xf32> {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!x) -> tensor<4096x512xf32>
  return %s : tensor<4096x512xf32>
}

// -----

// Long code leaves a thread four elements, where a plain sum gives it sixteen, in a row that one warp holds.
// CHECK-LABEL: @heavy
// CHECK: programs = "each", tile = 4 : i64}, {axis = "i1", tile = 256 : i64}], warps = 8
// CHECK-LABEL: @light
// CHECK: programs = "each", tile = 8 : i64}, {axis = "i1", tile = 128 : i64, unroll = 2 : i64}], warps = 4
!x = tensor<65536x256xf32>
!s = tensor<65536xf32>
func.func @heavy(%x: !x) -> !s {
  %a = "braze.lgamma"(%x) : (!x) -> !x
  %b = "braze.sin"(%a) : (!x) -> !x
  %c = "braze.cos"(%b) : (!x) -> !x
  %s = "braze.reduce"(%c) {kind = "sum", dims = [1]} : (!x) -> !s
  return %s : !s
}

// -----

!x = tensor<65536x256xf32>
!s = tensor<65536xf32>
func.func @light(%x: !x) -> !s {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!x) -> !s
  return %s : !s
}

// -----

// A warp takes 32 steps at a time, of eight rows of 16 states.
// CHECK-LABEL: @states
// CHECK: planner = "states"{{.*}}loop = true, tile = 32 : i64}{{.*}}warps = 1
!x = tensor<4x1024x512x16xf32>
func.func @states(%x: !x) -> tensor<4x1024x512xf32> {
  %c = "braze.scan"(%x) {kind = "sum", dim = 1} : (!x) -> !x
  %s = "braze.reduce"(%c) {kind = "sum", dims = [3]} : (!x) -> tensor<4x1024x512xf32>
  return %s : tensor<4x1024x512xf32>
}

// -----

// Each thread takes two short columns whole.
// CHECK-LABEL: func.func @stacks
// CHECK: planner = "stacks", {{.*}} tilings = [{axis = "i0", unroll = 32 : i64}, {axis = "i1", programs = "each", tile = 256 : i64}], warps = 4
!t = tensor<32x98304xbf16>
func.func @stacks(%x: !t) -> !t {
  %m = "braze.reduce"(%x) {kind = "max", dims = [0]} : (!t) -> tensor<1x98304xbf16>
  %s = "braze.sub"(%x, %m) : (!t, tensor<1x98304xbf16>) -> !t
  return %s : !t
}

// -----

// Tiles of 16 would fit more closely, but would meet inside the sectors of every other row.
// CHECK-LABEL: @rows_that_split_sectors
// CHECK: {axis = "i1", tile = 128 : i64}]
!x = tensor<65536x100xf32>
func.func @rows_that_split_sectors(%x: tensor<65536x100xf32, {strides = [200, 1]}>) -> !x {
  %y = "braze.cos"(%x) : (tensor<65536x100xf32, {strides = [200, 1]}>) -> !x
  return %y : !x
}

// -----

// Few programs with long code take more warps.
// CHECK-LABEL: @few_long_threads
// CHECK: warps = 8
!x = tensor<197x512xf32>
func.func @few_long_threads(%x: !x) -> !x {
  %a = "braze.erf"(%x) : (!x) -> !x
  %s = "braze.reduce"(%a) {kind = "sum", dims = [0]} : (!x) -> tensor<512xf32>
  %y = "braze.div"(%a, %s) : (!x, tensor<512xf32>) -> !x
  return %y : !x
}

// -----

// Not where the code is short.
// CHECK-LABEL: @few_short_threads
// CHECK: warps = 2
!x = tensor<197x512xf32>
func.func @few_short_threads(%x: !x) -> !x {
  %s = "braze.reduce"(%x) {kind = "sum", dims = [0]} : (!x) -> tensor<512xf32>
  %y = "braze.sub"(%x, %s) : (!x, tensor<512xf32>) -> !x
  return %y : !x
}
