package fake

import "unsafe"

// addressOf returns the virtual address by which a device refers to b. The result is
// never converted back to a pointer.
func addressOf(b []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}
