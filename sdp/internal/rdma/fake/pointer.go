package fake

import "unsafe"

// addressOf is the number by which a card knows b. It is never made a pointer again.
func addressOf(b []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}
