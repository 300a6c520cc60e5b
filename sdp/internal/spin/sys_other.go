//go:build !linux

package spin

import (
	"github.com/sdpnet/sdpnet/sdp/internal/limits"
)

// Only Linux has streams to wait for.

// WakeSysmon does nothing.
func WakeSysmon() {}

func yieldThread()            {}
func ownUsage() processUsage  { return processUsage{} }
func hostUsage() limits.Usage { return limits.Usage{} }
func pollerHasEvents() bool   { return false }
func awaitPoller()            {}
