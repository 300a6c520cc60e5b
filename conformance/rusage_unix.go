//go:build unix

package conformance

import (
	"syscall"
	"time"
)

// processorTime returns what the whole process has used.
func (s *scope) processorTime() time.Duration {
	var u syscall.Rusage
	s.ok("getrusage", syscall.Getrusage(syscall.RUSAGE_SELF, &u))
	return time.Duration(u.Utime.Nano() + u.Stime.Nano())
}
