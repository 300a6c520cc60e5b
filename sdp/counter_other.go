//go:build !amd64 || race

package sdp

func (t *byteCounter) add(n int) { t.Add(uint64(n)) }
