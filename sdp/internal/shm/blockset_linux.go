package shm

import "math/bits"

// A blockSet has a bit for each block of a large ring.
type blockSet [maxBlocks / 64]uint64

var baseSet = blockSet{1<<baseBlocks - 1}

func (s *blockSet) add(i uint8)    { s[i/64] |= 1 << (i % 64) }
func (s *blockSet) remove(i uint8) { s[i/64] &^= 1 << (i % 64) }

func (s blockSet) has(i uint8) bool            { return i < maxBlocks && s[i/64]&(1<<(i%64)) != 0 }
func (s blockSet) empty() bool                 { return s == blockSet{} }
func (s blockSet) complement() blockSet        { return blockSet{^s[0], ^s[1]} }
func (s blockSet) and(t blockSet) blockSet     { return blockSet{s[0] & t[0], s[1] & t[1]} }
func (s blockSet) without(t blockSet) blockSet { return s.and(t.complement()) }

// lowest returns maxBlocks if the set is empty.
func (s blockSet) lowest() uint8 {
	if s[0] != 0 {
		return uint8(bits.TrailingZeros64(s[0]))
	}
	return uint8(64 + bits.TrailingZeros64(s[1]))
}
