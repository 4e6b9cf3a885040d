// RUN: opt-tool --split-input-file --fuse-reductions --correction-terms %s | FileCheck %s
// RUN: opt-tool --split-input-file --fuse-reductions --plan --correction-terms %s | FileCheck %s --check-prefix=PLANNED

// Exponentials below their own maximum.
// CHECK-LABEL: func.func @softmax
// CHECK-DAG: kind = "exact_softmax", state = "peak"
// CHECK-DAG: kind = "exact_softmax", state = "total"
// CHECK-NOT: "loop.stage"
// PLANNED: state = "total"
!t = tensor<2048x131072xf32>
!r = tensor<2048x1xf32>
func.func @softmax(%x: !t) -> !r {
  %m = "braze.reduce"(%x) {kind = "max", dims = [1]} : (!t) -> !r
  %d = "braze.sub"(%x, %m) : (!t, !r) -> !t
  %e = "braze.exp"(%d) : (!t) -> !t
  %s = "braze.reduce"(%e) {kind = "sum", dims = [1]} : (!t) -> !r
  return %s : !r
}

// -----

// Squares about their own mean.
// CHECK-LABEL: func.func @variance
// CHECK: kind = "moments", state = "squares"
!t = tensor<2048x131072xf32>
!r = tensor<2048x1xf32>
func.func @variance(%x: !t) -> !r {
  %n = "braze.constant"() {value = 131072.0} : () -> !r
  %t = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!t) -> !r
  %m = "braze.div"(%t, %n) : (!r, !r) -> !r
  %d = "braze.sub"(%x, %m) : (!t, !r) -> !t
  %e = "braze.mul"(%d, %d) : (!t, !t) -> !t
  %s = "braze.reduce"(%e) {kind = "sum", dims = [1]} : (!t) -> !r
  return %s : !r
}

// -----

// With a plan, a row that stays in registers is left as it is.
// CHECK-LABEL: func.func @resident
// CHECK: state = "total"
// PLANNED-LABEL: func.func @resident
// PLANNED-NOT: state =
!t = tensor<2048x512xf32>
!r = tensor<2048x1xf32>
func.func @resident(%x: !t) -> !r {
  %m = "braze.reduce"(%x) {kind = "max", dims = [1]} : (!t) -> !r
  %d = "braze.sub"(%x, %m) : (!t, !r) -> !t
  %e = "braze.exp"(%d) : (!t) -> !t
  %s = "braze.reduce"(%e) {kind = "sum", dims = [1]} : (!t) -> !r
  return %s : !r
}

// -----

// The maximum of another row bounds nothing.
// CHECK-LABEL: func.func @another_maximum
// CHECK-NOT: state =
!t = tensor<2048x131072xf32>
!r = tensor<2048x1xf32>
func.func @another_maximum(%x: !t, %w: !t) -> !r {
  %m = "braze.reduce"(%w) {kind = "max", dims = [1]} : (!t) -> !r
  %d = "braze.sub"(%x, %m) : (!t, !r) -> !t
  %e = "braze.exp"(%d) : (!t) -> !t
  %p = "braze.mul"(%e, %w) : (!t, !t) -> !t
  %s = "braze.reduce"(%p) {kind = "sum", dims = [1]} : (!t) -> !r
  return %s : !r
}

// -----

// Weights of any size could take a running sum out of range.
// CHECK-LABEL: func.func @any_weights
// CHECK-NOT: state =
!t = tensor<2048x131072xf32>
!r = tensor<2048x1xf32>
func.func @any_weights(%x: !t, %w: !t) -> !r {
  %m = "braze.reduce"(%x) {kind = "max", dims = [1]} : (!t) -> !r
  %d = "braze.sub"(%x, %m) : (!t, !r) -> !t
  %e = "braze.exp"(%d) : (!t) -> !t
  %p = "braze.mul"(%e, %w) : (!t, !t) -> !t
  %s = "braze.reduce"(%p) {kind = "sum", dims = [1]} : (!t) -> !r
  return %s : !r
}

// -----

// Without its divisor, the sum could overflow.
// CHECK-LABEL: func.func @scaled_norm
// CHECK-NOT: state =
!t = tensor<2048x131072xf32>
!r = tensor<2048x1xf32>
func.func @scaled_norm(%x: !t) -> !r {
  %m = "braze.reduce"(%x) {kind = "max", dims = [1]} : (!t) -> !r
  %d = "braze.div"(%x, %m) : (!t, !r) -> !t
  %e = "braze.mul"(%d, %d) : (!t, !t) -> !t
  %s = "braze.reduce"(%e) {kind = "sum", dims = [1]} : (!t) -> !r
  return %s : !r
}

// -----

// Multiplied out, this difference would cancel.
// CHECK-LABEL: func.func @difference
// CHECK-NOT: state =
!t = tensor<2048x131072xf32>
!r = tensor<2048x1xf32>
func.func @difference(%x: !t, %w: !t) -> !r {
  %n = "braze.constant"() {value = 131072.0} : () -> !r
  %t = "braze.reduce"(%x) {kind = "sum", dims = [1]} : (!t) -> !r
  %m = "braze.div"(%t, %n) : (!r, !r) -> !r
  %d = "braze.sub"(%x, %m) : (!t, !r) -> !t
  %g = "braze.sub"(%d, %w) : (!t, !t) -> !t
  %e = "braze.mul"(%g, %g) : (!t, !t) -> !t
  %s = "braze.reduce"(%e) {kind = "sum", dims = [1]} : (!t) -> !r
  return %s : !r
}

// -----

// In 16 bits, x - m is rounded.
// CHECK-LABEL: func.func @rounded
// CHECK-NOT: state =
!t = tensor<2048x131072xbf16>
!r = tensor<2048x1xbf16>
func.func @rounded(%x: !t) -> !r {
  %m = "braze.reduce"(%x) {kind = "max", dims = [1]} : (!t) -> !r
  %d = "braze.sub"(%x, %m) : (!t, !r) -> !t
  %e = "braze.exp"(%d) : (!t) -> !t
  %s = "braze.reduce"(%e) {kind = "sum", dims = [1]} : (!t) -> !r
  return %s : !r
}

// -----

// CHECK-LABEL: func.func @attention
// CHECK: state = "mixed"
// PLANNED-LABEL: func.func @attention
// PLANNED: state = "mixed"
!q = tensor<8x512x64xbf16>
!k = tensor<8x64x512xbf16>
!s = tensor<8x512x512xf32>
!r = tensor<8x512x1xf32>
!p = tensor<8x512x512xbf16>
func.func @attention(%q: !q, %k: !k, %v: !q) -> !q {
  %s = "braze.contract"(%q, %k) {scores = true} : (!q, !k) -> !s
  %m = "braze.reduce"(%s) {kind = "max", dims = [2]} : (!s) -> !r
  %d = "braze.sub"(%s, %m) : (!s, !r) -> !s
  %e = "braze.exp"(%d) : (!s) -> !s
  %p = "braze.convert"(%e) : (!s) -> !p
  %o = "braze.contract"(%p, %v) : (!p, !q) -> !q
  return %o : !q
}

// -----

// A sum of f32 values could leave the range before it is normalised.
// CHECK-LABEL: func.func @wide_values
// CHECK-NOT: state =
!q = tensor<8x512x64xf32>
!k = tensor<8x64x512xf32>
!s = tensor<8x512x512xf32>
!r = tensor<8x512x1xf32>
func.func @wide_values(%q: !q, %k: !k, %v: !q) -> !q {
  %s = "braze.contract"(%q, %k) {scores = true} : (!q, !k) -> !s
  %m = "braze.reduce"(%s) {kind = "max", dims = [2]} : (!s) -> !r
  %d = "braze.sub"(%s, %m) : (!s, !r) -> !s
  %e = "braze.exp"(%d) : (!s) -> !s
  %o = "braze.contract"(%e, %v) : (!s, !q) -> !q
  return %o : !q
}
