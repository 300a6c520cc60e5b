package verbs

import (
	"errors"
	"math"
	"slices"
	"sync/atomic"
	"syscall"
)

// With its headers, a request of this size just fills the 256 bytes that a
// Mellanox NIC takes in one write to its doorbell.
const wantInline = 236

// An inlineRule says how much inline data one vendor's devices are asked for, and trusted with.
type inlineRule struct {
	requests []int // tried in turn, and followed by 0
	most     int   // of a grant is used
}

const wholeGrant = math.MaxInt

// inlineRules has the vendors whose providers are known to copy inline data. No other
// gets any, because a grant proves nothing: Azure's MANA grants whatever is asked for,
// ignores the flag, and has the NIC read the caller's unregistered memory.
var inlineRules = map[uint32]inlineRule{
	vendorMellanox:    {[]int{wantInline}, wantInline},
	vendorMellanoxPCI: {[]int{wantInline}, wantInline},
	vendorBroadcom:    {[]int{96}, wholeGrant},
	vendorIntel:       {[]int{216, 101, 48}, wholeGrant},
	vendorAlibaba:     {[]int{96}, wholeGrant},
	vendorChelsio:     {[]int{wantInline}, wholeGrant},
	vendorSoftRoCE:    {[]int{wantInline}, wholeGrant},
	vendorSoftIWARP:   {[]int{80}, wholeGrant},
	// It grants more, but refuses to post that unless both its drivers are recent.
	vendorHuawei: {[]int{32}, 32},
}

// An inlineSizer finds the most bytes that one device can send inline. No query gives
// that number, so it asks for less and less until a queue pair can be made.
type inlineSizer struct {
	inlineRule
	settled atomic.Pointer[int] // the request to keep to, once one has worked
}

func newInlineSizer(vendor uint32) *inlineSizer {
	rule := inlineRules[vendor]
	return &inlineSizer{inlineRule: inlineRule{append(slices.Clone(rule.requests), 0), rule.most}}
}

// negotiate calls create until it makes a queue pair, and returns the size that this
// queue pair should use.
//
// The error does not tell whether the size was at fault. Broadcom's provider refuses
// with no errno, and librdmacm 28 to 32 turn every refusal into ENOMEM, while EINVAL may
// mean that the dialler has given up. So until a size has worked, only the error of a
// request for none is believed. After that every error is, since each try can cost a
// command to the firmware.
func (l *inlineSizer) negotiate(create func(request int) (grant int, err error)) (int, error) {
	requests := l.requests
	if settled := l.settled.Load(); settled != nil {
		requests = []int{*settled}
	}
	var (
		err   error
		short bool // a larger size may only have lacked memory, and deserves another try
	)
	for _, request := range requests {
		var grant int
		if grant, err = create(request); err == nil {
			if !short {
				l.settled.CompareAndSwap(nil, &request)
			}
			return min(grant, l.most), nil
		}
		short = short || errors.Is(err, syscall.ENOMEM)
	}
	return 0, err
}
