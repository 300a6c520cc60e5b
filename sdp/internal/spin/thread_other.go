//go:build !linux

package spin

// yieldThread is never reached, since every connection here is TCP.
func yieldThread() {}
