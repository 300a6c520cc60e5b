//go:build !linux

package limits

// LockedMemory returns 0, since only Linux has devices to register memory with.
func LockedMemory() uint64 { return 0 }
