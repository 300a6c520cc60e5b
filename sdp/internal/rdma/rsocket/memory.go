package rsocket

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/sdpnet/sdpnet/bufpool"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/mem"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

const (
	// The peer may write to the ring and to the table that follows it.
	exposedSize = ringSize + tableSlots*entryLen
	// Only we use the stage and, in case the device can't send one inline, an entry
	// for each send slot.
	privateSize = 64 << 10
	stageSize   = privateSize - sendSlots*entryLen
)

var errShareSpent = errors.New("the share is spent")

// memory is a connection's registered memory. A key works from every queue pair
// in its protection domain, so each connection has a domain of its own.
type memory struct {
	pd               provider.PD
	exposed, private region
}

type region struct {
	*bufpool.Region
	mr provider.MR
}

func (r *region) take(b *bufpool.Budget, pd provider.PD, size int, access verbs.Access) (err error) {
	if r.Region == nil {
		r.Region, err = bufpool.NewRegion(b, func(pages []byte) (_ bufpool.Registration, err error) {
			r.mr, err = pd.Register(pages, access)
			return r.mr, err
		}, size)
	}
	return err
}

// lacks returns how much of the budget a region of that size has yet to take.
func (r *region) lacks(size int) int64 {
	if r.Region != nil {
		return 0
	}
	page := os.Getpagesize()
	return int64((size + page - 1) / page * page)
}

func (m *memory) open(ctx context.Context, client *mem.Client, device provider.Device) (err error) {
	size := m.exposed.lacks(exposedSize) + m.private.lacks(privateSize)
	if client.Confined() && !client.AwaitReleases(ctx, func() bool { return client.RaiseCharge(size, mem.Needed) }) {
		return fmt.Errorf("%w (%w): an rsocket connection needs %d KiB, which the process's memory limit does not leave",
			mem.ErrNoMemory, syscall.ENOMEM, size>>10)
	}
	if m.pd, err = device.NewPD(); err != nil {
		return err
	}
	share := client.Budget(mem.Fixed)
	err = client.ReclaimBuffers(ctx, size, func() error {
		// Recalling other connections' memory can't help with this, so it isn't tried.
		need := m.exposed.lacks(exposedSize) + m.private.lacks(privateSize)
		if !client.AwaitReleases(ctx, func() bool { return share.Used()+need <= share.Limit() }) {
			return errShareSpent
		}
		if err := m.exposed.take(share, m.pd, exposedSize, verbs.AccessRemoteWrite); err != nil {
			return err
		}
		return m.private.take(share, m.pd, privateSize, verbs.AccessLocal)
	})
	if errors.Is(err, errShareSpent) {
		return fmt.Errorf("%w (%w): an rsocket connection needs %d KiB, and together they may have %d KiB, "+
			"which is half the budget, with %d KiB in use; %s",
			mem.ErrNoMemory, syscall.ENOMEM, size>>10, share.Limit()>>10, share.Used()>>10, client.Advice)
	}
	return err
}

// close ignores errors, which only a device that is gone gives.
func (m *memory) close() {
	for _, r := range []region{m.exposed, m.private} {
		if r.Region != nil {
			_ = r.Close()
		}
	}
	if m.pd != nil {
		_ = m.pd.Close()
	}
}

func (m *memory) ring() []byte  { return m.exposed.Bytes()[:ringSize] }
func (m *memory) table() []byte { return m.exposed.Bytes()[ringSize:] }
func (m *memory) stage() []byte { return m.private.Bytes()[:stageSize] }

// entryRoom returns room for the entry that send request id carries.
func (m *memory) entryRoom(id uint32) []byte {
	return m.private.Bytes()[stageSize+id%sendSlots*entryLen:][:entryLen]
}

// entry names a part of the exposed memory to the peer.
func (m *memory) entry(offset uint64, length uint32) entry {
	return entry{addr: m.exposed.mr.Addr() + offset, rkey: m.exposed.mr.RKey(), length: length}
}
