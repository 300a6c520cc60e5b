//go:build race

package shm

import "sync/atomic"

// The race detector can't see into the mapping. Package syscall tells it that a
// write happens before the read that gets its bytes, and programs rely on that.
var ioSync atomic.Uint32

func raceRelease() { ioSync.Add(1) }
func raceAcquire() { ioSync.Load() }
