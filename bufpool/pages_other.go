//go:build !linux

package bufpool

import (
	"os"
	"reflect"
)

// mapPages relies on the collector never moving what is on the heap.
func mapPages(n int) ([]byte, error) {
	page := os.Getpagesize()
	mem := make([]byte, n+page)
	skip := page - int(reflect.ValueOf(mem).Pointer()%uintptr(page))
	return mem[skip : skip+n : skip+n], nil
}

func unmapPages([]byte) error { return nil }
