//go:build !linux

package spin

import (
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

// Only Linux has streams to wait for.

func yieldThread()                 {}
func processorTime() time.Duration { return 0 }
func hostUsage() limits.Usage      { return limits.Usage{} }
func pollerHasEvents() bool        { return false }
func awaitPoller()                 {}
