//go:build !linux

package spin

import "time"

// Only Linux has streams to wait for.

func yieldThread()                 {}
func processorTime() time.Duration { return 0 }
func pollerHasEvents() bool        { return false }
func awaitPoller()                 {}
