package spin

import _ "unsafe" // for go:linkname

// yieldGoroutine runs the other goroutines that are queued on this processor, if any.
// Unlike runtime.Gosched it takes no global lock and wakes no thread. The
// runtime keeps the name for outside use: see go.dev/issue/67401.
//
//go:linkname yieldGoroutine runtime.goyield
func yieldGoroutine()

// isPollDescriptor reports whether fd belongs to the runtime's poller. That name
// is kept in the same way.
//
//go:linkname isPollDescriptor internal/poll.IsPollDescriptor
func isPollDescriptor(fd uintptr) bool
