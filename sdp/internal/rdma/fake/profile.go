package fake

import (
	"fmt"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/devicemodel"
)

// Playing returns the options of a host that has the device. Its inline size is the one
// that package verbs negotiates, since the fake stands in for that package too.
func Playing(p devicemodel.Profile) Options {
	return Options{
		IWARP: p.IWARP, Inline: p.Inline, QPDepth: p.QPDepth, CQSize: p.CQSize,
		PurgeOnClose: p.PurgeOnClose, PostAfterError: p.PostAfterError,
		QPPinned: int64(p.QPBuffers * p.PageSize), CQPinned: int64(min(p.QPBuffers, 1) * p.PageSize),
		Deferred: true, // a card sends after the post has returned
	}
}

// exceeds reports whether n is above a limit, of which 0 means none.
func exceeds(n, limit int) bool { return limit > 0 && n > limit }

// pin charges n bytes to the locked-memory limit. net.mu is held.
func (h *Host) pin(n int64) error {
	if n > 0 && h.maxPinned > 0 && h.pinned+n > h.maxPinned {
		return failure(fmt.Sprintf("%d more bytes would pass the locked-memory limit of %d", n, h.maxPinned), syscall.ENOMEM)
	}
	h.pinned += n
	return nil
}
