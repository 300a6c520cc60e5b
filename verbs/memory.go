package verbs

import (
	"fmt"
	"os"
	"syscall"
)

// A PD is a protection domain: its queue pairs can use its memory regions.
type PD struct{ object }

// NewPD makes a protection domain.
func (d *Device) NewPD() (*PD, error) {
	pd := new(PD)
	if err := pd.create(d, func() (handle, error) { return sysAllocPD(d.context) }); err != nil {
		return nil, opError("make a protection domain on "+d.Name(), err)
	}
	return pd, nil
}

// Close gives EBUSY, and does nothing, while a region or queue pair is open.
func (pd *PD) Close() error { return pd.destroy("close protection domain", sysDeallocPD) }

// An MR is registered memory.
type MR struct {
	object
	mem        []byte
	addr       uint64
	lkey, rkey uint32
}

// Register pins mem, which must lie outside the Go heap and stay mapped until
// the region is closed. Each registration counts, in whole pages, against the
// locked-memory limit; past it, the error wraps ENOMEM.
func (pd *PD) Register(mem []byte, access Access) (*MR, error) {
	if len(mem) == 0 || access > AccessLocalRelaxed {
		return nil, fmt.Errorf("register %d bytes with access %d: %w", len(mem), access, syscall.EINVAL)
	}
	pd.mu.RLock()
	defer pd.mu.RUnlock()
	if pd.handle == 0 {
		return nil, os.ErrClosed
	}
	mr := &MR{mem: mem}
	if err := mr.create(pd.device, func() (handle, error) { return sysRegister(pd.handle, mr, access) }); err != nil {
		return nil, pinError(fmt.Sprintf("register %d bytes", len(mem)), err)
	}
	return mr, nil
}

// Addr is the address by which peers name the region's first byte.
func (mr *MR) Addr() uint64 { return mr.addr }

// LKey names the region in our own requests.
func (mr *MR) LKey() uint32 { return mr.lkey }

// RKey names the region in a peer's writes.
func (mr *MR) RKey() uint32 { return mr.rkey }

// Close unpins the memory. No request may still be using it.
func (mr *MR) Close() error { return mr.destroy("close memory region", sysDeregister) }
