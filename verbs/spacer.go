package verbs

import "sync"

// Software iWARP's queues are mapped from the device's file, each at the lowest offset
// that is free. Its provider takes the offset SIW_INVAL_UOBJ_KEY for a failure, although it
// is a valid one. Once the offsets below are in use, which takes 48 connections, every new
// queue starts there, whatever its size, and is refused.
const (
	siwBadOffset = 0x90000
	siwEntrySize = 32 // struct siw_cqe
)

// A spacer is an unused completion queue, made before all others and so large that it
// reaches past siwBadOffset. No other queue can then start there.
type spacer struct {
	size int // 0 if the device needs none

	mu      sync.Mutex
	users   int // the device's other completion queues, which outlive its queue pairs
	destroy func()
}

func newSpacer(vendor uint32) *spacer {
	if vendor != vendorSoftIWARP {
		return &spacer{}
	}
	return &spacer{size: siwBadOffset/siwEntrySize + 1}
}

// hold comes before a completion queue is made. It calls create if the spacer is missing.
func (s *spacer) hold(create func(size int) (destroy func(), err error)) (err error) {
	if s.size == 0 {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users == 0 {
		if s.destroy, err = create(s.size); err != nil {
			return err
		}
	}
	s.users++
	return nil
}

// drop undoes hold.
func (s *spacer) drop() {
	if s.size == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users--; s.users == 0 {
		s.destroy()
	}
}

// holdSpacer is hold for a real device.
func (d *Device) holdSpacer() error {
	return d.spacer.hold(func(size int) (func(), error) {
		var cq object
		err := cq.create(d, func() (handle, error) { return sysCreateCQ(d.context, 0, size, 0, 0) })
		// With no queue pair on it, only a device that is gone can refuse.
		return func() { _ = cq.destroy("close completion queue", sysDestroyCQ) }, err
	})
}
