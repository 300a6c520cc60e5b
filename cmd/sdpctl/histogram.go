package main

import (
	"math"
	"math/bits"
	"time"
)

// precision is how many leading bits of a time a histogram keeps, for an error under 1%.
const precision = 8

// A histogram holds any number of times in a fixed space.
type histogram struct {
	buckets [64 - precision][1 << precision]uint64 // by shift, then by what it leaves
	count   uint64
	longest time.Duration
}

func (h *histogram) add(d time.Duration) {
	shift := max(0, bits.Len64(uint64(d))-precision)
	h.buckets[shift][d>>shift]++
	h.count++
	h.longest = max(h.longest, d)
}

// quantile returns the time that a share q of those added don't exceed, rounded up.
func (h *histogram) quantile(q float64) time.Duration {
	rank := uint64(math.Ceil(q * float64(h.count)))
	var seen uint64
	for shift := range h.buckets {
		for lead, n := range &h.buckets[shift] {
			if seen += n; seen >= rank {
				return min(time.Duration(lead+1)<<shift-1, h.longest)
			}
		}
	}
	return h.longest
}
